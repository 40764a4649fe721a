import itertools

import keras
import numpy as np
import pytest
import scipy.sparse
from keras import ops

from keras_norm.models.arrays import take
from keras_norm.models.batches import Batches, verbosity
from tests.support import array, dtype_of

X = np.arange(21.0).reshape(7, 3)
Y = np.arange(7)
SLICES = [slice(0, 3), slice(3, 6), slice(6, 9)]


def iterate(*data, verbose="auto", **options):
    # Dense inputs, so that sparse data arrives dense.
    model = keras.Sequential([keras.Input((3,)), keras.layers.Identity()])
    return Batches(*data, **options).read(model, verbosity(verbose))


class Sequence(keras.utils.PyDataset):
    def __init__(self, num_batches=3):
        super().__init__()
        self.count, self.events = num_batches, []

    num_batches = property(lambda self: self.count)

    def __getitem__(self, index):
        return X[SLICES[index % 3]], Y[SLICES[index % 3]]

    def on_epoch_begin(self):
        self.events.append("begin")

    def on_epoch_end(self):
        self.events.append("end")


def tf_dataset():
    return pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices((X, Y)).batch(3)


def data_loader():
    return pytest.importorskip("torch").utils.data.DataLoader(list(zip(X, Y, strict=True)), 3)


def tf_sparse():
    return pytest.importorskip("tensorflow").sparse.from_dense(X), Y


SOURCES = [
    pytest.param(lambda: (X, Y), id="arrays"),
    pytest.param(lambda: (X[::-1].copy()[::-1], Y.tolist()), id="negative strides and a list"),
    pytest.param(lambda: (ops.convert_to_tensor(X), ops.convert_to_tensor(Y)), id="tensors"),
    pytest.param(lambda: (scipy.sparse.coo_matrix(X), Y), id="scipy"),
    pytest.param(lambda: (Sequence(),), id="PyDataset"),
    pytest.param(lambda: (((X[s], Y[s]) for s in SLICES),), id="generator"),
    # Importing a second framework is slow, so one backend stands for the foreign ones.
    pytest.param(tf_sparse, id="tf.sparse", marks=pytest.mark.backends("tensorflow")),
    pytest.param(
        lambda: (tf_dataset(),), id="tf.data", marks=pytest.mark.backends("tensorflow", "torch")
    ),
    pytest.param(lambda: (data_loader(),), id="DataLoader", marks=pytest.mark.backends("torch")),
]


@pytest.mark.parametrize("source", SOURCES)
def test_every_source_gives_the_same_batches(source):
    batches = list(iterate(*source(), batch_size=3, verbose=0))
    for (x, y, weights), rows in zip(batches, SLICES, strict=True):
        assert ops.is_tensor(x) and ops.is_tensor(y) and weights is None
        np.testing.assert_array_equal(array(x), X[rows])
        np.testing.assert_array_equal(array(y), Y[rows])


def test_nests_keep_their_structure_and_floats_become_floatx():
    *_, (x, y, weights) = iterate({"a": X, "b": [Y, None]}, None, Y / 2, batch_size=4, verbose=0)
    assert y is None and x["b"][1] is None
    assert dtype_of(x["a"]) == dtype_of(weights) == "float32"
    np.testing.assert_array_equal(array(x["b"][0]), Y[4:])
    np.testing.assert_array_equal(array(weights), Y[4:] / 2)


def test_steps_ends_an_endless_source_and_takes_no_batch_too_many():
    counter = itertools.count()
    assert len(list(iterate((X for _ in counter), steps=4, verbose=0))) == 4
    assert next(counter) == 4
    endless = Sequence(None)
    assert len(list(iterate(endless, steps=5, verbose=0))) == 5
    assert endless.events == ["begin", "end"]


def test_only_iterators_cannot_be_repeated():
    assert Batches(X).repeatable and Batches(Sequence()).repeatable
    once = Batches(X for _ in range(2))
    assert not once.repeatable and len(list(once.read())) == 2
    with pytest.raises(ValueError, match="used up"):
        list(once.read())


@pytest.mark.parametrize(("verbose", "shown"), [("auto", True), (2, True), (0, False)])
def test_progress(capsys, verbose, shown):
    list(iterate((X for _ in range(3)), verbose=verbose))
    assert ("3/3" in capsys.readouterr().out) == shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": X, "y": Y[:3]}, r"same number of examples.*\[7, 3\]"),
        ({"x": X[:0]}, "at least one batch"),
        ({"x": []}, "at least one batch"),
        ({"x": None}, "`x` must be arrays"),
        ({"x": "data.npy"}, "`x` must be arrays"),
        ({"x": X, "y": 3}, "`y` must be arrays"),
        ({"x": Sequence(), "y": Y}, "`y` must be None"),
        ({"x": Sequence(None)}, "`steps`.*never ends"),
        ({"x": X, "steps": 0}, "steps=0"),
        ({"x": X, "batch_size": 2.5}, "batch_size=2.5"),
        ({"x": X, "verbose": "loud"}, "verbose='loud'"),
    ],
)
def test_bad_arguments_fail_before_the_first_batch(arguments, message):
    with pytest.raises(ValueError, match=message):
        iterate(**arguments)


@pytest.mark.backends("tensorflow")
def test_a_repeating_tf_dataset_needs_steps():
    with pytest.raises(ValueError, match="never ends"):
        iterate(tf_dataset().repeat())


class ArrayLike:
    def __array__(self, dtype=None, copy=None):
        return X


def ragged():
    return pytest.importorskip("tensorflow").RaggedTensor.from_tensor(X)


def bfloat16():
    torch = pytest.importorskip("torch")
    return torch.tensor(X, dtype=torch.bfloat16)


def jax_sparse():
    return pytest.importorskip("jax.experimental.sparse").BCOO.fromdense(X, nse=30)


@pytest.mark.parametrize(
    "source",
    [
        ArrayLike,
        pytest.param(ragged, marks=pytest.mark.backends("tensorflow", "torch")),
        pytest.param(bfloat16, marks=pytest.mark.backends("jax", "torch")),
        pytest.param(jax_sparse, marks=pytest.mark.backends("jax")),
    ],
)
def test_other_kinds_of_arrays(source):
    for (x, _, _), rows in zip(iterate(source(), batch_size=3, verbose=0), SLICES, strict=True):
        assert dtype_of(x) == "float32"
        np.testing.assert_array_equal(array(x), X[rows])


@pytest.mark.backends("jax", "tensorflow")
def test_sparse_inputs_stay_sparse_for_a_model_that_takes_them():
    model = keras.Sequential([keras.Input((3,), sparse=True), keras.layers.Dense(1)])
    sparse = scipy.sparse.csc_matrix(X)
    batches = Batches(sparse, sparse, batch_size=3).read(model)
    for (x, y, _), rows in zip(batches, SLICES, strict=True):
        assert hasattr(x, "indices") and not hasattr(y, "indices")
        np.testing.assert_array_equal(array(x), X[rows])
        np.testing.assert_array_equal(array(take(x, np.array([0, 0]))), X[rows][[0, 0]])

"""`recalibrate`, its callback, `diagnose` and Fisher see what `predict` sees."""

import keras
import numpy as np
import pytest
import scipy.sparse
from keras import layers

from keras_norm import diagnose, fisher, recalibrate
from keras_norm.callbacks import Recalibrate
from keras_norm.tools import measurement
from tests.support import array, assert_close
from tests.tools.models import Ours, Stock, assert_holds, chain, randomize, sorted_classes

X = sorted_classes()[19:31]
EXACT = {"loss": "mse", "mode": "exact", "verbose": 0}


def assert_sees(model, data, norm, seen, plain=None):
    """Each tool finds `seen` at `norm`. `plain` is the model from there on."""
    assert_close(diagnose(model, data, verbose=0).layers[norm.name].variance, seen.var(0))
    recalibrate(model, data, verbose=0)
    assert_holds(norm, seen)
    if plain is not None:
        found, expected = (
            fisher.estimate(*pair, **EXACT) for pair in [(model, data), (plain, seen)]
        )
        assert_close(found.blocks[norm.name].values, expected.blocks[norm.name].values)


class Scaling(keras.Sequential):
    def predict_step(self, *args):  # JAX passes the state first.
        outputs = super().predict_step(*args[:-1], 3 * args[-1] + 1)
        return (outputs[0] * 0, outputs[1]) if len(args) == 2 else outputs * 0


def scaling():
    stack = [Stock(name="norm"), layers.Dense(2), Stock()]
    return randomize(Scaling([keras.Input((3,)), *stack])), keras.Sequential(
        [keras.Input((3,)), *stack]
    )


def test_a_custom_predict_step(monkeypatch):
    monkeypatch.setattr(measurement, "MOST_EAGER_BATCHES", 0)  # `diagnose` compiles.
    model, plain = scaling()
    assert_sees(model, X, model.layers[0], 3 * X + 1, plain)
    assert_holds(model.layers[2], array(model.layers[1](model.layers[0](3 * X + 1))))


@pytest.mark.backends("torch")
def test_the_callback_follows_it_too():
    model, _ = scaling()
    model.compile("sgd", "mse")
    model.fit(X, X[:, :2], callbacks=[Recalibrate(X)], verbose=0)
    assert_holds(model.layers[0], 3 * X + 1)


@pytest.mark.backends("torch")
def test_a_step_that_calls_the_model_twice_on_a_dataset_with_targets():
    class Flipping(keras.Sequential):
        def predict_step(self, data):
            x, sign = data
            return self(x) + self(sign * x)

    class Data(keras.utils.PyDataset):
        num_batches = 1

        def __getitem__(self, index):
            return X, -np.ones_like(X)

    model = Flipping([keras.Input((3,)), norm := Stock()])
    assert_sees(model, Data(), norm, np.concatenate([X, -X]))
    with pytest.raises(ValueError, match=r"call itself once.*2 calls"):
        fisher.estimate(model, Data(), **EXACT)


@pytest.mark.backends("torch")
def test_a_custom_predict_is_refused():
    class Own(keras.Sequential):
        def predict(self, x):
            return super().predict(x / 255)

    model, callback = Own([keras.Input((3,)), norm := Stock()]), Recalibrate(X)
    callback.set_model(model)
    for tool in (
        lambda: recalibrate(model, X),
        lambda: diagnose(model, X),
        lambda: fisher.estimate(model, X, **EXACT),
        callback.on_train_begin,
    ):
        with pytest.raises(ValueError, match="its own `predict`"):
            tool()
    recalibrate(keras.Sequential([keras.Input((3,)), model]), X / 255, verbose=0)
    assert_holds(norm, X / 255)


@pytest.mark.backends("jax", "tensorflow")
def test_sparse_inputs():
    x, dense, norm = X * (X > 0), layers.Dense(2), Stock()
    model = randomize(keras.Sequential([keras.Input((3,), sparse=True), dense, norm]))
    assert_sees(model, scipy.sparse.csr_matrix(x), norm, array(dense(x)), chain((2,), norm))


@pytest.mark.backends("tensorflow")
def test_ragged_inputs():
    import tensorflow as tf

    class Total(layers.Layer):
        def compute_output_spec(self, x):
            return keras.KerasTensor((None, 3))

        def call(self, x):
            return tf.reduce_sum(x.to_tensor(), 1)

    data = tf.RaggedTensor.from_row_lengths(X, [1, 4, 2, 5])
    model = keras.Sequential([keras.Input((None, 3), ragged=True), Total(), norm := Stock()])
    assert_sees(model, data, norm, np.add.reduceat(X, [0, 1, 5, 7]), chain((3,), norm))
    norm = Ours()  # Unlike the stock layer, it takes ragged tensors itself.
    model = randomize(keras.Sequential([keras.Input((None, 3), ragged=True), norm, Total()]))
    assert_sees(model, data, norm, X)
    beta = fisher.estimate(model, data, **EXACT).blocks[norm.name].values[3:]
    assert_close(beta, np.full(3, np.mean(np.square([1, 4, 2, 5]))))


@pytest.mark.backends("tensorflow")
def test_a_distributed_dataset():
    import tensorflow as tf

    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        model = chain((3,), norm := Stock(), Stock())
    batches = tf.data.Dataset.from_tensor_slices((X, X)).batch(11)  # One replica ends up empty.
    assert_sees(model, strategy.experimental_distribute_dataset(batches), norm, X, model)

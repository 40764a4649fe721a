import itertools
import tempfile
import tracemalloc
import warnings

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

from keras_norm.models import batches
from keras_norm.tools import measurement, recalibrate
from tests import reference
from tests.support import array, assert_close
from tests.tools.models import (
    Doubling,
    Ours,
    Stock,
    Subclassed,
    assert_holds,
    assert_unchanged,
    both_norms,
    chain,
    deep,
    deep_inputs,
    padded_tokens,
    snapshot,
    sorted_classes,
    without_graph,
)

X = sorted_classes()


def assert_exact(model, x=X):
    for norm, inputs in deep_inputs(model, x):
        assert_holds(norm, inputs)


@pytest.mark.parametrize("way", ["stages", "eager", "compiled"])
def test_deep_layers_are_exact_on_sorted_data(way, monkeypatch):
    monkeypatch.setattr(measurement, "MOST_EAGER_BATCHES", 1 if way == "compiled" else 32)
    model = deep()
    recalibrate(model if way == "stages" else without_graph(model), X, batch_size=25, verbose=0)
    assert_exact(model)


@pytest.mark.backends("torch")
@settings(max_examples=5)
@given(st.permutations(range(len(X))), st.sampled_from([20, 32, 50]))
def test_order_and_batching_do_not_matter(order, batch_size):
    model = deep()
    recalibrate(model, X[order], batch_size=batch_size, verbose=0)
    assert_exact(model)


class Sequence(keras.utils.PyDataset):
    num_batches = None

    def __getitem__(self, index):
        return X[index * 20 :][:20], np.zeros(20)


def tf_dataset():
    dataset = pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices((X, X))
    return dataset.shuffle(50).batch(20)


def data_loader():
    return pytest.importorskip("torch").utils.data.DataLoader(X, 20, shuffle=True)


@pytest.mark.parametrize(
    ("data", "steps"),
    [
        pytest.param(lambda: (X, np.zeros(len(X))), None, id="x and y"),
        pytest.param(lambda: {"x": X}, None, id="dict"),
        pytest.param(lambda: (X[i : i + 20] for i in (0, 20, 40)), None, id="generator"),
        pytest.param(Sequence, 3, id="endless PyDataset"),
        pytest.param(tf_dataset, None, marks=pytest.mark.backends("tensorflow")),
        pytest.param(data_loader, None, marks=pytest.mark.backends("torch")),
    ],
)
def test_kinds_of_data(data, steps):
    model = deep()
    recalibrate(model, data(), batch_size=20, steps=steps, verbose=0)
    assert_exact(model)


def test_steps_gives_every_layer_the_same_examples():
    class Shifting(Sequence):
        epoch = 0

        def __getitem__(self, index):
            return super().__getitem__(index)[0] + self.epoch

        def on_epoch_end(self):
            self.epoch += 1

    model = deep()
    recalibrate(model, Shifting(), steps=2, verbose=0)
    assert_exact(model, X[:40])


def test_a_subclassed_model_with_dropout_changes_only_its_statistics():
    model = Subclassed()
    model(X[:1])
    before = snapshot(model)
    recalibrate(model, X, verbose=0)
    assert_holds(model.first, X)
    kernel, bias = map(array, model.dense.weights)
    assert_holds(model.second, np.tanh(reference.batch_norm(X, [1], [0], (0,)) @ kernel + bias))
    changed = [
        variable.name
        for variable, old in zip(model.variables, before, strict=True)
        if not np.array_equal(array(variable), old)
    ]
    assert sorted(changed) == [*["moving_mean"] * 2, *["moving_variance"] * 2]


@both_norms
def test_masks(Norm):
    model = chain((4,), table := layers.Embedding(5, 3, mask_zero=True), Norm(), dtype="int32")
    tokens = np.concatenate([np.zeros((2, 4), int), padded_tokens()])
    recalibrate(model, tokens, batch_size=2, verbose=0)
    assert_holds(model.layers[-1], array(table.embeddings)[tokens[tokens > 0]])


def test_several_kept_axes_and_the_unbiased_variance(rng):
    x = rng.normal(2, 3, (7, 2, 4, 3))
    model = chain(x.shape[1:], norm := Ours((1, 3), unbiased_moving_variance=True))
    recalibrate(model, x, batch_size=4, verbose=0)
    assert_close(norm.moving_mean, x.mean((0, 2)))
    assert_close(norm.moving_variance, x.var((0, 2), ddof=1))


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
def test_a_large_mean(policy):
    x = X + np.float32(1e6)
    model = chain((3,), norm := Ours(dtype=policy))
    recalibrate(model, x, verbose=0)
    assert_close(norm.moving_mean, array(x).mean(0), 2**-24)
    assert_close(norm.moving_variance, array(x).var(0))


@both_norms
def test_renorm_state_agrees(Norm):
    model = chain((3,), norm := Norm(renorm=True))
    recalibrate(model, X, verbose=0)
    assert_holds(norm, X)
    assert_close(norm.renorm_mean, X.mean(0))
    for deviation in (norm.moving_stddev, norm.renorm_stddev):
        assert_close(deviation, np.sqrt(X.var(0) + 1e-3))


def test_a_warm_up_in_progress_does_not_wipe_the_result():
    model = keras.Sequential([keras.Input((3,)), norm := Ours()])
    model(X[:8], training=True)
    recalibrate(model, X, verbose=0)
    model(X[:8], training=True)
    assert_close(norm.moving_mean, 0.99 * X.mean(0) + 0.01 * X[:8].mean(0))


def test_an_averaging_layer_counts_the_batches_it_was_given():
    model = chain((3,), norm := Ours(momentum=1, warmup=False, averaged_batches=0))
    recalibrate(model, X, verbose=0)
    model(X[:8], training=True)
    assert_close(norm.moving_mean, (2 * X.mean(0) + X[:8].mean(0)) / 3)


def test_frozen_layers_keep_their_statistics_and_feed_the_rest():
    frozen = [Stock(trainable=False), Ours(freeze_statistics=True), Doubling(trainable=False)]
    model = chain((3,), *frozen, last := Ours())
    before = [snapshot(layer) for layer in frozen]
    with pytest.warns(UserWarning, match=f"skipped the frozen norms .'{frozen[0].name}', "):
        recalibrate(model, X, verbose=0)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        recalibrate(model, X, include_frozen=False, verbose=0)
    for layer, values in zip(frozen, before, strict=True):
        assert_unchanged(layer, values)
    assert_holds(last, array(keras.Model(model.input, last.input)(X)))
    model.trainable = False
    with pytest.warns(UserWarning, match="changed nothing"):
        recalibrate(model, X)


def test_a_shared_tower_pools_its_calls():
    tower, pair = deep(), [keras.Input((3,)), keras.Input((3,))]
    model = keras.Model(pair, [tower(side) for side in pair])
    recalibrate(model, (X[:25], X[25:]), verbose=0)
    assert_exact(tower)


def test_a_layer_that_feeds_itself_reaches_a_fixed_point():
    norm = Stock(center=False, scale=False)
    model = chain((3,), norm, *[lambda t: t * 9 + 2, norm] * 4)
    recalibrate(model, X, batch_size=50, verbose=0)
    inputs, deviation = [X], np.sqrt(array(norm.moving_variance) + 1e-3)
    for _ in range(4):
        inputs.append(9 * (inputs[-1] - array(norm.moving_mean)) / deviation + 2)
    assert_holds(norm, np.concatenate(inputs), 1e-4)


def test_time_distributed():
    model = chain((2, 3), layers.TimeDistributed(norm := Stock()))
    recalibrate(model, X.reshape(25, 2, 3), verbose=0)
    assert_holds(norm, X)


class Cell(layers.Layer):
    state_size = 3

    def build(self, input_shape):
        self.norm = Stock(name="norm")
        self.norm.build(input_shape)

    def call(self, x, states):
        return self.norm(x), states


def test_a_norm_in_a_recurrent_cell_is_named():
    model = chain((2, 3), layers.RNN(Cell(name="cell"), name="rnn"))
    with pytest.raises(ValueError, match=r"'rnn/cell/norm'.*recurrent"):
        recalibrate(model, X.reshape(25, 2, 3))


@pytest.mark.backends("jax")
def test_a_norm_whose_values_are_only_traced_is_named():
    with keras.RematScope():
        model = chain((3,), Stock(name="norm"))
    with pytest.raises(ValueError, match=r"'norm'.*traced"):
        recalibrate(model, X)


class Branching(Subclassed):
    def call(self, x):
        x = self.first(x) if x.shape[0] == 20 else x
        return self.second(x) if x.shape[0] < 20 else x


def test_a_layer_that_only_later_batches_reach():
    model = Branching()
    model(X[:20]), model(X[:10])
    recalibrate(model, X, batch_size=20, verbose=0)
    assert_holds(model.first, X[:40])
    assert_holds(model.second, X[40:])


def test_values_that_are_not_finite_are_left_out():
    x = X.copy()
    x[[3, 40], 0], x[:, 2] = (np.nan, np.inf), np.nan
    model = chain((3,), norm := Stock(name="norm"))
    old = array(norm.moving_variance)
    with pytest.warns(UserWarning, match="not finite in .'norm'"):
        recalibrate(model, x, verbose=0)
    assert_close(norm.moving_variance, [np.delete(X[:, 0], [3, 40]).var(), X[:, 1].var(), old[2]])


def test_one_pass_uses_batch_statistics_upstream():
    model = deep()
    recalibrate(model, (X[i : i + 25] for i in (0, 25)), exact=False, verbose=0)
    halves = [deep_inputs(model, half) for half in (X[:25], X[25:])]
    for (norm, first), (_, second) in zip(*halves, strict=True):
        assert_holds(norm, np.concatenate([first, second]))


def test_a_failure_midway_changes_nothing():
    class Failing(Sequence):
        num_batches, reads = 3, 0

        def __getitem__(self, index):
            self.reads += 1
            if self.reads == 8:
                raise OSError("disk")
            return super().__getitem__(index)

    model = deep()
    before = snapshot(model)
    with pytest.raises(OSError, match="disk"):
        recalibrate(without_graph(model), Failing(), verbose=0)
    assert_unchanged(model, before)
    assert not any("call" in vars(layer) for layer in model.layers)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (deep, {"data": None}, "`data` must be"),
        (deep, {"data": X[:0]}, "`data` must hold at least one batch"),
        (deep, {"data": X, "exact": "no"}, "exact='no'"),
        (deep, {"data": X, "max_bytes": -1}, "max_bytes=-1"),
        (deep, {"data": X, "include_frozen": "no"}, "include_frozen='no'"),
        (Subclassed, {"data": X}, "must be built"),
        (lambda: chain((3,), Doubling(name="d")), {"data": X}, "'d'.*Doubling.*trainable"),
        (lambda: chain((3,), Stock(dtype="float16")), {"data": X * 1e3}, "overflow float16"),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises(ValueError, match=message):
        recalibrate(model(), **options)


def test_progress_counts_every_pass(capsys):
    recalibrate(deep(), X)
    assert "6/6" in capsys.readouterr().out


@pytest.mark.backends("torch")  # Its tensors share NumPy's memory, which tracemalloc sees.
def test_a_generator_is_not_held_in_memory(rng):
    model = chain((1000, 3), Stock(), Stock())
    recalibrate(model, np.ones((1, 1000, 3)), verbose=0)
    tracemalloc.start()
    recalibrate(model, (rng.random((8, 1000, 3), "float32") for _ in range(30)), verbose=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * (8 * 1000 * 3 * 4)


@pytest.mark.backends("torch")
@pytest.mark.parametrize("exact", [True, False])
def test_frozen_layers_on_request(exact):
    model = deep()
    model.trainable = False
    recalibrate(model, X, batch_size=50, exact=exact, include_frozen=True, verbose=0)
    assert_exact(model)
    assert not any(layer.trainable for layer in model.layers)


@pytest.mark.backends("torch")
@pytest.mark.parametrize(("max_bytes", "message"), [(2000, "max_bytes=2000"), (1e9, "51 batches")])
def test_an_endless_generator_stops_at_the_limit(max_bytes, message, monkeypatch, tmp_path):
    monkeypatch.setattr(batches, "MOST_RECORDED_BATCHES", 50)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(ValueError, match=message):
        recalibrate(deep(), (X for _ in itertools.count()), max_bytes=max_bytes)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_norm_after_a_stateful_layer_is_refused():
    first, last = Stock(), Stock(name="last")
    inputs = keras.Input((2, 3), batch_size=4)
    model = keras.Model(inputs, last(layers.SimpleRNN(2, stateful=True)(first(inputs))))
    x = np.arange(48, dtype="float32").reshape(8, 2, 3)
    with pytest.raises(ValueError, match=r"'last'.*stateful"):
        recalibrate(model, x, batch_size=4, verbose=0)
    last.trainable = False
    recalibrate(model, x, batch_size=4, include_frozen=False, verbose=0)
    assert_close(first.moving_mean, x.mean((0, 1)))

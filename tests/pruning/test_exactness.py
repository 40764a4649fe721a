"""Removing channels whose gamma and beta are zero changes no output."""

import keras
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from keras import layers, ops

from keras_norm import ScaleShift, convert, prune, revert
from tests.pruning.models import (
    BLOCKS,
    assert_goes_without_a_trace,
    bn,
    chain,
    outputs,
    random_graph,
    randomized,
    removed,
    widths,
    zero,
)
from tests.support import array, assert_close


def check_random_graph(names, seed, data_format):
    model, rng = random_graph(names, seed, data_format), np.random.default_rng(seed)
    scores = {path: rng.random(width) for path, width in widths(model).items()}
    options = {"multiple_of": 1, "verbose": False}
    channels = removed(model, prune(model, 0.3, importance=scores, **options))
    assert any(map(len, channels.values()))
    before_zeroing = prune(model, channels=channels, verbose=False)
    assert_goes_without_a_trace(model, channels)
    assert_close(outputs(before_zeroing), outputs(model))


GRAPHS = (
    st.lists(st.sampled_from(BLOCKS), min_size=2, max_size=4),
    st.integers(0, 10_000),
    st.sampled_from(["channels_last", "channels_first"]),
)


@pytest.mark.backends("torch")
@given(*GRAPHS)
@example(BLOCKS, 0, "channels_last")
def test_random_graphs(names, seed, data_format):
    check_random_graph(names, seed, data_format)


@pytest.mark.slow
@pytest.mark.backends("torch")
@settings(max_examples=300)
@given(*GRAPHS)
def test_many_random_graphs(names, seed, data_format):
    check_random_graph(names, seed, data_format)


def test_the_result_trains_and_reloads_and_the_original_is_unchanged(tmp_path, rng):
    swish = layers.Activation("swish")
    gate = layers.Reshape((1, 8)), layers.Dense(8, "sigmoid")

    def gated(x):
        return x * gate[1](gate[0](ops.mean(x, 1)))

    model = chain((3, 2), layers.Dense(8), bn(), swish, gated, layers.Flatten(), layers.Dense(2))
    pruned = assert_goes_without_a_trace(model, {"bn": [1, 6]})
    before = model.get_weights()
    pruned.compile("sgd", "mse")
    kernel = array(pruned.layers[1].kernel)
    pruned.fit(rng.random((4, 3, 2)), rng.random((4, 2)), verbose=0)
    assert not np.array_equal(array(pruned.layers[1].kernel), kernel)
    assert all(map(np.array_equal, model.get_weights(), before))
    assert [(type(a), a.name) for a in pruned.layers] == [(type(a), a.name) for a in model.layers]
    pruned.save(tmp_path / "model.keras")
    assert_close(outputs(keras.saving.load_model(tmp_path / "model.keras")), outputs(pruned))


on_torch = pytest.mark.backends("torch")


@on_torch
@pytest.mark.parametrize(
    "between",
    [
        lambda: [layers.Permute((3, 1, 2)), layers.Conv2D(2, 1, data_format="channels_first")],
        lambda: [lambda x: ops.transpose(x, (0, 3, 2, 1)), layers.Flatten()],
        lambda: [lambda x: x[:, 1:, 0], lambda x: x[..., None], lambda x: ops.squeeze(x, -1)],
        lambda: [lambda x: ops.pad(x, [(0, 0), (1, 0), (0, 2), (0, 0)])],
        lambda: [ops.sigmoid, lambda x: ops.sum(x, 1), lambda x: ops.expand_dims(x, 1)],
        lambda: [lambda x: ops.max_pool(x, 2), lambda x: ops.image.resize(x, (3, 3))],
        lambda: [lambda x: x * ops.sigmoid(layers.Conv2D(1, 1)(x))],
        lambda: [lambda x: layers.concatenate([x, 2 * x], axis=1), layers.Reshape((-1, 6))],
        lambda: [lambda x: ScaleShift(scale=False)(x, scale=layers.Dense(6)(x))],
        lambda: [layers.Reshape((16, 6)), layers.Conv1DTranspose(3, 2), layers.Conv1D(2, 3)],
        lambda: [layers.Reshape((2, 2, 4, 6)), layers.Conv3D(3, 2, padding="same")],
        lambda: [ops.sigmoid, layers.EinsumDense("abcd,de->abce", (4, 4, 3))],
        lambda: [keras.Sequential([keras.Input((None, None, 6)), layers.Conv2D(2, 1)])],
        # A second norm, whose own gamma and beta are not zero, makes a constant of the zeros.
        lambda: [layers.DepthwiseConv2D(3, padding="same"), bn("second"), layers.ReLU()],
    ],
)
def test_other_layers_and_operations(between):
    model = chain((4, 4, 2), layers.Conv2D(6, 1), bn(), *between(), layers.Dense(2, use_bias=False))
    assert_goes_without_a_trace(model, {"bn": [0, 4]})


@on_torch
def test_einsum_dense_makes_channels():
    first = layers.EinsumDense("...x,xy->...y", 6, bias_axes="y")
    assert_goes_without_a_trace(chain((3, 2), first, bn(), layers.Dense(2)), {"bn": [2]})


@on_torch
def test_a_vector_that_becomes_an_image_loses_whole_maps():
    image = layers.Reshape((2, 2, 3)), bn("maps"), layers.Conv2DTranspose(2, 2, 2)
    model = chain((2,), layers.Dense(12), bn(), *image)
    assert_goes_without_a_trace(model, {"bn": [1, 4, 7, 10], "maps": [1]})


@on_torch
def test_a_fused_model_loses_the_same_channels():
    def block(x):
        return layers.ReLU()(layers.add([x, bn("branch")(layers.Dense(4)(x))]))

    model = chain((2,), layers.Dense(4), bn(), layers.LeakyReLU(), block, layers.Dense(2))
    fused = convert(model, fuse=True)
    assert sum(isinstance(layer, layers.Identity) for layer in fused.layers) == 3
    pruned = assert_goes_without_a_trace(fused, {"bn": [2], "branch": [2]})
    assert_close(outputs(revert(pruned)), outputs(fused))


class Network(keras.Model):
    """Loading it would run this constructor, with the old width."""

    def __init__(self, **options):
        inputs = keras.Input((2,))
        super().__init__(inputs, layers.Dense(2)(bn()(layers.Dense(4)(inputs))), **options)

    def get_config(self):
        return {"name": self.name}


@on_torch
def test_a_model_with_a_constructor_reloads_narrow(tmp_path):
    pruned = assert_goes_without_a_trace(randomized(Network()), {"bn": [2]})
    pruned.save(tmp_path / "model.keras")
    assert_close(outputs(keras.saving.load_model(tmp_path / "model.keras")), outputs(pruned))


@on_torch
def test_masks_still_arrive():
    def pooled(x):
        return layers.GlobalAveragePooling1D()(layers.add([x, bn("other")(layers.Dense(4)(x))]))

    def with_a_gap(x):
        return layers.Masking()(x * np.array([[1], [0], [1]], "float32"))

    model = chain((3, 2), with_a_gap, layers.Dense(4), bn(), pooled, layers.Dense(2))
    assert_goes_without_a_trace(model, {"bn": [2], "other": [2]})


@on_torch
def test_a_nested_model_with_several_inputs_and_outputs():
    a, b = keras.Input((4,)), keras.Input((3,))
    inner = keras.Model({"b": b, "a": a}, [layers.concatenate([b, a]), layers.Dense(7)(a)])

    def both(x):
        named = {name: bn(name)(layers.Dense(n)(x)) for name, n in (("a", 4), ("b", 3))}
        return layers.multiply(inner(named))

    assert_goes_without_a_trace(chain((2,), both, layers.Dense(2)), {"a": [0, 3], "b": [1]})


@on_torch
def test_groups_can_lose_different_positions_but_not_different_numbers():
    grouped = layers.Conv1D(4, 1, groups=2, name="grouped")
    model = chain((3, 2), layers.Conv1D(8, 1), bn(), grouped, bn("after"), layers.Dense(2))
    assert_goes_without_a_trace(model, {"bn": [0, 6], "after": [1, 2]})
    with pytest.raises(ValueError, match=r"'grouped' would lose \[2, 0\] inputs.*run of 4"):
        prune(model, channels={"bn": [0, 1]})


@on_torch
def test_a_shared_layer_ties_its_calls():
    inputs, shared = keras.Input((2,)), layers.Dense(3)
    branches = [shared(bn(name)(layers.Dense(4)(inputs))) for name in "ab"]
    model = randomized(keras.Model(inputs, layers.multiply(branches)))
    assert widths(prune(model, channels={"a": [1]}, verbose=False)) == {"a": 3, "b": 3}
    assert_goes_without_a_trace(model, {"a": [1], "b": [1]})


@on_torch
def test_a_norm_that_always_trains_makes_its_beta_of_a_constant():
    always = bn("second")
    steps = layers.Dense(4), bn(), lambda x: always(x, training=True), layers.Dense(2)
    model = chain((2,), *steps)
    zero(model, {"bn": [1]})
    assert_close(outputs(prune(model, channels={"bn": [1]}, verbose=False)), outputs(model))


@on_torch
@pytest.mark.parametrize(
    "between",
    [
        lambda: [ops.sigmoid, layers.Conv1D(2, 3, padding="same")],
        lambda: [ops.sigmoid, layers.ZeroPadding1D(), layers.Conv1D(2, 3)],
        lambda: [ops.sigmoid, layers.Conv1DTranspose(2, 1, strides=2)],
        lambda: [ScaleShift((1, 2))],
        lambda: [lambda x: x + layers.Dense(4)(x._keras_history.operation.input)],
    ],
)
def test_zeroed_channels_that_would_leave_a_trace_are_refused(between):
    model = chain((3, 2), layers.Dense(4), bn(), *between(), layers.Dense(2))
    zero(model, {"bn": [1]})
    with pytest.raises(ValueError, match=r"channels \[1\] of 'bn' .* no constant"):
        prune(model, channels={"bn": [1]})


@on_torch
@pytest.mark.parametrize("activation", ["relu", "sigmoid"])
def test_the_default_removes_zeroed_channels_first(activation):
    steps = layers.Dense(16), bn(), layers.Activation(activation), layers.Dense(4, use_bias=False)
    model, dead = chain((4,), *steps), [0, 3, 4, 7, 9, 10, 14, 15]
    zero(model, {"bn": dead})
    pruned = prune(model, 0.5, verbose=False)
    assert removed(model, pruned)["bn"].tolist() == dead
    assert_close(outputs(pruned), outputs(model))

"""`convert(fuse=True)`, and how `revert` and `fold` take a fused layer apart."""

import json

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import layers, ops

from keras_norm import CrossMapNormalization, ScaleShift, convert, fold, revert
from keras_norm.layers.pass_through import PassThrough
from keras_norm.models.graph import Graph
from tests.support import BACKEND, array, assert_close
from tests.tools.models import (
    Ours,
    Stock,
    assert_same_outputs,
    chain,
    kinds,
    norms_in,
    padded_tokens,
    randomize,
    sample,
    settle,
)

on_one_backend = pytest.mark.backends("torch")


def operations(model):
    return [(type(op), op.name) for op in model.operations]


def passed_through(model):
    return [layer.name for layer in model.layers if isinstance(layer, PassThrough)]


def reloaded(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


def is_stock(model):
    return "keras_norm" not in json.dumps(keras.saving.serialize_keras_object(model))


@on_one_backend
@pytest.mark.parametrize(
    ("activation", "fused"),
    [
        (layers.ReLU, True),
        (lambda: layers.ReLU(6.0), True),
        (lambda: layers.ReLU(negative_slope=0.3), True),
        (lambda: layers.LeakyReLU(0.1), True),
        (lambda: layers.Activation("swish"), True),
        (lambda: layers.Activation("hard_swish"), True),
        (lambda: ops.relu, True),
        (lambda: ops.silu, True),
        (lambda: keras.activations.relu, True),
        (lambda: layers.ReLU(0.5), False),
        (lambda: layers.ReLU(threshold=0.5), False),
        (lambda: layers.Activation("tanh"), False),
        (lambda: layers.Activation("linear"), False),
        (lambda: layers.ReLU(dtype="float16"), False),
        (lambda: layers.ReLU(activity_regularizer="l1"), False),
    ],
)
def test_activations(activation, fused, tmp_path):
    model = chain((3,), lambda x: x * 4, Stock(), activation(), layers.Dense(2))
    new = reloaded(convert(model, fuse=True), tmp_path)
    assert passed_through(new) == [model.operations[3].name] * fused
    assert_same_outputs(new, model)
    assert operations(revert(new)) == operations(model)
    assert_same_outputs(revert(new), model)


def residual_network():
    """A block with a projection, and one without."""
    inputs = keras.Input((3,))
    y = layers.ReLU(name="relu_1")(Stock()(layers.Dense(4)(inputs)))
    shortcut, y = Stock()(layers.Dense(4)(inputs)), Stock()(layers.Dense(4)(y))
    x = layers.ReLU(name="relu_2")(layers.Add(name="add_1")([shortcut, y]))
    x = layers.Add(name="add_2")([x, Stock()(layers.Dense(4)(x))])
    return randomize(keras.Model(inputs, layers.Dense(3)(x)))


def losses(model, x, y, steps=3, rate=0.05):
    if not model.compiled:
        model.compile(keras.optimizers.SGD(rate, momentum=0.9), "mse")
    return model.fit(x, y, epochs=steps, shuffle=False, verbose=0).history["loss"]


@pytest.mark.backends("tensorflow", "torch")
def test_a_residual_network_trains_saves_and_comes_apart(tmp_path):
    model = residual_network()
    new, x = convert(model, fuse=True), sample(model)
    assert passed_through(new) == ["relu_1", "add_1", "relu_2", "add_2"]
    assert_close(losses(new, x, x), losses(model, x, x))
    for actual, expected in zip(new.get_weights(), model.get_weights(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)
    taps = [keras.Model(m.input, m.get_layer("relu_2").output) for m in (new, model)]
    assert_same_outputs(*taps)
    back = revert(reloaded(new, tmp_path))
    assert is_stock(back) and operations(back) == operations(model)
    assert_close(losses(back, x, x), losses(model, x, x))
    folded = fold(back, verbose=False)
    assert not norms_in(folded) and operations(fold(new, verbose=False)) == operations(folded)


@on_one_backend
@pytest.mark.parametrize("reader", ["layer", "output", "regularizer", "second call", "attribute"])
def test_no_fusion_when_the_value_between_is_read(reader):
    x = keras.Input((3,))
    norm = Stock(activity_regularizer="l2" if reader == "regularizer" else None)
    between = norm(x)
    y = layers.ReLU()(between)
    outputs = {"layer": y * between, "output": [y, between], "second call": norm(y)}
    model = randomize(keras.Model(x, outputs.get(reader, y)))
    model.pyramid = {"P1": between} if reader == "attribute" else {}
    new = convert(model, fuse=True)
    assert not passed_through(new)
    assert_same_outputs(new, model)


ADDS = {
    "operation": (lambda y, x: y + x, True),
    "broadcast": (lambda y, x: y + ops.mean(x, 1, keepdims=True), False),
    "number": (lambda y, x: y + 1.0, False),
    "itself": (lambda y, x: layers.Add()([y, y]), False),
    "three": (lambda y, x: layers.Add()([y, x, x]), False),
    "dropout": (lambda y, x: layers.Add()([layers.Dropout(0.5)(y), x]), False),
    "dtype": (lambda y, x: layers.Add(dtype="float16")([y, x]), False),
    "difference": (lambda y, x: layers.Subtract()([y, x]), False),
}


@on_one_backend
@pytest.mark.parametrize("name", ADDS)
def test_only_a_plain_add_is_fused(name):
    add, fused = ADDS[name]
    model = chain((3,), lambda x: add(Stock()(layers.Dense(3)(x)), x))
    new = convert(model, fuse=True)
    assert len(passed_through(new)) == fused
    assert_same_outputs(new, model)
    assert operations(revert(new)) == operations(model)


@on_one_backend
def test_masked_operands_stay_with_their_add():
    def block(x):
        return layers.ReLU(name="relu")(Stock()(layers.Add()([x, Stock()(x)])))

    embedding = layers.Embedding(5, 3, mask_zero=True)
    model = chain((4,), embedding, block, layers.GlobalAveragePooling1D(), dtype="int32")
    new = convert(model, fuse=True)
    assert passed_through(new) == ["relu"]
    assert_same_outputs(new, model, padded_tokens())


@on_one_backend
def test_shared_layers_are_fused_only_if_every_call_is():
    norm, relu, other = Stock(), layers.ReLU(name="relu"), layers.ReLU()
    model = chain((3,), norm, relu, layers.Dense(3), norm, relu, Stock(), other, ops.sin, other)
    new = convert(model, fuse=True)
    assert passed_through(new) == ["relu"]
    assert_same_outputs(new, model)
    assert_same_outputs(revert(new), model)


@on_one_backend
def test_a_sequential_model_that_was_built_layer_by_layer(tmp_path):
    model = keras.Sequential([keras.Input((3,))])
    for layer in (Stock(), layers.Activation("silu", name="silu"), layers.Dense(2)):
        model.add(layer)
    stock = revert(randomize(model))
    convert(model, fuse=True, inplace=True)
    assert passed_through(model) == ["silu"]
    for one in (model, stock):
        one.add(layers.Activation("tanh"))
    assert_same_outputs(reloaded(model, tmp_path), stock)
    assert kinds(revert(model, inplace=True)) == kinds(stock)
    assert_same_outputs(model, stock)


@on_one_backend
def test_in_place_other_models_of_the_same_layers_stay_right():
    base = residual_network()
    first_norm = base.get_layer("relu_1").input
    tap = keras.Model(base.input, first_norm)
    model, x = keras.Model(base.input, ops.tanh(base.output)), sample(base)
    expected = [array(one(x)) for one in (base, tap, model)]
    convert(model, fuse=True, inplace=True)
    assert passed_through(base) == ["add_1", "relu_2", "add_2"]
    for one, values in zip((base, tap, model), expected, strict=True):
        assert_close(one(x), values)


STEPS = {
    "dense": lambda x, _: layers.Dense(3)(x),
    "norm": lambda x, _: Stock()(x),
    "silu": lambda x, _: layers.Activation("silu")(Stock()(x)),
    "add": lambda x, earlier: layers.Add()([Stock()(layers.Dense(3)(earlier)), x]),
    "both": lambda x, earlier: layers.ReLU()(Stock()(layers.Dense(3)(earlier)) + Stock()(x)),
}


@on_one_backend
@given(st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 3)), min_size=2, max_size=6))
def test_random_graphs_keep_their_results_and_the_order_of_their_weights(steps):
    values = [keras.Input((3,))]
    for step, back in steps:
        values.append(STEPS[step](values[-1], values[max(len(values) - 1 - back, 0)]))
    model = randomize(keras.Model(values[0], values[-1]))
    new = convert(model, fuse=True)
    for other in (new, keras.Model.from_config(new.get_config())):
        assert [w.path for w in other.weights] == [w.path for w in model.weights]
    assert_same_outputs(new, model)
    assert_same_outputs(fold(new, verbose=False), model)
    assert revert(new).get_config() == model.get_config()


def written_with_ours():
    """Taking it apart makes the main branch longer, so Keras lists the layers in another order."""
    inputs = keras.Input((3,))
    y = Ours(activation=layers.PReLU())(layers.Dense(5)(inputs))
    shortcut = Ours(warmup=False)(layers.Dense(3)(inputs))
    y = Ours(activation="gelu", name="out")(layers.Dense(3)(y), residual=shortcut)
    return randomize(keras.Model(inputs, y))


def test_revert_gives_a_residual_and_an_activation_layers_of_their_own(tmp_path):
    model = written_with_ours()
    x = sample(model)
    losses(model, x, x, steps=1)
    back = revert(model)
    assert is_stock(back) and back.output_names == ["out"]
    assert_same_outputs(back, model)
    assert_same_outputs(fold(model, verbose=False), model)
    loaded, expected = reloaded(back, tmp_path), losses(model, x, x)
    assert_close(losses(back, x, x), expected)
    assert_close(losses(loaded, x, x), expected)
    if BACKEND == "tensorflow":
        back.export(tmp_path / "exported", verbose=False)


class Block(layers.Layer):
    def __init__(self, norm, adds=False):
        super().__init__(name="block")
        self.norm, self.adds = norm, adds

    def call(self, x):
        return self.norm(x, residual=x) if self.adds else self.norm(x)


class Mine(Ours):
    pass


@on_one_backend
@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda: Ours(virtual_batch_size=2, name="odd"), "'odd'.*virtual_batch_size"),
        (lambda: CrossMapNormalization(name="odd"), "'odd'.*CrossMapNormalization"),
        (lambda: ScaleShift(name="odd"), "'odd'.*ScaleShift"),
        (lambda: Mine(name="odd"), "'odd'.*subclass"),
        (lambda: Block(Ours(activation="relu", name="odd")), "'block/odd'.*activation"),
        (lambda: Block(Ours(name="odd"), adds=True), "'block/odd'.*residual"),
    ],
)
def test_revert_refuses_by_name_and_changes_nothing(layer, message):
    model = chain((2, 3), Ours(activation="relu"), layer())
    before = operations(model)
    with pytest.raises(ValueError, match=message):
        revert(model, inplace=True)
    assert operations(model) == before


# The norms, and how many of them get an activation and a residual.
APPLICATIONS = {
    "ResNet50": (53, 49, 16),
    "MobileNetV2": (52, 35, 10),
    "MobileNetV3Small": (34, 23, 6),
    "EfficientNetB0": (49, 33, 0),  # Dropout lies between its norms and its adds.
}


@pytest.mark.slow
@pytest.mark.parametrize("name", APPLICATIONS)
def test_fused_applications_follow_stock(name, rng):
    options = {"input_shape": (64, 64, 3), "classes": 10, "classifier_activation": None}
    model = getattr(keras.applications, name)(weights=None, **options)
    x = sample(model, 8) * (1 if name in ("ResNet50", "MobileNetV2") else 100)
    y = rng.normal(size=(8, 10)).astype("float32")
    for layer in randomize(model).layers:
        if layer.name.endswith("_3_bn"):  # As is usual for ResNet, which is chaotic otherwise.
            layer.gamma.assign(array(layer.gamma) / 10)
    settle(model, x, rng)
    new = convert(model, fuse=True)
    calls = [call for call in Graph(new).calls if isinstance(call.operation, Ours)]
    activated = sum(call.operation.activation is not keras.activations.linear for call in calls)
    added = sum("residual" in call.kwargs for call in calls)
    assert (len(calls), activated, added) == APPLICATIONS[name]
    assert [w.path for w in new.weights] == [w.path for w in model.weights]
    expected = model.predict(x, verbose=0)
    error = np.abs(new.predict(x, verbose=0) - expected).max()
    assert error < 1e-4 and expected.std(0).mean() > 5e-3

    def train(one, x):
        keras.utils.set_random_seed(0)  # For dropout on PyTorch.
        return np.array(losses(one, x, y, steps=4, rate=1e-5))

    # Training magnifies rounding. The stock model shows by how much, when its input is rounded.
    ours, rounded = train(new, x), train(revert(model), np.nextafter(x, np.inf))
    stock = train(model, x)
    drift, floor = (np.abs(other / stock - 1) for other in (ours, rounded))
    print(f"{name}: logits {error:.1e}, losses {drift.max():.1e}, stock itself {floor.max():.1e}")
    assert drift[0] < 1e-4 and drift.max() < max(1e-4, 10 * floor.max())
    assert np.ptp(stock) > 10 * np.abs(ours - stock).max()


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("both_masked", [False, True])
def test_a_mask_outlives_the_residual(nested, both_masked):
    def block(x):
        shortcut = x if both_masked else layers.Conv1D(3, 3, padding="same")(x)
        return Ours(name="odd")(layers.Dense(3)(x), residual=shortcut)

    steps = layers.Embedding(5, 3, mask_zero=True), chain((4, 3), block) if nested else block
    model = chain((4,), *steps, layers.GlobalAveragePooling1D(), dtype="int32")
    folded = fold(model, verbose=False)
    assert_same_outputs(folded, model, padded_tokens())
    assert norms_in(folded) == ([] if both_masked else [Ours])
    if both_masked:
        assert_same_outputs(revert(model), model, padded_tokens())
    else:
        with pytest.raises(ValueError, match="odd': its residual has no mask"):
            revert(model)


def two_optimizers():
    if not hasattr(keras.optimizers, "MultiOptimizer"):
        pytest.skip("This Keras has no MultiOptimizer.")
    by_path = {".*kernel": keras.optimizers.Adam(0.01)}
    choice = keras.optimizers.OptimizerMap(keras.optimizers.SGD(0.01, 0.9), by_path)
    return keras.optimizers.MultiOptimizer(choice)


@on_one_backend
@pytest.mark.parametrize(
    "optimizer",
    [lambda: keras.optimizers.Muon(0.01, use_ema=True), keras.optimizers.Adafactor, two_optimizers],
    ids=["muon", "adafactor", "multi"],
)
def test_any_optimizers_state_follows_the_new_order_of_the_weights(optimizer, tmp_path):
    model = written_with_ours()
    x = sample(model)
    model.compile(optimizer(), "mse")
    model.train_on_batch(x, x)
    back = revert(model)
    models = back, reloaded(back, tmp_path), model
    *actual, expected = ([one.train_on_batch(x, x) for _ in range(3)] for one in models)
    assert_close(np.array(actual), np.array([expected] * 2), 1e-3)


@on_one_backend
def test_a_policy_that_was_set_after_fusing_comes_back():
    model = convert(chain((3,), Stock(), layers.ReLU()), fuse=True)
    for layer in model.layers[1:]:
        layer.dtype_policy = "mixed_bfloat16"
    back = revert(model)
    assert [layer.dtype_policy.name for layer in back.layers[1:]] == ["mixed_bfloat16"] * 2
    assert_same_outputs(back, model, tolerance=2e-2)


@on_one_backend
def test_norms_that_share_an_activation_layer_keep_their_output_names(tmp_path):
    shared, inputs = layers.LeakyReLU(0.1, name="shared"), keras.Input((3,))
    outputs = [Ours(activation=shared, name=name)(shared(inputs)) for name in "ab"]
    model = randomize(keras.Model(inputs, outputs))
    back = reloaded(revert(model), tmp_path)
    assert is_stock(back) and back.output_names == ["a", "b"] and back.get_layer("shared")
    assert_same_outputs(back, model)
    assert_same_outputs(fold(model, verbose=False), model)

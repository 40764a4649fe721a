"""What `convert` and `fold` both promise."""

import functools

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import layers, ops

from keras_norm import ScaleShift, prune
from keras_norm.tools import convert, fold
from tests.support import array, assert_close
from tests.tools.models import (
    Ours,
    Stock,
    Subclassed,
    assert_same_outputs,
    assert_unchanged,
    chain,
    keeps_call_arguments,
    kinds,
    norms_in,
    padded_tokens,
    randomize,
    sample,
    settle,
    snapshot,
)

both_tools = pytest.mark.parametrize(
    "tool", [functools.partial(convert, fuse=True), fold], ids=["convert", "fold"]
)


def tangled(across_models):
    """Nested, shared, with dict inputs, several outputs and bare operations."""
    inner = keras.Sequential(
        [keras.Input((4,)), layers.Dense(4, name="d"), Stock(name="n"), layers.ReLU()], name="inner"
    )
    middle = chain((4,), inner, layers.Dense(4), Stock(), lambda t: ops.tanh(t) * 2)
    shared = Stock(name="shared")
    a, b = keras.Input((4,), name="a"), keras.Input((4,), name="b")
    y = inner(shared(b)) if across_models else shared(b)
    x = layers.Add()([middle(shared(a)), middle(y, training=False)])
    head = layers.ReLU(name="out")(Stock(name="last")(layers.Dense(2, name="head")(x)))
    side = Stock(name="side")(layers.Dense(2)(x))
    return randomize(keras.Model({"a": a, "b": b}, {"y": head, "z": [x, side]}, name="tangled"))


@both_tools
def test_nested_and_shared_models_are_rewritten(tool):
    model = tangled(across_models=True)
    new = tool(model)
    assert_same_outputs(new, model)
    assert (new.name, new.output_names) == (model.name, model.output_names)
    assert norms_in(new).count(Stock) == (tool is fold)  # The shared norm, which feeds a model.
    inner = new.get_layer("inner")
    assert type(inner) is keras.Sequential
    assert sum(inner in getattr(layer, "layers", ()) for layer in new.layers) == 1


@both_tools
@pytest.mark.backends("tensorflow", "torch")
def test_the_result_saves_and_loads(tool, tmp_path):
    model = tangled(across_models=False)  # Keras cannot load the other, rewritten or not.
    tool(model).save(tmp_path / "new.keras")
    assert_same_outputs(keras.saving.load_model(tmp_path / "new.keras"), model)


@both_tools
def test_training_the_copy_leaves_the_original_alone(tool):
    model = chain((3,), layers.Dense(4), Stock(), layers.Dropout(0.1), layers.Dense(1))
    before, config, x = snapshot(model), model.get_config(), sample(model)
    new = tool(model)
    new.compile("sgd", "mse")
    new.train_on_batch(x, x[:, :1])
    assert np.abs(array(new(x)) - array(model(x))).max() > 1e-3
    assert_unchanged(model, before)
    assert model.get_config() == config


@both_tools
def test_flags_policies_and_layer_outputs_carry_over(tool):
    model = chain(
        (3,),
        layers.Dense(4, name="frozen"),
        Stock(name="norm"),
        layers.Activation("tanh", name="tanh"),
        layers.Dense(4, name="half", dtype="mixed_float16"),
    )
    model.trainable = False
    model.get_layer("half").trainable = True
    model.get_layer("half").bias.trainable = False
    new = tool(model)
    assert not new.trainable and not new.get_layer("frozen").trainable
    assert [w.path for w in new.weights if w.trainable] == ["half/kernel"]
    assert new.get_layer("half").dtype_policy.name == "mixed_float16"
    features = [keras.Model(m.input, m.get_layer("tanh").output) for m in (new, model)]
    assert_same_outputs(*features)


class Forgetful(layers.Layer):
    """Unregistered, and its configuration leaves out `factor`."""

    def __init__(self, factor=1.0, **kwargs):
        super().__init__(**kwargs)
        self.factor, self.dense = factor, layers.Dense(3, activation=cube)

    def call(self, x):
        return self.dense(x) * self.factor

    def get_config(self):
        return {"name": self.name}


def cube(x):
    return x * x * x


@both_tools
@pytest.mark.filterwarnings("ignore:The object being serialized")
def test_layers_that_do_not_survive_saving_are_still_copied_faithfully(tool):
    adapted = layers.Normalization()
    adapted.build((None, 3))
    adapted.set_weights([np.full(3, 2.0), np.full(3, 9.0), np.array(0)])
    adapted.finalize_state()
    model = chain(
        (3,),
        adapted,
        layers.Lambda(lambda t: ops.sin(t) + 1),
        layers.Dense(3, activation=lambda t: t / 2),
        Forgetful(factor=3.0),
        layers.Activation(functools.partial(ops.clip, x_min=-1, x_max=9)),
        Stock(),
    )
    assert_same_outputs(tool(model), model)


@pytest.mark.backends("tensorflow")
def test_an_adapted_vocabulary_carries_over():
    lookup, words = layers.StringLookup(), ops.convert_to_tensor([["a"], ["b"], ["c"]], "string")
    lookup.adapt(words)
    model = chain((1,), lookup, layers.Embedding(4, 3), Stock(), dtype="string")
    assert_same_outputs(convert(model), model, words)


class Holder(layers.Layer):
    def __init__(self, inner):
        super().__init__(name="holder")
        self.inner = inner

    def call(self, x):
        return self.inner(x)


@both_tools
def test_tied_weights_and_layers_without_a_configuration(tool):
    dense = layers.Dense(3)
    model = chain((3,), dense, layers.Activation("tanh"), Holder(dense), layers.Dense(3), Stock())
    new = tool(model)
    assert new.get_layer("holder").inner is new.get_layer(dense.name) is not dense
    assert_same_outputs(new, model)
    assert_same_outputs(tool(model := chain((3,), dense, Stock(), Holder(dense))), model)


class OwnStep(keras.Model):
    def train_step(self, *args):
        raise NotImplementedError


class OwnCall(keras.Sequential):
    def call(self, inputs, training=None, mask=None):
        return -super().call(inputs)


@pytest.mark.backends("torch")
def test_models_that_fold_refuses():
    model = Subclassed(name="mine")
    for tool in (convert, fold):
        with pytest.raises(ValueError, match="must be built"):
            tool(model)
        with pytest.raises(ValueError, match="`model` must be a Keras model"):
            tool("model.keras")
    model(np.ones((2, 3)))
    with pytest.raises(ValueError, match=r"'mine'.*Subclassed.*keras.Input"):
        fold(model)
    with pytest.raises(ValueError, match="OwnCall, has its own `call`"):
        fold(OwnCall([keras.Input((3,)), Stock()]))


@both_tools
def test_the_class_and_attributes_stay(tool):
    plain = chain((3,), layers.Dense(3, name="dense"), Stock(), layers.ReLU(name="relu"))
    model = OwnStep(plain.input, plain.output)
    model.labels, model.first = ["cat"], model.get_layer("dense")
    model.taps = {"relu": model.get_layer("relu").output}
    new = tool(model)
    assert (type(new), new.labels, new.first) == (OwnStep, ["cat"], new.get_layer("dense"))
    assert_same_outputs(keras.Model(new.input, new.taps["relu"]), model)


@keras.saving.register_keras_serializable("tests")
class Constructed(keras.Model):
    def __init__(self, units=3, **kwargs):
        inputs = keras.Input((3,))
        outputs = Stock(name="norm")(layers.Dense(units)(inputs))
        super().__init__(inputs, layers.ReLU()(outputs), **kwargs)

    def get_config(self):
        return {"name": self.name}


@keras.saving.register_keras_serializable("tests")
class Negating(Constructed):
    def predict(self, x, **kwargs):
        return super().predict(-x, **kwargs)


@both_tools
@pytest.mark.backends("torch")
@pytest.mark.parametrize("cls", [Constructed, Negating])
def test_a_model_that_its_constructor_makes_still_predicts_and_loads(tool, cls, tmp_path):
    model = randomize(cls())
    new, x = tool(model), sample(model)
    assert isinstance(new, cls) == bool(norms_in(new)) == (tool is not fold or cls is Negating)
    new.save(tmp_path / "new.keras")
    for one in (new, keras.saving.load_model(tmp_path / "new.keras")):
        assert_close(one.predict(x, verbose=0), model.predict(x, verbose=0))


@both_tools
@pytest.mark.parametrize("relu", [layers.ReLU, lambda: ops.relu], ids=["layer", "operation"])
def test_a_mask_goes_exactly_as_far_as_before(tool, relu):
    steps = layers.Embedding(5, 3, mask_zero=True), layers.Dense(3), Stock(), relu(), Stock()
    model = chain((4,), *steps, layers.GlobalAveragePooling1D(), dtype="int32")
    new = tool(model)
    assert (Stock in kinds(new)) == (tool is fold)  # The second has no neighbour to go into.
    assert_same_outputs(new, model, padded_tokens())


@both_tools
def test_an_explicit_mask_still_reaches_later_layers(tool):
    x, mask = keras.Input((4, 3)), keras.Input((4,), dtype="bool")
    y = layers.ReLU()(Stock()(layers.Dense(3)(x), mask=mask))
    model = randomize(keras.Model([x, mask], layers.GlobalAveragePooling1D()(y)))
    assert_same_outputs(tool(model), model, [sample(model, 3)[0], padded_tokens() > 0])


@both_tools
@keeps_call_arguments
def test_a_pinned_training_argument_keeps_its_reach(tool):
    pin = functools.partial
    model = chain(
        (3,),
        *(layers.Dense(3), Stock()),
        *(layers.Dense(3), pin(Stock(), training=True)),
        *(layers.Dense(3), Stock()),
        *(layers.Dense(3), pin(Stock(), training=False)),
        *(layers.Dense(3), Stock()),
    )
    new = tool(model)
    assert_same_outputs(new, model, tolerance=1e-4)
    assert kinds(new).count(Stock) == (3 if tool is fold else 0)


class Pinning(layers.Layer):
    def build(self, input_shape):
        self.dropout = layers.Dropout(0.0)

    def call(self, x):
        return self.dropout(x, training=True)


@keeps_call_arguments
def test_a_pin_inside_a_custom_layer_is_seen_too():
    model = chain((3,), Ours(), Pinning(), layers.Dense(3), Stock())
    folded = fold(model)
    assert kinds(folded) == [ScaleShift, Pinning, layers.Dense, Stock]
    assert_same_outputs(folded, model)


@keeps_call_arguments
def test_a_pin_that_would_reach_another_branch_is_refused():
    x = keras.Input((3,))
    pinned = layers.Dropout(0.0)(x, training=True)
    pinned = layers.Identity()(layers.Identity()(pinned))
    other = layers.Dropout(0.5, name="other")(x)
    other = Stock(trainable=False)(Stock(trainable=False)(layers.Dense(3)(other)))
    with pytest.raises(ValueError, match=r"\['other'\] get the `training=True`"):
        fold(keras.Model(x, pinned + other))


STEPS = {
    "dense": lambda x, _: layers.Dense(3)(x),
    "stock": lambda x, _: Stock()(x),
    "ours": lambda x, _: Ours(activation="relu", center=False)(x),
    "other axes": lambda x, _: Ours(axis=(1, 2))(x),
    "scale": lambda x, _: ScaleShift(shift_first=True)(x),
    "relu": lambda x, _: layers.ReLU()(x),
    "dropout": lambda x, _: layers.Dropout(0.5)(x),
    "skip": lambda x, earlier: x + earlier,
}


@pytest.mark.backends("tensorflow", "torch")
@given(st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 3)), min_size=3, max_size=8))
def test_random_graphs_compute_the_same(steps):
    values = [keras.Input((2, 3))]
    values.append(layers.Dense(3)(values[0]))
    for step, back in steps:
        values.append(STEPS[step](values[-1], values[max(len(values) - 1 - back, 0)]))
    model = randomize(keras.Model(values[0], values[-1]))
    converted = convert(model, fuse=True)
    folded = fold(converted, verbose=False)
    assert Stock not in kinds(converted) and not norms_in(folded)
    assert_same_outputs(converted, model)
    assert_same_outputs(folded, model)


@pytest.mark.backends("torch")
@pytest.mark.parametrize(
    "name",
    [
        "MobileNetV2",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("ResNet50", "EfficientNetB0", "DenseNet121")
        ),
    ],
)
def test_applications(name, rng):
    options = {"input_shape": (32, 32, 3), "classes": 10, "classifier_activation": None}
    model = getattr(keras.applications, name)(weights=None, **options)
    x = sample(model, 16) * (100 if name == "EfficientNetB0" else 1)
    settle(randomize(model), x, rng)
    converted, folded = convert(model, fuse=True), fold(model, verbose=False)
    assert Stock not in kinds(converted)
    assert norms_in(folded) == [Stock] * (62 if name == "DenseNet121" else 0)
    expected = array(model(x[:4]))
    errors = [np.abs(array(new(x[:4])) - expected).max() for new in (converted, folded)]
    print(f"{name}: convert {errors[0]:.1e}, fold {errors[1]:.1e}")
    assert max(errors) < 1e-4 and expected.std(0).mean() > 1e-2


def prune_first_channel(model):
    return prune(model, channels={"norm": [0]}, verbose=False)


def with_a_dead_channel(model):
    for weight in model.get_layer("norm").trainable_weights:
        weight.assign(array(weight) * (np.arange(weight.shape[0]) > 0))
    return model


@pytest.mark.parametrize("tool", [fold, prune_first_channel])
def test_settings_from_after_construction_carry_over(tool):
    convolution = layers.Conv1D(4, 3, padding="same", name="conv")
    convolution.supports_masking = True
    steps = layers.Embedding(5, 3, mask_zero=True), convolution, Stock(name="norm"), layers.ReLU()
    model = chain((4,), *steps, layers.GlobalAveragePooling1D(), layers.Dense(2), dtype="int32")
    for weight in convolution.weights:
        weight.regularizer, weight.constraint = keras.regularizers.L1(1), keras.constraints.NonNeg()
    new = tool(with_a_dead_channel(model))
    assert_same_outputs(new, model, padded_tokens())
    weights = new.get_layer("conv").weights
    assert_close(sum(new.losses), sum(np.abs(array(weight)).sum() for weight in weights))
    assert all(isinstance(weight.constraint, keras.constraints.NonNeg) for weight in weights)


@pytest.mark.parametrize("Norm", [Stock, Ours])
@pytest.mark.parametrize("tool", [fold, prune_first_channel])
def test_a_sequential_model_with_a_propagated_mask(tool, Norm):
    steps = [keras.Input((4,), dtype="int32"), layers.Embedding(5, 3, mask_zero=True)]
    steps += [layers.Dense(4), Norm(name="norm"), layers.GlobalAveragePooling1D(), layers.Dense(2)]
    model = with_a_dead_channel(randomize(keras.Sequential(steps)))
    new = tool(model)
    assert norms_in(new) == ([] if tool is fold else [Norm])
    assert_same_outputs(new, model, padded_tokens())


@pytest.mark.parametrize("tool", [fold, prune_first_channel])
def test_a_partial_as_an_activation(tool):
    last = layers.Dense(2, functools.partial(keras.activations.leaky_relu, negative_slope=0.5))
    model = with_a_dead_channel(chain((3,), layers.Dense(4, "tanh"), Stock(name="norm"), last))
    assert_same_outputs(tool(model), model)


@pytest.mark.backends("jax")
def test_pruning_between_two_steps_sees_the_latest_weights():
    model, pruned = chain((3,), layers.Dense(4), Stock(name="norm"), layers.Dense(3)), []
    model.compile("sgd", "mse")
    callback = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: pruned.append(prune_first_channel(model))
    )
    model.fit(sample(model), sample(model), batch_size=3, callbacks=[callback], verbose=0)
    assert_same_outputs(pruned[-1], prune_first_channel(model))

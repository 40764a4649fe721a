import functools
import sys
import warnings

import keras
import numpy as np
import pytest
from keras import layers

import keras_norm
from keras_norm import convert, revert
from tests.support import array, assert_close
from tests.tools.models import (
    Doubling,
    Ours,
    Stock,
    Subclassed,
    assert_same_outputs,
    assert_unchanged,
    chain,
    keeps_call_arguments,
    norms_in,
    randomize,
    sample,
    snapshot,
)

Converted = keras_norm.BatchNormalization
on_one_backend = pytest.mark.backends("torch")


@pytest.mark.parametrize(
    "options",
    [
        {"axis": 1, "momentum": 0.5, "epsilon": 0.1, "gamma_regularizer": "l2"},
        {"center": False, "scale": False},
        {"renorm": True, "renorm_clipping": {"rmax": 1.2, "dmax": 0.1}},
        {"trainable": False},
    ],
    ids=str,
)
@on_one_backend
def test_the_new_layer_predicts_and_trains_as_the_stock_one(options):
    if "renorm" in options and "renorm" not in Stock().get_config():
        pytest.skip("This Keras has no renorm.")
    model = chain((2, 3), Stock(name="norm", **options))
    new = convert(model)
    old_layer, new_layer = model.get_layer("norm"), new.get_layer("norm")
    assert (type(new_layer), type(old_layer)) == (Converted, Stock)
    assert old_layer.get_config().items() <= new_layer.get_config().items()
    assert revert(new).get_layer("norm").get_config() == old_layer.get_config()
    assert_same_outputs(new, model)
    assert_same_outputs(new, model, training=True)
    # The warm-up must not have touched statistics that were carried over.
    for actual, expected in zip(new_layer.weights, old_layer.weights, strict=True):
        assert_close(actual, array(expected))


@keras.saving.register_keras_serializable("tests")
class Cell(layers.Layer):
    """It creates its stock norm anew when it is loaded."""

    state_size = 3

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.parts = [layers.Dense(3), Stock(name="in_cell")]

    def build(self, input_shape):
        for part in self.parts:
            part.build((None, 3))

    def call(self, x, states):
        y = self.parts[1](self.parts[0](x + states[0]), training=False)
        return y, [y]


def everywhere():
    inner = keras.Sequential([Stock(name="nested"), layers.ReLU()], name="inner")
    steps = layers.TimeDistributed(Stock(name="wrapped")), inner, layers.RNN(Cell())
    return chain((2, 3), *steps, Stock(name="norm"), layers.ReLU(name="relu"))


def test_every_norm_is_reached_and_files_pass_both_ways(tmp_path):
    model = everywhere()
    new = convert(model)
    assert norms_in(new) == [Converted] * 4 and norms_in(model) == [Stock] * 4
    assert [layer.name for layer in new.layers] == [layer.name for layer in model.layers]
    assert_same_outputs(new, model)
    for source, target in ((new, model), (model, new)):
        randomize(source, seed=len(norms_in(source)[0].__module__))
        source.save_weights(tmp_path / "model.weights.h5")
        target.load_weights(tmp_path / "model.weights.h5")
        np.testing.assert_equal(target.get_weights(), source.get_weights())
    new.save(tmp_path / "new.keras")
    loaded = keras.saving.load_model(tmp_path / "new.keras")
    np.testing.assert_equal(loaded.get_weights(), new.get_weights())
    assert norms_in(revert(new)) == [Stock] * 4


@on_one_backend
def test_a_tap_on_a_norm_is_not_rectified():
    model = chain((3,), Stock(name="norm"), layers.ReLU())
    taps = [keras.Model(m.input, m.get_layer("norm").output) for m in (convert(model), model)]
    assert_same_outputs(*taps)


@on_one_backend
def test_a_subclassed_model_keeps_its_class_and_attributes():
    model = Subclassed()
    model.labels, x = ["cat"], np.ones((2, 3), "float32")
    model(x)
    new = convert(randomize(model))
    assert (type(new), type(new.first), type(new.second)) == (Subclassed, Converted, Ours)
    assert new.labels == ["cat"] and new.labels is not model.labels
    assert_same_outputs(new, model, x)


@pytest.mark.parametrize("fuse", [pytest.param(False, marks=on_one_backend), True])
def test_in_place_a_trained_model_goes_on_as_if_nothing_had_happened(fuse):
    def trained():
        keras.utils.set_random_seed(1)
        base = chain((3,), layers.Dense(3), Stock(), layers.Activation("silu"))
        model = chain((3,), base, layers.Dense(3))
        model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse")
        model.fit(x, x, verbose=0)
        model.predict(x, verbose=0)
        return model, base

    x = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")
    (model, base), (stock, _) = trained(), trained()
    weights, optimizer = list(map(id, model.weights)), model.optimizer
    for tool, kind in ((functools.partial(convert, fuse=fuse), Converted), (revert, Stock)):
        assert tool(base, inplace=True) is base  # `model` holds it, and has compiled steps.
        assert norms_in(model) == [kind] and model.train_function is None
        with warnings.catch_warnings(action="error", category=UserWarning):
            for one in (model, stock):
                one.fit(x, x, epochs=2, shuffle=False, verbose=0)
        assert_close(model.predict(x, verbose=0), stock.predict(x, verbose=0))
    assert list(map(id, model.weights)) == weights and model.optimizer is optimizer


@on_one_backend
def test_a_model_that_cannot_be_copied_converts_in_place():
    model = chain((3,), Stock())
    model.stream = (layer for layer in model.layers)
    with pytest.raises(ValueError, match=r"cannot be copied.*generator.*inplace=True"):
        convert(model)
    assert norms_in(convert(model, inplace=True)) == [Converted]


@on_one_backend
@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        (lambda _: "norm", ["norm"]),
        (lambda _: ("inner/nested", "in_cell"), ["nested", "in_cell"]),
        (lambda model: model.layers[:3], ["wrapped", "nested"]),
        (lambda model: model.get_layer("inner"), ["nested"]),
        (lambda _: [], []),
    ],
)
def test_layers_chooses_norms_and_options_are_set(choice, expected):
    model = everywhere()
    new = convert(model, layers=choice(model), synchronized=True)
    ours = [layer for layer in new._flatten_layers() if isinstance(layer, Ours)]
    assert [layer.name for layer in ours] == expected
    assert all(layer.synchronized for layer in ours)


@on_one_backend
@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"layers": ["first", "missing"]}, "missing"),
        ({"layers": 3}, "layers"),
        ({"momentum": 2}, "momentum"),
        ({"synchronised": True}, "synchronised"),
        ({"fuse": "yes"}, "fuse"),
    ],
)
def test_an_error_changes_nothing(options, name):
    model = chain((3,), Stock(name="first"), Stock())
    before = snapshot(model)
    with pytest.raises((ValueError, TypeError), match=name):
        convert(model, inplace=True, **options)
    assert norms_in(model) == [Stock, Stock]
    assert_unchanged(model, before)


@on_one_backend
@keeps_call_arguments
def test_training_false_still_holds_the_statistics():
    model = chain((3,), functools.partial(Stock(name="norm"), training=False), layers.ReLU())
    new, x = convert(model, fuse=True), sample(model)
    assert_close(new(x, training=True), array(model(x)))
    np.testing.assert_equal(new.get_weights(), model.get_weights())


@on_one_backend
@pytest.mark.parametrize("fuse", [False, True])
def test_a_policy_map_keeps_each_layers_dtype(fuse):
    policies = keras.dtype_policies.DTypePolicyMap("float32")
    policies["half.*"] = "mixed_float16"
    names = {"half_dense": functools.partial(layers.Dense, 3), "half_norm": Stock}
    names |= {"dense": functools.partial(layers.Dense, 3), "norm": Stock, "relu": layers.ReLU}
    model = chain((3,), *(cls(name=name, dtype=policies) for name, cls in names.items()))
    new = convert(model, fuse=fuse)
    for other in (new, revert(new), keras_norm.fold(new, verbose=False)):
        assert other.get_layer("half_dense").compute_dtype == "float16"
        assert all(x.compute_dtype == model.get_layer(x.name).compute_dtype for x in other.layers)
        assert_same_outputs(other, model, tolerance=2**-8)


@on_one_backend
@keeps_call_arguments
def test_layers_that_stay_are_named():
    def masked(x):
        return Stock(axis=1, name="masked")(x, mask=keras.ops.ones_like(x[..., 0], "bool"))

    model = chain((3, 3), layers.Masking(), Stock(axis=1), Doubling(name="doubling"), masked)
    with pytest.warns(UserWarning, match=r"(?s)'doubling'.*Doubling.*'masked': its `mask`"):
        new = convert(model)
    assert norms_in(new) == [Converted, Doubling, Stock]
    assert_same_outputs(new, model)


@on_one_backend
@pytest.mark.parametrize("fuse", [False, True])
def test_work_grows_linearly_with_depth(fuse):
    def calls(depth):
        def block(x):
            return layers.ReLU()(layers.Add()([x, Stock()(x * 2)]))

        model, count = chain((2,), *[block] * depth), 0

        def profile(frame, event, _):
            nonlocal count
            count += event == "call"

        with pytest.MonkeyPatch.context() as patch:
            # Other tests' models are alive too, and have nothing to do with this one's depth.
            patch.setattr("gc.get_objects", lambda: [model])
            sys.setprofile(profile)
            try:
                revert(convert(model, inplace=True, fuse=fuse), inplace=True)
            finally:
                sys.setprofile(None)
        return count

    assert calls(24) < 4.2 * calls(6)

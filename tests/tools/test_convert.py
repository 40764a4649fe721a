import functools

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_norm.tools import convert
from tests.support import array, assert_close
from tests.tools.models import (
    Doubling,
    Ours,
    Stock,
    Subclassed,
    assert_same_outputs,
    both_norms,
    chain,
    kinds,
    randomize,
    sample,
)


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
def test_the_new_layer_predicts_and_trains_as_the_stock_one(options):
    model = chain((2, 3), Stock(name="norm", **options))
    new = convert(model)
    old_layer, new_layer = model.get_layer("norm"), new.get_layer("norm")
    assert type(new_layer) is Ours
    assert old_layer.get_config().items() <= new_layer.get_config().items()
    assert_same_outputs(new, model)
    assert_same_outputs(new, model, training=True)
    # The warm-up must not have touched statistics that were carried over.
    for actual, expected in zip(new_layer.weights[:-1], old_layer.weights, strict=True):
        assert_close(actual, array(expected))


@pytest.mark.parametrize(
    ("activation", "fused"),
    [
        (layers.ReLU, True),
        (lambda: layers.Activation("relu"), True),
        (lambda: ops.relu, True),
        (lambda: keras.activations.relu, True),
        (lambda: layers.ReLU(0.5), False),
        (lambda: layers.ReLU(threshold=0.5), False),
        (lambda: functools.partial(keras.activations.relu, negative_slope=0.1), False),
        (lambda: layers.Activation("tanh"), False),
        (lambda: layers.ReLU(dtype="float16"), False),
        (lambda: layers.ReLU(activity_regularizer="l1"), False),
    ],
)
@both_norms
def test_only_a_plain_relu_is_fused(Norm, activation, fused):
    model = chain((3,), Norm(name="norm"), activation(), layers.Dense(2))
    new = convert(model)
    assert (new.get_layer("norm").activation is keras.activations.relu) == fused
    assert len(new.operations) == len(model.operations) - fused
    assert_same_outputs(new, model)


@pytest.mark.parametrize("reader", ["layer", "output", "regularizer", "second call"])
def test_no_fusion_when_the_value_between_is_read(reader):
    x = keras.Input((3,))
    norm = Stock(activity_regularizer="l2" if reader == "regularizer" else None)
    between = norm(x)
    y = layers.ReLU()(between)
    outputs = {"layer": y + between, "output": [y, between], "second call": norm(y)}
    model = randomize(keras.Model(x, outputs.get(reader, y)))
    new = convert(model)
    assert layers.ReLU in kinds(new)
    assert_same_outputs(new, model)
    assert_close(sum(new.losses, ops.zeros(())), array(sum(model.losses, ops.zeros(()))))


def test_a_shared_norm_stays_shared_and_is_fused_if_every_call_is():
    norm = Stock()
    model = chain((3,), norm, layers.ReLU(), layers.Dense(3), norm, layers.ReLU(), layers.Dense(3))
    new = convert(model)
    assert sorted(kind.__name__ for kind in kinds(new)) == ["Dense", "Dense", Ours.__name__]
    assert_same_outputs(new, model)


def test_sequential_stays_sequential():
    model = keras.Sequential([layers.Dense(3), Stock(), layers.ReLU()], name="stack")
    model.build((None, 2))
    new = convert(randomize(model))
    assert type(new) is keras.Sequential and kinds(new) == [layers.Dense, Ours]
    assert_same_outputs(new, model)


def test_training_false_still_holds_the_statistics():
    model = chain((3,), functools.partial(Stock(name="norm"), training=False), layers.ReLU())
    new, x = convert(model), sample(model)
    assert_close(new(x, training=True), array(model(x)))
    np.testing.assert_array_equal(
        *(array(m.get_layer("norm").moving_mean) for m in (new, model)), strict=True
    )


def test_mixed_precision():
    keras.config.set_dtype_policy("mixed_float16")
    model = chain((3,), layers.Dense(3), Stock(name="norm"), layers.ReLU(), layers.Dense(3))
    keras.config.set_dtype_policy("float32")
    new = convert(model)
    assert kinds(new) == [layers.Dense, Ours, layers.Dense]
    assert new.get_layer("norm").dtype_policy.name == "mixed_float16"
    assert_same_outputs(new, model, tolerance=2**-10)


def test_layers_that_stay_are_named():
    steps = Doubling(name="doubling"), Subclassed(name="block"), Stock(name="plain")
    model = chain((3,), *steps)
    with pytest.warns(UserWarning, match=r"(?s)'doubling'.*Doubling.*'block/first'.*Subclassed"):
        new = convert(model)
    assert kinds(new) == [Doubling, Subclassed, Ours]
    assert_same_outputs(new, model)


def test_a_layer_whose_mask_ours_would_refuse_stays():
    model = chain((3, 3), layers.Masking(), Stock(axis=1, name="norm"))
    with pytest.warns(UserWarning, match="'norm': its mask"):
        assert_same_outputs(convert(model), model)

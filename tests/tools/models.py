"""Small models and checks that the tools' tests share."""

import keras
import numpy as np
import pytest
from keras import layers, tree

from keras_norm import MovingStatsNormalization, recalibrate
from keras_norm.models.layers import layer_paths
from tests import reference
from tests.support import array, assert_close

Stock, Ours = layers.BatchNormalization, MovingStatsNormalization
both_norms = pytest.mark.parametrize("Norm", [Stock, Ours], ids=["stock", "ours"])
# In older graphs the model's `training` overrides a call's, and a propagated mask is an argument.
keeps_call_arguments = pytest.mark.skipif(
    tuple(map(int, keras.__version__.split(".")[:2])) < (3, 16),
    reason="This Keras does not keep a call's arguments as they were given.",
)


def randomize(model, seed=0):
    """Give every weight a value that a missing term would show."""
    rng = np.random.default_rng(seed)
    for weight in model.weights:
        blank = "kernel" in weight.name and not array(weight).any()
        if weight.name in ("gamma", "moving_variance", "moving_stddev", "renorm_stddev"):
            weight.assign(rng.uniform(0.5, 1.5, weight.shape))
        elif blank or weight.name in ("beta", "moving_mean", "bias", "renorm_mean", "alpha"):
            weight.assign(rng.normal(0, 0.3, weight.shape))
    return model


def chain(shape, *steps, dtype=None):
    """A randomized Functional model that applies layers or functions in turn."""
    x = inputs = keras.Input(shape, dtype=dtype)
    for step in steps:
        x = step(x)
    return randomize(keras.Model(inputs, x))


def sample(model, examples=6):
    rng = np.random.default_rng(1)
    inputs = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
    return tree.map_structure(
        lambda t: rng.normal(size=(examples, *t.shape[1:])).astype("float32"), inputs
    )


def assert_same_outputs(new, old, x=None, tolerance=2e-5, training=False):
    x = sample(old) if x is None else x
    actual, expected = new(x, training=training), old(x, training=training)
    tree.assert_same_structure(actual, expected)
    for a, b in zip(tree.flatten(actual), tree.flatten(expected), strict=True):
        assert a.dtype == b.dtype
        assert_close(a, array(b), tolerance)


def kinds(model):
    return [type(layer) for layer in model.layers if not isinstance(layer, layers.InputLayer)]


def norms_in(model):
    return [type(layer) for layer in layer_paths(model) if isinstance(layer, (Stock, Ours))]


def settle(model, x, rng):
    """Statistics near the data's: with arbitrary ones the input fades."""
    recalibrate(model, x, exact=False, verbose=0)
    for weight in model.weights:
        if weight.name == "moving_variance":
            weight.assign(array(weight) * rng.uniform(1, 1.6, weight.shape))


def snapshot(model):
    return [array(variable) for variable in model.variables]


def assert_unchanged(model, before):
    np.testing.assert_equal(snapshot(model), before)


def padded_tokens():
    return np.array([[1, 2, 3, 0], [4, 0, 0, 0], [2, 2, 1, 4]])


class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        # Created in another order than they run in.
        self.second, self.first = Ours(name="second"), Stock(name="first")
        self.dropout, self.dense = layers.Dropout(0.5), layers.Dense(3, activation="tanh")

    def call(self, x):
        return self.second(self.dense(self.dropout(self.first(x))))


class Doubling(Stock):
    def call(self, inputs, training=None, mask=None):
        return super().call(2 * inputs, training=training, mask=mask)


def sorted_classes():
    """Fifty examples of two distant classes, one after the other."""
    x = np.random.default_rng(2).normal(size=(50, 3))
    x[25:] += (6, -4, 2)
    return x.astype("float32")


def deep():
    """Three norms that feed each other."""
    steps = [keras.Input((3,), name="x")]
    for Norm in (Stock, Ours, Stock):
        steps += [layers.Dense(3), Norm(), layers.Dropout(0.3), layers.ReLU()]
    return randomize(keras.Sequential(steps))


def deep_inputs(model, x):
    """Each norm of `deep` with what it receives when all normalize over the whole of `x`."""
    for dense, norm in zip(model.layers[::4], model.layers[1::4], strict=True):
        x = x @ array(dense.kernel) + array(dense.bias)
        yield norm, x
        x = reference.batch_norm(x, array(norm.gamma), array(norm.beta), (0,), relu=True)


def assert_holds(norm, inputs, tolerance=2e-5):
    """The moving statistics are those of `inputs`, an array of rows."""
    assert_close(norm.moving_mean, inputs.mean(0, dtype="float64"), tolerance)
    assert_close(norm.moving_variance, inputs.var(0, dtype="float64"), tolerance)


def without_graph(inner):
    """`inner` as the only layer of a subclassed model."""

    class Wrapper(keras.Model):
        def call(self, x):
            return self.inner(x)

    model = Wrapper()
    model.inner, model.built = inner, True
    return model

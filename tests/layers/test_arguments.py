import keras
import numpy as np
import pytest

from keras_norm import CrossMapNormalization as CrossMap
from keras_norm import MovingStatsNormalization as Norm
from keras_norm import ScaleShift

pytestmark = pytest.mark.backends("jax", "tensorflow", "torch", "numpy")


@pytest.mark.parametrize(
    ("layer", "name", "value"),
    [
        (Norm, "momentum", 1.5),
        (Norm, "momentum", -0.1),
        (Norm, "momentum", float("nan")),
        (Norm, "epsilon", -1e-3),
        (Norm, "axis", (1, 1)),
        (Norm, "axis", 1.0),
        (Norm, "axis", None),
        (Norm, "virtual_batch_size", 0),
        (Norm, "renorm_momentum", 2),
        (Norm, "warmup", "no"),
        (Norm, "averaged_batches", 3),
        (Norm, "frozen_weights", ["moving_mean"]),
        (Norm, "implementation", "fast"),
        (CrossMap, "size", 0),
        (CrossMap, "size", 2.5),
        (CrossMap, "size", (1, -1)),
        (CrossMap, "k", 0),
        (CrossMap, "alpha", -1),
        (CrossMap, "beta", float("inf")),
        (ScaleShift, "scale", "2"),
        (ScaleShift, "shift", [1, 2]),
        (ScaleShift, "shift_axis", True),
    ],
)
def test_a_bad_value_is_named_at_once(layer, name, value):
    with pytest.raises(ValueError, match=f"`{name}` must be") as error:
        layer(**{name: value})
    assert f"{name}={value!r}" in str(error.value)


@pytest.mark.parametrize("clipping", [{"max": 1}, {"rmin": 2, "rmax": 1}, {"dmax": -1}, 3])
def test_bad_renorm_clipping(clipping):
    with pytest.raises(ValueError, match="renorm_clipping"):
        Norm(renorm=True, renorm_clipping=clipping)


@pytest.mark.parametrize(
    ("layer", "options", "cause"),
    [
        *[(layer, {"axis": 3}, "range -3 to 2") for layer in (Norm, CrossMap, ScaleShift)],
        *[(layer, {"axis": (2, -1)}, "repeated") for layer in (Norm, CrossMap, ScaleShift)],
        *[(layer, {"axis": 1}, "must be known, not None") for layer in (Norm, ScaleShift)],
        (Norm, {"reduce_axes": 0}, "change `reduce_axes`"),
        (ScaleShift, {"shift_axis": 0}, "batch axis"),
        (CrossMap, {"axis": ()}, "at least one axis"),
        (CrossMap, {"axis": 1, "size": 10**9}, "unknown length"),
    ],
)
def test_a_bad_fit_to_the_input_builds_nothing(layer, options, cause):
    layer = layer(**options)
    with pytest.raises(ValueError, match=cause):
        layer(keras.Input((None, 4)))
    assert not layer.weights


def test_axis_and_reduce_axes_exclude_each_other():
    with pytest.raises(ValueError, match="not both"):
        Norm(axis=-1, reduce_axes=0)


@pytest.mark.parametrize("layer", [Norm, ScaleShift])
def test_a_changed_feature_count(layer):
    layer = layer()
    layer(np.ones((2, 3), "float32"))
    with pytest.raises(ValueError, match=r"axis 1 of input shape to have value 3"):
        layer(np.ones((2, 1), "float32"))

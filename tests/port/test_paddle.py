"""Paddle is too large a dependency for the suite, so these compare with its formulas."""

import keras
import numpy as np
import pytest

from keras_norm import port
from tests import reference
from tests.support import assert_close, dtype_of


@pytest.mark.backends("torch")
@pytest.mark.parametrize(
    ("operation", "settings", "formula"),
    [
        ("local_response_norm", {"size": 5}, ((2, 2), 2e-5, 0.75, 1, [3])),
        ("LocalResponseNorm", {"size": 4, "data_format": "NCHW"}, ((2, 1), 2.5e-5, 0.75, 1, [1])),
        (
            "local_response_norm",
            {"size": 2, "alpha": 3, "beta": 0.5, "k": 2, "data_format": "NCHW", "axis": -1},
            ((1, 0), 1.5, 0.5, 2, [3]),
        ),
        ("lrn", {"data_format": "NHWC"}, ((2, 2), 1e-4, 0.75, 1, [3])),
        ("lrn", {"n": 4, "alpha": 0.01, "axis": 1}, ((1, 2), 0.01, 0.75, 1, [1])),
    ],
)
def test_lrn(operation, settings, formula, rng):
    x = rng.normal(0, 50, (2, 6, 1, 7)).astype("float32")
    assert_close(port.from_paddle(operation, **settings)(x), reference.cross_map_norm(x, *formula))


@pytest.mark.parametrize(
    ("settings", "dtype", "expected"),
    [
        ({}, "float32", [1, 100]),
        ({"scale": 2.5, "bias": -1}, "float32", [1.5, 249]),
        ({"scale": np.array([0.5]), "bias": 3, "bias_after_scale": False}, "float32", [2, 51.5]),
        ({"scale": 2.0, "bias": 1.0}, "int8", [3, -55]),
        ({"scale": 0.5, "bias": -2.9, "input_dtype": "int32"}, "int32", [-2, -2]),
        ({"scale": 0.5, "input_dtype": np.float32}, "float32", [0.5, 50]),
    ],
)
def test_scale(settings, dtype, expected):
    layer = port.from_paddle("scale", name="mine", **settings)
    y = layer(np.array([[1, 100]], dtype))
    assert (dtype_of(y), layer.name, layer.weights) == (dtype, "mine", [])
    np.testing.assert_array_equal(keras.ops.convert_to_numpy(y), [expected])


@pytest.mark.parametrize(
    ("operation", "settings", "message"),
    [
        ("batch_norm", {}, "operation='batch_norm'"),
        ("local_response_norm", {}, "size=None"),
        ("local_response_norm", {"n": 5}, "takes only"),
        ("lrn", {"data_format": "CHWN"}, "data_format='CHWN'"),
        ("scale", {"act": "relu"}, "keras.layers.Activation"),
        ("scale", {"scale": [1, 2]}, "one element"),
    ],
)
def test_refusals(operation, settings, message):
    with pytest.raises(ValueError, match=message):
        port.from_paddle(operation, **settings)

"""The part of `keras.ops` that the definitions use, for NumPy arrays.

On a small tensor each call of `keras.ops` costs ten times its arithmetic. An adapter may then run
the same definition on NumPy views instead.
"""

import types
from typing import Any

import keras
import numpy as np

_AS_IN_NUMPY = "abs broadcast_to clip expand_dims logical_and logical_or maximum ones sqrt where"

NUMPY = types.SimpleNamespace(
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    all=lambda x: x.all(),
    any=lambda x: x.any(),
    cast=lambda x, dtype: np.asarray(x, dtype),
    ones_like=lambda x: np.ones(x.shape, x.dtype),
    relu=lambda x: np.maximum(x, 0),
    rsqrt=lambda x: 1 / np.sqrt(x),
    shape=lambda x: x.shape,
    stack=np.array,
    stop_gradient=lambda x: x,
    sum=lambda x, axis, keepdims=False: np.add.reduce(x, axis, keepdims=keepdims),
)


def namespace(x: Any) -> Any:
    """The operations that suit `x`."""
    return NUMPY if isinstance(x, (np.ndarray, np.generic)) else keras.ops

"""Each operation's definition and closed-form gradient, in plain tensor operations.

Arguments arrive checked.
"""

import importlib
from typing import Any

import keras

type Tensor = Any
"""A tensor of the backend, whose class is not known until Keras is imported."""

type Tensors = dict[str, Tensor]

ops: Any = importlib.import_module(
    "keras_norm.maths.torch_ops" if keras.backend.backend() == "torch" else "keras.ops"
)
_DTYPE_NAMES: dict[Any, str] = getattr(ops, "DTYPE_NAMES", {})


def dtype_of(x: Tensor) -> str:
    return _DTYPE_NAMES.get(x.dtype) or keras.backend.standardize_dtype(x.dtype)


def working_dtype(dtype: str) -> str:
    """The dtype of the arithmetic and the statistics for data of `dtype`."""
    return "float64" if dtype == "float64" else "float32"

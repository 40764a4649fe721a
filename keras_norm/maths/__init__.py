"""The definition of each operation, in `keras.ops` alone. Arguments arrive checked.

A scalar zero is always the integer: Keras converts 0.0 in a way that `torch.compile` cannot trace.
"""

from typing import Any

import keras

Tensor = Any


def dtype_of(x: Tensor) -> str:
    return keras.backend.standardize_dtype(x.dtype)


def working_dtype(dtype: str) -> str:
    """The dtype of the arithmetic and the statistics for data of `dtype`."""
    return "float64" if dtype == "float64" else "float32"

"""The definition of each operation, in `keras.ops` alone. Arguments arrive checked.

A scalar zero is always the integer: Keras converts 0.0 in a way that `torch.compile` cannot trace.
"""

from typing import Any

import keras
import numpy as np

Tensor = Any


def dtype_of(x: Tensor) -> str:
    if type(x) is np.ndarray and x.dtype == np.float32:  # NumPy is slow to spell out a dtype.
        return "float32"
    return keras.backend.standardize_dtype(x.dtype)


def working_dtype(dtype: str) -> str:
    """The dtype of the arithmetic and the statistics for data of `dtype`."""
    return "float64" if dtype == "float64" else "float32"


def pad(x: Tensor, axis: int, before: int, after: int) -> Tensor:
    """`x` with zeros before and after it along `axis`."""
    if keras.backend.backend() != "torch":
        widths = [(before, after) if a == axis else (0, 0) for a in range(len(x.shape))]
        return keras.ops.pad(x, widths)
    # `ops.pad` takes a new name on each call, which makes `torch.compile` start over.
    head, tail = (
        keras.ops.zeros((*x.shape[:axis], n, *x.shape[axis + 1 :]), x.dtype)
        for n in (before, after)
    )
    return keras.ops.concatenate([head, x, tail], axis)

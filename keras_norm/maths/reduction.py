"""Sums over the reduced axes that keep their digits, and the broadcast that undoes them."""

import keras

from keras_norm.axes import Axes
from keras_norm.maths import Tensor, dtype_of
from keras_norm.maths.arrays import NUMPY, namespace

_LONGEST_FLOAT32_SUM = 1024


def _long_axes(x: Tensor, reduced: Axes) -> Axes:
    """The axes to add up in float64, on the backends that add one value after another."""
    in_sequence = namespace(x) is NUMPY or keras.backend.backend() == "tensorflow"
    if not in_sequence or dtype_of(x) == "float64":
        return ()
    terms, long_axes = 1, []
    for axis in reduced:
        n = x.shape[axis]
        if n is None or terms * n > _LONGEST_FLOAT32_SUM:
            long_axes.append(axis)
        else:
            terms *= n
    return tuple(long_axes)


def total(x: Tensor, reduced: Axes) -> Tensor:
    """The sum of `x` for each feature."""
    ops = namespace(x)
    long_axes = _long_axes(x, reduced)
    if not long_axes:
        return ops.sum(x, axis=reduced) if reduced else x
    short_axes = tuple(axis for axis in reduced if axis not in long_axes)
    partial = ops.sum(x, axis=short_axes, keepdims=True) if short_axes else x
    return ops.cast(ops.sum(ops.cast(partial, "float64"), axis=reduced), x.dtype)


def align(values: Tensor, reduced: Axes) -> Tensor:
    """Per-feature `values` in a shape that broadcasts against the input."""
    if not reduced or reduced[-1] == len(reduced) - 1:  # They all lead.
        return values
    if keras.backend.backend() == "torch":  # There, `expand_dims` takes four times as long.
        rank = len(values.shape) + len(reduced)
        return values[tuple([None if axis in reduced else slice(None) for axis in range(rank)])]
    return namespace(values).expand_dims(values, reduced)


def spread(values: Tensor, x: Tensor, reduced: Axes) -> Tensor:
    """As `align`, written so that automatic differentiation sums as carefully as `total`."""
    ops = namespace(values)
    long_axes = () if ops is NUMPY else _long_axes(x, reduced)
    if not long_axes:
        return align(values, reduced)
    shape = [1 if a in reduced and a not in long_axes else n for a, n in enumerate(ops.shape(x))]
    wide = ops.cast(ops.expand_dims(values, reduced), "float64")
    return ops.cast(ops.broadcast_to(wide, shape), values.dtype)

"""Sums over the reduced axes that keep their digits, and the broadcast that undoes them."""

import itertools

import keras

from keras_norm.axes import Axes, complement
from keras_norm.maths import Tensor, dtype_of, ops

_LONGEST_FLOAT32_SUM = 1024
_MOST_TENSORFLOW_RUNS = 5  # Of axes that are in turn broadcast and not.


def _adds_in_sequence(x: Tensor) -> bool:
    """Whether a sum adds one value after another. Accelerators add in a tree, which is accurate."""
    backend = keras.backend.backend()
    if backend == "tensorflow":
        return "CPU" in (x.device or keras.distribution.list_devices()[0]).upper()
    return backend == "numpy"


def _long_axes(x: Tensor, reduced: Axes) -> Axes:
    """The axes to add up in float64."""
    if not _adds_in_sequence(x) or dtype_of(x) == "float64":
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
    if _too_many_runs(x, reduced):  # The sum's gradient would be such a broadcast.
        x = ops.transpose(x, reduced + complement(reduced, len(x.shape)))
        reduced = tuple(range(len(reduced)))
    long_axes = _long_axes(x, reduced)
    if not long_axes:
        return ops.sum(x, reduced) if reduced else x
    short_axes = tuple(axis for axis in reduced if axis not in long_axes)
    partial = ops.sum(x, short_axes, keepdims=True) if short_axes else x
    return ops.cast(ops.sum(ops.cast(partial, "float64"), reduced), x.dtype)


def _too_many_runs(x: Tensor, reduced: Axes) -> bool:
    if len(x.shape) <= _MOST_TENSORFLOW_RUNS or keras.backend.backend() != "tensorflow":
        return False
    runs = itertools.groupby(range(len(x.shape)), reduced.__contains__)
    return len(list(runs)) > _MOST_TENSORFLOW_RUNS


def align(values: Tensor, x: Tensor, reduced: Axes) -> Tensor:
    """`values`, which lack the `reduced` axes of `x`, in a shape that broadcasts against it."""
    if not reduced or reduced[-1] == len(reduced) - 1:  # They all lead.
        return values
    values = ops.expand_dims(values, reduced)
    for axis in reduced[1:] if _too_many_runs(x, reduced) else ():
        values = ops.take(values, ops.zeros((ops.shape(x)[axis],), "int32"), axis)
    return values


def spread(values: Tensor, x: Tensor, reduced: Axes) -> Tensor:
    """As `align`, written so that automatic differentiation sums as carefully as `total`."""
    long_axes = _long_axes(x, reduced)
    if not long_axes or _too_many_runs(x, reduced):
        return align(values, x, reduced)
    shape = [1 if a in reduced and a not in long_axes else n for a, n in enumerate(ops.shape(x))]
    wide = ops.cast(ops.expand_dims(values, reduced), "float64")
    return ops.cast(ops.broadcast_to(wide, shape), values.dtype)


def pad(x: Tensor, axis: int, before: int, after: int) -> Tensor:
    """`x` with zeros before and after it along `axis`."""
    return ops.pad(x, [(before, after) if a == axis else (0, 0) for a in range(len(x.shape))])

"""Means and variances that stay accurate at any offset.

Statistics travel as one tensor of shape `(4, *kept dimensions)`, with these rows:

- pivot: the float nearest the mean. It carries no gradient.
- offset: the rest of the mean. Subtracting the pivot first keeps large means from cancelling.
- variance: biased. NaN if the squares overflow, so that no output hides the overflow.
- count: how many values the mask left. With none, the mean and variance are 0.
"""

import math

from keras_norm.axes import Axes
from keras_norm.maths import Tensor, dtype_of, working_dtype
from keras_norm.maths.arrays import namespace
from keras_norm.maths.reduction import align, total


def rows(statistics: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return statistics[0], statistics[1], statistics[2], statistics[3]


def _rounded(value: Tensor) -> Tensor:
    """`value`, hidden from compilers that would fuse its last product into only some uses."""
    ops = namespace(value)
    return ops.where(ops.abs(value) < math.inf, value, math.nan)


def _pack(pivot: Tensor, offset: Tensor, squares: Tensor, count: Tensor, divisor: Tensor) -> Tensor:
    """From a rough pivot, the mean's offset from it, and the sum of squares around it."""
    ops = namespace(pivot)
    variance = squares / divisor - offset * offset
    variance = ops.where(squares < math.inf, ops.where(variance < 0, 0, variance), math.nan)
    nearest = pivot + _rounded(ops.stop_gradient(offset))
    rest = offset - (nearest - pivot)
    # What is left of a constant's offset is rounding noise, and its output should be exactly beta.
    noise = ops.abs(rest) <= ops.abs(offset) * (1e-6 if dtype_of(rest) == "float32" else 2e-15)
    rest = rest - ops.stop_gradient(ops.where(noise, rest, 0))
    return ops.stack([nearest, rest, variance, count])


def measure(x: Tensor, mask: Tensor = None, *, reduced: Axes) -> Tensor:
    """The statistics of `x` where the full-rank `mask` is true."""
    ops = namespace(x)
    dtype, shape = working_dtype(dtype_of(x)), ops.shape(x)
    x = ops.cast(x, dtype)
    if mask is None:
        sums = total(ops.stop_gradient(x), reduced)
        count = ops.ones_like(sums)
        for axis in reduced:
            n = shape[axis]
            count = count * (float(n) if isinstance(n, int) else ops.cast(n, dtype))
    else:
        x = ops.where(mask, x, 0)
        sums = total(ops.stop_gradient(x), reduced)
        along_reduced = [n if axis in reduced else 1 for axis, n in enumerate(shape)]
        weights = ops.cast(mask, dtype) * ops.ones(along_reduced, dtype)
        count = ops.ones_like(sums) * total(weights, reduced)
    divisor = ops.maximum(count, 1.0)
    pivot = _rounded(sums / divisor)
    centred = x - align(pivot, reduced)
    if mask is not None:
        centred = ops.where(mask, centred, 0)
    offset = total(centred, reduced) / divisor
    return _pack(pivot, offset, total(centred * centred, reduced), count, divisor)


def pool(statistics: Tensor, axis: int) -> Tensor:
    """The statistics of the union of the sets that lie along kept axis `axis`."""
    ops = namespace(statistics)
    pivots, offsets, variances, counts = rows(statistics)
    count = ops.sum(counts, axis)
    divisor = ops.maximum(count, 1.0)
    pivot = _rounded(ops.stop_gradient(ops.sum(counts * pivots, axis) / divisor))
    distances = ops.where(counts > 0, (pivots - ops.expand_dims(pivot, axis)) + offsets, 0)
    offset = ops.sum(counts * distances, axis) / divisor
    squares = ops.sum(counts * (variances + distances * distances), axis)
    return _pack(pivot, offset, squares, count, divisor)


def average(statistics: Tensor) -> Tensor:
    """The size-weighted average of the sets that lie along the first kept axis."""
    ops = namespace(statistics)
    pivots, offsets, variances, counts = rows(statistics)
    count = ops.sum(counts, 0)
    weights = counts / ops.maximum(count, 1.0)
    return ops.stack([*(ops.sum(weights * row, 0) for row in (pivots, offsets, variances)), count])


def unbias(statistics: Tensor) -> Tensor:
    ops = namespace(statistics)
    pivot, offset, variance, count = rows(statistics)
    return ops.stack([pivot, offset, variance * (count / ops.maximum(count - 1, 1.0)), count])

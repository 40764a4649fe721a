"""Means and variances that stay accurate at any offset.

A float32 cannot hold a mean of 1e6 to better than 0.03, and a sum of squares around zero would
lose the variance entirely. So values are summed around a pivot that lies near their mean, and the
mean is kept in two parts.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from keras_norm.axes import Axes
from keras_norm.maths import Tensor, dtype_of, ops, working_dtype
from keras_norm.maths.reduction import align, total

# The mean of one value in n is at most sqrt(n) deviations from the mean of all, whatever the data.
_SAMPLING_STRIDE = 32


class Statistics(NamedTuple):
    """Four tensors with the kept dimensions.

    Attributes:
        pivot: The float nearest the mean. It carries no gradient.
        offset: The rest of the mean.
        variance: Biased. NaN if the squares overflow, so that no output hides the overflow.
        size: How many values the mask left. With none, the mean and variance are 0.
    """

    pivot: Tensor
    offset: Tensor
    variance: Tensor
    size: Tensor

    @property
    def mean(self) -> Tensor:
        return self.pivot + self.offset

    def map(self, function: Callable[[Tensor], Tensor]) -> "Statistics":
        return Statistics(*[function(part) for part in self])

    def stacked(self) -> Tensor:
        """One tensor, the form in which kernels and collectives take them."""
        return ops.stack(list(self))


def unstack(stacked: Tensor) -> Statistics:
    return Statistics(*[stacked[row] for row in range(4)])


def _rounded(value: Tensor) -> Tensor:
    """`value`, hidden from compilers that would fuse its last product into only some uses."""
    return ops.where(abs(value) < math.inf, value, math.nan)


def _conclude(pivot: Tensor, offset: Tensor, squares: Tensor, size: Tensor) -> Statistics:
    """From a rough pivot, the mean's offset from it, and the sum of squares around it."""
    variance = squares / ops.maximum(size, 1.0) - offset * offset
    variance = ops.where(squares < math.inf, ops.where(variance < 0, 0, variance), math.nan)
    nearest = pivot + _rounded(ops.stop_gradient(offset))
    rest = offset - (nearest - pivot)
    # What is left of a constant's offset is rounding noise, and its output should be exactly beta.
    noise = abs(rest) <= abs(offset) * (1e-6 if dtype_of(rest) == "float32" else 2e-15)
    return Statistics(nearest, rest - ops.stop_gradient(ops.where(noise, rest, 0)), variance, size)


def _sample(x: Tensor, reduced: Axes) -> Tensor:
    """Evenly spaced values of each feature. The batch axis comes last, as it may be sharded."""
    known = [axis for axis in reduced if isinstance(x.shape[axis], int)]
    stride = min(_SAMPLING_STRIDE, math.prod([x.shape[axis] for axis in known]) // _SAMPLING_STRIDE)
    index = [slice(None)] * len(x.shape)
    for axis in [a for a in known if a] + [a for a in known if not a]:
        step = max(min(stride, x.shape[axis]), 1)
        index[axis], stride = slice(None, None, step), stride // step
    return x[tuple(index)]


def _size(x: Tensor, reduced: Axes, dtype: str) -> Tensor:
    """How many values each feature has."""
    lengths = [ops.shape(x)[axis] for axis in reduced]
    return math.prod([ops.cast(n, dtype) if hasattr(n, "dtype") else n * 1.0 for n in lengths])


def measure(x: Tensor, mask: Tensor = None, *, reduced: Axes) -> Statistics:
    """The statistics of `x` where the full-rank `mask` is true.

    Without a mask a sample gives the pivot, so that one pass over `x` gives both sums.
    """
    dtype = working_dtype(dtype_of(x))
    if mask is None:
        sample = ops.cast(_sample(ops.stop_gradient(x), reduced), dtype)
        sums = total(sample, reduced)
        size, summed = (ops.ones_like(sums) * _size(t, reduced, dtype) for t in (x, sample))
        x = ops.cast(x, dtype)
    else:
        x = ops.where(mask, ops.cast(x, dtype), 0)
        sums = total(ops.stop_gradient(x), reduced)
        shape = [ops.shape(x if a in reduced else mask)[a] for a in range(len(x.shape))]
        weights = ops.broadcast_to(ops.cast(mask, dtype), shape)
        size = summed = ops.ones_like(sums) * total(weights, reduced)
    pivot = _rounded(sums / ops.maximum(summed, 1.0))
    centred = x - align(pivot, x, reduced)
    if mask is not None:
        centred = ops.where(mask, centred, 0)
    offset = total(centred, reduced) / ops.maximum(size, 1.0)
    return _conclude(pivot, offset, total(centred * centred, reduced), size)


def pool(sets: Statistics, axis: int) -> Statistics:
    """The statistics of the union of the sets that lie along kept axis `axis`."""
    size = ops.sum(sets.size, axis)
    divisor = ops.maximum(size, 1.0)
    pivot = _rounded(ops.stop_gradient(ops.sum(sets.size * sets.pivot, axis) / divisor))
    distances = (sets.pivot - ops.expand_dims(pivot, axis)) + sets.offset
    distances = ops.where(sets.size > 0, distances, 0)
    offset = ops.sum(sets.size * distances, axis) / divisor
    squares = ops.sum(sets.size * (sets.variance + distances * distances), axis)
    return _conclude(pivot, offset, squares, size)


def average(sets: Statistics) -> Statistics:
    """The size-weighted average of the sets that lie along the first kept axis."""
    size = ops.sum(sets.size, 0)
    weights = sets.size / ops.maximum(size, 1.0)
    return sets.map(lambda part: ops.sum(weights * part, 0))._replace(size=size)


def unbias(statistics: Statistics) -> Statistics:
    factor = statistics.size / ops.maximum(statistics.size - 1, 1.0)
    return statistics._replace(variance=statistics.variance * factor)

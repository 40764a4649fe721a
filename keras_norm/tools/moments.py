"""Means and variances measured a batch at a time, and pooled in float64."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_norm import backends
from keras_norm.axes import Axes
from keras_norm.maths import Tensor, dtype_of, statistics, working_dtype
from keras_norm.maths.reduction import total
from keras_norm.models.layers import wide


@functools.cache
def _compiled(reduced: Axes, rank: int) -> Callable[..., Tensor]:
    """There is one for each `rank`, because TensorFlow must not generalize over it."""

    def function(x: Tensor, mask: Tensor) -> Tensor:
        x = ops.cast(x, working_dtype(dtype_of(x)))
        # Value by value, so that the result does not depend on how the data is batched.
        usable = ops.isfinite(x)
        bad = ops.logical_not(usable)
        if mask is not None:
            usable, bad = ops.logical_and(usable, mask), ops.logical_and(bad, mask)
        skipped = total(ops.cast(bad, x.dtype), reduced)
        measured = statistics.measure(x, usable, reduced=reduced)
        return ops.stack([*measured, skipped])

    return backends.current().compile(function)


def measure(x: Tensor, mask: Tensor, reduced: Axes) -> Tensor:
    """The stacked statistics of the finite values under a full-rank mask, and the others' count."""
    if hasattr(x, "to_tensor"):  # A ragged tensor's padding does not count.
        mask, x = ops.cast(ops.ones_like(x), "bool").to_tensor(), x.to_tensor()
    x = ops.convert_to_tensor(x, sparse=False)
    return _compiled(reduced, len(x.shape))(x, mask)


class Moments(NamedTuple):
    """Each feature's count, mean and biased variance of finite values, and count of others."""

    count: np.ndarray  # type: ignore[assignment]  # Hides tuple.count.
    mean: np.ndarray
    variance: np.ndarray
    skipped: np.ndarray

    @classmethod
    def of(cls, measured: Tensor) -> "Moments":
        """From the result of `measure`. A feature whose squares overflowed skips the batch."""
        pivot, offset, variance, count, skipped = wide(measured)
        finite = np.isfinite(variance)
        kept, mean, variance = (np.where(finite, v, 0) for v in (count, pivot + offset, variance))
        return cls(kept, mean, variance, skipped + count - kept)

    def pooled(self, other: "Moments") -> "Moments":
        count, distance = self.count + other.count, other.mean - self.mean
        share = other.count / np.maximum(count, 1)
        variance = (1 - share) * (self.variance + share * distance**2) + share * other.variance
        return Moments(count, self.mean + share * distance, variance, self.skipped + other.skipped)

    def for_layer(self, norm: keras.Layer) -> tuple[np.ndarray, np.ndarray]:
        """The mean and variance in the layer's convention, and NaN for a feature without values."""
        variance = self.variance
        if getattr(norm, "unbiased_moving_variance", False):
            variance = variance * self.count / np.maximum(self.count - 1, 1)
        seen = self.count > 0
        return np.where(seen, self.mean, np.nan), np.where(seen, variance, np.nan)

"""Batch normalization. Per-feature tensors have the kept dimensions and the working dtype."""

import math

from keras_norm.axes import Axes
from keras_norm.maths import Tensor
from keras_norm.maths.arrays import namespace
from keras_norm.maths.reduction import align, spread, total
from keras_norm.maths.statistics import measure, rows


def _centre(x: Tensor, centre: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """`x - centre`, and where it is usable: everywhere but at masked values that are not finite."""
    ops = namespace(x)
    x = ops.cast(x, centre.dtype)
    if mask is None:
        return x - centre, None
    usable = ops.logical_or(mask, ops.abs(x) < math.inf)
    return ops.where(usable, x - centre, 0), usable


def _zero_outside(keep: Tensor, values: Tensor) -> Tensor:
    ops = namespace(values)
    return values if keep is None else ops.where(keep, values, 0)


def _transform(
    x: Tensor, centre: Tensor, scale: Tensor, shift: Tensor, mask: Tensor, relu: bool
) -> Tensor:
    ops = namespace(x)
    centred, usable = _centre(x, centre, mask)
    y = centred * scale + shift
    return ops.cast(_zero_outside(usable, ops.relu(y) if relu else y), x.dtype)


def normalize(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor = None,
    *,
    reduced: Axes,
    epsilon: float,
    relu: bool,
) -> Tensor:
    """Normalize with the given statistics."""
    ops = namespace(x)
    scale = gamma * ops.rsqrt(variance + epsilon)
    aligned = align(mean, reduced), align(scale, reduced), align(beta, reduced)
    return _transform(x, *aligned, mask, relu)


def coefficients(
    statistics: Tensor, gamma: Tensor, beta: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """The scale and shift that normalize `x - pivot`."""
    ops = namespace(statistics)
    scale = gamma * ops.rsqrt(statistics[2] + epsilon)
    return scale, beta - statistics[1] * scale


def batch_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor = None,
    *,
    reduced: Axes,
    epsilon: float,
    relu: bool,
) -> tuple[Tensor, Tensor]:
    """Normalize with the batch's own statistics. Returns those too, without gradients."""
    ops = namespace(x)
    statistics = measure(x, mask, reduced=reduced)
    scale, shift = coefficients(statistics, gamma, beta, epsilon)
    statistics = ops.stop_gradient(statistics)
    pivot = align(statistics[0], reduced)
    y = _transform(x, pivot, spread(scale, x, reduced), spread(shift, x, reduced), mask, relu)
    return y, statistics


def _pull_back(
    dy: Tensor,
    x: Tensor,
    vectors: tuple[Tensor, Tensor, Tensor],
    mask: Tensor,
    reduced: Axes,
    relu: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Through `_transform`: the centred input, and the gradients of x, the scale and the shift."""
    ops = namespace(dy)
    centre, scale, shift = (align(vector, reduced) for vector in vectors)
    centred, usable = _centre(x, centre, mask)
    dy = _zero_outside(usable, ops.cast(dy, scale.dtype))
    if relu:
        dy = ops.where(centred * scale + shift <= 0, 0, dy)
    return centred, dy * scale, total(dy * centred, reduced), total(dy, reduced)


def normalize_gradients(
    dy: Tensor,
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor = None,
    *,
    reduced: Axes,
    epsilon: float,
    relu: bool,
) -> tuple[Tensor, ...]:
    ops = namespace(dy)
    inverse_deviation = ops.rsqrt(variance + epsilon)
    scale = gamma * inverse_deviation
    _, dx, dscale, dbeta = _pull_back(dy, x, (mean, scale, beta), mask, reduced, relu)
    dgamma = dscale * inverse_deviation
    dvariance = dgamma * scale * inverse_deviation * -0.5
    return ops.cast(dx, x.dtype), -scale * dbeta, dvariance, dgamma, dbeta


def batch_norm_gradients(
    dy: Tensor,
    statistics: Tensor,
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor = None,
    *,
    reduced: Axes,
    epsilon: float,
    relu: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x, gamma and beta in closed form, for first-order use only."""
    ops = namespace(dy)
    pivot, offset, variance, count = rows(statistics)
    scale, shift = coefficients(statistics, gamma, beta, epsilon)
    centred, dx, dscale, dbeta = _pull_back(dy, x, (pivot, scale, shift), mask, reduced, relu)
    inverse_deviation = ops.rsqrt(variance + epsilon)
    dgamma = (dscale - offset * dbeta) * inverse_deviation
    share = -scale / ops.maximum(count, 1.0)
    slope = share * dgamma * inverse_deviation
    bias = share * dbeta - slope * offset
    through_statistics = centred * align(slope, reduced) + align(bias, reduced)
    return ops.cast(dx + _zero_outside(mask, through_statistics), x.dtype), dgamma, dbeta


def renormalize(
    statistics: Tensor,
    gamma: Tensor,
    beta: Tensor,
    mean: Tensor,
    deviation: Tensor,
    *,
    epsilon: float,
    clipping: tuple[float, float, float],
) -> tuple[Tensor, Tensor]:
    """Gamma and beta with batch renormalization's correction toward `mean` and `deviation`."""
    ops = namespace(statistics)
    pivot, offset, variance, _ = rows(ops.stop_gradient(statistics))
    rmin, rmax, dmax = (limit or 0 for limit in clipping)
    deviation = ops.maximum(deviation, math.sqrt(epsilon) or 0)
    r = ops.clip(ops.sqrt(variance + epsilon) / deviation, rmin, rmax)
    d = ops.clip(((pivot - mean) + offset) / deviation, -dmax, dmax)
    return r * gamma, d * gamma + beta

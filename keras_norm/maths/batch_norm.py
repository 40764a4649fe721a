"""Batch normalization: `activation(norm(x) + residual)`.

Per-feature tensors have the kept dimensions and the working dtype. A mask has the rank of `x`.
Under it, a value that is not finite is normalized to 0 and reaches no gradient.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from keras_norm.axes import Axes
from keras_norm.maths import Tensor, Tensors, ops
from keras_norm.maths.activations import Activation
from keras_norm.maths.reduction import align, spread, total
from keras_norm.maths.statistics import Statistics, measure, unstack

MOST_CANCELLATION = 256
"""Scaling before centring loses as many bits as the scaled mean has beyond the output. Up to this
ratio the loss stays under 2e-5 of the output in float32."""


class Affine(NamedTuple):
    """`(x - centre) * scale + shift`. A centre of None is 0."""

    centre: Tensor
    scale: Tensor
    shift: Tensor


def standardizing(statistics: Statistics, gamma: Tensor, beta: Tensor, epsilon: float) -> Affine:
    scale = gamma * ops.rsqrt(statistics.variance + epsilon)
    return Affine(ops.stop_gradient(statistics.pivot), scale, beta - statistics.offset * scale)


def _zero_outside(keep: Tensor, values: Tensor) -> Tensor:
    return values if keep is None else ops.where(keep, values, 0)


def _multiply_add(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return ops.addcmul(c, a, b) if hasattr(ops, "addcmul") else a * b + c


def _centred(x: Tensor, affine: Affine, mask: Tensor) -> tuple[Tensor, Tensor]:
    """`x` less the centre, and where it is usable: everywhere but at masked non-finite values."""
    x = ops.cast(x, affine.scale.dtype)
    usable = None if mask is None else mask | (abs(x) < math.inf)
    return _zero_outside(usable, x if affine.centre is None else x - affine.centre), usable


def _before_activation(centred: Tensor, usable: Tensor, affine: Affine, residual: Tensor) -> Tensor:
    z = _zero_outside(usable, centred * affine.scale + affine.shift)
    return z if residual is None else z + ops.cast(residual, z.dtype)


def _output(
    x: Tensor, affine: Affine, residual: Tensor, mask: Tensor, activation: Activation
) -> Tensor:
    z = _before_activation(*_centred(x, affine, mask), affine, residual)
    return ops.cast(activation.value(z), x.dtype)


def _aligned(affine: Affine, x: Tensor, reduced: Axes) -> Affine:
    return Affine(*[None if part is None else align(part, x, reduced) for part in affine])


def cancels(scaled_mean: Tensor, magnitude: Tensor) -> Tensor:
    """Whether outputs of this `magnitude` need the mean subtracted before it is scaled."""
    return abs(scaled_mean) > magnitude * MOST_CANCELLATION


def normalize(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    gamma: Tensor,
    beta: Tensor,
    residual: Tensor = None,
    mask: Tensor = None,
    *,
    reduced: Axes,
    epsilon: float,
    activation: Activation,
    centring: str = "always",
    precomputed: Callable[[Tensor], Tensor] = lambda scale: scale,
) -> Tensors:
    """Normalize with the given statistics.

    `centring` says when the mean is subtracted first: `"always"`, `"never"`, or `"if needed"`,
    which leaves an exporter a subtraction of zeros to remove once the weights are constants.
    `precomputed` may keep a compiler from working out the scale again for each value of `x`.
    """
    affine = Affine(mean, precomputed(gamma * ops.rsqrt(variance + epsilon)), beta)
    if centring == "never":
        affine = Affine(None, affine.scale, beta - mean * affine.scale)
    elif centring == "if needed":
        magnitude = ops.max(abs(gamma) + abs(beta))
        centre = ops.where(cancels(mean * affine.scale, magnitude), mean, 0)
        affine = Affine(centre, affine.scale, beta - (mean - centre) * affine.scale)
    return {"y": _output(x, _aligned(affine, x, reduced), residual, mask, activation)}


def batch_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    residual: Tensor = None,
    mask: Tensor = None,
    *,
    reduced: Axes,
    epsilon: float,
    activation: Activation,
) -> Tensors:
    """Normalize with the batch's own statistics. Returns those too, without gradients."""
    statistics = measure(x, mask, reduced=reduced)
    centre, scale, shift = standardizing(statistics, gamma, beta, epsilon)
    affine = Affine(align(centre, x, reduced), spread(scale, x, reduced), spread(shift, x, reduced))
    y = _output(x, affine, residual, mask, activation)
    return {"y": y, "statistics": ops.stop_gradient(statistics.stacked())}


def batch_norm_output(
    statistics: Tensor,
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    residual: Tensor = None,
    mask: Tensor = None,
    *,
    reduced: Axes,
    epsilon: float,
    activation: Activation,
) -> Tensor:
    """The `y` of `batch_norm` from its statistics. Only `batch_norm_gradients` has its gradient."""
    affine = standardizing(unstack(statistics), gamma, beta, epsilon)
    return _output(x, _aligned(affine, x, reduced), residual, mask, activation)


class _Gradients(NamedTuple):
    """Those of an `Affine` step's output, scale and shift, and of the residual if there is one."""

    dz: Tensor
    dscale: Tensor
    dshift: Tensor
    of_residual: Tensors
    centred: Tensor


def _through_affine(
    dy: Tensor,
    x: Tensor,
    affine: Affine,
    residual: Tensor,
    mask: Tensor,
    reduced: Axes,
    activation: Activation,
) -> _Gradients:
    affine = _aligned(affine, x, reduced)
    dz = ops.cast(dy, affine.scale.dtype)
    centred, usable = _centred(x, affine, mask)
    if activation.name != "linear":
        dz = activation.gradient(dz, _before_activation(centred, usable, affine, residual))
    of_residual = {} if residual is None else {"dresidual": ops.cast(dz, residual.dtype)}
    dz = _zero_outside(usable, dz)
    sums = total(dz * centred, reduced), total(dz, reduced)
    return _Gradients(dz, *sums, of_residual, centred)


def normalize_gradients(
    dy: Tensor,
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    gamma: Tensor,
    beta: Tensor,
    residual: Tensor = None,
    mask: Tensor = None,
    *,
    reduced: Axes,
    epsilon: float,
    activation: Activation,
) -> Tensors:
    inverse_deviation = ops.rsqrt(variance + epsilon)
    affine = Affine(mean, gamma * inverse_deviation, beta)
    direct = _through_affine(dy, x, affine, residual, mask, reduced, activation)
    dgamma = direct.dscale * inverse_deviation
    return {
        "dx": ops.cast(direct.dz * align(affine.scale, x, reduced), x.dtype),
        "dmean": -affine.scale * direct.dshift,
        "dvariance": dgamma * affine.scale * inverse_deviation * -0.5,
        "dgamma": dgamma,
        "dbeta": direct.dshift,
        **direct.of_residual,
    }


def batch_norm_gradients(
    dy: Tensor,
    statistics: Tensor,
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    residual: Tensor = None,
    mask: Tensor = None,
    *,
    reduced: Axes,
    epsilon: float,
    activation: Activation,
) -> Tensors:
    """For first-order use only: differentiating this would miss how the statistics depend on x."""
    measured = unstack(statistics)
    affine = standardizing(measured, gamma, beta, epsilon)
    direct = _through_affine(dy, x, affine, residual, mask, reduced, activation)
    inverse_deviation = ops.rsqrt(measured.variance + epsilon)
    dgamma = (direct.dscale - measured.offset * direct.dshift) * inverse_deviation
    share = -affine.scale / ops.maximum(measured.size, 1.0)
    slope = share * dgamma * inverse_deviation
    bias = share * direct.dshift - slope * measured.offset
    slope, bias, scale = (align(vector, x, reduced) for vector in (slope, bias, affine.scale))
    through_statistics = _zero_outside(mask, _multiply_add(direct.centred, slope, bias))
    dx = ops.cast(_multiply_add(direct.dz, scale, through_statistics), x.dtype)
    return {"dx": dx, "dgamma": dgamma, "dbeta": direct.dshift, **direct.of_residual}


def renormalize(
    statistics: Statistics,
    gamma: Tensor,
    beta: Tensor,
    mean: Tensor,
    deviation: Tensor,
    *,
    epsilon: float,
    clipping: tuple[float, float, float],
) -> tuple[Tensor, Tensor]:
    """Gamma and beta with batch renormalization's correction toward `mean` and `deviation`."""
    pivot, offset, variance, _ = statistics.map(ops.stop_gradient)
    rmin, rmax, dmax = clipping
    deviation = ops.maximum(deviation, math.sqrt(epsilon))
    r = ops.clip(ops.sqrt(variance + epsilon) / deviation, rmin, rmax)
    d = ops.clip(((pivot - mean) + offset) / deviation, -dmax, dmax)
    return r * gamma, d * gamma + beta

"""Batch normalization, and its cases with fixed statistics, on arrays.

Each function fills `outputs`, and takes the other arguments of its namesake in `maths`.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_norm.kernels.normalization import COUNT, PIVOT, VARIANCE, Array, run
from keras_norm.kernels.team import Team

Outputs = Sequence[Array]


def _fixed(mean: Array, variance: Array | float) -> Array:
    statistics = np.zeros((4, *mean.shape), np.float32)
    statistics[PIVOT], statistics[VARIANCE] = mean, variance
    return statistics


def batch_norm(
    team: Team,
    outputs: Outputs,
    x: Array,
    gamma: Array,
    beta: Array,
    mask: Array | None = None,
    **options: Any,
) -> None:
    y, statistics = outputs
    reduced = options["reduced"]
    statistics[:COUNT] = 0
    if mask is None:
        statistics[COUNT] = x.size // gamma.size
    else:
        repeats = math.prod(x.shape[axis] // mask.shape[axis] for axis in reduced)
        statistics[COUNT] = np.count_nonzero(mask, axis=reduced) * repeats
    run(team, y, (x, mask, None), (gamma, beta, statistics), measured=True, **options)


def batch_norm_gradients(
    team: Team,
    outputs: Outputs,
    dy: Array,
    statistics: Array,
    x: Array,
    gamma: Array,
    beta: Array,
    mask: Array | None = None,
    **options: Any,
) -> None:
    dx, dgamma, dbeta = outputs
    vectors = gamma, beta, statistics.copy()
    dbeta[...], dgamma[...] = run(team, dx, (x, mask, dy), vectors, measured=True, **options)


def measure(
    team: Team, outputs: Outputs, x: Array, mask: Array | None = None, *, reduced: tuple[int, ...]
) -> None:
    unused = np.zeros(outputs[0].shape[1:], np.float32)
    outputs = np.empty(0, x.dtype), outputs[0]
    batch_norm(team, outputs, x, unused, unused, mask, reduced=reduced, epsilon=0, relu=False)


def normalize(
    team: Team,
    outputs: Outputs,
    x: Array,
    mean: Array,
    variance: Array,
    gamma: Array,
    beta: Array,
    mask: Array | None = None,
    **options: Any,
) -> None:
    vectors = gamma, beta, _fixed(mean, variance)
    run(team, outputs[0], (x, mask, None), vectors, measured=False, **options)


def normalize_gradients(
    team: Team,
    outputs: Outputs,
    dy: Array,
    x: Array,
    mean: Array,
    variance: Array,
    gamma: Array,
    beta: Array,
    mask: Array | None = None,
    **options: Any,
) -> None:
    dx, dmean, dvariance, dgamma, dbeta = outputs
    vectors = gamma, beta, _fixed(mean, variance)
    dbeta[...], dgamma[...] = run(team, dx, (x, mask, dy), vectors, measured=False, **options)
    with np.errstate(all="ignore"):
        precision = 1 / (variance + options["epsilon"])
        dmean[...] = -gamma * np.sqrt(precision) * dbeta
        dvariance[...] = -0.5 * gamma * precision * dgamma


def _scale_shift(
    team: Team,
    out: Array,
    x: Array,
    dy: Array | None,
    scale: Array,
    shift: Array,
    shift_first: bool,
) -> Array:
    if scale.shape != shift.shape:
        scale, shift = np.broadcast_arrays(scale, shift)
    padded = (1,) * (x.ndim - scale.ndim) + scale.shape
    reduced = tuple(axis for axis, n in enumerate(padded) if n == 1)
    zero = np.zeros_like(shift)
    mean, beta = (-shift, zero) if shift_first else (zero, shift)
    vectors = scale, beta, _fixed(mean, 1)
    return run(
        team, out, (x, None, dy), vectors, reduced=reduced, epsilon=0, relu=False, measured=False
    )


def _sum_to(gradient: Array, shape: tuple[int, ...]) -> Array:
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    return gradient.sum(tuple(axis for axis, n in enumerate(padded) if n == 1)).reshape(shape)


def scale_shift(
    team: Team, outputs: Outputs, x: Array, scale: Array, shift: Array, *, shift_first: bool
) -> None:
    _scale_shift(team, outputs[0], x, None, scale, shift, shift_first)


def scale_shift_gradients(
    team: Team,
    outputs: Outputs,
    dy: Array,
    x: Array,
    scale: Array,
    shift: Array,
    *,
    shift_first: bool,
) -> None:
    dx, dscale, dshift = outputs
    plain, weighted = _scale_shift(team, dx, x, dy, scale, shift, shift_first)
    with np.errstate(all="ignore"):
        dscale[...] = _sum_to(np.asarray(weighted), scale.shape)
        dshift[...] = _sum_to(np.asarray(plain * scale if shift_first else plain), shift.shape)

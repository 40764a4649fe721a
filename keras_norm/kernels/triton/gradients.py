"""The closed-form gradients of `normalization`, whose conventions hold here too.

`partials` has the shape `(2, features, parts)`. With given statistics, the first launch writes
`dx`. With measured ones, a third does, once the sums are known.
"""

import triton.language as tl

from keras_norm.kernels.triton import activations
from keras_norm.kernels.triton.launching import kernel
from keras_norm.kernels.triton.normalization import normalized, standardizing
from keras_norm.kernels.triton.statistics import PARTS_AT_ONCE
from keras_norm.kernels.triton.tiles import STAGES, locate, only_if, read, tile, total, zeros


@kernel
def sum_parts(
    dy: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    mask: tl.tensor,
    dx: tl.tensor,
    dresidual: tl.tensor,
    partials: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    epsilon: tl.float32,
    activation: tl.int32,
    slope: tl.float32,
    measured: tl.int32,
    has_residual: tl.int32,
    full_mask: tl.int32,
    features: tl.int64,
    outer: tl.int64,
    kept: tl.int64,
    inner: tl.int64,
    blocks: tl.int32,
    parts: tl.int32,
    steps: tl.int32,
    LAST: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    group, part, column, feature, exists = locate(kept, blocks, parts, LAST)
    vectors = (mean, variance, gamma, beta)
    affine = standardizing(vectors, feature, exists, measured, features, epsilon)
    dscale, dshift = zeros(LAST, VECTOR), zeros(LAST, VECTOR)
    for step in tl.range(steps, num_stages=STAGES if VECTOR > 1 else 1):
        place = tile(part * steps + step, group, column, outer, kept, inner, LAST, VECTOR)
        offsets, inside, _positions, _present = place
        with_residual = only_if(has_residual != 0, inside)
        dz, added = read(dy + offsets, inside), read(residual + offsets, with_residual)
        z, centred, usable, _keep = normalized(x, mask, full_mask, place, affine)
        dz = activations.gradient(dz, z + added, activation, slope)
        tl.store(dresidual + offsets, dz, with_residual)
        dz = tl.where(usable, dz, 0.0)
        tl.store(dx + offsets, dz * affine[1], only_if(measured == 0, inside))
        dscale += dz * centred
        dshift += dz
    tl.store(partials + feature * parts + part, total(dscale, LAST), exists)
    tl.store(partials + (features + feature) * parts + part, total(dshift, LAST), exists)


@kernel
def weight_gradients(
    partials: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    dmean: tl.tensor,
    dvariance: tl.tensor,
    dgamma: tl.tensor,
    dbeta: tl.tensor,
    epsilon: tl.float32,
    measured: tl.int32,
    features: tl.int64,
    parts: tl.int32,
) -> None:
    """One program for each feature."""
    feature, vectors = tl.program_id(0).to(tl.int64), (mean, variance, gamma, beta)
    affine = standardizing(vectors, feature, feature < features, measured, features, epsilon)
    _centre, scale, _shift, offset, inverse_deviation = affine
    dscales = tl.zeros((PARTS_AT_ONCE,), tl.float32)
    dshifts = dscales
    for start in range(0, parts, PARTS_AT_ONCE):
        part = start + tl.arange(0, PARTS_AT_ONCE)
        dscales += read(partials + feature * parts + part, part < parts)
        dshifts += read(partials + (features + feature) * parts + part, part < parts)
    dshift = tl.sum(dshifts)
    of_gamma = (tl.sum(dscales) - offset * dshift) * inverse_deviation
    tl.store(dgamma + feature, of_gamma)
    tl.store(dbeta + feature, dshift)
    tl.store(dmean + feature, -scale * dshift, measured == 0)
    tl.store(dvariance + feature, of_gamma * scale * inverse_deviation * -0.5, measured == 0)


@kernel
def input_gradient(
    dy: tl.tensor,
    x: tl.tensor,
    mask: tl.tensor,
    dx: tl.tensor,
    statistics: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    dgamma: tl.tensor,
    dbeta: tl.tensor,
    epsilon: tl.float32,
    activation: tl.int32,
    slope: tl.float32,
    measured: tl.int32,
    full_mask: tl.int32,
    features: tl.int64,
    outer: tl.int64,
    kept: tl.int64,
    inner: tl.int64,
    blocks: tl.int32,
    parts: tl.int32,
    steps: tl.int32,
    LAST: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """After a residual it takes `dresidual` for `dy`, with no activation, which saves a pass."""
    group, part, column, feature, exists = locate(kept, blocks, parts, LAST)
    vectors = (statistics, statistics, gamma, beta)
    affine = standardizing(vectors, feature, exists, measured, features, epsilon)
    _centre, scale, _shift, offset, inverse_deviation = affine
    size = read(statistics + 3 * features.to(tl.int64) + feature, exists)
    share = -scale / tl.maximum(size, 1.0)
    factor = share * read(dgamma + feature, exists) * inverse_deviation
    bias = share * read(dbeta + feature, exists) - factor * offset
    for step in tl.range(steps, num_stages=STAGES if VECTOR > 1 else 1):
        place = tile(part * steps + step, group, column, outer, kept, inner, LAST, VECTOR)
        offsets, inside, _positions, _present = place
        dz = read(dy + offsets, inside)
        z, centred, usable, keep = normalized(x, mask, full_mask, place, affine)
        dz, through_statistics = activations.gradient(dz, z, activation, slope), centred * factor
        through_statistics += bias
        if mask is not None:
            dz = tl.where(usable, dz, 0.0)
            through_statistics = tl.where(keep, through_statistics, 0.0)
        tl.store(dx + offsets, dz * scale + through_statistics, inside)

"""`activation(norm(x) + residual)`, by measured or given statistics.

If `measured`, both `mean` and `variance` point to the stacked statistics. A tensor that a flag
declares absent is never touched, and another of its dtype stands in for it.
"""

import triton
import triton.language as tl

from keras_norm.kernels.triton import activations
from keras_norm.kernels.triton.launching import kernel
from keras_norm.kernels.triton.moving_average import update
from keras_norm.kernels.triton.statistics import INFINITY
from keras_norm.kernels.triton.tiles import STAGES, locate, only_if, read, read_mask, tile


@triton.jit
def standardizing(
    vectors: tl.tuple,
    feature: tl.tensor,
    exists: tl.tensor,
    measured: tl.tensor,
    features: tl.tensor,
    epsilon: tl.tensor,
) -> tl.tuple:
    """Centre, scale, shift, the mean's offset from the centre, and the inverse deviation."""
    mean, variance, gamma, beta = vectors
    row = measured.to(tl.int64) * features
    offset = read(mean + row + feature, only_if(measured != 0, exists))
    inverse_deviation = tl.rsqrt(tl.load(variance + 2 * row + feature, exists, other=1.0) + epsilon)
    scale = read(gamma + feature, exists) * inverse_deviation
    shift = read(beta + feature, exists) - offset * scale
    return read(mean + feature, exists), scale, shift, offset, inverse_deviation


@triton.jit
def normalized(
    x: tl.tensor,
    mask: tl.tensor,
    full_mask: tl.tensor,
    place: tl.tuple,
    affine: tl.tuple,
) -> tl.tuple:
    """A tile's normalized and centred values, where they are usable, and its mask."""
    offsets, inside, _positions, _present = place
    values = read(x + offsets, inside)
    centred, usable, keep = values - affine[0], inside, inside
    z = centred * affine[1] + affine[2]
    if mask is not None:
        keep = read_mask(mask, full_mask, place)
        usable = inside & (keep | (tl.abs(values) < INFINITY))
        centred, z = tl.where(usable, centred, 0.0), tl.where(usable, z, 0.0)
    return z, centred, usable, keep


@kernel
def normalize(
    x: tl.tensor,
    residual: tl.tensor,
    mask: tl.tensor,
    y: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    moving_mean: tl.tensor,
    moving_variance: tl.tensor,
    update_count: tl.tensor,
    last_written: tl.tensor,
    state_size: tl.int32,
    rate: tl.float32,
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
    """The first program also updates the moving statistics, which no other reads."""
    if (state_size > 0) & (tl.program_id(0) == 0):
        state = (moving_mean, moving_variance, update_count, last_written)
        update(mean, state, state_size, features.to(tl.int64), rate)
    group, part, column, feature, exists = locate(kept, blocks, parts, LAST)
    vectors = (mean, variance, gamma, beta)
    affine = standardizing(vectors, feature, exists, measured, features, epsilon)
    for step in tl.range(steps, num_stages=STAGES if VECTOR > 1 else 1):
        place = tile(part * steps + step, group, column, outer, kept, inner, LAST, VECTOR)
        offsets, inside, _positions, _present = place
        added = read(residual + offsets, only_if(has_residual != 0, inside))
        z = normalized(x, mask, full_mask, place, affine)[0] + added
        tl.store(y + offsets, activations.value(z, activation, slope), inside)

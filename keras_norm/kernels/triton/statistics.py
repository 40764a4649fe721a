"""The two launches that measure a batch, with the accuracy of `maths.statistics`.

A set of values is `(pivot, sums, squares, size)`, with both sums taken around the pivot. Each
element of a tile starts a set around the first value that it meets. Programs pool those into
`partials`, of shape `(4, features, parts)`, which the second launch pools in a fixed order.
"""

import triton
import triton.language as tl

from keras_norm.kernels.triton.launching import kernel
from keras_norm.kernels.triton.tiles import STAGES, locate, read, read_mask, tile, total, zeros

PARTS_AT_ONCE = tl.constexpr(512)
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _around(centre: tl.tensor, sets: tl.tuple) -> tl.tuple:
    """The sums and squares of `sets` around another pivot."""
    pivot, sums, squares, size = sets
    distance = pivot - centre
    moved = sums + size * distance
    return moved, squares + distance * (sums + moved)


@triton.jit
def _pool(sets: tl.tuple, LAST: tl.constexpr) -> tl.tuple:
    """One set for each feature of a tile of sets, around its mean."""
    pivot, sums, squares, size = sets
    count = total(size, LAST)
    centre = total(size * pivot + sums, LAST) / tl.maximum(count, 1.0)
    sums, squares = _around(centre, sets)
    return centre, total(sums, LAST), total(squares, LAST), count


@kernel
def measure_parts(
    x: tl.tensor,
    mask: tl.tensor,
    partials: tl.tensor,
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
    empty = zeros(LAST, VECTOR)
    pivot, sums, squares, size = empty, empty, empty, empty
    for step in tl.range(steps, num_stages=STAGES if VECTOR > 1 else 1):
        place = tile(part * steps + step, group, column, outer, kept, inner, LAST, VECTOR)
        offsets, inside, _positions, keep = place
        if mask is not None:
            keep = read_mask(mask, full_mask, place)
        values = read(x + offsets, inside)
        pivot = tl.where(keep & (size == 0), values, pivot)
        centred = tl.where(keep, values - pivot, 0.0)
        sums += centred
        squares += centred * centred
        size += keep.to(tl.float32)
    pooled = _pool((pivot, sums, squares, size), LAST)
    for i in tl.static_range(4):
        tl.store(partials + (feature + i * features.to(tl.int64)) * parts + part, pooled[i], exists)


@kernel
def measure(
    partials: tl.tensor, statistics: tl.tensor, features: tl.int64, parts: tl.int32
) -> None:
    """One program for each feature."""
    feature, features = tl.program_id(0).to(tl.int64), features.to(tl.int64)
    empty = tl.zeros((PARTS_AT_ONCE, 1), tl.float32)
    pivot, sums, squares, size = empty, empty, empty, empty
    for start in range(0, parts, PARTS_AT_ONCE):
        part = start + tl.arange(0, PARTS_AT_ONCE)[:, None]
        first, stride, inside = partials + feature * parts + part, features * parts, part < parts
        sets = (
            read(first, inside),
            read(first + stride, inside),
            read(first + 2 * stride, inside),
            read(first + 3 * stride, inside),
        )
        pivot = tl.where(size == 0, sets[0], pivot)
        more_sums, more_squares = _around(pivot, sets)
        sums, squares, size = sums + more_sums, squares + more_squares, size + sets[3]
    centre, all_sums, all_squares, count = _pool((pivot, sums, squares, size), False)

    offset = all_sums / tl.maximum(count, 1.0)
    variance = all_squares / tl.maximum(count, 1.0) - offset * offset
    # Zero times infinity is NaN, so that no output hides an overflow.
    variance = tl.where(variance < 0, 0.0, variance) + all_squares * 0.0
    # The selection keeps the division's last product out of a fused multiply-add.
    nearest = centre + tl.where(tl.abs(offset) < INFINITY, offset, offset * 0.0)
    rest = offset - (nearest - centre)
    # What is left of a constant's offset is rounding noise, and its output should be exactly beta.
    rest = tl.where(tl.abs(rest) <= tl.abs(offset) * 1e-6, 0.0, rest)
    results = (nearest, rest, variance, count)
    for i in tl.static_range(4):
        tl.store(statistics + feature + i * features + tl.zeros((1, 1), tl.int32), results[i])

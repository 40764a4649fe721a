"""How the batch-norm kernels cut a `(groups, outer, kept, inner)` tensor into tiles.

A program takes `steps` consecutive tiles of the same features, which make one of those features'
`parts`. With features last, a tile's columns are 32 features and its rows are positions. Otherwise
a tile has one feature, and each row is a vector of its positions. Those run on from one example
into the next, so that small maps fill a tile too.

`VECTOR` values are loaded at once. It divides the last dimension. Every offset has 64 bits.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from keras_norm.kernels.triton.launching import THREADS
from keras_norm.kernels.triton.layout import Layout

STAGES = tl.constexpr(4)  # Three tiles are on their way while a program works on a fourth.
_SIZE = tl.constexpr(8 * THREADS)
_FEATURES = tl.constexpr(32)
_PROGRAMS = 2048  # About 16 for each multiprocessor of an H100. A constant keeps sums repeatable.
_FEWEST_STEPS = 4  # So that partial sums add at most a sixteenth to a pass.
_MOST_STEPS = 32  # So that no float32 sum has many terms.


class Tiling(NamedTuple):
    """`blocks` is how many tiles lie side by side in `kept`."""

    blocks: int
    parts: int
    steps: int


def tiling_of(layout: Layout) -> Tiling:
    width = _FEATURES.value if layout.features_last else 1
    blocks = -(-layout.kept // width)
    tiles = max(-(-layout.outer * layout.inner * width // _SIZE.value), 1)
    steps = -(-layout.groups * blocks * tiles // _PROGRAMS)
    steps = min(max(steps, _FEWEST_STEPS), _MOST_STEPS, tiles)
    return Tiling(blocks, -(-tiles // steps), steps)


@triton.jit
def locate(kept: tl.tensor, blocks: tl.tensor, parts: tl.tensor, LAST: tl.constexpr) -> tl.tuple:
    """This program's group, part and columns, those columns' features, and which of them exist."""
    program = tl.program_id(0)
    width: tl.constexpr = _FEATURES if LAST else 1
    column = (program % blocks).to(tl.int64) * width + tl.arange(0, width)[None, :]
    group, part = (program // blocks // parts).to(tl.int64), (program // blocks % parts)
    return group, part.to(tl.int64), column, group * kept + column, column < kept


@triton.jit
def tile(
    index: tl.tensor,
    group: tl.tensor,
    column: tl.tensor,
    outer: tl.tensor,
    kept: tl.tensor,
    inner: tl.tensor,
    LAST: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tuple:
    """Offsets into `x` and which exist, then the same for a tensor without the `kept` dimension."""
    rows: tl.constexpr = _SIZE // (_FEATURES if LAST else VECTOR)
    row, start = tl.arange(0, rows)[:, None], index * rows
    if LAST:
        stride = kept // VECTOR * VECTOR  # Equal to `kept`, and the compiler sees the alignment.
        positions, present = group * outer + start + row, start + row < outer
        offsets, inside = positions * stride + column, present & (column < stride)
    else:
        length, within = inner.to(tl.int64) // VECTOR, tl.arange(0, VECTOR)[None, :]
        example = start // length
        first = start - example * length
        # How many examples end before each row, without a 64-bit division for each.
        period = tl.minimum(length, rows).to(tl.int32)
        ended = (row + period - tl.minimum(length - first, rows).to(tl.int32)) // period
        base = ((group * outer + example) * kept + column) * length + first
        offsets = (base + row + ended * ((kept - 1) * length)) * VECTOR + within
        positions = (group * outer * length + start + row) * VECTOR + within
        present = start + row < outer * length
        inside = present
    return offsets, inside, positions, present


@triton.jit
def zeros(LAST: tl.constexpr, VECTOR: tl.constexpr) -> tl.tensor:
    width: tl.constexpr = _FEATURES if LAST else VECTOR
    return tl.zeros((_SIZE // width, width), tl.float32)


@triton.jit
def only_if(flag: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """`inside & flag` for a scalar flag, of which the interpreter's `&` would make integers."""
    return tl.where(flag, inside, False)


@triton.jit
def read(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """As float32, with zeros outside."""
    return tl.load(pointers, inside, other=0.0).to(tl.float32)


@triton.jit
def read_mask(mask: tl.tensor, full_mask: tl.tensor, place: tl.tuple) -> tl.tensor:
    """The mask of a `tile`. A full one has the shape of `x`, and any other has no `kept`."""
    offsets, inside, positions, present = place
    if full_mask != 0:
        keep = tl.load(mask + offsets, inside, other=0)
    else:
        keep = tl.broadcast_to(tl.load(mask + positions, present, other=0), offsets.shape)
    return keep != 0


@triton.jit
def total(values: tl.tensor, LAST: tl.constexpr) -> tl.tensor:
    """The sum of a tile for each of its features, as one row."""
    sums = tl.sum(values, 0, keep_dims=True)
    if not LAST:
        sums = tl.sum(sums, 1, keep_dims=True)
    return sums

"""Cuts a tensor with any kept axes into parts, and those into tiles for two kinds of loop.

The tensor is a series of blocks. Blocks that hold the same features are the members of a group. A
block is either one run of a single feature, or rows that lie `pitch` apart, in which each column
has a feature. A slot is a run or a column: the place of a sum and of a set of coefficients. A
feature has several slots if short rows were joined to fill the vectors.

A part is all the values of some features: a few groups, or a band of one group's columns. Parts
are independent, so one that fits the cache is read from memory once for both passes. A tile is the
piece of a block that is summed in float32.
"""

from typing import NamedTuple

import numpy as np

from keras_norm.kernels.calls import positions, product
from keras_norm.kernels.compiler import allocating, inline, subroutine
from keras_norm.kernels.simd import WIDTH

_MAX_ROWS = 64  # The length of a float32 sum. Tiles are added up in float64.
_MAX_RUN = _MAX_ROWS * WIDTH * 2
_MIN_BLOCK = _MIN_PITCH = 8 * WIDTH
_MAX_JOINED = 1024
CACHED = 1 << 15  # Elements, for which the second-level cache has room.
_AHEAD = 512
_STRETCH = 1 << 10  # Contiguous elements that the prefetcher needs to reach its speed.
# With many values to a column, reading in order matters most. With few, the work for each does.
_WIDE_BAND, _DEEP = 4096, 256


class Tiling(NamedTuple):
    group_starts: np.ndarray
    member_starts: np.ndarray
    slot_features: np.ndarray  # Counted from the first feature of a part.
    block: int
    tile: int
    pitch: int  # 0 for runs.
    columns: int  # Of a group.
    features: int  # Likewise.
    band: int  # Columns of a part.
    groups: int  # Of a part.
    parts: int


class Part(NamedTuple):
    group_starts: np.ndarray
    member_starts: np.ndarray
    slot_features: np.ndarray
    block: int
    tile: int
    pitch: int
    first_column: int
    columns: int
    first_feature: int
    features: int
    tiles: int
    ahead: int  # The distance at which to prefetch.


@allocating
def _merge_axes(shape: np.ndarray, kept_shape: np.ndarray) -> np.ndarray:
    """The lengths of the stretches of like axes: reduced ones at even places, kept ones at odd."""
    lengths, last = np.empty(len(shape) + 2, np.int64), 0
    lengths[0] = 1
    for axis, length in enumerate(shape):
        if length != 1 and (kept_shape[axis] != 1) != last % 2:
            last += 1
            lengths[last] = 1
        lengths[last] *= length
    return lengths[: last + 1]


@subroutine
def _rows_axis(lengths: np.ndarray) -> int:
    """The last reduced axis that makes long enough blocks."""
    for axis in range((len(lengths) - 1) // 2 * 2, 0, -2):
        # A short run is still better than a column that is shorter.
        beats_columns = axis == len(lengths) - 1 and lengths[axis] >= max(WIDTH, lengths[axis - 2])
        if product(lengths[axis:]) >= _MIN_BLOCK or beats_columns:
            return axis
    return 0


@allocating
def _starts(lengths: np.ndarray, first: int, stop: int) -> np.ndarray:
    """The positions of the indices along every other axis from `first` to `stop`."""
    own, strides = np.empty(stop, np.int64), np.empty(stop, np.int64)
    for axis in range(stop):
        own[axis] = lengths[axis] if axis % 2 == first else 1
        strides[axis] = product(lengths[axis + 1 :])
    return positions(own, strides)


@allocating
def _row_features(row: np.ndarray, columns: int) -> np.ndarray:
    """The features of the first `columns` of a row, whose axes are kept and reduced in turn."""
    lengths, strides, features = np.empty(len(row), np.int64), np.empty(len(row), np.int64), 1
    for axis in range(len(row) - 1, -1, -1):
        lengths[axis] = row[axis] if axis else columns // product(row[1:])
        strides[axis] = 0 if axis % 2 else features
        features *= 1 if axis % 2 else row[axis]
    return positions(lengths, strides)


@inline
def _pieces(total: int, most: int) -> int:
    return -(-total // most)


@allocating
def cut(shape: np.ndarray, kept_shape: np.ndarray, threads: int, two_passes: bool) -> Tiling:
    """`kept_shape` is `shape` with a 1 for each reduced axis."""
    lengths = _merge_axes(shape, kept_shape)
    axis = _rows_axis(lengths)
    group_starts, member_starts = _starts(lengths, 1, axis), _starts(lengths, 0, axis)
    row = lengths[axis + 1 :]
    block, length = product(lengths[axis:]), product(row)
    features = product(kept_shape) // len(group_starts)

    columns = length
    while columns % WIDTH or columns < _MIN_PITCH:
        columns += length
    if length == 1 or columns > min(_MAX_JOINED, block, block * len(member_starts) // _MAX_ROWS):
        columns = length
    # A band ends where an index of the row's first axis does, so that it holds whole features.
    unit = product(row[1:])
    widest = _WIDE_BAND if block // length * len(member_starts) >= _DEEP else _MAX_JOINED
    units = _pieces(length // unit, _pieces(columns, widest))
    whole = WIDTH if unit == 1 else 1
    band = columns if columns <= widest else _pieces(units, whole) * whole * unit
    bands = _pieces(columns, band)

    groups = max(CACHED // (block * len(member_starts)), _pieces(_STRETCH, block))
    groups = min(groups, _pieces(len(group_starts), threads))
    # One pass gains nothing from the cache, and is quickest in the order of memory.
    groups = 1 if bands > 1 else groups if two_passes else len(group_starts)
    row_features = _row_features(row, min(band, length))
    slot_features = np.empty(groups * band, np.int64)
    for group in range(groups):
        column = 0
        for slot in range(group * band, (group + 1) * band):
            slot_features[slot] = group * features + row_features[column]
            column = column + 1 if column + 1 < length else 0
    pitch = 0 if length == 1 else columns
    return Tiling(
        group_starts,
        member_starts,
        slot_features,
        block,
        _MAX_ROWS * pitch if pitch else _MAX_RUN,
        pitch,
        columns,
        features,
        band,
        groups,
        _pieces(len(group_starts), groups) * bands,
    )


@inline
def tiles(tiling: Tiling, groups: int) -> int:
    return len(tiling.member_starts) * groups * _pieces(tiling.block, tiling.tile)


@inline
def part(tiling: Tiling, number: int) -> Part:
    bands = _pieces(tiling.columns, tiling.band)
    group, column = number // bands * tiling.groups, number % bands * tiling.band
    group_starts = tiling.group_starts[group : group + tiling.groups]
    columns, groups = min(tiling.band, tiling.columns - column), len(group_starts)
    ahead, members = _AHEAD, tiling.member_starts
    if bands > 1:
        ahead = tiling.pitch
    elif len(members) > 1 and groups * tiling.block <= 4 * _STRETCH:
        ahead = members[1]
    return Part(
        group_starts,
        tiling.member_starts,
        tiling.slot_features[: groups * columns],
        tiling.block,
        tiling.tile,
        tiling.pitch,
        column,
        columns,
        group * tiling.features + column * tiling.features // tiling.columns,
        groups * columns * tiling.features // tiling.columns,
        tiles(tiling, groups),
        ahead,
    )


# A cursor is `(member, group, offset in the block)`. It moves in the order of memory.


@inline
def seek(part: Part, tile: int) -> tuple[int, int, int]:
    block, within = divmod(tile, _pieces(part.block, part.tile))
    member, group = divmod(block, len(part.group_starts))
    return member, group, within * part.tile


@inline
def advance(part: Part, cursor: tuple[int, int, int]) -> tuple[int, int, int]:
    member, group, offset = cursor
    if offset + part.tile < part.block:
        return member, group, offset + part.tile
    return (member, group + 1, 0) if group + 1 < len(part.group_starts) else (member + 1, 0, 0)


@inline
def tile_at(part: Part, cursor: tuple[int, int, int]) -> tuple[int, int, int]:
    """Its start and stop in the tensor, and its first slot in the part."""
    member, group, offset = cursor
    block = part.member_starts[np.uintp(member)] + part.group_starts[np.uintp(group)]
    stop = block + min(offset + part.tile, part.block)
    return block + offset + part.first_column, stop, group * part.columns

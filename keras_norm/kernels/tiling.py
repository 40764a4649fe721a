"""Cuts a tensor with any kept axes into tiles that two kinds of loop can walk.

A tile is `(start, stop, slot, columns)` in flat positions. With a `pitch`, it is rows that lie
`pitch` apart, and column `j` of each belongs to slot `slot + j`. Without one, it is a contiguous
run that belongs to `slot` alone. Each slot belongs to one feature. A feature has several slots
when short rows were joined to fill the vectors.
"""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from keras_norm.kernels.simd import WIDTH

MAX_COLUMNS = 1024  # A tile's coefficients and sums stay in the first-level cache.
_MAX_ROWS = 64  # The length of a float32 sum. Tiles are added up in float64.
_MAX_RUN = _MAX_ROWS * WIDTH * 2
_MIN_RUN = 2 * WIDTH
_MIN_PITCH = 8 * WIDTH


class Tiling(NamedTuple):
    tiles: np.ndarray
    pitch: int
    slot_features: np.ndarray


def _merge_axes(shape: tuple[int, ...], reduced: tuple[int, ...]) -> list[tuple[int, bool]]:
    """(length, is kept) of each stretch of like axes."""
    axes = [(n, axis not in reduced) for axis, n in enumerate(shape) if n != 1]
    stretches = itertools.groupby(axes, key=lambda axis: axis[1])
    return [(math.prod(n for n, _ in stretch), kept) for kept, stretch in stretches]


def _features(axes: list[tuple[int, bool]]) -> np.ndarray:
    """The feature of each position of `axes`, in memory order."""
    kept_shape = [n if kept else 1 for n, kept in axes]
    numbers = np.arange(math.prod(kept_shape)).reshape(kept_shape)
    return np.broadcast_to(numbers, [n for n, _ in axes]).ravel()


def _split(
    axes: list[tuple[int, bool]],
) -> tuple[list[tuple[int, bool]], int, list[tuple[int, bool]]]:
    """Outer axes, the number of rows that follow each other with the same features, row axes."""
    for cut in range(len(axes) - 1, -1, -1):
        rows, kept = axes[cut]
        row_length = math.prod(n for n, _ in axes[cut + 1 :])
        if not kept and rows * row_length >= (_MIN_RUN if row_length == 1 else _MIN_PITCH):
            return axes[:cut], rows, axes[cut + 1 :]
    return [], 1, axes


@functools.lru_cache(maxsize=128)
def tile(shape: tuple[int, ...], reduced: tuple[int, ...]) -> Tiling:
    outer, rows, row_axes = _split(_merge_axes(shape, reduced))
    block_features, row_features = _features(outer), _features(row_axes)
    groups, length = int(block_features.max()) + 1, len(row_features)
    block = rows * length
    if length == 1:
        pitch, slots, step = 0, 1, _MAX_RUN
    else:
        whole_vectors = math.lcm(length, WIDTH)
        joined = whole_vectors * -(-_MIN_PITCH // whole_vectors)
        pitch = slots = joined if joined <= min(MAX_COLUMNS, block // 8) else length
        step = _MAX_ROWS * pitch
    blocks, offsets, columns = np.ix_(
        np.arange(len(block_features)), np.arange(0, block, step), np.arange(0, slots, MAX_COLUMNS)
    )
    fields = np.broadcast_arrays(
        blocks * block + offsets + columns,
        blocks * block + np.minimum(offsets + step, block),
        block_features[blocks] * slots + columns,
        np.minimum(slots - columns, MAX_COLUMNS),
    )
    row_slots = np.tile(row_features, slots // length)
    slot_features = np.arange(groups)[:, None] * (row_features.max() + 1) + row_slots
    return Tiling(np.stack(fields, axis=-1).reshape(-1, 4), pitch, slot_features.ravel())

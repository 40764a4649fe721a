"""The two passes of batch normalization over `(first, count)` tiles: one sums, one writes.

Each serves the forward direction when `dy` is None and the backward one otherwise. Numba compiles
away the branches on `dy` and `mask` being None.
"""

import math
from typing import Any

import numpy as np

from keras_norm.kernels import simd
from keras_norm.kernels.compiler import inline, subroutine
from keras_norm.kernels.simd import WIDTH, load, multiply_add, store, where
from keras_norm.kernels.tiling import Part, advance, seek, tile_at

# Rows of the table of coefficients, which has a column for each slot:
#   y = max((x - CENTRE) * SCALE + SHIFT, floor)
#   dx = dy * SCALE + (x - CENTRE) * SLOPE + BIAS
# A floor of 0 is ReLU. A floor of NaN fails every comparison, so it is none.
CENTRE, SCALE, SHIFT, SLOPE, BIAS = range(5)

Vector = Any


@inline
def _of_columns(table: np.ndarray, slot: int) -> tuple[Vector, ...]:
    n = table.shape[1]
    return (
        load(table, slot, WIDTH),
        load(table, slot + n, WIDTH),
        load(table, slot + 2 * n, WIDTH),
        load(table, slot + 3 * n, WIDTH),
        load(table, slot + 4 * n, WIDTH),
    )


@inline
def _of_run(table: np.ndarray, slot: int) -> tuple[Vector, ...]:
    return (
        simd.fill(table[CENTRE, slot]),
        simd.fill(table[SCALE, slot]),
        simd.fill(table[SHIFT, slot]),
        simd.fill(table[SLOPE, slot]),
        simd.fill(table[BIAS, slot]),
    )


@inline
def _read(x: Any, mask: Any, at: int, count: int, centre: Vector) -> tuple[Vector, ...]:
    """The centred values, the lanes that count for statistics, and those that have an output."""
    values = load(x, at, count)
    if mask is None:
        return values - centre, simd.first_lanes(count), simd.first_lanes(count)
    counted = load(mask, at, count)
    usable = counted | ((simd.absolute(values) < np.inf) & simd.first_lanes(count))
    return where(usable, values - centre, 0), counted, usable


@inline
def _gradient(dy: Any, at: int, count: int, centred: Vector, c: Any, floor: float) -> Vector:
    """`dy` behind the ReLU, whose pattern is recomputed instead of stored."""
    return where(multiply_add(centred, c[SCALE], c[SHIFT]) <= floor, 0, load(dy, at, count))


@inline
def _add(
    x: Any, mask: Any, dy: Any, at: int, count: int, c: Any, floor: float, sums: Any
) -> tuple[Vector, Vector, Vector]:
    centred, counted, usable = _read(x, mask, at, count, c[CENTRE])
    if dy is None:
        weight = centred = where(counted, centred, 0)
    else:
        weight = where(usable, _gradient(dy, at, count, centred, c, floor), 0)
    return sums[0] + weight, multiply_add(weight, centred, sums[1]), sums[2] + where(counted, 1, 0)


@inline
def _result(x: Any, mask: Any, dy: Any, at: int, count: int, c: Any, floor: float) -> Vector:
    centred, counted, usable = _read(x, mask, at, count, c[CENTRE])
    if dy is None:
        y = multiply_add(centred, c[SCALE], c[SHIFT])
        return where(usable, where(y < floor, 0, y), 0)
    # Under fixed statistics the slope is zero, and must not turn an infinite x into NaN.
    sloped = where(simd.absolute(c[SLOPE]) <= 0, 0, centred)
    through_statistics = where(counted, multiply_add(sloped, c[SLOPE], c[BIAS]), 0)
    gradient = _gradient(dy, at, count, centred, c, floor)
    return where(usable, multiply_add(gradient, c[SCALE], through_statistics), 0)


@inline
def _fetch(x: Any, dy: Any, at: int) -> None:
    simd.prefetch(x, at)
    if dy is not None:
        simd.prefetch(dy, at)


@inline
def _load_sums(scratch: Any, at: int) -> tuple[Vector, ...]:
    n = scratch.shape[1]
    return load(scratch, at, WIDTH), load(scratch, n + at, WIDTH), load(scratch, 2 * n + at, WIDTH)


@inline
def _store_sums(scratch: Any, at: int, sums: Any, rows: int) -> None:
    store(scratch, at, WIDTH, sums[0])
    store(scratch, scratch.shape[1] + at, WIDTH, sums[1])
    if rows > 2:
        store(scratch, 2 * scratch.shape[1] + at, WIDTH, sums[2])


@inline
def _flush(scratch: Any, part: Part, slot: int, out: Any) -> None:
    """Move the float32 sums of a group to float64."""
    for row in range(len(out)):
        totals, terms = out[row, slot:], scratch[row]
        if part.pitch == 0:
            totals[0] += simd.total(load(terms, slot * WIDTH, WIDTH))
            store(terms, slot * WIDTH, WIDTH, simd.fill(0))
        else:
            terms = terms[slot:]
            for j in range(part.columns):
                totals[j] += terms[j]
                terms[j] = 0


@subroutine
def sum_tiles(
    x: Any,
    mask: Any,
    dy: Any,
    part: Part,
    tiles: Any,
    table: Any,
    floor: float,
    scratch: Any,
    out: Any,
) -> None:
    """Add `w` and `w * (x - CENTRE)` by slot to `out`. `w` is `x - CENTRE`, or else `dy`.

    With a mask and no `dy`, the third row of `out` counts the values. `scratch` has a vector for
    each run or a lane for each column, and is zero before and after.
    """
    cursor, rows = seek(part, tiles[0]), 3 if mask is not None and dy is None else 2
    # Short blocks share a float32 sum with the next members of their group.
    between_flushes = (1 << int(math.log2(max(part.tile // part.block, 1)))) - 1
    for left in range(tiles[1] - 1, -1, -1):
        start, stop, slot = tile_at(part, cursor)
        if part.pitch == 0:
            c, sums = _of_run(table, slot), _load_sums(scratch, slot * WIDTH)
            while start + WIDTH <= stop:
                _fetch(x, dy, start + part.ahead)
                sums = _add(x, mask, dy, start, WIDTH, c, floor, sums)
                start += WIDTH
            if start < stop:
                sums = _add(x, mask, dy, start, stop - start, c, floor, sums)
            _store_sums(scratch, slot * WIDTH, sums, rows)
        while part.pitch and start < stop:
            length, j = min(part.columns, stop - start), 0
            while j + WIDTH <= length:
                _fetch(x, dy, start + j + part.ahead)
                c, sums = _of_columns(table, slot + j), _load_sums(scratch, slot + j)
                _store_sums(
                    scratch, slot + j, _add(x, mask, dy, start + j, WIDTH, c, floor, sums), rows
                )
                j += WIDTH
            if j < length:
                c, sums = _of_columns(table, slot + j), _load_sums(scratch, slot + j)
                sums = _add(x, mask, dy, start + j, length - j, c, floor, sums)
                _store_sums(scratch, slot + j, sums, rows)
            start += part.pitch
        if cursor[0] & between_flushes == 0 or left < len(part.group_starts):
            _flush(scratch, part, slot, out)
        cursor = advance(part, cursor)


@subroutine
def write_tiles(
    x: Any, mask: Any, dy: Any, out: Any, part: Part, tiles: Any, table: Any, floor: float
) -> None:
    """Write y, or else dx. The output may be the memory of x, or else that of dy."""
    cursor = seek(part, tiles[0])
    for _ in range(tiles[1]):
        (start, stop, slot), cursor = tile_at(part, cursor), advance(part, cursor)
        # Partial stores are slow, so the last vector overlaps the one before. It is read first.
        if part.pitch == 0:
            c, last = _of_run(table, slot), max(start, stop - WIDTH)
            tail = _result(x, mask, dy, last, stop - last, c, floor)
            while start < last:
                store(out, start, WIDTH, _result(x, mask, dy, start, WIDTH, c, floor))
                start += WIDTH
            store(out, last, stop - last, tail)
            continue
        while start < stop:
            length, j = min(part.columns, stop - start), 0
            last = max(0, length - WIDTH)
            c = _of_columns(table, slot + last)
            tail = _result(x, mask, dy, start + last, length - last, c, floor)
            while j < last:
                c = _of_columns(table, slot + j)
                store(out, start + j, WIDTH, _result(x, mask, dy, start + j, WIDTH, c, floor))
                j += WIDTH
            store(out, start + last, length - last, tail)
            start += part.pitch

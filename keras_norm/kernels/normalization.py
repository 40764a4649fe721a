"""The kernel behind batch normalization and its relatives: sum, conclude for each feature, write.

Per-feature arrays are float32. `statistics` stacks four of them, as in `maths.statistics`.
"""

from typing import Any, NamedTuple

import numpy as np

from keras_norm.kernels import native, passes, team, tiling
from keras_norm.kernels.compiler import allocating, inline, subroutine
from keras_norm.kernels.memory import aligned
from keras_norm.kernels.passes import BIAS, CENTRE, SCALE, SHIFT, SLOPE
from keras_norm.kernels.simd import WIDTH
from keras_norm.kernels.stages import (
    NOTE,
    TASKS_PER_THREAD,
    first_task,
    new_boards,
    next_task,
    take_seat,
)
from keras_norm.kernels.tiling import CACHED, Part

PIVOT, OFFSET, VARIANCE, COUNT = range(4)
_ATTEMPTS = 3
_SET_UP, _WRITE = 0, 1 + 2 * _ATTEMPTS  # Stages. Each attempt between them sums, then concludes.
_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Features(NamedTuple):
    """What the kernel knows of each feature. The backward direction fills in `gradients`."""

    statistics: np.ndarray
    gamma: np.ndarray
    beta: np.ndarray
    gradients: np.ndarray  # Of beta, then gamma.
    epsilon: np.float32
    floor: np.float32
    measured: bool  # Whether the statistics are the input's own.


@subroutine
def _add_up(partial: np.ndarray, slot_features: np.ndarray, sums: np.ndarray) -> None:
    sums[:] = 0
    for row in range(len(sums)):
        totals = partial[0, row]
        for task in range(1, len(partial)):
            terms = partial[task, row]
            for slot in range(len(slot_features)):
                totals[slot] += terms[slot]
        for slot, feature in enumerate(slot_features):
            sums[row, np.uintp(feature)] += totals[slot]


@subroutine
def _conclude_statistics(features: Features, part: Part, sums: np.ndarray) -> bool:
    """Move each pivot to its mean. Returns whether one was too far off to trust the variance."""
    statistics, repeat = features.statistics[:, part.first_feature :], False
    for f in range(part.features):
        if len(sums) > 2:
            statistics[COUNT, f] = sums[2, f]
        share = 1.0 / max(statistics[COUNT, f], np.float32(1))
        offset = sums[0, f] * share
        variance = sums[1, f] * share - offset * offset
        overflowed = not sums[1, f] <= _FLOAT32_MAX
        repeat |= np.isfinite(offset) & (overflowed | (offset * offset > 32 * variance))
        mean = statistics[PIVOT, f] + offset
        statistics[PIVOT, f] = mean
        statistics[OFFSET, f] = mean - statistics[PIVOT, f]
        statistics[VARIANCE, f] = np.nan if overflowed else max(variance, 0.0)
    return repeat


@inline
def inverse_deviation(features: Features, f: int) -> np.float32:
    return np.float32(1) / np.sqrt(features.statistics[VARIANCE, f] + features.epsilon)


@subroutine
def _set_output_coefficients(features: Features, part: Part, table: np.ndarray) -> None:
    for slot, within in enumerate(part.slot_features):
        f = np.uintp(part.first_feature + within)
        scale = features.gamma[f] * inverse_deviation(features, f)
        table[CENTRE, slot] = features.statistics[PIVOT, f]
        table[SCALE, slot] = scale
        table[SHIFT, slot] = features.beta[f] - features.statistics[OFFSET, f] * scale


@subroutine
def _conclude_gradients(features: Features, part: Part, sums: Any, table: Any) -> None:
    """Turn `sums` into the gradients of beta and gamma, and set the coefficients of dx."""
    statistics = features.statistics
    for within in range(part.features):
        f = np.uintp(part.first_feature + within)
        around_mean = sums[1, within] - statistics[OFFSET, f] * sums[0, within]
        sums[1, within] = around_mean * inverse_deviation(features, f)
        features.gradients[0, f], features.gradients[1, f] = sums[0, within], sums[1, within]
    if features.measured:
        for slot, within in enumerate(part.slot_features):
            f = np.uintp(part.first_feature + within)
            share = -table[SCALE, slot] / max(statistics[COUNT, f], np.float32(1))
            slope = share * sums[1, within] * inverse_deviation(features, f)
            table[SLOPE, slot] = slope
            table[BIAS, slot] = share * sums[0, within] - slope * statistics[OFFSET, f]


@inline
def _share(part: Part, task: int, tasks: int) -> tuple[int, int]:
    first = task * part.tiles // tasks
    return first, (task + 1) * part.tiles // tasks - first


@subroutine
def _normalize_part(
    x: Any, mask: Any, dy: Any, out: Any, features: Features, part: Part, room: Any, writes: int
) -> None:
    board, table, scratch, partial, sums = room
    if first_task(board, _SET_UP, 1) == 0:
        table[:] = 0
        if dy is not None or not features.measured:
            _set_output_coefficients(features, part, table)
        next_task(board, _SET_UP, 1)

    # Sums around a pivot of zero are accurate for most data. Where they are not, the mean that
    # they give is the pivot of another attempt.
    stage, tasks, floor = _SET_UP + 1, len(partial), features.floor
    tile = min(part.tile, part.block) * part.columns // max(part.pitch, 1)
    while tasks and stage < _WRITE:
        task = first_task(board, stage, tasks)
        while task >= 0:
            tiles = _share(part, task, tasks)
            spare, totals = scratch[task], partial[task]
            spare[:], totals[:] = 0, 0
            # Under fixed statistics dx needs no sums, so it follows while the tiles are cached.
            step = tiles[1] if features.measured else max(1, CACHED // tile)
            for first in range(tiles[0], tiles[0] + tiles[1], max(step, 1)):
                some = first, min(step, tiles[0] + tiles[1] - first)
                passes.sum_tiles(x, mask, dy, part, some, table, floor, spare, totals)
                if not features.measured:
                    passes.write_tiles(x, mask, dy, out, part, some, table, floor)
            task = next_task(board, stage, tasks)
        if first_task(board, stage + 1, 1) == 0:
            _add_up(partial, part.slot_features, sums)
            if dy is None:
                board[stage, NOTE] = _conclude_statistics(features, part, sums)
                _set_output_coefficients(features, part, table)
            else:
                _conclude_gradients(features, part, sums, table)
            next_task(board, stage + 1, 1)
        stage = stage + 2 if board[stage, NOTE] else _WRITE

    task = first_task(board, _WRITE, writes) if dy is None or features.measured else -1
    while task >= 0:
        # Backward through the part, whose end the cache still holds from the sums.
        tiles = _share(part, writes - 1 - task if tasks else task, writes)
        passes.write_tiles(x, mask, dy, out, part, tiles, table, floor)
        task = next_task(board, _WRITE, writes)


@subroutine
def _normalize(
    tensors: Any, features: Features, cut: tiling.Tiling, rooms: Any, alone: bool, writes: int
) -> None:
    """Threads work `alone` on parts in a room each, or else together on each part in its room."""
    (x, mask, dy, out), (boards, tables, scratch, partial, sums) = tensors, rooms
    queue = boards[-1]
    at, number = (take_seat(queue), first_task(queue, 0, cut.parts)) if alone else (0, 0)
    while 0 <= number < cut.parts:
        if alone:
            boards[at] = 0
        room = boards[at], tables[at], scratch[at], partial[at], sums[at]
        _normalize_part(x, mask, dy, out, features, tiling.part(cut, number), room, writes)
        at, number = (at, next_task(queue, 0, cut.parts)) if alone else (at + 1, number + 1)


@allocating
def _rooms(cut: tiling.Tiling, count: int, summing: int, sums: int) -> tuple[np.ndarray, ...]:
    slots = len(cut.slot_features)
    columns = slots if cut.pitch else slots * WIDTH
    # A vector's room after each row, and an odd length that spreads rows over the cache's sets.
    slots, columns = (slots // WIDTH + 2 | 1) * WIDTH, (columns // WIDTH + 2 | 1) * WIDTH
    return (
        new_boards(count + 1),
        aligned(count * 5 * slots).reshape((count, 5, slots)),
        aligned(count * summing * 3 * columns).reshape((count, summing, 3, columns)),
        np.empty((count, summing, sums, slots)),
        np.empty((count, sums, slots)),
    )


@allocating
def run(
    x: Any, mask: Any, dy: Any, out: Any, features: Features, shapes: Any, thread_limit: float
) -> None:
    """Write y to `out`, or dx if `dy` is given. An empty `out` leaves only the statistics."""
    threads = team.size(len(x), thread_limit)
    cut = tiling.cut(shapes[0], shapes[1], threads, features.measured)
    tiles, small = tiling.tiles(cut, cut.groups), len(x) // cut.parts < threads * CACHED
    # Sharing a part pays only if parts are few, and each has enough for every thread to do.
    many = cut.parts >= min(TASKS_PER_THREAD * threads, max(tiles, threads))
    alone = threads == 1 or many or (small and cut.parts > 1)
    tasks = 1 if alone else min(tiles, max(threads, TASKS_PER_THREAD * threads // cut.parts))
    # Each summing task has a row of partial sums, which must stay small beside the input.
    depth = len(x) // cut.parts // len(cut.slot_features)
    summing = min(tasks, max(threads, depth // 256)) * (features.measured or dy is not None)
    sums = 3 if mask is not None and dy is None else 2
    rooms = _rooms(cut, threads if alone else cut.parts, summing, sums)
    job = (x, mask, dy, out), features, cut, rooms, alone, tasks if len(out) else 0
    team.run_together(threads, native.closure(_normalize, job))
    native.keep_alive(job)

"""The kernel behind batch normalization and its relatives: sum, conclude for each feature, write.

Per-feature arrays are float32. `statistics` stacks four of them, as in `maths.statistics`.
"""

from typing import Any

import numpy as np

from keras_norm.kernels import native, passes, tiling
from keras_norm.kernels.compiler import inline, kernel, subroutine
from keras_norm.kernels.memory import aligned, source, target
from keras_norm.kernels.passes import BIAS, CENTRE, SCALE, SHIFT, SLOPE
from keras_norm.kernels.simd import WIDTH
from keras_norm.kernels.stages import NOTE, TASKS_PER_THREAD, first_task, new_board, next_task
from keras_norm.kernels.team import Team, run_together

PIVOT, OFFSET, VARIANCE, COUNT = range(4)
_ATTEMPTS = 3
_SET_UP, _WRITE = 0, 1 + 2 * _ATTEMPTS  # Stages. Each attempt between them sums, then concludes.
_FLOAT32_MAX = float(np.finfo(np.float32).max)

Array = np.ndarray


@inline
def _share(tiles: np.ndarray, task: int, tasks: int) -> slice:
    return slice(task * len(tiles) // tasks, (task + 1) * len(tiles) // tasks)


@subroutine
def _add_up(partial: np.ndarray, slot_features: np.ndarray, sums: np.ndarray) -> None:
    for task in range(1, len(partial)):
        for row in range(2):
            for slot in range(len(slot_features)):
                partial[0, row, slot] += partial[task, row, slot]
    sums[:] = 0
    for slot, feature in enumerate(slot_features):
        sums[0, feature] += partial[0, 0, slot]
        sums[1, feature] += partial[0, 1, slot]


@subroutine
def _conclude_statistics(sums: np.ndarray, statistics: np.ndarray) -> bool:
    """Move each pivot to its mean. Returns whether one was too far off to trust the variance."""
    repeat = False
    for f in range(sums.shape[1]):
        count = max(statistics[COUNT, f], np.float32(1))
        offset = sums[0, f] / count
        variance = sums[1, f] / count - offset * offset
        overflowed = not sums[1, f] <= _FLOAT32_MAX
        repeat |= np.isfinite(offset) & (overflowed | (offset * offset > 32 * variance))
        mean = statistics[PIVOT, f] + offset
        statistics[PIVOT, f] = mean
        statistics[OFFSET, f] = mean - statistics[PIVOT, f]
        statistics[VARIANCE, f] = np.nan if overflowed else max(variance, 0.0)
    return repeat


@inline
def _inverse_deviation(statistics: np.ndarray, f: int, epsilon: float) -> float:
    return np.float32(1) / np.sqrt(statistics[VARIANCE, f] + np.float32(epsilon))


@subroutine
def _set_output_coefficients(
    table: Any, slot_features: Any, statistics: Any, gamma: Any, beta: Any, epsilon: float
) -> None:
    for slot, f in enumerate(slot_features):
        scale = gamma[f] * _inverse_deviation(statistics, f, epsilon)
        table[CENTRE, slot] = statistics[PIVOT, f]
        table[SCALE, slot] = scale
        table[SHIFT, slot] = beta[f] - statistics[OFFSET, f] * scale


@subroutine
def _conclude_gradients(
    table: Any, slot_features: Any, statistics: Any, sums: Any, epsilon: float, measured: bool
) -> None:
    """Turn `sums` into the gradients of beta and gamma, and set the coefficients of dx."""
    for f in range(sums.shape[1]):
        around_mean = sums[1, f] - statistics[OFFSET, f] * sums[0, f]
        sums[1, f] = around_mean * _inverse_deviation(statistics, f, epsilon)
    if measured:
        for slot, f in enumerate(slot_features):
            share = -table[SCALE, slot] / max(statistics[COUNT, f], np.float32(1))
            slope = share * sums[1, f] * _inverse_deviation(statistics, f, epsilon)
            table[SLOPE, slot] = slope
            table[BIAS, slot] = share * sums[0, f] - slope * statistics[OFFSET, f]


@subroutine
def _normalize(
    board: Any,
    x: Any,
    mask: Any,
    dy: Any,
    out: Any,
    gamma: Any,
    beta: Any,
    statistics: Any,
    epsilon: float,
    floor: float,
    measured: bool,
    tiles: Any,
    pitch: int,
    slot_features: Any,
    table: Any,
    scratch: Any,
    partial: Any,
    sums: Any,
    write_tasks: int,
) -> None:
    if first_task(board, _SET_UP, 1) == 0:
        table[:] = 0
        _set_output_coefficients(table, slot_features, statistics, gamma, beta, epsilon)
        next_task(board, _SET_UP, 1)

    # Sums around a pivot of zero are accurate for most data. Where they are not, the mean that
    # they give is the pivot of another attempt.
    stage, tasks = _SET_UP + 1, len(partial)
    while tasks and stage < _WRITE:
        task = first_task(board, stage, tasks)
        while task >= 0:
            share = tiles[_share(tiles, task, tasks)]
            passes.sum_tiles(x, mask, dy, share, pitch, table, floor, scratch[task], partial[task])
            task = next_task(board, stage, tasks)
        if first_task(board, stage + 1, 1) == 0:
            _add_up(partial, slot_features, sums)
            if dy is None:
                board[stage, NOTE] = _conclude_statistics(sums, statistics)
                _set_output_coefficients(table, slot_features, statistics, gamma, beta, epsilon)
            else:
                _conclude_gradients(table, slot_features, statistics, sums, epsilon, measured)
            next_task(board, stage + 1, 1)
        stage = stage + 2 if board[stage, NOTE] else _WRITE

    task = first_task(board, _WRITE, write_tasks)
    while task >= 0:
        # Backward through the tensor, whose end the cache still holds from the sums.
        share = tiles[_share(tiles, write_tasks - 1 - task if tasks else task, write_tasks)]
        passes.write_tiles(x, mask, dy, share, pitch, table, floor, out)
        task = next_task(board, _WRITE, write_tasks)


@kernel
def _launch(team: Any, *args: Any) -> None:
    run_together(team, native.closure(_normalize, args))


def run(
    team: Team,
    out: Array,
    tensors: tuple[Array, Array | None, Array | None],
    vectors: tuple[Array, Array, Array],
    *,
    reduced: tuple[int, ...],
    epsilon: float,
    relu: bool,
    measured: bool,
) -> Array:
    """Returns the sums, which for a backward call are the gradients of beta and gamma."""
    (x, mask, dy), (gamma, beta, statistics) = tensors, vectors
    tiles, pitch, slot_features = tiling.tile(x.shape, reduced)
    slots = len(slot_features)
    tasks = min(len(tiles), team.size * TASKS_PER_THREAD) if team.size > 1 else 1
    # Each summing task has a row of partial sums, which must stay small beside the input.
    summing = min(tasks, max(team.size, x.size // (256 * slots)))
    if dy is None and not measured:
        summing = 0
    sums = np.empty((2, gamma.size))
    _launch(
        tuple(team),
        new_board(),
        source(x),
        None if mask is None else source(np.broadcast_to(mask, x.shape)),
        source(dy),
        target(out),
        source(gamma),
        source(beta),
        statistics.reshape(4, -1),
        float(epsilon),
        np.float32(0 if relu else np.nan),
        measured,
        tiles,
        pitch,
        slot_features,
        aligned((5, (slots // WIDTH + 2) * WIDTH)),
        aligned((summing, passes.SCRATCH)),
        np.empty((summing, 2, slots)),
        sums,
        tasks if out.size else 0,
    )
    return sums.reshape(2, *gamma.shape)

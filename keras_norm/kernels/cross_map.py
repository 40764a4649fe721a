"""Cross-map normalization along one axis, in one pass over memory each way.

The tensor is viewed as (planes, maps, inner). No sum is ever subtracted from, so a huge value
reaches its own windows alone.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from keras_norm.kernels import calls, far_maps, native, near_maps, team
from keras_norm.kernels.calls import OPTIONS, THREADS, address, product, tensor
from keras_norm.kernels.compiler import allocating, inline, subroutine
from keras_norm.kernels.memory import aligned, prepare_output
from keras_norm.kernels.response import Rule
from keras_norm.kernels.simd import WIDTH
from keras_norm.kernels.stages import TASKS_PER_THREAD, first_task, new_boards, next_task, take_seat

_FAR = 4 * WIDTH


@inline
def _tile(x: Any, dy: Any, out: Any, scratch: Any, near: Any, far: Any, rule: Rule, n: int) -> None:
    if far.inner < _FAR:
        near_maps.tile(x, dy, out, scratch, near, rule, n)
    else:
        far_maps.tile(x, dy, out, scratch, far, rule, n)


@subroutine
def _normalize(
    x: Any, dy: Any, out: Any, near: Any, far: Any, rule: Rule, board: Any, rooms: Any
) -> None:
    room, tasks = rooms[take_seat(board)], len(rooms) * TASKS_PER_THREAD
    scratch, tiles = (room[0], room[1], room[2]), near.tiles if far.inner < _FAR else far.tiles
    task = first_task(board, 0, tasks)
    while task >= 0:
        for n in range(task * tiles // tasks, (task + 1) * tiles // tasks):
            # As constants, the usual values give tighter loops.
            if rule.before == rule.after == 2 and rule.beta == 0.75:
                _tile(x, dy, out, scratch, near, far, Rule(2, 2, rule.alpha, 0.75, rule.k), n)
            else:
                _tile(x, dy, out, scratch, near, far, rule, n)
        task = next_task(board, 0, tasks)


@allocating
def _run(x: Any, dy: Any, out: Any, shape: np.ndarray, settings: np.ndarray) -> None:
    options, axis = settings[OPTIONS:], int(settings[OPTIONS])
    planes, maps, inner = product(shape[:axis]), shape[axis], product(shape[axis + 1 :])
    before, after = min(int(options[1]), maps - 1), min(int(options[2]), maps - 1)
    rule = Rule(before, after, options[3], options[4], options[5])
    near = near_maps.lay_out(planes, maps, inner if inner < _FAR else 1, rule)
    far = far_maps.lay_out(planes, maps, inner, rule)
    # It has the work of several passes, so a smaller tensor repays a thread.
    threads, length = team.size(2 * len(x), settings[THREADS]), max(near.scratch, far.scratch)
    rooms = aligned(threads * 3 * length).reshape((threads, 3, length))
    job = x, dy, out, near, far, rule, new_boards(1)[0], rooms
    team.run_together(threads, native.closure(_normalize, job))
    native.keep_alive(job)


def kernel(dtype: Any, backward: bool) -> Callable[[int, int], int]:
    """The options are the axis, the window's reach before and after, alpha, beta and k."""

    def cross_map(settings: int, record: int) -> int:
        shape = tensor(record, 0)[1]
        size = product(shape)
        x = native.array_at(address(record, -2, size), size, dtype)
        dy = native.array_at(address(record, 0, size), size, dtype) if backward else None
        out = native.array_at(address(record, -1, size), size, dtype)
        prepare_output(np.intp(out.ctypes.data), out.nbytes)
        _run(x, dy, out, shape, native.array_at(settings, calls.LONGEST, np.float64))
        return 1

    return cross_map

"""Shares a kernel's tasks among the threads that run it.

Every thread enters the same kernel and claims tasks, stage by stage, from a board. One thread can
finish alone, so others that are late or absent cost speed and nothing else.
"""

import numpy as np

from keras_norm.kernels import native
from keras_norm.kernels.compiler import allocating, inline, subroutine

TASKS_PER_THREAD = 8
_MAX_STAGES = 8
# The board has a row for each stage. A kernel may leave a note there for later stages.
_CLAIMED, _DONE, _SEATED, NOTE = range(4)


@allocating
def new_boards(count: int) -> np.ndarray:
    return np.zeros((count, _MAX_STAGES, 8), np.int64)


@subroutine
def _claim(board: np.ndarray, stage: int, tasks: int, finished: int) -> int:
    native.add(board, stage, _DONE, finished)
    task = native.add(board, stage, _CLAIMED, 1)
    if task < tasks:
        return task
    while native.add(board, stage, _DONE, 0) < tasks:
        native.yield_core()
    return -1


@inline
def first_task(board: np.ndarray, stage: int, tasks: int) -> int:
    """Claim a task of `stage`. Returns -1 once all of its tasks are done."""
    return _claim(board, stage, tasks, 0)


@inline
def next_task(board: np.ndarray, stage: int, tasks: int) -> int:
    """Report the task in hand as done, then act as `first_task`."""
    return _claim(board, stage, tasks, 1)


@inline
def take_seat(board: np.ndarray) -> int:
    """A number below the team's size that no other thread of this call has."""
    return native.add(board, 0, _SEATED, 1)

"""Runs one kernel on several threads.

Every thread enters the same kernel and claims its tasks, stage by stage, from a shared board. The
caller can finish alone, so helpers that are late, busy or lost in a fork cost speed and nothing
else. Numba's own pools cannot promise that: one aborts in a forked child, another on concurrent
calls, and OpenMP's idle threads spin on the cores that JAX and TensorFlow need next.
"""

import os
import queue
import threading
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from keras_norm.kernels.compiler import inline, subroutine

Launcher = Callable[[Callable[[], None], int], None]
"""`launch(work, threads)` calls `work()` here and on up to `threads - 1` other threads."""

ELEMENTS_PER_THREAD = 1 << 17  # Below this, waking a thread costs more than it saves.
_CORES: int = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
_OPENMP_SETTING = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
_OPENMP_LIMIT = int(_OPENMP_SETTING) if _OPENMP_SETTING.isdigit() else _CORES
MAX_STAGES = 8
# The board has a row for each stage. A kernel may leave a note there for later stages.
_CLAIMED, _DONE, _SEATED, NOTE = range(4)

_jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
_helpers: list[threading.Thread] = []


def _forget_helpers() -> None:
    global _jobs
    _jobs = queue.SimpleQueue()
    _helpers.clear()


if os.name == "posix":
    os.register_at_fork(after_in_child=_forget_helpers)


def _serve() -> None:
    while True:
        _jobs.get()()


def launch_on_helpers(work: Callable[[], None], threads: int) -> None:
    while len(_helpers) < threads - 1:
        helper = threading.Thread(target=_serve, name="keras_norm", daemon=True)
        _helpers.append(helper)
        helper.start()
    for _ in range(threads - 1):
        _jobs.put(work)
    work()


class Team:
    """The threads that one call may use.

    Args:
        elements: The size of the job.
        limit: The framework's thread setting, or 0 if it has none.
        launch: How to reach the other threads.
    """

    def __init__(self, elements: int, limit: int = 0, launch: Launcher = launch_on_helpers) -> None:
        self.size = max(1, min(_CORES, limit or _OPENMP_LIMIT, elements // ELEMENTS_PER_THREAD))
        self._launch = launch

    def run(self, kernel: Callable[..., None], *args: Any) -> None:
        board = np.zeros((MAX_STAGES, 8), np.int64)
        if self.size == 1:
            kernel(board, *args)
            return
        pending = [args]

        def work() -> None:
            for arguments in pending:
                kernel(board, *arguments)

        self._launch(work, self.size)
        pending.clear()  # A helper that has not woken yet must not keep the tensors alive.


@intrinsic
def _add_atomically(_: Any, board: Any, stage: Any, column: Any, amount: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        array = context.make_array(board)(context, builder, args[0])
        pointer = cgutils.get_item_pointer(context, builder, board, array, args[1:3])
        return builder.atomic_rmw("add", pointer, args[3], "seq_cst")

    return types.int64(board, types.intp, types.intp, types.int64), generate


@intrinsic
def _yield_core(_: Any) -> Any:
    def generate(context: Any, builder: Any, *_: Any) -> None:
        if os.name == "posix":
            signature = ir.FunctionType(ir.IntType(32), [])
            builder.call(
                cgutils.get_or_insert_function(builder.module, signature, "sched_yield"), []
            )

    return types.none(), generate


@subroutine
def _claim(board: np.ndarray, stage: int, tasks: int, finished: int) -> int:
    _add_atomically(board, stage, _DONE, finished)
    task = _add_atomically(board, stage, _CLAIMED, 1)
    if task < tasks:
        return task
    while _add_atomically(board, stage, _DONE, 0) < tasks:
        _yield_core()
    return -1


@inline
def first_task(board: np.ndarray, stage: int, tasks: int) -> int:
    """Claim a task of `stage`. Returns -1 once all of its tasks are done."""
    return _claim(board, np.intp(stage), np.intp(tasks), np.intp(0))


@inline
def next_task(board: np.ndarray, stage: int, tasks: int) -> int:
    """Report the task in hand as done, then act as `first_task`."""
    return _claim(board, np.intp(stage), np.intp(tasks), np.intp(1))


@inline
def take_seat(board: np.ndarray) -> int:
    """A number below the team's size that no other thread of this call has."""
    return _add_atomically(board, 0, _SEATED, 1)

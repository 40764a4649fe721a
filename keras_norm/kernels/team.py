"""Runs one kernel on several threads, without Python's global lock.

The threads are the framework's OpenMP pool if it has one, and otherwise helpers of our own, which
sleep between calls. Numba's pools would not do: one aborts in a forked child, another on concurrent
calls, and OpenMP's idle threads spin on the cores that JAX and TensorFlow need next.
"""

import os
import threading
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types

from keras_norm.kernels import native
from keras_norm.kernels.compiler import kernel, subroutine

ELEMENTS_PER_THREAD = 1 << 17  # Below this, waking a thread costs more than it saves.
_CORES: int = numba.config.NUMBA_NUM_THREADS
_OPENMP_SETTING = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
_OPENMP_LIMIT = int(_OPENMP_SETTING) if _OPENMP_SETTING.isdigit() else _CORES

# Each helper has a desk. Its job is free, reserved, the address of a closure's data once that is
# offered, or that address plus 1 while the helper works on it.
_JOB, _FUNCTION, _BELL, _RUNG = range(4)
_FREE, _RESERVED = 0, 1

# CPython's portable locks serve as bells. They need no interpreter.
_new_bell = types.ExternalFunction("PyThread_allocate_lock", types.intp())
_await_bell = types.ExternalFunction("PyThread_acquire_lock", types.intc(types.intp, types.intc))
_ring_bell = types.ExternalFunction("PyThread_release_lock", types.void(types.intp))


class Team(NamedTuple):
    size: int
    openmp: int  # The address of `GOMP_parallel`, or 0.
    desks: np.ndarray


@kernel
def _serve(desks: np.ndarray, own: int) -> None:
    bell = _new_bell()
    _await_bell(bell, 1)
    desks[own, _BELL] = bell
    native.replace(desks, own, _JOB, _RESERVED, _FREE)
    while True:
        _await_bell(bell, 1)
        native.replace(desks, own, _RUNG, 1, 0)
        job = native.add(desks, own, _JOB, 0)
        if job > _RESERVED and native.replace(desks, own, _JOB, job, job + 1):
            native.call(desks[own, _FUNCTION], (job,))
            native.replace(desks, own, _JOB, job + 1, _FREE)


@subroutine
def run_together(team: Any, closure: tuple[int, int]) -> None:
    """Call a `native.closure` here, and on those of the team's other threads that come in time."""
    (size, openmp, desks), (function, job) = team, closure
    if openmp and size > 1:
        native.call(openmp, (function, job, np.uint32(size), np.uint32(0)))
        return
    for helper in range(size - 1):
        if native.replace(desks, helper, _JOB, _FREE, _RESERVED):
            desks[helper, _FUNCTION] = function
            native.replace(desks, helper, _JOB, _RESERVED, job)
            if native.replace(desks, helper, _RUNG, 0, 1):
                _ring_bell(desks[helper, _BELL])
    native.call(function, (job,))
    for helper in range(size - 1):
        native.replace(desks, helper, _JOB, job, _FREE)
        while native.add(desks, helper, _JOB, 0) == job + 1:
            native.yield_core()


class _Helpers:
    def __init__(self) -> None:
        self.desks = np.zeros((_CORES, 8), np.int64)
        self.desks[:, _JOB] = _RESERVED  # Until the helper has sat down.
        self.started = 0
        self.lock = threading.Lock()

    def start(self, count: int) -> None:
        with self.lock:
            _serve.compile((numba.typeof(self.desks), types.intp))
            for own in range(self.started, count):
                threading.Thread(None, _serve, "keras_norm", (self.desks, own), daemon=True).start()
                self.started += 1


_helpers = _Helpers()
if os.name == "posix":
    os.register_at_fork(after_in_child=_helpers.__init__)  # type: ignore[misc]


def assemble(elements: int, limit: int = 0, openmp: int = 0) -> Team:
    """The team for a job of `elements`. `limit` is the framework's thread setting, or 0."""
    size = max(1, min(_CORES, limit or _OPENMP_LIMIT, elements // ELEMENTS_PER_THREAD))
    if not openmp and _helpers.started < size - 1:
        _helpers.start(size - 1)
    return Team(size, openmp, _helpers.desks)

"""Runs one kernel on several threads, without Python's global lock.

The threads are the framework's OpenMP pool if it has one, and otherwise helpers of our own, which
sleep between calls. Numba's pools would not do: one aborts in a forked child, another on concurrent
calls, and OpenMP's idle threads spin on the cores that JAX and TensorFlow need next.
"""

import os

import numba
import numpy as np
from numba import types

from keras_norm.kernels import native
from keras_norm.kernels.compiler import subroutine

# Below this many elements, a thread costs more than it saves. OpenMP's are awake already.
_SHARE_OF_A_HELPER, _SHARE_IN_OPENMP = 1 << 17, 1 << 14
_MOST_THREADS = 512
_CORES: int = min(numba.config.NUMBA_NUM_THREADS, _MOST_THREADS)
_OPENMP_SETTING = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
_OPENMP_LIMIT = int(_OPENMP_SETTING) if _OPENMP_SETTING.isdigit() else _CORES

# Each helper has a desk. Its job is one of three states, the address of a closure's data once that
# is offered, or that address plus 1 while the helper works on it. Row 0 is the calling thread's.
_JOB, _FUNCTION, _BELL, _RUNG, _OWN_ROW = range(5)
_VACANT, _RESERVED, _FREE = range(3)
_DESKS = np.zeros((_MOST_THREADS, 8), np.int64)
_desks = native.share("desks", _DESKS)
if os.name == "posix":  # No thread survives a fork, OpenMP's included.
    os.register_at_fork(after_in_child=lambda: _DESKS.fill(0))

# CPython's portable threads and locks need no interpreter.
_start = types.ExternalFunction("PyThread_start_new_thread", types.long_(types.intp, types.intp))
_new_bell = types.ExternalFunction("PyThread_allocate_lock", types.intp())
_await_bell = types.ExternalFunction("PyThread_acquire_lock", types.intc(types.intp, types.intc))
_ring_bell = types.ExternalFunction("PyThread_release_lock", types.void(types.intp))


def borrow_openmp(gomp_parallel: int) -> None:
    """From now on, use the pool behind this address."""
    _DESKS[0, _FUNCTION] = gomp_parallel


def limit(setting: int = 0) -> int:
    """The most threads that a kernel may use. `setting` is the framework's, or 0."""
    return max(1, min(_CORES, setting or _OPENMP_LIMIT))


@subroutine
def size(elements: int, threads: float) -> int:
    """Of the team for a job."""
    share = _SHARE_IN_OPENMP if _desks()[0, _FUNCTION] else _SHARE_OF_A_HELPER
    return max(1, min(int(threads), elements // share))


@subroutine
def _serve(own: int) -> None:
    desks = _desks()
    while True:
        job = native.add(desks, own, _JOB, 0)
        if job > _FREE and native.replace(desks, own, _JOB, job, job + 1):
            native.call(desks[own, _FUNCTION], (job,))
            native.replace(desks, own, _JOB, job + 1, _FREE)
        _await_bell(desks[own, _BELL], 1)
        native.replace(desks, own, _RUNG, 1, 0)


@subroutine
def _hire(helper: int) -> None:
    desks = _desks()
    desks[helper, _BELL], desks[helper, _OWN_ROW] = _new_bell(), helper
    _await_bell(desks[helper, _BELL], 1)
    # The closure's own data would not outlive this call.
    _start(native.closure(_serve, (helper,))[0], np.intp(desks[helper, _OWN_ROW:].ctypes.data))
    native.replace(desks, helper, _JOB, _RESERVED, _FREE)


@subroutine
def run_together(threads: int, closure: tuple[int, int]) -> None:
    """Call a `native.closure` here, and on those of the team's other threads that come in time."""
    desks, (function, job) = _desks(), closure
    if desks[0, _FUNCTION] and threads > 1:
        native.call(desks[0, _FUNCTION], (function, job, np.uint32(threads), np.uint32(0)))
        return
    for helper in range(1, threads):
        if native.replace(desks, helper, _JOB, _VACANT, _RESERVED):
            _hire(helper)
        if native.replace(desks, helper, _JOB, _FREE, _RESERVED):
            desks[helper, _FUNCTION] = function
            native.replace(desks, helper, _JOB, _RESERVED, job)
            if native.replace(desks, helper, _RUNG, 0, 1):
                _ring_bell(desks[helper, _BELL])
    native.call(function, (job,))
    for helper in range(1, threads):
        native.replace(desks, helper, _JOB, job, _FREE)
        while native.add(desks, helper, _JOB, 0) == job + 1:
            native.yield_core()

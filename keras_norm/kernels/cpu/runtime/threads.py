"""Runs a job's tasks on several threads, without Python's global lock.

The threads are the framework's OpenMP pool if it has one, and otherwise workers of our own, which
sleep between jobs. Numba's pools would not do: one aborts in a forked child, another on concurrent
calls, and OpenMP's idle threads spin on the cores that JAX and TensorFlow need next.

The n-th thread starts with the n-th queue of neighbouring tasks, and then helps with the others. So
it meets the memory that it had in the last job, or in PyTorch's last operation, which is in its own
cache. The caller can finish alone, so a worker that is late or busy costs speed and nothing else.
"""

import ctypes
import functools
import os

import numba
from numba import types

from keras_norm.kernels.cpu.runtime import affinity, native
from keras_norm.kernels.cpu.runtime.lowering import callback, subroutine
from keras_norm.kernels.cpu.runtime.native import ADDRESS, CACHE_LINE, INTEGER, WORD, view

# Below this many elements, a thread costs more than it saves. OpenMP's are awake already.
_ELEMENTS_PER_WORKER, _ELEMENTS_PER_OPENMP_THREAD = 1 << 17, 1 << 14
_MOST_THREADS = 256
_CORES: int = min(numba.config.NUMBA_NUM_THREADS, _MOST_THREADS)
_OPENMP_SETTING = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
_OPENMP_LIMIT = int(_OPENMP_SETTING) if _OPENMP_SETTING.isdigit() else _CORES
_POLLS_FOR_NEXT_JOB = 200

_JOB = native.structure(
    function=ADDRESS,
    argument=ADDRESS,
    tasks=INTEGER,
    threads=INTEGER,
    counters=ADDRESS,  # A cache line for each queue's claimed tasks, then one for arrived threads.
    more_follows=INTEGER,
)
_WORKER = native.structure(
    # One of the states below, or the address of a job that is on offer, plus 1 once it is taken.
    state=INTEGER,
    signalled=INTEGER,
    semaphore=ADDRESS,
    thread=INTEGER,
    avoided_core=INTEGER,
    padding=(INTEGER, 3),
)
_POOL = native.structure(parallel=ADDRESS, thread_number=ADDRESS)
_UNSTARTED, _IDLE = range(2)
_STATE, _SIGNALLED = native.offset(_WORKER, "state"), native.offset(_WORKER, "signalled")
_WORKER_SIZE = _WORKER.itemsize

_WORKERS, _workers = native.shared("workers", _WORKER, _MOST_THREADS)
_OPENMP, _openmp = native.shared("openmp", _POOL)


def _forget_threads() -> None:
    _WORKERS[:], _OPENMP[:] = 0, 0


if os.name == "posix":  # No thread survives a fork, OpenMP's included.
    os.register_at_fork(after_in_child=_forget_threads)

# CPython's portable threads and locks need no interpreter.
_word = types.int64
_start_thread = native.external("PyThread_start_new_thread", types.long_, _word, _word)
_new_semaphore = native.external("PyThread_allocate_lock", _word)
_wait = native.external("PyThread_acquire_lock", types.intc, _word, types.intc)
_signal = native.external("PyThread_release_lock", types.void, _word)
_yield_core = native.external("sched_yield" if os.name == "posix" else "SwitchToThread", types.intc)


@functools.cache
def borrow_openmp(library: ctypes.CDLL) -> None:
    """Use the OpenMP pool that `library` links to, if there is one."""
    if hasattr(library, "GOMP_parallel"):
        _OPENMP["thread_number"] = native.address_of(library.omp_get_thread_num)
        _OPENMP["parallel"] = native.address_of(library.GOMP_parallel)


def limit(setting: int = 0) -> int:
    """The most threads that a kernel may use. `setting` is the framework's, or 0."""
    return max(1, min(_CORES, setting or _OPENMP_LIMIT))


@subroutine
def worth(elements: int, most: int) -> int:
    """How many threads, up to `most`, a pass over this many elements repays."""
    has_openmp = view(_openmp(), _POOL).parallel != 0
    share = _ELEMENTS_PER_OPENMP_THREAD if has_openmp else _ELEMENTS_PER_WORKER
    return native.larger(1, native.smaller(native.smaller(most, _MOST_THREADS), elements // share))


@subroutine
def _take_part(address: int, first_queue: int) -> None:
    job = view(address, _JOB)
    thread = native.fetch_add(job.counters + job.threads * CACHE_LINE, 1)
    for turn in range(job.threads):
        queue = (first_queue + turn) % job.threads
        first, stop = queue * job.tasks // job.threads, (queue + 1) * job.tasks // job.threads
        while True:
            task = first + native.fetch_add(job.counters + queue * CACHE_LINE, 1)
            if task >= stop:
                break
            native.call(job.function, (job.argument, task, thread))


@callback
def _take_part_in_openmp(address: int) -> None:
    number = native.call(view(_openmp(), _POOL).thread_number, (0,))
    _take_part(address, number & (_MOST_THREADS - 1))  # It is an int32.


@callback
def _work(worker: int) -> None:
    polls = 0
    while True:
        job = native.fetch_add(worker + _STATE, 0)
        if job > _IDLE and native.replace(worker + _STATE, job, job + 1):
            _take_part(job, 1 + (worker - _workers()) // _WORKER_SIZE)
            polls = _POLLS_FOR_NEXT_JOB * view(job, _JOB).more_follows
            native.replace(worker + _STATE, job + 1, _IDLE)
        elif polls > 0:
            polls -= 1
            _yield_core()
        else:
            _wait(view(worker, _WORKER).semaphore, 1)
            native.replace(worker + _SIGNALLED, 1, 0)


@subroutine
def _offer(worker: int, job: int) -> None:
    own = view(worker, _WORKER)
    if native.replace(worker + _STATE, _UNSTARTED, job + 1):  # Busy, to other callers.
        semaphore = own.semaphore = _new_semaphore()
        if semaphore != 0:
            _wait(semaphore, 1)
        native.replace(worker + _STATE, job + 1, _IDLE if semaphore != 0 else _UNSTARTED)
        if semaphore != 0:
            own.avoided_core, own.thread = -1, _start_thread(_work(), worker)
    if native.replace(worker + _STATE, _IDLE, job) and native.replace(worker + _SIGNALLED, 0, 1):
        if own.thread != 0 and own.thread != -1:  # It has started.
            own.avoided_core = affinity.keep_off_this_core(own.thread, own.avoided_core)
        _signal(own.semaphore)


@subroutine
def run(function: int, argument: int, tasks: int, threads: int, more_follows: bool) -> None:
    """Call the C `function(argument, task, thread)` for each task, and wait for all.

    No two calls that overlap have the same `thread`, which is below `threads`. If `more_follows`,
    the workers stay awake for a moment.
    """
    job = native.new(_JOB)
    job.function, job.argument, job.tasks, job.threads = function, argument, tasks, threads
    job.counters, job.more_follows = native.stack((threads + 1) * CACHE_LINE // WORD), more_follows
    address, openmp = native.address(job), view(_openmp(), _POOL).parallel
    if openmp != 0 and threads > 1:
        native.call(openmp, (_take_part_in_openmp(), address, threads, 0))
        return
    for index in range(threads - 1):
        _offer(_workers() + index * _WORKER_SIZE, address)
    _take_part(address, 0)
    for index in range(threads - 1):
        state = _workers() + index * _WORKER_SIZE + _STATE
        native.replace(state, address, _IDLE)
        while native.fetch_add(state, 0) == address + 1:
            _yield_core()

"""Keeps a worker off the core of the thread that wakes it.

While a framework's idle threads spin, Linux finds no free core for a worker and often queues it
behind its caller, who then does the whole job alone.
"""

import ctypes
import sys

from keras_norm.kernels.cpu.runtime import native
from keras_norm.kernels.cpu.runtime.lowering import subroutine
from keras_norm.kernels.cpu.runtime.native import ADDRESS, WORD, view

_MASK_WORDS = 16  # Those of a `cpu_set_t`.
_CALLS = native.structure(
    sched_getcpu=ADDRESS, sched_getaffinity=ADDRESS, pthread_setaffinity_np=ADDRESS
)
_FUNCTIONS, _functions = native.shared("affinity", _CALLS)
if sys.platform == "linux":
    for _name in _CALLS.names or ():
        _FUNCTIONS[_name] = native.address_of(ctypes.CDLL(None)[_name])


@subroutine
def keep_off_this_core(thread: int, avoided: int) -> int:
    """Allow a `thread` the caller's other cores. Takes and returns the core that it avoids."""
    calls = view(_functions(), _CALLS)
    if calls.sched_getcpu == 0:
        return avoided
    core, mask = native.call(calls.sched_getcpu, (0,)) & 0xFFFFFFFF, native.stack(_MASK_WORDS)
    if core != avoided and core < 64 * _MASK_WORDS:
        native.call(calls.sched_getaffinity, (0, _MASK_WORDS * WORD, mask))
        native.words(mask)[core >> 6] &= ~(1 << (core & 63))
        # An empty mask is refused, which leaves the thread as it was.
        native.call(calls.pthread_setaffinity_np, (thread, _MASK_WORDS * WORD, mask))
    return core

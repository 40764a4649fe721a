"""Memory as the loops want it."""

import ctypes
import mmap
import os

import numpy as np

from keras_norm.kernels import native
from keras_norm.kernels.compiler import allocating, subroutine

_CACHE_LINE = 64
_HUGE_PAGE = 1 << 21
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", 0)

_MADVISE = np.zeros((1, 1), np.int64)
if _ADVICE and os.environ.get("NUMPY_MADVISE_HUGEPAGE") != "0":
    _MADVISE[0] = native.address_of(ctypes.CDLL(None).madvise)
_madvise = native.share("madvise", _MADVISE)


@allocating
def aligned(count: int) -> np.ndarray:
    """Empty floats that start on a cache line, so that no vector straddles two."""
    memory = np.empty(count + _CACHE_LINE // 4, np.float32)
    start = -np.intp(memory.ctypes.data) % _CACHE_LINE // 4
    return memory[start : start + count]


@subroutine
def prepare_output(address: int, size: int) -> None:
    """Fresh memory otherwise faults in 4 kB at a time, which takes longer than the kernel."""
    if size >= _HUGE_PAGE // 2 and _madvise()[0, 0]:
        # Whole huge pages, because a framework's buffers share them.
        start, stop = address // _HUGE_PAGE, -(-(address + size) // _HUGE_PAGE)
        native.call(_madvise()[0, 0], (start * _HUGE_PAGE, (stop - start) * _HUGE_PAGE, _ADVICE))

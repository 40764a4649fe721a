"""Arrays as the loops want them. This module does not need Numba."""

import ctypes
import math
import mmap
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

_CACHE_LINE = 64
_HUGE_PAGE = 1 << 21

_madvise = None
if hasattr(mmap, "MADV_HUGEPAGE") and os.environ.get("NUMPY_MADVISE_HUGEPAGE") != "0":
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def _address(array: Any) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(array))  # Quicker than `array.ctypes`.


def aligned(shape: Sequence[int], dtype: Any = np.float32) -> np.ndarray:
    """An empty array that starts on a cache line, so that no vector straddles two."""
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -_address(memory) % _CACHE_LINE)


def _as_simd_expects(array: np.ndarray) -> np.ndarray:
    if array.itemsize != 2:
        return array
    return array.view(np.int16 if array.dtype == np.float16 else np.uint16)


def source(array: np.ndarray | None) -> np.ndarray | None:
    """An input in one dimension. Read-only, or Numba would compile for each mix of flags."""
    if array is None:
        return None
    view = _as_simd_expects(array.ravel())
    view.setflags(write=False)
    return view


def target(array: np.ndarray) -> np.ndarray:
    """A contiguous output in one dimension."""
    view = _as_simd_expects(array.reshape(-1))
    if view.nbytes >= 2 * _HUGE_PAGE and _madvise is not None:
        # Fresh memory otherwise faults in 4 kB at a time, which takes longer than the kernel.
        start = _address(view)
        _madvise(start - start % mmap.PAGESIZE, view.nbytes, mmap.MADV_HUGEPAGE)
    return view

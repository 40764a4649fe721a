"""Scratch memory, and huge pages for outputs."""

import ctypes
import mmap
import os

from numba import types

from keras_norm.kernels.cpu.runtime import native
from keras_norm.kernels.cpu.runtime.lowering import subroutine

_HUGE_PAGE = 1 << 21
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", 0)

allocate = native.external("PyMem_RawMalloc", types.int64, types.int64)
free = native.external("PyMem_RawFree", types.void, types.int64)
copy = native.external("memmove", types.int64, types.int64, types.int64, types.int64)
fill = native.external("memset", types.int64, types.int64, types.intc, types.int64)

_MADVISE, _madvise = native.shared("madvise", native.structure(function=native.ADDRESS))
if _ADVICE and os.environ.get("NUMPY_MADVISE_HUGEPAGE") != "0":
    _MADVISE["function"] = native.address_of(ctypes.CDLL(None).madvise)


@subroutine
def prepare_output(address: int, size: int) -> None:
    """Ask for those huge pages that lie wholly within `size` bytes from `address`, unless it is 0.

    Fresh memory otherwise faults in 4 kB at a time, which takes longer than the kernel.
    """
    start, stop = (address + _HUGE_PAGE - 1) & -_HUGE_PAGE, (address + size) & -_HUGE_PAGE
    madvise = native.words(_madvise())[0]
    if madvise != 0 and address != 0 and start < stop:
        native.call(madvise, (start, stop - start, _ADVICE))

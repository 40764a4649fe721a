"""Numbers the kernels, loads each on first use, and passes calls on to them."""

import ctypes
import functools
import itertools
import struct
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from keras_norm.kernels import batch_norm, calls, compiler, cross_map, moving_average, native, team

_BATCH_NORM_FAMILY = {
    "BatchNorm": batch_norm.BATCH_NORM,
    "Measure": batch_norm.MEASURE,
    "Normalize": batch_norm.NORMALIZE,
    "ScaleShift": batch_norm.SCALE_SHIFT,
}
# Numba has no 16-bit floats. `simd` takes these integers for them.
_STORAGE = {"float32": np.float32, "bfloat16": np.uint16, "float16": np.int16}


class Kernel(NamedTuple):
    operation: str
    dtype: str
    is_backward: bool
    masked: bool


_BOTH, _OPERATIONS = (False, True), (*_BATCH_NORM_FAMILY, "CrossMapNorm", "Update")
_KERNELS = list(itertools.starmap(Kernel, itertools.product(_OPERATIONS, _STORAGE, _BOTH, _BOTH)))
_NUMBERS = {kernel: number for number, kernel in enumerate(_KERNELS)}
_ADDRESS, _CALLS, _LOADER = range(3)
_TABLE = np.zeros((len(_KERNELS), 8), np.int64)
_table = native.share("kernels", _TABLE)


@functools.cache
def _compiled(operation: str, dtype: str, backward: bool, masked: bool) -> int:
    if operation == "Update":
        return compiler.entry(moving_average.update, 2)
    if operation == "CrossMapNorm":
        function = cross_map.kernel(_STORAGE[dtype], backward)
    else:
        function = batch_norm.kernel(_STORAGE[dtype], backward, masked)
    return compiler.entry(function, 2, dtype + "_backward" * backward + "_masked" * masked)


def _load(number: int) -> None:
    operation, *variant = _KERNELS[number]
    family = "BatchNorm" if operation in _BATCH_NORM_FAMILY else operation
    _TABLE[number, _ADDRESS] = _compiled(family, *variant)


_loader = ctypes.CFUNCTYPE(None, ctypes.c_int64)(_load)
_TABLE[:, _LOADER] = native.address_of(_loader)


def settings(
    kernel: Kernel, options: Sequence[float], thread_setting: int = 0, *, load: bool = True
) -> np.ndarray:
    """Those of a call. Unless it is told to `load` the kernel now, the first call does."""
    if load:
        _load(_NUMBERS[kernel])
    if kernel.operation in _BATCH_NORM_FAMILY:
        options = _BATCH_NORM_FAMILY[kernel.operation], *options
    return np.array([_NUMBERS[kernel], team.limit(thread_setting), *options], np.float64)


@compiler.subroutine
def serve(settings: int, record: int) -> int:
    """Make the call whose settings and record are at these addresses. Returns 0 if it fails."""
    table, number = _table(), int(native.array_at(settings, 1, np.float64)[calls.NUMBER])
    if not native.add(table, number, _ADDRESS, 0):
        native.call(table[number, _LOADER], (number,))
    native.add(table, number, _CALLS, 1)
    return table[number, _ADDRESS] and native.call(table[number, _ADDRESS], (settings, record))


def _from_python(settings: int, record: int) -> int:
    return serve(settings, record)


@functools.cache
def _python_entry() -> Callable[[bytes, bytes], int]:
    prototype = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_char_p)
    return prototype(compiler.entry(_from_python, 2))


def run(settings: bytes, tensors: Iterable[tuple[int, Sequence[int]]]) -> None:
    """Make a call from Python, on the address and shape of each tensor."""
    words = [0]
    for address, shape in tensors:
        words[0] += 1
        words += address, len(shape), *shape
    if not _python_entry()(settings, struct.pack(f"{len(words)}q", *words)):
        raise RuntimeError(calls.FAILURE)


def served() -> Counter[Kernel]:
    """The calls that each kernel has had in this process."""
    return +Counter(dict(zip(_KERNELS, _TABLE[:, _CALLS].tolist(), strict=True)))

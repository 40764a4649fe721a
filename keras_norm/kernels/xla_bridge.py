"""The kernels as a handler of XLA's foreign function interface, version 0.3.

The indices count 64-bit words in the structures of `xla/ffi/api/c_api.h`, each of which starts
with its size in bytes. The handler's one attribute is the call's settings.
"""

import ctypes
import struct

import numpy as np

from keras_norm.kernels import calls, compiler, dispatch, native
from keras_norm.kernels.calls import C_FAILURE

TARGET = "keras_norm"
_VERSION = 3 << 32  # Major 0, minor 3.
_EXTENSION, _API, _ARGUMENTS, _RESULTS, _ATTRIBUTES = 1, 2, 5, 10, 15  # In the call frame.
_CREATE_ERROR, _REGISTER_HANDLER = 6, 9  # In the table of functions.
_METADATA_QUERY, _INVALID_ARGUMENT = 1, 3


@compiler.allocating
def _words(address: int) -> np.ndarray:
    return native.array_at(address, calls.LONGEST, np.int64)


def _handle(address: int) -> int:
    frame = _words(address)
    if frame[_EXTENSION] and np.int32(_words(frame[_EXTENSION])[1]) == _METADATA_QUERY:
        metadata = _words(_words(frame[_EXTENSION])[3])
        metadata[1], metadata[2], metadata[3], metadata[4] = 24, 0, _VERSION, 0
        return 0
    record, end = np.empty(calls.LONGEST, np.int64), 1
    record[0] = 0
    for listed in (_ARGUMENTS, _RESULTS):
        for i in range(frame[listed + 2]):
            buffer = _words(_words(frame[listed + 4])[i])
            end = calls.append(record, end, buffer[3], _words(buffer[5])[: buffer[4]])
    settings = _words(_words(frame[_ATTRIBUTES + 5])[0])[2]
    start, error = np.intp(record.ctypes.data), 0
    if not dispatch.serve(settings, start):
        record[0], record[1], record[2], record[3] = 28, 0, C_FAILURE.ctypes.data, _INVALID_ARGUMENT
        error = native.call(_words(frame[_API])[_CREATE_ERROR], (start,))
    native.keep_alive(record)
    return error


def handler() -> ctypes.c_void_p:
    return ctypes.c_void_p(compiler.entry(_handle, 1))


def register(library: ctypes.CDLL) -> str | None:
    """Make the handler known to the XLA in `library`. Returns its name, if XLA accepts it."""
    if not hasattr(library, "XLA_FFI_GetApi"):
        return None
    word, names = ctypes.c_size_t, (TARGET.encode(), b"Host")
    api = ctypes.CFUNCTYPE(ctypes.POINTER(word))(("XLA_FFI_GetApi", library))()
    spans = [n for name in names for n in (native.address_of(name), len(name))]
    request = struct.pack("11Q", 84, 0, *spans, 0, 0, 0, handler().value, 0)
    error = ctypes.CFUNCTYPE(word, ctypes.c_char_p)(api[_REGISTER_HANDLER])(request)
    return None if error else TARGET

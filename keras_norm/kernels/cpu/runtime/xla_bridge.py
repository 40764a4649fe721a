"""The kernels as a handler of XLA's foreign function interface. Its one attribute is the settings.

XLA refuses a handler that claims a newer version than its own, or one that it no longer supports.
So the handler claims XLA's own version, or the newest that we know if that is older.
"""

import ctypes
import re
from pathlib import Path

import numpy as np

from keras_norm.kernels.cpu.runtime import compiler, native
from keras_norm.kernels.cpu.runtime import xla_structures as xla
from keras_norm.kernels.cpu.runtime.lowering import subroutine
from keras_norm.kernels.cpu.runtime.native import Record, view, words
from keras_norm.kernels.cpu.runtime.request import REQUEST, add_tensor, failure_text, serve

TARGET = f"keras_norm_{compiler.FINGERPRINT}"
"""The same in each process with these sources, as JAX's persistent cache needs."""

_CLAIM, _claim = native.shared("xla_version", native.structure(minor=native.INTEGER))
_FRAME_SIZE, _BUFFER_SIZE = xla.CALL_FRAME.itemsize, xla.BUFFER.itemsize
_QUERY_SIZE, _VERSION_SIZE = xla.METADATA_EXTENSION.itemsize, xla.API_VERSION.itemsize
_METADATA_SIZE = xla.METADATA.itemsize - 4  # XLA does not count the padding at the end.
_ERROR_SIZE = xla.ERROR_CREATE_ARGS.itemsize


@subroutine
def _add_buffers(request: Record, buffers: int, count: int) -> bool:
    for index in range(count):
        buffer = view(words(buffers)[index], xla.BUFFER)
        if buffer.struct_size < _BUFFER_SIZE:
            return False
        add_tensor(request, buffer.data, buffer.rank, buffer.dims)
    return True


@subroutine
def _execute(frame: Record) -> bool:
    if frame.struct_size < _FRAME_SIZE or frame.attrs.size != 1:
        return False
    if native.pointer(frame.attrs.types, np.int32)[0] != xla.ATTRIBUTE_ARRAY:
        return False
    settings, request = view(words(frame.attrs.attrs)[0], xla.ARRAY), native.new(REQUEST)
    request.settings = settings.data
    return (
        settings.dtype == xla.F64
        and _add_buffers(request, frame.args.args, frame.args.size)
        and _add_buffers(request, frame.rets.rets, frame.rets.size)
        and serve(request)
    )


def _from_xla(address: int) -> int:
    """Answer a query for the version, or else execute. Returns an error of XLA's, or 0."""
    frame = view(address, xla.CALL_FRAME)
    query = view(frame.extension_start, xla.METADATA_EXTENSION)
    if frame.extension_start != 0 and query.extension_base.type == xla.EXTENSION_METADATA:
        known = query.extension_base.struct_size >= _QUERY_SIZE
        # Left unanswered, the version is 0.0, which XLA refuses.
        if known and view(query.metadata, xla.METADATA).struct_size >= _METADATA_SIZE:
            version = view(query.metadata, xla.METADATA).api_version
            version.struct_size, version.major_version = _VERSION_SIZE, xla.MAJOR_VERSION
            version.minor_version = words(_claim())[0]
        return 0
    if _execute(frame):
        return 0
    error = native.new(xla.ERROR_CREATE_ARGS)
    error.struct_size, error.message, error.errc = _ERROR_SIZE, failure_text(), xla.INVALID_ARGUMENT
    return native.call(view(frame.api, xla.API).XLA_FFI_Error_Create, (native.address(error),))


Version = tuple[int, int]


def version_of_headers(include_dir: str) -> Version | None:
    """The interface's version in the headers that come with jaxlib, if they are there."""
    header = Path(include_dir, "xla/ffi/api/c_api.h")
    text = header.read_text("utf-8") if header.is_file() else ""
    found = dict(re.findall(r"#define XLA_FFI_API_(MAJOR|MINOR) (\d+)", text))
    return (int(found["MAJOR"]), int(found["MINOR"])) if len(found) == 2 else None


def why_not(version: Version | None) -> str | None:
    """Why the handler cannot be offered to an XLA with this version of the interface, or None."""
    if version is None:
        return "XLA's foreign function interface is missing or does not give its version"
    if version[0] != xla.MAJOR_VERSION or version[1] < xla.OLDEST_MINOR_VERSION:
        return "XLA's foreign function interface has the unknown version {}.{}".format(*version)
    return None


def handler(version: Version = (xla.MAJOR_VERSION, xla.OLDEST_MINOR_VERSION)) -> ctypes.c_void_p:
    """The handler, to be registered next with an XLA of a `version` that `why_not` allows."""
    _CLAIM["minor"] = min(version[1], xla.NEWEST_MINOR_VERSION)
    return ctypes.c_void_p(compiler.entry(_from_xla))


def register(library: ctypes.CDLL) -> str | None:
    """Make the handler known to the XLA in `library`. Returns its name, if XLA accepts it."""
    if not hasattr(library, "XLA_FFI_GetApi"):
        return None
    address = ctypes.CFUNCTYPE(ctypes.c_size_t)(("XLA_FFI_GetApi", library))()
    if ctypes.c_size_t.from_address(address).value < xla.API.itemsize:  # Its `struct_size`.
        return None
    api = np.frombuffer(ctypes.string_at(address, xla.API.itemsize), xla.API)[0]
    version = int(api["api_version"]["major_version"]), int(api["api_version"]["minor_version"])
    if why_not(version):
        return None
    arguments, names = np.zeros((), xla.HANDLER_REGISTER_ARGS), (TARGET.encode(), b"Host")
    arguments["struct_size"] = arguments.itemsize
    arguments["name"], arguments["platform"] = [(native.address_of(n), len(n)) for n in names]
    arguments["bundle"]["execute"] = handler(version).value
    function = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_char_p)
    return None if function(int(api["XLA_FFI_Handler_Register"]))(arguments.tobytes()) else TARGET

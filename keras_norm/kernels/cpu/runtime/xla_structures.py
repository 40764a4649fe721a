"""The structures of XLA's `xla/ffi/api/c_api.h`, up to the last field that we use.

The fields have the header's names, by which a test compares them with the installed headers.
"""

import numpy as np

from keras_norm.kernels.cpu.runtime.native import ADDRESS, INTEGER, structure

MAJOR_VERSION, OLDEST_MINOR_VERSION, NEWEST_MINOR_VERSION = 0, 1, 6
"""The versions of the interface whose headers these layouts were compared with."""

EXTENSION_METADATA, INVALID_ARGUMENT, F64, ATTRIBUTE_ARRAY = 1, 3, 12, 1  # Values of enumerations.

_INT, _SIZE = np.int32, np.int64
_HEAD = {"struct_size": _SIZE, "extension_start": ADDRESS}

EXTENSION = structure(struct_size=_SIZE, type=_INT, next=ADDRESS)
API_VERSION = structure(**_HEAD, major_version=_INT, minor_version=_INT)
METADATA = structure(struct_size=_SIZE, api_version=API_VERSION, traits=_INT)
METADATA_EXTENSION = structure(extension_base=EXTENSION, metadata=ADDRESS)
BUFFER = structure(**_HEAD, dtype=_INT, data=ADDRESS, rank=INTEGER, dims=ADDRESS)
ARRAY = structure(dtype=_INT, size=_SIZE, data=ADDRESS)
ARGS = structure(**_HEAD, size=INTEGER, types=ADDRESS, args=ADDRESS)
RETS = structure(**_HEAD, size=INTEGER, types=ADDRESS, rets=ADDRESS)
ATTRS = structure(**_HEAD, size=INTEGER, types=ADDRESS, names=ADDRESS, attrs=ADDRESS)
CALL_FRAME = structure(
    **_HEAD, api=ADDRESS, ctx=ADDRESS, stage=_INT, args=ARGS, rets=RETS, attrs=ATTRS
)
ERROR_CREATE_ARGS = structure(**_HEAD, message=ADDRESS, errc=_INT)
BYTE_SPAN = structure(ptr=ADDRESS, len=_SIZE)
HANDLER_BUNDLE = structure(
    instantiate=ADDRESS, prepare=ADDRESS, initialize=ADDRESS, execute=ADDRESS
)
# What follows `execute` differs among versions: optional handlers and traits, which stay zero.
HANDLER_REGISTER_ARGS = structure(
    **_HEAD, name=BYTE_SPAN, platform=BYTE_SPAN, bundle=HANDLER_BUNDLE, unused=(INTEGER, 2)
)
API = structure(
    **_HEAD,
    api_version=API_VERSION,
    internal_api=ADDRESS,
    XLA_FFI_Error_Create=ADDRESS,
    unused=ADDRESS,
    XLA_FFI_Error_Destroy=ADDRESS,
    XLA_FFI_Handler_Register=ADDRESS,
)

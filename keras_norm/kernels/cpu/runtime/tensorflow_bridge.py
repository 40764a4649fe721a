"""The kernels as an operation of TensorFlow, through its C interface for plug-ins.

The operation's inputs are the call's settings, a description of the outputs, and the tensors. The
description starts with whether the first output may take the first tensor's memory, and goes on
with the rank and dimensions of each output. The interface has only functions and opaque handles.
"""

import ctypes
import uuid

import llvmlite.binding
import numpy as np
from numba import types

from keras_norm.kernels.cpu.runtime import compiler, native
from keras_norm.kernels.cpu.runtime.native import WORD, external, words
from keras_norm.kernels.cpu.runtime.request import REQUEST, add_tensor, failure_text, serve

_SETTINGS, _DESCRIPTION, _FIRST_TENSOR = range(3)
_INVALID_ARGUMENT = 3

_word, _int = types.int64, types.intc
_new_status = external("TF_NewStatus", _word)
_set_status = external("TF_SetStatus", types.void, _word, _int, _word)
_status_code = external("TF_GetCode", _int, _word)
_delete_status = external("TF_DeleteStatus", types.void, _word)
_fail = external("TF_OpKernelContext_Failure", types.void, _word, _word)
_count_inputs = external("TF_NumInputs", _int, _word)
_count_outputs = external("TF_NumOutputs", _int, _word)
_get_input = external("TF_GetInput", types.void, _word, _int, _word, _word)
_make_output = external(
    "TF_ForwardInputOrAllocateOutput", _word, _word, _word, _int, _int, _word, _int, _word, _word
)
_data = external("TF_TensorData", _word, _word)
_rank = external("TF_NumDims", _int, _word)
_dimension = external("TF_Dim", _word, _word, _int)
_release = external("TF_DeleteTensor", types.void, _word)

COMPILED_CALLS = [f for f in globals().values() if isinstance(f, types.ExternalFunction)]
_DEFINITION = {
    "TF_OpDefinitionBuilderAddAttr": (b"Tin: list(type)", b"Tout: list(type)"),
    "TF_OpDefinitionBuilderAddInput": (
        b"settings: float64",
        b"description: int64",
        b"tensors: Tin",
    ),
    "TF_OpDefinitionBuilderAddOutput": (b"outputs: Tout",),
}
_FUNCTIONS = (
    *[function.symbol for function in COMPILED_CALLS],
    *_DEFINITION,
    *("TF_NewOpDefinitionBuilder", "TF_RegisterOpDefinition"),
    *("TF_NewKernelBuilder", "TF_RegisterKernelBuilder"),
)


def _from_tensorflow(_: int, context: int) -> int:
    inputs, outputs, status = _count_inputs(context), _count_outputs(context), _new_status()
    handles, candidate, forwarded = native.stack(inputs + outputs), native.stack(1), native.stack(1)
    tensors, request = words(handles), native.new(REQUEST)
    native.pointer(candidate, np.intc)[0] = _FIRST_TENSOR

    # Outputs come first, because TensorFlow reuses only an input that nothing else holds.
    _get_input(context, _DESCRIPTION, handles + WORD * _DESCRIPTION, status)
    description = _data(tensors[_DESCRIPTION])
    candidates, shape = words(description)[0], description + WORD
    for i in range(outputs):
        if _status_code(status) == 0:
            tensors[inputs + i] = _make_output(
                context, candidate, candidates, i, shape + WORD, words(shape)[0], forwarded, status
            )
        candidates, shape = 0, shape + WORD * (1 + words(shape)[0])

    if _status_code(status) == 0:
        _get_input(context, _SETTINGS, handles + WORD * _SETTINGS, status)
        request.settings = _data(tensors[_SETTINGS])
        for i in range(_FIRST_TENSOR, inputs + outputs):
            if i < inputs:
                _get_input(context, i, handles + WORD * i, status)
            rank = _rank(tensors[i])
            dimensions = native.stack(rank)
            for axis in range(rank):
                words(dimensions)[axis] = _dimension(tensors[i], axis)
            add_tensor(request, _data(tensors[i]), rank, dimensions)
        if not serve(request):
            _set_status(status, _INVALID_ARGUMENT, failure_text())
    if _status_code(status) != 0:
        _fail(context, status)
    for i in range(inputs + outputs):
        _release(tensors[i])
    _delete_status(status)
    return 0


def why_not(library: ctypes.CDLL) -> str | None:
    """Why the operation cannot be defined in the TensorFlow whose functions `library` has."""
    missing = [name for name in _FUNCTIONS if not hasattr(library, name)]
    return f"TensorFlow's C interface lacks {missing[0]}" if missing else None


def register(library: ctypes.CDLL) -> str:
    """Define the operation in a TensorFlow that `why_not` allows. Returns its name."""

    def call(name: str, *arguments: int | bytes) -> int:
        kinds = [ctypes.c_char_p if isinstance(a, bytes) else ctypes.c_void_p for a in arguments]
        return int(ctypes.CFUNCTYPE(ctypes.c_size_t, *kinds)((name, library))(*arguments))

    for function in COMPILED_CALLS:
        llvmlite.binding.add_symbol(function.symbol, native.address_of(library[function.symbol]))
    compute = compiler.entry(_from_tensorflow)
    # TensorFlow aborts on a name that it knows, as it would after a reload of this package.
    name, status = f"KerasNormKernel{uuid.uuid4().hex}".encode(), call("TF_NewStatus")
    definition = call("TF_NewOpDefinitionBuilder", name)
    for add, specifications in _DEFINITION.items():
        for specification in specifications:
            call(add, definition, specification)
    call("TF_RegisterOpDefinition", definition, status)
    builder = call("TF_NewKernelBuilder", name, b"CPU", 0, compute, 0)
    call("TF_RegisterKernelBuilder", name, builder, status)
    call("TF_DeleteStatus", status)
    return name.decode()

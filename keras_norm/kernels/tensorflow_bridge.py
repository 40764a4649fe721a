"""The kernels as an operation of TensorFlow, through its C interface for plug-ins.

The operation's inputs are the call's settings, a description of the outputs, and the tensors. The
description starts with whether the first output may take the first tensor's memory, and goes on
with the rank and dimensions of each output.
"""

import ctypes
import uuid

import llvmlite.binding
import numpy as np
from numba import types

from keras_norm.kernels import calls, compiler, dispatch, native
from keras_norm.kernels.calls import C_FAILURE

_SETTINGS, _DESCRIPTION, _FIRST_TENSOR = range(3)
_INVALID_ARGUMENT = 3

_word, _int = types.intp, types.intc
_new_status = types.ExternalFunction("TF_NewStatus", _word())
_set_status = types.ExternalFunction("TF_SetStatus", types.void(_word, _int, _word))
_status_code = types.ExternalFunction("TF_GetCode", _int(_word))
_delete_status = types.ExternalFunction("TF_DeleteStatus", types.void(_word))
_fail = types.ExternalFunction("TF_OpKernelContext_Failure", types.void(_word, _word))
_count_inputs = types.ExternalFunction("TF_NumInputs", _int(_word))
_count_outputs = types.ExternalFunction("TF_NumOutputs", _int(_word))
_get_input = types.ExternalFunction("TF_GetInput", types.void(_word, _int, _word, _word))
_make_output = types.ExternalFunction(
    "TF_ForwardInputOrAllocateOutput", _word(_word, _word, _int, _int, _word, _int, _word, _word)
)
_data = types.ExternalFunction("TF_TensorData", _word(_word))
_rank = types.ExternalFunction("TF_NumDims", _int(_word))
_dimension = types.ExternalFunction("TF_Dim", types.int64(_word, _int))
_release = types.ExternalFunction("TF_DeleteTensor", types.void(_word))


def _compute(_: int, context: int) -> int:
    inputs, outputs, status = _count_inputs(context), _count_outputs(context), _new_status()
    memory = np.zeros((4, calls.LONGEST), np.int64)
    handles, record, dimensions, spare = memory[0], memory[1], memory[2], memory[3]
    first_handle, candidate = np.intp(handles.ctypes.data), np.intp(spare.ctypes.data)

    # Outputs come first, because TensorFlow reuses only an input that nothing else holds.
    _get_input(context, _DESCRIPTION, first_handle + 8 * _DESCRIPTION, status)
    description, at = native.array_at(_data(handles[_DESCRIPTION]), calls.LONGEST, np.int64), 1
    native.array_at(candidate, 1, np.intc)[0] = _FIRST_TENSOR
    for i in range(outputs):
        candidates, shape = description[0] * (i == 0), np.intp(description[at + 1 :].ctypes.data)
        if _status_code(status) == 0:
            handles[inputs + i] = _make_output(
                context, candidate, candidates, i, shape, description[at], candidate + 8, status
            )
        at += 1 + description[at]

    if _status_code(status) == 0:
        _get_input(context, _SETTINGS, first_handle + 8 * _SETTINGS, status)
        end = 1
        for i in range(_FIRST_TENSOR, inputs + outputs):
            if i < inputs:
                _get_input(context, i, first_handle + 8 * i, status)
            rank = _rank(handles[i])
            for axis in range(rank):
                dimensions[axis] = _dimension(handles[i], axis)
            end = calls.append(record, end, _data(handles[i]), dimensions[:rank])
        if not dispatch.serve(_data(handles[_SETTINGS]), np.intp(record.ctypes.data)):
            _set_status(status, _INVALID_ARGUMENT, np.intp(C_FAILURE.ctypes.data))
    if _status_code(status) != 0:
        _fail(context, status)
    for i in range(inputs + outputs):
        _release(handles[i])
    _delete_status(status)
    native.keep_alive(memory)
    return 0


def register(library: ctypes.CDLL) -> str:
    """Define the operation in the TensorFlow whose functions `library` has. Returns its name."""

    def call(name: str, *arguments: int | bytes) -> int:
        types_ = [ctypes.c_char_p if isinstance(a, bytes) else ctypes.c_void_p for a in arguments]
        return int(ctypes.CFUNCTYPE(ctypes.c_size_t, *types_)((name, library))(*arguments))

    for function in globals().values():
        if isinstance(function, types.ExternalFunction):
            address = native.address_of(library[function.symbol])
            llvmlite.binding.add_symbol(function.symbol, address)
    # TensorFlow aborts on a name that it knows, as it would after a reload of this package.
    name, status = f"KerasNormKernel{uuid.uuid4().hex}".encode(), call("TF_NewStatus")
    compute = compiler.entry(_compute, 2)
    definition = call("TF_NewOpDefinitionBuilder", name)
    for part, specifications in {
        "Attr": (b"Tin: list(type)", b"Tout: list(type)"),
        "Input": (b"settings: float64", b"description: int64", b"tensors: Tin"),
        "Output": (b"outputs: Tout",),
    }.items():
        for specification in specifications:
            call(f"TF_OpDefinitionBuilderAdd{part}", definition, specification)
    call("TF_RegisterOpDefinition", definition, status)
    builder = call("TF_NewKernelBuilder", name, b"CPU", 0, compute, 0)
    call("TF_RegisterKernelBuilder", name, builder, status)
    call("TF_DeleteStatus", status)
    return name.decode()

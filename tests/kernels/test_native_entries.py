"""The entries for XLA and TensorFlow, against the headers that the frameworks ship."""

import ctypes
import importlib.util
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from keras_norm.kernels.cpu import dispatch
from keras_norm.kernels.cpu.runtime import native, tensorflow_bridge, xla_bridge
from keras_norm.kernels.cpu.runtime import xla_structures as xla
from keras_norm.maths.operations import Measure, Step

pytestmark = pytest.mark.backends("numpy")

STRUCTURES = {
    "Metadata": xla.METADATA,
    "Metadata_Extension": xla.METADATA_EXTENSION,
    "Buffer": xla.BUFFER,
    "Array": xla.ARRAY,
    "CallFrame": xla.CALL_FRAME,
    "Error_Create_Args": xla.ERROR_CREATE_ARGS,
    "Handler_Register_Args": xla.HANDLER_REGISTER_ARGS,
    "Api": xla.API,
}
CONSTANTS = {
    "API_MAJOR": xla.MAJOR_VERSION,
    "Extension_Metadata": xla.EXTENSION_METADATA,
    "Error_Code_INVALID_ARGUMENT": xla.INVALID_ARGUMENT,
    "DataType_F64": xla.F64,
    "AttrType_ARRAY": xla.ATTRIBUTE_ARRAY,
}


def headers(package):
    if not (spec := importlib.util.find_spec(package)):
        pytest.skip(f"{package} is not installed.")
    return Path(spec.origin).parent / "include"


def assert_in_cpp(include, preamble, claims):
    if not shutil.which("c++"):
        pytest.skip("There is no C++ compiler.")
    source = preamble + "".join(f'\nstatic_assert({claim}, "{claim}");' for claim in claims)
    command = ["c++", "-std=c++17", "-fsyntax-only", "-fpermissive", f"-I{include}", "-xc++", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def leaves(layout, prefix="", start=0):
    for name, (kind, offset) in layout.fields.items():
        if kind.names:
            yield from leaves(kind, f"{prefix}{name}.", start + offset)
        elif name != "unused":
            yield prefix + name, start + offset, kind.itemsize


@pytest.mark.parametrize("package", ["jaxlib", "tensorflow"])
def test_the_structures_are_those_of_xlas_header(package):
    claims = [f"XLA_FFI_{name} == {value}" for name, value in CONSTANTS.items()]
    for name, layout in STRUCTURES.items():
        for field, offset, size in leaves(layout):
            claims.append(f"offsetof(XLA_FFI_{name}, {field}) == {offset}")
            claims.append(f"sizeof(XLA_FFI_{name}{{}}.{field}) == {size}")
    claims.append(f"sizeof(XLA_FFI_Handler_Register_Args) <= {xla.HANDLER_REGISTER_ARGS.itemsize}")
    claims.append(f"XLA_FFI_API_MINOR == {xla_bridge.version_of_headers(headers(package))[1]}")
    assert_in_cpp(headers(package), '#include "xla/ffi/api/c_api.h"', claims)


def test_the_functions_are_those_of_tensorflows_header():
    preamble = """
#include <type_traits>
#include "tensorflow/c/kernels.h"
template <class R, class... A> constexpr long long sizes(R (*)(A...)) {
    long long digits = 0;
    if constexpr (!std::is_void_v<R>) digits = sizeof(R);
    ((digits = 10 * digits + sizeof(A)), ...);
    return digits;
}"""
    claims = [f"TF_INVALID_ARGUMENT == {tensorflow_bridge._INVALID_ARGUMENT}"]
    for function in tensorflow_bridge.COMPILED_CALLS:
        kinds = function.sig.return_type, *function.sig.args
        digits = "".join(str(getattr(kind, "bitwidth", 0) // 8) for kind in kinds)
        claims.append(f"sizes({function.symbol}) == {int(digits)}")
    assert_in_cpp(headers("tensorflow"), preamble, claims)


def test_an_unknown_interface_is_declined(tmp_path):
    assert "version" in xla_bridge.why_not(xla_bridge.version_of_headers(tmp_path))
    assert "1.0" in xla_bridge.why_not((1, 0))
    assert xla_bridge.why_not((0, 1)) is xla_bridge.why_not((0, 99)) is None
    assert xla_bridge.register(SimpleNamespace()) is None
    assert "lacks TF_NewStatus" in tensorflow_bridge.why_not(SimpleNamespace())


def filled(layout, **fields):
    record = np.zeros((), layout)
    for name, value in fields.items():
        record[name] = value.ctypes.data if isinstance(value, np.ndarray) else value
    return record


def handle(frame, version=(0, 1)):
    function = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(xla_bridge.handler(version).value)
    return function(frame.ctypes.data)


@pytest.mark.parametrize(
    ("minor", "size", "claimed"), [(1, 36, 1), (3, 48, 3), (99, 48, 6), (3, 24, 0)]
)
def test_the_handler_claims_no_newer_version_than_both_sides_know(minor, size, claimed):
    metadata = filled(xla.METADATA, struct_size=size)
    base = xla.METADATA_EXTENSION.itemsize, xla.EXTENSION_METADATA, 0
    query = filled(xla.METADATA_EXTENSION, extension_base=base, metadata=metadata)
    assert handle(filled(xla.CALL_FRAME, extension_start=query), (0, minor)) == 0
    assert metadata["api_version"]["minor_version"] == claimed


@pytest.mark.parametrize("short", [None, "frame", "buffer"])
def test_the_handler_reports_a_structure_that_is_too_short(short):
    def size(name, layout):
        return layout.itemsize - 8 * (short == name)

    tensors = np.array([1, 3], "f"), np.zeros(4, "f")
    shapes = [np.array(tensor.shape) for tensor in tensors]
    buffers = [
        filled(xla.BUFFER, struct_size=size("buffer", xla.BUFFER), data=tensor, rank=1, dims=shape)
        for tensor, shape in zip(tensors, shapes, strict=True)
    ]
    settings = dispatch.settings(Step(Measure((0,)), ("x",)), "float32")
    attribute = filled(xla.ARRAY, dtype=xla.F64, size=len(settings), data=settings)
    lists = [np.array([record.ctypes.data]) for record in (*buffers, attribute)]
    kinds = np.array([xla.ATTRIBUTE_ARRAY], np.int32)
    create_error = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(lambda _: 7)
    api = filled(xla.API, XLA_FFI_Error_Create=native.address_of(create_error))
    frame = filled(xla.CALL_FRAME, struct_size=size("frame", xla.CALL_FRAME), api=api)
    for name, addresses in zip(("args", "rets", "attrs"), lists, strict=True):
        frame[name]["size"], frame[name][name] = 1, addresses.ctypes.data
    frame["attrs"]["types"] = kinds.ctypes.data

    assert handle(frame) == (7 if short else 0)
    assert tensors[1].tolist() == ([0] * 4 if short else [2, 0, 1, 2])

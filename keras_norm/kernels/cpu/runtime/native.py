"""Structures, pointers, atomic operations and C calls, for code that Numba compiles.

That code uses integer addresses and no NumPy arrays, which would take far longer to compile.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

from keras_norm.kernels.cpu.runtime import compiler

type Record = Any
"""A structure in memory, as `view` or `new` gives it."""

ADDRESS = INTEGER = np.int64
WORD = 8
CACHE_LINE = 64
_WORD = ir.IntType(64)


def structure(**fields: Any) -> np.dtype:
    """The layout of a C structure with these fields."""
    return np.dtype(list(fields.items()), align=True)


def offset(layout: np.dtype, name: str) -> int:
    """The position of a field in its structure, in bytes."""
    return int(layout.fields[name][1])  # type: ignore[index]


def _typed(signature: Any, generate: Callable[..., Any]) -> Any:
    """What Numba wants of an intrinsic, whose code is `generate(builder, *arguments)`."""
    return signature, lambda context, builder, _, arguments: generate(builder, *arguments)


def _as_pointer(result: Any, *arguments: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(result))

    return result(*arguments), generate


@intrinsic
def view(_: Any, address: Any, layout: Any) -> Any:
    """The structure at `address`."""
    return _as_pointer(layout.dtype, types.int64, layout)


@intrinsic
def pointer(_: Any, address: Any, dtype: Any) -> Any:
    """The numbers from `address` on, to be indexed."""
    return _as_pointer(types.CPointer(dtype.dtype), types.int64, dtype)


@intrinsic
def words(_: Any, address: Any) -> Any:
    """The int64 numbers or addresses from `address` on, to be indexed."""
    return _as_pointer(types.CPointer(types.int64), types.int64)


@intrinsic
def new(_: Any, layout: Any) -> Any:
    """A structure of zeros that lasts until the calling function returns."""

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        memory = cgutils.alloca_once(builder, _WORD, -(-layout.dtype.size // WORD))
        cgutils.memset(builder, memory, _WORD(layout.dtype.size), 0)
        return builder.bitcast(memory, context.get_value_type(layout.dtype))

    return layout.dtype(layout), generate


@intrinsic
def stack(_: Any, count: Any) -> Any:
    """The address of `count` words of zeros that last until the calling function returns."""

    def generate(builder: Any, count: Any) -> Any:
        memory = builder.alloca(_WORD, count)
        cgutils.memset(builder, memory, builder.mul(count, _WORD(WORD)), 0)
        return builder.ptrtoint(memory, _WORD)

    return _typed(types.int64(types.int64), generate)


@intrinsic
def address(_: Any, record: Any) -> Any:
    """The address of a structure."""
    return _typed(types.int64(record), lambda builder, value: builder.ptrtoint(value, _WORD))


@intrinsic
def smaller(_: Any, a: Any, b: Any) -> Any:
    """`min` of two integers. Numba's own takes long to compile."""
    signature = types.int64(types.int64, types.int64)
    return _typed(signature, lambda code, a, b: code.select(code.icmp_signed("<", a, b), a, b))


@intrinsic
def larger(_: Any, a: Any, b: Any) -> Any:
    """`max` of two integers."""
    signature = types.int64(types.int64, types.int64)
    return _typed(signature, lambda code, a, b: code.select(code.icmp_signed(">", a, b), a, b))


@intrinsic
def pieces(_: Any, total: Any, most: Any) -> Any:
    """`total / most` rounded up, for a positive `most`."""

    def generate(builder: Any, total: Any, most: Any) -> Any:
        return builder.udiv(builder.add(total, builder.sub(most, _WORD(1))), most)

    return _typed(types.int64(types.int64, types.int64), generate)


@intrinsic
def fetch_add(_: Any, address: Any, amount: Any) -> Any:
    """Add to the word at `address` atomically. Returns its earlier value."""

    def generate(builder: Any, address: Any, amount: Any) -> Any:
        cell = builder.inttoptr(address, _WORD.as_pointer())
        return builder.atomic_rmw("add", cell, amount, "seq_cst")

    return _typed(types.int64(types.int64, types.int64), generate)


@intrinsic
def replace(_: Any, address: Any, expected: Any, value: Any) -> Any:
    """Set the word at `address` atomically, if it holds `expected`. Returns whether it did."""

    def generate(builder: Any, address: Any, expected: Any, value: Any) -> Any:
        cell = builder.inttoptr(address, _WORD.as_pointer())
        return builder.extract_value(builder.cmpxchg(cell, expected, value, "seq_cst"), 1)

    return _typed(types.boolean(types.int64, types.int64, types.int64), generate)


@intrinsic
def call(_: Any, address: Any, arguments: Any) -> Any:
    """Call the C function at `address` with a tuple of integers. It may return one."""

    def generate(builder: Any, address: Any, packed: Any) -> Any:
        values = cgutils.unpack_tuple(builder, packed)
        signature = ir.FunctionType(_WORD, [value.type for value in values])
        return builder.call(builder.inttoptr(address, signature.as_pointer()), values)

    return _typed(types.int64(types.int64, arguments), generate)


def external(name: str, result: Any, *arguments: Any) -> Any:
    """A C function that the process has, or that was given to LLVM under this name."""
    return types.ExternalFunction(name, result(*arguments))


def address_of(function: Any) -> int:
    """The address of a ctypes function, or of bytes."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def keep_forever(value: object) -> None:
    """Native code may use it after this module is gone."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def shared(name: str, layout: np.dtype, count: int = 1) -> tuple[np.ndarray, Any]:
    """Structures that exist once in a process, and a compiled function that gives their address.

    They start as zeros. Cached code finds them by name, and so does a package imported afresh.
    """
    symbol, size = compiler.symbol(name), layout.itemsize * count
    with global_compiler_lock:
        if not llvm.address_of_symbol(symbol):
            keep_forever(memory := np.zeros(size + CACHE_LINE, np.uint8))
            llvm.add_symbol(symbol, memory.ctypes.data + -memory.ctypes.data % CACHE_LINE)
    found = (ctypes.c_char * size).from_address(llvm.address_of_symbol(symbol))
    table = np.frombuffer(memoryview(found), layout)

    def generate(builder: Any) -> Any:
        start = cgutils.get_or_insert_function(builder.module, ir.FunctionType(_WORD, []), symbol)
        return builder.ptrtoint(start, _WORD)

    return table, intrinsic(lambda _: _typed(types.int64(), generate))

"""Atomic operations, addresses and function pointers, which Numba lacks."""

import ctypes
import os
from typing import Any

import llvmlite.binding
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array


def _cell(context: Any, builder: Any, table: Any, args: Any) -> Any:
    array = context.make_array(table)(context, builder, args[0])
    return cgutils.get_item_pointer(context, builder, table, array, args[1:3])


@intrinsic
def add(_: Any, table: Any, row: Any, column: Any, amount: Any) -> Any:
    """Atomically. Returns the cell's earlier value."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", _cell(context, builder, table, args), args[3], "seq_cst")

    return types.int64(table, types.intp, types.intp, types.int64), generate


@intrinsic
def replace(_: Any, table: Any, row: Any, column: Any, expected: Any, value: Any) -> Any:
    """Atomically, if the cell holds `expected`. Returns whether it did."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        cell = _cell(context, builder, table, args)
        return builder.extract_value(builder.cmpxchg(cell, args[3], args[4], "seq_cst"), 1)

    return types.boolean(table, types.intp, types.intp, types.int64, types.int64), generate


@intrinsic
def yield_core(_: Any) -> Any:
    def generate(context: Any, builder: Any, *_: Any) -> None:
        if os.name == "posix":
            signature = ir.FunctionType(ir.IntType(32), [])
            builder.call(
                cgutils.get_or_insert_function(builder.module, signature, "sched_yield"), []
            )

    return types.none(), generate


@intrinsic
def closure(typing: Any, function: Any, args: Any) -> Any:
    """Addresses `(f, data)` for which the C call `f(data)` is `function(*args)`.

    They are valid in the caller, which must `keep_alive` the arrays that it allocated.
    """
    inner = function.get_call_type(typing, args.types, {})
    result = types.UniTuple(types.intp, 2)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        compiled = function.dispatcher.overloads[inner.args]
        context.add_linking_libs([compiled.library])
        data = cgutils.alloca_once_value(builder, values[1])
        name = builder.module.get_unique_name("closure")
        entry = ir.Function(builder.module, ir.FunctionType(ir.VoidType(), [data.type]), name)
        entry.linkage = "internal"
        body = ir.IRBuilder(entry.append_basic_block())
        unpacked = cgutils.unpack_tuple(body, body.load(entry.args[0]))
        context.call_internal_no_propagate(body, compiled.fndesc, inner, unpacked)
        body.ret_void()
        addresses = [builder.ptrtoint(pointer, cgutils.intp_t) for pointer in (entry, data)]
        return context.make_tuple(builder, result, addresses)

    return result(function, args), generate


@intrinsic
def keep_alive(_: Any, value: Any) -> Any:
    """Numba frees an array after its last use, and its address is no use."""
    return types.none(value), lambda *_: None


@intrinsic
def call(_: Any, address: Any, args: Any) -> Any:
    """Call the C function at `address`. It takes integers or pointers, and may return one."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        unpacked = cgutils.unpack_tuple(builder, values[1])
        signature = ir.FunctionType(cgutils.intp_t, [value.type for value in unpacked])
        return builder.call(builder.inttoptr(values[0], signature.as_pointer()), unpacked)

    return types.intp(types.intp, args), generate


def _make_array(context: Any, builder: Any, kind: Any, pointer: Any, shape: list[Any]) -> Any:
    array, element = context.make_array(kind)(context, builder), context.get_data_type(kind.dtype)
    strides = [cgutils.intp_t(context.get_abi_sizeof(element))]
    for length in shape[:0:-1]:
        strides.insert(0, builder.mul(strides[0], length))
    data = builder.bitcast(pointer, element.as_pointer())
    populate_array(array, data, shape, strides, strides[-1], meminfo=None)
    return array._getvalue()


@intrinsic
def array_at(_: Any, address: Any, length: Any, dtype: Any) -> Any:
    """The memory at `address` as a flat array."""
    kind = types.Array(dtype.dtype, 1, "C")

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        pointer = builder.inttoptr(values[0], cgutils.voidptr_t)
        return _make_array(context, builder, kind, pointer, [values[1]])

    return kind(types.intp, types.intp, dtype), generate


def address_of(pointer: Any) -> int:
    """That of a ctypes function, or of bytes."""
    return ctypes.cast(pointer, ctypes.c_void_p).value or 0


def share(name: str, table: np.ndarray) -> Any:
    """A compiled function that gives this process's int64 `table`, also from cached code."""
    symbol, kind = f"keras_norm_{name}", types.Array(types.int64, 2, "C")
    llvmlite.binding.add_symbol(symbol, table.ctypes.data)

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        start = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(ir.VoidType(), []), symbol
        )
        return _make_array(context, builder, kind, start, list(map(cgutils.intp_t, table.shape)))

    return intrinsic(lambda _: (kind(), generate))

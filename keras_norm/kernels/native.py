"""Atomic operations and function pointers, which Numba lacks."""

import os
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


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

    They are valid until the caller returns.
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
def call(_: Any, address: Any, args: Any) -> Any:
    """Call the C function at `address`, which takes integers or pointers and returns nothing."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        unpacked = cgutils.unpack_tuple(builder, values[1])
        signature = ir.FunctionType(ir.VoidType(), [value.type for value in unpacked])
        builder.call(builder.inttoptr(values[0], signature.as_pointer()), unpacked)

    return types.none(types.intp, args), generate

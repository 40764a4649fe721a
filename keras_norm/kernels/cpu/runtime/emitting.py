"""Writes LLVM code directly, for the loops that exist in many variants.

An emitted function is ordinary Python that runs once, at compile time. Arithmetic on its values
appends instructions, `for i in loop(...)` and `with when(...)` append control flow, and a plain
`if` chooses what to append. That is many times quicker than Numba's type inference.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from llvmlite import ir

from keras_norm.kernels.cpu.runtime.vectors import INDEX, WIDTH, Operand, Value, builders, emit

Functions = dict[str, Callable[..., Value | None]]

_INT32, _BYTE = ir.IntType(32), ir.IntType(8)
_ELEMENTS = {
    "float64": ir.DoubleType(),
    "float32": ir.FloatType(),
    "float16": ir.HalfType(),
    "bfloat16": ir.IntType(16),
    "int64": INDEX,
    "int32": _INT32,
    "bool": _BYTE,
}


def module_text(functions: Functions) -> str:
    """The code of C functions that take int64 arguments and return one, which is 0 by default."""
    module = ir.Module()
    for name, body in functions.items():
        signature = ir.FunctionType(INDEX, [INDEX] * len(inspect.signature(body).parameters))
        function = ir.Function(module, signature, name)
        builders.append(ir.IRBuilder(function.append_basic_block()))
        try:
            result = body(*map(Value, function.args))
            builders[-1].ret(INDEX(0) if result is None else result.to(INDEX).code)
        finally:
            builders.pop()
    return str(module)


class Variable:
    """Holds a `value` that changes in a loop or a branch."""

    def __init__(self, initial: Operand) -> None:
        first = Value.of(initial)
        with builders[-1].goto_entry_block():
            self._cell = builders[-1].alloca(first.code.type)
        self.value = first

    @property
    def value(self) -> Value:
        return Value(builders[-1].load(self._cell))

    @value.setter
    def value(self, new: Value) -> None:
        builders[-1].store(new.code, self._cell)


def loop(start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
    """Like `range` with a positive step, at run time."""
    builder, index = builders[-1], Variable(start)
    test, body, end = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch((index.value < stop).code, body, end)
    builder.position_at_end(body)
    yield index.value
    index.value += step
    builder.branch(test)
    builder.position_at_end(end)


def when(condition: Value) -> contextlib.AbstractContextManager[None]:
    """Like `if`, at run time."""
    return builders[-1].if_then(condition.code)


def finish_streaming() -> None:
    """Make the stores of `Array.stream` visible to other threads. It needs an x86 processor."""
    emit("x86.sse.sfence", ir.VoidType())


def _to_bfloat16(vector: Value) -> Value:
    bits = vector.as_bits(_INT32)
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return vector.equals(vector).choose(nearest_even, 0x7FC0).to(ir.IntType(16))


class Array:
    """Flat memory. 16-bit floats are float32 once loaded.

    Loads and stores take a whole vector, or only the `lanes` that are flagged; the rest load as 0.
    """

    def __init__(self, address: Value, dtype: str = "float32") -> None:
        self._dtype, self._element = dtype, _ELEMENTS[dtype]
        self._start = builders[-1].inttoptr(address.code, self._element.as_pointer())
        self._vector = ir.VectorType(self._element, WIDTH)

    def _pointer(self, index: Operand, kind: ir.Type) -> ir.Value:
        pointer = builders[-1].gep(self._start, [Value.of(index).code])
        return builders[-1].bitcast(pointer, kind.as_pointer())

    def __getitem__(self, index: Operand) -> Value:
        return Value(builders[-1].load(self._pointer(index, self._element), align=1))

    def __setitem__(self, index: Operand, scalar: Value) -> None:
        pointer = self._pointer(index, self._element)
        builders[-1].store(scalar.to(self._element).code, pointer, align=1)

    def load(self, index: Operand, lanes: Value | None = None) -> Value:
        pointer, kind = self._pointer(index, self._vector), self._vector
        if lanes is None:
            stored = Value(builders[-1].load(pointer, align=1))
        else:
            stored = emit("masked.load.{}.p0", kind, pointer, _INT32(1), lanes.code, kind(None))
        if self._dtype == "bfloat16":
            return (stored.to(_INT32) << 16).as_bits(ir.FloatType())
        if self._dtype == "float16":
            return stored.to(ir.FloatType())
        return ~stored.equals(0) if self._dtype == "bool" else stored

    def store(self, index: Operand, vector: Value, lanes: Value | None = None) -> None:
        stored = _to_bfloat16(vector) if self._dtype == "bfloat16" else vector.to(self._element)
        operands = stored.code, self._pointer(index, self._vector)
        if lanes is None:
            builders[-1].store(*operands, align=1)
        else:
            emit("masked.store.{}.p0", ir.VoidType(), *operands, _INT32(1), lanes.code)

    def stream(self, index: Operand, vector: Value, condition: Value) -> None:
        """Store float32, and under the `condition` do so past the caches if it fills a cache line.

        That saves reading the line first. Other threads see it only after `finish_streaming`.
        """
        pointer, builder = self._pointer(index, self._vector), builders[-1]
        aligned = (Value(builder.ptrtoint(pointer, INDEX)) & (4 * WIDTH - 1)).equals(0)
        with builder.if_else((condition & aligned).code) as (streamed, cached):
            with streamed:
                store = builder.store(vector.code, pointer, align=4 * WIDTH)
                store.set_metadata("nontemporal", builder.module.add_metadata([_INT32(1)]))
            with cached:
                self.store(index, vector)

    def prefetch(self, index: Value) -> None:
        """Start to bring a position into the cache. It may lie outside the array."""
        read_into_all_levels = _INT32(0), _INT32(3), _INT32(1)
        emit("prefetch.p0", ir.VoidType(), self._pointer(index, _BYTE), *read_into_all_levels)


def on_stack(vectors: int) -> Array:
    """Float32 memory for the length of the function's call. It starts with any values."""
    with builders[-1].goto_entry_block():
        memory = builders[-1].alloca(ir.VectorType(ir.FloatType(), WIDTH), vectors)
    return Array(Value(builders[-1].ptrtoint(memory, INDEX)))


class Fields:
    """The structure at an address. Each use of an attribute loads that field again."""

    def __init__(self, address: Value, structure: np.dtype) -> None:
        self._address, self._structure = address, structure

    def __getattr__(self, name: str) -> Any:
        kind, offset = self._structure.fields[name][:2]  # type: ignore[index]
        address = self._address + offset
        return Fields(address, kind) if kind.names else Array(address, kind.name)[0]

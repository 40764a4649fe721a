"""Explicit vectors of `WIDTH` float32 lanes for Numba.

LLVM's automatic vectorizer leaves scalar remainders and overlap checks around each short row. With
explicit vectors every row length runs at full width, and LLVM maps them to the CPU at hand.

Arithmetic and comparisons use Python's operators, and a scalar operand fills every lane. No
fast-math flag is set, so NaN and infinity behave as IEEE 754 says.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from keras_norm.kernels.compiler import x86_has

WIDTH = 16

_INT32 = ir.IntType(32)
_FLOATS = ir.VectorType(ir.FloatType(), WIDTH)
_HALVES = ir.VectorType(ir.HalfType(), WIDTH)
_INTS = ir.VectorType(_INT32, WIDTH)
_SHORTS = ir.VectorType(ir.IntType(16), WIDTH)
_BITS = ir.VectorType(ir.IntType(1), WIDTH)

# Numba has no 16-bit floats, so arrays of them arrive viewed as these integers.
_BFLOAT16, _FLOAT16 = types.uint16, types.int16


class _Vector(types.Type):
    def __init__(self, name: str) -> None:
        super().__init__(name=name)


_floats, _flags = _Vector(f"float32x{WIDTH}"), _Vector(f"boolx{WIDTH}")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _Vector) -> None:
        super().__init__(manager, vector, _FLOATS if vector == _floats else _BITS)


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _fill(builder: Any, scalar: Any) -> Any:
    empty = ir.VectorType(scalar.type, WIDTH)(ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(empty, scalar, _INT32(0)), empty, _INTS(0))


def _lanewise(result: Any, emit: Callable[..., Any], *operands: Any) -> Any:
    """Type and code of `emit(builder, *vectors)`, with scalar operands filled."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors = [
            value
            if isinstance(kind, _Vector)
            else _fill(builder, context.cast(builder, value, kind, types.float32))
            for kind, value in zip(signature.args, values, strict=True)
        ]
        return emit(builder, *vectors)

    return result(*operands), generate


def _define(python_operator: Any, result: Any, emit: Callable[..., Any]) -> None:
    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        return _lanewise(result, emit, a, b)

    def implementation(a: Any, b: Any) -> Any:
        return apply(a, b)

    @overload(python_operator, jit_options={"forceinline": True})
    def choose(a: Any, b: Any) -> Any:
        return implementation if isinstance(a, _Vector) or isinstance(b, _Vector) else None


_define(operator.add, _floats, lambda builder, a, b: builder.fadd(a, b))
_define(operator.sub, _floats, lambda builder, a, b: builder.fsub(a, b))
_define(operator.mul, _floats, lambda builder, a, b: builder.fmul(a, b))
_define(operator.truediv, _floats, lambda builder, a, b: builder.fdiv(a, b))
_define(operator.lt, _flags, lambda builder, a, b: builder.fcmp_ordered("<", a, b))
_define(operator.le, _flags, lambda builder, a, b: builder.fcmp_ordered("<=", a, b))
_define(operator.gt, _flags, lambda builder, a, b: builder.fcmp_ordered(">", a, b))
_define(operator.and_, _flags, lambda builder, a, b: builder.and_(a, b))
_define(operator.or_, _flags, lambda builder, a, b: builder.or_(a, b))


def _llvm(name: str) -> Callable[..., Any]:
    return lambda builder, *args: _call(builder, f"llvm.{name}.v{WIDTH}f32", _FLOATS, *args)


@intrinsic
def fill(_: Any, scalar: Any) -> Any:
    return _lanewise(_floats, lambda builder, vector: vector, scalar)


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    return _lanewise(_floats, _llvm("fmuladd"), a, b, c)


@intrinsic
def sqrt(_: Any, a: Any) -> Any:
    return _lanewise(_floats, _llvm("sqrt"), a)


@intrinsic
def rough_rsqrt(_: Any, a: Any) -> Any:
    """`a ** -0.5` to 11 bits or more."""

    def emit(builder: Any, vector: Any) -> Any:
        if not x86_has("avx"):
            return builder.fdiv(_FLOATS(1.0), _llvm("sqrt")(builder, vector))
        halves = []
        for start in (0, 8):
            lanes = ir.VectorType(_INT32, 8)(list(range(start, start + 8)))
            half = builder.shuffle_vector(vector, vector, lanes)
            halves.append(_call(builder, "llvm.x86.avx.rsqrt.ps.256", half.type, half))
        return builder.shuffle_vector(*halves, _INTS(list(range(WIDTH))))

    return _lanewise(_floats, emit, a)


@intrinsic
def masked(_: Any, a: Any, bits: Any) -> Any:
    """`a` in the lanes where `bits` is all ones, and zero in the others. Quicker than `where`."""

    def emit(builder: Any, *vectors: Any) -> Any:
        return builder.bitcast(builder.and_(*(builder.bitcast(v, _INTS) for v in vectors)), _FLOATS)

    return _lanewise(_floats, emit, a, bits)


@intrinsic
def absolute(_: Any, a: Any) -> Any:
    return _lanewise(_floats, _llvm("fabs"), a)


@intrinsic
def floor(_: Any, a: Any) -> Any:
    return _lanewise(_floats, _llvm("floor"), a)


@intrinsic
def where(_: Any, flags: Any, a: Any, b: Any) -> Any:
    return _lanewise(_floats, lambda builder, *args: builder.select(*args), flags, a, b)


@intrinsic
def exponent(_: Any, a: Any) -> Any:
    """floor(log2(a)) of positive, normal numbers."""

    def emit(builder: Any, vector: Any) -> Any:
        biased = builder.lshr(builder.bitcast(vector, _INTS), _INTS(23))
        return builder.sitofp(builder.sub(biased, _INTS(127)), _FLOATS)

    return _lanewise(_floats, emit, a)


@intrinsic
def two_to_the(_: Any, a: Any) -> Any:
    """2**a of whole numbers from -127, which gives 0, to 128, which gives infinity."""

    def emit(builder: Any, vector: Any) -> Any:
        # Adding 2**23 leaves the whole number in the low bits, and is defined for NaN.
        biased = builder.bitcast(builder.fadd(vector, _FLOATS(2.0**23 + 127)), _INTS)
        return builder.bitcast(builder.shl(biased, _INTS(23)), _FLOATS)

    return _lanewise(_floats, emit, a)


@intrinsic
def total(_: Any, a: Any) -> Any:
    """The sum of the lanes."""

    def emit(builder: Any, vector: Any) -> Any:
        half = WIDTH // 2
        while half:
            partners = _INTS([lane ^ half for lane in range(WIDTH)])
            vector = builder.fadd(vector, builder.shuffle_vector(vector, vector, partners))
            half //= 2
        return builder.extract_element(vector, _INT32(0))

    return _lanewise(types.float32, emit, a)


def _first_lanes(builder: Any, count: Any) -> Any:
    count = builder.select(
        builder.icmp_signed("<", count, count.type(WIDTH)), count, count.type(WIDTH)
    )
    limit = _fill(builder, builder.trunc(count, _INT32))
    return builder.icmp_signed("<", _INTS(list(range(WIDTH))), limit)


@intrinsic
def first_lanes(_: Any, count: Any) -> Any:
    """Flags that are true in the first `count` lanes."""
    return _flags(types.intp), lambda context, builder, _, args: _first_lanes(builder, args[0])


def _decode(builder: Any, dtype: Any, stored: Any) -> Any:
    if dtype == _BFLOAT16:
        return builder.bitcast(builder.shl(builder.zext(stored, _INTS), _INTS(16)), _FLOATS)
    if dtype == _FLOAT16:
        return builder.fpext(builder.bitcast(stored, _HALVES), _FLOATS)
    if dtype == types.int32:  # Bit masks.
        return builder.bitcast(stored, _FLOATS)
    if dtype == types.boolean:
        return builder.icmp_unsigned("!=", stored, stored.type(0))
    return stored


def _encode(builder: Any, dtype: Any, vector: Any) -> Any:
    if dtype == _BFLOAT16:
        bits = builder.bitcast(vector, _INTS)
        odd = builder.and_(builder.lshr(bits, _INTS(16)), _INTS(1))
        nearest_even = builder.lshr(builder.add(builder.add(bits, _INTS(0x7FFF)), odd), _INTS(16))
        is_nan = builder.fcmp_unordered("uno", vector, vector)
        return builder.trunc(builder.select(is_nan, _INTS(0x7FC0), nearest_even), _SHORTS)
    if dtype == _FLOAT16:
        return builder.bitcast(builder.fptrunc(vector, _HALVES), _SHORTS)
    return vector


def _access(context: Any, builder: Any, array_type: Any, args: Any) -> tuple[Any, str, Any]:
    """The vector's address, the suffix of LLVM's masked operations, and whether it is whole."""
    array, index, count = args[:3]
    element = context.get_data_type(array_type.dtype)
    address = builder.gep(context.make_array(array_type)(context, builder, array).data, [index])
    pointer = builder.bitcast(address, ir.VectorType(element, WIDTH).as_pointer())
    whole = builder.icmp_signed(">=", count, count.type(WIDTH))
    return pointer, f"v{WIDTH}{element.intrinsic_name}.p0", whole


@intrinsic
def load(_: Any, array: Any, index: Any, count: Any) -> Any:
    """Up to `count` elements from flat position `index`. The other lanes are zero."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        pointer, suffix, whole = _access(context, builder, array, args)
        stored = ir.VectorType(context.get_data_type(array.dtype), WIDTH)
        result = cgutils.alloca_once(builder, stored)
        with builder.if_else(whole, likely=True) as (plain, masked):
            with plain:
                builder.store(builder.load(pointer, align=1), result)
            with masked:
                operands = pointer, _INT32(1), _first_lanes(builder, args[2]), stored(None)
                builder.store(
                    _call(builder, f"llvm.masked.load.{suffix}", stored, *operands), result
                )
        return _decode(builder, array.dtype, builder.load(result))

    vector = _flags if array.dtype == types.boolean else _floats
    return vector(array, types.intp, types.intp), generate


@intrinsic
def store(_: Any, array: Any, index: Any, count: Any, vector: Any) -> Any:
    """Write up to `count` lanes at flat position `index`."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> None:
        pointer, suffix, whole = _access(context, builder, array, args)
        stored = _encode(builder, array.dtype, args[3])
        with builder.if_else(whole, likely=True) as (plain, masked):
            with plain:
                builder.store(stored, pointer, align=1)
            with masked:
                operands = stored, pointer, _INT32(1), _first_lanes(builder, args[2])
                _call(builder, f"llvm.masked.store.{suffix}", ir.VoidType(), *operands)

    return types.none(array, types.intp, types.intp, vector), generate


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start to bring a flat position into the cache. It may lie outside the array."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> None:
        address = builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])
        read_into_all_levels = _INT32(0), _INT32(3), _INT32(1)
        pointer = builder.bitcast(address, cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, *read_into_all_levels)

    return types.none(array, types.intp), generate

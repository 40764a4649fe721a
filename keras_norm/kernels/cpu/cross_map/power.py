"""Emits powers of vectors, to float32's precision."""

import math

from llvmlite import ir

from keras_norm.kernels.cpu.runtime.compiler import x86_has
from keras_norm.kernels.cpu.runtime.vectors import FLOAT, WIDTH, Value, emit


def any_power(base: Value, power: Value) -> Value:
    """`base ** power` of positive, normal numbers, as `2 ** (power * log2(base))`."""
    twos = ((base * math.sqrt(2)).as_bits(ir.IntType(32)) >> 23) - 127
    mantissa = (base.as_bits(twos.element) - (twos << 23)).as_bits(FLOAT)
    z = (mantissa - 1) / (mantissa + 1)
    series = z * (z * z).polynomial([1, 1 / 3, 1 / 5, 1 / 7, 1 / 9])
    logarithm = (base >= math.inf).choose(1e30, series.multiply_add(2 / math.log(2), twos))
    return base.equals(base).choose((logarithm * power).clip(-127, 128).exp2(), base)


def _rough_rsqrt(vector: Value) -> Value:
    """`vector ** -0.5` to 11 bits or more."""
    if not x86_has("avx"):
        return 1 / vector.sqrt()
    halves = [vector.shuffled([*range(start, start + 8)]).code for start in (0, 8)]
    low, high = (emit("x86.avx.rsqrt.ps.256", half.type, half) for half in halves)
    return low.shuffled([*range(WIDTH)], high)


def rough_fourth_root(base: Value) -> Value:
    """`base ** -0.25` to 10 bits or more."""
    half = _rough_rsqrt(base)
    return half * _rough_rsqrt(half)


def three_quarters(base: Value, rough_root: Value) -> tuple[Value, Value]:
    """`base ** -0.75` and `1 / base`.

    Division and exact roots are slow, so this corrects the rough fourth root by a series.
    """
    half = rough_root * rough_root
    error = (base * half).multiply_add(half, -1)
    factor = error.polynomial([1, -3 / 4, 21 / 32]) * (half * rough_root)
    reciprocal = error.polynomial([1, -1, 1]) * (half * half)
    infinite = base >= math.inf
    return infinite.choose(0, factor), infinite.choose(0, reciprocal)

"""Powers of vectors, to float32's precision."""

import math
from typing import Any

import numpy as np

from keras_norm.kernels import simd
from keras_norm.kernels.compiler import inline
from keras_norm.kernels.simd import multiply_add, where

Vector = Any


@inline
def _any_power(base: Vector, power: float) -> Vector:
    """`base ** power` as 2 ** (power * log2(base)), by series that reach float32's precision."""
    twos = simd.exponent(base * math.sqrt(2))
    mantissa = base * simd.two_to_the(1 - twos) * 0.5
    z = (mantissa - 1) / (mantissa + 1)
    series = simd.fill(1 / 9)
    for coefficient in (1 / 7, 1 / 5, 1 / 3, 1.0):
        series = multiply_add(series, z * z, coefficient)
    logarithm = where(np.inf <= base, 1e30, multiply_add(z * series, 2 / math.log(2), twos)) * power
    logarithm = where(logarithm < -127, -127, where(logarithm > 128, 128, logarithm))
    whole = simd.floor(logarithm + 0.5)
    rest = (logarithm - whole) * math.log(2)
    series = simd.fill(1 / 5040)
    for coefficient in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = multiply_add(series, rest, coefficient)
    return series * simd.two_to_the(whole)


@inline
def rough_fourth_root(base: Vector) -> Vector:
    """`base ** -0.25` to 10 bits or more."""
    half = simd.rough_rsqrt(base)
    return half * simd.rough_rsqrt(half)


@inline
def _three_quarters(base: Vector, quarter: Vector) -> tuple[Vector, Vector]:
    """Division and exact roots are slow. This corrects the rough fourth root by a series."""
    half = quarter * quarter
    error = multiply_add(base * half, half, -1)
    factor = multiply_add(multiply_add(error, 21 / 32, -3 / 4), error, 1) * (half * quarter)
    reciprocal = multiply_add(error - 1, error, 1) * (half * half)
    infinite = np.inf <= base
    return where(infinite, 0, factor), where(infinite, 0, reciprocal)


@inline
def inverse_powers(base: Vector, rough_root: Vector, beta: float) -> tuple[Vector, Vector]:
    """`base ** -beta` and `1 / base`, of positive, normal numbers."""
    if beta == 0.75:
        return _three_quarters(base, rough_root)
    reciprocal = 1 / base
    if beta == 0.5:
        return simd.sqrt(reciprocal), reciprocal
    return reciprocal if beta == 1 else _any_power(base, -beta), reciprocal

"""The activations of `maths.activations`, on vectors. NaN fails every comparison, so it passes."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from keras_norm.maths.activations import Formulas

if TYPE_CHECKING:  # `why_not` reads the names here, also where LLVM is missing.
    from keras_norm.kernels.cpu.runtime.vectors import Value


def _sigmoid(z: Value) -> Value:
    """It is 0 below 2e-22, so that no product with it becomes subnormal, which is slow."""
    return (z < -50).choose(0, 1 / (z * -math.log2(math.e)).clip(-75, 75).exp2(plus=1))


def _silu_gradient(dy: Value, z: Value, _: object) -> Value:
    gate = _sigmoid(z)
    return dy * (gate * z.multiply_add(1 - gate, 1))


COSTLY = ("silu",)  # The backward step stores their gradient instead of computing it twice.

ACTIVATIONS = {
    "linear": Formulas(lambda z, _: z, lambda dy, z, _: dy),
    "relu": Formulas(lambda z, _: z.at_least(0), lambda dy, z, _: (z <= 0).choose(0, dy)),
    "relu6": Formulas(
        lambda z, _: z.clip(0, 6), lambda dy, z, _: ((z <= 0) | (z >= 6)).choose(0, dy)
    ),
    "leaky_relu": Formulas(
        lambda z, slope: (z < 0).choose(z * slope, z),
        lambda dy, z, slope: (z <= 0).choose(dy * slope, dy),
    ),
    "silu": Formulas(lambda z, _: z * _sigmoid(z), _silu_gradient),
    "hard_silu": Formulas(
        lambda z, _: z * ((z + 3).clip(0, 6) * (1 / 6)),
        lambda dy, z, _: (z <= -3).choose(0, (z >= 3).choose(dy, dy * z.multiply_add(1 / 3, 0.5))),
    ),
}

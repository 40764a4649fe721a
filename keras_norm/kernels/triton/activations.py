"""The fused activations, which all pass NaN on.

They are chosen by number as the kernel runs. All threads take the same branch, which costs little
beside the memory traffic, and six times fewer variants need compiling.
"""

import triton
import triton.language as tl

from keras_norm.kernels.triton import ACTIVATIONS

RELU = tl.constexpr(ACTIVATIONS.index("relu"))
RELU6 = tl.constexpr(ACTIVATIONS.index("relu6"))
LEAKY_RELU = tl.constexpr(ACTIVATIONS.index("leaky_relu"))
SILU = tl.constexpr(ACTIVATIONS.index("silu"))
HARD_SILU = tl.constexpr(ACTIVATIONS.index("hard_silu"))


@triton.jit
def value(z: tl.tensor, activation: tl.tensor, slope: tl.tensor) -> tl.tensor:
    if activation == RELU:
        z = tl.where(z <= 0, 0.0, z)
    elif activation == RELU6:
        z = tl.where(z <= 0, 0.0, tl.where(z >= 6, 6.0, z))
    elif activation == LEAKY_RELU:
        z = tl.where(z <= 0, z * slope, z)
    elif activation == SILU:
        z = z * tl.sigmoid(z)
    elif activation == HARD_SILU:
        z = z * tl.where(z <= -3, 0.0, tl.where(z >= 3, 1.0, (z + 3) * (1 / 6)))
    return z


@triton.jit
def gradient(dy: tl.tensor, z: tl.tensor, activation: tl.tensor, slope: tl.tensor) -> tl.tensor:
    """`dy` times the derivative at `z`."""
    if activation == RELU:
        dy = tl.where(z <= 0, 0.0, dy)
    elif activation == RELU6:
        dy = tl.where((z <= 0) | (z >= 6), 0.0, dy)
    elif activation == LEAKY_RELU:
        dy = tl.where(z <= 0, dy * slope, dy)
    elif activation == SILU:
        gate = tl.sigmoid(z)
        dy = dy * (gate * (1 + z * (1 - gate)))
    elif activation == HARD_SILU:
        dy = tl.where(z <= -3, 0.0, tl.where(z >= 3, dy, dy * (z * (1 / 3) + 0.5)))
    return dy

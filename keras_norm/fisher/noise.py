"""Random numbers that depend on the example and the position alone, never on the batching."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from keras_norm.maths import Tensor


def example_keys(seed: int, start: int, count: int) -> np.ndarray:
    """One random integer for each of `count` examples, from example number `start` on."""
    return np.random.PCG64(seed).advance(start).random_raw(count).astype("int32")


def positions(shape: Sequence[Any]) -> Tensor:
    """The numbers from 0, in a tensor of shape `(1, *shape)`."""
    return ops.reshape(ops.arange(math.prod(shape), dtype="int32"), (1, *shape))


def _high_bits(bits: Tensor, dropped: int) -> Tensor:
    return ops.bitwise_and(ops.right_shift(bits, dropped), 2 ** (32 - dropped) - 1)


def _scramble(bits: Tensor) -> Tensor:
    """Rounds of xorshift and multiplication by an odd number, which wraps."""
    for multiplier in (0x2C1B3C6D, 0x297A2D39):
        bits = ops.bitwise_xor(bits, _high_bits(bits, 15)) * multiplier
    return bits


def uniform(keys: Tensor, stream: int, shape: Sequence[Any], dtype: str) -> Tensor:
    """For each key, numbers of `shape` strictly between 0 and 1. Streams are independent."""
    keys = ops.reshape(keys, (-1,) + (1,) * len(shape))
    bits = _scramble(ops.bitwise_xor(_scramble(keys + stream), _scramble(positions(shape) + 1)))
    return (ops.cast(_high_bits(bits, 9), dtype) + 0.5) / 2**23

"""What every kernel is given: settings, and a record of tensors.

The settings are float64: the kernel's number, the thread limit, then the operation's options.
The record is int64: the number of tensors, then for each its address, rank and dimensions. The
tensors are dense and row-major: first the step's arguments, then its outputs.
"""

import numpy as np

from keras_norm.kernels import native
from keras_norm.kernels.compiler import allocating, subroutine

NUMBER, THREADS, OPTIONS = range(3)
LONGEST = 1 << 10  # More than any settings or record.
FAILURE = "A keras_norm kernel was given tensors whose sizes disagree, or ran out of memory."
C_FAILURE = np.frombuffer(FAILURE.encode() + b"\0", np.uint8)


@subroutine
def append(record: np.ndarray, end: int, address: int, dimensions: np.ndarray) -> int:
    """Add a tensor to a record whose first `end` words are written. Returns the new end."""
    record[0] += 1
    record[end], record[end + 1] = address, len(dimensions)
    for axis, length in enumerate(dimensions):
        record[end + 2 + axis] = length
    return end + 2 + len(dimensions)


@subroutine
def tensor(record: int, index: int) -> tuple[int, np.ndarray]:
    """The address and the dimensions of a tensor. A negative index counts from the last."""
    words, at = native.array_at(record, LONGEST, np.int64), 1
    for _ in range(index % words[0]):
        at += 2 + words[at + 1]
    return words[at], words[at + 2 : at + 2 + words[at + 1]]


@subroutine
def product(lengths: np.ndarray) -> int:
    total = 1
    for length in lengths:
        total *= length
    return total


@subroutine
def address(record: int, index: int, size: int) -> int:
    """That of a tensor which must have `size` elements."""
    start, dimensions = tensor(record, index)
    if product(dimensions) != size:
        raise ValueError(FAILURE)
    return start


@allocating
def floats(record: int, index: int, size: int) -> np.ndarray:
    return native.array_at(address(record, index, size), size, np.float32)


@allocating
def positions(lengths: np.ndarray, strides: np.ndarray) -> np.ndarray:
    """The flat position of each element of a strided array, in row-major order."""
    found, filled = np.empty(product(lengths), np.int64), 1
    found[0] = 0
    for axis in range(len(lengths) - 1, -1, -1):
        for i in range(filled, filled * lengths[axis]):
            found[i] = found[i - filled] + strides[axis]
        filled *= lengths[axis]
    return found


@allocating
def broadcast_strides(own: np.ndarray, target: np.ndarray) -> np.ndarray:
    """The strides with which dimensions `own` broadcast to `target`."""
    strides, stride = np.empty(len(target), np.int64), 1
    for back in range(1, len(target) + 1):
        length = own[-back] if back <= len(own) else 1
        if length != 1 and length != target[-back]:
            raise ValueError(FAILURE)
        strides[-back] = stride * (length != 1)
        stride *= length
    return strides

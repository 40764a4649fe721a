"""Expands a mask, a scale and a shift for the kernel, and sums the gradients of the last two."""

import numpy as np

from keras_norm.kernels.cpu import HIGHEST_RANK
from keras_norm.kernels.cpu.runtime import memory, native
from keras_norm.kernels.cpu.runtime.lowering import subroutine
from keras_norm.kernels.cpu.runtime.native import Record, pointer, view, words
from keras_norm.kernels.cpu.runtime.request import KERNEL, REQUEST, TENSOR, fits, product


@subroutine
def _length(tensor: Record, rank: int, axis: int) -> int:
    """The length along `axis` once leading ones have brought the tensor to `rank`."""
    own = axis - (rank - tensor.rank)
    return words(tensor.dimensions)[own] if own >= 0 else 1


@subroutine
def _position(small: Record, large: Record, index: int) -> int:
    """Which element of `small` is broadcast to the flat `index` of `large`."""
    position, stride = 0, 1
    for back in range(small.rank):
        length = words(large.dimensions)[large.rank - 1 - back]
        if words(small.dimensions)[small.rank - 1 - back] != 1:
            position += index % length * stride
            stride *= length
        index //= length
    return position


@subroutine
def _broadcasts(small: Record, large: Record) -> bool:
    valid = small.rank <= large.rank
    for axis in range(large.rank):
        length = _length(small, large.rank, axis)
        valid &= length == 1 or length == words(large.dimensions)[axis]
    return valid


@subroutine
def _expand(small: Record, large: Record, item_size: int, target: int) -> None:
    """Move `small`, of bytes or float32, to `target`, broadcast to the shape of `large`."""
    axis = large.rank
    while axis > 0 and _length(small, large.rank, axis - 1) == 1:
        axis -= 1
    repeats = product(large.dimensions, axis, large.rank)
    for outer in range(large.size // repeats):
        source = small.data + _position(small, large, outer * repeats) * item_size
        if item_size == 1:
            memory.fill(target + outer * repeats, pointer(source, np.uint8)[0], repeats)
        else:
            for index in range(outer * repeats, (outer + 1) * repeats):
                pointer(target, np.float32)[index] = pointer(source, np.float32)[0]
    small.data, small.size = target, large.size


@subroutine
def _sum_back(gradient: Record, large: Record, target: int, size: int, scratch: int) -> None:
    """Sum an expanded `gradient` into the `size` floats at `target`, in float64."""
    sums = pointer(scratch, np.float64)
    memory.fill(scratch, 0, size * native.WORD)
    for index in range(large.size):
        sums[_position(gradient, large, index)] += pointer(gradient.data, np.float32)[index]
    for index in range(size):
        pointer(target, np.float32)[index] = sums[index]


def with_full_mask(address: int) -> int:
    """Serve a request after giving its mask the shape of `x`."""
    request, scratch = view(address, REQUEST), 0
    if not _broadcasts(request.mask, request.x):
        return 0
    if request.mask.size != request.x.size:
        scratch = memory.allocate(request.x.size)
        if scratch == 0:
            return 0
        _expand(request.mask, request.x, 1, scratch)
    done = native.call(view(request.kernel, KERNEL).inner_entry, (address,))
    memory.free(scratch)
    return done


def with_full_operands(address: int) -> int:
    """Serve a request after giving its scale and shift an element for each feature."""
    request, kept = view(address, REQUEST), native.new(TENSOR)
    x, scale, shift = request.x, request.scale, request.shift
    scales, shifts = scale.size, shift.size
    valid = _broadcasts(scale, x) & _broadcasts(shift, x) & (x.rank <= HIGHEST_RANK)
    if not (valid & fits(request.dscale, scales) & fits(request.dshift, shifts)):
        return 0
    kept.rank, kept.dimensions = x.rank, native.stack(x.rank + 1)
    for axis in range(x.rank):
        length = native.larger(_length(scale, x.rank, axis), _length(shift, x.rank, axis))
        words(kept.dimensions)[axis] = length
        request.reduced |= (length == 1) << axis
    kept.size = product(kept.dimensions, 0, x.rank)

    row, dscale, dshift = 4 * kept.size, request.dscale.data, request.dshift.data
    scratch = memory.allocate(4 * row)
    if scratch == 0:
        return 0
    _expand(scale, kept, 4, scratch)
    _expand(shift, kept, 4, scratch + row)
    request.dscale.data, request.dshift.data = scratch + 2 * row, scratch + 3 * row
    done = native.call(view(request.kernel, KERNEL).inner_entry, (address,))
    if done != 0 and dscale != 0:
        scale.data, shift.data = request.dscale.data, request.dshift.data
        _sum_back(scale, kept, dscale, scales, scratch)
        _sum_back(shift, kept, dshift, shifts, scratch)
    memory.free(scratch)
    return done

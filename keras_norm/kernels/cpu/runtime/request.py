"""What a kernel is given, and the table through which the native entries find the kernel.

Each entry fills in a `REQUEST` from the settings and its framework's tensors, and calls `serve`.
Tensors are dense and row-major.
"""

from typing import NamedTuple

import numpy as np

from keras_norm.kernels.cpu import DTYPES
from keras_norm.kernels.cpu.batch_norm.activations import ACTIVATIONS
from keras_norm.kernels.cpu.runtime import native
from keras_norm.kernels.cpu.runtime.lowering import subroutine
from keras_norm.kernels.cpu.runtime.native import ADDRESS, INTEGER, Record, structure, view
from keras_norm.maths.operations import STATE

FAILURE = b"A keras_norm kernel was given tensors whose sizes disagree, or ran out of memory."
_FAILURE, failure_text = native.shared("failure", np.dtype(f"S{len(FAILURE) + 1}"))
_FAILURE[0] = FAILURE


class Variant(NamedTuple):
    """The choices that are compiled into a kernel's loops."""

    operation: str
    dtype: str
    is_backward: bool
    masked: bool
    has_residual: bool
    activation: str
    shift_first: bool
    usual_window: bool  # Cross-map with two maps to each side, and a beta of 0.75.


_OPERATIONS = ("BatchNorm", "Measure", "Normalize", "ScaleAndShift", "CrossMapNorm")
_BOTH = (False, True)
CHOICES = (_OPERATIONS, DTYPES, _BOTH, _BOTH, _BOTH, tuple(ACTIVATIONS), _BOTH, _BOTH)
"""The values of each field of `Variant`. They give it the same number in every process."""

_KERNEL_COUNT = int(np.prod([len(values) for values in CHOICES]))
KERNEL = structure(
    calls=INTEGER,
    entry=ADDRESS,  # Takes a request, and returns whether it succeeded. It is 0 until loaded.
    inner_entry=ADDRESS,  # For an entry that only prepares the request.
    # The variant's loops. Those that it does not need are 0.
    set_up=ADDRESS,
    sum=ADDRESS,
    conclude=ADDRESS,
    write=ADDRESS,
    update=ADDRESS,
)
KERNELS, _kernels = native.shared("kernels", KERNEL, _KERNEL_COUNT)
LOADER, _loader = native.shared("loader", structure(function=ADDRESS))
_KERNEL_SIZE, _CALLS = KERNEL.itemsize, native.offset(KERNEL, "calls")

_INPUTS = ("x", "residual", "gamma", "beta", "mean", "variance", "scale", "shift")
_TENSORS = (
    *(*_INPUTS, "y", "mask", "statistics", *STATE),
    *[f"d{name}" for name in (*_INPUTS, "y")],
    *[f"next_{name}" for name in STATE],
)
TENSOR = structure(present=INTEGER, data=ADDRESS, size=INTEGER, rank=INTEGER, dimensions=ADDRESS)
REQUEST = structure(
    settings=ADDRESS,
    kernel=ADDRESS,
    tensors=INTEGER,  # How many were added. Those that are absent stay zeros.
    reduced=INTEGER,  # A bit for each reduced axis.
    **dict.fromkeys(_TENSORS, TENSOR),
)

SETTINGS = structure(
    **dict.fromkeys(("kernel", "threads", "item_size", "tensors"), np.float64),
    # `reduced` has a bit for each reduced axis.
    **dict.fromkeys(("reduced", "epsilon", "slope", "rate"), np.float64),
    **dict.fromkeys(("warmup_steps", "warmup_off"), np.float64),
    **dict.fromkeys(("axis", "before", "after", "alpha", "beta", "k"), np.float64),
)
"""All float64, which every framework can carry. Each tensor's offset in `REQUEST` follows them."""
_SETTINGS_SIZE = SETTINGS.itemsize


@subroutine
def product(lengths: int, first: int, stop: int) -> int:
    """The product of the words `first` to `stop` at the address `lengths`."""
    total = 1
    for axis in range(first, stop):
        total *= native.words(lengths)[axis]
    return total


@subroutine
def add_tensor(request: Record, data: int, rank: int, dimensions: int) -> None:
    """Add the next of the step's arguments and results."""
    if request.tensors < int(view(request.settings, SETTINGS).tensors):
        offset = native.pointer(request.settings + _SETTINGS_SIZE, np.float64)[request.tensors]
        tensor = view(native.address(request) + int(offset), TENSOR)
        tensor.data, tensor.rank, tensor.dimensions = data, rank, dimensions
        tensor.present, tensor.size = 1, product(dimensions, 0, rank)
    request.tensors += 1


@subroutine
def fits(tensor: Record, size: int) -> bool:
    """Whether a tensor is absent, or has `size` elements."""
    return (tensor.present == 0) | (tensor.size == size)


@subroutine
def serve(request: Record) -> bool:
    """Run the kernel that the settings name. Returns whether it succeeded."""
    settings = view(request.settings, SETTINGS)
    number = int(settings.kernel)
    if request.tensors != int(settings.tensors) or request.x.size == 0 or number >= _KERNEL_COUNT:
        return False
    request.kernel, request.reduced = _kernels() + number * _KERNEL_SIZE, int(settings.reduced)
    kernel = view(request.kernel, KERNEL)
    native.fetch_add(request.kernel + _CALLS, 1)
    if kernel.entry == 0:  # The program was compiled by another process, or for unknown shapes.
        native.call(native.words(_loader())[0], (number,))
    return kernel.entry != 0 and native.call(kernel.entry, (native.address(request),)) != 0

"""The table of implementations, which decides every call."""

import functools
import math
import warnings
from collections.abc import Callable, Mapping
from typing import NamedTuple

import keras

from keras_norm.axes import Shape
from keras_norm.backends import keras_compat
from keras_norm.kernels import cpu, triton
from keras_norm.maths.operations import BatchNorm, CrossMapNorm, Normalize, ScaleAndShift, Step

_BACKEND = keras.backend.backend()

SMALLEST_FOR_NUMBA = 1 << 15
"""In elements. Smaller tensors do not repay a kernel's call, or the wait for its compilation."""

OTHER_THRESHOLDS: dict[tuple[str, type], int] = {
    ("tensorflow", ScaleAndShift): 1 << 17,
    ("torch", ScaleAndShift): 1 << 18,
    ("torch", BatchNorm): 1,  # One call in place of some thirty.
}

_SMALLEST_OUTPUT_FOR_UNKNOWN_READERS = 1 << 19  # Below it, a pass more still beats stock Keras.
_LONGEST_NATIVE_SUM_ON_A_CPU = 1 << 14  # PyTorch's CPU loops add float32 values in sequence.
_WIDEST_POOLING_WINDOW = 65


class Request(NamedTuple):
    """What the choice of an implementation depends on.

    Attributes:
        shapes, dtypes: Of the step's arguments, by name. An unknown length is None.
        device: The kind of device, such as `"cpu"` or `"cuda"`.
        compiled: Whether a compiler will fuse plain operations with their neighbours.
        why_plain: Why the framework must see and differentiate plain operations, if it must.
        why_no_kernel: Why the framework cannot hand these tensors to a kernel, if it cannot.
        connect: Readies the framework for this device's kernels, or says why it cannot. It is slow.
    """

    step: Step
    shapes: Mapping[str, Shape]
    dtypes: Mapping[str, str]
    device: str = "cpu"
    compiled: bool = False
    why_plain: str | None = None
    why_no_kernel: str | None = None
    connect: Callable[[], str | None] | None = None


class Implementation(NamedTuple):
    """One way to carry out a step. Each adapter runs those that the table can choose for it.

    Attributes:
        why_not: Why it cannot serve a request, or None if it can.
        pays: Whether `"auto"` prefers it to the entries after it. It is asked first.
    """

    why_not: Callable[[Request], str | None]
    pays: Callable[[Request], bool] = lambda _: True


def _torch_only() -> str | None:
    return None if _BACKEND == "torch" else f"it serves PyTorch, and the backend is {_BACKEND}"


def _why_not_triton(request: Request) -> str | None:
    return (
        _torch_only()
        or request.why_plain
        or request.why_no_kernel
        or triton.why_not(request.step, request.shapes, request.dtypes, request.device)  # type: ignore[arg-type]
        or (request.connect and request.connect())
    )


def _triton_pays(_: Request) -> bool:
    """Only where the kernels have won on a real GPU, and they have not yet run on one."""
    return False


def numba_threshold(step: Step) -> int:
    return OTHER_THRESHOLDS.get((_BACKEND, type(step.operation)), SMALLEST_FOR_NUMBA)


def _why_not_numba(request: Request) -> str | None:
    if request.device != "cpu":
        return f"it serves the CPU, and the device is {request.device}"
    return (
        request.why_plain
        or request.why_no_kernel
        or cpu.why_not(request.step, request.shapes, request.dtypes)
        or why_numba_is_unavailable()
        or (request.connect and _warned(request.connect()))
    )


@functools.cache
def _warned(reason: str | None) -> str | None:
    """The reason, after one warning of it."""
    if reason:
        warnings.warn(f"keras_norm goes on without its CPU kernels: {reason}", stacklevel=2)
    return reason


def why_numba_is_unavailable() -> str | None:
    return _warned(cpu.why_unavailable())


def _may_reach(shape: Shape, elements: int) -> bool:
    known = [n for n in shape if n is not None]
    return len(known) < len(shape) or math.prod(known) >= elements


def _numba_pays(request: Request) -> bool:
    step = request.step
    if request.compiled and step.operation.elementwise and not step.is_backward:
        return False
    return _may_reach(request.shapes["x"], numba_threshold(step))


def leaves_output_to_compiler(implementation: str, request: Request) -> bool:
    """Whether a CPU kernel should only measure, so that XLA can fuse `y` with what reads it.

    That saves two passes before an activation or a sum, and costs a little before anything else.
    """
    step, operation = request.step, request.step.operation
    if implementation != "auto" or not request.compiled or step.is_backward:
        return False
    if not isinstance(operation, BatchNorm) or operation.activation.name != "linear":
        return False
    if step.reader == "unknown":
        large = _may_reach(request.shapes["x"], _SMALLEST_OUTPUT_FOR_UNKNOWN_READERS)
        return large and "residual" not in step.inputs
    return step.reader != "opaque"


def overwrites_dy(step: Step) -> bool:
    """Whether XLA should give `dx` the memory of `dy`. It copies a `dy` that others read."""
    return step.is_backward and step.reader == "activation"


def _why_not_native(request: Request) -> str | None:
    operation, shape = request.step.operation, request.shapes["x"]
    if reason := _torch_only() or _why_no_custom_gradient(request):
        return reason
    if 0 in shape:
        return "PyTorch's own operations take no empty tensors"
    if isinstance(operation, CrossMapNorm):
        narrow = len(operation.axes) == 1 and sum(operation.window) < _WIDEST_POOLING_WINDOW
        indexable = math.prod(shape) < 2**30  # type: ignore[arg-type]
        return None if narrow and indexable else "pooling suits a narrow window along one axis"
    if isinstance(operation, ScaleAndShift):
        plain = not operation.shift_first and len(set(request.dtypes.values())) == 1
        return None if plain else "`addcmul` scales first, and in one dtype"
    if not isinstance(operation, (BatchNorm, Normalize)):
        return "PyTorch has no such operation"
    one_axis = len(operation.reduced) == len(shape) - 1 > 0
    return None if one_axis and operation.epsilon else "it needs one kept axis, and an epsilon"


def _native_pays(request: Request) -> bool:
    """PyTorch's batch norm is less exact on a CPU, for 16 bits and for long sums."""
    operation, shape = request.step.operation, request.shapes["x"]
    if _BACKEND != "torch" or request.device != "cpu":
        return True
    if isinstance(operation, BatchNorm):
        values = math.prod([shape[axis] or 0 for axis in operation.reduced])
        return "16" not in request.dtypes["x"] and values <= _LONGEST_NATIVE_SUM_ON_A_CPU
    return "16" not in request.dtypes["x"] and not isinstance(operation, CrossMapNorm)


def _why_no_custom_gradient(request: Request) -> str | None:
    if request.compiled and _BACKEND == "torch":
        return "`torch.compile` differentiates and fuses the definition"
    return request.why_plain


def _closed_form_pays(request: Request) -> bool:
    """Autodiff is as good for an elementwise step, unless it would keep an activation's input."""
    operation = request.step.operation
    keeps_more = isinstance(operation, Normalize) and operation.activation.name != "linear"
    return not operation.elementwise or (keeps_more and request.device == "cpu")


IMPLEMENTATIONS = {
    "triton": Implementation(_why_not_triton, _triton_pays),
    "numba": Implementation(_why_not_numba, _numba_pays),
    "native": Implementation(_why_not_native, _native_pays),
    "closed_form": Implementation(_why_no_custom_gradient, _closed_form_pays),
    "portable": Implementation(lambda _: None),
}
"""In order of preference."""


def choose(implementation: str, request: Request) -> str:
    """The key in `IMPLEMENTATIONS` of what serves `request`. A named one raises if it cannot."""
    if implementation != "auto":
        reason = IMPLEMENTATIONS[implementation].why_not(request)
        if reason is None:
            return implementation
        if not keras_compat.is_inferring_shapes():
            raise ValueError(
                f"implementation={implementation!r} cannot serve this call: {reason}. Use "
                f'implementation="auto". Received: input shape {request.shapes["x"]}, dtype '
                f"{request.dtypes['x']}"
            )
    for name, entry in IMPLEMENTATIONS.items():
        if entry.pays(request) and entry.why_not(request) is None:
            return name
    raise AssertionError("The portable form serves every call.")

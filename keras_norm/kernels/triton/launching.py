"""Declares and launches kernels so that no size, option or flag compiles a new variant."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
import triton

WARPS = 4
THREADS = WARPS * 32
VECTOR_BYTES = 16

# Without a stated limit, the assembler sometimes spills a register to fit in one more program.
_OPTIONS = {"num_warps": WARPS, "maxnreg": 255, "enable_fp_fusion": True}
_READ_AS_VECTORS = ("x", "y", "dy", "dx", "residual", "dresidual", "mask")
_launched: set[object] = set()


def kernel(function: Callable[..., None]) -> triton.JITFunction:
    """`triton.jit`, less its variants for integers that are 1 or a multiple of 16.

    An integer parameter needs the annotation of its width, which its value would otherwise decide.
    """
    general = [
        name
        for name, parameter in inspect.signature(function).parameters.items()
        if name not in _READ_AS_VECTORS and parameter.annotation is not triton.language.constexpr
    ]
    return triton.jit(function, do_not_specialize=general, do_not_specialize_on_alignment=general)


class Launch(NamedTuple):
    """A kernel's call on a list of tensors.

    Attributes:
        operands: By name, and at least those that the kernel takes. A tensor is given as a `Slot`.
        other_variant: The constants that another length would change. That variant is compiled
            along with this one, so that no later step stalls.
    """

    kernel: triton.JITFunction
    programs: int
    operands: Mapping[str, object]
    other_variant: Mapping[str, object] | None = None


class Slot(NamedTuple):
    """Stands for the tensor at this position."""

    position: int


def launch(
    kernel: triton.JITFunction,
    programs: int,
    operands: Mapping[str, object],
    other_variant: Mapping[str, object] | None = None,
) -> Any:
    """Compile if need be, and run. Returns the compiled kernel, or None in the interpreter."""
    compiled = kernel[(programs,)](*[operands[name] for name in kernel.arg_names], **_OPTIONS)
    if other_variant and compiled not in _launched:
        _launched.add(compiled)
        other = {**operands, **other_variant}
        kernel.warmup(*[other[name] for name in kernel.arg_names], grid=(1,), **_OPTIONS)
    return compiled


class Launches:
    """Runs launches in order, on tensors that always have the same shapes, dtypes and device.

    Triton looks up the variant anew for each launch, which is much of a call's work on the host.
    So once it has run them on aligned tensors, later calls hand the same variants addresses.
    """

    def __init__(self, launches: Sequence[Launch]) -> None:
        self._launches = [each for each in launches if each.programs]
        self._repeat: _Repeat | None = None

    def __call__(self, tensors: Sequence[torch.Tensor]) -> None:
        addresses, driver = list(map(torch.Tensor.data_ptr, tensors)), triton.runtime.driver
        aligned = math.gcd(*addresses) % VECTOR_BYTES == 0
        repeat = self._repeat
        if aligned and repeat and repeat.device == driver.active.get_current_device():
            stream = driver.active.get_current_stream(repeat.device)
            values = addresses + repeat.constants
            for run, arguments in repeat.calls:
                run(*arguments(values), stream=stream)
            return
        with torch.cuda.device_of(tensors[0]):  # Triton launches on the current device.
            compiled = [
                launch(kernel, programs, _filled(operands, tensors), other_variant)
                for kernel, programs, operands, other_variant in self._launches
            ]
            if aligned and compiled and all(compiled):
                self._repeat = _repeat_of(self._launches, compiled, len(tensors))


def _filled(operands: Mapping[str, object], tensors: Sequence[torch.Tensor]) -> dict[str, object]:
    return {name: tensors[v.position] if type(v) is Slot else v for name, v in operands.items()}


class _Repeat(NamedTuple):
    """Each call has a compiled kernel, and picks its arguments from addresses and `constants`."""

    device: int
    constants: list[object]
    calls: list[tuple[Callable[..., None], Callable[[list[object]], Sequence[object]]]]


def _repeat_of(launches: Sequence[Launch], compiled: Sequence[Any], tensors: int) -> _Repeat:
    repeat = _Repeat(triton.runtime.driver.active.get_current_device(), [], [])
    for (kernel, programs, operands, _), variant in zip(launches, compiled, strict=True):
        positions = []
        for value in map(operands.__getitem__, kernel.arg_names):
            if type(value) is not Slot:
                repeat.constants.append(value)
                value = Slot(tensors + len(repeat.constants) - 1)
            positions.append(value.position)
        repeat.calls.append((variant[programs, 1, 1], itemgetter(*positions)))
    return repeat

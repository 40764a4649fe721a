"""Declares and launches kernels so that no size, option or flag compiles a new variant."""

import inspect
from collections.abc import Callable, Mapping

import triton

WARPS = 4
THREADS = WARPS * 32

# Without a stated limit, the assembler sometimes spills a register to fit in one more program.
_OPTIONS = {"num_warps": WARPS, "maxnreg": 255}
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


def launch(
    kernel: triton.JITFunction,
    programs: int,
    operands: Mapping[str, object],
    other_variant: Mapping[str, object] | None = None,
) -> None:
    """Run `kernel` on those `operands` that it names.

    `other_variant` holds the constants that another length would change. That variant is compiled
    along with this one, so that no later step stalls.
    """
    if not programs:
        return
    compiled = kernel[(programs,)](*[operands[name] for name in kernel.arg_names], **_OPTIONS)
    if other_variant and compiled not in _launched:
        _launched.add(compiled)
        other = {**operands, **other_variant}
        kernel.warmup(*[other[name] for name in kernel.arg_names], grid=(1,), **_OPTIONS)

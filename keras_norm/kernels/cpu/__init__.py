"""CPU kernels, compiled by Numba and its LLVM. This module imports neither until it must."""

import functools
import importlib
from collections.abc import Mapping, Sequence

from keras_norm.kernels.cpu.batch_norm.activations import ACTIVATIONS
from keras_norm.maths.activations import LINEAR
from keras_norm.maths.operations import CrossMapNorm, ExportedNormalize, ScaleAndShift, Step

DTYPES = ("float32", "bfloat16", "float16")
HIGHEST_RANK = 32
_WIDEST_WINDOW = 65  # The kernel's cost grows with the window; the portable form's hardly does.
_FEWEST_VALUES_PER_COEFFICIENT = 32

Shapes = Mapping[str, Sequence[int | None]]


@functools.cache
def why_unavailable() -> str | None:
    """Why this process can run no CPU kernel at all, or None if it can."""
    try:
        if importlib.import_module("numba").config.DISABLE_JIT:
            return "NUMBA_DISABLE_JIT is set"
        importlib.import_module("keras_norm.kernels.cpu.dispatch")
    except Exception as error:  # A broken installation may raise anything.
        if isinstance(error, ModuleNotFoundError) and error.name == "numba":
            return "Numba is not installed"
        return f"Numba cannot be imported ({type(error).__name__}: {error})"
    return None


def _why_not_dtypes(dtypes: Mapping[str, str]) -> str | None:
    if dtypes["x"] not in DTYPES:
        return f"the kernels take float32, bfloat16 and float16, not {dtypes['x']}"
    for name, dtype in dtypes.items():
        like_x = name in ("x", "residual", "dy")
        expected = dtypes["x"] if like_x else "bool" if name == "mask" else "float32"
        if dtype != expected:
            return f"the kernels need `{name}` in {expected}, not {dtype}"
    if dtypes["x"] != "float16":
        return None
    if reason := why_unavailable():
        return reason
    compiler = importlib.import_module("keras_norm.kernels.cpu.runtime.compiler")
    return None if compiler.converts_float16() else "this processor cannot convert float16"


def _why_not_cross_map(operation: CrossMapNorm) -> str | None:
    if len(operation.axes) != 1:
        return "the kernel's window lies along one axis only"
    if sum(operation.window) >= _WIDEST_WINDOW:
        return f"the kernel's window spans at most {_WIDEST_WINDOW} maps"
    if not (1e-30 < operation.k < 1e30 and operation.alpha < 1e30):
        return "the kernel needs `k` between 1e-30 and 1e30, and `alpha` below 1e30"
    return None


def _why_not_scale_and_shift(shapes: Shapes) -> str | None:
    """The kernel builds a table of coefficients, which must be small beside the input."""
    x, least, values = shapes["x"], _FEWEST_VALUES_PER_COEFFICIENT, 1
    scale, shift = [(*[1] * (len(x) - len(shapes[n])), *shapes[n]) for n in ("scale", "shift")]
    for axis, length in enumerate(x):
        if scale[axis] == 1 and shift[axis] == 1:
            values *= least if length is None else length
    return None if values >= least else f"each scale and shift must serve {least} values or more"


def why_not(step: Step, shapes: Shapes, dtypes: Mapping[str, str]) -> str | None:
    """Why no CPU kernel can compute `step`, or None if one can. `torch.compile` can trace this.

    Args:
        shapes: Those of the step's inputs, by name, with None for an unknown length.
        dtypes: The names of their dtypes.
    """
    operation, x = step.operation, shapes["x"]
    activation = getattr(operation, "activation", LINEAR).name
    if reason := _why_not_dtypes(dtypes):
        return reason
    if isinstance(operation, ExportedNormalize):
        return "this form is for export only"
    if len(x) > HIGHEST_RANK:
        return f"the kernels take at most {HIGHEST_RANK} axes"
    if any([length == 0 for length in x]):
        return "the input is empty"
    if activation not in ACTIVATIONS:
        return f"the kernels lack the activation {activation}"
    if isinstance(operation, CrossMapNorm):
        return _why_not_cross_map(operation)
    return _why_not_scale_and_shift(shapes) if isinstance(operation, ScaleAndShift) else None

"""Kernels for PyTorch on NVIDIA GPUs, and which calls they serve. This file imports no Triton."""

import functools
import importlib.util
import os
import sys
from collections.abc import Mapping, Sequence

from keras_norm.kernels.triton.layout import clipped_window, layout_of
from keras_norm.maths.activations import LINEAR
from keras_norm.maths.operations import BatchNorm, CrossMapNorm, Measure, Normalize, Step

DTYPES = ("float32", "float16", "bfloat16")
ACTIVATIONS = ("linear", "relu", "relu6", "leaky_relu", "silu", "hard_silu")
_OLDEST_CAPABILITY = 8
WIDEST_WINDOW = 9  # A thread keeps its neighbouring maps in registers.

Shapes = Mapping[str, Sequence[int]]


@functools.cache
def _installed() -> bool:
    return importlib.util.find_spec("triton") is not None


def why_not(step: Step, shapes: Shapes, dtypes: Mapping[str, str], device: str) -> str | None:
    """The reason why the kernels cannot serve `step` on these arguments, or None if they can."""
    operation, shape = step.operation, tuple(shapes["x"])
    if not _installed():
        return "Triton is not installed"
    interpreted = device == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    if not (device.startswith("cuda") or interpreted):
        return f"the device is {device}, and Triton needs CUDA, or TRITON_INTERPRET=1 on the CPU"
    if not interpreted and sys.modules["torch"].version.hip:  # It calls its devices "cuda" too.
        return "PyTorch is built for ROCm, and the kernels are for NVIDIA cards"
    if not isinstance(operation, BatchNorm | Normalize | Measure | CrossMapNorm):
        return f"no Triton kernel does {type(operation).__name__}"
    if dtypes["x"] not in DTYPES:
        return f"x is {dtypes['x']}, and the kernels take {', '.join(DTYPES)}"
    for name, dtype in dtypes.items():
        like_x = name in ("x", "dy", "residual")
        needed = dtypes["x"] if like_x else "bool" if name == "mask" else "float32"
        if dtype != needed:
            return f"{name} is {dtype}, and the kernels need {needed}"
    if isinstance(operation, CrossMapNorm):
        if len(operation.axes) != 1:
            return "the window does not lie along exactly one axis"
        if sum(clipped_window(operation.window, shape[operation.axes[0]])) >= WIDEST_WINDOW:
            return f"the window spans more than {WIDEST_WINDOW} maps"
        return None
    if (name := getattr(operation, "activation", LINEAR).name) not in ACTIVATIONS:
        return f"no Triton kernel fuses {name}"
    if layout_of(shape, operation.reduced) is None:
        return "the kept axes are neither adjacent, nor leading axes and one adjacent group"
    return None


@functools.cache
def why_not_on(card: int) -> str | None:
    """The reason why Triton cannot run on the CUDA device of this number, or None if it can."""
    major, minor = sys.modules["torch"].cuda.get_device_capability(card)
    if major < _OLDEST_CAPABILITY:
        return f"the card has compute capability {major}.{minor}, below {_OLDEST_CAPABILITY}.0"
    try:  # Triton builds its way to the driver with the system's C compiler, into its cache.
        importlib.import_module("triton").runtime.driver.active.get_current_target()
    except Exception as error:  # Of many kinds, AssertionError among them.
        return f"Triton cannot start ({error})"
    return None

"""Encodes a step for the kernels, loads each kernel on first use, and calls them from Python."""

import ctypes
import functools
import struct
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from keras_norm.kernels.cpu.batch_norm import kernel as batch_norm
from keras_norm.kernels.cpu.cross_map import kernel as cross_map
from keras_norm.kernels.cpu.cross_map.response import USUAL_BETA, USUAL_REACH
from keras_norm.kernels.cpu.runtime import compiler, native, threads
from keras_norm.kernels.cpu.runtime.request import (
    CHOICES,
    FAILURE,
    KERNELS,
    LOADER,
    REQUEST,
    SETTINGS,
    Variant,
    add_tensor,
    serve,
)
from keras_norm.kernels.cpu.runtime.threads import borrow_openmp
from keras_norm.maths.activations import LINEAR
from keras_norm.maths.moving_average import WARMUP_OFF, WARMUP_STEPS
from keras_norm.maths.operations import CrossMapNorm, Measure, Step

__all__ = ["bind", "borrow_openmp", "may_overwrite", "served", "settings"]

_COUNTS = [len(values) for values in CHOICES]


def _variant(number: int) -> Variant:
    indices = np.unravel_index(number, _COUNTS)
    return Variant._make(values[i] for values, i in zip(CHOICES, indices, strict=True))


def _load(number: int) -> None:
    if not KERNELS["entry"][number]:
        variant = _variant(number)
        family = cross_map if variant.operation == "CrossMapNorm" else batch_norm
        name = "_".join(
            field if value is True else value
            for field, value in variant._asdict().items()
            if value not in (False, "linear")
        )
        addresses = {**compiler.emitted(name, family.loops(variant)), **family.entries(variant)}
        for field in sorted(addresses, key="entry".__eq__):  # Last, as it marks the kernel ready.
            KERNELS[field][number] = addresses[field]


native.keep_forever(_loader := ctypes.CFUNCTYPE(None, ctypes.c_int64)(_load))
LOADER["function"] = native.address_of(_loader)


def settings(step: Step, dtype: str, thread_setting: int = 0, *, load: bool = True) -> np.ndarray:
    """The float64 numbers that tell the kernels to take `step`, which `why_not` must allow.

    Args:
        dtype: That of `x`.
        thread_setting: The framework's limit on threads, or 0 if it has none.
        load: Whether to load or compile the kernel now. Otherwise its first call does.
    """
    operation, names = step.operation, step.arguments + step.results
    activation = getattr(operation, "activation", LINEAR)
    values = {
        "threads": threads.limit(thread_setting),
        "item_size": 4 if dtype == "float32" else 2,
        "tensors": len(names),
        "reduced": sum(1 << axis for axis in getattr(operation, "reduced", ())),
        "epsilon": getattr(operation, "epsilon", 0),
        "slope": activation.slope,
        "rate": step.rate or 0,
        "warmup_steps": WARMUP_STEPS,
        "warmup_off": WARMUP_OFF,
    }
    usual_window = False
    if isinstance(operation, CrossMapNorm):
        (axis,), (before, after), beta = operation.axes, operation.window, operation.beta
        values |= {"axis": axis, "before": before, "after": after}
        values |= {"alpha": operation.alpha, "beta": beta, "k": operation.k}
        usual_window = (before, after, beta) == (USUAL_REACH, USUAL_REACH, USUAL_BETA)
    variant = Variant(
        operation=type(operation).__name__,
        dtype=dtype,
        is_backward=step.is_backward,
        masked="mask" in step.inputs,
        has_residual="residual" in step.inputs,
        activation=activation.name,
        shift_first=getattr(operation, "shift_first", False),
        usual_window=usual_window,
    )
    indices = [options.index(value) for options, value in zip(CHOICES, variant, strict=True)]
    values["kernel"] = number = int(np.ravel_multi_index(indices, _COUNTS))
    if load:
        _load(number)
    offsets = [native.offset(REQUEST, name) for name in names]
    return np.array([*[values.get(name, 0) for name in SETTINGS.names or ()], *offsets], np.float64)


def may_overwrite(step: Step) -> bool:
    """Whether the step's first result may share the memory of its first argument."""
    return not isinstance(step.operation, (Measure, CrossMapNorm))


def _from_python(settings: int, shapes: int, addresses: int, count: int) -> int:
    """`shapes` holds the rank and then the dimensions of each tensor."""
    request = native.new(REQUEST)
    request.settings = settings
    for index in range(count):
        rank = native.words(shapes)[0]
        add_tensor(request, native.words(addresses)[index], rank, shapes + native.WORD)
        shapes += (1 + rank) * native.WORD
    return serve(request)


@functools.cache
def _python_entry() -> Callable[[bytes, bytes, bytes, int], int]:
    prototype = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_char_p] * 3, ctypes.c_int64)
    return prototype(compiler.entry(_from_python))


def bind(settings: np.ndarray, shapes: Sequence[Sequence[int]]) -> Callable[..., None]:
    """A function that runs a step on the addresses of its arguments and results, of these `shapes`.

    It releases Python's global lock, and several threads may call it at once.
    """
    entry, options, count = _python_entry(), settings.tobytes(), len(shapes)
    dimensions = np.array([n for shape in shapes for n in (len(shape), *shape)], np.int64).tobytes()
    pack = struct.Struct(f"{count}Q").pack

    def run(*addresses: int) -> None:
        if not entry(options, dimensions, pack(*addresses), count):
            raise RuntimeError(FAILURE.decode())

    return run


def served() -> Counter[Variant]:
    """The calls that each kernel has had in this process."""
    calls = KERNELS["calls"]
    return Counter({_variant(int(n)): int(calls[n]) for n in np.flatnonzero(calls)})

"""Helpers for tests on any backend."""

import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
from keras import ops

from keras_norm import backends
from keras_norm.backends import select

BACKEND = keras.backend.backend()
ROOT = Path(__file__).parent.parent


def array(tensor):
    """Any tensor or variable as a float64 array."""
    return np.asarray(ops.convert_to_numpy(tensor)).astype("float64")


def on_cpu():
    """Kernels serve no other device."""
    return BACKEND in ("numpy", "openvino") or "cpu" in str(ops.zeros(()).device).lower()


def entries():
    on_torch = BACKEND == "torch"
    has_triton = on_torch and (os.environ.get("TRITON_INTERPRET") == "1" or not on_cpu())
    present = {"triton": has_triton, "numba": on_cpu(), "native": on_torch}
    return [name for name in select.IMPLEMENTATIONS if present.get(name, True)]


def forget_choices():
    if BACKEND == "torch":
        sys.modules["keras_norm.backends.torch.execution"].forget_plans()


def dtype_of(tensor):
    return keras.backend.standardize_dtype(tensor.dtype)


def assert_close(actual, expected, tolerance=2e-5):
    """Equal shapes, and no error above `tolerance` times the largest expected value."""
    actual, expected = array(actual), np.asarray(expected, "float64")
    assert actual.shape == expected.shape
    bound = tolerance * np.abs(expected).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=bound, equal_nan=False)


def gradients(function, inputs, dy):
    """The gradients of `sum(function(*inputs) * dy)` by each of `inputs`."""
    dy = ops.convert_to_tensor(dy)
    return backends.current().gradients(
        lambda *args: ops.sum(ops.cast(function(*args), dy.dtype) * dy),
        *map(ops.convert_to_tensor, inputs),
    )


def value_and_gradients(function, inputs, dy):
    """In one compiled call on JAX, which is much quicker than compiling each operation."""

    def both(dy, *inputs):
        return function(*inputs), gradients(function, inputs, dy)

    compiled = sys.modules["jax"].jit(both) if BACKEND == "jax" else both
    y, results = compiled(*map(ops.convert_to_tensor, (dy, *inputs)))
    return array(y), [array(result) for result in results]


def normal(rng, *shapes):
    arrays = [np.asarray(rng.standard_normal(shape), "float32") for shape in shapes]
    return arrays if len(arrays) > 1 else arrays[0]


def run_python(*arguments, cwd=ROOT, **environment):
    """Run a new interpreter, on this backend unless told otherwise, and return what it printed."""
    environment = {**os.environ, "KERAS_BACKEND": BACKEND, "PYTHONPATH": str(ROOT), **environment}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    return done.stdout


def run_kernel(step, args, outputs, threads=1):
    """On NumPy arrays, and on as many `threads` as their size allows, whatever the machine."""
    from keras_norm.kernels.cpu import dispatch  # Some tests import this module without Numba.

    settings = dispatch.settings(step, args[0].dtype.name)
    settings[dispatch.SETTINGS.names.index("threads")] = threads
    arrays = [np.asarray(a, order="C") for a in args] + outputs
    dispatch.bind(settings, [a.shape for a in arrays])(*[a.ctypes.data for a in arrays])

"""How the loops are compiled."""

import contextlib
import functools
import platform
from collections.abc import Callable
from typing import Any

import llvmlite.binding
import numba

# The loops allocate nothing, so reference counting (`_nrt`) would only slow them.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": False}
_INNER: dict[str, Any] = {**_OPTIONS, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}

inline: Callable[[Callable[..., Any]], Any] = numba.njit(forceinline=True, **_INNER)
subroutine: Callable[[Callable[..., Any]], Any] = numba.njit(**_INNER)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile an entry point on first use, and cache it on disk."""
    compiled = numba.njit(**_OPTIONS)(function)
    with contextlib.suppress(RuntimeError):  # No folder is writable: compile in each process.
        compiled.enable_caching()
    return compiled


@functools.cache
def converts_float16() -> bool:
    """Whether the target has instructions for it. LLVM's substitute is not linked into Numba."""
    if platform.machine().lower() in ("aarch64", "arm64"):
        return True
    features = numba.config.CPU_FEATURES
    if features is None:
        features = llvmlite.binding.get_host_cpu_features().flatten()
    return "+f16c" in features and bool(numba.config.ENABLE_AVX)

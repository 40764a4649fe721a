"""How the loops are compiled."""

import functools
import hashlib
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
from numba.types import unliteral

_OPTIONS: dict[str, Any] = {"error_model": "numpy"}


def _decorator(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    def decorate(function: Callable[..., Any]) -> Any:
        inner = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
        dispatcher = numba.njit(**_OPTIONS, **inner, **options)(function)
        resolve = dispatcher.get_call_template
        # Numba would compile the function again for each constant that it is called with.
        dispatcher.get_call_template = lambda args, kws: resolve(tuple(map(unliteral, args)), kws)
        return dispatcher

    return decorate


# Reference counting (`_nrt`) would only slow the loops. A function without it must not give an
# allocated array, or a view of one, back to an `allocating` one, which would free it twice.
inline = _decorator(forceinline=True, _nrt=False)
subroutine = _decorator(_nrt=False)
allocating = _decorator()

_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_FINGERPRINT = hashlib.sha256(_SOURCES).hexdigest()[:12]
_entries: list[Any] = []  # Their code lives as long as they do.


def entry(function: Callable[..., Any], arguments: int, variant: str = "") -> int:
    """The address of `function` as a C function of 64-bit words, cached on disk.

    It returns 0 if `function` raises.
    """
    # The name keys the cache, which would not notice a change in the files of the callees.
    function.__qualname__ = f"{function.__name__}_{variant}_{_FINGERPRINT}"
    signature = numba.int64(*[numba.int64] * arguments)
    try:
        decorate = numba.cfunc(signature, cache=True, **_OPTIONS)
        _entries.append(compiled := decorate(function))
    except RuntimeError:  # No folder is writable: compile in each process.
        _entries.append(compiled := numba.cfunc(signature, **_OPTIONS)(function))
    return int(compiled.address)


@functools.cache
def x86_has(feature: str) -> bool:
    features = numba.config.CPU_FEATURES
    if features is None:
        features = llvmlite.binding.get_host_cpu_features().flatten()
    return f"+{feature}" in features.split(",") and bool(numba.config.ENABLE_AVX)


def converts_float16() -> bool:
    """Whether the target has instructions for it. LLVM's substitute is not linked into Numba."""
    return platform.machine().lower() in ("aarch64", "arm64") or x86_has("f16c")

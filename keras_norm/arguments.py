"""Checks of the arguments that are plain numbers or choices."""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

IMPLEMENTATIONS = ("auto", "portable", "numba", "triton")

Synchronized = bool | str | tuple[str, ...]


def invalid(name: str, value: Any, requirement: str) -> ValueError:
    return ValueError(f"Argument `{name}` must be {requirement}. Received: {name}={value!r}")


def unwrap(value: Any) -> Any:
    """Python's equivalent of a NumPy scalar or array. Anything else is returned as it is."""
    return value.tolist() if isinstance(value, (np.ndarray, np.generic)) else value


def is_integer(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


def number(
    name: str,
    value: Any,
    requirement: str = "a finite number",
    accepts: Callable[[float], bool] = lambda _: True,
) -> float:
    plain = unwrap(value)
    is_real = isinstance(plain, numbers.Real) and not isinstance(plain, bool)
    if not (is_real and -math.inf < plain < math.inf and accepts(plain)):
        raise invalid(name, value, requirement)
    return float(plain)


def fraction(name: str, value: Any) -> float:
    return number(name, value, "a number from 0 to 1", lambda v: 0 <= v <= 1)


def non_negative(name: str, value: Any) -> float:
    return number(name, value, "a finite number, 0 or greater", lambda v: v >= 0)


def positive_integer(name: str, value: Any) -> int:
    plain = unwrap(value)
    if not (is_integer(plain) and plain > 0):
        raise invalid(name, value, "an integer, 1 or greater")
    return plain


def flag(name: str, value: Any) -> bool:
    if unwrap(value) not in (True, False):
        raise invalid(name, value, "True or False")
    return bool(value)


def synchronized(value: Any) -> Synchronized:
    if isinstance(value, str) and value:
        return value
    if isinstance(value, (list, tuple)):
        if all(isinstance(name, str) for name in value) and 0 < len(value) == len(set(value)):
            return tuple(value)
    elif unwrap(value) in (True, False):
        return bool(value)
    raise invalid("synchronized", value, "True, False, or one or more distinct names of axes")


def frozen_weights(value: Any) -> tuple[str, ...]:
    names = (value,) if isinstance(value, str) else value
    if not isinstance(names, (list, tuple, set)) or any(n not in ("gamma", "beta") for n in names):
        raise invalid("frozen_weights", value, "a sequence of 'gamma', 'beta' or both")
    return tuple(names)


def implementation(value: Any) -> str:
    if value not in IMPLEMENTATIONS:
        raise invalid("implementation", value, f"one of {IMPLEMENTATIONS}")
    return value


def window(size: Any) -> tuple[int, int]:
    """How many maps a window of `size` reaches before and after its centre."""
    plain = unwrap(size)
    if is_integer(plain) and plain > 0:
        return (plain - 1) // 2, plain // 2
    if isinstance(plain, (list, tuple)) and len(plain) == 2:
        before, after = unwrap(plain[0]), unwrap(plain[1])
        if is_integer(before) and is_integer(after) and min(before, after) >= 0:
            return before, after
    raise invalid("size", size, "an integer from 1, or a (before, after) pair of integers from 0")


def cross_map_constants(alpha: Any, beta: Any, k: Any) -> tuple[float, float, float]:
    k = number("k", k, "a finite number greater than 0", lambda v: v > 0)
    return non_negative("alpha", alpha), number("beta", beta), k


def renorm_clipping(clipping: Any) -> tuple[float, float, float]:
    """(rmin, rmax, dmax), with the limits that are not given left open."""
    limits = {"rmin": 0.0, "rmax": math.inf, "dmax": math.inf}
    if not isinstance(clipping, Mapping) or set(clipping) - set(limits):
        raise invalid("renorm_clipping", clipping, f"a dict with keys among {list(limits)}")
    for key, value in clipping.items():
        if value is not None and value != math.inf:
            limits[key] = non_negative(f"renorm_clipping[{key!r}]", value)
    if limits["rmin"] > limits["rmax"]:
        raise invalid("renorm_clipping", clipping, "a dict whose rmin is at most its rmax")
    return limits["rmin"], limits["rmax"], limits["dmax"]

"""`scale_shift`."""

from typing import Any

import numpy as np
from keras import ops

from keras_norm import arguments, axes, backends
from keras_norm.maths import Tensor, dtype_of, working_dtype
from keras_norm.maths import scale_shift as maths
from keras_norm.maths.operations import ScaleAndShift
from keras_norm.ops import tensors

_EXACT_DTYPES = ("uint8", "int8", "int16", "int32", "int64")


def checked_operand(name: str, value: Any, x: Tensor) -> Any:
    """None, a Python number, or a tensor that broadcasts to `x`."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, (bool, str)):
        raise arguments.invalid(name, value, "a number, a tensor or None")
    if value is None or isinstance(value, (int, float)):
        return value
    value = tensors.as_tensor(name, value)
    tensors.float_dtype(name, value)
    own, target = axes.static_shape(value.shape), axes.static_shape(x.shape)
    if not axes.broadcasts(own, target):
        raise ValueError(
            f"Argument `{name}` must broadcast to the input without enlarging it. Axes align from "
            f"the last, so give it a 1 along each axis it lacks. Received: {name} shape {own}, "
            f"input shape {target}"
        )
    varying = [axis for axis in range(-len(own), 0) if own[axis] != 1]
    if tensors.is_symbolic(x, value) or all(None not in (own[a], target[a]) for a in varying):
        return value
    # Tracing left sizes unknown. This fails when it runs, if the operand is too large.
    sizes = ops.shape(x)
    return ops.broadcast_to(value, [sizes[a] if a in varying else 1 for a in range(-len(own), 0)])


def stays_integer(x: Tensor, *operands: Any) -> bool:
    return dtype_of(x) in _EXACT_DTYPES and all(
        value is None
        or isinstance(value, int)
        or (not isinstance(value, float) and "int" in dtype_of(value))
        for value in operands
    )


def _in_dtype(operand: Any, dtype: str) -> Tensor:
    if isinstance(operand, int) and dtype in _EXACT_DTYPES:
        operand = np.array(operand % 2**64, np.uint64).astype(dtype)  # Wraps, as the product will.
        return ops.convert_to_tensor(operand, dtype)
    if isinstance(operand, (int, float)):
        return ops.convert_to_tensor(float(operand) or 0, dtype)
    return None if operand is None else tensors.cast(operand, dtype)


@backends.as_written
def scale_shift(
    x: Tensor,
    scale: Any = None,
    shift: Any = None,
    *,
    shift_first: bool = False,
    implementation: str = "auto",
) -> Tensor:
    """`scale * x + shift`, or `scale * (x + shift)` with `shift_first`.

    Args:
        x: The input.
        scale: A number, a tensor that broadcasts to `x` without enlarging it, or None.
        shift: Likewise.
        shift_first: Whether to add before multiplying.
        implementation: `"auto"`, `"portable"` or `"numba"`.

    Returns:
        A tensor with the shape and dtype of `x`. Integers stay integers, and wrap on overflow, if
        both operands are integers. Otherwise they become Keras's default float.

    Example:

    >>> keras.ops.convert_to_numpy(scale_shift([1.0, 2.0], 2, 1))
    array([3., 5.], dtype=float32)
    """
    shift_first = arguments.flag("shift_first", shift_first)
    implementation = arguments.implementation(implementation)
    x = tensors.as_tensor("x", x)
    given = {"scale": scale, "shift": shift}
    scale, shift = (
        checked_operand("scale", scale, x),
        checked_operand("shift", shift, x),
    )
    exact = stays_integer(x, scale, shift)
    dtype = dtype_of(x) if exact else tensors.float_dtype("x", x)
    if tensors.is_symbolic(x, scale, shift):
        options = {"shift_first": shift_first, "implementation": implementation}
        return tensors.symbolic_call("scale_shift", [(x.shape, dtype)], x=x, **given, **options)
    return apply_checked(tensors.cast(x, dtype), scale, shift, shift_first, implementation)


def apply_checked(
    x: Tensor, scale: Any, shift: Any, shift_first: bool, implementation: str
) -> Tensor:
    """`scale_shift` of checked operands, and of an `x` that has the result's dtype."""
    dtype = dtype_of(x)
    exact = dtype in _EXACT_DTYPES
    dtype = dtype if exact else working_dtype(dtype)
    scale, shift = _in_dtype(scale, dtype), _in_dtype(shift, dtype)
    if not exact and implementation not in ("auto", "portable"):  # A kernel takes both operands.
        scale = _in_dtype(1, dtype) if scale is None else scale
        shift = _in_dtype(0, dtype) if shift is None else shift
    if implementation in ("auto", "portable") and (exact or scale is None or shift is None):
        return maths.scale_shift(x, scale, shift, shift_first=shift_first)["y"]
    inputs = {"x": x, "scale": scale, "shift": shift}
    return backends.current().run(ScaleAndShift(shift_first), inputs, implementation)["y"]

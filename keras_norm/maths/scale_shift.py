"""Scale and shift."""

from keras_norm.maths import Tensor, Tensors, dtype_of, ops, working_dtype
from keras_norm.maths.reduction import total


def scale_shift(x: Tensor, scale: Tensor, shift: Tensor, *, shift_first: bool) -> Tensors:
    """Either operand may be None. Python's operators, unlike `keras.ops`, never narrow int64."""
    dtype = dtype_of(x)
    y = ops.cast(x, working_dtype(dtype)) if "float" in dtype else x
    if shift is not None and shift_first:
        y = y + shift
    if scale is not None:
        y = y * scale
    if shift is not None and not shift_first:
        y = y + shift
    return {"y": ops.cast(y, dtype)}


def _total_like(operand: Tensor, gradient: Tensor) -> Tensor:
    padded = (1,) * (len(gradient.shape) - len(operand.shape)) + tuple(operand.shape)
    shared = tuple(axis for axis, n in enumerate(padded) if n == 1)
    return ops.reshape(total(gradient, shared), ops.shape(operand))


def scale_shift_gradients(
    dy: Tensor, x: Tensor, scale: Tensor, shift: Tensor, *, shift_first: bool
) -> Tensors:
    dy, wide = ops.cast(dy, scale.dtype), ops.cast(x, scale.dtype)
    dx = dy * scale
    dscale = _total_like(scale, dy * (wide + shift if shift_first else wide))
    dshift = _total_like(shift, dx if shift_first else dy)
    return {"dx": ops.cast(dx, x.dtype), "dscale": dscale, "dshift": dshift}

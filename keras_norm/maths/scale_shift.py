"""Scale and shift."""

from keras import ops

from keras_norm.maths import Tensor, dtype_of, working_dtype


def scale_shift(x: Tensor, scale: Tensor, shift: Tensor, *, shift_first: bool) -> Tensor:
    """Either operand may be None. Python's operators, unlike `keras.ops`, never narrow int64."""
    dtype = dtype_of(x)
    y = ops.cast(x, working_dtype(dtype)) if "float" in dtype else x
    if shift is not None and shift_first:
        y = y + shift
    if scale is not None:
        y = y * scale
    if shift is not None and not shift_first:
        y = y + shift
    return ops.cast(y, dtype)

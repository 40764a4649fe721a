"""`cross_map_norm`."""

from collections.abc import Sequence
from typing import Any

from keras_norm import arguments, axes, backends
from keras_norm.maths import Tensor
from keras_norm.maths.operations import CrossMapNorm
from keras_norm.ops import tensors

MAX_UNCLIPPED_REACH = 1 << 16


def window_axes(axis: Any, window: tuple[int, int], shape: Sequence[Any]) -> axes.Axes:
    """The axes along which `window` slides over an input of `shape`."""
    shape = axes.static_shape(shape)
    if len(shape) < 2:
        raise ValueError(
            f"The input must have rank 2 or more: add a batch axis. Received: input shape {shape}"
        )
    resolved = axes.resolve("axis", axis, shape)
    if not resolved:
        raise arguments.invalid("axis", axis, "at least one axis")
    if max(window) > MAX_UNCLIPPED_REACH and any(shape[a] is None for a in resolved):
        requirement = f"at most {MAX_UNCLIPPED_REACH} to each side along an axis of unknown length"
        raise arguments.invalid("size", window, requirement)
    return resolved


@backends.as_written
def cross_map_norm(
    x: Tensor,
    size: int | Sequence[int] = 5,
    *,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    axis: axes.AxisArgument = -1,
    implementation: str = "auto",
) -> Tensor:
    """Local response normalization: `x * (k + alpha * window_sum(x**2)) ** -beta`.

    Args:
        x: The input, of rank 2 or more.
        size: The window's length, or how many maps it reaches `(before, after)` its centre.
        alpha: The weight of the window's sum, 0 or greater. It is not divided by `size`.
        beta: The exponent.
        k: The offset, greater than 0.
        axis: The axis along which the window slides. Several axes give a box window.
        implementation: `"auto"`, `"portable"`, `"numba"` or `"triton"`.

    Returns:
        A tensor with the shape of `x` and its dtype, or Keras's default float for integers.

    Example:

    >>> keras.ops.convert_to_numpy(cross_map_norm([[1.0, 1.0]], 3, alpha=1.5, beta=1))
    array([[0.25, 0.25]], dtype=float32)
    """
    window = arguments.window(size)
    alpha, beta, k = arguments.cross_map_constants(alpha, beta, k)
    implementation = arguments.implementation(implementation)
    x = tensors.as_tensor("x", x)
    along, dtype = window_axes(axis, window, x.shape), tensors.float_dtype("x", x)
    if tensors.is_symbolic(x):
        options = {"alpha": alpha, "beta": beta, "k": k, "implementation": implementation}
        outputs = [(x.shape, dtype)]
        return tensors.symbolic_call(
            "cross_map_norm", outputs, x=x, size=window, axis=along, **options
        )
    lengths = [axes.static_shape(x.shape)[a] for a in along]
    farthest = max(MAX_UNCLIPPED_REACH if n is None else n for n in lengths)
    window = min(window[0], farthest), min(window[1], farthest)
    operation = CrossMapNorm(along, window, alpha, beta, k)
    return backends.current().run(operation, {"x": tensors.cast(x, dtype)}, implementation)["y"]

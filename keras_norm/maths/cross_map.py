"""Cross-map (local response) normalization."""

from keras_norm.axes import Axes
from keras_norm.maths import Tensor, Tensors, dtype_of, ops, working_dtype
from keras_norm.maths.reduction import pad

_LONGEST_DIRECT_SUM = 9


def _trim(x: Tensor, axis: int, head: int, tail: int) -> Tensor:
    return x[(slice(None),) * axis + (slice(head, -tail or None),)]


def _sliding_sum(padded: Tensor, axis: int, size: int) -> Tensor:
    """Sums of `size` neighbours. Nothing is subtracted, so a huge value stays in its windows."""
    if size <= _LONGEST_DIRECT_SUM:
        sums = _trim(padded, axis, 0, size - 1)
        for shift in range(1, size):
            sums = sums + _trim(padded, axis, shift, size - 1 - shift)
        return sums
    half, odd = divmod(size, 2)
    halves = _sliding_sum(padded, axis, half)
    sums = _trim(halves, axis, 0, half + odd) + _trim(halves, axis, half, odd)
    return sums + _trim(padded, axis, size - 1, 0) if odd else sums


def _window_sum(x: Tensor, axes: Axes, window: tuple[int, int]) -> Tensor:
    for axis in axes:
        before, after = window
        if isinstance(maps := x.shape[axis], int):
            before, after = min(before, max(maps - 1, 0)), min(after, max(maps - 1, 0))
        x = _sliding_sum(pad(x, axis, before, after), axis, before + after + 1)
    return x


def _inverse_power(base: Tensor, beta: float) -> Tensor:
    if beta == 0.75:
        root = ops.rsqrt(base)
        return root * ops.sqrt(root)
    if beta == 0.5:
        return ops.rsqrt(base)
    return 1 / base if beta == 1 else base**-beta


def cross_map_norm(
    x: Tensor, *, axes: Axes, window: tuple[int, int], alpha: float, beta: float, k: float
) -> Tensors:
    wide = ops.cast(x, working_dtype(dtype_of(x)))
    denominator = _window_sum(wide * wide, axes, window) * alpha + k
    return {"y": ops.cast(wide * _inverse_power(denominator, beta), x.dtype)}


def cross_map_norm_gradients(
    dy: Tensor,
    x: Tensor,
    *,
    axes: Axes,
    window: tuple[int, int],
    alpha: float,
    beta: float,
    k: float,
) -> Tensors:
    wide = ops.cast(x, working_dtype(dtype_of(x)))
    denominator = _window_sum(wide * wide, axes, window) * alpha + k
    direct = ops.cast(dy, wide.dtype) * _inverse_power(denominator, beta)
    mirrored = _window_sum(direct * (wide / denominator), axes, (window[1], window[0]))
    return {"dx": ops.cast(direct - wide * mirrored * (2 * alpha * beta), x.dtype)}

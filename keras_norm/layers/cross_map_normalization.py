"""Local response normalization."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_norm import arguments, axes, backends
from keras_norm.layers.base import NormalizationLayer
from keras_norm.maths import Tensor
from keras_norm.ops import cross_map, tensors


@keras.saving.register_keras_serializable("keras_norm")
class CrossMapNormalization(NormalizationLayer):
    """Local response normalization: `y = x * (k + alpha * window_sum(x**2)) ** -beta`.

    The window is clipped at the edges. The input has rank 2 or more, and the output its shape.

    Args:
        size: The window's length: `(size - 1) // 2` maps before the centre and `size // 2` after.
            Or a `(before, after)` pair.
        alpha: The weight of the window's sum, 0 or greater. It is not divided by `size`.
        beta: The exponent.
        k: The offset, greater than 0.
        axis: The axis along which the window slides. Several axes give a box window.
        implementation: `"auto"` for the fastest that can serve each call. `"portable"`, `"numba"`
            and `"triton"` name one, which raises the reason if it cannot.

    Example:

    >>> layer = CrossMapNormalization(size=3, alpha=1.0, beta=1.0)
    >>> keras.ops.convert_to_numpy(layer(keras.ops.ones((1, 3)))).round(2)
    array([[0.33, 0.25, 0.33]], dtype=float32)
    """

    _plain_config = ("size", "alpha", "beta", "k", "axis")

    def __init__(
        self,
        size: int | Sequence[int] = 5,
        *,
        alpha: float = 1e-4,
        beta: float = 0.75,
        k: float = 1.0,
        axis: axes.AxisArgument = -1,
        implementation: str = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(implementation, **kwargs)
        window, plain = arguments.window(size), arguments.unwrap(size)
        self.size = plain if isinstance(plain, int) else window
        self.alpha, self.beta, self.k = arguments.cross_map_constants(alpha, beta, k)
        self.axis = axes.parse("axis", axis)

    def build(self, input_shape: Any) -> None:
        cross_map.window_axes(self.axis, arguments.window(self.size), input_shape)

    @backends.as_written
    def call(self, inputs: Tensor) -> Tensor:
        if not backends.current().is_dense(inputs):
            first = min(axes.resolve("axis", self.axis, inputs.shape))
            return backends.current().over_ragged(self._call_dense, {"inputs": inputs}, first)
        return self._call_dense(inputs)

    def _call_dense(self, inputs: Tensor) -> Tensor:
        outputs = cross_map.cross_map_norm(
            self._floating(inputs),
            self.size,
            alpha=self.alpha,
            beta=self.beta,
            k=self.k,
            axis=self.axis,
            implementation=self.implementation,
        )
        return tensors.cast(outputs, self.compute_dtype)

"""TensorFlow's conventions."""

from typing import Any

from keras_norm import arguments
from keras_norm.layers import CrossMapNormalization
from keras_norm.port.source_axes import SourceAxes


def from_tensorflow(
    depth_radius: int = 5,
    bias: float = 1.0,
    alpha: float = 1.0,
    beta: float = 0.5,
    *,
    axis: int = -1,
    **options: Any,
) -> CrossMapNormalization:
    """The layer that computes `tf.nn.lrn(x, depth_radius, bias, alpha, beta)`.

    Args:
        depth_radius, bias, alpha, beta: As in `tf.nn.lrn`, with its defaults.
        axis: The channels' axis in the Keras input.
        **options: For the layer, such as `name` and `dtype`.

    Returns:
        A `CrossMapNormalization`.

    Example:

    >>> layer = from_tensorflow(depth_radius=2, alpha=2e-5)
    >>> layer.size, layer.alpha
    (5, 2e-05)
    """
    radius = arguments.unwrap(depth_radius)
    if not (arguments.is_integer(radius) and radius >= 0):
        raise arguments.invalid("depth_radius", depth_radius, "an integer, 0 or greater")
    k = arguments.number("bias", bias, "a finite number greater than 0", lambda v: v > 0)
    return CrossMapNormalization(
        2 * radius + 1, alpha=alpha, beta=beta, k=k, axis=SourceAxes(axis, None).axis, **options
    )

"""What a norm or `ScaleShift` computes at inference, and layers that do just that."""

from typing import Any, NamedTuple

import keras
import numpy as np

from keras_norm import axes
from keras_norm.layers import ScaleShift
from keras_norm.models.compat import reduced_axes
from keras_norm.models.graph import Call
from keras_norm.models.layers import policy_of, wide

# Multiplying before centring loses as many bits as the mean has beyond the output. These limits
# keep the loss under 2e-5 of the output in float32, and within two bits in 16.
MOST_CANCELLATION = 256
_MOST_CANCELLATION_IN_16_BITS = 4


class Affine(NamedTuple):
    """`y = scale * (x - centre) + shift`, in float64 arrays of the rank of `x`."""

    scale: np.ndarray
    centre: np.ndarray
    shift: np.ndarray
    magnitude: float  # Of the outputs.

    def cancels_in(self, dtype: str) -> bool:
        """Whether scaling before centring would lose too much in `dtype`."""
        return self.cancels(_MOST_CANCELLATION_IN_16_BITS if "16" in dtype else MOST_CANCELLATION)

    def cancels(self, limit: float, bias: Any = 0) -> bool:
        """Whether `scale * (x - bias)` is more than `limit` times as large as the result."""
        return bool(np.abs(self.scale * (self.centre - bias)).max() > limit * self.magnitude)


def varying(*arrays: np.ndarray) -> axes.Axes:
    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    return tuple(axis for axis, n in enumerate(shape) if n != 1)


def _spread(value: Any, kept: axes.Axes, rank: int) -> np.ndarray:
    return np.expand_dims(wide(value), axes.complement(kept, rank))


def of_norm(norm: keras.Layer, rank: int) -> Affine:
    kept = axes.complement(reduced_axes(norm), rank)
    mean, variance = (_spread(w, kept, rank) for w in (norm.moving_mean, norm.moving_variance))
    gamma = _spread(norm.gamma, kept, rank) if norm.scale else np.ones_like(mean)
    beta = _spread(norm.beta, kept, rank) if norm.center else np.zeros_like(mean)
    with np.errstate(all="ignore"):
        scale = gamma / np.sqrt(variance + norm.epsilon)
    return Affine(scale, mean, beta, float((np.abs(gamma) + np.abs(beta)).max()))


def of_scale_shift(call: Call) -> Affine:
    """The operands must be learned or numbers."""
    layer, shape = call.operation, call.input.shape

    def operand(name: str, weight: Any, axis: Any, absent: float) -> np.ndarray:
        if weight is not None:
            return _spread(weight, axes.resolve(name, axis, shape), len(shape))
        value = call.arguments.get(name)
        value = getattr(layer, name) if value is None else value
        return np.full([1] * len(shape), absent if value is False else value, np.float64)

    scale = operand("scale", layer.gamma, layer.axis, 1)
    shift = operand("shift", layer.beta, layer.shift_axis, 0)
    zero = np.zeros_like(shift)
    # The outputs' size is not known. The scale is right for inputs that vary by about 1.
    magnitude = float(np.abs(scale).max())
    if layer.shift_first:
        return Affine(scale, -shift, zero, magnitude)
    return Affine(scale, zero, shift, magnitude)


def fits(dtype: str, *arrays: np.ndarray) -> bool:
    """Whether the values stay finite in `dtype`."""
    largest = np.finfo("float32" if dtype == "bfloat16" else dtype).max
    return all(np.abs(array).max() <= float(largest) for array in arrays)


def as_layers(
    affine: Affine, norm: keras.Layer, shape: axes.Shape, name: str
) -> list[ScaleShift] | None:
    """Built layers that stand in for `norm`, or None if their weights would overflow."""
    kept = tuple(a for a in axes.complement(reduced_axes(norm), len(shape)) if a)

    def layer(name: str, dtype: Any, **weights: np.ndarray) -> ScaleShift:
        made = ScaleShift(
            kept, scale="scale" in weights, name=name, dtype=dtype, trainable=norm.trainable
        )
        made.build(shape)
        for variable, value in zip(made.weights, weights.values(), strict=True):
            variable.assign(value.reshape(variable.shape))
        return made

    narrow = "16" in norm.variable_dtype
    layers, shift = [], affine.shift - affine.scale * affine.centre
    if affine.cancels_in(norm.variable_dtype):
        dtype = "float32" if narrow else norm.variable_dtype
        layers, shift = [layer(f"{norm.name}_centre", dtype, shift=-affine.centre)], affine.shift
    if not fits(norm.variable_dtype, affine.scale, shift):
        return None
    return [*layers, layer(name, policy_of(norm), scale=affine.scale, shift=shift)]

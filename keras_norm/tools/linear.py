"""The Dense, EinsumDense and convolution layers, as weights that can absorb a scale and shift."""

from typing import Any

import keras
import numpy as np
from keras import layers

from keras_norm import axes
from keras_norm.models.graph import Call
from keras_norm.models.layers import activation_of, wide
from keras_norm.tools import affine, copying
from keras_norm.tools.affine import Affine

_TRANSPOSED = (layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose)
_DEPTHWISE = (layers.DepthwiseConv1D, layers.DepthwiseConv2D)
_SEPARABLE = (layers.SeparableConv1D, layers.SeparableConv2D)
_ORDINARY = (layers.Conv1D, layers.Conv2D, layers.Conv3D, layers.Dense, layers.EinsumDense)
TYPES = (*_ORDINARY, *_TRANSPOSED, *_DEPTHWISE, *_SEPARABLE)


def _last_kernel(layer: keras.Layer) -> keras.Variable:
    return layer.pointwise_kernel if isinstance(layer, _SEPARABLE) else layer.kernel


class Linear:
    """One call of a layer of `TYPES`, with the kernel and bias that it will have, in float64.

    The bias has the rank of the output.
    """

    def __init__(self, call: Call) -> None:
        layer = self.layer = call.operation
        self.call, self.rank = call, len(call.outputs[0].shape)
        self.activation, self.activity_regularizer = activation_of(layer), None
        self.kernel = wide(_last_kernel(layer))
        bias = np.zeros(()) if layer.bias is None else wide(layer.bias)
        # The output axes that the bias may vary along, and the kernel's axis for those of a scale.
        self._letters: dict[int, str] = {}
        if isinstance(layer, layers.EinsumDense):
            operands, output = layer.equation.split("->")
            named, kernel = output.strip("."), operands.split(",")[1]
            first = self.rank - len(named) if output.startswith("...") else 0
            self._letters = {a: letter for a, letter in enumerate(named, first) if a}
            self._bias_axes = set(self._letters)
            self._kernel_axes = {a: kernel.find(c) for a, c in self._letters.items() if c in kernel}
            self.bias = bias.reshape((1,) * (self.rank - bias.ndim) + bias.shape)
            return
        channels_first = getattr(layer, "data_format", None) == "channels_first"
        channels = 1 if channels_first else self.rank - 1
        if isinstance(layer, _DEPTHWISE):  # Its last two axes together are the output's channels.
            self.kernel = self.kernel.reshape(*self.kernel.shape[:-2], -1)
        self._bias_axes = {channels}
        self._kernel_axes = {channels: -2 if isinstance(layer, _TRANSPOSED) else -1}
        self.bias = bias.reshape([-1 if axis == channels else 1 for axis in range(self.rank)])

    def absorb(self, step: Affine) -> str | None:
        """Take `step` into the weights, or leave them as they are and say why."""
        name, scaled = self.layer.name, affine.varying(step.scale)
        shifted = affine.varying(step.centre, step.shift)
        if not (set(scaled) <= set(self._kernel_axes) and set(shifted) <= self._bias_axes):
            return f"it varies along another axis than the features of '{name}'"
        if any(step.cancels(affine.MOST_CANCELLATION, bias) for bias in (0, self.bias)):
            return f"its mean is so large that '{name}' would lose accuracy"
        scale = step.scale.squeeze(axes.complement(scaled, self.rank))
        scale = scale.reshape(scale.shape + (1,) * (self.kernel.ndim - scale.ndim))
        scale = np.moveaxis(scale, range(len(scaled)), [self._kernel_axes[a] for a in scaled])
        kernel, bias = self.kernel * scale, step.scale * (self.bias - step.centre) + step.shift
        if not affine.fits(self.layer.compute_dtype, kernel, bias):
            return f"the weights of '{name}' would overflow {self.layer.compute_dtype}"
        self.kernel, self.bias = kernel, bias
        return None

    def _bias_config(self) -> dict[str, Any]:
        if not isinstance(self.layer, layers.EinsumDense):
            return {"use_bias": True}
        needed = [self._letters[axis] for axis in affine.varying(self.bias)]
        letters = {*(self.layer.bias_axes or ""), *needed}
        return {"bias_axes": "".join(sorted(letters)) or self._letters[max(self._kernel_axes)]}

    def build(self) -> keras.Layer:
        layer = copying.from_config(
            self.layer,
            activation=self.activation,
            activity_regularizer=self.activity_regularizer,
            **self._bias_config(),
        )
        layer.build(self.call.input.shape)
        for weight, source in zip(layer.weights, self.layer.weights, strict=False):
            if weight is not layer.bias:
                copying.assign(weight, source)
        kernel, shape = _last_kernel(layer), tuple(layer.bias.shape)
        kernel.assign(self.kernel.reshape(kernel.shape))
        bias = self.bias.reshape(self.bias.shape[-len(shape) :] if self._letters else -1)
        layer.bias.assign(np.broadcast_to(bias, shape).copy())
        if self.layer.bias is not None:
            layer.bias.trainable = self.layer.bias.trainable
        return layer

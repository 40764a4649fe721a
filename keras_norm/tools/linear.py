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
from keras_norm.tools.cloning import Cloner

TRANSPOSED = (layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose)
_DEPTHWISE = (layers.DepthwiseConv1D, layers.DepthwiseConv2D)
_SEPARABLE = (layers.SeparableConv1D, layers.SeparableConv2D)
_ORDINARY = (layers.Conv1D, layers.Conv2D, layers.Conv3D, layers.Dense, layers.EinsumDense)
TYPES = (*_ORDINARY, *TRANSPOSED, *_DEPTHWISE, *_SEPARABLE)


def _last_kernel(layer: keras.Layer) -> keras.Variable:
    return layer.pointwise_kernel if isinstance(layer, _SEPARABLE) else layer.kernel


def reads_zeros(layer: keras.Layer) -> bool:
    """Whether some outputs sum over fewer inputs than others."""
    if isinstance(layer, TRANSPOSED):
        return max(*layer.kernel_size, *layer.strides) > 1 or any(layer.output_padding or ())
    return getattr(layer, "padding", "valid") != "valid" and max(layer.kernel_size) > 1


def _letters(subscripts: str, rank: int) -> dict[int, str]:
    """The letter of each axis that an operand of an equation names, apart from the batch axis."""
    named = subscripts.strip(".")
    first = rank - len(named) if subscripts.startswith("...") else 0
    return {axis: letter for axis, letter in enumerate(named, first) if axis}


class Linear:
    """One call of a layer of `TYPES`, with the kernel and bias that it will have, in float64.

    The bias has the rank of the output.
    """

    def __init__(self, call: Call) -> None:
        layer = self.layer = call.operation
        self.call, self.rank = call, len(call.outputs[0].shape)
        self.activation = activation_of(layer)
        self.activity_regularizer = layer.activity_regularizer
        self.kernel = wide(_last_kernel(layer))
        self.depthwise = wide(layer.depthwise_kernel) if isinstance(layer, _SEPARABLE) else None
        bias = np.zeros(()) if layer.bias is None else wide(layer.bias)
        # The output axes that the bias may vary along, and the kernel's axis for those of a scale.
        self._letters: dict[int, str] = {}
        if isinstance(layer, layers.EinsumDense):
            operands, output = layer.equation.split("->")
            self._letters, kernel = _letters(output, self.rank), operands.split(",")[1]
            self._bias_axes = set(self._letters)
            self._kernel_axes = {a: kernel.find(c) for a, c in self._letters.items() if c in kernel}
            self.bias = bias.reshape((1,) * (self.rank - bias.ndim) + bias.shape)
            return
        channels_first = getattr(layer, "data_format", None) == "channels_first"
        channels = 1 if channels_first else self.rank - 1
        self._channels = channels
        if isinstance(layer, _DEPTHWISE):  # Its last two axes together are the output's channels.
            self.kernel = self.kernel.reshape(*self.kernel.shape[:-2], -1)
        self._bias_axes = {channels}
        self._kernel_axes = {channels: -2 if isinstance(layer, TRANSPOSED) else -1}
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
        return self._take(kernel, bias, self.depthwise)

    def absorb_before(self, step: Affine) -> str | None:
        """Likewise for a step that is applied to the layer's input."""
        name, shift = self.layer.name, step.shift - step.scale * step.centre
        if step.cancels_in(self.layer.compute_dtype):
            return f"its mean is so large that '{name}' would lose accuracy"
        if isinstance(self.layer, layers.EinsumDense):
            return self._absorb_before_einsum(step.scale, shift)
        if not set(affine.varying(step.scale, shift)) <= {self._channels}:
            return f"it varies along another axis than the input features of '{name}'"
        if shift.any() and reads_zeros(self.layer):
            return f"'{name}' pads with zeros, which its shift does not reach"
        width = self.call.input.shape[self._channels]
        scale, shift = (np.broadcast_to(part.ravel(), width) for part in (step.scale, shift))
        first = self.kernel if self.depthwise is None else self.depthwise
        shifts = first * self._along_inputs(shift, first)
        first = first * self._along_inputs(scale, first)
        if self.depthwise is None:
            kernel, depthwise = first, None
            outputs = shifts.ndim - (2 if isinstance(self.layer, TRANSPOSED) else 1)
            offset = shifts.sum(axes.complement((outputs,), shifts.ndim))
        else:
            kernel, depthwise = self.kernel, first
            between = shifts.reshape(-1, kernel.shape[-2]).sum(0)
            offset = between @ kernel.reshape(kernel.shape[-2:])
        offset = np.expand_dims(offset, axes.complement((self._channels,), self.rank))
        return self._take(kernel, self.bias + offset, depthwise)

    def _along_inputs(self, values: np.ndarray, kernel: np.ndarray) -> np.ndarray:
        """One value for each input channel, arranged to multiply the kernel that reads it."""
        if isinstance(self.layer, TRANSPOSED):
            return values
        if isinstance(self.layer, _DEPTHWISE):
            return values.repeat(self.layer.depth_multiplier)
        groups = getattr(self.layer, "groups", 1)
        return values.reshape(groups, -1).T.repeat(kernel.shape[-1] // groups, axis=1)

    def _absorb_before_einsum(self, scale: np.ndarray, shift: np.ndarray) -> str | None:
        inputs, kernel = self.layer.equation.split("->")[0].split(",")
        letters, output = _letters(inputs, scale.ndim), "".join(self._letters.values())
        varying = [letters.get(axis, "?") for axis in affine.varying(scale, shift)]
        # An axis that is summed over without the kernel would count the shift many times.
        if not set(varying) <= set(kernel) or not set(letters.values()) <= {*kernel, *output}:
            return f"it varies along another axis than the input features of '{self.layer.name}'"
        scale, shift = (
            np.einsum(f"{''.join(varying)},{kernel}->{kernel}", part.squeeze(), self.kernel)
            for part in np.broadcast_arrays(scale, shift)
        )
        kept = "".join(self._letters[axis] for axis in self._kernel_axes)
        lacking = axes.complement(tuple(self._kernel_axes), self.rank)
        offset = np.expand_dims(np.einsum(f"{kernel}->{kept}", shift), lacking)
        return self._take(scale, self.bias + offset, None)

    def _take(self, kernel: np.ndarray, bias: np.ndarray, depthwise: Any) -> str | None:
        dtype = self.layer.compute_dtype
        if not affine.fits(dtype, *(w for w in (kernel, bias, depthwise) if w is not None)):
            return f"the weights of '{self.layer.name}' would overflow {dtype}"
        self.kernel, self.bias, self.depthwise = kernel, bias, depthwise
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
            activation=Cloner()(self.activation),  # It may be a layer, such as PReLU.
            activity_regularizer=self.activity_regularizer,
            **self._bias_config(),
        )
        layer.build(self.call.input.shape)
        for weight, source in zip(layer.weights, self.layer.weights, strict=False):
            if weight is not layer.bias:
                copying.assign(weight, source)
        kernel, shape = _last_kernel(layer), tuple(layer.bias.shape)
        kernel.assign(self.kernel.reshape(kernel.shape))
        if self.depthwise is not None:
            layer.depthwise_kernel.assign(self.depthwise)
        bias = self.bias.reshape(self.bias.shape[-len(shape) :] if self._letters else -1)
        layer.bias.assign(np.broadcast_to(bias, shape).copy())
        if self.layer.bias is not None:
            copying.copy_settings(layer.bias, self.layer.bias)
        return layer

"""Rules for dense layers and convolutions, where channels begin and end."""

import math
import re
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from keras_norm.models.layers import activation_of, wide
from keras_norm.tools.linear import TRANSPOSED, reads_zeros
from keras_norm.tools.pruning import values
from keras_norm.tools.pruning.channels import Cost, Flow, NotFollowed, Registry, Visit
from keras_norm.tools.pruning.elementwise import activate
from keras_norm.tools.pruning.kinds import kind_of
from keras_norm.tools.pruning.layout import channel_axis

KINDS = r"Dense|EinsumDense|Conv\dD(Transpose)?|(Depthwise|Separable)Conv\dD"
# An EinsumDense that acts as a Dense.
_LAST_AXIS = re.compile(r"([\w.]+)(\w),\2(\w)->\1\3")


def multiply_adds(visit: Visit) -> list[float]:
    """For one example. A separable convolution has a count for each of its two kernels."""
    layer, outputs = visit.call.operation, math.prod(visit.output_shape)
    if hasattr(layer, "pointwise_kernel"):
        kernels = layer.depthwise_kernel, layer.pointwise_kernel
        return [outputs / layer.filters * math.prod(kernel.shape) for kernel in kernels]
    shape = tuple(layer.kernel.shape)
    if isinstance(layer, TRANSPOSED):
        return [math.prod(visit.input_shape) * math.prod(shape[:-1])]
    if isinstance(layer, layers.EinsumDense):
        _, letters, output = re.split(",|->", layer.equation)
        summed = [size for size, letter in zip(shape, letters, strict=True) if letter not in output]
        return [outputs * math.prod(summed)]
    return [outputs * math.prod(shape[: -2 if hasattr(layer, "depth_multiplier") else -1])]


def _depthwise(layer: keras.Layer, kernel: keras.Variable, flow: Flow) -> Flow:
    """Each channel stays itself, once for each of its filters."""
    taps = wide(kernel).reshape(math.prod(kernel.shape[:-2]), -1)
    source = np.arange(taps.shape[1]) // (taps.shape[1] // len(flow.ids))
    known = flow.values[:, source]
    known = values.zero_padded(known) if reads_zeros(layer) else known
    result, mean = known * taps.sum(0), known[values.SAMPLES].mean(0)
    spread = (known[values.SAMPLES] - mean) * np.linalg.norm(taps, axis=0)
    result[values.SAMPLES] = mean * taps.sum(0) + spread
    return Flow(flow.axis, flow.ids[source], result)


class Product:
    """A kernel that makes new channels from all that it reads, or from a group of them.

    Attributes:
        reads: What it reads in each of its calls.
        makes: The new channels.
        carries_means: Whether a bias that it has takes in the estimated mean of each removed input.
    """

    def __init__(self, registry: Registry, visit: Visit, axis: int) -> None:
        layer = self.layer = visit.call.operation
        self.name, self.groups = visit.name, getattr(layer, "groups", 1)
        self._attribute = "pointwise_kernel" if hasattr(layer, "pointwise_kernel") else "kernel"
        self._reads_zeros = self._attribute == "kernel" and reads_zeros(layer)
        self.reads: list[Flow] = []
        self.carries_means = False
        self.makes = registry.new(axis, visit.call.outputs[0].shape[axis])
        registry.changes[layer].config = self._config
        registry.changes[layer].weights = self._weights

    def kernel(self) -> np.ndarray:
        """With the axes (position, input within its group, group, output within its group)."""
        kernel = ops.convert_to_numpy(getattr(self.layer, self._attribute))
        kernel = kernel.astype(np.float64 if kernel.dtype == np.float64 else np.float32, copy=False)
        kernel = kernel.swapaxes(-1, -2) if isinstance(self.layer, TRANSPOSED) else kernel
        return kernel.reshape(-1, kernel.shape[-2], self.groups, kernel.shape[-1] // self.groups)

    def _response(self, kernel: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        """The mean output of `kernel`, away from the borders, for constant inputs."""
        total = np.einsum("gi,igo->go", inputs.reshape(self.groups, -1), kernel.sum(0)).ravel()
        return total / math.prod(self.layer.strides if isinstance(self.layer, TRANSPOSED) else ())

    def apply(self, flow: Flow, rng: np.random.Generator) -> Flow:
        """The outputs of one call, with the mean and variance that independent inputs give."""
        self.reads.append(flow)
        kernel, samples = self.kernel(), flow.values[values.SAMPLES]
        known = values.varying(len(self.makes.ids), rng)
        with np.errstate(all="ignore"):
            known[values.SAMPLES] *= np.sqrt(self._response(kernel**2, samples.var(0)))
            known[values.SAMPLES] += self._response(kernel, samples.mean(0))
        known[values.SAMPLES] += 0 if self.layer.bias is None else wide(self.layer.bias)
        return self.makes._replace(values=known)

    def is_replaceable(self) -> np.ndarray:
        """Which of its inputs a change of its bias can replace exactly."""
        constants = np.stack([flow.values[values.CONSTANT] for flow in self.reads])
        return (constants == (0 if self._reads_zeros else constants[0])).all(0)

    def _carried(self, kept: np.ndarray) -> np.ndarray:
        """What the removed inputs add to each output that is kept, away from the borders."""
        has_means = self.carries_means and self.layer.bias is not None
        rows = values.SAMPLES if has_means else [values.REMOVED]
        removed = np.mean([flow.values[rows] for flow in self.reads], axis=(0, 1))
        removed = np.where(kept[self.reads[0].ids], 0, removed)
        if not removed.any():
            return np.zeros(())
        return np.nan_to_num(self._response(self.kernel(), removed)[kept[self.makes.ids]])

    def _config(self, kept: np.ndarray) -> dict[str, Any]:
        layer, width = self.layer, int(kept[self.makes.ids].sum())
        needs_bias = layer.bias is None and self._carried(kept).any()
        if isinstance(layer, layers.EinsumDense):
            bias = {"bias_axes": layer.equation[-1]} if needs_bias else {}
            return {"output_shape": (*layer.partial_output_shape[:-1], width), **bias}
        bias = {"use_bias": True} if needs_bias else {}
        return {"units" if isinstance(layer, layers.Dense) else "filters": width, **bias}

    def _weights(self, kept: np.ndarray) -> dict[str, np.ndarray]:
        inputs, outputs = (
            kept[flow.ids].reshape(self.groups, -1) for flow in (self.reads[0], self.makes)
        )
        whole = self.kernel()
        parts = [whole[:, inputs[g], g][..., outputs[g]] for g in range(self.groups)]
        kernel = np.concatenate(parts, axis=-1)
        kernel = kernel.swapaxes(-1, -2) if isinstance(self.layer, TRANSPOSED) else kernel
        positions = getattr(self.layer, self._attribute).shape[:-2]
        weights = {self._attribute: kernel.reshape(*positions, *kernel.shape[1:])}
        carried = self._carried(kept)
        if self.layer.bias is not None:
            weights["bias"] = wide(self.layer.bias)[outputs.ravel()] + carried
        elif carried.any():
            weights["bias"] = carried
        return weights


def _check(layer: keras.Layer) -> None:
    if layer.quantization_mode is not None:
        raise NotFollowed("is quantized")
    if getattr(layer, "lora_enabled", False):
        raise NotFollowed("has LoRA")
    if isinstance(layer, layers.EinsumDense):
        if not _LAST_AXIS.fullmatch(layer.equation):
            raise NotFollowed("has an equation that is not a dense layer's")
        if layer.bias_axes not in (None, layer.equation[-1]):
            raise NotFollowed("has a bias along several axes")


def _per_channel(registry: Registry, visit: Visit, flow: Flow) -> Flow:
    """A depthwise convolution, or a grouped one with a group for each channel."""
    layer, inputs = visit.call.operation, flow.ids
    change, flow = registry.changes[layer], _depthwise(layer, layer.kernel, flow)
    if kind_of(layer).startswith("Depthwise"):
        change.cuts[id(layer.kernel), -2] = inputs
    else:
        change.cuts[id(layer.kernel), -1] = flow.ids
        widths = {"groups": inputs, "filters": flow.ids}
        change.config = lambda kept: {key: int(kept[ids].sum()) for key, ids in widths.items()}
    if layer.bias is None:
        return flow
    change.cuts[id(layer.bias), 0] = flow.ids
    return flow._replace(values=flow.values + wide(layer.bias))


def follow(registry: Registry, visit: Visit, products: dict[keras.Layer, Product]) -> Flow:
    """The rule for all of `KINDS`. It adds the call's cost, and its kernel to `products`."""
    layer, shape = visit.call.operation, visit.call.input.shape
    _check(layer)
    axis, counts = channel_axis(layer, len(shape)), multiply_adds(visit)
    flow = registry.along(visit.flow(), axis, visit.input_shape[axis], visit.name)
    registry.share(layer, flow, visit.name)
    groups = getattr(layer, "groups", 1)
    if kind_of(layer).startswith("Depthwise") or 1 < groups == len(flow.ids):
        costs, result = [Cost(counts[0], (flow.ids,))], _per_channel(registry, visit, flow)
    else:
        if layer not in products:
            products[layer] = Product(registry, visit, axis)
        costs = [Cost(counts[-1], (flow.ids, products[layer].makes.ids))]
        if hasattr(layer, "pointwise_kernel"):
            costs.append(Cost(counts[0], (flow.ids,)))
            registry.changes[layer].cuts[id(layer.depthwise_kernel), -2] = flow.ids
            flow = _depthwise(layer, layer.depthwise_kernel, flow)
        result = products[layer].apply(flow, registry.rng)
        if groups > 1:
            registry.balanced[layer, "inputs"] = flow.ids.reshape(groups, -1)
            registry.balanced[layer, "outputs"] = result.ids.reshape(groups, -1)
    registry.outputs[layer] = result.ids
    registry.costs += costs
    try:
        return activate(registry, visit, result, activation_of(layer))
    except NotFollowed as problem:  # Its inputs can still go.
        registry.keep(result.ids, f"they reach '{visit.name}', which {problem}")
        return result

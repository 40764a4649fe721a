"""Rules for batch norms and `ScaleShift`."""

import keras
import numpy as np

from keras_norm import axes
from keras_norm.layers import ScaleShift
from keras_norm.layers.warmup import Warmup
from keras_norm.models import compat
from keras_norm.models.compat import reduced_axes
from keras_norm.models.layers import activation_of, wide
from keras_norm.tools.pruning import values
from keras_norm.tools.pruning.channels import Flow, NotFollowed, Registry, Visit
from keras_norm.tools.pruning.elementwise import activate, broadcast, is_array, per_channel


def gamma_and_beta(norm: keras.Layer) -> tuple[np.ndarray, np.ndarray]:
    ones = np.ones(norm.moving_mean.shape)
    return wide(norm.gamma) if norm.scale else ones, wide(norm.beta) if norm.center else 0 * ones


def _normalized(
    registry: Registry, norm: keras.Layer, known: np.ndarray, in_training: bool
) -> np.ndarray:
    (gamma, beta), variance = gamma_and_beta(norm), wide(norm.moving_variance)
    with np.errstate(all="ignore"):
        scale = gamma / np.sqrt(variance + norm.epsilon)
        result = values.varying(len(gamma), registry.rng) * scale * np.sqrt(variance) + beta
        centred = known[values.CONSTANT] - wide(norm.moving_mean)
        constant = np.where(gamma == 0, 0, centred * (0 if in_training else scale)) + beta
    result[values.REMOVED] = 0
    return np.where(np.isnan(constant), result, constant)


def _cut(registry: Registry, norm: keras.Layer, ids: np.ndarray) -> None:
    cuts, others = registry.changes[norm].cuts, getattr(activation_of(norm), "weights", ())
    for weight in norm.weights:
        if tuple(weight.shape) == ids.shape and not any(weight is other for other in others):
            cuts[id(weight), 0] = ids
    for layer in compat.sublayers(norm):
        if isinstance(layer, Warmup):  # The means, the variances, and a rate that always stays.
            cuts[id(layer.last_written), 0] = np.concatenate([ids, ids, registry.new(-1, 1).ids])


def norm(registry: Registry, visit: Visit, in_training: bool = False) -> Flow:
    call = visit.call
    layer, rank = call.operation, len(call.input.shape)
    kept = axes.complement(reduced_axes(layer), rank)
    if len(kept) != 1 or kept == (0,):
        raise NotFollowed("does not normalize along a single axis of channels")
    axis = kept[0] - rank
    flow = registry.along(visit.flow(), axis, layer.moving_mean.shape[0], visit.name)
    registry.share(layer, flow, visit.name)
    registry.norms[layer] = registry.outputs[layer] = flow.ids
    mask = call.arguments.get("mask")
    if mask is not None and len(mask.shape) > kept[0] and mask.shape[kept[0]] != 1:
        registry.keep(flow.ids, f"'{visit.name}' has a mask that may differ by channel")
    _cut(registry, layer, flow.ids)
    flow = flow._replace(values=_normalized(registry, layer, flow.values, in_training))
    if (residual := call.arguments.get("residual")) is not None:
        flows = [flow, visit.flows.get(id(residual), Flow())]
        flow, known = broadcast(registry, visit, [call.input, residual], flows)
        flow = flow._replace(values=values.combine(np.add, known))
    return activate(registry, visit, flow, activation_of(layer))


def scale_shift(registry: Registry, visit: Visit) -> Flow:
    call = visit.call
    layer: ScaleShift = call.operation
    given = {name: call.arguments.get(name) for name in ("scale", "shift")}
    tensors = {name: value for name, value in given.items() if is_array(value)}
    flow, known = broadcast(registry, visit, [call.input, *tensors.values()])
    if layer.weights:
        registry.share(layer, flow, visit.name)
    if (axis := flow.axis) is None:
        return flow
    operands = dict(zip(tensors, known[1:], strict=True))
    rank = len(call.input.shape)
    for name, weight, along, absent in (
        ("scale", layer.gamma, layer.axis, 1),
        ("shift", layer.beta, layer.shift_axis, 0),
    ):
        if name in operands:
            continue
        if weight is None:
            number = getattr(layer, name) if given[name] is None else given[name]
            operand = np.array(absent if number is False else number, np.float64)
        else:
            varying = axes.resolve(name, along, call.input.shape)
            operand = np.expand_dims(wide(weight), axes.complement(varying, rank))
            if axis + rank in varying:
                registry.changes[layer].cuts[id(weight), varying.index(axis + rank)] = flow.ids
        mean, uneven = per_channel(operand, axis)
        operands[name] = values.unless(np.tile(mean, (len(flow.values), 1)), uneven)
    result = known[0]
    for name in ("shift", "scale") if layer.shift_first else ("scale", "shift"):
        is_product = name == "scale"
        function = np.multiply if is_product else np.add
        result = values.combine(function, [result, operands[name]], is_product)
    return flow._replace(values=result)

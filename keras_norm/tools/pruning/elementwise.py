"""Rules for activations, and for the sums and products that tie channels together."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_norm.models.layers import activation_of, wide
from keras_norm.tools.pruning import values
from keras_norm.tools.pruning.channels import Flow, NotFollowed, Registry, Visit
from keras_norm.tools.pruning.kinds import kind_of

_FUNCTIONS = """
    celu elu exponential gelu hard_shrink hard_sigmoid hard_silu hard_tanh leaky_relu linear
    log_sigmoid mish relu relu6 selu sigmoid silu soft_shrink softplus softsign sparse_plus
    sparse_sigmoid squareplus tanh tanh_shrink threshold
"""
_ACTIVATIONS = [
    getattr(module, name)
    for module in (keras.activations, ops)
    for name in _FUNCTIONS.split()
    if hasattr(module, name)
]
ACTIVATION_LAYERS = "Activation|ReLU|LeakyReLU|ELU|PReLU"
OPERATIONS = (
    "Rescaling|ops.(Add|Subtract|Multiply|Divide|TrueDivide|Maximum|Minimum|Power|Negative|Abs"
    "|Absolute|Square|Sqrt|Exp|Erf|Clip|Cast|StopGradient|ReLU|Relu6?|LeakyRelu|Elu|Selu|Celu|Gelu"
    "|Mish|(Hard)?(Silu|Tanh)|(Hard|Log|Sparse)?Sigmoid|Softplus|Softsign|Squareplus|SparsePlus"
    "|(Soft|Hard|Tanh)Shrink|Threshold)"
)
MERGES: dict[str, Callable[..., np.ndarray]] = {
    "Add": lambda *xs: np.sum(xs, axis=0),
    "Subtract": np.subtract,
    "Multiply": lambda *xs: np.prod(xs, axis=0),
    "Average": lambda *xs: np.mean(xs, axis=0),
    "Maximum": lambda *xs: np.max(xs, axis=0),
    "Minimum": lambda *xs: np.min(xs, axis=0),
}


def _tensor(array: np.ndarray, visit: Visit) -> Any:
    is_double = visit.call.outputs[0].dtype == "float64"
    return ops.convert_to_tensor(array.astype("float64" if is_double else "float32"))


def is_array(value: Any) -> bool:
    """Whether a call's argument is more than a fixed number."""
    return isinstance(value, keras.KerasTensor) or len(getattr(value, "shape", ())) > 0


def per_channel(weight: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """The mean in each channel of a weight that broadcasts, and whether it varies within it."""
    weight = weight.reshape((1,) * (-axis - weight.ndim) + weight.shape)
    columns = np.moveaxis(weight, axis, -1).reshape(-1, weight.shape[axis])
    return columns.mean(0), np.ptp(columns, axis=0) > 0


def activate(registry: Registry, visit: Visit, flow: Flow, activation: Any) -> Flow:
    """`flow` after a function or layer that the visited layer is, or applies last."""
    if activation is None or flow.axis is None:
        return flow
    kind = kind_of(activation) if isinstance(activation, keras.Layer) else None
    if kind == "Activation":
        return activate(registry, visit, flow, activation_of(activation))
    if kind == "PReLU" and not activation.built:  # Inside a layer, until the model first runs.
        known = values.unless(flow.values, flow.values[values.CONSTANT] < 0)
        return flow._replace(values=np.maximum(known, 0))
    if kind == "PReLU":
        alpha = wide(activation.alpha)
        slope, uneven = per_channel(alpha, flow.axis)
        if len(slope) > 1:
            registry.changes[visit.call.operation].cuts[id(activation.alpha), flow.axis] = flow.ids
        known = values.unless(flow.values, uneven & (flow.values[values.CONSTANT] < 0))
        return flow._replace(values=np.where(known < 0, slope * known, known))
    if kind in ("ReLU", "LeakyReLU", "ELU"):
        function = activation.call
    elif any(activation is known for known in _ACTIVATIONS):
        function = activation
    else:
        name = getattr(activation, "__name__", type(activation).__name__)
        raise NotFollowed(f"has an activation, {name}, that may mix channels")
    result = values.combine(lambda x: wide(function(_tensor(x, visit))), [flow.values])
    return flow._replace(values=result)


def activation_layer(registry: Registry, visit: Visit) -> Flow:
    layer = visit.call.operation
    if layer.weights:
        registry.share(layer, visit.flow(), visit.name)
    return activate(registry, visit, visit.flow(), layer)


def broadcast(
    registry: Registry, visit: Visit, operands: Sequence[Any], flows: Sequence[Flow] | None = None
) -> tuple[Flow, list[np.ndarray]]:
    """Tie the channels of tensors and arrays that broadcast together.

    Returns:
        The result's channels, and the values of each operand.
    """
    flows = flows or [visit.flows.get(id(operand), Flow()) for operand in operands]
    shapes = [tuple(operand.shape) for operand in operands]
    widest = max(flows, key=lambda flow: (len(flow.ids), bool(flow.why)))
    if widest.axis is None:
        return widest, []
    axis, known = widest.axis, []
    for flow, shape in zip(flows, shapes, strict=True):
        if len(shape) < -axis or (shape[axis] == 1 and flow is not widest):
            registry.keep(flow.ids, f"'{visit.name}' broadcasts them")
            known.append(values.varying(1, registry.rng))
        elif shape[axis] not in (None, len(widest.ids)):
            raise NotFollowed("broadcasts them")
        elif flow.axis is None and not flow.why:
            raise NotFollowed("has a constant for each channel")
        else:
            flow = registry.along(flow, axis, len(widest.ids), visit.name)
            registry.ties.append((widest.ids, flow.ids))
            known.append(flow.values)
    return widest, known


def merge(registry: Registry, visit: Visit) -> Flow:
    layer, operands = visit.call.operation, visit.call.input
    flow, known = broadcast(registry, visit, operands)
    if flow.axis is None:
        return flow
    # These layers put the missing axes after the batch axis, which is not how arrays broadcast.
    if min(len(operand.shape) for operand in operands) <= -flow.axis:
        raise NotFollowed("merges tensors of different ranks")
    kind = kind_of(layer)
    function = MERGES.get(kind) or (lambda *xs: wide(layer.call([_tensor(x, visit) for x in xs])))
    return flow._replace(values=values.combine(function, known, kind == "Multiply"))


def operation(registry: Registry, visit: Visit) -> Flow:
    """A `keras.ops` function, or a layer whose only settings are numbers."""
    call = visit.call
    settings = [getattr(call.operation, name, 0) for name in ("scale", "offset", "x_min", "x_max")]
    lists = [value for value in call.arguments.values() if tree.is_nested(value)]
    if lists or any(np.ndim(setting) for setting in settings):
        raise NotFollowed("has a constant for each channel")
    names = [name for name, value in call.arguments.items() if is_array(value)]
    flow, known = broadcast(registry, visit, [call.arguments[name] for name in names])
    if flow.axis is None:
        return flow

    def function(*arrays: np.ndarray) -> np.ndarray:
        tensors = [_tensor(array, visit) for array in arrays]
        return wide(call.operation.call(**call.arguments | dict(zip(names, tensors, strict=True))))

    is_product = kind_of(call.operation) == "ops.Multiply"
    return flow._replace(values=values.combine(function, known, is_product))

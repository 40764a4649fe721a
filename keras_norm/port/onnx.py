"""ONNX's conventions."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_norm import arguments
from keras_norm.layers import MovingStatsNormalization
from keras_norm.port import building
from keras_norm.port.layout import Layout

_ATTRIBUTES: dict[str, dict[str, Any]] = {
    "LRN": {"size": None, "alpha": 1e-4, "beta": 0.75, "bias": 1.0},
    "BatchNormalization": {
        "epsilon": 1e-5,
        "momentum": 0.9,
        "spatial": 1,
        # Keras selects the mode at each call, and has no use for the last, a hint about memory.
        **dict.fromkeys(("training_mode", "is_test", "consumed_inputs")),
    },
}
_WEIGHTS = ("gamma", "beta", "moving_mean", "moving_variance")


def from_onnx(
    node: Any,
    source: Any = None,
    *,
    axis: int = -1,
    input_shape: Sequence[int | None] | None = None,
    **options: Any,
) -> keras.Layer:
    """The layer for an ONNX `BatchNormalization` or `LRN` node.

    Args:
        node: An `onnx.NodeProto`.
        source: Where a `BatchNormalization` finds its weights: the model, its graph, or a dict
            from the names of the node's inputs to arrays.
        axis: The channels' axis in the Keras input: -1 for channels last, 1 for ONNX's layout.
        input_shape: The Keras input's shape, batch included. Without it, the layer's weights
            appear at its first call.
        **options: For the layer, such as `name`, `dtype` and `activation`.
    """
    import onnx

    if not isinstance(node, onnx.NodeProto):
        raise TypeError(
            "Argument `node` must be an onnx.NodeProto, such as an item of `model.graph.node`. "
            f"Received: an instance of {type(node).__name__}"
        )
    kind = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
    if kind not in _ATTRIBUTES:
        raise arguments.invalid("node", kind, "a standard BatchNormalization or LRN node")
    given = {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}
    attributes = building.with_defaults(f"An ONNX {kind} node", given, _ATTRIBUTES[kind])
    if kind == "LRN":
        constants = (attributes[name] for name in ("size", "alpha", "beta", "bias"))
        axis = Layout(axis, input_shape).axis
        return building.averaging_lrn(*constants, longer_before=False, axis=axis, **options)
    if len(node.input) != 5:
        raise arguments.invalid("node.input", list(node.input), "X, scale, B, mean and var")
    weights = dict(zip(_WEIGHTS, (_constant(n, source) for n in node.input[1:]), strict=True))
    # Arrays in a dict are often float64 by accident, so only a graph decides the dtype.
    dtype = "float32" if isinstance(source, Mapping) else weights["gamma"].dtype.name
    options = {
        "epsilon": attributes["epsilon"],
        "momentum": attributes["momentum"],
        "warmup": False,
        **building.dtype_option(dtype, options),
        **options,
    }
    # Before opset 9, spatial=0 kept every axis but the batch.
    kept = range(1, 2 if attributes["spatial"] else weights["gamma"].ndim + 1)
    layout = Layout(axis, input_shape, [len(kept) + 1] if len(kept) > 1 else [])
    weights = {name: values.astype("float64") for name, values in weights.items()}
    return building.with_weights(MovingStatsNormalization, layout, weights, options, kept)


def _constant(name: str, source: Any) -> np.ndarray:
    import onnx

    graph = source.graph if isinstance(source, onnx.ModelProto) else source
    if isinstance(graph, onnx.GraphProto):
        value = _stored(name, graph)
    elif isinstance(source, Mapping):
        value = source.get(name)
    else:
        requirement = "the ONNX model, its graph or a dict of arrays, to supply the node's weights"
        raise arguments.invalid("source", source, requirement)
    if value is None:
        raise ValueError(
            f"The node's input '{name}' is not a constant in `source`. Pass a dict that maps the "
            "names of the node's last four inputs to their arrays."
        )
    if not isinstance(value, onnx.TensorProto):
        return np.asarray(value)
    if onnx.external_data_helper.uses_external_data(value):
        raise ValueError(
            f"The values of '{name}' are in another file. Load the model with "
            "`onnx.load(path, load_external_data=True)`."
        )
    return onnx.numpy_helper.to_array(value)


def _stored(name: str, graph: Any) -> Any:
    """The tensor or list that `graph` stores for `name`, or None."""
    import onnx

    for node in reversed(graph.node):  # Nodes are in order, so one pass follows any chain.
        if name in node.output and node.op_type == "Identity":  # Exporters alias equal weights.
            name = node.input[0]
        elif name in node.output and node.op_type == "Constant":
            value = onnx.helper.get_attribute_value(node.attribute[0])
            if isinstance(value, list):
                return np.array(value, "float32")
            return value if isinstance(value, onnx.TensorProto) else None
    return next((tensor for tensor in graph.initializer if tensor.name == name), None)

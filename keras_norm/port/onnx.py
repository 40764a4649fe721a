"""ONNX's conventions."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_norm import arguments
from keras_norm.layers import MovingStatsNormalization
from keras_norm.port import building, onnx_graph
from keras_norm.port.source_axes import SourceAxes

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
        source: The model, its graph, or a dict from the names of the node's inputs to arrays. It
            supplies a `BatchNormalization`'s weights. A model or graph also sets the output's
            dtype to that of the node's input.
        axis: The channels' axis in the Keras input: -1 for channels last, 1 for ONNX's layout.
        input_shape: The Keras input's shape, batch included. Without it, the layer's weights
            appear at its first call.
        **options: For the layer, such as `name`, `dtype` and `activation`.

    Returns:
        A `MovingStatsNormalization` or a `CrossMapNormalization`.

    Example:

    >>> import onnx
    >>> from_onnx(onnx.helper.make_node("LRN", ["x"], ["y"], size=3)).size
    3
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
    # Arrays in a dict are often float64 by accident, so only a graph decides the dtype.
    has_graph = isinstance(source, onnx.ModelProto | onnx.GraphProto)
    dtype = onnx_graph.dtype(node.input[0], source) if has_graph and node.input else "float32"
    if kind == "LRN":
        options = {**building.dtype_option(dtype or "float32", options), **options}
        constants = (attributes[name] for name in ("size", "alpha", "beta", "bias"))
        axis = SourceAxes(axis, input_shape).axis
        return building.averaging_lrn(*constants, longer_before=False, axis=axis, **options)
    if len(node.input) != 5:
        raise arguments.invalid("node.input", list(node.input), "X, scale, B, mean and var")
    weights = dict(zip(_WEIGHTS, (_constant(n, source) for n in node.input[1:]), strict=True))
    dtype = dtype or weights["gamma"].dtype.name
    if "16" in dtype and any(values.dtype.name != dtype for values in weights.values()):
        dtype = f"mixed_{dtype}"
    options = {
        "epsilon": attributes["epsilon"],
        "momentum": attributes["momentum"],
        "warmup": False,
        **building.dtype_option(dtype, options),
        **options,
    }
    # Before opset 9, spatial=0 kept every axis but the batch.
    kept = range(1, 2 if attributes["spatial"] else weights["gamma"].ndim + 1)
    places = SourceAxes(axis, input_shape, [len(kept) + 1] if len(kept) > 1 else [])
    weights = {name: values.astype("float64") for name, values in weights.items()}
    return building.with_weights(MovingStatsNormalization, places, weights, options, kept)


def _constant(name: str, source: Any) -> np.ndarray:
    import onnx

    if isinstance(source, onnx.ModelProto | onnx.GraphProto):
        value = onnx_graph.constant(name, source)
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
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)

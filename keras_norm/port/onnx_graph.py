"""Reads the constants and the types in an ONNX graph."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto

_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")


def _as_model(graph: "GraphProto", source: "GraphProto | ModelProto") -> "ModelProto":
    """`graph` with the operator sets of `source`, or with the latest if that is only a graph."""
    import onnx

    if isinstance(source, onnx.GraphProto):
        return onnx.helper.make_model(graph)
    return onnx.helper.make_model(
        graph, opset_imports=source.opset_import, functions=source.functions
    )


def constant(name: str, source: "GraphProto | ModelProto") -> np.ndarray | None:
    """The value of `name`, if the graph stores it or computes it from stored values alone."""
    import onnx
    from onnx.reference import ReferenceEvaluator

    graph = getattr(source, "graph", source)
    wanted, nodes = {name}, []
    for node in reversed(graph.node):  # Nodes are in order, so one pass follows any chain.
        if not wanted.isdisjoint(node.output):
            wanted = wanted.difference(node.output).union(filter(None, node.input))
            nodes.append(node)
    stored = {tensor.name: tensor for tensor in graph.initializer if tensor.name in wanted}
    if len(stored) < len(wanted) or any(node.op_type.startswith(_RANDOM) for node in nodes):
        return None
    held = [attribute.t for node in nodes for attribute in node.attribute]
    if any(map(onnx.external_data_helper.uses_external_data, [*stored.values(), *held])):
        raise ValueError(
            f"The values of '{name}' are in another file. Load the model with "
            "`onnx.load(path, load_external_data=True)`."
        )
    if not nodes:
        return onnx.numpy_helper.to_array(stored[name])
    output = onnx.helper.make_empty_tensor_value_info(name)
    part = onnx.helper.make_graph(nodes[::-1], "constant", [], [output], stored.values())
    try:
        return np.asarray(ReferenceEvaluator(_as_model(part, source)).run(None, {})[0])
    except Exception as error:  # Each operator has its own errors.
        raise ValueError(
            f"The nodes that make '{name}' cannot be evaluated. Pass the whole model as `source`, "
            "or a dict that maps the names of the node's last four inputs to their arrays."
        ) from error


def dtype(name: str, source: "GraphProto | ModelProto") -> str | None:
    """The element type of `name`, if the graph declares it or it can be inferred."""
    import onnx

    def declared(graph: "GraphProto") -> int:
        values = (v for v in (*graph.input, *graph.value_info, *graph.output) if v.name == name)
        return max((value.type.tensor_type.elem_type for value in values), default=0)

    graph = getattr(source, "graph", source)
    if not (found := declared(graph)):
        # Types need no values, and a copy of all the weights for each node would be slow.
        inputs = {value.name: value for value in graph.input} | {
            tensor.name: onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, None)
            for tensor in graph.initializer
        }
        light = onnx.helper.make_graph(graph.node, "types", inputs.values(), [])
        light.value_info.extend(graph.value_info)
        found = declared(onnx.shape_inference.infer_shapes(_as_model(light, source)).graph)
    return onnx.helper.tensor_dtype_to_np_dtype(found).name if found else None

"""Follows every channel from the layer that makes it to the layers that read it."""

import functools
import re
from collections.abc import Callable
from typing import Any

import keras
from keras import tree

from keras_norm.layers import CrossMapNormalization
from keras_norm.models.graph import Call, Graph
from keras_norm.models.layers import NORMS, is_frozen, overrides
from keras_norm.tools import copying, linear
from keras_norm.tools.pruning import elementwise, layout, products, scaling
from keras_norm.tools.pruning.channels import Cost, Flow, NotFollowed, Registry, Visit
from keras_norm.tools.pruning.kinds import kind_of
from keras_norm.tools.rewriter import Rewriter

NOMINAL_SIZE = 256  # Multiply-adds are counted with this for each size that the model leaves open.

Rule = Callable[[Registry, Visit], Flow]
_RULES: dict[str, Rule] = {
    "Identity|PassThrough|ActivityRegularization": layout.identity,
    r"(Gaussian|Alpha)?Dropout|SpatialDropout\dD|GaussianNoise": layout.dropout,
    r"(Global|Adaptive)?(Max|Average)Pooling\dD|(ZeroPadding|Cropping|UpSampling)\dD|Resizing"
    "|ops.((Adaptive)?(Max|Average)Pool|Resize)": layout.spatial,
    "ops.Pad": layout.pad,
    "ops.(Mean|Sum|Max|Amax|Min|Amin)": layout.reduction,
    "Permute|ops.Transpose": layout.transpose,
    "ops.GetItem": layout.item,
    "Flatten|Reshape|ops.(Reshape|Squeeze|ExpandDims)": layout.reshape,
    "(ops.)?Concatenate": layout.concatenate,
    elementwise.ACTIVATION_LAYERS: elementwise.activation_layer,
    elementwise.OPERATIONS: elementwise.operation,
    # The last is InceptionResNetV2's scaled sum.
    "|".join([*elementwise.MERGES, "CustomScaleLayer"]): elementwise.merge,
    "ScaleShift": scaling.scale_shift,
}
_MIXING = (
    CrossMapNormalization,
    keras.layers.GroupNormalization,
    keras.layers.LayerNormalization,
    keras.layers.RMSNormalization,
    keras.layers.Softmax,
    keras.layers.UnitNormalization,
)


def _tensors(nest: Any) -> list[keras.KerasTensor]:
    return [leaf for leaf in tree.flatten(nest) if isinstance(leaf, keras.KerasTensor)]


def _structure(nest: Any) -> list[tuple[list[str], int]]:
    """The keys that lead to each tensor, and its rank."""
    return [
        ([key for key in path if isinstance(key, str)], len(getattr(tensor, "shape", ())))
        for path, tensor in tree.flatten_with_path(nest)
    ]


def _sized(tensor: keras.KerasTensor) -> keras.KerasTensor:
    if None not in tensor.shape[1:]:
        return tensor
    shape = (tensor.shape[0], *(size or NOMINAL_SIZE for size in tensor.shape[1:]))
    return keras.KerasTensor(shape, tensor.dtype)


def _sized_outputs(call: Call, sized: dict[int, keras.KerasTensor]) -> list[keras.KerasTensor]:
    """The call's outputs for the inputs that it really gets, with no size left open."""
    given, outputs = (call.args, call.kwargs), call.outputs
    if any(sized[id(tensor)].shape[1:] != tensor.shape[1:] for tensor in _tensors(given)):
        args, kwargs = tree.map_structure(lambda leaf: sized.get(id(leaf), leaf), given)
        try:
            outputs = tree.flatten(call.operation.compute_output_spec(*args, **kwargs))
        except (ValueError, TypeError, RuntimeError):  # The nominal size does not suit the model.
            outputs = call.outputs
    return list(map(_sized, outputs))


def _can_be_remade(layer: keras.Layer) -> bool:
    """A subclass's constructor may refuse the layer's configuration, or choose its own width."""
    if not overrides(layer, "__init__"):
        return True
    step = getattr(layer, "groups", 1)
    widths = {
        key: getattr(layer, key) + step for key in ("units", "filters") if hasattr(layer, key)
    }
    try:
        twin = copying.from_config(layer, **widths)
    except copying.CopyError:
        return False
    return all(getattr(twin, key) == width for key, width in widths.items())


class Trace(Registry):
    """The channels of the model that `rewriter` has read.

    Attributes:
        products: The kernels that make channels, in the order in which they first run.
        unreached: The norms whose channels are not followed, and why.
        is_nominal: Whether an input has a size that is left open.
    """

    def __init__(self, rewriter: Rewriter) -> None:
        super().__init__()
        self.rewriter = rewriter
        self.products: dict[keras.Layer, products.Product] = {}
        self.unreached = {k: why for k, why in rewriter.hidden.items() if isinstance(k, NORMS)}
        self._graph_of = {call.graph.model: call.graph for call in rewriter.calls}
        graph = self._graph_of.get(rewriter.model) or Graph(rewriter.model)
        inputs = graph.function.inputs
        self.is_nominal = any(None in tensor.shape[1:] for tensor in inputs)
        flows = [Flow(why="they are inputs of the model")] * len(inputs)
        for tensor, flow in zip(inputs, flows, strict=True):  # A nested model may have it too.
            self.share(id(tensor), flow, tensor.name)
        for flow in self._follow(graph, flows, list(map(_sized, inputs)))[0]:
            self.keep(flow.ids, "they are outputs of the model")

    def _follow(
        self, graph: Graph, inputs: list[Flow], shapes: list[keras.KerasTensor]
    ) -> tuple[list[Flow], list[keras.KerasTensor]]:
        """The flows and sized tensors of the graph's outputs, from those of its inputs."""
        keys = list(map(id, graph.function.inputs))
        flows, sized = dict(zip(keys, inputs, strict=True)), dict(zip(keys, shapes, strict=True))
        for call in graph.calls:
            given = _tensors((call.args, call.kwargs))
            self.touched[call.operation] += [flows[id(tensor)].ids for tensor in given]
            if call.operation in self._graph_of:
                results, outputs = self._nested(call, flows, sized)
            else:
                outputs = _sized_outputs(call, sized)
                name = self.rewriter.paths.get(call.operation, call.operation.name)
                shape = sized[id(given[0])].shape[1:]
                results = [self._visit(Visit(call, name, flows, shape, outputs[0].shape[1:]))]
                results *= len(outputs)
            flows.update(zip(map(id, call.outputs), results, strict=True))
            sized.update(zip(map(id, call.outputs), outputs, strict=True))
        keys = list(map(id, graph.function.outputs))
        return [flows[key] for key in keys], [sized[key] for key in keys]

    def _nested(
        self, call: Call, flows: dict[int, Flow], sized: dict[int, keras.KerasTensor]
    ) -> tuple[list[Flow], list[keras.KerasTensor]]:
        graph, name = self._graph_of[call.operation], self.rewriter.paths[call.operation]
        own, given = graph.function.inputs, _tensors(call.input)
        inputs, shapes = [flows[id(t)] for t in given], [sized[id(t)] for t in given]
        if _structure(graph.function.input) != _structure(call.input):
            why = f"the inputs of '{name}' have another structure or rank than it declares"
            for flow in inputs:
                self.keep(flow.ids, why)
            inputs, shapes = [Flow(why=why)] * len(own), list(map(_sized, own))
        for tensor, flow in zip(own, inputs, strict=True):
            self.share(id(tensor), flow, name)
            self.nested_inputs[id(tensor)] = tensor, flow
        return self._follow(graph, inputs, shapes)

    def _rule(self, operation: keras.Operation) -> Rule:
        if operation not in self.rewriter.calls_of:
            raise NotFollowed("the model's class makes anew when it is loaded")
        kind = kind_of(operation)
        if kind and isinstance(operation, keras.Layer) and not _can_be_remade(operation):
            raise NotFollowed("has a constructor that cannot make it narrower")
        if kind == "norm":
            in_training = operation in self.rewriter.in_training and not is_frozen(operation)
            return functools.partial(scaling.norm, in_training=in_training)
        if re.fullmatch(products.KINDS, kind):
            return functools.partial(products.follow, products=self.products)
        for kinds, rule in _RULES.items():
            if re.fullmatch(kinds, kind):
                return rule
        if isinstance(operation, _MIXING):
            raise NotFollowed("mixes channels")
        raise NotFollowed(f"is of a class, {type(operation).__name__}, that `prune` does not know")

    def _visit(self, visit: Visit) -> Flow:
        operation = visit.call.operation
        try:
            return self._rule(operation)(self, visit)
        except NotFollowed as problem:
            why = f"they reach '{visit.name}', which {problem}"
            result = Flow(why=f"they come from '{visit.name}', which {problem}")
        for tensor in _tensors((visit.call.args, visit.call.kwargs)):
            self.keep(visit.flow(tensor).ids, why)
        self.share(operation, result, visit.name)
        if isinstance(operation, NORMS) and operation not in self.norms:
            self.unreached[operation] = why
        if isinstance(operation, linear.TYPES):
            self.costs.append(Cost(sum(products.multiply_adds(visit))))
        return result

"""The calls that a Functional or Sequential model makes. Keras has no public view of them."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import keras

from keras_norm.models import compat
from keras_norm.models.calls import bind
from keras_norm.models.layers import overrides

_STEPS = ("train_step", "test_step", "predict_step", "compute_loss")


def function_of(model: keras.Operation) -> Any:
    """The graph of a Functional or Sequential model. None for any other layer."""
    if isinstance(model, keras.Sequential):
        return compat.functional_of(model)
    return model if isinstance(model, keras.Function) else None


def why_no_graph(model: keras.Layer) -> str | None:
    """Why a call of `model` is not just a run through a graph, if it is not."""
    kind = type(model).__name__
    if not isinstance(model, (keras.Function, keras.Sequential)):
        return f"its class, {kind}, calls its layers from code and has no graph"
    if function_of(model) is None:
        return "it is a Sequential model without a single known input shape"
    return f"its class, {kind}, has its own `call`" if overrides(model, "call") else None


def obstacle(model: keras.Layer) -> str | None:
    """Why a model that is rebuilt from the graph of `model` would not train as it does, if so."""
    if problem := why_no_graph(model):
        return problem
    # A constructor of its own means that the copy may be a plain model, without these methods.
    if methods := overrides(model, "__call__", *(_STEPS if overrides(model, "__init__") else ())):
        return f"its class, {type(model).__name__}, has its own `{methods[0]}`"
    in_graph = {id(weight) for layer in model.layers for weight in layer.weights}
    if any(id(weight) not in in_graph for weight in model.weights):
        return "it has weights outside its graph"
    return None


@dataclass(eq=False)
class Call:
    """One call in one graph. Models that were cut from the same tensors share Keras's `node`."""

    graph: "Graph"
    operation: keras.Operation
    args: Any
    kwargs: dict[str, Any]
    outputs: list[keras.KerasTensor]
    node: Any

    @property
    def arguments(self) -> dict[str, Any]:
        return bind(self.operation.call, self.args, self.kwargs)

    @property
    def input(self) -> keras.KerasTensor:
        return next(iter(self.arguments.values()))

    @property
    def producer(self) -> "Call | None":
        """The call that made this one's input. None for an input of the model."""
        return self.graph.producers.get(id(self.input))

    @property
    def is_output(self) -> bool:
        return id(self.outputs[0]) in self.graph.outputs

    @property
    def reads_alone(self) -> bool:
        """Whether no other call, model output or activity regularizer reads this one's input."""
        source = self.producer and self.producer.operation
        regularized = getattr(source, "activity_regularizer", None) is not None
        return self.graph.readers[id(self.input)] == 1 and not regularized

    @property
    def consumers(self) -> "list[Call] | None":
        """The calls that read the result. None if it is a model's output or is regularized."""
        if self.is_output or getattr(self.operation, "activity_regularizer", None) is not None:
            return None
        return self.graph.consumers[id(self.outputs[0])]


class Graph:
    """One model's calls, in the order in which they run. A nested model is one call."""

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        self.function = function_of(model)
        self.calls: list[Call] = []
        self.outputs = set(map(id, self.function.outputs))
        self.readers = Counter(self.outputs)
        self.consumers: dict[int, list[Call]] = defaultdict(list)
        for _, nodes in sorted(compat.nodes_by_depth(self.function).items(), reverse=True):
            for node in nodes:
                if not node.is_input:
                    given = node.arguments
                    call = Call(self, node.operation, given.args, given.kwargs, node.outputs, node)
                    self.calls.append(call)
                    for key in map(id, node.input_tensors):
                        self.readers[key] += 1
                        self.consumers[key].append(call)
        self.producers = {id(tensor): call for call in self.calls for tensor in call.outputs}

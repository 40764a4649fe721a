"""The calls that a Functional or Sequential model makes. Keras has no public view of them."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import keras

from keras_norm.models.calls import bind
from keras_norm.models.layers import overrides

_BEHAVIOUR = ("call", "__call__", "train_step", "test_step", "predict_step", "compute_loss")


def obstacle(model: keras.Layer) -> str | None:
    """Why `model` cannot be rebuilt from its graph, if it cannot."""
    kind = type(model).__name__
    if not isinstance(model, (keras.Function, keras.Sequential)):
        return f"its class, {kind}, calls its layers from code and has no graph"
    if isinstance(model, keras.Sequential) and model._functional is None:
        return "it is a Sequential model without a single known input shape"
    # A constructor of its own means that the copy must be a plain model, without these methods.
    lost = _BEHAVIOUR if overrides(model, "__init__") else _BEHAVIOUR[:2]
    if methods := overrides(model, *lost):
        return f"its class, {kind}, has its own `{methods[0]}`"
    in_graph = {id(weight) for layer in model.layers for weight in layer.weights}
    if any(id(weight) not in in_graph for weight in model.weights):
        return "it has weights outside its graph"
    return None


@dataclass(eq=False)
class Call:
    graph: "Graph"
    operation: keras.Operation
    args: Any
    kwargs: dict[str, Any]
    outputs: list[keras.KerasTensor]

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


class Graph:
    """One model's calls, in the order in which they run. A nested model is one call."""

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        self.function = model._functional if isinstance(model, keras.Sequential) else model
        self.calls: list[Call] = []
        self.outputs = set(map(id, self.function.outputs))
        self.readers = Counter(self.outputs)
        for _, nodes in sorted(self.function._nodes_by_depth.items(), reverse=True):
            for node in nodes:
                if not node.is_input:
                    given = node.arguments
                    self.calls.append(
                        Call(self, node.operation, given.args, given.kwargs, node.outputs)
                    )
                    self.readers.update(map(id, node.input_tensors))
        self.producers = {id(tensor): call for call in self.calls for tensor in call.outputs}

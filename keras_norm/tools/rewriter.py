"""Builds a copy of a model in which chosen calls go to other layers."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
from keras import tree

from keras_norm.models import compat, editing
from keras_norm.models.graph import Call, Graph, obstacle, why_no_graph
from keras_norm.models.layers import check_model, layer_paths
from keras_norm.tools import classes, modes
from keras_norm.tools.cloning import Cloner


class Replacement(NamedTuple):
    """Built layers that run in place of a call, in order. With none, its input passes through."""

    layers: Sequence[keras.Layer] = ()
    keeps_arguments: bool = True


class Rewriter:
    """Set `plan[call]` for some of `calls`, then `build`. The original is never changed.

    A model keeps its class and attributes, unless loading would then undo the changes. With
    `for_inference`, the copy need only predict as the original does, so more models are in reach.

    Attributes:
        calls: Those of the model and of the graphs nested in it.
        calls_of: The same, for each operation.
        input_shapes: Set by a tool: new shapes for inputs of nested models, by the tensor's id.
        hidden: The layers inside a layer or model without a graph, and why they are out of reach.
        in_training: The layers that get `training=True` even during `predict`.
    """

    def __init__(self, model: keras.Model, tool: str, for_inference: bool = False) -> None:
        check_model(model)
        editing.finish_steps(editing.models_in(model))
        self._for_inference = for_inference
        if problem := self._obstacle(model):
            raise ValueError(
                f"`{tool}` cannot rewrite the model '{model.name}': {problem}. Pass a Functional "
                "or Sequential model: a part of this one, or its layers called on a `keras.Input`."
            )
        self.model, self.tool = model, tool
        self.paths = layer_paths(model)
        self.plan: dict[Call, Replacement] = {}
        self.input_shapes: dict[int, tuple[int | None, ...]] = {}
        self.calls: list[Call] = []
        self.calls_of: dict[keras.Operation, list[Call]] = defaultdict(list)
        self.hidden: dict[keras.Layer, str] = {}
        self._graphs: dict[keras.Model, Graph] = {}
        self._twins: dict[keras.Operation, keras.Operation] = {}
        self._names: dict[keras.Operation, keras.Layer] = {}
        self._clone = Cloner()
        self._remade: dict[keras.Model, set[keras.Layer]] = {}
        self._read(model)
        if not for_inference:
            self._check_ties()
        pinned = any(call.kwargs.get("training") for call in self.calls)
        self.in_training: set[keras.Layer] = set()
        if pinned or modes.sensitive(self.hidden):
            self.in_training = self._trace(model)

    def _obstacle(self, model: keras.Layer) -> str | None:
        if problem := (why_no_graph if self._for_inference else obstacle)(model):
            return problem
        if classes.predicts_its_own_way(model) and classes.has_second_view(model):
            return "it has its own `predict`, and shares layers with a model outside its graph"
        return None

    def _read(self, model: keras.Model) -> None:
        self._graphs[model] = Graph(model)
        self._remade[model] = classes.made_by_constructor(model)
        fixed = self._remade[model] if classes.predicts_its_own_way(model) else ()
        for call in self._graphs[model].calls:
            layer = call.operation
            if layer in fixed:
                note = f"loading a {type(model).__name__} makes '{self.paths[layer]}' anew"
                self.hidden |= dict.fromkeys(layer_paths(layer), note)
                continue
            self.calls.append(call)
            self.calls_of[layer].append(call)
            if not isinstance(layer, keras.Layer) or layer in self._graphs:
                continue
            if problem := self._obstacle(layer):
                note = f"it is inside '{self.paths[layer]}', and {problem}"
                self.hidden |= dict.fromkeys(list(layer_paths(layer))[1:], note)
            else:
                self._read(layer)

    def _check_ties(self) -> None:
        """Replacing one of them would part the weights that two layers hold."""
        layers = [o for o in self.calls_of if isinstance(o, keras.Layer) and o not in self._graphs]
        holders = Counter(id(weight) for layer in layers for weight in layer.weights)
        tied = [self.paths[o] for o in layers if any(holders[id(w)] > 1 for w in o.weights)]
        if tied:
            raise ValueError(
                f"`{self.tool}` cannot copy the layers {tied}, which hold the same weights. Share "
                "weights by calling one layer several times in the graph."
            )

    def _trace(self, model: keras.Model) -> set[keras.Layer]:
        return modes.in_training(model, self._graphs[self.model].function.input)

    def steers_later_calls(self, call: Call) -> bool:
        """Whether removing the call's `training` argument could change what `predict` does."""
        if not (self.in_training and "training" in call.arguments):
            return False
        later = [other.operation for other in self.calls[self.calls.index(call) + 1 :]]
        layers = [layer for layer in later if isinstance(layer, keras.Layer)]
        return any(modes.sensitive(layer_paths(layer)) for layer in layers)

    def build(self) -> keras.Model:
        model = self._twin(self.model)
        self._keep_classes()
        if self.in_training:
            self._check_modes(model)
        return model

    def _keep_classes(self) -> None:
        changed = {call.operation: new.layers for call, new in self.plan.items()}
        for old, layers in changed.items():
            if old not in self._twins:  # An attribute that named it names what took its place.
                self._clone.substitute(old, layers[0] if layers else None)
        for old, remade in self._remade.items():
            undone = any(part in changed for layer in remade for part in layer_paths(layer))
            if old in self._twins and not (undone or classes.has_second_view(old)):
                classes.adopt(self._twins[old], old, self._clone)

    def _check_modes(self, model: keras.Model) -> None:
        """Removing a call can change the order of parallel branches, and so who is in training."""
        paths = layer_paths(model)
        before = {self.paths[layer] for layer in self.in_training}
        changed = before ^ {paths[layer] for layer in self._trace(model)}
        changed &= {paths[layer] for layer in modes.sensitive(paths)}
        if changed:
            raise ValueError(
                f"`{self.tool}` would change whether {sorted(changed)} get the `training=True` "
                "that another call is given. Give them a `training` argument of their own."
            )

    def _twin(self, operation: keras.Operation) -> Any:
        if operation not in self._twins:
            if operation in self._graphs:
                twin = self._clone.substitute(operation, self._model(self._graphs[operation]))
            else:
                twin = self._clone(operation)
            self._twins[operation] = twin
        return self._twins[operation]

    def _replacement(self, call: Call) -> Replacement:
        return self.plan[call] if call in self.plan else Replacement([self._twin(call.operation)])

    def _model(self, graph: Graph) -> keras.Model:
        old = graph.model
        inputs = {}
        for tensor in graph.function.inputs:
            layer = compat.origin(tensor).operation
            shape = self.input_shapes.get(id(tensor), tensor.shape)
            config = layer.get_config() | {"batch_shape": shape}
            inputs[id(tensor)] = keras.layers.InputLayer.from_config(config).output
        if isinstance(old, keras.Sequential):
            # Before Keras 3.16 the graph also has the operations that compute masks.
            calls = (call for call in graph.calls if isinstance(call.operation, keras.Layer))
            layers = [layer for call in calls for layer in self._replacement(call).layers]
            model = keras.Sequential([*inputs.values(), *layers], name=old.name)
        else:
            model = keras.Model(*self._replay(graph, inputs), name=old.name)
        compat.set_own_flags(model, old.trainable, self._clone(old.dtype_policy))
        model.activity_regularizer = old.activity_regularizer
        return model

    def _replay(self, graph: Graph, tensors: dict[int, Any]) -> tuple[Any, Any]:
        """The new inputs and outputs. `tensors` maps the old tensors to the new."""

        def translate(nest: Any) -> Any:
            return tree.map_structure(
                lambda v: tensors[id(v)] if isinstance(v, keras.KerasTensor) else v, nest
            )

        for call in graph.calls:
            layers, keeps_arguments = self._replacement(call)
            if layers and keeps_arguments:
                first, *layers = layers
                result = first(*translate(call.args), **translate(call.kwargs))
            else:
                result = translate(call.input)
            for layer in layers:
                result = layer(result)
            if call in self.plan and call.is_output:
                result = self._named(call, result)
            tensors.update(zip(map(id, call.outputs), tree.flatten(result), strict=True))
        made = (tensor for call in graph.calls for tensor in call.outputs)
        for tensor in (*graph.function.inputs, *made):  # For the attributes that hold tensors.
            self._clone.substitute(tensor, tensors[id(tensor)])
        return translate(graph.function.input), translate(graph.function.output)

    def _named(self, call: Call, result: keras.KerasTensor) -> keras.KerasTensor:
        """Losses and metrics find an output by its layer's name, so that name must survive."""
        old = call.operation
        in_its_place = [
            new for each in self.calls_of[old] for new in self._replacement(each).layers
        ]
        if not any(layer.name == old.name for layer in in_its_place):
            if old not in self._names:  # All its calls share one, as a name is unique.
                self._names[old] = keras.layers.Identity(name=old.name, dtype=result.dtype)
            return self._names[old](result)
        return result

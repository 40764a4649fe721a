"""Changes the graphs of models in place. Tensors, and so taps and attributes, stay valid."""

import contextlib
import functools
import gc
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import keras

from keras_norm.backends import keras_compat
from keras_norm.models.compat import functional_of
from keras_norm.models.graph import Call, Graph, function_of
from keras_norm.models.layers import STEP_FUNCTIONS, layer_paths

# What `keras.Function` derives from its inputs and outputs.
_DERIVED = ("_nodes", "_nodes_by_depth", "_operations", "_operations_by_depth")


def models_in(model: keras.Layer) -> list[keras.Model]:
    return [layer for layer in layer_paths(model) if isinstance(layer, keras.Model)]


def models_sharing(model: keras.Layer) -> list[keras.Model]:
    """Every model of this process that holds a layer of `model`.

    A layer does not know its models, such as the base that a classifier was built on, and a change
    in place reaches them all.
    """
    found = [item for item in gc.get_objects() if keras.Model in type(item).__mro__]
    found = [
        other for other in found if "_layers" in vars(other)
    ]  # Not those that failed to start.
    # A Sequential model keeps the graph that it had after each `add`.
    graphs = {
        id(layer)
        for stack in found
        if isinstance(stack, keras.Sequential)
        for layer in set(_tracked(stack)).difference(stack._layers)
        if isinstance(layer, keras.Function)
    }
    own = layer_paths(model).keys()
    return [
        other
        for other in found
        if id(other) not in graphs
        if not own.isdisjoint(layer_paths(other))
    ]


def _tracked(model: keras.Model) -> list[keras.Layer]:
    return model._tracker.config["layers"][1]


def scope(model: keras.Layer) -> contextlib.AbstractContextManager[Any]:
    """Variables that are made within this context are distributed like those of `model`."""
    strategy = getattr(model, "_distribute_strategy", None)
    return contextlib.nullcontext() if strategy is None else strategy.scope()


def finish_steps(models: Iterable[keras.Model]) -> None:
    """Take back the state that JAX's training loop holds outside the variables."""
    for model in models:
        if getattr(model, "_jax_state", None):
            model.jax_state_sync()


def forget_steps(models: Iterable[keras.Model]) -> None:
    """Have the models compile their steps again. Optimizers and metrics stay."""
    for model in models:
        for name in STEP_FUNCTIONS:
            setattr(model, name, None)
        if flags := vars(model).get("_compiled_trainable_state"):
            # Keras would take a layer that it has not seen for one that was frozen since.
            layers = model._flatten_layers()
            flags = {layer: flags.get(layer, layer.trainable) for layer in layers}
            vars(model)["_compiled_trainable_state"] = flags


def register_weights(holders: Iterable[keras.Layer], new: Iterable[keras.Variable]) -> None:
    """On PyTorch every layer lists all the weights below it, and would miss the `new` ones."""
    ids = set(map(id, new))
    for layer in {layer for holder in holders for layer in layer_paths(holder)} if ids else ():
        weights = [weight for weight in layer.weights if id(weight) in ids]
        keras_compat.register_with_torch(layer, weights)
        if isinstance(layer, keras.Sequential):
            keras_compat.register_with_torch(functional_of(layer), weights)


def _overwrite(items: Any, new: list[Any]) -> None:
    """`items[:] = new`, also where TensorFlow has wrapped the list and would object."""
    getattr(items, "_storage", items)[:] = new
    if hasattr(items, "_storage"):
        items._update_snapshot()


def set_arguments(node: Any, *args: Any, **kwargs: Any) -> None:
    for tensor in node.input_tensors:
        readers = tensor._keras_history.operation._outbound_nodes
        _overwrite(readers, [reader for reader in readers if reader is not node])
    node.arguments = type(node.arguments)(*args, **kwargs)
    for tensor in node.input_tensors:
        tensor._keras_history.operation._outbound_nodes.append(node)


def _hand_over_readers(old: keras.Operation, new: keras.Operation) -> None:
    """Move to `new` those readers of `old` that now read a result of `new`."""
    readers = list(old._outbound_nodes)
    _overwrite(old._outbound_nodes, [])
    for node in readers:
        reads_new = any(t._keras_history.operation is new for t in node.input_tensors)
        (new if reads_new else old)._outbound_nodes.append(node)


class Editor:
    """Edits the graphs of `models`, which are usable again after `commit`.

    Attributes:
        graphs: As of the last commit.
        calls_of: Each operation's calls in those graphs.
    """

    def __init__(self, models: list[keras.Model]) -> None:
        self.models = models
        self._replaced: set[keras.Operation] = set()
        self._read()

    def _read(self) -> None:
        self.graphs = [Graph(model) for model in self.models if function_of(model) is not None]
        self.calls_of: dict[keras.Operation, list[Call]] = defaultdict(list)
        for graph in self.graphs:
            for call in graph.calls:
                self.calls_of[call.operation].append(call)

    @functools.cached_property
    def _names(self) -> set[str]:
        return {op.name for graph in self.graphs for op in graph.function.operations}

    def unused_name(self, name: str) -> str:
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name

    def replace(self, old: keras.Operation, new: keras.Operation) -> None:
        """Give every call of `old` to `new`, which has none yet."""
        for node in old._inbound_nodes:
            node.operation = new
            new._inbound_nodes.append(node)
            for tensor in node.outputs:
                tensor._keras_history = tensor._keras_history._replace(operation=new)
        _overwrite(old._inbound_nodes, [])
        _hand_over_readers(old, new)
        if isinstance(new, keras.Layer) and not new.built:
            inputs = new._inbound_nodes[0].arguments.args[0]
            new.build(keras.tree.map_structure(lambda tensor: tensor.shape, inputs))
        self._replaced.add(old)

    def append(
        self, old: keras.Layer, new: keras.Layer, operands: dict[Any, keras.KerasTensor | None]
    ) -> None:
        """Call `new` on the result of each of these nodes of `old`, and on its operand if any."""
        for node, operand in operands.items():
            (result,) = node.outputs
            between = keras.KerasTensor(result.shape, result.dtype)
            between._keras_history, node.outputs = result._keras_history, [between]
            made = new(between if operand is None else [between, operand])
            result._keras_history, new._inbound_nodes[-1].outputs = made._keras_history, [result]
        _hand_over_readers(old, new)

    def commit(self) -> None:
        """Let the models see the edits, with their layers in the order that loading gives."""
        for graph in self.graphs:
            function, before = graph.function, weighted_layers(graph.function)
            fresh = keras.Function(function._inputs_struct, function._outputs_struct, name="fresh")
            for name in _DERIVED:  # Past Keras's tracking, as in the constructor.
                value = getattr(fresh, name)
                super(keras.Layer, function).__setattr__(name, value)
            _set_layers(function, self._layers(function, weighted_layers(function) != before))
            if function is not graph.model:
                _set_layers(graph.model, function.layers)
        for model in self.models:
            if getattr(model, "optimizer", None) is not None:
                _reorder(model.optimizer, model.trainable_variables)
        self._read()

    def _layers(self, function: keras.Model, reordered: bool) -> list[keras.Layer]:
        """What the model tracks, which may be more than its graph, and in another order."""
        kept = [layer for layer in function._layers if layer not in self._replaced]
        lists = (function.layers, kept) if reordered else (kept, function.layers)
        return list(dict.fromkeys(layer for layers in lists for layer in layers))


def weighted_layers(function: keras.Function) -> list[keras.Layer]:
    """In the order in which files list them."""
    return [op for op in function.operations if getattr(op, "weights", None)]


def _set_layers(model: keras.Model, layers: list[keras.Layer]) -> None:
    before, tracked = set(model._layers), _tracked(model)
    tracked[:] = [*layers, *(layer for layer in tracked if layer not in before)]
    model._tracker.stored_ids["layers"] = set(map(id, tracked))
    if tracked is not model._layers:
        _overwrite(model._layers, layers)


def _reorder(optimizer: keras.Optimizer, variables: list[keras.Variable]) -> None:
    """Put the optimizer's state in the order of `variables`. Files and JAX go by position."""
    for inner in getattr(optimizer, "inner_optimizer", None), *getattr(optimizer, "optimizers", ()):
        if inner is not None:
            _reorder(inner, variables)
    old = list(getattr(optimizer, "_trainable_variables", ()))
    position = {id(variable): index for index, variable in enumerate(variables)}
    order = sorted(range(len(old)), key=lambda index: position.get(id(old[index]), len(position)))
    if order == sorted(order) or not all(id(variable) in position for variable in old):
        return
    owners: dict[int, int] = {}
    for name, slots in list(vars(optimizer).items()):
        per_variable = isinstance(slots, list) and len(slots) == len(old) and name != "_variables"
        if per_variable and all(isinstance(slot, keras.Variable | None) for slot in slots):
            owners |= {id(slot): index for index, slot in enumerate(slots)}
            _overwrite(slots, [slots[index] for index in order])
    # `build` goes through the variables once or more, and may make any number of slots for each.
    places, sweep, last = {}, 0, -1
    for slot in optimizer._variables:
        owner = owners.get(id(slot), -1)
        sweep, last = sweep + (owner < last), owner
        places[id(slot)] = sweep, position[id(old[owner])] if owner >= 0 else -1
    _overwrite(optimizer._variables, sorted(optimizer._variables, key=lambda v: places[id(v)]))
    keys = map(optimizer._var_key, optimizer._trainable_variables)
    optimizer._trainable_variables_indices.update({key: i for i, key in enumerate(keys)})

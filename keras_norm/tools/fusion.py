"""Gives norms the add and the activation that follow them in a graph, in place."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import keras

from keras_norm.layers import swapping
from keras_norm.layers.pass_through import PassThrough
from keras_norm.maths.activations import Activation
from keras_norm.models import compat, editing
from keras_norm.models.editing import Editor
from keras_norm.models.graph import Call, Graph, why_no_graph
from keras_norm.models.layers import activation_of, layer_paths, policy_of, user_classes
from keras_norm.ops.activations import recognize
from keras_norm.tools import masks, modes


def all_layers(models: Iterable[keras.Layer]) -> dict[keras.Layer, str]:
    found: dict[keras.Layer, str] = {}
    for model in models:
        if model not in found:
            found |= layer_paths(model)
    return found


def called_from_code(layers: Iterable[keras.Layer]) -> dict[keras.Layer, keras.Layer]:
    """The layers that are held by one of `layers` that has no graph, and their holders."""
    return {
        part: layer for layer in layers if why_no_graph(layer) for part in compat.sublayers(layer)
    }


def _tensors(value: Any) -> Iterator[keras.KerasTensor]:
    if isinstance(value, keras.KerasTensor):
        yield value
    elif isinstance(value, (dict, list, tuple)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


class Followers:
    """Finds what alone reads the result of a norm, in every graph that holds it."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        # Such as the `pyramid_outputs` of a backbone, from which other models will be cut.
        self._exposed = {id(t) for model in editor.models for t in _tensors(vars(model))}

    def of(self, call: Call) -> Call | None:
        readers = call.consumers
        if not readers or len(readers) > 1 or id(call.outputs[0]) in self._exposed:
            return None
        return readers[0]

    def activations(
        self, norms: Iterable[keras.Layer], accepts: Callable[[keras.Layer, list[Call]], bool]
    ) -> dict[keras.Layer, list[Call]]:
        """The calls after each norm and its fused add, where they are all that their layers do."""
        calls_of, found = self._editor.calls_of, {}
        for norm in norms:
            calls = [self._after_add(call) for call in calls_of.get(norm, ())]
            following = [call for call in calls if call is not None]
            if calls and len(following) == len(calls) and accepts(norm, following):
                found[norm] = following
        while True:
            taken = {call for calls in found.values() for call in calls}
            operations = {call.operation for call in taken}
            whole = {op for op in operations if taken.issuperset(calls_of[op])}
            if whole == operations:
                return found
            found = {
                n: calls for n, calls in found.items() if {c.operation for c in calls} <= whole
            }

    def _after_add(self, call: Call) -> Call | None:
        reader = self.of(call)
        return self.of(reader) if reader and stands_for_add(reader.operation) else reader


def stands_for_add(operation: keras.Operation) -> bool:
    if not isinstance(operation, PassThrough):
        return False
    return (operation.replaces or {}).get("class_name") == "Add"


def _pass_through(operation: keras.Operation, dtype: str, residual_first: bool = False) -> Any:
    is_layer = isinstance(operation, keras.Layer)
    replaces = keras.saving.serialize_keras_object(operation)
    replaces.pop("build_config", None)
    policy = policy_of(operation) if is_layer else dtype
    if is_layer:
        replaces["config"]["dtype"] = keras.dtype_policies.serialize(policy)
    trainable = getattr(operation, "trainable", True)
    return PassThrough(
        replaces, residual_first, name=operation.name, dtype=policy, trainable=trainable
    )


def _is_invisible(call: Call, dtype: str, has_masks: bool) -> bool:
    """Whether the call does nothing but compute its result, in `dtype`."""
    operation = call.operation
    if call.kwargs.get("training") is not None or call.outputs[0].dtype != dtype:
        return False
    if not isinstance(operation, keras.Layer):
        return not has_masks  # An operation drops the mask, which a norm would pass on.
    plain = operation.activity_regularizer is None and not user_classes(operation)
    return plain and operation.compute_dtype == dtype


def _residual(call: Call, add: Call) -> keras.KerasTensor | None:
    """What `add` adds to the result of `call`, if that is all it does, without broadcasting."""
    cls, (result,) = type(add.operation), call.outputs
    if not (cls.__module__.startswith("keras.") and cls.__name__ == "Add"):
        return None
    others = [operand for operand in keras.tree.flatten(add.args) if operand is not result]
    if len(others) != 1 or not isinstance(others[0], keras.KerasTensor):
        return None
    (other,) = others
    is_dense = not (other.sparse or other.ragged or result.ragged)
    alike = (other.shape, other.dtype) == (result.shape, result.dtype)
    return other if is_dense and alike and _is_invisible(add, result.dtype, False) else None


def _order(function: keras.Function) -> tuple[list[Any], dict[Any, Any]]:
    """The order of the weights, and the `training` argument that reaches each layer."""
    reaches, pinned = {}, None
    for call in Graph(function).calls:
        pinned = call.kwargs.get("training", pinned)
        if isinstance(call.operation, keras.Layer) and modes.sensitive(layer_paths(call.operation)):
            reaches[call.node] = pinned
    return editing.weighted_layers(function), reaches


def _try_adds(editor: Editor, pairs: dict[Call, tuple[Call, keras.KerasTensor]]) -> bool:
    """Move the residuals to the norms, unless a graph would then run in another order.

    Keras orders layers by depth, and weight files and lists go by that order.
    """
    for call, (add, residual) in pairs.items():
        editing.set_arguments(call.node, *call.args, **call.kwargs | {"residual": residual})
        editing.set_arguments(add.node, call.outputs[0])
    functions = {use.graph.function for call in pairs for use in editor.calls_of[call.operation]}
    fresh = {f: compat.retraced(f) for f in functions}
    if all(_order(old) == _order(new) for old, new in fresh.items()):
        return True
    for call, (add, _) in pairs.items():
        for one in (call, add):
            editing.set_arguments(one.node, *one.args, **one.kwargs)
    return False


def _fuse_adds(editor: Editor, norms: Collection[keras.Layer]) -> None:
    followers, pairs = Followers(editor), {}
    for graph in editor.graphs:
        for norm in graph.function.operations:  # Of two norms before an add, the later gets it.
            if norm not in norms or activation_of(norm) is not None:
                continue
            calls = editor.calls_of[norm]
            add = followers.of(calls[0])
            if add is None or not all(map(followers.of, calls)):
                continue
            once = len(compat.nodes_of(norm)) == len(compat.nodes_of(add.operation)) == 1
            residual = _residual(calls[0], add)
            if once and residual is not None and calls[0].arguments.get("residual") is None:
                pairs[add.operation] = calls[0], add, residual
    candidates = {call: (add, residual) for call, add, residual in pairs.values()}
    runs = {c: i for graph in editor.graphs for i, c in enumerate(graph.function.operations)}
    # A residual that comes from before the norm's own input leaves the depths as they are.
    early = {
        call: (add, residual)
        for call, (add, residual) in candidates.items()
        if runs[compat.origin(residual).operation] <= runs[compat.origin(call.input).operation]
    }
    for attempt in (candidates, early):
        if attempt and _try_adds(editor, attempt):
            for add, residual in attempt.values():
                first = keras.tree.flatten(add.args)[0] is residual
                editor.replace(add.operation, _pass_through(add.operation, residual.dtype, first))
            editor.commit()
            return


def _as_argument(activation: Activation, norm: keras.Layer) -> str | keras.Layer:
    if activation.name != "leaky_relu":
        return activation.name
    return keras.layers.LeakyReLU(activation.slope, name="leaky_relu", dtype=policy_of(norm))


def _fuse_activations(editor: Editor, norms: Collection[keras.Layer], has_masks: bool) -> None:
    def accepts(norm: keras.Layer, calls: list[Call]) -> bool:
        kinds = {recognize(call.operation) for call in calls}
        if len(kinds) > 1 or kinds & {None, Activation()} or activation_of(norm) is not None:
            return False
        return all(_is_invisible(call, norm.compute_dtype, has_masks) for call in calls)

    found = Followers(editor).activations(norms, accepts)
    dtypes: dict[keras.Operation, str] = {}
    for norm, calls in found.items():
        activation = recognize(calls[0].operation)
        assert activation is not None
        swapping.to_ours(norm, activation=_as_argument(activation, norm))
        dtypes |= {call.operation: norm.compute_dtype for call in calls}
    for operation, dtype in dtypes.items():
        for node in compat.nodes_of(operation):
            editing.set_arguments(node, node.input_tensors[0])
        editor.replace(operation, _pass_through(operation, dtype))
    if found:
        editor.commit()


def fuse(editor: Editor, norms: Iterable[keras.Layer]) -> None:
    """Fuse what follows each of `norms`, which are ours, wherever no result changes."""
    layers = all_layers(editor.models)
    hidden, has_masks = called_from_code(layers), masks.may_exist(layers)
    free = dict.fromkeys(norm for norm in norms if norm not in hidden and not user_classes(norm))
    if not has_masks:  # `Add` replaces the masked values of one operand with those of the other.
        _fuse_adds(editor, free)
    _fuse_activations(editor, free, has_masks)

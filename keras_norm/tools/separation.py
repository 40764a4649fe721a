"""Gives the residual and the activation of each norm to layers of their own, in place."""

import contextlib
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

import keras

from keras_norm.backends.keras_compat import mask_of
from keras_norm.layers import MovingStatsNormalization, swapping
from keras_norm.layers.pass_through import PassThrough
from keras_norm.models import compat, editing
from keras_norm.models.calls import bind, intercept
from keras_norm.models.editing import Editor
from keras_norm.models.graph import Call, function_of, why_no_graph
from keras_norm.models.layers import activation_of, layer_paths, policy_of
from keras_norm.ops.activations import recognize
from keras_norm.tools import fusion, masks, modes


def _arguments(node: Any) -> dict[str, Any]:
    return bind(node.operation.call, node.arguments.args, node.arguments.kwargs)


def _residuals(norm: keras.Layer) -> dict[Any, keras.KerasTensor]:
    given = {node: _arguments(node).get("residual") for node in compat.nodes_of(norm)}
    return {node: residual for node, residual in given.items() if residual is not None}


def is_fused(layer: keras.Layer) -> bool:
    """Whether `separate` would change `layer` or one of its calls in a graph."""
    if not isinstance(layer, MovingStatsNormalization):
        return isinstance(layer, PassThrough)
    has_keyword = any("residual" in _arguments(node) for node in compat.nodes_of(layer))
    return has_keyword or activation_of(layer) is not None


def _trace(model: keras.Layer, norms: Collection[keras.Layer] = ()) -> set[keras.Layer]:
    """Call `model` on symbolic inputs. Returns those of `norms` that got a residual."""
    # Not every model can be traced: without a graph, Keras keeps its input shapes but no dtypes.
    with contextlib.suppress(Exception):
        if (function := function_of(model)) is not None:
            return modes.given("residual", norms, model, function.input)
        shapes = compat.build_shapes(model)
        inputs = (keras.tree.map_shape_structure(keras.KerasTensor, shape) for shape in shapes)
        return modes.given("residual", norms, model, *inputs)
    return set()


def masked_alone(model: keras.Layer) -> set[keras.Layer]:
    """The norms that pass on a mask which their residual lacks, so that an `Add` would drop it."""
    paths, found = layer_paths(model), set()
    norms = [n for n in paths if isinstance(n, MovingStatsNormalization) and _residuals(n)]

    def record(norm: keras.Layer, call: Any, *args: Any, **kwargs: Any) -> Any:
        given = bind(call, args, kwargs)
        is_masked = any(given.get(name) is not None for name in ("mask", "inputs_mask"))
        if is_masked and given.get("residual") is not None and mask_of(given["residual"]) is None:
            found.add(norm)
        return call(*args, **kwargs)

    if norms and masks.may_exist(paths):
        with intercept(norms, record):  # The graph of a nested model does not show its masks.
            _trace(model)
    return found


def obstacles(model: keras.Layer, models: list[keras.Model]) -> dict[keras.Layer, str]:
    """The layers of `model` whose work `separate` cannot give to others, and why."""
    holders = fusion.called_from_code(fusion.all_layers([*models, model]))
    paths = layer_paths(model)
    norms = [norm for norm in paths if isinstance(norm, MovingStatsNormalization)]
    hidden = [norm for norm in norms if norm in holders or norm is model]
    fused = {norm: "an activation" for norm in hidden if activation_of(norm) is not None}
    if hidden and not fused:
        fused = dict.fromkeys(_trace(model, hidden), "a residual")
    fused |= {layer: "taken a layer's place" for layer in paths if isinstance(layer, PassThrough)}
    dropped = "its residual has no mask, so an `Add` would drop that of its input"
    problems = dict.fromkeys(masked_alone(model), dropped)
    for layer, what in fused.items():
        if layer in holders or layer is model:
            holder = holders.get(layer, model)
            where = f"no layer can be put into '{holder.name}': {why_no_graph(holder)}"
            problems[layer] = f"it has {what}, and {where}"
    return problems


def _replaced(layer: keras.Operation) -> Any:
    """The layer or operation that a pass-through layer stands for, or None."""
    if not (isinstance(layer, PassThrough) and layer.replaces):
        return None
    operation = keras.saving.deserialize_keras_object(layer.replaces)
    operation.name = layer.name
    if isinstance(operation, keras.Layer):
        operation.trainable, operation.dtype_policy = layer.trainable, policy_of(layer)
        operation.activity_regularizer = layer.activity_regularizer
    return operation


def _append(editor: Editor, norm: keras.Layer, layer: keras.Layer, operands: dict) -> None:
    """Put `layer` behind `norm`. As the last, it takes the regularizer and an output's name."""
    layer.name = editor.unused_name(f"{norm.name}_{layer.name}")
    outputs = (call.outputs[0] for call in editor.calls_of[norm] if call.is_output)
    if any(compat.origin(tensor).operation is norm for tensor in outputs):
        layer.name, norm.name = norm.name, editor.unused_name(f"{norm.name}_norm")
    layer.activity_regularizer, norm.activity_regularizer = norm.activity_regularizer, None
    editor.append(norm, layer, operands)


def _separate_activations(editor: Editor, norms: Iterable[keras.Layer]) -> None:
    def accepts(norm: keras.Layer, calls: list[Call]) -> bool:
        own, before = recognize(activation_of(norm)), [_replaced(c.operation) for c in calls]
        return own is not None and all(one is not None and recognize(one) == own for one in before)

    norms = [norm for norm in norms if activation_of(norm) is not None]
    found = fusion.Followers(editor).activations(norms, accepts)
    for layer in dict.fromkeys(call.operation for calls in found.values() for call in calls):
        editor.replace(layer, _replaced(layer))
    holders = Counter(
        part for layer in fusion.all_layers(editor.models) for part in {*compat.sublayers(layer)}
    )
    for norm in norms:
        activation = activation_of(norm)
        swapping.to_ours(norm, activation=None)
        if norm not in found:
            # A layer that others hold too can take neither this norm's name nor its regularizer.
            if not isinstance(activation, keras.Layer) or holders[activation] > 1:
                options = {"dtype": policy_of(norm), "trainable": norm.trainable}
                activation = keras.layers.Activation(activation, name="activation", **options)
            _append(editor, norm, activation, dict.fromkeys(compat.nodes_of(norm)))


def _separate_adds(editor: Editor, norms: Iterable[keras.Layer]) -> None:
    followers = fusion.Followers(editor)
    for norm in norms:
        residuals = _residuals(norm)
        for node in compat.nodes_of(norm):
            given = _arguments(node)
            inputs = given.pop("inputs")
            if given.get("mask") is None and given.get("inputs_mask") is not None:
                given["mask"] = given["inputs_mask"]
            kept = {k: v for k, v in given.items() if "residual" not in k and k != "inputs_mask"}
            editing.set_arguments(node, inputs, **kept)
        if not residuals:
            continue
        readers = [followers.of(call) for call in editor.calls_of[norm]]
        following: set[Any] = {None if reader is None else reader.operation for reader in readers}
        after = following.pop()
        is_add = not following and fusion.stands_for_add(after)
        if not is_add or len(compat.nodes_of(after)) != len(residuals):
            add = keras.layers.Add(name="add", dtype=policy_of(norm), trainable=norm.trainable)
            _append(editor, norm, add, residuals)
            continue
        add = _replaced(after)
        for node in compat.nodes_of(after):
            (result,) = node.input_tensors
            operands = [result, residuals[compat.nodes_of(norm)[compat.origin(result).node_index]]]
            operands = operands[::-1] if after.residual_first else operands
            editing.set_arguments(node, *([operands] if isinstance(add, keras.Layer) else operands))
        editor.replace(after, add)


def separate(editor: Editor, norms: Iterable[keras.Layer], layers: Iterable[keras.Layer]) -> None:
    """Leave `norms` only normalizing, and no pass-through layer among `layers`."""
    norms = [norm for norm in norms if norm in editor.calls_of]
    _separate_activations(editor, norms)
    editor.commit()
    _separate_adds(editor, norms)
    for layer in layers:
        if isinstance(layer, PassThrough) and compat.nodes_of(layer):
            editor.replace(layer, keras.layers.Identity(name=layer.name, dtype=layer.dtype_policy))
    editor.commit()

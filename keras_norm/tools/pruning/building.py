"""Makes the copy of a model that has only the channels that are kept."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_norm.models import compat
from keras_norm.models.layers import activation_of
from keras_norm.tools import copying
from keras_norm.tools.pruning.channels import Change
from keras_norm.tools.pruning.tracing import Trace
from keras_norm.tools.rewriter import Replacement


def _initializers(layer: keras.Layer) -> dict[str, keras.Initializer]:
    found = {k: v for k, v in vars(layer).items() if isinstance(v, keras.Initializer)}
    return {key: found[key] for key in found.keys() & copying.config_of(layer)} if found else {}


def _restore_initializers(layer: keras.Layer, twin: keras.Layer) -> None:
    for key, initializer in _initializers(layer).items():
        if np.size(getattr(initializer, "value", 0)) == 1:  # An array would have the old shape.
            setattr(twin, key, initializer)


def _narrower(operation: keras.Operation, changes: dict[str, Any]) -> keras.Operation:
    """An unbuilt copy."""
    if not isinstance(operation, keras.Layer):
        return type(operation)(**changes, name=operation.name)
    # Random values would be overwritten, and JAX compiles a generator for each new shape.
    changes |= dict.fromkeys(_initializers(operation), "zeros")
    if isinstance(activation := activation_of(operation), keras.Layer):
        changes["activation"] = _narrower(activation, {})  # Its config would build it too wide.
    twin = copying.from_config(operation, **changes)
    twin.activity_regularizer = operation.activity_regularizer
    return twin


def _fill(layer: keras.Layer, twin: keras.Layer, change: Change, kept: np.ndarray) -> None:
    activation = activation_of(twin)
    if isinstance(activation, keras.Layer):
        if layer.activation.built and not activation.built:
            activation.build(compat.nodes_of(twin)[0].outputs[0].shape)
        _restore_initializers(layer.activation, activation)
    _restore_initializers(layer, twin)
    whole = change.weights(kept)
    for name, value in whole.items():
        getattr(twin, name).assign(value)
    assigned = {id(getattr(twin, name)) for name in whole}
    is_new = "bias" in whole and layer.bias is None
    variables = [v for v in twin.variables if not (is_new and v is twin.bias)]
    for source, variable in zip(layer.variables, variables, strict=True):
        copying.copy_settings(variable, source)
        if id(variable) not in assigned:
            value = np.array(ops.convert_to_numpy(source))
            for (owner, axis), ids in change.cuts.items():
                value = value.compress(kept[ids], axis) if owner == id(source) else value
            variable.assign(value)


def build(trace: Trace, kept: np.ndarray) -> keras.Model:
    rewriter, twins = trace.rewriter, {}
    for operation, calls in rewriter.calls_of.items():
        arrays = [*trace.touched[operation], trace.outputs.get(operation, np.zeros(0, int))]
        if isinstance(operation, keras.Model) or all(kept[ids].all() for ids in arrays):
            continue
        changes = trace.changes[operation].config(kept)
        # A layer is made anew even if it has no weights, because it saves the shape that it got.
        if changes or isinstance(operation, keras.Layer):
            twins[operation] = _narrower(operation, changes)
            rewriter.plan |= dict.fromkeys(calls, Replacement([twins[operation]]))
    for key, (tensor, flow) in trace.nested_inputs.items():
        if flow.axis is not None and tensor.shape[flow.axis] is not None:
            shape = list(tensor.shape)
            shape[flow.axis] = int(kept[flow.ids].sum())
            rewriter.input_shapes[key] = tuple(shape)
    model = rewriter.build()
    for layer, twin in twins.items():
        if isinstance(layer, keras.Layer):
            _fill(layer, twin, trace.changes[layer], kept)
    return model

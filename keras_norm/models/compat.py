"""What Keras does not publish about a model's structure. `test_compat.py` checks each reading.

Editing a graph and copying an object rewrite Keras's own bookkeeping, and so stay in
`models/editing.py` and in the copying modules of `tools`.
"""

from collections.abc import Iterable
from typing import Any

import keras

from keras_norm import stack

# Attributes that the tools replace for the length of a call.
TRAINABLE_FLAG, RUN_GRAPH = "_trainable", "_run_through_graph"


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    return layer._layers  # type: ignore[no-any-return]


def nodes_of(operation: keras.Operation) -> list[Any]:
    """One for each call of `operation` on Keras tensors."""
    return operation._inbound_nodes  # type: ignore[no-any-return]


def origin(tensor: keras.KerasTensor) -> Any:
    """The `operation` that made `tensor`, and the `node_index` of that call."""
    return tensor._keras_history


def functional_of(model: keras.Sequential) -> keras.Model | None:
    return model._functional


def nodes_by_depth(function: keras.Function) -> dict[int, list[Any]]:
    return function._nodes_by_depth  # type: ignore[no-any-return]


def retraced(function: keras.Function) -> keras.Function:
    """The graph that now lies between the function's inputs and outputs."""
    return keras.Function(function._inputs_struct, function._outputs_struct, name="retraced")


def build_shapes(layer: keras.Layer) -> Iterable[Any]:
    return layer._build_shapes_dict.values()  # type: ignore[no-any-return]


def reduced_axes(norm: keras.Layer) -> tuple[int, ...]:
    return tuple(norm._reduction_axes)


def compiled_loss_weights(model: keras.Model) -> Any:
    return model._compile_loss._user_loss_weights


def set_own_flags(model: keras.Model, trainable: bool, policy: keras.DTypePolicy) -> None:
    """The properties would overwrite those of every layer."""
    model._trainable, model._dtype_policy = trainable, policy


def copy_remat_mode(source: keras.Layer, twin: keras.Layer) -> None:
    """A layer takes its mode from the `RematScope` in which it is created."""
    twin._remat_mode = source._remat_mode


def in_tensorflow_remat() -> bool:
    return keras.backend.backend() == "tensorflow" and stack.is_within(
        lambda frame: frame.f_code.co_qualname.startswith("recompute_grad.")
    )

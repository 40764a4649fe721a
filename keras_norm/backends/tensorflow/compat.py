"""The names that TensorFlow and its Keras trainer do not publish. `test_compat.py` checks each."""

import ctypes
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python import _pywrap_tfe
from tensorflow.python.eager.context import context
from tensorflow.python.eager.execute import execute
from tensorflow.python.eager.forwardprop_util import pack_tangents
from tensorflow.python.eager.record import could_possibly_record, stop_recording
from tensorflow.python.framework import ops as framework
from tensorflow.python.framework.op_def_library import apply_op

from keras_norm import stack
from keras_norm.maths import Tensor

__all__ = ["apply_op", "could_possibly_record", "stop_recording", "xla"]

LIBRARY = ctypes.CDLL(_pywrap_tfe.__file__)  # A lookup reaches the libraries that it links to.
_KERAS_STEPS = ("one_step_on_data", "one_step_on_data_distributed", "multi_step_on_data")


def execute_eagerly(name: str, results: int, inputs: list[Tensor], attributes: Any) -> list[Tensor]:
    return list(execute(name, results, inputs, attributes, context()))


def in_forward_mode(tensors: Sequence[Tensor]) -> bool:
    return bool(pack_tangents(tensors).tangents)


def under_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def traces_a_keras_step() -> bool:
    """Whether the graph in hand is one of Keras's trainer, and not a user's of the same name."""
    name = getattr(tf.compat.v1.get_default_graph(), "name", "")
    if name not in _KERAS_STEPS:
        return False
    # AutoGraph puts `tf__` before the name of a function that it has converted.
    frame = stack.find(lambda frame: frame.f_code.co_name.removeprefix("tf__") == name)
    return frame is not None and frame.f_globals.get("__name__", "").startswith("keras.")


def exempt_from_autograph(function: Any) -> None:
    """What `do_not_convert` does, without a wrapper around every eager call."""
    function.autograph_info__ = None


def is_recomputing() -> bool:
    return stack.is_within(lambda frame: frame.f_code.co_name == "inner_recompute_grad")


def outermost_graph() -> Any:
    """That of the outermost function being traced, or None when executing eagerly."""
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    while getattr(getattr(graph, "outer_graph", None), "building_function", False):
        graph = graph.outer_graph  # type: ignore[union-attr]
    return graph


def owned_by(owner: Any) -> dict[Any, Any]:
    """A dict that lives as long as a graph or a variable does, even if its values refer to that."""
    if not hasattr(owner, "_keras_norm"):
        owner._keras_norm = types.SimpleNamespace(entries={})  # TensorFlow would track a dict.
    return owner._keras_norm.entries  # type: ignore[no-any-return]


def custom_gradient(function: Callable[..., Any], *inputs: Tensor) -> list[Tensor]:
    """`tf.custom_gradient(function)(*inputs)`, without keeping its graph alive for good.

    TensorFlow puts the gradient's closure in a global registry. Here the graph owns it instead.
    """
    results = list(tf.custom_gradient(function)(*inputs))
    if (graph := outermost_graph()) is not None:
        registry = framework._gradient_registry._registry
        name = results[0].op.get_attr("_gradient_op_type").decode()
        gradient = registry[name]["type"]
        owned_by(graph)[name] = gradient
        registry[name] = {**registry[name], "type": weakref.proxy(gradient)}
        weakref.finalize(gradient, registry.pop, name, None)
    return results

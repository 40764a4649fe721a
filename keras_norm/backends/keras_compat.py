"""The names that Keras does not publish and the layers need. `test_compat.py` checks each."""

import contextlib
import inspect
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras

from keras_norm import stack
from keras_norm.maths import Tensor

in_stateless_scope: Callable[[], bool] = sys.modules[
    keras.StatelessScope.__module__
].in_stateless_scope


ATTACHED_MASK = "_keras_mask"
"""The attribute that holds the mask of a tensor, if that takes attributes."""

PROPERTIES = ("_trainable", "_dtype_policy")
"""The attributes behind a layer's `trainable` and `dtype_policy`."""

own_value: Callable[[keras.Variable], Tensor] = operator.attrgetter("_value")

_global_state = sys.modules["keras.src.backend.common.global_state"]


def redirects_variables() -> bool:
    """Whether a stateless scope or a choice of device may give a variable another value."""
    state = vars(_global_state.GLOBAL_STATE_TRACKER)
    return state.get("stateless_scope") is not None or state.get("torch_device") is not None


def own_values(variables: Iterable[keras.Variable]) -> list[Tensor]:
    return [variable._value for variable in variables]


def set_own_value(variable: keras.Variable, value: Tensor) -> None:
    variable._value = value


def resolved_keywords(layer: keras.Layer, kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """`kwargs` with the `training` in force, if an eager call leaves Keras nothing else to do."""
    state = vars(_global_state.GLOBAL_STATE_TRACKER)
    own = layer.__dict__  # PyTorch's modules are slow to find an attribute.
    if not own["_called"] or own["_losses"] or own["activity_regularizer"] is not None:
        return None
    if state.get("distribution") is not None or len(own["_call_context_args"]) > 1:
        return None
    if "call" in own or redirects_variables():
        return None
    if (context := state.get("current_call_ctx")) is None:
        return kwargs
    training = context.get_value("training")
    # Keras would pass another value on to the calls that follow.
    return (
        {**kwargs, "training": training} if kwargs.get("training", training) is training else None
    )


def mask_of(tensor: Tensor) -> Tensor:
    """The mask that Keras propagates with `tensor`, or None."""
    return sys.modules["keras.src.backend.common.masking"].get_keras_mask(tensor)


def readers_of(layer: keras.Layer) -> list[keras.Operation]:
    """The operations that have been called on the layer's symbolic outputs."""
    return [node.operation for node in layer._outbound_nodes]


def is_inferring_shapes() -> bool:
    """Whether Keras runs this call only to learn the shapes of its outputs."""
    return stack.is_within(lambda frame: frame.f_code.co_name == "compute_output_spec")


def is_listing_torch_parameters() -> bool:
    """Whether Keras reads a layer's `variables` in order to register them with PyTorch."""
    if keras.backend.backend() != "torch" or sys.modules["torch"].compiler.is_compiling():
        return False
    return stack.is_within(lambda frame: frame.f_code.co_qualname == "TorchLayer._track_variables")


def register_with_torch(layer: keras.Layer, weights: Iterable[keras.Variable]) -> None:
    """Add new `weights` to the parameters of a layer that has listed its own, or replace some."""
    if hasattr(layer, "_torch_params"):
        layer._torch_params.update({weight.path: weight.value for weight in weights})


def add_replicated_weight(layer: keras.Layer, **arguments: Any) -> keras.Variable:
    """`layer.add_weight`, beyond the reach of the user's layout rules."""
    distribution = keras.distribution.distribution()
    if distribution is None:
        return layer.add_weight(**arguments)
    layout = keras.distribution.TensorLayout(
        [None] * len(arguments["shape"]), distribution.device_mesh
    )
    if "layout" in inspect.signature(layer.add_weight).parameters:
        return layer.add_weight(**arguments, layout=layout)
    with keras.StatelessScope():  # It puts off the initialization until the layout is set.
        variable = layer.add_weight(**arguments)
        variable._layout = layout.backend_layout
    return variable


@contextlib.contextmanager
def rebuilding(layer: keras.Layer) -> Iterator[None]:
    """A context in which a built layer takes new variables and sublayers, under its own path."""
    parent = (layer.path or "").rpartition("/")[0]
    layer._tracker.unlock()
    with keras.name_scope(layer.name, caller=layer, override_parent=parent or None):
        yield
    if hasattr(layer, "_torch_params"):  # A first listing would add keys to a `state_dict`.
        layer._post_build()
    layer._lock_state()


def remove(layer: keras.Layer, name: str) -> None:
    """Delete an attribute of `layer`, and stop tracking the variable or layer that it holds."""
    value = getattr(layer, name)
    if isinstance(value, keras.Variable):
        layer._untrack_variable(value)
    layer._tracker.untrack(value)
    with contextlib.suppress(AttributeError):  # TensorFlow sets nothing that the class has already.
        delattr(layer, name)


def change_class(layer: keras.Layer, cls: type) -> None:
    """Make `layer` an instance of `cls`, with what Keras derives from a class at construction."""
    layer.__class__ = cls
    wrapper = vars(layer)["build"]  # Its closure holds the old class's method.
    cells = dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__, strict=True))
    wrapper.__wrapped__ = cells["original_build_method"].cell_contents = cls.build.__get__(layer)  # type: ignore[attr-defined]
    signature = inspect.signature(layer.call)
    names = "call_signature_parameters"
    vars(layer).update({"_call_signature": signature, names: list(signature.parameters)})

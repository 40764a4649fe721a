"""The names that Keras does not publish and the layers need. `test_compat.py` checks each."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_norm import stack
from keras_norm.maths import Tensor

in_stateless_scope: Callable[[], bool] = sys.modules[
    keras.StatelessScope.__module__
].in_stateless_scope


def mask_of(tensor: Tensor) -> Tensor:
    """The mask that Keras propagates with `tensor`, or None."""
    return sys.modules["keras.src.backend.common.masking"].get_keras_mask(tensor)


def is_inferring_shapes() -> bool:
    """Whether Keras runs this call only to learn the shapes of its outputs."""
    return stack.is_within(lambda frame: frame.f_code.co_name == "compute_output_spec")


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

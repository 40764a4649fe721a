"""Names the class of a layer or operation. Keras does not export those of `keras.ops`."""

import keras

from keras_norm.models.layers import NORMS, subclass_note


def kind_of(operation: keras.Operation) -> str:
    """Such as "Conv2D", "ops.Add" or "norm". Empty if a user's code decides what it computes."""
    ours = [
        cls
        for cls in type(operation).__mro__
        if cls.__module__.partition(".")[0] in ("keras", "keras_norm")
    ]
    if not isinstance(operation, keras.Layer):
        return f"ops.{ours[0].__name__}" if ours[0] is type(operation) else ""
    if subclass_note(operation, "__call__", "_merge_function"):
        return ""
    return "norm" if isinstance(operation, NORMS) else ours[0].__name__

"""Finds a model's layers, and reads stock batch normalization and ours in one way."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_norm import arguments
from keras_norm.layers import MovingStatsNormalization

NORMS = (keras.layers.BatchNormalization, MovingStatsNormalization)


def check_model(model: Any) -> None:
    if not isinstance(model, keras.Layer):
        raise arguments.invalid("model", model, "a Keras model")
    if not model.built:
        raise ValueError(
            "Argument `model` must be built. Give it an `Input`, or call it on a batch first. "
            f"Received: the unbuilt model '{model.name}'"
        )


def layer_paths(model: keras.Layer) -> dict[keras.Layer, str]:
    """`model` and every layer inside it, with names such as `backbone/bn1`."""
    paths = {model: model.name}

    def visit(parent: keras.Layer, prefix: str) -> None:
        for layer in parent._layers:
            if layer not in paths:
                paths[layer] = prefix + layer.name
                visit(layer, f"{paths[layer]}/")

    visit(model, "")
    return paths


def user_classes(layer: keras.Layer) -> list[type]:
    """The classes that a user put between `layer` and `keras.Layer`."""
    classes = type(layer).__mro__
    return [
        cls
        for cls in classes[: classes.index(keras.Layer)]
        if cls.__module__.partition(".")[0] not in ("keras", "keras_norm")
    ]


def overrides(layer: keras.Layer, *methods: str) -> list[str]:
    """Those of `methods` that a user's class defines for `layer`."""
    return [name for name in methods if any(name in vars(cls) for cls in user_classes(layer))]


def subclass_note(layer: keras.Layer) -> str:
    return f"its class, {type(layer).__name__}, is a subclass that may compute something else"


def is_frozen(norm: keras.Layer) -> bool:
    return not norm.trainable or getattr(norm, "freeze_statistics", False)


def activation_of(layer: keras.Layer) -> Any:
    """The activation that `layer` applies last, or None."""
    activation = getattr(layer, "activation", None)
    return None if activation is keras.activations.linear else activation


def reduced_axes(norm: keras.Layer) -> tuple[int, ...]:
    return tuple(norm._reduction_axes)


def wide(tensor: Any) -> np.ndarray:
    """A tensor or variable as a new float64 array."""
    return np.array(ops.convert_to_numpy(tensor), np.float64)

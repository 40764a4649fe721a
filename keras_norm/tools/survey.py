"""Finds a model's layers, and reads stock batch normalization and ours in one way."""

import inspect
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
import rich.box
import rich.console
import rich.markup
import rich.table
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


def bind(function: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """A call's arguments by name, less those that only pass through to inner layers."""
    signature = inspect.signature(function)
    accepted = {name: value for name, value in kwargs.items() if name in signature.parameters}
    return {**signature.bind_partial(*args, **accepted).arguments, **kwargs}


def wide(tensor: Any) -> np.ndarray:
    """A tensor or variable as a new float64 array."""
    return np.array(ops.convert_to_numpy(tensor), np.float64)


def table(headings: Iterable[str], rows: Iterable[Iterable[Any]]) -> str:
    content = rich.table.Table(*headings, box=rich.box.MARKDOWN, show_edge=False)
    for row in rows:
        content.add_row(*(rich.markup.escape(str(cell)) for cell in row))
    # Wide enough that no name is cut short.
    console = rich.console.Console(width=1000, color_system=None, force_jupyter=False, emoji=False)
    with console.capture() as captured:
        console.print(content)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())

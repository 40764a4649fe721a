"""Finds the layers that have scale and shift weights, and names them."""

import collections
import math
from typing import Any

import keras

from keras_norm import arguments, axes
from keras_norm.layers import MovingStatsNormalization, ScaleShift
from keras_norm.models.layers import layer_paths

SUPPORTED = (
    MovingStatsNormalization,
    ScaleShift,
    keras.layers.BatchNormalization,
    keras.layers.LayerNormalization,
    keras.layers.GroupNormalization,
    keras.layers.RMSNormalization,
)
_KINDS = ", ".join(kind.__name__ for kind in SUPPORTED)


def weights_of(layer: keras.Layer) -> dict[str, keras.Variable]:
    """The learned scale, as "gamma", and the learned shift, as "beta"."""
    if isinstance(layer, keras.layers.RMSNormalization):
        return {"gamma": layer.scale} if layer.built else {}
    names = ("gamma", "beta") if isinstance(layer, SUPPORTED) else ()
    return {name: getattr(layer, name) for name in names if getattr(layer, name, None) is not None}


def shapes_of(layer: keras.Layer) -> dict[str, tuple[int, ...]]:
    return {name: tuple(variable.shape) for name, variable in weights_of(layer).items()}


def size_of(layer: keras.Layer) -> int:
    return sum(map(math.prod, shapes_of(layer).values()))


def is_paired(layer: keras.Layer) -> bool:
    """Whether removing a channel takes zeroing an entry of gamma and the same entry of beta."""
    if len(weights_of(layer)) < 2 or not isinstance(layer, ScaleShift):
        return len(weights_of(layer)) == 2
    shape = [None] * (layer.input_spec.ndim if layer.input_spec else 0)
    same = axes.resolve("axis", layer.axis, shape) == axes.resolve("axis", layer.shift_axis, shape)
    return same and not layer.shift_first


def candidates(model: keras.Layer) -> dict[str, keras.Layer]:
    """The layers that can have a block, by name, or by path where a name is not unique."""
    found = [(path, layer) for layer, path in layer_paths(model).items() if weights_of(layer)]
    names = collections.Counter(layer.name for _, layer in found)
    named: dict[str, keras.Layer] = {}
    for path, layer in found:
        name = layer.name if names[layer.name] == 1 else path
        named[f"{name}:{len(named)}" if name in named else name] = layer
    return named


def _names_within(model: keras.Layer, choice: Any, named: dict[str, keras.Layer]) -> list[str]:
    """The candidates that a layer, a nested model or the name of either stands for."""
    if isinstance(choice, str) and choice in named:
        return [choice]
    roots = [
        layer
        for layer, path in layer_paths(model).items()
        if choice is layer or choice in (path, layer.name)
    ]
    within = {id(layer) for root in roots for layer in layer_paths(root)}
    return [name for name, layer in named.items() if id(layer) in within]


def select(model: Any, layers: Any) -> dict[str, keras.Layer]:
    """The layers that the argument `layers` asks for, by the names of their blocks."""
    if not isinstance(model, keras.Layer) or not model.built:
        raise arguments.invalid("model", model, "a built Keras model: call it on a batch first")
    named = candidates(model)
    if not named:
        raise arguments.invalid("model", model, f"a model with learned weights in any of {_KINDS}")
    if layers is not None:
        single = isinstance(layers, str | keras.Layer) or not hasattr(layers, "__iter__")
        choices = [layers] if single else list(layers)
        names = [_names_within(model, choice, named) for choice in choices]
        if not (names and all(names)):
            wrong = [choice for choice, found in zip(choices, names, strict=True) if not found]
            raise arguments.invalid("layers", wrong, f"layers or names among {list(named)}")
        named = {name: named[name] for found in names for name in found}
    for name, layer in named.items():
        if not any(type(layer).call is kind.call for kind in SUPPORTED):
            raise ValueError(
                f"Layer '{name}' overrides `call`, so how it uses its weights is unknown. Leave it "
                f"out with `layers`. Received: a layer of class {type(layer).__name__}"
            )
    return named

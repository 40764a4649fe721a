"""Finds the layers that have scale and shift weights, and names them."""

import collections
import math
from collections.abc import Iterable
from typing import Any

import keras

from keras_norm import arguments, axes
from keras_norm.layers import MovingStatsNormalization, ScaleShift
from keras_norm.models.layers import check_model, chosen, layer_paths, subclass_note
from keras_norm.port.layers import BatchStatisticsNormalization

SUPPORTED = (
    MovingStatsNormalization,
    ScaleShift,
    BatchStatisticsNormalization,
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


def select(model: keras.Layer, layers: Any) -> dict[str, keras.Layer]:
    """The layers that `layers` asks for, in its order, by the names of their blocks."""
    check_model(model)
    named = candidates(model)
    if not named:
        raise arguments.invalid("model", model, f"a model with learned weights in any of {_KINDS}")
    if layers is not None:
        names = {layer: name for name, layer in named.items()}
        single = isinstance(layers, str | keras.Layer) or not isinstance(layers, Iterable)
        named = {
            names[layer]: layer
            for choice in ([layers] if single else layers)
            for layer in (
                [named[choice]]
                if isinstance(choice, str) and choice in named
                else chosen(model, [choice], names)
            )
        }
        if not named:
            raise arguments.invalid("layers", layers, f"some of {list(names.values())}")
    owners: dict[int, str] = {}
    for name, layer in named.items():
        problem = subclass_note(layer)
        for variable in weights_of(layer).values():
            if owners.setdefault(id(variable), name) != name:
                problem = f"it shares its weights with the layer '{owners[id(variable)]}'"
        if problem:
            raise ValueError(
                f"Layer '{name}' can have no Fisher block: {problem}. Leave it out with `layers`."
            )
    return named

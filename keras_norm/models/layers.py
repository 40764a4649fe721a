"""Finds a model's layers, and reads stock batch normalization and ours in one way."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_norm import arguments
from keras_norm.layers import BatchNormalization, MovingStatsNormalization
from keras_norm.layers.warmup import Warmup
from keras_norm.models import compat

NORMS = (keras.layers.BatchNormalization, MovingStatsNormalization, BatchNormalization)
STEP_FUNCTIONS = ("train_function", "test_function", "predict_function")
# The methods through which a subclass can change what a norm, dense layer or convolution computes.
_COMPUTATION = ("call", "kernel", "convolution_op")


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
        for layer in compat.sublayers(parent):
            if layer not in paths and not isinstance(layer, Warmup):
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


def subclass_note(layer: keras.Layer, *others: str) -> str | None:
    """Why `layer` may not compute what its Keras or keras_norm class does, or None if it does.

    `others` are further methods that the caller relies on.
    """
    if methods := overrides(layer, *_COMPUTATION, *others):
        return f"its class, {type(layer).__name__}, is a subclass with its own `{methods[0]}`"
    return None


def chosen(model: keras.Layer, layers: Any, among: Iterable[keras.Layer]) -> list[keras.Layer]:
    """Those of `among` that a tool's argument `layers` asks for, or all of them for None.

    It is a layer of `model`, a name or a path, or several. A layer stands for all inside it.
    """
    among = dict.fromkeys(among)
    if layers is None:
        return list(among)
    paths, known, found = layer_paths(model), defaultdict(list), set()
    for layer, path in paths.items():
        for key in {layer, path, layer.name}:
            known[key].append(layer)
    single = isinstance(layers, str | keras.Layer) or not isinstance(layers, Iterable)
    wrong, choices = [], [layers] if single else list(layers)
    for choice in choices:
        roots = known[choice] if isinstance(choice, str | keras.Layer) else []
        inside = [layer for root in roots for layer in layer_paths(root) if layer in among]
        found.update(inside)
        # A slice of `model.layers` has layers of every kind, but a name is there for a reason.
        if not (inside or (roots and isinstance(choice, keras.Layer))):
            wrong.append(choice)
    if wrong or (choices and not found):
        names = [paths[layer] for layer in among]
        requirement = f"layers, names or paths that are or hold some of {names}"
        raise arguments.invalid("layers", (wrong or choices)[0], requirement)
    return [layer for layer in among if layer in found]


def is_frozen(norm: keras.Layer) -> bool:
    return not norm.trainable or getattr(norm, "freeze_statistics", False)


def activation_of(layer: keras.Layer) -> Any:
    """The activation that `layer` applies last, or None."""
    activation = getattr(layer, "activation", None)
    return None if activation is keras.activations.linear else activation


def policy_of(layer: keras.Layer) -> keras.DTypePolicy:
    """The layer's own dtype policy, also where it was given a `DTypePolicyMap`."""
    policy = layer.dtype_policy
    if isinstance(policy, keras.dtype_policies.DTypePolicyMap):
        return policy[layer.path] if layer.path else policy.default_policy
    return policy


def wide(tensor: Any) -> np.ndarray:
    """A tensor or variable as a new float64 array."""
    return np.array(ops.convert_to_numpy(tensor), np.float64)

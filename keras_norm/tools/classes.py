"""Whether a model whose graph is rewritten can keep its class."""

import functools
import warnings
from collections.abc import Iterator
from typing import Any

import keras

from keras_norm.models import compat
from keras_norm.models.layers import STEP_FUNCTIONS, layer_paths, overrides
from keras_norm.tools.cloning import Cloner


def _configurations(value: Any) -> Iterator[tuple[str, str]]:
    """The class and name of each layer that a configuration lists."""
    if isinstance(value, keras.Layer):
        yield type(value).__name__, value.name
    elif isinstance(value, dict) and isinstance(value.get("config"), dict):
        yield value.get("class_name", ""), value["config"].get("name")
    elif isinstance(value, (dict, list, tuple)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _configurations(item)


def made_by_constructor(model: keras.Model) -> set[keras.Layer]:
    """The layers of a graph that loading would create anew, whatever had been saved."""
    if not overrides(model, "__init__", "get_config"):
        return set()
    try:
        with warnings.catch_warnings(action="ignore"):
            saved = set(_configurations(model.get_config()))
    except (NotImplementedError, TypeError, ValueError):  # It cannot be saved as it is, either.
        return set()
    layers = (layer for layer in model.layers if not isinstance(layer, keras.layers.InputLayer))
    return {layer for layer in layers if (type(layer).__name__, layer.name) not in saved}


def predicts_its_own_way(model: keras.Model) -> bool:
    """Whether a plain model of the same graph may predict something else, as a KerasHub task's."""
    return bool(overrides(model, "__call__", "predict", "predict_on_batch", "predict_step"))


def has_second_view(model: keras.Model) -> bool:
    """Whether a layer outside the graph, such as a feature extractor, holds a layer of it."""
    in_graph = set(model.layers)
    inside = {part for layer in in_graph for part in layer_paths(layer) if part.weights}
    outside = (layer for layer in compat.sublayers(model) if layer not in in_graph)
    return any(not inside.isdisjoint(layer_paths(layer)) for layer in outside)


@functools.cache
def _set_by_training() -> set[str]:
    model = keras.Model(name="blank")
    model.compile(keras.optimizers.SGD(name="sgd"), "mse", metrics=["mse"])
    return {*vars(model), *STEP_FUNCTIONS, "history", "_jax_state", "_eval_epoch_iterator"}


def adopt(plain: keras.Model, model: keras.Model, clone: Cloner) -> None:
    """Give `plain` the class and the further attributes of `model`. No constructor runs."""
    clone.substitute(model._tracker, plain._tracker)
    # PyTorch keeps the attributes that are layers apart.
    for name, value in {**vars(model), **vars(model).get("_modules", {})}.items():
        if not (hasattr(plain, name) or name in _set_by_training()):
            setattr(plain, name, clone(value))
    vars(plain)["_auto_config"] = vars(model).get("_auto_config")
    plain.__class__ = type(model)

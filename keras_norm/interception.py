"""Finds the layers inside any kind of model, and watches or changes their calls."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras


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


@contextlib.contextmanager
def replaced(layer: keras.Layer, name: str, value: Any) -> Iterator[None]:
    """An attribute swapped through `__dict__`, so that no framework tracks it."""
    attributes = vars(layer)
    with contextlib.ExitStack() as stack:
        if name in attributes:
            stack.callback(attributes.__setitem__, name, attributes[name])
        else:
            stack.callback(attributes.pop, name)
        attributes[name] = value
        yield


@contextlib.contextmanager
def intercept(layers: Iterable[keras.Layer], interceptor: Callable[..., Any]) -> Iterator[None]:
    """Within this context, each call of `layers` is `interceptor(layer, call, *args, **kwargs)`.

    `call` is the layer's own method. Functions that were traced earlier are not affected.
    """
    with contextlib.ExitStack() as stack:
        for layer in layers:
            call = functools.update_wrapper(
                functools.partial(interceptor, layer, layer.call), layer.call
            )
            stack.enter_context(replaced(layer, "call", call))
        yield

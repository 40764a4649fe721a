"""Watches or changes the calls of the layers inside any kind of model."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras

from keras_norm.backends.keras_compat import mask_of
from keras_norm.maths import Tensor
from keras_norm.models.compat import reduced_axes
from keras_norm.ops import tensors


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


def bind(function: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """A call's arguments by name, less those that only pass through to inner layers."""
    signature = inspect.signature(function)
    accepted = {name: value for name, value in kwargs.items() if name in signature.parameters}
    return {**signature.bind_partial(*args, **accepted).arguments, **kwargs}


def norm_mask(norm: keras.Layer, arguments: dict[str, Any]) -> Tensor:
    """The mask of a batch norm's statistics in a call with these bound `arguments`, or None.

    It has the rank of the input.
    """
    x, mask = arguments["inputs"], arguments.get("mask")
    mask = arguments.get("inputs_mask") if mask is None else mask
    if mask is None or getattr(norm, "ignores_masks", False):
        return None
    return tensors.aligned_mask(mask, x, reduced_axes(norm), leads=mask is mask_of(x))

"""Watches or changes the calls of the layers inside any kind of model."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras

from keras_norm.maths import Tensor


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


class _MaskAccess(keras.layers.Layer):
    """Being called on a tensor is the only public way to get or set its mask."""

    def __init__(self) -> None:
        super().__init__(name="mask_access", autocast=False)
        self.supports_masking = True
        self.built = True

    def call(self, inputs: Tensor, mask: Tensor = None, *, report: Callable[..., None]) -> Tensor:
        report(mask)
        return inputs


_mask_access = functools.cache(_MaskAccess)


def mask_of(tensor: Tensor) -> Tensor:
    """The mask that Keras propagates with `tensor`, or None."""
    masks: list[Tensor] = []
    _mask_access()(tensor, report=masks.append)
    return masks[0]


def with_mask(tensor: Tensor, mask: Tensor) -> Tensor:
    """`tensor`, which has no mask yet, with `mask` for Keras to propagate."""
    return tensor if mask is None else _mask_access()(tensor, mask=mask, report=lambda _: None)


def norm_mask(norm: keras.Layer, arguments: dict[str, Any]) -> Tensor:
    """The mask that a batch norm's statistics follow in a call with these bound `arguments`."""
    if getattr(norm, "ignores_masks", False):
        return None
    return arguments.get("inputs_mask") if arguments.get("mask") is None else arguments["mask"]

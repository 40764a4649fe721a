"""Watches or changes the calls of chosen layers, inside any kind of model."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras


@contextlib.contextmanager
def intercept(layers: Iterable[keras.Layer], interceptor: Callable[..., Any]) -> Iterator[None]:
    """Within this context, each call of `layers` is `interceptor(layer, call, *args, **kwargs)`.

    `call` is the layer's own method. Functions that were traced earlier are not affected.
    """
    with contextlib.ExitStack() as stack:
        for layer in layers:
            # Through `__dict__`, so that no framework tracks or saves the replacement.
            attributes = vars(layer)
            if "call" in attributes:
                stack.callback(attributes.__setitem__, "call", attributes["call"])
            else:
                stack.callback(attributes.pop, "call")
            replacement = functools.partial(interceptor, layer, layer.call)
            attributes["call"] = functools.update_wrapper(replacement, layer.call)
        yield

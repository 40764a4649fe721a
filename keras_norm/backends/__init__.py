"""Which path serves a call, how it joins autodiff, and how replicas talk, for each framework."""

import importlib

import keras

from keras_norm.backends.base import Backend

_PORTABLE = Backend()
_adapters: dict[str, Backend] = {}


def current() -> Backend:
    """The adapter of Keras's backend. Backends without one get the portable behaviour."""
    name = keras.backend.backend()
    if name not in _adapters:
        tuned = name in ("jax", "tensorflow", "torch")
        _adapters[name] = (
            importlib.import_module(f"{__name__}.{name}").Adapter() if tuned else _PORTABLE
        )
    return _adapters[name]


def choose(implementation: str) -> Backend:
    return current() if implementation == "auto" else _PORTABLE


current()  # Now, because a compiler cannot trace an import.

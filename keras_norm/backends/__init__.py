"""Which implementation serves a call, how it joins autodiff, and how replicas talk."""

import importlib

import keras

from keras_norm.backends.base import Backend

_NAME = keras.backend.backend()
_BACKEND: Backend = (
    importlib.import_module(f"{__name__}.{_NAME}.adapter").Adapter()
    if _NAME in ("jax", "tensorflow", "torch")
    else Backend()
)


def current() -> Backend:
    """What we need of Keras's backend. Those that do not train get the portable behaviour."""
    return _BACKEND


as_written = _BACKEND.as_written
"""Decorates what users call on tensors, perhaps from a traced function of their own."""

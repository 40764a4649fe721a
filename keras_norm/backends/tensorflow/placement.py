"""Where the operations that are being made will run, as far as tracing can tell."""

import contextlib
import contextvars
from collections.abc import Iterator

import tensorflow as tf

from keras_norm.backends.tensorflow import compat
from keras_norm.maths import Tensor

_never_saved = contextvars.ContextVar("never_saved", default=False)


@contextlib.contextmanager
def never_saved() -> Iterator[None]:
    """A context in which graphs may hold kernels, as the steps of Keras's trainer do."""
    token = _never_saved.set(True)
    try:
        yield
    finally:
        _never_saved.reset(token)


def stays_on_this_cpu() -> bool:
    """Whether the graph in hand is never saved, and has only one device to run on."""
    private = _never_saved.get() or compat.traces_a_keras_step()
    return private and len(tf.config.list_logical_devices()) == 1


def device_kind(x: Tensor) -> str:
    """Where nothing has placed `x` yet, TensorFlow prefers an accelerator."""
    if kind := tf.DeviceSpec.from_string(x.device).device_type:
        return str(kind).lower()
    kinds = {device.device_type.lower() for device in tf.config.list_logical_devices()}
    return str(min(kinds - {"cpu"}, default="cpu"))


def has_remote_devices() -> bool:
    tasks = {device.name.partition("/device:")[0] for device in tf.config.list_logical_devices()}
    return len(tasks) > 1

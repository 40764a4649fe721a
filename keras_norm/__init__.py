"""Normalization layers for Keras 3, on every backend."""

import keras

from keras_norm import callbacks, fisher, ops, port
from keras_norm.layers import CrossMapNormalization, MovingStatsNormalization, ScaleShift
from keras_norm.ops.replicas import unreplicated
from keras_norm.tools import convert, diagnose, fold, recalibrate

__version__ = "0.1.0"

__all__ = [
    "CrossMapNormalization",
    "MovingStatsNormalization",
    "ScaleShift",
    "callbacks",
    "convert",
    "custom_objects",
    "diagnose",
    "fisher",
    "fold",
    "ops",
    "port",
    "recalibrate",
    "unreplicated",
]


# Now, because a user may clear Keras's registry.
_REGISTERED = {
    name: registered
    for name, registered in keras.saving.get_custom_objects().items()
    if name.startswith("keras_norm>")
}


def custom_objects() -> dict[str, type]:
    """The saveable classes by name, for `keras.saving.load_model(custom_objects=...)`."""
    return {**_REGISTERED, **{cls.__name__: cls for cls in _REGISTERED.values()}}

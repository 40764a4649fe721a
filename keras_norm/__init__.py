"""Normalization layers for Keras 3, on every backend."""

from keras_norm import callbacks, fisher, ops, port, saving
from keras_norm.layers import CrossMapNormalization, MovingStatsNormalization, ScaleShift
from keras_norm.ops.replicas import unreplicated
from keras_norm.tools import convert, diagnose, fold, recalibrate

__version__ = "0.1.1"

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


saving.register_optimizers()
_CLASSES = saving.registered_classes()  # Now, because a user may clear Keras's registry.


def custom_objects() -> dict[str, type]:
    """The saveable classes by name, for `keras.saving.load_model(custom_objects=...)`."""
    return dict(_CLASSES)

"""Normalization layers for Keras 3, on every backend."""

from keras_norm import ops
from keras_norm.layers import CrossMapNormalization, MovingStatsNormalization, ScaleShift
from keras_norm.ops.replicas import unreplicated

__version__ = "0.1.0"

__all__ = [
    "CrossMapNormalization",
    "MovingStatsNormalization",
    "ScaleShift",
    "custom_objects",
    "ops",
    "unreplicated",
]


def custom_objects() -> dict[str, type]:
    """The layers by name, for `keras.saving.load_model(custom_objects=...)`."""
    return {c.__name__: c for c in (CrossMapNormalization, MovingStatsNormalization, ScaleShift)}

"""Normalization layers for Keras 3, on every backend."""

from keras_norm import callbacks, fisher, ops, port
from keras_norm.layers import (
    BatchNormalization,
    CrossMapNormalization,
    MovingStatsNormalization,
    ScaleShift,
)
from keras_norm.ops.replicas import unreplicated
from keras_norm.saving import custom_objects
from keras_norm.tools import convert, diagnose, fold, prune, recalibrate, revert

__version__ = "0.3.0"

__all__ = [
    "BatchNormalization",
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
    "prune",
    "recalibrate",
    "revert",
    "unreplicated",
]

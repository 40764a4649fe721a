"""The layers: weights, configuration and state updates."""

from keras_norm.layers.cross_map_normalization import CrossMapNormalization
from keras_norm.layers.moving_stats_normalization import (
    BatchNormalization,
    MovingStatsNormalization,
)
from keras_norm.layers.scale_shift import ScaleShift

__all__ = ["BatchNormalization", "CrossMapNormalization", "MovingStatsNormalization", "ScaleShift"]

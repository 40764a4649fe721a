"""Tools for models that exist already."""

from keras_norm.tools.conversion import convert, revert
from keras_norm.tools.diagnosis import diagnose
from keras_norm.tools.folding import fold
from keras_norm.tools.pruning import prune
from keras_norm.tools.recalibration import recalibrate

__all__ = ["convert", "diagnose", "fold", "prune", "recalibrate", "revert"]

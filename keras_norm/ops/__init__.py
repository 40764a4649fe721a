"""Stateless forms of the layers. They take backend tensors, NumPy arrays and Keras tensors."""

from keras_norm.ops.batch import batch_norm, moments
from keras_norm.ops.cross_map import cross_map_norm
from keras_norm.ops.scale import scale_shift

__all__ = ["batch_norm", "cross_map_norm", "moments", "scale_shift"]

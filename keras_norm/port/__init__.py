"""Layers from other frameworks, with their weights and conventions translated.

Importing this package imports none of those frameworks.
"""

from keras_norm.port.caffe import from_caffe
from keras_norm.port.layers import BatchStatisticsNormalization, StridedGhostNormalization
from keras_norm.port.legacy_h5 import load_legacy_h5
from keras_norm.port.legacy_layers import FixedMode, PooledTimeDistributed, UnmaskedNormalization
from keras_norm.port.onnx import from_onnx
from keras_norm.port.paddle import from_paddle
from keras_norm.port.tensorflow import from_tensorflow
from keras_norm.port.torch import from_torch

__all__ = [
    "BatchStatisticsNormalization",
    "FixedMode",
    "PooledTimeDistributed",
    "StridedGhostNormalization",
    "UnmaskedNormalization",
    "from_caffe",
    "from_onnx",
    "from_paddle",
    "from_tensorflow",
    "from_torch",
    "load_legacy_h5",
]

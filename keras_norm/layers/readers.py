"""What a model's graph says of the operations that read a layer's output."""

import keras
from keras import layers

from keras_norm.backends import keras_compat

_ELEMENTWISE = (
    *(layers.Activation, layers.ReLU, layers.LeakyReLU, layers.PReLU, layers.ELU),
    *(layers.Add, layers.Subtract, layers.Multiply, layers.Average, layers.Dropout),
)
_NEED_WHOLE_INPUT = (
    *(layers.Dense, layers.EinsumDense, layers.RNN, layers.BatchNormalization),
    *(layers.Conv1D, layers.Conv2D, layers.Conv3D, layers.DepthwiseConv1D, layers.DepthwiseConv2D),
    *(layers.SeparableConv1D, layers.SeparableConv2D, layers.Conv2DTranspose),
)


def is_read_elementwise(layer: keras.Layer) -> bool | None:
    """Whether a compiler could fuse the output into all that read it. None if no graph tells."""
    readers = keras_compat.readers_of(layer)
    if any(isinstance(reader, _NEED_WHOLE_INPUT) for reader in readers):
        return False
    return True if readers and all(isinstance(r, _ELEMENTWISE) for r in readers) else None

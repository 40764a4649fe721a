"""What a model's graph says of the operations that read a layer's output."""

import keras
from keras import layers

from keras_norm.backends import keras_compat
from keras_norm.maths.operations import Reader

_ACTIVATIONS = (layers.Activation, layers.ReLU, layers.LeakyReLU, layers.PReLU, layers.ELU)
_ELEMENTWISE = (*_ACTIVATIONS, layers.Add, layers.Subtract, layers.Multiply, layers.Dropout)
_OPAQUE = (
    *(layers.Dense, layers.EinsumDense, layers.RNN, layers.BatchNormalization),
    *(layers.Conv1D, layers.Conv2D, layers.Conv3D, layers.DepthwiseConv1D, layers.DepthwiseConv2D),
    *(layers.SeparableConv1D, layers.SeparableConv2D, layers.Conv2DTranspose),
)


def reader_of(layer: keras.Layer) -> Reader:
    readers = keras_compat.readers_of(layer)
    if any(isinstance(reader, _OPAQUE) for reader in readers):
        return "opaque"
    if not (readers and all(isinstance(reader, _ELEMENTWISE) for reader in readers)):
        return "unknown"
    one_activation = len(set(readers)) == 1 and isinstance(readers[0], _ACTIVATIONS)
    return "activation" if one_activation else "elementwise"

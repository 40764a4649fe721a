"""Recognizes the activations that can be fused, however Keras spells them."""

import functools
import numbers
from typing import Any

import keras

from keras_norm.maths.activations import FORMULAS, Activation

_FUNCTIONS = {
    id(getattr(module, name)): Activation(name, 0.2 if name == "leaky_relu" else 0.0)
    for name in FORMULAS
    for module in (keras.activations, keras.ops)
    if hasattr(module, name)
}
# Keras's layers, and the unexported operations that its functions put in a functional model.
_CLASSES = {
    **dict.fromkeys(("ReLU", "Relu"), "relu"),
    **dict.fromkeys(("LeakyReLU", "LeakyRelu"), "leaky_relu"),
    **{"Relu6": "relu6", "Silu": "silu", "HardSilu": "hard_silu"},
}
_OPTIONS = ("negative_slope", "max_value", "threshold")


def _with_options(
    plain: Activation, negative_slope: Any = None, max_value: Any = None, threshold: Any = 0
) -> Activation | None:
    slope = plain.slope if negative_slope is None else negative_slope
    if threshold != 0 or not isinstance(slope, numbers.Real):
        return None
    if max_value is not None:
        return Activation("relu6") if max_value == 6 and slope == 0 else None
    return Activation("leaky_relu", float(slope)) if slope or plain.slope else plain


def recognize(activation: Any, dtype: str | None = None) -> Activation | None:
    """What a function, layer or operation computes, if that can be fused.

    A layer must have no activity regularizer, and compute in `dtype` if that is given.
    """
    if id(activation) in _FUNCTIONS:
        return _FUNCTIONS[id(activation)]
    if isinstance(activation, functools.partial):
        plain = _FUNCTIONS.get(id(activation.func))
        known = not activation.args and set(activation.keywords) <= set(_OPTIONS)
        return _with_options(plain, **activation.keywords) if plain and known else None
    if isinstance(activation, keras.Layer):
        regularized = activation.activity_regularizer is not None
        if regularized or dtype not in (None, activation.compute_dtype):
            return None
    cls = type(activation)
    if cls is keras.layers.Activation:
        return recognize(activation.activation)
    if not (cls.__module__.startswith("keras.") and cls.__name__ in _CLASSES):
        return None
    options = {name: getattr(activation, name) for name in _OPTIONS if hasattr(activation, name)}
    slope = 0.2 if _CLASSES[cls.__name__] == "leaky_relu" else 0.0
    return _with_options(Activation(_CLASSES[cls.__name__], slope), **options)

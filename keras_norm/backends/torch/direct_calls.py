"""Skips Keras's work around a layer's call and its variables, when that work would change nothing.

Eager PyTorch pays for it on every step, and it takes longer than normalizing a small tensor.
"""

from collections.abc import Iterable
from typing import Any

import keras
import torch
from torch import Tensor

from keras_norm.backends import keras_compat
from keras_norm.backends.torch import compat

_is_compiling = torch.compiler.is_compiling


def values(variables: Iterable[keras.Variable]) -> list[Tensor]:
    """The `value` of variables that are never autocast."""
    if _is_compiling() or keras_compat.redirects_variables():
        return [variable.value for variable in variables]
    return keras_compat.own_values(variables)


def _is_bare(tensor: Any) -> bool:
    return type(tensor) is Tensor and not keras_compat.has_attached_mask(tensor)


def arguments(layer: keras.Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The keywords for `layer.call(*args)`, or None if the call must go through Keras."""
    if _is_compiling() or len(args) != 1 or not _is_bare(args[0]) or compat.is_hooked(layer):
        return None
    for name, value in kwargs.items():
        if not (name == "training" or value is None or (name == "residual" and _is_bare(value))):
            return None
    spec, shape = layer.input_spec, args[0].shape
    if spec is None or len(shape) != spec.ndim:
        return None
    for axis, length in spec.axes.items():
        if shape[axis] != length:
            return None
    return keras_compat.resolved_keywords(layer, kwargs)

"""Where the masks among some layers may come from."""

import math
from collections.abc import Collection
from typing import Any

import keras

from keras_norm import axes
from keras_norm.backends import keras_compat
from keras_norm.models import compat
from keras_norm.models.calls import bind
from keras_norm.models.compat import reduced_axes
from keras_norm.models.layers import overrides


def is_given_to(node: Any) -> bool:
    """Whether a call has a `mask` argument other than the mask that its input carries.

    Before Keras 3.16 a propagated mask is recorded as an argument too.
    """
    arguments = bind(node.operation.call, node.arguments.args, node.arguments.kwargs)
    if (mask := arguments.get("mask")) is None:
        return False
    carried = map(keras_compat.mask_of, keras.tree.flatten(next(iter(arguments.values()))))
    return list(map(id, keras.tree.flatten(mask))) != list(map(id, carried))


def is_given(layer: keras.Layer) -> bool:
    return any(map(is_given_to, compat.nodes_of(layer)))


def may_hide_non_finite_values(layers: Collection[keras.Layer]) -> bool:
    """Under the masks of `Embedding` and of an ordinary `Masking`, values are like any others."""
    return any(
        is_given(layer)
        or overrides(layer, "compute_mask")
        or (isinstance(layer, keras.layers.Lambda) and layer.mask is not None)
        or (isinstance(layer, keras.layers.Masking) and not math.isfinite(layer.mask_value))
        for layer in layers
    )


def may_exist(layers: Collection[keras.Layer]) -> bool:
    return may_hide_non_finite_values(layers) or any(
        isinstance(layer, keras.layers.Masking) or getattr(layer, "mask_zero", False)
        for layer in layers
    )


def is_ambiguous_for(norm: keras.Layer) -> bool:
    """Whether our layer would refuse a `mask` argument of leading axes, as this one takes."""
    shape = (norm.get_build_config() or {}).get("input_shape")
    try:
        if shape is not None:
            axes.mask_axes(tuple(shape[:-1]), tuple(shape), reduced_axes(norm))
    except ValueError:
        return True
    return False

"""Paddle's conventions. Paddle itself is not needed."""

import math
from typing import Any

import keras
import numpy as np

from keras_norm import arguments
from keras_norm.layers import CrossMapNormalization, ScaleShift
from keras_norm.port import building
from keras_norm.port.source_axes import SourceAxes

_LRN = {"alpha": 1e-4, "beta": 0.75, "k": 1.0, "data_format": None}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "local_response_norm": {"size": None, **_LRN},
    "lrn": {"n": 5, **_LRN},
    "scale": {"scale": 1.0, "bias": 0.0, "bias_after_scale": True, "act": None},
}
_CHANNEL_AXES = {None: -1, "NCL": 1, "NCHW": 1, "NCDHW": 1, "NLC": -1, "NHWC": -1, "NDHWC": -1}
_LAYER_OPTIONS = ("name", "dtype", "trainable", "implementation")


def from_paddle(
    operation: str, *, axis: int | None = None, input_dtype: Any = None, **settings: Any
) -> keras.Layer:
    """The layer for a Paddle operation, from that operation's own arguments.

    Args:
        operation: `"local_response_norm"` (or its class's name, `"LocalResponseNorm"`), `"lrn"`
            for the older `fluid.layers.lrn`, or `"scale"`.
        axis: The channels' axis in the Keras input. By default, that of `data_format` if it is
            given, and otherwise -1.
        input_dtype: For `"scale"`. If it is an integer dtype, `scale` and `bias` are truncated to
            whole numbers, as Paddle does for such an input.
        **settings: The operation's arguments, and `name`, `dtype`, `trainable` and
            `implementation` for the layer.

    Returns:
        A `CrossMapNormalization` or a `ScaleShift`.

    Example:

    >>> from_paddle("local_response_norm", size=4).size
    (2, 1)
    >>> from_paddle("scale", scale=2.5, input_dtype="int32").scale
    2
    """
    kind = "local_response_norm" if operation == "LocalResponseNorm" else operation
    if not isinstance(kind, str) or kind not in _DEFAULTS:
        raise arguments.invalid("operation", operation, f"one of {list(_DEFAULTS)}")
    options = {name: settings.pop(name) for name in _LAYER_OPTIONS if name in settings}
    given = building.with_defaults(f"Paddle's `{kind}`", settings, _DEFAULTS[kind])
    if kind == "scale":
        return _scale(given, input_dtype, options)
    if given["data_format"] not in _CHANNEL_AXES:
        raise arguments.invalid("data_format", given["data_format"], f"in {list(_CHANNEL_AXES)}")
    axis = SourceAxes(_CHANNEL_AXES[given["data_format"]] if axis is None else axis, None).axis
    alpha, beta, k = given["alpha"], given["beta"], given["k"]
    if kind == "lrn":
        size = arguments.positive_integer("n", given["n"])
        return CrossMapNormalization(size, alpha=alpha, beta=beta, k=k, axis=axis, **options)
    size = given["size"]
    return building.averaging_lrn(size, alpha, beta, k, longer_before=True, axis=axis, **options)


def _scale(given: dict[str, Any], input_dtype: Any, options: dict[str, Any]) -> ScaleShift:
    if given["act"] is not None:
        requirement = "None: put a `keras.layers.Activation` after the layer"
        raise arguments.invalid("act", given["act"], requirement)
    truncate = input_dtype is not None and "int" in keras.backend.standardize_dtype(input_dtype)

    def operand(name: str) -> float:
        value = np.asarray(given[name])
        if value.size != 1:
            raise arguments.invalid(name, given[name], "a number or a tensor of one element")
        number = arguments.number(name, value.item())
        # Whole numbers become integers, so that an integer input keeps its dtype as in Paddle.
        return math.trunc(number) if truncate or number.is_integer() else number

    shift_first = not arguments.flag("bias_after_scale", given["bias_after_scale"])
    return ScaleShift(
        (),
        scale=operand("scale"),
        shift=operand("bias"),
        shift_first=shift_first,
        keep_integers=True,
        **options,
    )

"""Caffe's conventions. Caffe itself is not needed."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_norm import arguments
from keras_norm.layers import CrossMapNormalization, MovingStatsNormalization, ScaleShift
from keras_norm.port import building
from keras_norm.port.layout import Layout

_FIELDS = {"BatchNorm": "batch_norm_param", "Scale": "scale_param", "LRN": "lrn_param"}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "BatchNorm": {"use_global_stats": None, "moving_average_fraction": 0.999, "eps": 1e-5},
    "Scale": {"axis": 1, "num_axes": 1, "bias_term": False, "filler": None, "bias_filler": None},
    "LRN": {
        "local_size": 5,
        "alpha": 1.0,
        "beta": 0.75,
        "k": 1.0,
        "norm_region": "ACROSS_CHANNELS",
        "engine": None,
    },
}


def from_caffe(
    layer: Any,
    parameters: Any = None,
    blobs: Sequence[Any] | None = None,
    *,
    axis: int = -1,
    input_shape: Sequence[int | None] | None = None,
    **options: Any,
) -> keras.Layer:
    """The layer for a Caffe `BatchNorm`, `Scale` or `LRN`.

    Args:
        layer: One of those three names, or a `LayerParameter` message.
        parameters: A dict or message with the fields of `batch_norm_param`, `scale_param` or
            `lrn_param`. They override those in `layer`, and the rest have Caffe's defaults.
        blobs: The layer's blobs, in place of those in `layer`: arrays, `BlobProto` messages, or
            pycaffe's `net.params[name]`.
        axis: The channels' axis in the Keras input: -1 for channels last, 1 for Caffe's layout.
        input_shape: The Keras input's shape, batch included. Without it, the layer's weights
            appear at its first call.
        **options: For the layer, such as `name` and `dtype`.

    Example:

    >>> layer = from_caffe("LRN", {"local_size": 5, "alpha": 1e-4})
    >>> layer.size, layer.alpha
    (5, 2e-05)
    """
    kind = getattr(layer, "type", layer)
    if not isinstance(kind, str) or kind not in _FIELDS:
        requirement = f"one of {list(_FIELDS)}, or a LayerParameter of that type"
        raise arguments.invalid("layer", kind, requirement)
    given = {**_fields(getattr(layer, _FIELDS[kind], None)), **_fields(parameters)}
    fields = building.with_defaults(f"Caffe's {_FIELDS[kind]}", given, _DEFAULTS[kind])
    arrays = [_array(blob) for blob in (getattr(layer, "blobs", ()) if blobs is None else blobs)]
    translate = {"BatchNorm": _batch_norm, "Scale": _scale, "LRN": _lrn}[kind]
    return translate(fields, arrays, axis, input_shape, options)


def _fields(parameters: Any) -> Mapping[str, Any]:
    if hasattr(parameters, "ListFields"):
        return {field.name: value for field, value in parameters.ListFields()}
    if parameters is not None and not isinstance(parameters, Mapping):
        requirement = "a dict or a protobuf message; blobs go in `blobs`"
        raise arguments.invalid("parameters", parameters, requirement)
    return parameters or {}


def _array(blob: Any) -> np.ndarray:
    if hasattr(blob, "double_data"):
        return np.array(blob.double_data or blob.data, "float64").reshape(tuple(blob.shape.dim))
    return np.array(blob.data if hasattr(blob, "diff") and hasattr(blob, "count") else blob, float)


def _check_blobs(blobs: list[np.ndarray], fits: bool, requirement: str) -> None:
    if not fits:
        shapes = [blob.shape for blob in blobs]
        raise ValueError(f"Argument `blobs` must hold {requirement}. Received: shapes {shapes}")


def _batch_norm(
    fields: dict[str, Any], blobs: list[np.ndarray], axis: int, shape: Any, options: dict[str, Any]
) -> keras.Layer:
    fits = len(blobs) == 3 and blobs[2].size == 1
    _check_blobs(blobs, fits, "the means' sum, the variances' sum and the one scale factor")
    frozen = fields["use_global_stats"]
    if frozen is not None and not arguments.flag("use_global_stats", frozen):
        raise ValueError(
            "With use_global_stats=False, Caffe ignores the stored statistics even in inference. "
            "To use them there, as a deployed network does, pass "
            'parameters={"use_global_stats": None}.'
        )
    factor = arguments.non_negative("blobs[2]", blobs[2].item())
    mean, variance = (total / factor if factor else np.zeros_like(total) for total in blobs[:2])
    options = {
        "momentum": fields["moving_average_fraction"],
        "averaged_batches": factor,
        "epsilon": fields["eps"],
        "center": False,
        "scale": False,
        "warmup": False,
        "unbiased_moving_variance": True,
        "freeze_statistics": bool(frozen),
        **options,
    }
    weights = {"moving_mean": mean, "moving_variance": variance}
    return building.with_weights(MovingStatsNormalization, Layout(axis, shape), weights, options)


def _scale(
    fields: dict[str, Any], blobs: list[np.ndarray], axis: int, shape: Any, options: dict[str, Any]
) -> keras.Layer:
    shift = arguments.flag("bias_term", fields["bias_term"])
    _check_blobs(
        blobs,
        len(blobs) == 1 + shift,
        f"the scale{' and the bias' if shift else ' alone'} when bias_term={shift}. For a scale "
        "that is a second bottom, pass it to `ScaleShift(scale=False)` at call time",
    )
    first, count = arguments.unwrap(fields["axis"]), arguments.unwrap(fields["num_axes"])
    if not arguments.is_integer(first):
        raise arguments.invalid("parameters['axis']", first, "an integer")
    if count == 0 and all(blob.size == 1 for blob in blobs):
        blobs = [blob.reshape(()) for blob in blobs]
    _check_blobs(blobs, count in (-1, blobs[0].ndim), f"arrays of rank num_axes={count}")
    kept = range(first, first + blobs[0].ndim)
    if 0 in kept:
        raise ValueError(
            "The Scale's weights vary along the batch or run past the last axis. Pass them to "
            f"`ScaleShift(scale=False, shift=False)` at call time. Received: axis={first}, "
            f"num_axes={count}"
        )
    layout = Layout(axis, shape, [kept.stop] if count == -1 and first > 0 else [])
    weights = dict(zip(("gamma", "beta"), blobs, strict=False))
    return building.with_weights(ScaleShift, layout, weights, {"shift": shift, **options}, kept)


def _lrn(
    fields: dict[str, Any], blobs: list[np.ndarray], axis: int, shape: Any, options: dict[str, Any]
) -> keras.Layer:
    _check_blobs(blobs, not blobs, "nothing for an LRN")
    size, region = fields["local_size"], fields["norm_region"]
    if arguments.positive_integer("local_size", size) % 2 == 0:
        raise arguments.invalid("local_size", size, "odd, as Caffe requires")
    layout, beta = Layout(axis, shape, [4]), fields["beta"]
    alpha = arguments.non_negative("alpha", fields["alpha"])
    if region in ("ACROSS_CHANNELS", 0):
        return building.averaging_lrn(
            size, alpha, beta, fields["k"], longer_before=False, axis=layout.axis, **options
        )
    if region not in ("WITHIN_CHANNEL", 1):
        raise arguments.invalid("norm_region", region, "'ACROSS_CHANNELS' or 'WITHIN_CHANNEL'")
    spatial = layout.position(2), layout.position(3)
    # Caffe ignores k in this form.
    return CrossMapNormalization(size, alpha=alpha / size**2, beta=beta, axis=spatial, **options)

"""Caffe's conventions. Caffe itself is not needed."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_norm import arguments
from keras_norm.layers import CrossMapNormalization, MovingStatsNormalization, ScaleShift
from keras_norm.port import building
from keras_norm.port.source_axes import SourceAxes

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
_FILLER = {"type": "constant", "value": 0.0, "min": 0.0, "max": 1.0, "mean": 0.0, "std": 1.0}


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
            pycaffe's `net.params[name]`. With none, as in a prototxt, the layer starts as Caffe's.
        axis: The channels' axis in the Keras input: -1 for channels last, 1 for Caffe's layout.
        input_shape: The Keras input's shape, batch included. Without it, the layer's weights
            appear at its first call.
        **options: For the layer, such as `name` and `dtype`.

    Returns:
        A `MovingStatsNormalization`, `ScaleShift` or `CrossMapNormalization`.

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
    if kind == "Scale" and len(getattr(layer, "bottom", ())) > 1:
        raise ValueError(
            "The Scale's factor is its second bottom. Pass that tensor to "
            "`ScaleShift(scale=False)` at call time."
        )
    rates = [spec.lr_mult for spec in getattr(layer, "param", ())]
    if kind == "Scale" and len(rates) > bool(fields["bias_term"]) and not any(rates):
        options = {"trainable": False, **options}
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
        legacy = [getattr(blob, field, 0) for field in ("num", "channels", "height", "width")]
        shape = legacy if any(legacy) else tuple(blob.shape.dim)
        return np.array(blob.double_data or blob.data, "float64").reshape(shape)
    return np.array(blob.data if hasattr(blob, "diff") and hasattr(blob, "count") else blob, float)


def _at_rank(blob: np.ndarray, rank: int) -> np.ndarray:
    """Without the axes of length 1 that pad an old blob to four, or that hold a single number."""
    extra = blob.ndim - rank
    if (blob.ndim == 4 or blob.size == 1) and extra > 0 and set(blob.shape[:extra]) == {1}:
        return blob.reshape(blob.shape[extra:])
    is_vector = blob.ndim == 4 and rank == 1 and blob.size in blob.shape
    return blob.ravel() if is_vector else blob


def _initializer(name: str, filler: Any, absent: float) -> keras.initializers.Initializer:
    """For a `FillerParameter`. Without one, the weight starts at `absent`."""
    given = {"value": absent} if filler is None else _fields(filler)
    fields = building.with_defaults(f"Caffe's {name}", given, _FILLER)
    match fields["type"]:
        case "constant":
            return keras.initializers.Constant(fields["value"])
        case "uniform":
            return keras.initializers.RandomUniform(fields["min"], fields["max"])
        case "gaussian":
            return keras.initializers.RandomNormal(fields["mean"], fields["std"])
    raise arguments.invalid(f"{name}.type", fields["type"], "'constant', 'uniform' or 'gaussian'")


def _check_blobs(blobs: list[np.ndarray], fits: bool, requirement: str) -> None:
    if not fits:
        shapes = [blob.shape for blob in blobs]
        raise ValueError(f"Argument `blobs` must hold {requirement}. Received: shapes {shapes}")


def _batch_norm(
    fields: dict[str, Any], blobs: list[np.ndarray], axis: int, shape: Any, options: dict[str, Any]
) -> keras.Layer:
    fits = not blobs or (len(blobs) == 3 and blobs[2].size == 1)
    _check_blobs(blobs, fits, "the means' sum, the variances' sum and the one scale factor")
    frozen = fields["use_global_stats"]
    if frozen is not None and not arguments.flag("use_global_stats", frozen):
        raise ValueError(
            "With use_global_stats=False, Caffe ignores the stored statistics even in inference. "
            "To use them there, as a deployed network does, pass "
            'parameters={"use_global_stats": None}.'
        )
    factor = arguments.non_negative("blobs[2]", blobs[2].item()) if blobs else 0.0
    weights = {
        name: _at_rank(total / factor if factor else np.zeros_like(total), 1)
        for name, total in zip(("moving_mean", "moving_variance"), blobs, strict=False)
    }
    options = {
        "momentum": fields["moving_average_fraction"],
        "averaged_batches": factor,
        "epsilon": fields["eps"],
        "center": False,
        "scale": False,
        "warmup": False,
        "unbiased_moving_variance": True,
        "freeze_statistics": bool(frozen),
        **({} if blobs else {"moving_variance_initializer": "zeros"}),
        **options,
    }
    return building.with_weights(
        MovingStatsNormalization, SourceAxes(axis, shape), weights, options
    )


def _scale(
    fields: dict[str, Any], blobs: list[np.ndarray], axis: int, shape: Any, options: dict[str, Any]
) -> keras.Layer:
    shift = arguments.flag("bias_term", fields["bias_term"])
    wanted = f"the scale{' and the bias' if shift else ' alone'} when bias_term={shift}"
    _check_blobs(blobs, len(blobs) in (0, 1 + shift), wanted)
    first, count = arguments.unwrap(fields["axis"]), arguments.unwrap(fields["num_axes"])
    if not (arguments.is_integer(first) and arguments.is_integer(count) and count >= -1):
        raise arguments.invalid("parameters", fields, "one with integers for axis and num_axes")
    rank = count
    if count == -1:  # Up to the last axis. Where nothing says otherwise, the input is an image.
        given = blobs[0].ndim if blobs and blobs[0].ndim != 4 else None
        rank = -first if first < 0 else given or (SourceAxes(axis, shape).rank or 4) - first
    blobs = [_at_rank(blob, rank) for blob in blobs]
    _check_blobs(blobs, all(b.ndim == rank for b in blobs), f"arrays of rank num_axes={count}")
    kept = range(first, first + rank)
    if 0 in kept:
        raise ValueError(
            "The Scale's weights vary along the batch or run past the last axis. Pass them to "
            f"`ScaleShift(scale=False, shift=False)` at call time. Received: axis={first}, "
            f"num_axes={count}"
        )
    places = SourceAxes(axis, shape, [kept.stop] if count == -1 and first > 0 else [])
    weights = dict(zip(("gamma", "beta"), blobs, strict=False))
    options = {"shift": shift, **options}
    if not blobs:
        options.setdefault("gamma_initializer", _initializer("filler", fields["filler"], 1))
        options.setdefault(
            "beta_initializer", _initializer("bias_filler", fields["bias_filler"], 0)
        )
    return building.with_weights(ScaleShift, places, weights, options, kept)


def _lrn(
    fields: dict[str, Any], blobs: list[np.ndarray], axis: int, shape: Any, options: dict[str, Any]
) -> keras.Layer:
    _check_blobs(blobs, not blobs, "nothing for an LRN")
    size, region = fields["local_size"], fields["norm_region"]
    if arguments.positive_integer("local_size", size) % 2 == 0:
        raise arguments.invalid("local_size", size, "odd, as Caffe requires")
    places, beta = SourceAxes(axis, shape, [4]), fields["beta"]
    alpha = arguments.non_negative("alpha", fields["alpha"])
    if region in ("ACROSS_CHANNELS", 0):
        return building.averaging_lrn(
            size, alpha, beta, fields["k"], longer_before=False, axis=places.axis, **options
        )
    if region not in ("WITHIN_CHANNEL", 1):
        raise arguments.invalid("norm_region", region, "'ACROSS_CHANNELS' or 'WITHIN_CHANNEL'")
    spatial = places.position(2), places.position(3)
    # Caffe ignores k in this form.
    return CrossMapNormalization(size, alpha=alpha / size**2, beta=beta, axis=spatial, **options)

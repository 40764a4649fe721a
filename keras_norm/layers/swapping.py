"""Turns a stock layer into ours and back, in place, so that whatever holds it need not change."""

import inspect
from typing import Any

import keras

from keras_norm import arguments, axes, backends
from keras_norm.backends import keras_compat
from keras_norm.layers.moving_stats_normalization import (
    BatchNormalization,
    MovingStatsNormalization,
)
from keras_norm.maths import working_dtype
from keras_norm.ops.batch import check_virtual_batch_size

_Stock = keras.layers.BatchNormalization
_DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(MovingStatsNormalization).parameters.items()
    if name != "kwargs"
}
_OURS_ALONE = [name for name in _DEFAULTS if name not in inspect.signature(_Stock).parameters]
# The others decide which weights a layer has.
OPTIONS = (
    *("momentum", "epsilon", "renorm_clipping", "renorm_momentum", "synchronized", "warmup"),
    *("activation", "unbiased_moving_variance", "virtual_batch_size", "freeze_statistics"),
    *("frozen_weights", "implementation"),
)


def check_options(layer: keras.Layer, **options: Any) -> dict[str, Any]:
    """The attributes that `to_ours` would set. It raises if an option does not suit `layer`."""
    for name in set(options) - set(OPTIONS):
        raise arguments.invalid(name, options[name], f"left out: the options are {OPTIONS}")
    is_ours = isinstance(layer, MovingStatsNormalization)
    present = {name: getattr(layer, name) for name in _DEFAULTS if hasattr(layer, name)}
    present.pop("activation", None)
    checked = MovingStatsNormalization(**present | options, name=layer.name)
    if layer.built:
        check_virtual_batch_size(checked.virtual_batch_size, tuple(layer._reduction_axes))
    return {name: getattr(checked, name) for name in [*options, *([] if is_ours else _OURS_ALONE)]}


def _widen_state(layer: MovingStatsNormalization) -> None:
    """Under a 16-bit policy the stock layer's statistics have 16 bits, in which they stall."""
    for name, variable in layer._state_weights().items():
        if variable.dtype != working_dtype(variable.dtype):
            keras_compat.remove(layer, name)
            setattr(layer, name, layer._add_state(name, tuple(variable.shape), "zeros"))
            getattr(layer, name).assign(keras.ops.cast(variable, "float32"))


def to_ours(layer: keras.Layer, **options: Any) -> None:
    """Make a stock norm a `keras_norm.BatchNormalization` with `options`, or give them to ours."""
    attributes = check_options(layer, **options)
    if not isinstance(layer, MovingStatsNormalization):
        keras_compat.change_class(layer, BatchNormalization)
        layer.autocast = False
    elif "activation" in attributes:
        keras_compat.remove(layer, "activation")
    if not layer.built:
        for name, value in attributes.items():
            setattr(layer, name, value)
        return
    with keras_compat.rebuilding(layer), backends.current().beside(layer.moving_mean):
        for name, value in attributes.items():
            setattr(layer, name, value)
        layer._reduction_axes = tuple(layer._reduction_axes)
        _widen_state(layer)
        if layer.warmup_state is not None and not layer.warmup:
            keras_compat.remove(layer, "_warmup")
        layer._complete(layer.get_build_config()["input_shape"])


def _stock_axis(layer: keras.Layer) -> int | None:
    if isinstance(layer.axis, int):
        return layer.axis
    kept = layer.axis
    if kept is None and layer.built:
        kept = axes.complement(layer._reduction_axes, layer.input_spec.ndim)
    return kept[0] if kept is not None and len(kept) == 1 else None


def _stock_synchronizes() -> bool:
    """From Keras 3.16 the stock layer refuses the option on all backends but TensorFlow."""
    try:
        return bool(_Stock(synchronized=True, name="trial").synchronized)
    except ValueError:
        return False


def why_not_stock(layer: keras.Layer) -> str | None:
    """The settings of our layer, other than its activation, that a stock layer cannot express."""
    names = ["unbiased_moving_variance", "virtual_batch_size", "frozen_weights"]
    names += ["renorm"] * ("renorm" in _OURS_ALONE)
    names += ["synchronized"] * (layer.synchronized is not True or not _stock_synchronizes())
    names += ["freeze_statistics"] * bool(layer.trainable)
    found = [name for name in names if getattr(layer, name)]
    found += ["averaged_batches"] * (layer.averaged_batches is not None)
    if _stock_axis(layer) is None:
        found.append("reduce_axes" if layer.axis is None else "axis")
    settings = ", ".join(f"{name}={getattr(layer, name)!r}" for name in found)
    return f"a stock layer has nothing like {settings}" if found else None


def to_stock(layer: keras.Layer) -> None:
    """Make our layer a stock one, which keeps its weights. Its activation is dropped."""
    layer.axis, layer.synchronized = _stock_axis(layer), bool(layer.synchronized)
    for name in _OURS_ALONE + ["_warmup"] * (layer.warmup_state is not None):
        keras_compat.remove(layer, name)
    keras_compat.change_class(layer, _Stock)
    layer.autocast = True
    if layer.built:
        with keras_compat.rebuilding(layer):
            pass  # PyTorch lists the parameters anew.

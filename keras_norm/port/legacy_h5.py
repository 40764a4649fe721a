"""Reads the models that tf.keras 2 saved as `.h5`."""

import itertools
import os
import warnings
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_norm import arguments, axes
from keras_norm.backends.keras_compat import change_class
from keras_norm.layers import MovingStatsNormalization
from keras_norm.models.layers import NORMS, layer_paths, user_classes
from keras_norm.port import legacy_config
from keras_norm.port.legacy_layers import (
    MASK_PASSING,
    FixedMode,
    PooledTimeDistributed,
    UnmaskedNormalization,
    legacy_hard_sigmoid,
)
from keras_norm.tools import masks

FilePath = str | os.PathLike[str]


def load_legacy_h5(
    filepath: FilePath,
    custom_objects: dict[str, Any] | None = None,
    *,
    weights: FilePath | None = None,
    strided_virtual_batches: bool = True,
    safe_mode: bool = True,
) -> keras.Model:
    """Load a tf.keras 2 model, also if it normalizes several axes or uses `virtual_batch_size`.

    Each `BatchNormalization` becomes a `MovingStatsNormalization`, which trains as it does when
    tf.keras loads the same file. TensorFlow is not needed.

    Args:
        filepath: A file that `model.save` wrote in HDF5 format, or one with `model.to_json()`.
        custom_objects: The model's own classes and functions, by name.
        weights: An HDF5 file from `model.save_weights` or `model.save`, in place of the weights in
            `filepath`. A JSON file needs it. As in tf.keras, layers are matched by their order.
        strided_virtual_batches: True keeps tf.keras's groups, with `StridedGhostNormalization`.
            False gives the plain layer, whose groups are contiguous. Inference is the same.
        safe_mode: Whether to refuse `Lambda` layers, which run code from the file.

    Returns:
        The model, not compiled.

    Example:

    >>> model = load_legacy_h5("model.json", weights="weights.h5")  # doctest: +SKIP
    """
    import h5py

    strided = arguments.flag("strided_virtual_batches", strided_virtual_batches)
    config = _architecture(filepath)
    source = ("filepath", filepath) if weights is None else ("weights", weights)
    if os.path.exists(source[1]) and not h5py.is_hdf5(source[1]):
        raise arguments.invalid("weights", weights, "an HDF5 file of weights, which JSON lacks")
    with h5py.File(source[1], "r") as file:
        groups = file.get("model_weights", file)
        if not _names(groups, "layer_names"):
            raise arguments.invalid(*source, "a file with weights in the HDF5 layout of tf.keras 2")
        unwrapped = legacy_config.modernize(config, custom_objects or {}, strided)
        with warnings.catch_warnings():  # `_keep_behaviour` sees to the masks.
            warnings.filterwarnings("ignore", "Layer .* will therefore destroy the mask")
            model = keras.saving.deserialize_keras_object(config, custom_objects, safe_mode)
        _load_weights(model, groups, by_order=weights is not None)
    _keep_behaviour(model, unwrapped)
    return model


def _architecture(filepath: FilePath) -> legacy_config.Entry:
    import h5py

    if h5py.is_hdf5(filepath):
        with h5py.File(filepath, "r") as file:
            text, version = file.attrs.get("model_config"), file.attrs.get("keras_version", "")
        if text is None:
            requirement = "a whole model, not weights alone: pass those as `weights`, with its JSON"
            raise arguments.invalid("filepath", filepath, requirement)
        config = legacy_config.parse(text)
    else:
        try:
            config = legacy_config.parse(Path(filepath).read_bytes())
            version = config.get("keras_version", "")
        except (ValueError, AttributeError) as error:
            requirement = "an HDF5 file or JSON; `keras.saving.load_model` reads `.keras` files"
            raise arguments.invalid("filepath", filepath, requirement) from error
    if _text(version).partition(".")[0] != "2":
        requirement = "a file from Keras 2; `keras.saving.load_model` reads those from Keras 3"
        raise arguments.invalid("filepath", filepath, requirement)
    return config


def _keep_behaviour(model: keras.Model, unwrapped: set[str]) -> None:
    """Make the choices that depend on shapes, which the file does not record."""
    layers = layer_paths(model)
    has_masks = masks.may_exist(layers)
    for layer in layers:
        if isinstance(layer, MovingStatsNormalization):
            layer.unbiased_moving_variance = _was_fused(layer, layer.name in unwrapped)
            if has_masks and layer.unbiased_moving_variance:
                change_class(layer, UnmaskedNormalization)
        elif type(layer) is keras.layers.TimeDistributed:
            # With a fixed batch size, tf.keras too runs a user's own layer step by step.
            is_own = user_classes(layer.layer) and not isinstance(layer.layer, keras.Model)
            by_step = is_own and layer.get_build_config()["input_shape"][0] is not None
            if not by_step and any(isinstance(inner, NORMS) for inner in layer_paths(layer)):
                change_class(layer, PooledTimeDistributed)
        elif layer.weights and hasattr(layer, "finalize_state"):
            layer.finalize_state()
        ends_mask = has_masks and type(layer) in MASK_PASSING and not layer.supports_masking
        if ends_mask and getattr(layer, "return_sequences", True):
            change_class(layer, MASK_PASSING[type(layer)])
        for name in ("activation", "recurrent_activation"):
            if vars(layer).get(name) is keras.activations.hard_sigmoid:
                setattr(layer, name, legacy_hard_sigmoid)
    _repeat_updates(model, 1)


def _repeat_updates(layer: keras.Layer, runs: int) -> None:
    """Each `TimeDistributed` of tf.keras runs a wrapped model once more, to compute its mask.

    That updates the statistics again, which equals one update with a power of the momentum.
    """
    wrappers = 0
    while isinstance(layer, keras.layers.Wrapper):
        layer, wrappers = layer.layer, wrappers + isinstance(layer, keras.layers.TimeDistributed)
    if isinstance(layer, keras.Model):
        for inner in layer.layers:
            _repeat_updates(inner, runs * (1 + wrappers))
    elif isinstance(layer, MovingStatsNormalization):
        layer.momentum, layer.renorm_momentum = layer.momentum**runs, layer.renorm_momentum**runs


def _was_fused(layer: MovingStatsNormalization, time_distributed: bool) -> bool:
    """Whether tf.keras chose its fused kernel, the one that follows the unbiased variance."""
    shape = layer.get_build_config()["input_shape"]
    rank = len(shape)
    return (
        rank - time_distributed in (4, 5)
        and axes.resolve("axis", layer.axis, shape) in [(1 + time_distributed,), (rank - 1,)]
        and layer.compute_dtype != "float64"
        and not (layer.renorm or layer.virtual_batch_size or layer.synchronized)
    )


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _names(group: Any, attribute: str) -> list[str]:
    """A long list of names is split over numbered attributes."""
    numbered = (f"{attribute}{i}" for i in itertools.count())
    parts = itertools.takewhile(group.attrs.__contains__, numbered)
    keys = [attribute] if attribute in group.attrs else parts
    return [_text(name) for key in keys for name in group.attrs[key]]


def _saved_order(layer: keras.Layer) -> tuple[list[keras.Variable], list[keras.Variable]]:
    """The trainable and the other weights, as tf.keras lists them."""
    if isinstance(layer, FixedMode | keras.layers.TimeDistributed):
        return _saved_order(layer.layer)
    if not isinstance(layer, keras.Model):
        return layer.trainable_weights, layer.non_trainable_weights
    parts = [_saved_order(child) for child in layer.layers]
    trainable, others = ([v for part in parts for v in part[i]] for i in (0, 1))
    return (trainable, others) if layer.trainable else ([], trainable + others)


def _load_weights(model: keras.Model, groups: Any, by_order: bool) -> None:
    own = {
        id(variable)
        for layer in layer_paths(model)
        if isinstance(layer, MovingStatsNormalization)
        for variable in layer.weights
    }
    listed = [*_names(groups, "layer_names"), *{"top_level_model_weights"} & set(groups)]
    saved = {name: names for name in listed if (names := _names(groups[name], "weight_names"))}
    for layer in (layer for layer in model.layers if layer.weights):
        variables = list(itertools.chain(*_saved_order(layer)))
        group = next(iter(saved), "") if by_order else layer.name
        names = saved.pop(group, [])
        if len(names) != len(variables):
            raise _mismatch(layer.name, names, [variable.path for variable in variables])
        for name, variable in zip(names, variables, strict=True):
            values = _read(groups[group], name, groups.file)
            if id(variable) in own:
                # The weights of a layer all have one shape, so only a name shows a wrong order.
                if not name.rpartition("/")[2].startswith(variable.name):
                    raise _mismatch(layer.name, name, variable.path)
                # tf.keras gives the reduced axes a length of 1.
                fits = values.size == np.prod(variable.shape)
                values = values.reshape(variable.shape) if fits else values
            if values.shape != tuple(variable.shape):
                raise _mismatch(layer.name, (name, values.shape), (variable.path, variable.shape))
            variable.assign(values)
    for name, names in saved.items():
        raise _mismatch(name, names, [])


def _read(group: Any, name: str, file: Any) -> np.ndarray:
    dataset = group[name]
    if dataset.external or dataset.is_virtual or dataset.file != file:
        raise ValueError(f"The weight '{name}' refers to another file, which Keras never writes.")
    return np.asarray(dataset)


def _mismatch(layer: str, saved: Any, expected: Any) -> ValueError:
    return ValueError(
        f"The file has {saved} for '{layer}', where Keras 3 expects {expected}. Build this model "
        "in code and copy the weights from `tf_keras` with `get_weights` and `set_weights`."
    )

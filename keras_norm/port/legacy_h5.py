"""Reads the models that tf.keras 2 saved as `.h5`."""

import itertools
import os
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_norm import arguments, axes
from keras_norm.layers import MovingStatsNormalization
from keras_norm.port import legacy_config


def load_legacy_h5(
    filepath: str | os.PathLike[str],
    custom_objects: dict[str, Any] | None = None,
    *,
    strided_virtual_batches: bool = True,
    safe_mode: bool = True,
) -> keras.Model:
    """Load a tf.keras 2 model, also if it normalizes several axes or uses `virtual_batch_size`.

    Each `BatchNormalization` becomes a `MovingStatsNormalization`. TensorFlow is not needed.

    Args:
        filepath: A file that `model.save` wrote in HDF5 format.
        custom_objects: The model's own classes and functions, by name.
        strided_virtual_batches: True keeps tf.keras's groups, with `StridedGhostNormalization`.
            False gives the plain layer, whose groups are contiguous. Inference is the same.
        safe_mode: Whether to refuse `Lambda` layers, which run code from the file.

    Returns:
        The model, not compiled.
    """
    import h5py

    strided = arguments.flag("strided_virtual_batches", strided_virtual_batches)
    if os.path.exists(filepath) and not h5py.is_hdf5(filepath):
        requirement = "an HDF5 file; `keras.saving.load_model` reads `.keras` files"
        raise arguments.invalid("filepath", filepath, requirement)
    with h5py.File(filepath, "r") as file:
        if "model_config" not in file.attrs:
            requirement = "a whole model, not weights alone: write it with `model.save`"
            raise arguments.invalid("filepath", filepath, requirement)
        if _text(file.attrs.get("keras_version", "")).partition(".")[0] != "2":
            requirement = "a file from Keras 2; `keras.saving.load_model` reads those from Keras 3"
            raise arguments.invalid("filepath", filepath, requirement)
        config = legacy_config.parse(file.attrs["model_config"])
        unwrapped = legacy_config.modernize(config, custom_objects or {}, strided)
        model = keras.saving.deserialize_keras_object(config, custom_objects, safe_mode)
        _load_weights(model, file)
    for layer in _layers(model):
        if isinstance(layer, MovingStatsNormalization):
            layer.unbiased_moving_variance = _was_fused(layer, layer.name in unwrapped)
        elif layer.weights and hasattr(layer, "finalize_state"):
            layer.finalize_state()
    return model


def _layers(layer: keras.Layer) -> Iterator[keras.Layer]:
    yield layer
    if isinstance(layer, keras.Model):
        for child in layer.layers:
            yield from _layers(child)
    elif isinstance(layer, keras.layers.TimeDistributed):
        yield from _layers(layer.layer)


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
    if not isinstance(layer, keras.Model):
        return layer.trainable_weights, layer.non_trainable_weights
    parts = [_saved_order(child) for child in layer.layers]
    trainable, others = ([v for part in parts for v in part[i]] for i in (0, 1))
    return (trainable, others) if layer.trainable else ([], trainable + others)


def _load_weights(model: keras.Model, file: Any) -> None:
    groups = file["model_weights"]
    own = {
        id(variable)
        for layer in _layers(model)
        if isinstance(layer, MovingStatsNormalization)
        for variable in layer.weights
    }
    listed = [*_names(groups, "layer_names"), *{"top_level_model_weights"} & set(groups)]
    saved = {name: _names(groups[name], "weight_names") for name in listed}
    for layer in model.layers:
        variables = list(itertools.chain(*_saved_order(layer)))
        names = saved.pop(layer.name, [])
        if len(names) != len(variables):
            raise _mismatch(layer.name, names, [variable.path for variable in variables])
        for name, variable in zip(names, variables, strict=True):
            values = _read(groups[layer.name], name, file)
            if id(variable) in own:
                # The weights of a layer all have one shape, so only a name shows a wrong order.
                if not name.rpartition("/")[2].startswith(variable.name):
                    raise _mismatch(layer.name, name, variable.path)
                # tf.keras gives the reduced axes a length of 1.
                values = values.reshape(variable.shape)
            if values.shape != tuple(variable.shape):
                raise _mismatch(layer.name, (name, values.shape), (variable.path, variable.shape))
            variable.assign(values)
    for name, names in saved.items():
        if names:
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

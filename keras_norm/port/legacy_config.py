"""Rewrites the architecture in a tf.keras 2 file so that Keras 3 builds the same model."""

import json
from collections.abc import Collection, Iterator
from typing import Any

import keras

from keras_norm.layers import MovingStatsNormalization
from keras_norm.port import legacy_calls
from keras_norm.port.layers import StridedGhostNormalization
from keras_norm.port.legacy_calls import Entry, is_model
from keras_norm.port.legacy_layers import FixedMode

_BATCH_NORMS = (*(f"BatchNormalization{v}" for v in ("", "V1", "V2")), "SyncBatchNormalization")
_KERNEL = ("kernel_initializer", "kernel_regularizer", "kernel_constraint")
# Arguments that tf.keras saved but never used, and that Keras 3 refuses.
_UNUSED = {
    "MultiHeadAttention": ("query_shape", "key_shape", "value_shape"),
    **{f"SpatialDropout{rank}D": ("noise_shape", "trainable") for rank in (1, 2, 3)},
    **{f"Conv{rank}DTranspose": ("groups",) for rank in (1, 2, 3)},
    **{
        f"{kind}Conv{rank}D": ("groups", *_KERNEL)
        for kind in ("Depthwise", "Separable")
        for rank in (1, 2)
    },
}


def parse(text: str | bytes) -> Entry:
    def decode(value: dict[str, Any]) -> Any:
        is_sequence = value.get("class_name") in ("__tuple__", "TensorShape")
        return tuple(value["items"] or ()) if is_sequence else value

    return json.loads(text, object_hook=decode)


def _walk(entry: Entry) -> Iterator[Entry]:
    yield entry
    if is_model(entry):
        for child in entry["config"]["layers"]:
            yield from _walk(child)
    elif entry["class_name"] in ("TimeDistributed", "Bidirectional", FixedMode.__name__):
        for child in filter(None, map(entry["config"].get, ("layer", "backward_layer"))):
            if hasattr(keras.layers, child["class_name"]):  # A wrapper uses the current reader.
                child.setdefault("module", "keras.layers")
            yield from _walk(child)


def modernize(root: Entry, custom: Collection[str], strided: bool) -> set[str]:
    """Rewrite `root` in place. Returns the names of the layers taken out of a `TimeDistributed`."""
    batch_norms, unwrapped = set(_BATCH_NORMS) - set(custom), set()
    for entry in _walk(root):
        name, config = entry["class_name"], entry["config"]
        if is_model(entry):
            _modernize_model(entry)
        elif name in batch_norms:
            _replace_batch_norm(entry, strided)
        elif name == "TimeDistributed" and _unwraps(config["layer"], batch_norms):
            _unwrap(entry, strided)
            unwrapped.add(config["name"])
        elif name == "ThresholdedReLU" and name not in custom:
            entry["class_name"], config["threshold"] = "ReLU", config.pop("theta")
        elif name == "Attention" and name not in custom:
            entry["module"] = "keras.layers"  # The reader of old layers takes "dot" for a function.
        elif "axis" in config and not isinstance(config["axis"], int):
            _keep_axes(entry)
        _modernize_arguments(entry["class_name"], entry["config"], name in custom)
    return unwrapped


def _modernize_arguments(name: str, config: dict[str, Any], is_custom: bool) -> None:
    if isinstance(config.get("dtype"), dict):  # A mixed-precision policy.
        config["dtype"] = config["dtype"]["config"]["name"]
    if is_custom:
        return
    for argument in ("time_major", "softmax_robust_masking"):
        if config.get(argument) is False:
            del config[argument]
    for argument in _UNUSED.get(name, ()):
        config.pop(argument, None)


def _modernize_model(entry: Entry) -> None:
    if isinstance(entry["config"], list):  # A Sequential from before Keras 2.2.3.
        entry["config"] = {"name": "sequential", "layers": entry["config"]}
    entry.pop("registered_name", None)  # `to_json` writes one, which Keras 3 refuses for its own.
    config, layers = entry["config"], entry["config"]["layers"]
    shapes = [layer["config"].get("batch_input_shape") for layer in layers]
    for layer in layers:
        if layer.get("module") == "keras.layers":
            del layer["module"]  # From `to_json`. Keras 3 would not use its reader of old layers.
        if layer["class_name"] != "InputLayer":
            layer["config"].pop("batch_input_shape", None)
    if entry["class_name"] != "Sequential":
        legacy_calls.renumber(
            config,
            wrapped={layer["name"] for layer in layers if legacy_calls.mode_of(layer) is not None},
        )
        for layer in layers:
            _fix_mode(layer)
            legacy_calls.pass_tensors_by_keyword(layer)
        for key in ("input_layers", "output_layers"):
            if isinstance(config[key], list) and len(config[key]) == 1:
                config[key] = config[key][0]
        entry.update(module="keras", class_name="Model")
        return
    entry["module"] = "keras"
    if layers and shapes[0] and layers[0]["class_name"] != "InputLayer":
        first = {"batch_input_shape": shapes[0], "dtype": layers[0]["config"].get("dtype")}
        layers.insert(0, {"class_name": "InputLayer", "config": first})


def _fix_mode(entry: Entry) -> None:
    """Move a call's `training` argument into a wrapper."""
    if (mode := legacy_calls.mode_of(entry)) is not None:
        for options in legacy_calls.options_of(entry):
            options.clear()
        inner = {key: entry.pop(key) for key in ("class_name", "config", "module") if key in entry}
        entry["config"] = {"name": entry["name"], "layer": inner, "mode": mode}
        _set_class(entry, FixedMode)


def _set_class(entry: Entry, cls: type) -> None:
    registered = keras.saving.get_registered_name(cls)
    entry.update(module=cls.__module__, class_name=cls.__name__, registered_name=registered)


def _keep_axes(entry: Entry) -> None:
    """Keras 3's reader of old layers drops a list of axes unnoticed. Its current one does not."""
    name = entry["class_name"]
    entry["module"] = "keras.layers" if hasattr(keras.layers, name) else None
    if isinstance(axis := entry["config"]["axis"], list) and len(axis) == 1:
        entry["config"]["axis"] = axis[0]


def _replace_batch_norm(entry: Entry, strided: bool) -> None:
    config = entry["config"]
    if entry["class_name"] == "BatchNormalizationV1" and not config.get("trainable", True):
        # Frozen in TensorFlow 1, it changes no weight but trains on each batch's statistics.
        config.update(trainable=True, momentum=1.0, frozen_weights=["gamma", "beta"])
    ghost = config.get("virtual_batch_size") is not None
    if isinstance(config["axis"], (list, tuple)):
        # With virtual batches, tf.keras saved the axes of an input that has one more.
        kept = [axis - ghost for axis in config["axis"]]
        config["axis"] = kept[0] if len(kept) == 1 else kept
    config["warmup"] = False
    if entry["class_name"] == "SyncBatchNormalization":
        config["synchronized"] = True
    _set_class(entry, StridedGhostNormalization if ghost and strided else MovingStatsNormalization)


def _unwraps(inner: Entry, batch_norms: Collection[str]) -> bool:
    """Virtual batches are formed from examples and time steps together, which needs the wrapper."""
    return inner["class_name"] in batch_norms and not inner["config"].get("virtual_batch_size")


def _unwrap(entry: Entry, strided: bool) -> None:
    """A norm over the time axis too, in place of a `TimeDistributed` one."""
    wrapper, inner = entry["config"], entry["config"]["layer"]
    config = inner["config"]
    kept = [axis + (axis >= 0) for axis in keras.tree.flatten(config["axis"])]
    entry["class_name"] = inner["class_name"]
    entry["config"] = {**config, "name": wrapper["name"], "axis": kept}
    _replace_batch_norm(entry, strided)

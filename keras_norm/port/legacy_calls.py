"""The calls in the graph of a tf.keras 2 file: their numbers, modes and keyword arguments."""

from collections.abc import Collection, Iterator
from typing import Any

from keras_norm.port.legacy_layers import RECURRENT

Entry = dict[str, Any]  # A layer or model: its "class_name", its "config", its place in a graph.


def is_model(entry: Entry) -> bool:
    return entry["class_name"] in ("Sequential", "Functional", "Model")


def _is_reference(value: Any) -> bool:
    return isinstance(value, list) and [type(item) for item in value[:3]] == [str, int, int]


def _references(value: Any) -> Iterator[list[Any]]:
    """Each `[layer name, call number, output number, ...]` within `value`."""
    if _is_reference(value):
        yield value
    if isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _references(item)


def renumber(config: dict[str, Any], wrapped: Collection[str]) -> None:
    """tf.keras numbers most nested models' calls from 1.

    Keras 3 counts from 0, except where a Functional model gives one of the outputs.
    """
    inner = list(_references([layer["inbound_nodes"] for layer in config["layers"]]))
    outputs = list(_references(config["output_layers"]))
    for model in filter(is_model, config["layers"]):
        own = [reference for reference in inner + outputs if reference[0] == model["name"]]
        first = min((reference[1] for reference in own), default=0)
        for reference in own:
            reference[1] -= first
        if model["class_name"] != "Sequential" and model["name"] not in wrapped:
            for reference in outputs:
                reference[1] += reference[0] == model["name"]


def options_of(entry: Entry) -> list[dict[str, Any]]:
    """The keyword arguments of a layer's calls, which the file repeats for each input."""
    return [item[3] if len(item) > 3 else {} for item in _references(entry["inbound_nodes"])]


def mode_of(entry: Entry) -> bool | None:
    """The `training` that the graph gives to a layer's calls, if any."""
    options = options_of(entry)
    modes = {call.get("training") for call in options}
    if modes <= {None}:
        return None
    if len(modes) > 1 or any(
        v is not None for o in options for k, v in o.items() if k != "training"
    ):
        raise ValueError(
            f"Layer '{entry['name']}' is called with `training` and with other keyword arguments, "
            "or in several modes. Keras 3 would pass that mode on to the layers after it. Build "
            "this model in code, and copy the weights with `get_weights` and `set_weights`."
        )
    return bool(modes.pop())


def _with_tensors(value: Any) -> Any:
    """`value` with each reference in the form of Keras 3, which looks up the shape itself."""
    if _is_reference(value):
        config = {"shape": [], "dtype": "float32", "keras_history": value[:3]}
        return {"class_name": "__keras_tensor__", "config": config}
    if isinstance(value, dict):
        return {key: _with_tensors(item) for key, item in value.items()}
    return list(map(_with_tensors, value)) if isinstance(value, (list, tuple)) else value


def pass_tensors_by_keyword(entry: Entry) -> None:
    """Rewrite the calls that Keras 3's reader of old graphs would give lists in place of tensors.

    tf.keras also lists a recurrent layer's initial state among its inputs.
    """
    for i, inputs in enumerate(entry["inbound_nodes"]):
        if not (inputs and isinstance(inputs, list) and all(map(_is_reference, inputs))):
            continue
        options = inputs[0][3] if len(inputs[0]) > 3 else {}
        if entry["class_name"] in RECURRENT and len(inputs) > 1:
            given = {name: value for name, value in options.items() if value is not None}
            inputs, options = inputs[:1], given | {"initial_state": inputs[1:]}
        if any(_references(options)):
            arguments = [inputs if len(inputs) > 1 else inputs[0]]
            entry["inbound_nodes"][i] = _with_tensors({"args": arguments, "kwargs": options})

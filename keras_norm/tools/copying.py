"""Layers that are made from the configuration of another, and share no weights with it."""

import contextlib
import functools
import numbers
import types
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_norm.models import compat
from keras_norm.models.calls import replaced
from keras_norm.models.layers import layer_paths, policy_of, user_classes

_PLAIN = (numbers.Number, str, np.ndarray, np.generic, type(None))
_SETTINGS = {"autocast", "_supports_masking", "_trainable", "supports_jit"}


@functools.cache
def _bookkeeping() -> frozenset[str]:
    """The attributes that Keras itself keeps on every layer and model."""
    return frozenset(vars(keras.Model(name="blank"))) - _SETTINGS


def _is_setting(value: Any) -> bool:
    """Whether `value` is plain data, or a function of such, and so holds no layer or weight."""
    if isinstance(value, (list, tuple)):
        return all(map(_is_setting, value))
    if isinstance(value, dict):
        return all(map(_is_setting, value.values()))
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return all(not callable(cell) and _is_setting(cell) for cell in cells)
    is_weight = hasattr(value, "assign") or getattr(value, "requires_grad", False)
    return isinstance(value, _PLAIN) or (ops.is_tensor(value) and not is_weight)


class CopyError(ValueError):
    """A layer cannot be copied."""

    def __init__(self, layer: keras.Operation, problem: str) -> None:
        super().__init__(
            f"Layer '{layer.name}' ({type(layer).__name__}) cannot be copied into the new model: "
            f"{problem}. Give it a `get_config` and `from_config` that recreate it, as saving "
            "needs. `convert` and `revert` need no copy with `inplace=True`."
        )


def config_of(layer: keras.Layer) -> dict[str, Any]:
    """A stock layer's functions stay as they are: a lambda or a `partial` cannot be serialized."""
    if user_classes(layer):
        return layer.get_config()  # type: ignore[no-any-return]
    kinds = types.FunctionType, functools.partial
    functions = {name: value for name, value in vars(layer).items() if isinstance(value, kinds)}
    with contextlib.ExitStack() as stack:
        if "activation" in functions:
            stack.enter_context(replaced(layer, "activation", keras.activations.linear))
        return {name: functions.get(name, value) for name, value in layer.get_config().items()}


def from_config(layer: keras.Layer, cls: Any = None, **changes: Any) -> keras.Layer:
    """An unbuilt layer with the configuration of `layer`, whose custom objects need no registry."""
    inside = list(layer_paths(layer))
    values = [*inside, *(value for part in inside for value in vars(part).values())]
    objects = [v if isinstance(v, types.FunctionType) else type(v) for v in values if callable(v)]
    # Keras's own are found anyway, and could shadow a user's of the same name.
    custom = {o.__name__: o for o in objects if not str(o.__module__).startswith("keras.")}
    try:
        with keras.saving.custom_object_scope(custom):
            config = config_of(layer)
            if (
                isinstance(layer.dtype_policy, keras.dtype_policies.DTypePolicyMap)
                and not inside[1:]
            ):
                config["dtype"] = policy_of(layer)  # The new layer will have another path.
            twin = (cls or type(layer)).from_config({**config, **changes})
    except Exception as error:
        raise CopyError(layer, f"{type(error).__name__}: {str(error).strip()}") from error
    twin.name = layer.name
    # Users set these on stock layers, such as a convolution that is to pass masks on.
    twin.supports_masking, twin.autocast = layer.supports_masking, layer.autocast
    compat.copy_remat_mode(layer, twin)
    return twin


def copy_settings(variable: keras.Variable, source: keras.Variable) -> None:
    """They may have been set since the layer was built, as on a pretrained model."""
    variable.trainable = source.trainable
    variable.regularizer, variable.constraint = source.regularizer, source.constraint


def assign(variable: keras.Variable, source: keras.Variable) -> None:
    # Through a new array: JAX would share the buffer, and training donates it.
    variable.assign(np.array(ops.convert_to_numpy(source)))
    copy_settings(variable, source)


def _pairs(layer: keras.Layer, twin: keras.Layer) -> Iterator[tuple[keras.Layer, keras.Layer]]:
    """Each part of `layer` with the same part of `twin`, which is built on the way if need be."""
    if layer.built and not twin.built:
        twin.build_from_config(layer.get_build_config())
    yield layer, twin
    if list(map(type, compat.sublayers(layer))) != list(map(type, compat.sublayers(twin))):
        raise CopyError(layer, "its configuration gives other layers inside it")
    for parts in zip(compat.sublayers(layer), compat.sublayers(twin), strict=True):
        yield from _pairs(*parts)


def fill(layer: keras.Layer, twin: keras.Layer) -> None:
    """Give `twin` the variables of `layer`, and the settings that its configuration left out."""
    for part, copy in list(_pairs(layer, twin)):
        if part.dtype_policy != copy.dtype_policy:
            copy.dtype_policy = part.dtype_policy
        for name, value in vars(part).items():
            own = name not in _bookkeeping() and not name.startswith("_self_")
            if own and _is_setting(value) and _is_setting(vars(copy).get(name)):
                vars(copy)[name] = value
    describe = [[(tuple(v.shape), v.dtype) for v in one.variables] for one in (layer, twin)]
    if describe[0] != describe[1]:
        raise CopyError(layer, "its configuration gives other weights")
    for source, variable in zip(layer.variables, twin.variables, strict=True):
        assign(variable, source)

"""Makes layers that hold given weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_norm import arguments, axes
from keras_norm.layers import CrossMapNormalization
from keras_norm.maths import Tensor, dtype_of
from keras_norm.port.source_axes import SourceAxes


@keras.saving.register_keras_serializable("keras_norm")
class PortedValues(keras.initializers.Initializer):
    """Holds a weight's values until the input's rank is known. It never broadcasts them."""

    def __init__(self, values: Any) -> None:
        self.values = np.asarray(values, "float64")

    def __call__(self, shape: Any, dtype: Any = None) -> Tensor:
        _check_fit(self.values.shape, tuple(shape))
        return keras.ops.convert_to_tensor(self.values, dtype or keras.config.floatx())

    def get_config(self) -> dict[str, Any]:
        return {"values": self.values.tolist()}


def _check_fit(ported: axes.Shape, wanted: axes.Shape) -> None:
    if ported != wanted:
        raise ValueError(
            f"The ported weights have the shape {ported}, but the input has {wanted} along their "
            "axes. Port with `axis=1` for channels first, or `axis=-1` for channels last."
        )


def with_weights(
    layer_class: type[keras.Layer],
    places: SourceAxes,
    weights: dict[str, np.ndarray],
    options: dict[str, Any],
    source_axes: Sequence[int] = (1,),
) -> keras.Layer:
    """A layer with `weights`: built if the rank is known, and otherwise at its first call."""
    shapes = {name: values.shape for name, values in weights.items()}
    if len(set(shapes.values())) > 1 or any(len(s) != len(source_axes) for s in shapes.values()):
        raise ValueError(
            f"The weights must all have one shape, of rank {len(source_axes)}. Received: {shapes}"
        )
    kept, weights = places.arrange(source_axes, weights)
    options = {"axis": kept[0] if len(kept) == 1 else kept, **options}
    if places.rank is None or not (weights or places.shape):
        held = {f"{name}_initializer": PortedValues(values) for name, values in weights.items()}
        return layer_class(**options, **held)
    shape = list(places.shape or [None] * places.rank)
    for values in weights.values():
        for axis, size in zip(kept, values.shape, strict=True):
            shape[axis] = shape[axis] or size
        _check_fit(values.shape, tuple(shape[axis] for axis in kept))
    layer = layer_class(**options)
    layer.build(tuple(shape))
    for name, values in weights.items():
        variable = getattr(layer, name)
        if variable is None:
            raise ValueError(f"The source has a {name}: remove the option that turns it off.")
        variable.assign(values)
    return layer


def dtype_option(dtype: str, overrides: Mapping[str, Any]) -> dict[str, str]:
    """The layer's `dtype` for weights of `dtype`. float32 follows Keras's global policy."""
    if dtype == "float32" or "dtype" in overrides:
        return {}
    if dtype == "float64":
        probe = keras.ops.convert_to_tensor(np.ones(1), dtype)
        if dtype_of(keras.ops.add(probe, probe)) != dtype:
            raise ValueError(
                "The source is float64, which this backend would compute in float32. "
                'Set KERAS_X64_MODE=explicit_x64 and JAX_ENABLE_X64=1, or pass dtype="float32".'
            )
    return {"dtype": dtype}


def averaging_lrn(
    size: Any, alpha: Any, beta: Any, k: Any, *, longer_before: bool, **options: Any
) -> CrossMapNormalization:
    """LRN for a source that divides `alpha` by the window's size."""
    size = arguments.positive_integer("size", size)
    window = arguments.window(size)[::-1] if longer_before and size % 2 == 0 else size
    alpha = arguments.non_negative("alpha", alpha) / size
    return CrossMapNormalization(window, alpha=alpha, beta=beta, k=k, **options)


def with_defaults(
    owner: str, given: Mapping[str, Any], defaults: Mapping[str, Any]
) -> dict[str, Any]:
    """`given` over `defaults`. A name that is not known might change the result, so it fails."""
    if unknown := {name: given[name] for name in given if name not in defaults}:
        raise ValueError(f"{owner} takes only {list(defaults)}. Received: {unknown}")
    return {**defaults, **given}

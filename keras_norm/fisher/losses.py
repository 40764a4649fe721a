"""Reads from Keras losses the likelihoods that they stand for."""

import dataclasses
from typing import Any

import keras
from keras import losses

from keras_norm import arguments
from keras_norm.models import compat

_KINDS = {
    "categorical": (losses.CategoricalCrossentropy, losses.categorical_crossentropy),
    "sparse": (losses.SparseCategoricalCrossentropy, losses.sparse_categorical_crossentropy),
    "binary": (losses.BinaryCrossentropy, losses.binary_crossentropy),
    "gaussian": (losses.MeanSquaredError, losses.mean_squared_error),
}
_CHOICES = (
    f"one of {[function.__name__ for _, function in _KINDS.values()]}, by name, as the function or "
    "as an instance of its class. Pass `loss` to override the compiled one"
)


@dataclasses.dataclass(frozen=True)
class Likelihood:
    """The distribution that one output describes."""

    kind: str
    from_logits: bool = False
    label_smoothing: float = 0.0
    axis: int = -1
    ignore_class: int | None = None
    weight: float = 1.0


def _likelihood(identifier: Any, weight: Any) -> Likelihood | None:
    if identifier is None:
        return None
    weight = 1.0 if weight is None else arguments.non_negative("loss_weights", weight)
    try:
        loss = losses.get(identifier)
    except (ValueError, TypeError):
        loss = None
    for kind, (loss_class, function) in _KINDS.items():
        if loss is function or type(loss) is loss_class:
            config = {} if loss is function else loss.get_config()
            names = {field.name for field in dataclasses.fields(Likelihood)} & set(config)
            options = {name: arguments.unwrap(config[name]) for name in names}
            return Likelihood(kind, weight=weight, **options)
    raise arguments.invalid("loss", identifier, _CHOICES)


def read(model: keras.Layer, loss: Any, loss_weights: Any) -> Any:
    """Likelihoods in the structure of `loss`, by default the compiled one."""
    if loss is None:
        loss = getattr(model, "loss", None)
        if loss is not None and loss_weights is None:
            # `get_compile_config` would fail on any optimizer or metric that cannot be serialized.
            loss_weights = compat.compiled_loss_weights(model)
    if all(leaf is None for leaf in keras.tree.flatten(loss)):
        raise arguments.invalid("loss", loss, f"given if the model has none compiled: {_CHOICES}")
    names = getattr(model, "output_names", None) or ()
    listed = isinstance(loss_weights, list | tuple) and len(loss_weights) == len(names)
    if listed and isinstance(loss, dict) and set(loss) == set(names):
        loss_weights = dict(zip(names, loss_weights, strict=True))  # In the outputs' order.
    if isinstance(loss, dict) and isinstance(loss_weights, dict):
        loss = dict(loss)  # Both then flatten in the order of their sorted keys.
        loss_weights = {**dict.fromkeys(loss), **loss_weights}
    leaves = keras.tree.flatten(loss)
    weights = [None] * len(leaves) if loss_weights is None else keras.tree.flatten(loss_weights)
    if len(weights) != len(leaves):
        raise arguments.invalid("loss_weights", loss_weights, f"a number for each loss of {loss}")
    return keras.tree.pack_sequence_as(loss, list(map(_likelihood, leaves, weights)))

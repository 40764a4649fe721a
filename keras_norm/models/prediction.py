"""The path that `predict` takes from a batch of data to the model's call."""

from typing import Any

import keras
import numpy as np
from keras import tree

Batch = tuple[Any, Any, Any]  # x, y and sample_weight, with None where absent.


def _is_custom(model: keras.Layer, method: str, known: tuple[str, ...] = ("keras",)) -> bool:
    """Whether `model` has `method` from another package than those `known`."""
    found = getattr(model, method, None)
    return found is not None and getattr(found, "__module__", "").partition(".")[0] not in known


def has_own_step(model: keras.Layer) -> bool:
    return _is_custom(model, "predict_step")


def check(model: keras.Layer) -> None:
    """Refuse a model whose `predict` may change the data in a way that cannot be followed."""
    for method in ("predict", "make_predict_function"):
        if _is_custom(model, method, ("keras", "keras_hub")):
            raise ValueError(
                f"Argument `model` has its own `{method}`, so what its layers receive is unknown. "
                "Move that code into `predict_step` or `call`. Or prepare the data yourself, and "
                "pass a plain model of the same layers, such as `keras.Sequential([model])`. "
                f"Received: a model of class {type(model).__name__}"
            )


def separate_targets(model: keras.Layer, batch: Batch) -> Batch:
    """The batch unpacked, if the model's inputs show that its `x` holds the targets too."""
    x, y, _ = batch
    inputs = len(getattr(model, "inputs", None) or ())
    if y is None and isinstance(x, tuple) and len(x) in (2, 3):
        return (*x, None)[:3] if len(tree.flatten(x[0])) == inputs else batch  # type: ignore[return-value]
    return batch


def preprocesses(model: keras.Layer) -> bool:
    """Whether it is a KerasHub task, whose `predict` preprocesses but whose `call` does not."""
    return _is_custom(model, "predict") and hasattr(model, "preprocess_samples")


def preprocess(model: keras.Layer, batch: Batch) -> Batch:
    if not preprocesses(model):
        return batch

    def strings_as_lists(value: Any) -> Any:
        if not (isinstance(value, np.ndarray) and value.dtype.kind in "OSU"):
            return value
        return tree.map_structure(lambda v: v.decode() if type(v) is bytes else v, value.tolist())

    batch = model.preprocess_samples(*tree.map_structure(strings_as_lists, batch))
    return keras.utils.unpack_x_y_sample_weight(batch)


def run(model: keras.Layer, inputs: Any) -> None:
    """Run the model as `predict` does, on the first item of a batch from `Batches.read`."""
    if not has_own_step(model):
        model(inputs, training=False)
    elif keras.backend.backend() != "jax":
        model.predict_step(inputs)
    else:
        variables = model.trainable_variables, model.non_trainable_variables
        state = tuple([variable.value for variable in group] for group in variables)
        _, updated = model.predict_step(state, inputs)
        for variable, old, new in zip(variables[1], state[1], updated, strict=True):
            if new is not old:
                variable.assign(new)

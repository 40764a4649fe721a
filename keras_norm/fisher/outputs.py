"""Calls a model, and pairs each output with its likelihood, labels, weights, mask and logits."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras

from keras_norm import arguments, axes
from keras_norm.backends.keras_compat import mask_of
from keras_norm.fisher.losses import Likelihood
from keras_norm.maths import Tensor
from keras_norm.models import prediction
from keras_norm.models.calls import intercept, replaced


class Output(NamedTuple):
    likelihood: Likelihood
    values: Tensor
    from_logits: bool
    labels: Tensor
    sample_weight: Tensor
    mask: Tensor


class _Squashed(NamedTuple):
    probabilities: Tensor
    logits: Tensor
    softmax_axis: Any  # None for a sigmoid.


@contextlib.contextmanager
def _recording_logits(layers: Sequence[keras.Layer]) -> Iterator[list[_Squashed]]:
    """Notes what went into each softmax and sigmoid, because saturated outputs forget it."""
    records: list[_Squashed] = []

    def record(function: Any, axis: Any, inputs: Tensor, **kwargs: Any) -> Tensor:
        outputs = function(inputs, **kwargs)
        if kwargs.get("mask") is None:
            records.append(_Squashed(outputs, inputs, axis))
        return outputs

    def softmax_call(layer: keras.Layer, call: Any, *args: Any, **kwargs: Any) -> Tensor:
        return record(call, layer.axis, *args, **kwargs)

    with contextlib.ExitStack() as stack:
        for layer in layers:
            activation = vars(layer).get("activation")
            if activation is keras.activations.softmax or activation is keras.activations.sigmoid:
                axis = -1 if activation is keras.activations.softmax else None
                recorder = functools.partial(record, activation, axis)
                stack.enter_context(replaced(layer, "activation", recorder))
        softmaxes = [layer for layer in layers if type(layer) is keras.layers.Softmax]
        stack.enter_context(intercept(softmaxes, softmax_call))
        yield records


def _logits(likelihood: Likelihood, values: Tensor, records: list[_Squashed]) -> Tensor:
    """The logits behind probabilities, if they came straight from the activation that fits."""
    record = next((r for r in records if r.probabilities is values), None)
    if record is None or likelihood.from_logits or likelihood.kind == "gaussian":
        return None
    if likelihood.kind == "binary" or record.softmax_axis is None:
        fits = likelihood.kind == "binary" and record.softmax_axis is None
    else:
        own, wanted = (
            axes.resolve("axis", a, values.shape) for a in (record.softmax_axis, likelihood.axis)
        )
        fits = own == wanted
    return record.logits if fits else None


def _for_each_output(name: str, value: Any, outputs: Any, names: Sequence[str]) -> list[Any]:
    """`value` in any form that `compile` and `fit` take, as one item for each output."""
    count = len(keras.tree.flatten(outputs))
    if not keras.tree.is_nested(value):
        return [value] * count
    if isinstance(value, dict) and isinstance(outputs, dict) and set(value) <= set(outputs):
        by_key = {key: _for_each_output(name, value.get(key), outputs[key], ()) for key in outputs}
        # Whatever the order in which this kind of dict is flattened.
        paths = [path for path, _ in keras.tree.flatten_with_path(outputs)]
        return [by_key[path[0]].pop(0) for path in paths]
    if isinstance(value, dict) and set(value) <= set(names):
        return [value.get(key) for key in names]
    if not isinstance(value, dict) and len(keras.tree.flatten(value)) == count:
        return keras.tree.flatten(value)
    keys = list(outputs if isinstance(outputs, dict) else names)
    received = list(value) if isinstance(value, dict) else f"{len(value)} items"
    raise arguments.invalid(name, received, f"one item, {count} in a list, or a dict by {keys}")


def _outputs(model: keras.Layer, inputs: Any) -> Any:
    """What the model's call returns during `predict`, whatever a `predict_step` makes of it."""
    if not prediction.has_own_step(model):
        return model(inputs, training=False)
    results = []

    def record(_: keras.Layer, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        results.append(call(*args, **kwargs))
        return results[-1]

    with intercept([model], record):
        prediction.run(model, inputs)
    if len(results) != 1:
        raise ValueError(
            "Argument `model` must call itself once in its `predict_step`, for the loss to have "
            "one set of outputs. Prepare the data yourself, and pass "
            f"`keras.Sequential([model])`. Received: a model that makes {len(results)} calls"
        )
    return results[0]


def run(layers: Sequence[keras.Layer], likelihoods: Any, batch: Sequence[Any]) -> list[Output]:
    """The outputs that have a likelihood. `layers` are the model and then all that it holds."""
    model, (x, y, sample_weight) = layers[0], batch
    with _recording_logits(layers) as records:
        outputs = _outputs(model, x)
    names = getattr(model, "output_names", None) or ()
    scored = _for_each_output("loss", likelihoods, outputs, names)
    if isinstance(y, list | tuple) and len(y) == sum(map(bool, scored)):
        remaining = iter(y)  # Outputs without a loss need no labels.
        y = [next(remaining) if likelihood else None for likelihood in scored]
    labels = _for_each_output("y", y, outputs, names)
    weights = _for_each_output("sample_weight", sample_weight, outputs, names)
    results = []
    for index, values in enumerate(keras.tree.flatten(outputs)):
        likelihood = scored[index]
        if likelihood is not None:
            mask, logits = mask_of(values), _logits(likelihood, values, records)
            from_logits = likelihood.from_logits or logits is not None
            values = values if logits is None else logits
            results.append(
                Output(likelihood, values, from_logits, labels[index], weights[index], mask)
            )
    return results

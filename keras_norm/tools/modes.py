"""Which layers run in training mode during `predict`.

A `training=True` given to one call also reaches the calls that Keras runs after it, so the graph's
arguments alone do not say. A trace does.
"""

from collections.abc import Iterable
from typing import Any

import keras

from keras_norm.models.calls import intercept
from keras_norm.models.layers import layer_paths

_INDIFFERENT = (keras.layers.Dense, keras.layers.EinsumDense, keras.Function, keras.Sequential)


def sensitive(layers: Iterable[keras.Layer]) -> list[keras.Layer]:
    """Those of `layers` whose result may depend on `training`."""
    return [
        layer
        for layer in layers
        if "training" in layer.call_signature_parameters and not isinstance(layer, _INDIFFERENT)
    ]


def in_training(model: keras.Model, inputs: Any) -> set[keras.Layer]:
    found = set()

    def record(layer: keras.Layer, call: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("training"):
            found.add(layer)
        return call(*args, **kwargs)

    class Predict(keras.Operation):
        def call(self, inputs: Any) -> Any:
            return model(inputs, training=False)

    with intercept(sensitive(layer_paths(model)), record):
        Predict(name="predict").compute_output_spec(inputs)
    return found

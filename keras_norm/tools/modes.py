"""What layers are called with during `predict`.

A `training=True` given to one call also reaches the calls that Keras runs after it, so the graph's
arguments alone do not say. A trace does.
"""

from collections.abc import Iterable
from typing import Any

import keras

from keras_norm.models.calls import bind, intercept
from keras_norm.models.layers import layer_paths

_INDIFFERENT = (keras.layers.Dense, keras.layers.EinsumDense, keras.Function, keras.Sequential)


def sensitive(layers: Iterable[keras.Layer]) -> list[keras.Layer]:
    """Those of `layers` whose result may depend on `training`."""
    return [
        layer
        for layer in layers
        if "training" in layer.call_signature_parameters and not isinstance(layer, _INDIFFERENT)
    ]


def _sized(tensor: keras.KerasTensor) -> keras.KerasTensor:
    """Keras would try odd sizes for the unknown ones, at which skip connections do not fit."""
    sizes = [size or (64 if axis else 2) for axis, size in enumerate(tensor.shape)]
    return keras.KerasTensor(sizes, tensor.dtype, sparse=tensor.sparse)


def given(
    argument: str, layers: Iterable[keras.Layer], model: keras.Layer, *inputs: Any
) -> set[keras.Layer]:
    """Those of `layers` whose `argument` is neither None nor False while `model` predicts."""
    found = set()

    def record(layer: keras.Layer, call: Any, *args: Any, **kwargs: Any) -> Any:
        value = bind(call, args, kwargs).get(argument)
        if value is not None and value is not False:
            found.add(layer)
        return call(*args, **kwargs)

    class Predict(keras.Operation):
        def call(self, *inputs: Any) -> Any:
            return model(*inputs, training=False)

    with intercept(layers, record):
        try:
            Predict(name="predict").compute_output_spec(*keras.tree.map_structure(_sized, inputs))
        except Exception:  # The model needs other sizes. Keras may find some.
            Predict(name="predict").compute_output_spec(*inputs)
    return found


def in_training(model: keras.Model, inputs: Any) -> set[keras.Layer]:
    return given("training", sensitive(layer_paths(model)), model, inputs)

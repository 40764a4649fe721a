"""Checks on real data that a model's output for an example depends on that example alone."""

import functools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_norm import backends
from keras_norm.fisher import outputs
from keras_norm.models import arrays
from keras_norm.models.calls import intercept
from keras_norm.models.layers import wide
from keras_norm.ops.replicas import unreplicated
from keras_norm.port.layers import BatchStatisticsNormalization

# Relative to the largest output. An example's place in its batch may change how it is rounded.
_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-4, 5e-2


def _agree(found: Sequence[np.ndarray], expected: Sequence[np.ndarray], tolerance: float) -> bool:
    return all(
        a.shape == b.shape
        and np.allclose(
            a, b, 0, tolerance * np.abs(b).max(initial=0, where=np.isfinite(b)), equal_nan=True
        )
        for a, b in zip(found, expected, strict=True)
    )


def check(layers: Sequence[keras.Layer], likelihoods: Any, x: Any, examples: int) -> None:
    """Run the batch `x` twice, and then each of its halves with every example doubled.

    `layers` are the model and then all that it holds.
    """

    def run(inputs: Any) -> list[np.ndarray]:
        return [wide(out.values) for out in outputs.run(layers, likelihoods, (inputs, None, None))]

    def rows(chosen: np.ndarray, value: Any) -> Any:
        return None if value is None else arrays.take(value, chosen)

    narrow = any("16" in layer.compute_dtype for layer in layers)
    tolerance = _TOLERANCE_IN_16_BITS if narrow else _TOLERANCE
    # The statistics of these count as constants, so they are left out here.
    pooling = [layer for layer in layers if isinstance(layer, BatchStatisticsNormalization)]
    with (
        keras.StatelessScope(),  # One for all runs, so that Keras's global seed moves on.
        backends.current().without_gradients(),
        unreplicated(),
        intercept(pooling, lambda _, __, inputs, *args, **kwargs: inputs),
    ):
        expected = run(x)
        if not _agree(run(x), expected, _TOLERANCE):
            raise ValueError(
                "Fisher blocks need a model that gives the same outputs each time, but this one "
                "draws random numbers or keeps state in inference mode. Build it without that."
            )
        first_half = np.arange(examples)[::-1] // 2
        for chosen in (first_half, examples - 1 - first_half[::-1]) if examples > 1 else ():
            found = run(keras.tree.map_structure(functools.partial(rows, chosen), x))
            if not _agree(found, [values[chosen] for values in expected], tolerance):
                raise ValueError(
                    "Fisher blocks need a model that treats each example alone, but this one mixes "
                    "the examples of a batch, or depends on their order. Build it without that."
                )

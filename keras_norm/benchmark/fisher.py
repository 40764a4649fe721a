"""A diagonal Fisher estimate against an ordinary pass and against a loop over examples."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_norm import MovingStatsNormalization, backends, fisher
from keras_norm.maths import Tensor


def _small_cnn() -> keras.Model:
    """Three blocks, for 8x8 images such as scikit-learn's digits."""
    model = keras.Sequential([keras.Input((8, 8, 1))])
    for filters, strides in ((16, 1), (32, 2), (64, 2)):
        model.add(keras.layers.Conv2D(filters, 3, strides, "same", use_bias=False))
        model.add(MovingStatsNormalization(activation="relu"))
    model.add(keras.layers.GlobalAveragePooling2D())
    model.add(keras.layers.Dense(10))
    return model


def contenders(batch_size: int = 128) -> dict[str, Callable[[], object]]:
    """Functions that each handle one batch and wait for the result."""
    model, rng = _small_cnn(), np.random.default_rng(0)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    x = ops.convert_to_tensor(rng.random((batch_size, 8, 8, 1), "float32"))
    y = ops.convert_to_tensor(rng.integers(0, 10, batch_size, "int32"))
    options: dict[str, Any] = {"loss": loss, "mode": "empirical", "batch_size": batch_size}
    estimate = fisher.estimate(model, x, y, verbose=0, **options)
    values = [ops.convert_to_tensor(variable.value) for variable in model.variables]

    def gradients_by(chosen: list[keras.Variable], training: bool) -> Callable[..., list[Tensor]]:
        def objective(weights: list[Tensor], values: list[Tensor], x: Tensor, y: Tensor) -> Tensor:
            variables = [*model.variables, *chosen]  # The later value of a variable counts.
            with keras.StatelessScope(zip(variables, [*values, *weights], strict=True)):
                return loss(y, model(x, training=training))

        places = [list(map(id, model.variables)).index(id(variable)) for variable in chosen]

        def gradients(values: list[Tensor], x: Tensor, y: Tensor) -> list[Tensor]:
            of_weights = functools.partial(objective, values=values, x=x, y=y)
            return backends.current().gradients(of_weights, [values[i] for i in places])[0]

        return gradients

    compiled = backends.current().compile
    ordinary = compiled(gradients_by(model.trainable_variables, training=True))
    of_example = gradients_by(estimate.variables, training=False)

    @compiled
    def add_example(total: Tensor, values: list[Tensor], x: Tensor, y: Tensor) -> Tensor:
        return total + ops.concatenate(of_example(values, x, y)) ** 2

    examples = [(x[i : i + 1], y[i : i + 1]) for i in range(batch_size)]
    expected = np.concatenate([block.diagonal() for block in estimate.blocks.values()])

    def loop() -> np.ndarray:
        total = ops.zeros(expected.shape)
        for example in examples:
            total = add_example(total, values, *example)
        return ops.convert_to_numpy(total) / batch_size

    np.testing.assert_allclose(loop(), expected, rtol=0, atol=1e-4 * expected.max())
    return {
        "fisher": lambda: estimate.update(iter([(x, y)])),
        "forward and backward": lambda: list(map(ops.convert_to_numpy, ordinary(values, x, y))),
        "per-example loop": loop,
    }

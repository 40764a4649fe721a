"""Saves a model that uses every layer and option, with what it should do next.

    KERAS_BACKEND=jax python -m tests.saved_models.make tests/saved_models/format_2

Committed files are never regenerated: they stand for the models that users have saved.
"""

import sys
from pathlib import Path

import keras
import numpy as np

from keras_norm import (
    BatchNormalization,
    CrossMapNormalization,
    MovingStatsNormalization,
    ScaleShift,
    ops,
)
from tests.support import BACKEND


def build(version=2):
    inputs = keras.Input((None, 3, 4))
    condition = keras.Input((1, 1, 4))
    l2, random = keras.regularizers.L2(0.01), keras.initializers.RandomUniform(0.5, 1.5, seed=0)
    layers = [
        MovingStatsNormalization(),
        CrossMapNormalization(),
        ScaleShift(
            (2, 3),
            shift_axis=(),
            shift_first=True,
            gamma_initializer=random,
            beta_initializer=random,
            gamma_regularizer=l2,
            beta_regularizer=l2,
            gamma_constraint="non_neg",
            beta_constraint="non_neg",
        ),
        MovingStatsNormalization(
            (2, 3),
            0.9,
            1e-2,
            gamma_initializer=random,
            beta_initializer=random,
            moving_mean_initializer=random,
            moving_variance_initializer=random,
            gamma_regularizer=l2,
            beta_regularizer=l2,
            gamma_constraint="non_neg",
            beta_constraint="non_neg",
            activation="relu",
            unbiased_moving_variance=True,
            synchronized=True,
        ),
        CrossMapNormalization(
            (0, 2), alpha=0.3, beta=0.6, k=2, axis=(1, 2), implementation="portable"
        ),
        MovingStatsNormalization(
            reduce_axes=(0, 1, 3),
            center=False,
            renorm=True,
            renorm_clipping={"rmin": 0.5, "rmax": 2, "dmax": 1},
            renorm_momentum=0.8,
            virtual_batch_size=2,
            activation="tanh",
        ),
        MovingStatsNormalization(
            momentum=1, warmup=False, averaged_batches=2, frozen_weights=["gamma"]
        ),
        MovingStatsNormalization(scale=False, freeze_statistics=True, warmup=False),
        MovingStatsNormalization(trainable=False),
        ScaleShift(scale=2, shift=0.5),
    ]
    x = inputs
    for layer in layers:
        x = layer(x)
    if version > 1:
        x = BatchNormalization(activation=keras.layers.LeakyReLU(0.1))(x, residual=inputs)
        x = MovingStatsNormalization(synchronized=("batch",), activation="silu")(x)
        x = ops.batch_norm(ScaleShift(keep_integers=True)(x), residual=inputs, activation="relu6")
    x = ScaleShift(scale=False, shift=False)(x, scale=condition)
    x = ops.scale_shift(ops.cross_map_norm(x, 2), np.arange(4.0), ops.moments(ops.batch_norm(x))[1])
    return keras.Model([inputs, condition], x)


def batch(step):
    rng = np.random.default_rng(step)
    x, condition, y = (
        rng.standard_normal(s, "float32") for s in [(5, 2, 3, 4), (5, 1, 1, 4), (5, 2, 3, 4)]
    )
    return [x + 2, condition], y


def carry_on(model):
    """A prediction, then each layer's weights and any warm-up's counter after one more step."""
    prediction = model.predict_on_batch(batch(2)[0])
    model.train_on_batch(*batch(2))
    variables = [v for v in model.variables if v.name != "last_written"]
    return [prediction, *map(keras.ops.convert_to_numpy, variables)]


def save(folder):
    model = build()
    model.compile(keras.optimizers.SGD(0.05, momentum=0.9), "mse")
    for step in range(2):
        model.train_on_batch(*batch(step))
    model.save(folder / f"{BACKEND}.keras")
    model.save_weights(folder / f"{BACKEND}.weights.h5")
    np.savez_compressed(folder / f"{BACKEND}.npz", *carry_on(model))


if __name__ == "__main__":
    save(Path(sys.argv[1]))

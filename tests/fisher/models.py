"""Small models and data that several test files use."""

import functools

import keras
import numpy as np
import pytest
from keras import layers

from keras_norm import MovingStatsNormalization, ScaleShift, fisher
from tests.fisher.truth import randomized

# For logic that no backend changes. PyTorch has nothing to compile.
once = pytest.mark.backends("torch")

LOGITS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
X = np.random.default_rng(1).normal(size=(12, 4)).astype("float32")
Y = np.arange(12) % 3

estimate = functools.partial(fisher.estimate, verbose=0)


def sequential(shape, *stack, seed=0):
    return randomized(keras.Sequential([keras.Input(shape), *stack]), seed)


def classifier(activation=None, units=3):
    norm = MovingStatsNormalization(activation="tanh", name="norm")
    head = layers.Dense(units, activation=activation)
    return sequential((4,), norm, layers.Dense(3), ScaleShift(name="affine"), head)


def fitted(approx="full", **options):
    """An estimate for a new classifier."""
    return estimate(classifier(), X, Y, **{"loss": LOGITS, "approx": approx, **options})


def dense(result, name="norm"):
    return result.blocks[name].to_dense()

"""Wrote `converted_0_1`, with version 0.1.1 on PyTorch. Its files are never written again."""

from pathlib import Path

import keras
import numpy as np
from keras import layers

FOLDER = Path(__file__).parent / "converted_0_1"


def stock_model():
    """Removing the ReLUs changes the order of the two branches, and so of the file's entries."""
    inputs = keras.Input((3,))
    a = layers.ReLU()(layers.BatchNormalization()(layers.Dense(3)(inputs)))
    b = layers.BatchNormalization()(layers.Dense(3)(inputs))
    head = keras.Sequential([keras.Input((3,)), layers.BatchNormalization(), layers.ReLU()])
    return keras.Model(inputs, layers.Dense(1)(head(layers.Add()([b, a]))))


def train(model, steps):
    rng = np.random.default_rng(0)
    x, y = rng.normal(2, 3, (16, 3)).astype("float32"), rng.normal(size=(16, 1)).astype("float32")
    return [model.train_on_batch(x, y, return_dict=True)["loss"] for _ in range(steps)], x


def compile_and_build(model):
    model.compile(keras.optimizers.SGD(0.05, momentum=0.9), "mse")
    model.optimizer.build(model.trainable_variables)
    return model


if __name__ == "__main__":
    import keras_norm

    assert keras_norm.__version__ == "0.1.1" and not hasattr(keras_norm, "revert")
    keras.utils.set_random_seed(0)
    model = compile_and_build(keras_norm.convert(stock_model()))
    train(model, 3)  # In the middle of the warm-up.
    model.save_weights(FOLDER / "model.weights.h5")
    _, x = train(model, 3)
    np.save(FOLDER / "outputs_after_three_more_steps.npy", model.predict(x, verbose=0))

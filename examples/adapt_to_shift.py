"""Adapt a trained model to shifted images with `recalibrate` alone: no labels and no gradients.

Needs scikit-learn, for its handwritten digits, and matplotlib.
"""

import argparse

import keras
import numpy as np
from matplotlib import pyplot
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from keras_norm import MovingStatsNormalization
from keras_norm.tools import diagnose, recalibrate


def build_model(width: int) -> keras.Model:
    layers = [keras.Input((8, 8, 1))]
    for block in (1, 2, 3):  # No padding: its zeros would not follow a shift in the images.
        layers += [
            keras.layers.Conv2D(width * block, 3, use_bias=False),
            MovingStatsNormalization(activation="relu", name=f"norm{block}"),
        ]
    layers += [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(10)]
    return keras.Sequential(layers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--width", type=int, default=16, help="filters in the first block")
    parser.add_argument("--contrast", type=float, default=0.3, help="1 leaves the images alone")
    parser.add_argument("--plot", default="adapt_to_shift.png", help="where to save the plot")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    keras.utils.set_random_seed(options.seed)

    digits = load_digits()
    images = (digits.images[..., None] / 16).astype("float32")
    x_train, x_test, y_train, y_test = train_test_split(
        images, digits.target, test_size=0.4, random_state=options.seed
    )
    # Accuracy is measured on other images than those that the model adapts to.
    unlabelled, x_test, _, y_test = train_test_split(x_test, y_test, test_size=0.5, shuffle=False)

    def shift(x: np.ndarray) -> np.ndarray:
        return 0.5 + options.contrast * (x - 0.5)

    model = build_model(options.width)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(3e-3), loss, metrics=["accuracy"])
    model.fit(x_train, y_train, epochs=options.epochs, verbose=0)
    print(f"Original images: accuracy {model.evaluate(x_test, y_test, verbose=0)[1]:.1%}")

    figure = pyplot.figure(figsize=(11, 7), layout="constrained")
    for stage, panel in zip(("before", "after"), figure.subfigures(1, 2), strict=True):
        if stage == "after":
            recalibrate(model, shift(unlabelled), verbose=0)
        accuracy = model.evaluate(shift(x_test), y_test, verbose=0)[1]
        title = f"Shifted images, {stage} recalibrate: accuracy {accuracy:.1%}"
        report = diagnose(model, shift(x_test), verbose=0)
        print(f"\n{title}\n{report}")
        report.plot(panel).suptitle(title)
    figure.savefig(options.plot)
    print(f"\nSaved {options.plot}")


if __name__ == "__main__":
    main()

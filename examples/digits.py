"""Trains a CNN with all three layers on scikit-learn's digits, beside stock BatchNormalization.

Both models learn the same weights. They differ in the moving statistics that validation uses.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
from matplotlib import pyplot
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from keras_norm import CrossMapNormalization, MovingStatsNormalization, ScaleShift

BATCH_SIZE, STEPS_PER_EPOCH = 64, 20
OURS, STOCK, EXACT = "MovingStatsNormalization", "stock BatchNormalization", "exact statistics"


def build(norm: Callable[[], list[keras.Layer]], seed: int) -> keras.Model:
    keras.utils.set_random_seed(seed)
    model = keras.Sequential([keras.Input((8, 8, 1)), ScaleShift(scale=1 / 16, shift=False)])
    for block, (filters, strides) in enumerate([(32, 1), (64, 2), (64, 1)]):
        model.add(keras.layers.Conv2D(filters, 3, strides, "same", use_bias=False))
        for layer in norm():
            model.add(layer)
        if block == 0:
            model.add(CrossMapNormalization(alpha=0.02))
    model.add(keras.layers.GlobalAveragePooling2D())
    model.add(ScaleShift())
    model.add(keras.layers.Dense(10, activation="softmax"))
    model.compile("adam", "sparse_categorical_crossentropy")
    return model


def accuracy(model: keras.Model, x: np.ndarray, y: np.ndarray, exact: bool = False) -> float:
    """In %. With `exact`, under the statistics of `x` itself, which are not kept."""
    with keras.StatelessScope():
        predictions = keras.ops.convert_to_numpy(model(x, training=exact))
    return 100 * float(np.mean(predictions.argmax(-1) == y))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path(), help="folder for the plot and model")
    options = parser.parse_args()

    digits = load_digits()
    x, x_val, y, y_val = train_test_split(
        digits.images[..., None].astype("float32"),
        digits.target,
        train_size=BATCH_SIZE * STEPS_PER_EPOCH,
        random_state=0,
    )
    ours = build(lambda: [MovingStatsNormalization(activation="relu")], options.seed)
    stock = build(lambda: [keras.layers.BatchNormalization(), keras.layers.ReLU()], options.seed)

    rng = np.random.default_rng(options.seed)
    steps = range(STEPS_PER_EPOCH, options.steps + 1, STEPS_PER_EPOCH)
    curves: dict[str, list[float]] = {OURS: [], STOCK: [], EXACT: []}
    print("step", *curves, sep="  ")
    for step in steps:
        order = rng.permutation(len(x))
        for name, model in ((OURS, ours), (STOCK, stock)):
            model.fit(x[order], y[order], BATCH_SIZE, shuffle=False, verbose=0)
            curves[name].append(accuracy(model, x_val, y_val))
        curves[EXACT].append(accuracy(ours, x_val, y_val, exact=True))
        print(f"{step:4}", *(f"{c[-1]:{len(name)}.1f}" for name, c in curves.items()), sep="  ")

    figure, plot = pyplot.subplots(layout="constrained")
    for name, curve in curves.items():
        plot.plot(steps, curve, "k:" if name == EXACT else "-", label=name)
    plot.set(xlabel="training step", ylabel="validation accuracy, %", ylim=(0, 102))
    plot.legend()
    options.output.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.output / "digits.png")
    ours.save(options.output / "digits.keras")
    print(f"Saved digits.png and digits.keras in {options.output.resolve()}")


if __name__ == "__main__":
    main()

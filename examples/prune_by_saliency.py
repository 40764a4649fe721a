"""Prunes the channels of a CNN on digits by Fisher saliency, by |gamma| and at random.

A channel is pruned by zeroing its gamma and beta. Nothing is retrained afterwards.
"""

import argparse

import keras
import numpy as np
from keras import ops
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from keras_norm import MovingStatsNormalization, fisher

FRACTIONS = (0.0, 0.2, 0.4, 0.6)


def train(x: np.ndarray, y: np.ndarray, epochs: int, l1: float) -> keras.Model:
    def block(filters: int, strides: int) -> list[keras.Layer]:
        penalty = keras.regularizers.L1(l1)
        return [
            keras.layers.Conv2D(filters, 3, strides, "same", use_bias=False),
            MovingStatsNormalization(activation="relu", gamma_regularizer=penalty),
        ]

    head = [keras.layers.Flatten(), keras.layers.Dense(10, activation="softmax")]
    model = keras.Sequential([keras.Input((8, 8, 1)), *block(32, 1), *block(32, 2), *head])
    model.compile(
        keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    model.fit(x, y, epochs=epochs, verbose=0)
    return model


def pruned(estimate: fisher.Fisher, scores: np.ndarray, fraction: float) -> list[np.ndarray]:
    """The weights without the lowest-scoring channels, ranked across layers. A row is a layer."""
    ranks = scores.argsort(axis=None).argsort().reshape(scores.shape)
    kept = np.repeat(ranks >= round(fraction * scores.size), 2, axis=0)  # For gamma, then beta.
    return [ops.convert_to_numpy(v) * row for v, row in zip(estimate.variables, kept, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--images", type=int, help="use only this many")
    parser.add_argument("--l1", type=float, default=0.0, help="a penalty on |gamma| in training")
    parser.add_argument("--plot", help="an image file for the last seed's saliencies")
    options = parser.parse_args()
    images, labels = load_digits(return_X_y=True)
    images, labels = images[: options.images].reshape(-1, 8, 8, 1) / 16, labels[: options.images]
    print("Test accuracy by the share of channels pruned")
    print("seed  ranking".ljust(22), *(f"{fraction:>7.0%}" for fraction in FRACTIONS))
    for seed in range(options.seeds):
        keras.utils.set_random_seed(seed)
        x, x_test, y, y_test = train_test_split(images, labels, test_size=0.3, random_state=seed)
        model = train(x, y, options.epochs, options.l1)
        estimate = fisher.estimate(model, x, mode="exact", approx="full", batch_size=256, verbose=0)
        saliency = estimate.saliency()
        gammas = np.stack([ops.convert_to_numpy(layer.gamma) for layer in estimate.layers.values()])
        rankings = {
            "saliency": np.stack(list(saliency.values())),
            "|gamma|": np.abs(gammas),
            "|gamma| in layer": np.abs(gammas).argsort().argsort(),  # Each loses the same share.
            "random": np.random.default_rng(seed).random(gammas.shape),
        }
        for name, scores in rankings.items():
            accuracies = []
            for fraction in FRACTIONS:
                with estimate.assigned(pruned(estimate, scores, fraction)):
                    accuracies.append(model.evaluate(x_test, y_test, batch_size=1024, verbose=0)[1])
            print(f"{seed:>4}  {name:<16}", *(f"{accuracy:>7.1%}" for accuracy in accuracies))
        if options.plot:
            saliency.plot().savefig(options.plot)


if __name__ == "__main__":
    main()

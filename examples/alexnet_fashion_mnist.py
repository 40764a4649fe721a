"""Train a small AlexNet, with its local response normalization, on Fashion-MNIST.

The data set is by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research (MIT licence).
"""

import argparse
import gzip
from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np
from keras import layers

from keras_norm import CrossMapNormalization, ScaleShift

Split = tuple[np.ndarray, np.ndarray]


def read_idx(path: Path) -> np.ndarray:
    """An idx file of bytes, which may have been compressed to `path`.gz."""
    data = path.read_bytes() if path.exists() else gzip.decompress(Path(f"{path}.gz").read_bytes())
    rank = data[3]
    shape = np.frombuffer(data, ">u4", count=rank, offset=4)
    return np.frombuffer(data, np.uint8, offset=4 + 4 * rank).reshape(shape)


def load(folder: Path | None) -> Sequence[Split]:
    if folder is None:
        return keras.datasets.fashion_mnist.load_data()
    return [
        (
            read_idx(folder / f"{split}-images-idx3-ubyte"),
            read_idx(folder / f"{split}-labels-idx1-ubyte"),
        )
        for split in ("train", "t10k")
    ]


def alexnet(width: int) -> keras.Model:
    """AlexNet's five convolutions, two norms, overlapping pools and dropout, at a small size."""

    def convolution(maps: int, size: int) -> keras.Layer:
        return layers.Conv2D(
            maps, size, padding="same", activation="relu", kernel_initializer="he_normal"
        )

    def normalize_and_pool() -> list[keras.Layer]:
        # The paper's n, k and beta. Its alpha, 1e-4, suits pixels in the hundreds.
        norm = CrossMapNormalization(5, alpha=0.1, beta=0.75, k=2.0)
        return [norm, layers.MaxPooling2D(3, 2, padding="same")]

    return keras.Sequential(
        [
            keras.Input((28, 28)),
            layers.Reshape((28, 28, 1)),
            ScaleShift(scale=1 / 90, shift=-73, shift_first=True),  # The pixels' mean and spread.
            convolution(width, 5),
            *normalize_and_pool(),
            convolution(2 * width, 3),
            *normalize_and_pool(),
            convolution(3 * width, 3),
            convolution(3 * width, 3),
            convolution(2 * width, 3),
            layers.MaxPooling2D(3, 2),
            layers.Flatten(),
            layers.Dense(16 * width, activation="relu"),
            layers.Dropout(0.25),
            layers.Dense(16 * width, activation="relu"),
            layers.Dropout(0.25),
            layers.Dense(10),
        ],
        name="alexnet",
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder of idx files, in place of the download")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--examples", type=int, help="use only this many of each split")
    parser.add_argument("--width", type=int, default=16, help="the first convolution's maps")
    parser.add_argument("--batch-size", type=int, default=64)
    arguments = parser.parse_args(argv)

    keras.utils.set_random_seed(0)
    train, test = (
        [values[: arguments.examples].astype("float32") for values in split]
        for split in load(arguments.data)
    )
    steps = arguments.epochs * -(-len(train[0]) // arguments.batch_size)
    model = alexnet(arguments.width)
    model.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(2e-3, steps)),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    model.fit(*train, batch_size=arguments.batch_size, epochs=arguments.epochs)
    _, accuracy = model.evaluate(*test, batch_size=arguments.batch_size, verbose=0)
    print(f"Test accuracy: {accuracy:.1%} of {len(test[0])} images")


if __name__ == "__main__":
    main()

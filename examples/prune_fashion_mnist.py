"""Prunes half the multiply-adds of a residual network on Fashion-MNIST, and fine-tunes it.

The data set is by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research (MIT licence).
"""

import argparse
import math
import timeit
from pathlib import Path
from typing import Any

import keras
import numpy as np
from alexnet_fashion_mnist import Split, load
from keras import layers
from matplotlib import pyplot

import keras_norm

BATCH_SIZE, CALIBRATION_IMAGES = 128, 2000
TRAINING_IMAGES = 55_000  # The other 5,000 served to choose `prune`'s defaults.


def resnet(width: int) -> keras.Model:
    def unit(x: keras.KerasTensor, maps: int, size: int, strides: int, name: str) -> Any:
        x = layers.Conv2D(maps, size, strides, "same", use_bias=False, name=f"{name}_conv")(x)
        return layers.BatchNormalization(momentum=0.9, name=f"{name}_bn")(x)

    inputs = keras.Input((28, 28, 1))
    x = layers.ReLU()(unit(inputs, width * 2 // 3, 3, 2, "stem"))
    blocks = (width, 2), (width, 1), (2 * width, 2), (2 * width, 1)
    for block, (maps, strides) in enumerate(blocks, 1):
        name = f"block{block}"
        shortcut = x if strides == 1 else unit(x, maps, 1, strides, f"{name}_shortcut")
        x = layers.ReLU()(unit(x, maps, 3, strides, f"{name}_a"))
        x = layers.ReLU()(layers.Add()([shortcut, unit(x, maps, 3, 1, f"{name}_b")]))
    logits = layers.Dense(10, name="head")(layers.GlobalAveragePooling2D()(x))
    return keras.Model(inputs, logits, name="resnet")


def train(model: keras.Model, data: Split, epochs: int, learning_rate: float) -> None:
    steps = epochs * -(-len(data[0]) // BATCH_SIZE)
    schedule = keras.optimizers.schedules.CosineDecay(learning_rate, steps)
    model.compile(
        keras.optimizers.AdamW(schedule, weight_decay=0.05),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    model.fit(*data, batch_size=BATCH_SIZE, epochs=epochs, verbose=2)


def accuracy(model: keras.Model, data: Split) -> float:
    """In %."""
    return 100 * np.mean(model.predict(data[0], 256, verbose=0).argmax(-1) == data[1])


def speedup(original: keras.Model, pruned: keras.Model, images: np.ndarray) -> float:
    """By the best of three turns each."""

    def seconds(model: keras.Model) -> float:
        return timeit.timeit(lambda: model.predict(images, 256, verbose=0), number=1)

    before, after = np.min([[seconds(original), seconds(pruned)] for _ in range(3)], axis=0)
    return before / after


def multiply_adds(model: keras.Model) -> int:
    """Each weight of a kernel is used once for each position of its output."""
    kernels = [layer for layer in model.layers if hasattr(layer, "kernel")]
    return sum(math.prod((*k.kernel.shape, *k.output.shape[1:-1])) for k in kernels)


def shrink(model: keras.Model, amount: float, images: np.ndarray, **options: Any) -> keras.Model:
    pruned = keras_norm.prune(model, amount, **options)
    keras_norm.recalibrate(pruned, images, batch_size=500, exact=False, verbose=0)
    return pruned


def compare_scores(
    model: keras.Model, amounts: list[float], images: np.ndarray, test: Split
) -> pyplot.Figure:
    # Under the mean squared error, saliency measures how far the logits would move.
    estimate = keras_norm.fisher.estimate(
        model, images, loss="mse", approx="full", batch_size=250, seed=0, verbose=0
    )
    saliency, rng = estimate.saliency(), np.random.default_rng(0)
    random = {name: rng.random(scores.shape) for name, scores in saliency.items()}
    figure, plot = pyplot.subplots(layout="constrained")
    start = multiply_adds(model) / 1e6, accuracy(model, test)
    for name, scores in {"saliency": saliency, "default": None, "random": random}.items():
        points = [start]
        for amount in amounts:
            pruned = shrink(model, amount, images, importance=scores, verbose=False)
            points.append((multiply_adds(pruned) / 1e6, accuracy(pruned, test)))
            print("{:>8}: {:.2f}M multiply-adds, {:.2f}%".format(name, *points[-1]))
        plot.plot(*zip(*points, strict=True), "o-", label=name)
    plot.set(title="Pruned and recalibrated, before fine-tuning", xlabel="million multiply-adds")
    plot.set(ylabel="test accuracy, %")
    plot.legend(title="scores")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder of idx files, in place of the download")
    parser.add_argument("--weights", type=Path, help="a .weights.h5 file to read, or else to write")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--width", type=int, default=48, help="the first block's maps")
    parser.add_argument("--amounts", type=float, nargs="*", default=[0.2, 0.35, 0.5, 0.65])
    parser.add_argument("--plot", type=Path, default=Path("pruning.png"))
    options = parser.parse_args()

    data, test = (
        ((x[:TRAINING_IMAGES, ..., None].astype("float32") - 73) / 90, y[:TRAINING_IMAGES])
        for x, y in load(options.data)
    )
    keras.utils.set_random_seed(options.seed)
    model = resnet(options.width)
    if options.weights and options.weights.exists():
        model.load_weights(options.weights)
    else:
        train(model, data, options.epochs, 3e-3)
        if options.weights:
            model.save_weights(options.weights)

    images = data[0][:CALIBRATION_IMAGES]
    pruned = shrink(model, 0.5, images, multiple_of=16)  # Such widths fill a CPU's vectors.
    print(f"Original: {accuracy(model, test):.2f}%")
    print(f"Pruned and recalibrated: {accuracy(pruned, test):.2f}%")
    train(pruned, data, 1, 1e-3)
    print(f"After one epoch: {accuracy(pruned, test):.2f}%")
    print(f"`predict` is {speedup(model, pruned, test[0]):.2f} times as fast")
    if options.amounts:
        compare_scores(model, options.amounts, images, test).savefig(options.plot)
        print(f"Saved {options.plot}")


if __name__ == "__main__":
    main()

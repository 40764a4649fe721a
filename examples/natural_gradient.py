"""Adapts a CNN to degraded digits through its normalization weights alone.

Natural gradient and Adam get the same batches, and each a grid of settings that is tuned on
validation images. The table shows held-out test images.
"""

import argparse
import itertools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops
from sklearn.datasets import load_digits

from keras_norm import MovingStatsNormalization, backends, fisher

Data = tuple[np.ndarray, np.ndarray]
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
ADAM_RATES = (0.003, 0.01, 0.03, 0.1, 0.3)
NATURAL_RATES, DAMPINGS = (0.01, 0.03, 0.1), (0.003, 0.03, 0.3)


def digits(seed: int) -> list[Data]:
    """Clean images, then degraded ones for tuning, validation and testing."""
    images, labels = load_digits(return_X_y=True)
    rng = np.random.default_rng(seed)
    clean = images.reshape(-1, 8, 8, 1) / 16
    degraded = 0.5 * clean + 0.3 + rng.normal(0, 0.08, clean.shape)
    parts = np.split(rng.permutation(len(labels)), [768, 1152, 1408])
    sources = (clean, degraded, degraded, degraded)
    return [
        (x[part].astype("float32"), labels[part]) for x, part in zip(sources, parts, strict=True)
    ]


def pretrain(data: Data, epochs: int) -> keras.Model:
    """A trained CNN in which only the normalization weights are still trainable."""
    model = keras.Sequential([keras.Input((8, 8, 1))])
    for filters, strides in ((16, 1), (32, 2), (32, 2)):
        model.add(keras.layers.Conv2D(filters, 3, strides, "same", use_bias=False))
        model.add(MovingStatsNormalization(activation="relu"))
    model.add(keras.layers.Flatten())
    model.add(keras.layers.Dense(10))
    model.compile(keras.optimizers.Adam(3e-3), LOSS)
    model.fit(*data, epochs=epochs, verbose=0)
    for layer in model.layers:
        layer.trainable = isinstance(layer, MovingStatsNormalization)
    model.compile(loss=LOSS, metrics=["accuracy"])
    return model


def gradient_function(model: keras.Model) -> Callable[[Data], list[Any]]:
    """The loss's gradients in inference mode, so that the moving statistics stay as they are."""
    fixed = [ops.convert_to_tensor(variable) for variable in model.non_trainable_variables]

    def loss(weights: list[Any], x: Any, y: Any) -> Any:
        return LOSS(y, model.stateless_call(weights, fixed, x, training=False)[0])

    gradients = backends.current().compile(
        lambda weights, x, y: backends.current().gradients(lambda w: loss(w, x, y), weights)[0]
    )
    return lambda batch: gradients([v.value for v in model.trainable_variables], *batch)


def compare(seed: int, epochs: int, steps: int, grid: int | None) -> None:
    keras.utils.set_random_seed(seed)
    clean, (x, y), validation, test = digits(seed)
    model = pretrain(clean, epochs)
    start, gradients = model.get_weights(), gradient_function(model)
    rows = np.random.default_rng(seed).integers(len(x), size=(steps, 64))
    batches = [(x[batch], y[batch]) for batch in rows]

    def adam(rate: float) -> None:
        optimizer = keras.optimizers.Adam(rate)
        for batch in batches:
            optimizer.apply(gradients(batch), model.trainable_variables)

    def natural(estimate: fisher.Fisher) -> Callable[[float, float], None]:
        def run(rate: float, damping: float) -> None:
            optimizer = keras.optimizers.SGD(rate, momentum=0.5)
            for step, batch in enumerate(batches):
                # A decay of 0 forgets the run before.
                estimate.update(batch, decay=min(0.9, step / (step + 1)))
                direction = estimate.precondition(gradients(batch), damping=damping)
                optimizer.apply(direction, model.trainable_variables)

        return run

    methods: dict[str, Any] = {"not tuned": (lambda: None, [()]), "Adam": (adam, zip(ADAM_RATES))}
    for approx in ("diagonal", "full"):
        estimate = fisher.estimate(model, x[:64], approx=approx, batch_size=64, verbose=0)
        settings = itertools.product(NATURAL_RATES, DAMPINGS)
        methods[f"natural, {approx}"] = (natural(estimate), settings)
    for name, (run, settings) in methods.items():
        trials = []
        for setting in itertools.islice(settings, grid):
            model.set_weights(start)
            run(*setting)
            score = model.evaluate(*validation, batch_size=512, verbose=0)[0]
            trials.append((np.nan_to_num(score, nan=np.inf), setting, model.get_weights()))
        _, setting, weights = min(trials, key=lambda trial: trial[0])
        model.set_weights(weights)
        loss, accuracy = model.evaluate(*test, batch_size=512, verbose=0)
        print(f"{seed:>4}  {name:<17}  {loss:>9.3f}  {accuracy:>8.1%}  {setting}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=10, help="of pretraining")
    parser.add_argument("--steps", type=int, default=30, help="of tuning")
    parser.add_argument("--grid", type=int, help="try only this many settings of each method")
    options = parser.parse_args()
    print(f"seed  {'method':<17}  test loss  accuracy  (rate, damping)")
    for seed in range(options.seeds):
        compare(seed, options.epochs, options.steps, options.grid)


if __name__ == "__main__":
    main()

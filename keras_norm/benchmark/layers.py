"""Contests between layers that are called directly."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_norm.benchmark import contenders, frameworks
from keras_norm.benchmark.cases import Case
from keras_norm.benchmark.timing import Contest, check_agreement
from keras_norm.maths import Tensor

FLOOR, PLAIN = "memory floor", "keras_norm, no options"
FLOOR_IN_A_LAYER = "memory floor in a Keras layer"


class Multiply(keras.Layer):
    def call(self, inputs: Tensor) -> Tensor:
        return inputs * 1.5


def tensors(case: Case) -> tuple[Tensor, Tensor, Tensor]:
    """x, dy and the mask."""
    rng, dtype = np.random.default_rng(0), case.policy.removeprefix("mixed_")
    x, dy = (rng.standard_normal(case.shape, "float32") for _ in range(2))
    mask = ops.convert_to_tensor(rng.random(case.shape[:-1]) < 0.8) if case.masked else None
    return ops.cast(x + 0.5, dtype), ops.cast(dy, dtype), mask


def contest(case: Case) -> Contest:
    frameworks.forget_compilations()
    x, dy, mask = tensors(case)

    def prepare(subject: frameworks.Subject, raw: Any = None) -> Any:
        return frameworks.prepare(subject, x, dy, backward=case.backward, eager=case.eager, raw=raw)

    runs = {name: prepare(subject) for name, subject in contenders.subjects(case, mask).items()}
    expected = None
    for name, run in runs.items():
        y, gradients, _ = run()
        expected = expected or (y, *gradients[:1])
        for actual, wanted in zip((y, *gradients[:1]), expected, strict=True):
            check_agreement(
                f"{name} on {case}", actual, wanted, 5e-3 if case.policy == "float32" else 2e-2
            )
    if case.has_options:
        runs[PLAIN] = prepare(contenders.stack(case.plain(), contenders.our_layers))

    def floor(multiply: Any) -> Any:
        once = prepare(
            frameworks.stateless(multiply),
            lambda x, dy: (multiply(x), x * dy if case.backward else ()),
        )
        once()
        return lambda: [once() is None for _ in range(case.depth)]

    runs[FLOOR] = floor(lambda x: x * 1.5)
    if case.eager or frameworks.BACKEND == "torch":  # Tracing removes the cost of a layer's call.
        runs[FLOOR_IN_A_LAYER] = floor(Multiply(dtype=case.policy))
    return Contest(case.group, str(case), runs, case.bytes_moved, case.operations)

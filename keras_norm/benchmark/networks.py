"""The norm sites of real networks: each norm, with the add and activation that directly follow."""

import functools
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_norm.benchmark import layers
from keras_norm.benchmark.cases import SITE, Case
from keras_norm.benchmark.timing import Contest
from keras_norm.maths import Tensor
from keras_norm.ops.activations import recognize

NAMES = ("ResNet50", "MobileNetV2", "EfficientNetB0")
CLASSES = 10


class Site(NamedTuple):
    shape: tuple[int, ...]  # Of one example, with features last.
    activation: str | None
    residual: bool


def build(name: str, pixels: int, policy: str = "float32") -> keras.Model:
    make, before = getattr(keras.applications, name), keras.config.dtype_policy()
    keras.config.set_dtype_policy(policy)
    try:
        return make(weights=None, input_shape=(pixels, pixels, 3), classes=CLASSES)
    finally:
        keras.config.set_dtype_policy(before)


def _readers(model: keras.Model) -> dict[int, list[keras.Layer]]:
    """The layers that take each tensor, by its id. These networks call each layer once."""
    readers = defaultdict(list)
    for layer in model.layers:
        for tensor in keras.tree.flatten(layer.input):
            readers[id(tensor)].append(layer)
    return readers


def sites_of(model: keras.Model) -> Iterator[Site]:
    """An add that joins two norms belongs to one of them. One after a dropout belongs to none."""
    readers, added = _readers(model), set()

    def follower(layer: keras.Layer) -> keras.Layer | None:
        found = readers[id(layer.output)]
        return found[0] if len(found) == 1 else None

    for norm in model.layers:
        if isinstance(norm, keras.layers.BatchNormalization):
            after = follower(norm)
            if residual := isinstance(after, keras.layers.Add) and after not in added:
                added.add(after)
                after = follower(after)
            activation = after and recognize(after)
            yield Site(norm.output.shape[1:], activation.name if activation else None, residual)


class FloorOfNorm(keras.Layer):
    """Costs what every norm must: five passes over memory, its input kept, two weights to train."""

    def build(self, shape: Any) -> None:
        self.gamma, self.beta = (self.add_weight(shape[-1:], autocast=False) for _ in range(2))

    def call(self, inputs: Tensor) -> Tensor:
        @keras.ops.custom_gradient
        def passes(x: Tensor, *_: Tensor) -> Any:
            def gradients(*others: Tensor, upstream: Tensor = None) -> Any:
                dx = (others[0] if upstream is None else upstream) + x
                return dx, *[keras.ops.cast(dx[0, 0, 0], self.variable_dtype)] * 2

            return -x, gradients

        return passes(inputs, *map(keras.ops.convert_to_tensor, (self.gamma, self.beta)))

    def compute_output_shape(self, shape: Any) -> Any:
        return shape


def without_sites(model: keras.Model, floor: bool = False) -> keras.Model:
    """A copy with no norms, adds or activations. An add stays if a convolution would go with it.

    With `floor`, every add stays, and each norm becomes a `FloorOfNorm`.
    """
    readers, rng = _readers(model), np.random.default_rng(0)

    def call(copy: keras.Layer, inputs: Any, **options: Any) -> Any:
        if floor and isinstance(copy, keras.layers.BatchNormalization):
            return FloorOfNorm(dtype=copy.dtype_policy)(inputs)
        if not floor and isinstance(copy, keras.layers.Add):
            originals = model.get_layer(copy.name).input
            own = [
                x for x, old in zip(inputs, originals, strict=True) if len(readers[id(old)]) == 1
            ]
            return own[0] if len(own) == 1 else copy(inputs)
        goes = keras.layers.BatchNormalization, keras.layers.Activation, keras.layers.ReLU
        return inputs if isinstance(copy, goes) else copy(inputs, **options)

    bare = keras.models.clone_model(model, call_function=call)
    for layer in bare.layers:  # Without normalization the signal would fade into slow subnormals.
        for kernel in (w for w in layer.weights if w.name == "kernel" and len(w.shape) == 4):
            depthwise = isinstance(layer, keras.layers.DepthwiseConv2D)
            fan_in = np.prod(kernel.shape[: 2 if depthwise else 3])
            kernel.assign(rng.normal(0, fan_in**-0.5, kernel.shape).astype("float32"))
    return bare


def contests(options: Namespace) -> list[Callable[[], Contest]]:
    """One for each distinct site and each distinct plain norm, with how often networks have it."""
    batch, policy = options.batch or 32, options.policy
    counts: dict[Case, dict[str, Counter[str]]] = defaultdict(
        lambda: {"sites": Counter(), "norms": Counter()}
    )
    for name in options.networks:
        for (*space, features), activation, residual in sites_of(build(name, options.pixels)):
            for layout in options.features:
                shape = (batch, *space, features) if layout == "last" else (batch, features, *space)
                plain = Case(SITE, shape, -1 if layout == "last" else 1, policy=policy)
                counts[plain]["norms"][name] += 1
                counts[replace(plain, activation=activation, residual=residual)]["sites"][name] += 1

    def contest(case: Case) -> Contest:
        made = layers.contest(case, options.torch_compile and bool(counts[case]["sites"]))
        facts = {**made.facts, **counts[case], "features": "last" if case.axis == -1 else "first"}
        return made._replace(facts=facts)

    # Cases of one shape come together, and share their tensors.
    return [functools.partial(contest, case) for case in sorted(counts, key=lambda c: c.shape)]

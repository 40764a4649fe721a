"""Contests through `fit` and `predict`, between whole models, and among the tools."""

import functools
import itertools
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np

import keras_norm
from keras_norm.benchmark import contenders, fisher, frameworks, networks
from keras_norm.benchmark.cases import BATCH_NORM, CROSS_MAP, SCALE_SHIFT, Case
from keras_norm.benchmark.contenders import APART, OURS, STOCK, TRITON
from keras_norm.benchmark.layers import FLOOR, tensors
from keras_norm.benchmark.timing import Contest, check_agreement
from keras_norm.maths import Tensor

Maker = Callable[[], Contest]
BARE = "no norms, adds or activations"
_STEPS, _DEPTH = 8, 4


def _random(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, "float32")


def _check_predictions(models: dict[str, keras.Model], x: Any) -> None:
    first, *others = ((name, model.predict_on_batch(x)) for name, model in models.items())
    tolerance = 1e-3 if models[OURS].compute_dtype == "float32" else 2e-2
    for name, prediction in others:
        check_agreement(name, prediction, first[1], tolerance)


class Peer(keras.Layer):
    def call(self, inputs: Any) -> Any:
        return contenders.cross_map_peer(-1)[1].apply((inputs,), (), ())[0]


def _deep_models(layer: str, shape: tuple[Any, ...], jit_compile: bool) -> dict[str, keras.Model]:
    """Normalization layers alone, behind weights that make `fit` go back through all of them."""
    case = Case("", shape, layer=layer)
    makers: dict[str, Any] = {OURS: contenders.our_layers, STOCK: contenders.stock_layers}
    if layer == CROSS_MAP:
        makers = {
            OURS: contenders.our_layers,
            contenders.cross_map_peer(-1)[0]: lambda _: [Peer()],
        }
    models = {}
    for name, make in makers.items():
        first = contenders.stock_layers(Case("", shape, layer=SCALE_SHIFT))
        body = [part for _ in range(_DEPTH) for part in make(case)]
        pooling = (
            keras.layers.GlobalAveragePooling2D
            if len(shape) == 4
            else keras.layers.GlobalAveragePooling1D
        )
        models[name] = keras.Sequential([keras.Input(shape[1:]), *first, *body, pooling()])
        models[name].compile("sgd", "mse", jit_compile=jit_compile)
    return models


def _interface(layer: str, method: str, jit_compile: bool) -> Contest:
    frameworks.forget_compilations()
    case = Case("", (32, 20, 20, 96))
    x, y = _random(32 * _STEPS, *case.shape[1:]), _random(32 * _STEPS, 96)
    models = _deep_models(layer, case.shape, jit_compile)
    _check_predictions(models, x[:32])
    options = {"x": x, "verbose": 0, **({"y": y, "shuffle": False} if method == "fit" else {})}
    runs = {
        name: functools.partial(getattr(model, method), **options) for name, model in models.items()
    }
    return Contest(
        f"{layer}, {method}, jit_compile={jit_compile}", f"{_STEPS} steps of {case}", runs
    )


def _varying_lengths() -> Contest:
    batches = [_random(32, length, 128) for length in range(200, 400, 25)]
    models = _deep_models(BATCH_NORM, (32, None, 128), jit_compile=frameworks.BACKEND == "jax")
    _check_predictions(models, batches[0])

    def epoch(model: keras.Model) -> None:
        for x in batches:
            model.train_on_batch(x, x[:, 0])

    runs = {name: functools.partial(epoch, model) for name, model in models.items()}
    return Contest("varying lengths", "32 x 200 to 375 x 128", runs)


def _interfaces(_: Namespace) -> Iterator[Maker]:
    layers, methods = (BATCH_NORM, CROSS_MAP, SCALE_SHIFT), ("fit", "predict")
    for jit_compile, layer, method in itertools.product((False, True), layers, methods):
        yield functools.partial(_interface, layer, method, jit_compile)
    yield _varying_lengths


def _whole_step(name: str, stock: keras.Model, x: Tensor) -> Contest:
    y = keras.ops.arange(len(x)) % networks.CLASSES
    models = {OURS: keras_norm.convert(stock, fuse=True), APART: keras_norm.convert(stock)}
    if contenders.has_triton():
        models[TRITON] = keras_norm.convert(stock, fuse=True, implementation="triton")
    models[STOCK] = stock
    _check_predictions(models, x)
    models[BARE] = networks.without_sites(stock)
    models[FLOOR] = networks.without_sites(stock, floor=True)
    for key, model in models.items():  # The floor's gradients mean nothing, and would diverge.
        model.compile(
            keras.optimizers.SGD(1e-6 * (key != FLOOR)), "sparse_categorical_crossentropy"
        )
    runs = {key: functools.partial(model.train_on_batch, x, y) for key, model in models.items()}
    return Contest(f"{name}, training step", "x".join(map(str, x.shape)), runs)


def _prediction(name: str, stock: keras.Model, x: Tensor) -> Contest:
    models = {OURS: keras_norm.convert(stock, fuse=True), STOCK: stock}
    models["folded"] = keras_norm.fold(stock, verbose=False)
    _check_predictions(models, x)
    runs = {key: functools.partial(model.predict_on_batch, x) for key, model in models.items()}
    return Contest(f"{name}, predict", "x".join(map(str, x.shape)), runs)


def _for_each_network(
    contest: Callable[[str, keras.Model, Tensor], Contest], options: Namespace
) -> list[Maker]:
    def make(name: str) -> Contest:
        stock = networks.build(name, options.pixels, options.policy)
        images = _random(options.batch or 8, *stock.input_shape[1:])
        return contest(name, stock, keras.ops.convert_to_tensor(images))

    return [functools.partial(make, name) for name in options.networks]


def _blocks(count: int) -> keras.Model:
    x = inputs = keras.Input((16, 16, 16))
    for _ in range(count):
        x = keras.layers.ReLU()(
            keras.layers.BatchNormalization()(keras.layers.Conv2D(16, 3, padding="same")(x))
        )
    return keras.Model(inputs, keras.layers.Conv2D(16, 1)(x))


_TOOLS: dict[str, Callable[[keras.Model, np.ndarray], object]] = {
    "convert": lambda model, _: keras_norm.convert(model),
    "convert in place": lambda model, _: keras_norm.convert(model, inplace=True, fuse=True),
    "revert": lambda model, _: keras_norm.revert(model),
    "revert in place": lambda model, _: keras_norm.revert(model, inplace=True),
    "prune": lambda model, _: keras_norm.prune(model, 0.5, verbose=False),
    "fold": lambda model, _: keras_norm.fold(model, verbose=False),
    "recalibrate": lambda model, x: keras_norm.recalibrate(model, x, verbose=0),
    "diagnose": lambda model, x: keras_norm.diagnose(model, x, verbose=0),
}
_INVERSES = {"convert in place": "revert in place", "revert in place": "convert in place"}


def _tool(name: str, grows: str) -> Contest:
    runs, undo = {}, {}
    for size, factor in (("1x", 1), ("10x", 10)):
        model = _blocks(2 * factor if grows == "model" else 2)
        x = _random(256 * (factor if grows == "data" else 1), 16, 16, 16)
        if name.startswith("revert"):
            _TOOLS["convert in place"](model, x)
        runs[size] = functools.partial(_TOOLS[name], model, x)
        if name in _INVERSES:
            undo[size] = functools.partial(_TOOLS[_INVERSES[name]], model, x)
    return Contest(f"{name}, growing {grows}", "2 blocks, 256 images", runs, undo=undo)


def _residual() -> Contest:
    runs = {}
    for size, batch in (("1x", 8), ("10x", 80)):
        case = Case("", (batch, 16, 16, 256), activation="relu", residual=True)
        subject, (inputs, dy, _) = contenders.stack(case, contenders.our_layers), tensors(case)
        runs[size] = frameworks.prepare(subject, inputs, dy, backward=True, eager=False)
    return Contest("residual, growing data", "8x16x16x256", runs)


def _tools(_: Namespace) -> Iterator[Maker]:
    for name in _TOOLS:
        yield functools.partial(_tool, name, "model")
    for name in ("recalibrate", "diagnose"):
        yield functools.partial(_tool, name, "data")
    yield _residual


SUITES: dict[str, Callable[[Namespace], Iterable[Maker]]] = {
    "models": functools.partial(_for_each_network, _whole_step),
    "predict": functools.partial(_for_each_network, _prediction),
    "interfaces": _interfaces,
    "tools": _tools,
    "fisher": lambda _: [lambda: Contest("Fisher diagonal", "batch 128", fisher.contenders())],
}
"""Each takes the command's options."""

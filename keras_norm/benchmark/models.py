"""Contests through `fit` and `predict`, between whole models, and among the tools."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

import keras_norm
from keras_norm.benchmark import contenders, fisher, frameworks
from keras_norm.benchmark.cases import BATCH_NORM, CROSS_MAP, SCALE_SHIFT, Case
from keras_norm.benchmark.contenders import OURS, STOCK
from keras_norm.benchmark.timing import Contest, check_agreement

Maker = Callable[[], Contest]
_STEPS, _DEPTH = 8, 4


def _random(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, "float32")


def _check_predictions(models: dict[str, keras.Model], x: Any) -> None:
    first, *others = ((name, model.predict_on_batch(x)) for name, model in models.items())
    for name, prediction in others:
        check_agreement(name, prediction, first[1], 1e-3)


class Peer(keras.Layer):
    def call(self, inputs: Any) -> Any:
        return contenders.cross_map_peer(-1)[1].apply(inputs, (), ())[0]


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


def interfaces() -> Iterator[Maker]:
    layers, methods = (BATCH_NORM, CROSS_MAP, SCALE_SHIFT), ("fit", "predict")
    for jit_compile, layer, method in itertools.product((False, True), layers, methods):
        yield functools.partial(_interface, layer, method, jit_compile)
    yield _varying_lengths


def _without_normalization(layer: keras.Layer) -> keras.Layer:
    if isinstance(layer, keras.layers.BatchNormalization):
        return keras.layers.Identity(name=layer.name)
    return type(layer).from_config(layer.get_config())


def _application(name: str, training: bool) -> Contest:
    stock = getattr(keras.applications, name)(weights=None, input_shape=(128, 128, 3), classes=10)
    x, y = _random(8, 128, 128, 3), np.arange(8)
    models = {OURS: keras_norm.convert(stock), STOCK: stock}
    if not training:
        models["folded"] = keras_norm.fold(stock, verbose=False)
    _check_predictions(models, x)
    if not training:
        runs = {key: functools.partial(model.predict_on_batch, x) for key, model in models.items()}
        return Contest(f"{name}, predict", "8x128x128x3", runs)
    bare = keras.models.clone_model(stock, clone_function=_without_normalization)
    for layer in bare.layers:  # Without normalization the signal would fade into slow subnormals.
        for kernel in (w for w in layer.weights if w.name == "kernel" and len(w.shape) == 4):
            depthwise = isinstance(layer, keras.layers.DepthwiseConv2D)
            fan_in = np.prod(kernel.shape[: 2 if depthwise else 3])
            kernel.assign(_random(*kernel.shape) / np.float32(np.sqrt(fan_in)))
    models["no normalization"] = bare
    for model in models.values():
        model.compile(keras.optimizers.SGD(1e-6), "sparse_categorical_crossentropy")
    runs = {key: functools.partial(model.train_on_batch, x, y) for key, model in models.items()}
    return Contest(f"{name}, training step", "8x128x128x3", runs)


def applications() -> Iterator[Maker]:
    for name, training in itertools.product(("ResNet50", "MobileNetV2"), (True, False)):
        yield functools.partial(_application, name, training)


def _blocks(count: int) -> keras.Model:
    x = inputs = keras.Input((16, 16, 16))
    for _ in range(count):
        x = keras.layers.ReLU()(
            keras.layers.BatchNormalization()(keras.layers.Conv2D(16, 3, padding="same")(x))
        )
    return keras.Model(inputs, x)


def _tool(name: str, grows: str) -> Contest:
    def run(factor: int) -> Callable[[], Any]:
        model = _blocks(2 * factor if grows == "model" else 2)
        data = [_random(256 * (factor if grows == "data" else 1), 16, 16, 16)]
        arguments = data if name in ("recalibrate", "diagnose") else []
        options = {} if name == "convert" else {"verbose": 0}
        return functools.partial(getattr(keras_norm, name), model, *arguments, **options)

    return Contest(
        f"{name}, growing {grows}", "2 blocks, 256 images", {"1x": run(1), "10x": run(10)}
    )


def tools() -> Iterator[Maker]:
    for name in ("convert", "fold", "recalibrate", "diagnose"):
        yield functools.partial(_tool, name, "model")
    for name in ("recalibrate", "diagnose"):
        yield functools.partial(_tool, name, "data")


def fisher_estimate() -> Iterator[Maker]:
    yield lambda: Contest("Fisher diagonal", "batch 128", fisher.contenders())


SUITES: dict[str, Callable[[], Iterator[Maker]]] = {
    "interfaces": interfaces,
    "models": applications,
    "tools": tools,
    "fisher": fisher_estimate,
}

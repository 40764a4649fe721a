"""Our layers and their peers, as subjects that compute the same thing."""

import importlib.util
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import keras
from keras import ops

from keras_norm import CrossMapNormalization, MovingStatsNormalization, ScaleShift
from keras_norm.benchmark.cases import (
    BATCH_NORM,
    CROSS_MAP,
    FUNCTIONAL,
    PORTABLE,
    SCALE_SHIFT,
    SITE,
    TEXTBOOK,
    WINDOW,
    Case,
)
from keras_norm.benchmark.frameworks import BACKEND, Inputs, Subject, of_layers, stateless
from keras_norm.kernels import triton
from keras_norm.maths import Tensor

OURS, APART, TRITON = "keras_norm", "keras_norm unfused", "keras_norm on Triton"
STOCK = "stock Keras"
COMPILER = "XLA" if BACKEND == "tensorflow" else "torch.compile"
ALPHA, BETA, EPSILON = 0.02, 0.75, 1e-3  # An alpha at which a wrong window would show.
_STOCK_HAS_RENORM = (
    "renorm" in inspect.signature(keras.layers.BatchNormalization.__init__).parameters
)
Maker = Callable[[Case], list[keras.Layer]]


class Textbook(keras.layers.BatchNormalization):
    def call(self, inputs: Tensor, training: Any = None) -> Tensor:
        axes = tuple(range(len(inputs.shape) - 1))
        centred = inputs - ops.mean(inputs, axes)
        y = centred / ops.sqrt(ops.mean(centred * centred, axes) + self.epsilon)
        return (y * self.gamma if self.scale else y) + self.beta


class Functional(keras.layers.BatchNormalization):
    """The least that a Keras layer can do on PyTorch."""

    def call(self, inputs: Tensor, training: Any = None) -> Tensor:
        from torch.nn.functional import batch_norm

        mean, variance, x = (
            self.moving_mean.value,
            self.moving_variance.value,
            inputs.movedim(-1, 1),
        )
        y = batch_norm(x, mean, variance, self.gamma.value, self.beta.value, True, 0.01, EPSILON)
        return y.movedim(1, -1)


class ScaleShiftInKeras(keras.Layer):
    def __init__(self, axis: int) -> None:
        super().__init__()
        self.axis = axis

    def build(self, shape: Any) -> None:
        aligned = (shape[self.axis],) + (1,) * (len(shape) - 1 - self.axis % len(shape))
        self.gamma = self.add_weight(aligned, "ones")
        self.beta = self.add_weight(aligned, "zeros")

    def call(self, inputs: Tensor) -> Tensor:
        return inputs * self.gamma + self.beta


def _batch_norm_options(case: Case) -> dict[str, Any]:
    renorm = {"renorm": True} if case.renorm else {}
    return {"axis": case.axis, "scale": case.scale, "dtype": case.policy, **renorm}


def our_layers(case: Case, implementation: str = "auto") -> list[keras.Layer]:
    shared: dict[str, Any] = {
        "implementation": implementation,
        "axis": case.axis,
        "dtype": case.policy,
    }
    if case.layer == CROSS_MAP:
        return [CrossMapNormalization(WINDOW, alpha=ALPHA, beta=BETA, **shared)]
    if case.layer != BATCH_NORM:
        return [ScaleShift(**shared)]
    options = {**shared, **_batch_norm_options(case), "activation": case.activation}
    # Renorm's output follows its state, which matches the stock layer's only without warm-up.
    options.update(virtual_batch_size=case.virtual_batch_size, warmup=not case.renorm)
    return [MovingStatsNormalization(**options)]


def stock_layers(case: Case) -> list[keras.Layer]:
    if case.layer != BATCH_NORM:
        assert isinstance(case.axis, int)
        return [ScaleShiftInKeras(case.axis)]
    return [keras.layers.BatchNormalization(**_batch_norm_options(case)), *_followers(case)]


def _followers(case: Case) -> list[keras.Layer]:
    activation = keras.layers.Activation(case.activation, dtype=case.policy)
    return [keras.layers.Add(dtype=case.policy)] * case.residual + [activation] * bool(
        case.activation
    )


def _unfused(case: Case) -> list[keras.Layer]:
    """As after a plain `convert`."""
    return [*our_layers(replace(case, activation=None)), *_followers(case)]


def stack(case: Case, make: Maker, mask: Tensor = None) -> Subject:
    layers = [layer for _ in range(case.depth) for layer in make(case)]
    # Connected as in a functional model, where a convolution or the like reads the result.
    x = residual = keras.Input(batch_shape=case.shape, dtype=case.dtype)
    for layer in (*layers, keras.layers.Dense(1)):
        x = layer([x, residual] if isinstance(layer, keras.layers.Add) else x)
    arguments = {"training": case.training} if case.layer == BATCH_NORM else {}
    return of_layers(layers, **arguments, **({} if mask is None else {"mask": mask}))


def _torch_batch_norm(case: Case, axis: int) -> Subject:
    import torch

    kind = {4: torch.nn.BatchNorm2d, 5: torch.nn.BatchNorm3d}.get(
        len(case.shape), torch.nn.BatchNorm1d
    )
    norms = [kind(case.shape[axis], EPSILON) for _ in range(case.depth)]
    for norm in norms:
        norm.weight = norm.weight if case.scale else None
    module = torch.nn.Sequential(*norms)
    module.train(case.training).to(ops.zeros(()).device)
    activation = case.activation and getattr(torch.nn.functional, case.activation)

    def apply(x: Tensor, residual: Tensor = None) -> Tensor:
        """In place, as in torchvision. The views let PyTorch use its channels-last kernels."""
        y = module(x.movedim(axis, 1))
        if residual is not None:
            y += residual.movedim(axis, 1)
        return (activation(y, inplace=True) if activation else y).movedim(1, axis)

    return stateless(apply, list(module.parameters()))


def _flax_batch_norm(case: Case, axis: int) -> Subject:
    import jax
    from flax import linen

    norm = linen.BatchNorm(
        not case.training,
        axis,
        epsilon=EPSILON,
        use_scale=case.scale,
        dtype=case.dtype,
    )
    zeros, ones = ops.zeros(case.shape[axis]), ops.ones(case.shape[axis])
    weights = {"bias": zeros, "scale": ones} if case.scale else {"bias": zeros}

    def apply(inputs: Inputs, parameters: Any, state: Any) -> tuple[Tensor, Any]:
        x, updated = inputs[0], []
        for own, statistics in zip(parameters, state, strict=True):
            x, new = norm.apply(
                {"params": own, "batch_stats": statistics}, x, mutable="batch_stats"
            )
            updated.append(new["batch_stats"])
        x = x + inputs[1] if case.residual else x
        return getattr(jax.nn, case.activation)(x) if case.activation else x, updated

    return Subject(apply, [weights] * case.depth, [{"mean": zeros, "var": ones}] * case.depth)


def cross_map_peer(axis: int) -> tuple[str, Subject]:
    if BACKEND == "torch":
        from torch.nn.functional import local_response_norm

        return "local_response_norm", stateless(
            lambda x: (
                local_response_norm(x.movedim(axis, 1).float(), WINDOW, ALPHA * WINDOW, BETA)
                .movedim(1, axis)
                .to(x.dtype)
            )
        )
    if BACKEND == "tensorflow":
        import tensorflow as tf

        def lrn(x: Tensor) -> Tensor:
            last = tf.cast(x if axis == -1 else tf.transpose(x, (0, 2, 3, 1)), "float32")
            y = tf.cast(tf.nn.lrn(last, WINDOW // 2, 1, ALPHA, BETA), x.dtype)
            return y if axis == -1 else tf.transpose(y, (0, 3, 1, 2))

        return "tf.nn.lrn", stateless(lrn)
    from jax import lax

    def reduce_window(x: Tensor) -> Tensor:
        window = [WINDOW if a == axis % x.ndim else 1 for a in range(x.ndim)]
        wide = x.astype("float32")
        sums = lax.reduce_window(wide * wide, 0.0, lax.add, window, [1] * x.ndim, "SAME")
        return (wide * (1 + ALPHA * sums) ** -BETA).astype(x.dtype)

    return "reduce_window", stateless(reduce_window)


def has_triton() -> bool:
    device = ops.zeros(()).device
    return BACKEND == "torch" and device.type == "cuda" and triton.why_not_on(device.index) is None


def subjects(case: Case, mask: Tensor = None, torch_compile: bool = False) -> dict[str, Subject]:
    """Ours first, then every peer that can compute `case`."""
    found: dict[str, Subject] = {}
    xla, torch_compile = BACKEND == "tensorflow", torch_compile and BACKEND == "torch"

    def add(name: str, make: Callable[[], Subject], also_compiled: bool = False) -> None:
        found[name] = make()
        if also_compiled and not case.eager:
            found[f"{name}, {COMPILER}"] = make()._replace(compiler=True)

    def add_layers(name: str, make: Maker, also_compiled: bool = False) -> None:
        add(name, lambda: stack(case, make, mask), also_compiled)

    add_layers(OURS, our_layers, xla)
    if has_triton() and case.layer != SCALE_SHIFT and isinstance(case.axis, int):
        add_layers(TRITON, lambda c: our_layers(c, "triton"))
    if case.fuses:
        add_layers(APART, _unfused, xla)
    if PORTABLE in case.extras:
        add_layers(PORTABLE, lambda c: our_layers(c, "portable"))
    if TEXTBOOK in case.extras:
        add_layers(TEXTBOOK, lambda c: [Textbook(scale=c.scale)])
    if FUNCTIONAL in case.extras and BACKEND == "torch":
        add_layers(FUNCTIONAL, lambda _: [Functional()])
    too_new = case.renorm and not _STOCK_HAS_RENORM
    if not isinstance(axis := case.axis, int) or case.virtual_batch_size or too_new:
        return found
    if case.layer == CROSS_MAP:
        name, subject = cross_map_peer(axis)
        add(name, lambda: subject, xla or torch_compile)
        return found
    add_layers(STOCK, stock_layers, xla or (torch_compile and case.group != SITE))
    if case.layer == BATCH_NORM and not case.has_options:
        if BACKEND == "torch":
            add("torch.nn", lambda: _torch_batch_norm(case, axis), torch_compile)
        elif BACKEND == "jax" and importlib.util.find_spec("flax"):
            add("Flax", lambda: _flax_batch_norm(case, axis))
    return found

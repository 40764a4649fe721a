"""Our layers and their peers, as subjects that compute the same thing."""

import importlib.util
from typing import Any

import keras
from keras import ops

from keras_norm import CrossMapNormalization, MovingStatsNormalization, ScaleShift
from keras_norm.benchmark.cases import BATCH_NORM, CROSS_MAP, WINDOW, Case
from keras_norm.benchmark.frameworks import BACKEND, Subject, of_layers, stateless
from keras_norm.maths import Tensor

OURS, STOCK = "keras_norm", "stock Keras"
COMPILER = "XLA" if BACKEND == "tensorflow" else "torch.compile"
ALPHA, BETA, EPSILON = 0.02, 0.75, 1e-3  # An alpha at which a wrong window would show.


class Textbook(keras.layers.BatchNormalization):
    def call(self, inputs: Tensor, training: Any = None) -> Tensor:
        axes = tuple(range(len(inputs.shape) - 1))
        centred = inputs - ops.mean(inputs, axes)
        y = centred / ops.sqrt(ops.mean(centred * centred, axes) + self.epsilon)
        return (y * self.gamma if self.scale else y) + self.beta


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
    return {"axis": case.axis, "scale": case.scale, "renorm": case.renorm, "dtype": case.policy}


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
    options = {**shared, **_batch_norm_options(case), "activation": "relu" if case.relu else None}
    # Renorm's output follows its state, which matches the stock layer's only without warm-up.
    options.update(virtual_batch_size=case.virtual_batch_size, warmup=not case.renorm)
    return [MovingStatsNormalization(**options)]


def stock_layers(case: Case) -> list[keras.Layer]:
    if case.layer != BATCH_NORM:
        assert isinstance(case.axis, int)
        return [ScaleShiftInKeras(case.axis)]
    norm = keras.layers.BatchNormalization(**_batch_norm_options(case))
    return [norm, keras.layers.ReLU(dtype=case.policy)] if case.relu else [norm]


def stack(case: Case, make: Any, mask: Tensor = None) -> Subject:
    layers = [layer for _ in range(case.depth) for layer in make(case)]
    for layer in layers:
        layer.build(case.shape)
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
    module = torch.nn.Sequential(*norms, *[torch.nn.ReLU()] * case.relu)
    module.train(case.training).to(ops.zeros(()).device)
    # A view, so that PyTorch uses its channels-last kernels where they apply.
    return stateless(
        lambda x: module(x.movedim(axis, 1)).movedim(1, axis), list(module.parameters())
    )


def _flax_batch_norm(case: Case, axis: int) -> Subject:
    import jax
    from flax import linen

    norm = linen.BatchNorm(
        not case.training,
        axis,
        epsilon=EPSILON,
        use_scale=case.scale,
        dtype=case.policy.removeprefix("mixed_"),
    )
    variables = norm.init(jax.random.key(0), ops.zeros((2, *case.shape[1:])))

    def apply(x: Tensor, parameters: Any, state: Any) -> tuple[Tensor, Any]:
        updated = []
        for own, statistics in zip(parameters, state, strict=True):
            x, new = norm.apply(
                {"params": own, "batch_stats": statistics}, x, mutable="batch_stats"
            )
            updated.append(new)
        return jax.nn.relu(x) if case.relu else x, updated

    return Subject(
        apply, [variables["params"]] * case.depth, [variables["batch_stats"]] * case.depth
    )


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


def subjects(case: Case, mask: Tensor) -> dict[str, Subject]:
    """Ours first, then every peer that can compute `case`."""
    found = {OURS: stack(case, our_layers, mask)}
    compiles = not case.eager and (
        BACKEND == "tensorflow" or (BACKEND == "torch" and case.compiled_peers)
    )

    def add(name: str, make: Any, also_compiled: bool = compiles) -> None:
        found[name] = make()
        if also_compiled:
            found[f"{name}, {COMPILER}"] = make()._replace(compiler=True)

    axis = case.axis
    if case.all_forms:
        add("portable form", lambda: stack(case, lambda c: our_layers(c, "portable")), False)
        add("textbook form", lambda: stack(case, lambda c: [Textbook(scale=c.scale)]), False)
    if not isinstance(axis, int) or case.virtual_batch_size:
        return found
    if case.layer == CROSS_MAP:
        name, subject = cross_map_peer(axis)
        add(name, lambda: subject)
        return found
    add(STOCK, lambda: stack(case, stock_layers, mask))
    if case.layer == BATCH_NORM and not case.has_options:
        if BACKEND == "torch":
            add("torch.nn", lambda: _torch_batch_norm(case, axis))
        elif BACKEND == "jax" and importlib.util.find_spec("flax"):
            add("Flax", lambda: _flax_batch_norm(case, axis), False)
    return found

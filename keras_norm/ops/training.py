"""Normalization with batch statistics: whole batches, ghost batches, replicas and renorm."""

from collections.abc import Callable
from dataclasses import dataclass

import keras

from keras_norm import backends
from keras_norm.arguments import Synchronized
from keras_norm.axes import Axes
from keras_norm.backends.base import Replicas
from keras_norm.maths import Tensor, Tensors, ops, statistics
from keras_norm.maths.activations import Activation
from keras_norm.maths.batch_norm import standardizing
from keras_norm.maths.operations import BatchNorm, Measure, Normalize
from keras_norm.maths.statistics import Statistics, unstack
from keras_norm.ops import replicas as replication

Correction = Callable[[Statistics, Tensor, Tensor], tuple[Tensor, Tensor]]


def _ghost_batches(x: Tensor, size: int) -> list[Tensor]:
    """`x` as tensors of shape (groups, examples, ...). A remainder joins the last group."""
    examples, *rest = ops.shape(x)
    if isinstance(examples, int):
        if examples % size == 0 and examples:
            return [ops.reshape(x, (examples // size, size, *rest))]
        if examples < 2 * size:
            return [ops.expand_dims(x, 0)]
        groups = examples // size - 1
    else:
        groups = keras.ops.maximum(examples // size - 1, 0)
    head, last = x[: groups * size], x[groups * size :]
    return [ops.reshape(head, (groups, size, *rest)), ops.expand_dims(last, 0)]


def _concatenate(parts: list[Tensor], axis: int) -> Tensor:
    return ops.concatenate(parts, axis) if len(parts) > 1 else parts[0]


def _weights_for_each(rows: Tensor, inputs: Tensors) -> Tensors:
    """Gamma and beta with a new first axis."""
    shape = (rows, *ops.shape(inputs["gamma"]))
    return {name: ops.broadcast_to(inputs[name], shape) for name in ("gamma", "beta")}


@dataclass(frozen=True)
class Training:
    """Normalizes a batch, and reports the statistics that moving averages should follow.

    It is called on the inputs of a `BatchNorm`. `correction(statistics, gamma, beta)` replaces
    gamma and beta once the statistics are known.
    """

    reduced: Axes
    epsilon: float
    activation: Activation
    implementation: str
    virtual_batch_size: int | None = None
    synchronized: Synchronized = False
    unbiased: bool = False
    correction: Correction | None = None

    def __call__(self, inputs: Tensors) -> tuple[Tensor, Statistics]:
        replicas = replication.find(self.synchronized, inputs["x"]) if self.synchronized else None
        size = self.virtual_batch_size
        if replicas is not None and size:
            y, measured = self._shared_groups(replicas, size, inputs)
        elif replicas is not None:
            measured = pooled_statistics(replicas, inputs["x"], inputs.get("mask"), self.reduced)
            y = self._apply(self.reduced, measured, inputs)
        else:
            y, stacked = self._groups(size, inputs) if size else self._whole(self.reduced, inputs)
            measured = unstack(stacked)
        if replicas is not None:
            measured = measured.map(ops.stop_gradient)
        if self.unbiased:
            measured = statistics.unbias(measured)
        return y, statistics.average(measured) if size else measured

    def _corrected(self, measured: Statistics, inputs: Tensors) -> Tensors:
        if self.correction is None:
            return inputs
        gamma, beta = self.correction(measured, inputs["gamma"], inputs["beta"])
        return inputs | {"gamma": gamma, "beta": beta}

    def _whole(self, reduced: Axes, inputs: Tensors) -> tuple[Tensor, Tensor]:
        run = backends.current().run
        if self.correction is not None:
            data: Tensors = {name: inputs[name] for name in ("x", "mask") if name in inputs}
            data["x"] = ops.stop_gradient(data["x"])
            # PyTorch has no operation for statistics alone.
            implementation = "auto" if self.implementation == "native" else self.implementation
            stacked = run(Measure(reduced), data, implementation)["statistics"]
            inputs = self._corrected(unstack(stacked), inputs)
        operation = BatchNorm(reduced, self.epsilon, self.activation)
        results = run(operation, inputs, self.implementation)
        return results["y"], results["statistics"]

    def _groups(self, size: int, inputs: Tensors) -> tuple[Tensor, Tensor]:
        examples, *rest = ops.shape(inputs["x"])
        data = {name: inputs[name] for name in ("x", "residual", "mask") if name in inputs}
        if "mask" in data:
            data["mask"] = data["mask"] & keras.ops.ones((examples, *[1] * len(rest)), "bool")
        reduced = tuple(axis + 1 for axis in self.reduced)
        outputs, measured = [], []
        for tensors in zip(*(_ghost_batches(t, size) for t in data.values()), strict=True):
            part = dict(zip(data, tensors, strict=True))
            groups, members = ops.shape(part["x"])[:2]
            y, stacked = self._whole(reduced, inputs | part | _weights_for_each(groups, inputs))
            outputs.append(ops.reshape(y, (groups * members, *rest)))
            measured.append(stacked)
        return _concatenate(outputs, 0), _concatenate(measured, 1)

    def _shared_groups(
        self, replicas: Replicas, size: int, inputs: Tensors
    ) -> tuple[Tensor, Statistics]:
        """Groups may straddle replicas, so each example's statistics are shared."""
        within_example, examples = self.reduced[1:], ops.shape(inputs["x"])[0]
        own = statistics.measure(inputs["x"], inputs.get("mask"), reduced=within_example)
        everyone, start = replication.concatenate(replicas, keras.ops.moveaxis(own.stacked(), 0, 1))
        parts = [unstack(keras.ops.moveaxis(part, 2, 0)) for part in _ghost_batches(everyone, size)]
        stacked = _concatenate([statistics.pool(part, 1).stacked() for part in parts], 1)
        groups = keras.ops.minimum(
            (start + keras.ops.arange(examples)) // size, ops.shape(stacked)[1] - 1
        )
        of_examples = unstack(keras.ops.take(stacked, groups, axis=1))
        inputs = inputs | _weights_for_each(examples, inputs)
        return self._apply(within_example, of_examples, inputs), unstack(stacked)

    def _apply(self, reduced: Axes, measured: Statistics, inputs: Tensors) -> Tensor:
        inputs = self._corrected(measured, inputs)
        centre, _, shift = standardizing(measured, inputs["gamma"], inputs["beta"], self.epsilon)
        inputs = inputs | {"beta": shift, "mean": centre, "variance": measured.variance}
        operation = Normalize(reduced, self.epsilon, self.activation)
        return backends.current().run(operation, inputs, self.implementation)["y"]


def pooled_statistics(
    replicas: Replicas | None, x: Tensor, mask: Tensor, reduced: Axes
) -> Statistics:
    """The differentiable statistics of all replicas' values together."""
    own = statistics.measure(x, mask, reduced=reduced)
    return own if replicas is None else statistics.pool(replication.of_each(replicas, own), 0)

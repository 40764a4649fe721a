"""Normalization with batch statistics: whole batches, ghost batches, replicas and renorm."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from keras import ops

from keras_norm import backends
from keras_norm.axes import Axes
from keras_norm.backends.base import Replicas
from keras_norm.backends.operations import BatchNorm, Measure, Normalize
from keras_norm.maths import Tensor, statistics
from keras_norm.maths.batch_norm import coefficients
from keras_norm.ops import replicas as replication

Masks = tuple[Tensor, ...]  # None or one.
Correction = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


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
        groups = ops.maximum(examples // size - 1, 0)
    head, last = x[: groups * size], x[groups * size :]
    return [ops.reshape(head, (groups, size, *rest)), ops.expand_dims(last, 0)]


def _concatenate(parts: list[Tensor], axis: int) -> Tensor:
    return ops.concatenate(parts, axis) if len(parts) > 1 else parts[0]


def _for_each(rows: Any, values: Tensor) -> Tensor:
    return ops.broadcast_to(values, (rows, *ops.shape(values)))


@dataclass(frozen=True)
class Training:
    """Normalizes a batch, and reports the statistics that moving averages should follow.

    `correction(statistics, gamma, beta)` replaces gamma and beta once the statistics are known.
    """

    reduced: Axes
    epsilon: float
    relu: bool
    implementation: str
    virtual_batch_size: int | None = None
    synchronized: bool = False
    unbiased: bool = False
    correction: Correction | None = None

    def __call__(
        self, x: Tensor, gamma: Tensor, beta: Tensor, masks: Masks
    ) -> tuple[Tensor, Tensor]:
        replicas = replication.find(True) if self.synchronized else None
        size = self.virtual_batch_size
        if replicas is not None and size:
            y, measured = self._shared_groups(replicas, size, x, gamma, beta, masks)
        elif replicas is not None:
            measured = pooled_statistics(replicas, x, masks, self.reduced)
            y = self._apply(self.reduced, measured, x, gamma, beta, masks)
        elif size:
            y, measured = self._groups(size, x, gamma, beta, masks)
        else:
            y, measured = self._whole(self.reduced, x, gamma, beta, masks)
        if replicas is not None:
            measured = ops.stop_gradient(measured)
        if self.unbiased:
            measured = statistics.unbias(measured)
        return y, statistics.average(measured) if size else measured

    def _whole(self, reduced: Axes, x: Tensor, gamma: Tensor, beta: Tensor, masks: Masks) -> Any:
        backend = backends.choose(self.implementation)
        if self.correction is not None:
            (measured,) = backend.run(Measure(reduced), ops.stop_gradient(x), *masks)
            gamma, beta = self.correction(measured, gamma, beta)
        return backend.run(BatchNorm(reduced, self.epsilon, self.relu), x, gamma, beta, *masks)

    def _groups(self, size: int, x: Tensor, gamma: Tensor, beta: Tensor, masks: Masks) -> Any:
        examples, *rest = ops.shape(x)
        every_example = (examples, *[1] * len(rest))
        masks = tuple(ops.logical_and(mask, ops.ones(every_example, "bool")) for mask in masks)
        reduced = tuple(axis + 1 for axis in self.reduced)
        outputs, measured = [], []
        for part, *part_masks in zip(*(_ghost_batches(t, size) for t in (x, *masks)), strict=True):
            groups, members = ops.shape(part)[:2]
            weights = _for_each(groups, gamma), _for_each(groups, beta)
            y, part_statistics = self._whole(reduced, part, *weights, tuple(part_masks))
            outputs.append(ops.reshape(y, (groups * members, *rest)))
            measured.append(part_statistics)
        return _concatenate(outputs, 0), _concatenate(measured, 1)

    def _shared_groups(
        self, replicas: Replicas, size: int, x: Tensor, gamma: Tensor, beta: Tensor, masks: Masks
    ) -> Any:
        """Groups may straddle replicas, so each example's statistics are shared."""
        within_example, examples = self.reduced[1:], ops.shape(x)[0]
        own = statistics.measure(x, *masks, reduced=within_example)
        everyone, start = replication.concatenate(replicas, ops.moveaxis(own, 0, 1))
        parts = [ops.moveaxis(part, 2, 0) for part in _ghost_batches(everyone, size)]
        measured = _concatenate([statistics.pool(part, 1) for part in parts], 1)
        groups = ops.minimum((start + ops.arange(examples)) // size, ops.shape(measured)[1] - 1)
        weights = _for_each(examples, gamma), _for_each(examples, beta)
        y = self._apply(within_example, ops.take(measured, groups, axis=1), x, *weights, masks)
        return y, measured

    def _apply(
        self, reduced: Axes, measured: Tensor, x: Tensor, gamma: Tensor, beta: Tensor, masks: Masks
    ) -> Tensor:
        if self.correction is not None:
            gamma, beta = self.correction(measured, gamma, beta)
        _, shift = coefficients(measured, gamma, beta, self.epsilon)
        pivot, variance = ops.stop_gradient(measured[0]), measured[2]
        operation = Normalize(reduced, self.epsilon, self.relu)
        return backends.choose(self.implementation).run(
            operation, x, pivot, variance, gamma, shift, *masks
        )[0]


def pooled_statistics(replicas: Replicas | None, x: Tensor, masks: Masks, reduced: Axes) -> Tensor:
    """The differentiable statistics of all replicas' values together."""
    own = statistics.measure(x, *masks, reduced=reduced)
    return own if replicas is None else statistics.pool(replication.gather(replicas, own, 1), 0)

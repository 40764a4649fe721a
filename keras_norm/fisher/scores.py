"""The gradient that one output sends back through the model, in each mode."""

import functools
import math
from typing import Any

from keras import ops

from keras_norm import arguments, axes
from keras_norm.fisher import distributions, noise
from keras_norm.fisher.outputs import Output
from keras_norm.maths import Tensor, dtype_of, working_dtype
from keras_norm.ops import tensors

MODES = ("sampled", "exact", "empirical")

# Faults of the data, which a compiled step can only report.
FAULTS = {
    "weights": "Argument `sample_weight` must be finite and 0 or greater. Received other values.",
    "outputs": (
        "Argument `loss` takes probabilities, but the model's outputs are not between 0 and 1. "
        "If they are logits, pass a loss with `from_logits=True`."
    ),
    "labels": "Argument `y` must hold classes from 0 to one less than the number of outputs.",
    "saturation": (
        "The model gives a label of `y` a probability that rounds to 0, so its gradient is lost. "
        "End the model with a layer whose `activation` is softmax or sigmoid, or output logits "
        "and pass a loss with `from_logits=True`."
    ),
}


def _fitted(name: str, value: Tensor, shape: axes.Shape, *, broadcast: bool) -> Tensor:
    """`value` with trailing axes of length 1 added, checked against `shape`."""
    own = axes.static_shape(value.shape)
    padded = own + (1,) * (len(shape) - len(own))
    if not (axes.broadcasts(padded, shape) and (broadcast or axes.broadcasts(shape, padded))):
        raise arguments.invalid(f"{name}.shape", own, f"a shape that fits the outputs, {shape}")
    return value if own == padded else ops.expand_dims(value, tuple(range(len(own), len(shape))))


class Score:
    """One output, with its classes moved to the last axis."""

    def __init__(self, output: Output, examples: int | None) -> None:
        self.likelihood, self.faults = output.likelihood, dict[str, Tensor]()
        shape = axes.static_shape(output.values.shape)
        if not shape or (shape[0] != examples and None not in (shape[0], examples)):
            requirement = f"one whose outputs have its {examples} examples along axis 0"
            raise arguments.invalid("model", f"one with an output of shape {shape}", requirement)
        self.dtype = working_dtype(dtype_of(output.values))
        self._rank = len(shape)
        self.values = self._classes_last(tensors.cast(output.values, self.dtype))
        self._shape = axes.static_shape(self.values.shape)
        self._positions = (*self._shape[:-1], 1)
        self._distribution = distributions.BY_KIND[self.likelihood.kind](
            ops.stop_gradient(self.values), output.from_logits
        )
        self._labels = None if output.labels is None else self._classes_last(output.labels)
        self._weight = self._weights(output)
        self._note("outputs", self._distribution.invalid())

    @property
    def size(self) -> Any:
        """The number of values in each example's output."""
        return math.prod(ops.shape(self.values)[1:])

    def _classes_last(self, x: Tensor) -> Tensor:
        if len(x.shape) != self._rank or self._rank == 1:
            return ops.expand_dims(x, -1) if len(x.shape) == 1 else x
        (axis,) = axes.resolve("axis", self.likelihood.axis, x.shape)
        return x if axis == self._rank - 1 else ops.moveaxis(x, axis, -1)

    def _classes(self) -> Tensor:
        return ops.cast(_fitted("y", self._labels, self._positions, broadcast=False), "int32")

    def _weights(self, output: Output) -> Tensor:
        """How often each position counts."""
        weight = ops.full((), self.likelihood.weight, self.dtype)
        for name, factor in (("sample_weight", output.sample_weight), ("mask", output.mask)):
            if factor is not None:
                factor = _fitted(name, factor, self._positions, broadcast=True)
                weight = weight * ops.cast(factor, self.dtype)
        if output.sample_weight is not None:
            self.faults["weights"] = ops.any((weight < 0) | ~ops.isfinite(weight))
        if self.likelihood.ignore_class is not None and self._labels is not None:
            weight = ops.where(ops.equal(self._classes(), self.likelihood.ignore_class), 0, weight)
        return weight

    def _note(self, fault: str, where: Tensor | None) -> None:
        if where is not None:
            self.faults[fault] = ops.any(where & (self._weight > 0))

    def _weighted(self, gradient: Tensor) -> Tensor:
        # The root, so that the block is linear in the weight.
        return ops.where(self._weight > 0, gradient * ops.sqrt(self._weight), 0)

    def sampled(self, keys: Tensor, stream: int) -> Tensor:
        uniform = functools.partial(noise.uniform, keys, stream, dtype=self.dtype)
        return self._weighted(self._distribution.sampled(uniform))

    def exact(self, column: Tensor) -> Tensor:
        """Zero unless `column` is from 0 to `size - 1`."""
        chosen = ops.equal(noise.positions(ops.shape(self.values)[1:]), column)
        return self._weighted(self._distribution.column(ops.cast(chosen, self.dtype)))

    def empirical(self) -> Tensor:
        kind, smoothing = self.likelihood.kind, self.likelihood.label_smoothing
        if self._labels is None:
            raise arguments.invalid("y", None, 'the labels of each output for mode="empirical"')
        if kind == "sparse":
            target = distributions.one_hot(self._classes(), self.values)
            self._note("labels", ops.max(target, axis=-1, keepdims=True) < 1)
        else:
            target = ops.cast(_fitted("y", self._labels, self._shape, broadcast=False), self.dtype)
        if smoothing:
            classes = 2 if kind == "binary" else ops.cast(ops.shape(target)[-1], self.dtype)
            target = target * (1 - smoothing) + smoothing / classes
        self._note("saturation", self._distribution.impossible(target))
        return self._weighted(self._distribution.observed(target))

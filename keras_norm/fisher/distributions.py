"""The distributions that outputs describe, in terms of the gradients of their log-likelihoods.

Parameters have the classes, or the independent units, along their last axis. Each method returns a
gradient by the parameters, whose outer product is one term of the Fisher matrix.
"""

import abc
import math
from collections.abc import Callable, Sequence
from typing import Any

from keras import ops

from keras_norm.maths import Tensor, dtype_of

Uniform = Callable[[Sequence[Any]], Tensor]  # Numbers of a shape, for each example.

_TINY = 1e-30  # Below this, the reciprocal of a probability is close to overflow.


def _total(x: Tensor) -> Tensor:
    return ops.sum(x, axis=-1, keepdims=True)


def _over(numerator: Tensor, probability: Tensor) -> Tensor:
    return ops.where(probability > _TINY, numerator / ops.maximum(probability, _TINY), 0)


def one_hot(classes: Tensor, like: Tensor) -> Tensor:
    """`classes` has a last axis of length 1. One that is out of range gives zeros."""
    indices = ops.arange(ops.shape(like)[-1], dtype="int32")
    return ops.cast(ops.equal(ops.cast(classes, "int32"), indices), dtype_of(like))


class Distribution(abc.ABC):
    def __init__(self, parameters: Tensor, from_logits: bool) -> None:
        self.parameters, self.from_logits = parameters, from_logits

    @abc.abstractmethod
    def observed(self, target: Tensor) -> Tensor:
        """The gradient of the negative log-likelihood of `target`."""

    @abc.abstractmethod
    def sampled(self, uniform: Uniform) -> Tensor:
        """The same for a target drawn from the distribution."""

    @abc.abstractmethod
    def column(self, chosen: Tensor) -> Tensor:
        """The column, marked by a 1 in `chosen`, of a root of the expected outer product."""

    def invalid(self) -> Tensor | None:
        """Where the parameters cannot be probabilities."""
        return None

    def impossible(self, target: Tensor) -> Tensor | None:
        """Where `target` has a probability that rounded to 0, so that its gradient is lost."""
        return None


class Gaussian(Distribution):
    """Unit variance around each output."""

    def observed(self, target: Tensor) -> Tensor:
        return self.parameters - target

    def sampled(self, uniform: Uniform) -> Tensor:
        return math.sqrt(2) * ops.erfinv(2 * uniform(ops.shape(self.parameters)[1:]) - 1)

    def column(self, chosen: Tensor) -> Tensor:
        return chosen


class Binary(Distribution):
    def __init__(self, parameters: Tensor, from_logits: bool) -> None:
        super().__init__(parameters, from_logits)
        self.p = ops.sigmoid(parameters) if from_logits else parameters
        self.q = ops.sigmoid(-parameters) if from_logits else 1 - parameters

    def observed(self, target: Tensor) -> Tensor:
        if self.from_logits:
            return (1 - target) * self.p - target * self.q
        return _over(1 - target, self.q) - _over(target, self.p)

    def sampled(self, uniform: Uniform) -> Tensor:
        return self.observed(ops.cast(uniform(ops.shape(self.p)[1:]) < self.p, dtype_of(self.p)))

    def column(self, chosen: Tensor) -> Tensor:
        deviation = ops.sqrt(self.p * self.q)
        return chosen * deviation if self.from_logits else _over(chosen, deviation)

    def invalid(self) -> Tensor | None:
        return None if self.from_logits else (self.p < 0) | (self.q < 0)

    def impossible(self, target: Tensor) -> Tensor | None:
        if self.from_logits:
            return None
        return ((target > 0) & (self.p <= _TINY)) | ((target < 1) & (self.q <= _TINY))


class Categorical(Distribution):
    def __init__(self, parameters: Tensor, from_logits: bool) -> None:
        super().__init__(parameters, from_logits)
        self.p = ops.softmax(parameters) if from_logits else _over(parameters, _total(parameters))

    def observed(self, target: Tensor) -> Tensor:
        if not self.from_logits:  # Like Keras, divide the outputs by their sum.
            return _over(_total(target) - _over(target, self.p), _total(self.parameters))
        # The gradient sums to 0. For a near-certain class, that gives the digits that p - 1 loses.
        certain = ops.cast(self.p > 0.75, dtype_of(self.p))
        others = (self.p * _total(target) - target) * (1 - certain)
        return others - certain * _total(others)

    def sampled(self, uniform: Uniform) -> Tensor:
        cumulative = ops.cumsum(self.p, axis=-1)
        threshold = uniform((*ops.shape(self.p)[1:-1], 1)) * cumulative[..., -1:]
        return self.observed(one_hot(_total(ops.cast(cumulative < threshold, "int32")), self.p))

    def column(self, chosen: Tensor) -> Tensor:
        return ops.sqrt(_total(chosen * self.p)) * self.observed(chosen)

    def invalid(self) -> Tensor | None:
        return None if self.from_logits else self.parameters < 0

    def impossible(self, target: Tensor) -> Tensor | None:
        return None if self.from_logits else (target > 0) & (self.p <= _TINY)


BY_KIND: dict[str, Callable[[Tensor, bool], Distribution]] = {
    "categorical": Categorical,
    "sparse": Categorical,
    "binary": Binary,
    "gaussian": Gaussian,
}

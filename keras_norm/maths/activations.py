"""The activations that are fused with a normalization."""

from collections.abc import Callable
from typing import NamedTuple

from keras_norm.maths import Tensor, ops


class Formulas(NamedTuple):
    """`value(z, slope)`, and `gradient(dy, z, slope)`, which is `dy` times its derivative."""

    value: Callable[[Tensor, float], Tensor]
    gradient: Callable[[Tensor, Tensor, float], Tensor]


def _silu_gradient(dy: Tensor, z: Tensor, _: float) -> Tensor:
    gate = ops.sigmoid(z)
    return dy * (gate * (1 + z * (1 - gate)))


FORMULAS = {
    "linear": Formulas(lambda z, _: z, lambda dy, z, _: dy),
    "relu": Formulas(lambda z, _: ops.relu(z), lambda dy, z, _: ops.where(z <= 0, 0, dy)),
    "relu6": Formulas(
        lambda z, _: ops.relu6(z), lambda dy, z, _: ops.where((z <= 0) | (z >= 6), 0, dy)
    ),
    "leaky_relu": Formulas(
        lambda z, slope: ops.leaky_relu(z, slope),
        lambda dy, z, slope: ops.where(z <= 0, dy * slope, dy),
    ),
    "silu": Formulas(lambda z, _: ops.silu(z), _silu_gradient),
    "hard_silu": Formulas(
        lambda z, _: ops.hard_silu(z),
        lambda dy, z, _: ops.where(z <= -3, 0, ops.where(z >= 3, dy, dy * (z / 3 + 0.5))),
    ),
}


class Activation(NamedTuple):
    """A key of `FORMULAS`, and for leaky ReLU the slope below zero."""

    name: str = "linear"
    slope: float = 0.0

    def value(self, z: Tensor) -> Tensor:
        return FORMULAS[self.name].value(z, self.slope)

    def gradient(self, dy: Tensor, z: Tensor) -> Tensor:
        return FORMULAS[self.name].gradient(dy, z, self.slope)


LINEAR = Activation()

"""Each operation at a size that reaches its kernel, with float64 truth for two derivatives."""

import numpy as np
import pytest

from keras_norm import ops
from tests import reference
from tests.support import normal

SHAPE = (8, 300, 30)
REDUCED, RULE = (0, 1), ((1, 2), 0.5, 0.75, 1, (2,))
_rng = np.random.default_rng(0)
X, DY, DIRECTION, GAMMA, BETA = normal(_rng, SHAPE, SHAPE, SHAPE, 30, 30)
MASK = _rng.random((8, 300, 1)) < 0.8


class Case:
    def __init__(self, function, value, gradient):
        self.function, self.value, self.gradient = function, value, gradient

    def tangent(self):
        return reference.directional_derivative(self.value, X, DIRECTION)

    def curvature(self):
        """The Hessian of `sum(DY * function(x) ** 2) / 2`, times `DIRECTION`."""
        return reference.directional_derivative(
            lambda x: self.gradient(DY * self.value(x), x), X, DIRECTION
        )


def _before_silu(x):
    return reference.batch_norm(x, GAMMA, BETA, REDUCED) + 0.5 * np.float64(x)


def _silu_slope(z):
    return (1 + np.exp(-z) * (1 + z)) / (1 + np.exp(-z)) ** 2


def _fused_gradient(dz, x):
    return reference.batch_norm_gradients(dz, x, GAMMA, BETA, REDUCED)[0] + 0.5 * dz


CASES = {
    "batch norm": Case(
        lambda x: ops.batch_norm(x, GAMMA, BETA, mask=MASK),
        lambda x: reference.batch_norm(x, GAMMA, BETA, REDUCED, mask=MASK),
        lambda dy, x: reference.batch_norm_gradients(dy, x, GAMMA, BETA, REDUCED, mask=MASK)[0],
    ),
    "fused": Case(
        lambda x: ops.batch_norm(x, GAMMA, BETA, residual=x * 0.5, activation="silu"),
        lambda x: reference.ACTIVATIONS["silu"](_before_silu(x)),
        lambda dy, x: _fused_gradient(dy * _silu_slope(_before_silu(x)), x),
    ),
    "residual": Case(
        lambda x: ops.batch_norm(x, GAMMA, BETA, residual=x * 0.5),
        _before_silu,
        _fused_gradient,
    ),
    "cross-map": Case(
        lambda x: ops.cross_map_norm(x, 4, alpha=0.5),
        lambda x: reference.cross_map_norm(x, *RULE),
        lambda dy, x: reference.cross_map_norm_gradient(dy, x, *RULE),
    ),
    "given statistics": Case(
        lambda x: ops.batch_norm(x, GAMMA, BETA, mean=BETA, variance=GAMMA**2, mask=MASK),
        lambda x: reference.batch_norm(x, GAMMA, BETA, REDUCED, statistics=(BETA, GAMMA**2)),
        lambda dy, x: np.float64(dy) * GAMMA / np.sqrt(GAMMA**2 + 1e-3),
    ),
    "scale and shift": Case(
        lambda x: ops.scale_shift(x, GAMMA, BETA),
        lambda x: np.float64(x) * GAMMA + BETA,
        lambda dy, x: np.float64(dy) * GAMMA,
    ),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)

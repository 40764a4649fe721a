"""What is known, without data, of the values in each channel of a tensor.

It is an array with a column for each channel, so an elementwise function applies to it as it does
to the tensor. Its rows are `CONSTANT`, `REMOVED` and `SAMPLES`.
"""

from collections.abc import Callable, Sequence
from statistics import NormalDist

import numpy as np

CONSTANT = 0  # The channel's value if that is the same everywhere and for every input, else NaN.
REMOVED = 1  # What stands in for it once removed: its value with its norms' gamma and beta zero.
SAMPLES = slice(2, None)  # Typical values, if the output of every norm is Gaussian.

_QUANTILES = np.array([NormalDist().inv_cdf((i + 0.5) / 32) for i in range(32)])


def varying(width: int, rng: np.random.Generator) -> np.ndarray:
    """Standard normal channels, independent of those from other calls."""
    column = np.concatenate([[np.nan, 0], rng.permutation(_QUANTILES)])
    return np.repeat(column[:, None], width, axis=1)


def is_constant(values: np.ndarray) -> np.ndarray:
    return ~np.isnan(values[CONSTANT])


def unless(values: np.ndarray, varies: np.ndarray) -> np.ndarray:
    """`values`, with the channels in `varies` no longer known to be constant."""
    values = values.copy()
    values[CONSTANT, varies] = np.nan
    return values


def zero_padded(values: np.ndarray) -> np.ndarray:
    return unless(values, values[CONSTANT] != 0)


def combine(
    function: Callable[..., np.ndarray], operands: Sequence[np.ndarray], is_product: bool = False
) -> np.ndarray:
    """An elementwise `function` of `operands`."""
    operands = np.broadcast_arrays(*operands)
    # Not every backend's `maximum` passes NaN on.
    with np.errstate(all="ignore"):
        result = np.array(function(*map(np.nan_to_num, operands)), np.float64)
    result[CONSTANT, ~np.all([is_constant(operand) for operand in operands], axis=0)] = np.nan
    result[~np.isfinite(result) & (np.arange(len(result)) != CONSTANT)[:, None]] = 0
    if is_product:
        result[CONSTANT, np.any([operand[CONSTANT] == 0 for operand in operands], axis=0)] = 0
    return result

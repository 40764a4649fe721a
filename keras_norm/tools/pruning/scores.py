"""The importance of each channel, given or by default. Tied channels add up their scores."""

from collections.abc import Mapping

import keras
import numpy as np

from keras_norm.tools.pruning import values
from keras_norm.tools.pruning.tracing import Trace


def given(trace: Trace, importance: Mapping[keras.Layer, np.ndarray]) -> np.ndarray:
    """A score for each channel of `trace`. If some are negative, all are raised alike."""
    followed = {norm: scores for norm, scores in importance.items() if norm in trace.norms}
    lowest = min([0, *(scores.min() for scores in followed.values())])
    total = np.zeros(trace.size)
    for norm, scores in followed.items():
        np.add.at(total, trace.norms[norm], scores - lowest)
    return total


def _shares(array: np.ndarray, axis: int | None = None) -> np.ndarray:
    total = array.sum(axis, keepdims=True)
    return array / np.where(total > 0, total, 1)


def default(trace: Trace, roots: np.ndarray) -> np.ndarray:
    """Each channel's share of the variance that each kernel reading it passes on, summed.

    The outputs of a kernel count in proportion to their own scores, so the last kernel goes first.
    Shares do not change when a layer's weights are rescaled, which makes layers comparable.
    """
    scores = np.zeros(trace.size)
    for product in reversed(trace.products.values()):
        outputs = scores[roots[product.makes.ids]]
        outputs = _shares(outputs if outputs.any() else outputs + 1).reshape(product.groups, -1)
        kernel = np.nan_to_num(product.kernel())
        energy = np.einsum("pigo,pigo->gio", kernel, kernel, dtype=np.float64)
        for flow in product.reads:
            variance = np.nan_to_num(flow.values[values.SAMPLES]).var(0)
            shares = _shares(energy * variance.reshape(product.groups, -1, 1), axis=1)
            np.add.at(scores, roots[flow.ids], np.einsum("gio,go->gi", shares, outputs).ravel())
        # Those that can go without any effect go before all others.
        np.add.at(scores, roots[product.reads[0].ids], 1e-12 * ~product.is_replaceable())
    return scores

"""Where a model's masks may come from."""

import math

import keras

from keras_norm.models.layers import overrides
from keras_norm.tools.rewriter import Rewriter


def may_hide_non_finite_values(rewriter: Rewriter) -> bool:
    """Under the masks of `Embedding` and of an ordinary `Masking`, values are like any others."""
    return any(call.kwargs.get("mask") is not None for call in rewriter.calls) or any(
        overrides(layer, "compute_mask")
        or (isinstance(layer, keras.layers.Lambda) and layer.mask is not None)
        or (isinstance(layer, keras.layers.Masking) and not math.isfinite(layer.mask_value))
        for layer in rewriter.paths
    )


def may_exist(rewriter: Rewriter) -> bool:
    return may_hide_non_finite_values(rewriter) or any(
        isinstance(layer, keras.layers.Masking) or getattr(layer, "mask_zero", False)
        for layer in rewriter.paths
    )

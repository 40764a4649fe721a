"""`diagnose`."""

import itertools
from typing import Any

import keras
import numpy as np

from keras_norm.models.layers import NORMS, check_model, layer_paths, overrides, subclass_note, wide
from keras_norm.tools.data import Inputs
from keras_norm.tools.moments import Moments
from keras_norm.tools.probe import Pass, Probe, Progress
from keras_norm.tools.report import LayerReport, Report

_ROUNDING = 2e-7  # A float32 output that varies less than this, relative to itself, is constant.


def _compare(norm: keras.Layer, inputs: Moments, outputs: Moments) -> LayerReport:
    mean, variance = inputs.for_layer(norm)
    weights = [norm.gamma, norm.beta, norm.moving_mean, norm.moving_variance]
    non_finite = (inputs.skipped > 0) | (outputs.skipped > 0)
    for weight in weights:
        if weight is not None:
            non_finite = non_finite | ~np.isfinite(wide(weight))
    dead = (outputs.count > 1) & (np.sqrt(outputs.variance) <= _ROUNDING * np.abs(outputs.mean))
    with np.errstate(all="ignore"):
        deviation = np.sqrt(wide(norm.moving_variance) + norm.epsilon)
        shift = (mean - wide(norm.moving_mean)) / deviation
        ratio = np.sqrt(variance + norm.epsilon) / deviation
    return LayerReport(
        *map(np.asarray, (mean, variance, shift, ratio, dead & ~non_finite, non_finite))
    )


def diagnose(
    model: keras.Model,
    data: Any,
    *,
    batch_size: int = 32,
    steps: int | None = None,
    verbose: str | int = "auto",
) -> Report:
    """Compare each norm's moving statistics with what it receives during `predict` on `data`.

    It makes one pass and changes nothing. The arguments are those of `recalibrate`.

    Returns:
        A report to `print` or `plot()`. `report.layers[name]` has the figures for each feature.
    """
    check_model(model)
    inputs = Inputs(data, batch_size, steps, verbose)
    paths = {k: path for k, path in layer_paths(model).items() if isinstance(k, NORMS)}
    problems: dict[keras.Layer, str | None] = {
        norm: subclass_note(norm) for norm in paths if overrides(norm, "call")
    }
    probe, batches = Probe(model), iter(inputs)
    first = next(batches)
    problems = probe.order([norm for norm in paths if norm not in problems], first) | problems
    watched = tuple(norm for norm in problems | paths if not problems.get(norm))
    progress = Progress(inputs.length, 1, inputs.verbose)
    batches = progress.over(itertools.chain([first], batches))
    measured = probe.measure(Pass(watched, outputs=True), batches, inputs.length)
    progress.finish()
    return Report(
        {paths[norm]: _compare(norm, *sides) for norm, sides in measured.items()},
        {
            path: problems.get(norm) or "the model does not call it at inference"
            for norm, path in paths.items()
            if norm not in measured
        },
    )

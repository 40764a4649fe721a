"""`diagnose`."""

import itertools
from typing import Any

import keras
import numpy as np

from keras_norm.models import prediction
from keras_norm.models.batches import Batches, verbosity
from keras_norm.models.layers import NORMS, check_model, layer_paths, subclass_note, wide
from keras_norm.tools.measurement import Measurer, Pass
from keras_norm.tools.moments import Moments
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

    It makes one pass and changes nothing.

    Args:
        model: Any built model, with stock `BatchNormalization` layers or ours.
        data: Whatever `fit` takes as `x`. Targets and sample weights in it are ignored.
        batch_size: Examples per batch, if `data` holds arrays.
        steps: The greatest number of batches to use. Data that never ends needs it.
        verbose: 0 is silent, 1 or `"auto"` shows a progress bar, and 2 prints one line.

    Returns:
        A report to `print` or `plot()`. `report.layers[name]` has the figures for each feature.

    Example:

    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.BatchNormalization(name="norm")])
    >>> diagnose(model, np.array([[4.0], [6.0]]), verbose=0).layers["norm"].problems
    ['stale']
    """
    check_model(model)
    prediction.check(model)
    batches = Batches(data, batch_size=batch_size, steps=steps, name="data")
    inputs = (x for x, _, _ in batches.read(model, verbosity(verbose)))
    paths = {k: path for k, path in layer_paths(model).items() if isinstance(k, NORMS)}
    problems = {norm: note for norm in paths if (note := subclass_note(norm))}
    measurer, first = Measurer(model), next(inputs)
    survey = measurer.survey([norm for norm in paths if norm not in problems], first)
    problems |= survey.problems
    watched = tuple(norm for norm in dict.fromkeys([*survey.order, *paths]) if norm not in problems)
    everything = itertools.chain([first], inputs)
    measured = measurer.measure(Pass(watched, outputs=True), everything, batches.length)
    return Report(
        {paths[norm]: _compare(norm, *sides) for norm, sides in measured.items()},
        {
            path: problems.get(norm, "the model does not call it at inference")
            for norm, path in paths.items()
            if norm not in measured
        },
    )

"""`recalibrate`."""

import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_norm import arguments
from keras_norm.maths.moving_average import WARMUP_OFF
from keras_norm.models.layers import (
    NORMS,
    check_model,
    is_frozen,
    layer_paths,
    overrides,
    subclass_note,
    wide,
)
from keras_norm.tools import affine
from keras_norm.tools.data import Inputs
from keras_norm.tools.moments import Moments
from keras_norm.tools.probe import Pass, Probe, Progress

_MOST_ROUNDS = 200
_SETTLED = 1e-5
_SETTLED_IN_16_BITS = 1e-2


def _refuse(path: str, problem: str) -> ValueError:
    return ValueError(
        f"`recalibrate` cannot measure the layer '{path}': {problem}. Set `trainable = False` on "
        "it to recalibrate the others."
    )


def targets(model: keras.Layer) -> dict[keras.Layer, str]:
    """The norms that are not frozen, with their paths."""
    paths = layer_paths(model).items()
    norms = {k: path for k, path in paths if isinstance(k, NORMS) and not is_frozen(k)}
    for norm, path in norms.items():
        if overrides(norm, "call"):
            raise _refuse(path, subclass_note(norm))
    return norms


class _Run:
    """One recalibration. New values stay in `trial` until all are known."""

    def __init__(self, probe: Probe, inputs: Inputs, norms: dict[keras.Layer, str]) -> None:
        self.probe, self.inputs, self.norms = probe, inputs, norms
        self.trial: dict[int, Any] = {}
        self.results: dict[keras.Layer, Moments] = {}

    def _measure(self, plan: Pass, batches: Any = None) -> dict[keras.Layer, Moments]:
        batches = self.progress.over(batches or self.inputs)
        measured = self.probe.measure(plan, batches, self.inputs.length, self.trial)
        return {norm: sides[0] for norm, sides in measured.items()}

    def _current(self, norm: keras.Layer) -> list[np.ndarray]:
        variables = norm.moving_mean, norm.moving_variance
        return [wide(self.trial.get(id(v), v)) for v in variables]

    def _adopt(self, measured: dict[keras.Layer, Moments], step: float = 1) -> None:
        for norm, moments in measured.items():
            self.results[norm] = moments
            mean, variance = moments.for_layer(norm)
            if step < 1:
                old = self._current(norm)
                mean = step * mean + (1 - step) * old[0]
                blend = (variance + norm.epsilon) ** step * (old[1] + norm.epsilon) ** (1 - step)
                variance = np.maximum(blend - norm.epsilon, 0)
            deviation = np.sqrt(variance + norm.epsilon)
            state = [(norm.moving_mean, mean), (norm.moving_variance, variance)]
            if norm.renorm:
                state += [(norm.moving_stddev, deviation), (norm.renorm_stddev, deviation)]
                state += [(norm.renorm_mean, mean)]
            seen = moments.count > 0
            for variable, value in state:
                if not affine.fits(variable.dtype, np.where(seen, value, 0)):
                    raise _refuse(self.norms[norm], f"its statistics overflow {variable.dtype}")
                self._set(variable, np.where(seen, value, wide(variable)))
            if getattr(norm, "update_count", None) is not None and seen.any():
                # Without a warm-up, the counter is how many batches the statistics are worth.
                worth = np.maximum(wide(norm.update_count), self.progress.batches)
                self._set(norm.update_count, np.array(WARMUP_OFF if norm.warmup else worth))

    def _set(self, variable: keras.Variable, value: np.ndarray) -> None:
        self.trial[id(variable)] = ops.convert_to_tensor(value, variable.dtype)

    def _error(self, norm: keras.Layer, moments: Moments) -> float:
        """How far the trial statistics are from `moments`, relative to the values' size."""
        (mean, variance), old = moments.for_layer(norm), self._current(norm)
        deviation = np.sqrt(variance + norm.epsilon)
        errors = np.abs(mean - old[0]), np.abs(deviation - np.sqrt(old[1] + norm.epsilon))
        size = deviation + np.abs(mean)
        return float(np.max(np.maximum(*errors) / (size + 1e-30), initial=0, where=size > 0))

    def _settle(self, order: Sequence[keras.Layer]) -> None:
        """A shared layer's statistics can change what it receives, so iterate to a fixed point."""
        narrow = any("16" in norm.compute_dtype for norm in order)
        tolerance = _SETTLED_IN_16_BITS if narrow else _SETTLED
        # Whole steps oscillate: a variance that is too small makes the next one too large.
        step, worst = 0.5, np.inf
        for _ in range(_MOST_ROUNDS):
            measured = self._measure(Pass(tuple(order)))
            errors = {norm: self._error(norm, moments) for norm, moments in measured.items()}
            moving = [norm for norm, error in errors.items() if error > tolerance]
            if not moving:
                return
            step = max(step / 2, 0.05) if max(errors.values()) > worst else min(step * 1.1, 0.7)
            worst = max(errors.values())
            self._adopt({moving[0]: measured[moving[0]]}, step)
            for norm in moving[1:]:
                self._adopt(self._measure(Pass((norm,))), step)
        raise _refuse(self.norms[moving[0]], "it is shared, and its statistics do not settle")

    def find(self, exact: bool) -> None:
        # With `steps`, each pass over a shuffled dataset would read other examples.
        if exact and (self.inputs.steps or not self.inputs.repeatable):
            self.inputs.record()
        batches = iter(self.inputs)
        first = next(batches)
        reached = self.probe.order(list(self.norms), first)
        for norm, problem in reached.items():
            if problem:
                raise _refuse(self.norms[norm], problem)
        order, unreached = list(reached), [norm for norm in self.norms if norm not in reached]
        passes = len(order) + bool(unreached) if exact else 1
        self.progress = Progress(self.inputs.length, passes, self.inputs.verbose)
        batches = itertools.chain([first], batches)
        if not exact:
            self._adopt(self._measure(Pass(tuple(self.norms), batch_statistics=True), batches))
            return
        for position, norm in enumerate(order, 1):
            later = () if self.probe.saw_repeat else tuple(order[position:])
            self._adopt(self._measure(Pass((norm,), later), batches if position == 1 else None))
        # Other batches may take another path through the model.
        late = self._measure(Pass(tuple(unreached))) if unreached else {}
        self._adopt(late)
        if self.probe.saw_repeat or late:
            self.inputs.record()
            self._settle([*order, *late])

    def commit(self) -> None:
        self.progress.finish()
        skipped = [self.norms[norm] for norm, found in self.results.items() if found.skipped.any()]
        if skipped:
            message = f"`recalibrate` left out the values that are not finite in {skipped}."
            warnings.warn(message, stacklevel=4)
        for norm in self.results:
            for variable in norm.weights:
                if id(variable) in self.trial:
                    variable.assign(self.trial[id(variable)])


def run(probe: Probe, inputs: Inputs, exact: bool) -> None:
    norms = {norm: path for norm, path in targets(probe.model).items() if norm.built}
    if not norms:
        message = f"The model '{probe.model.name}' has no batch normalization that is not frozen."
        warnings.warn(f"`recalibrate` changed nothing. {message}", stacklevel=3)
        return
    recalibration = _Run(probe, inputs, norms)
    recalibration.find(exact)
    recalibration.commit()


def recalibrate(
    model: keras.Model,
    data: Any,
    *,
    batch_size: int = 32,
    steps: int | None = None,
    exact: bool = True,
    verbose: str | int = "auto",
) -> None:
    """Set each norm's moving statistics to the mean and variance of what it receives over `data`.

    The model runs as in `predict`, once for each norm and only as far as that norm, so each is
    measured behind the final statistics of those before it. The order and batching of the data do
    not matter. Masked and non-finite values are left out. Frozen layers keep their statistics, and
    a failure changes nothing.

    Args:
        model: Any built model, with stock `BatchNormalization` layers or ours. Changed in place.
        data: Whatever `fit` takes as `x`. Targets and sample weights in it are ignored.
        batch_size: Examples per batch, if `data` holds arrays.
        steps: The greatest number of batches to use. Data that never ends needs it.
        exact: False makes one pass in all, in which the norms use each batch's own statistics. That
            is close only for large, shuffled batches.
        verbose: 0 is silent, 1 or `"auto"` shows a progress bar, and 2 prints one line.
    """
    check_model(model)
    exact = arguments.flag("exact", exact)
    run(Probe(model), Inputs(data, batch_size, steps, verbose), exact)

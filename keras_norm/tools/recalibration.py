"""`recalibrate`."""

import copy
import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_norm import arguments
from keras_norm.maths import Tensor
from keras_norm.models import prediction
from keras_norm.models.batches import Batches, verbosity
from keras_norm.models.layers import NORMS, check_model, is_frozen, layer_paths, subclass_note, wide
from keras_norm.models.spool import Spool
from keras_norm.tools import affine, stages
from keras_norm.tools.cuts import Cuts
from keras_norm.tools.measurement import Measurer, Pass, Totals
from keras_norm.tools.moments import Moments
from keras_norm.tools.progress import Progress

MAX_BYTES = 2**32

_MOST_ROUNDS = 200
_SETTLED = 1e-5
_SETTLED_IN_16_BITS = 1e-2


class Options(NamedTuple):
    """Arguments of `recalibrate`."""

    exact: bool
    include_frozen: bool | None
    max_bytes: float
    verbose: Any

    def checked(self) -> "Options":
        frozen = self.include_frozen
        return Options(
            arguments.flag("exact", self.exact),
            None if frozen is None else arguments.flag("include_frozen", frozen),
            arguments.non_negative("max_bytes", self.max_bytes),
            verbosity(self.verbose),
        )


def _refuse(path: str, problem: str) -> ValueError:
    return ValueError(
        f"`recalibrate` cannot measure the layer '{path}': {problem}. To recalibrate the others, "
        "set `trainable = False` on it and pass `include_frozen=False`."
    )


def targets(model: keras.Layer, include_frozen: bool | None) -> dict[keras.Layer, str]:
    """The norms to recalibrate, with their paths. It refuses a model that cannot be followed."""
    prediction.check(model)
    norms = {
        layer: path
        for layer, path in layer_paths(model).items()
        if isinstance(layer, NORMS) and (include_frozen or not is_frozen(layer))
    }
    for norm, path in norms.items():
        if note := subclass_note(norm):
            raise _refuse(path, note)
    return norms


class _Run:
    """One recalibration. New values stay in `trial` until all are known."""

    def __init__(
        self, measurer: Measurer, batches: Batches, norms: dict[keras.Layer, str], options: Options
    ) -> None:
        self.measurer, self.batches, self.norms, self.options = measurer, batches, norms, options
        self.trial: dict[int, Tensor] = {}
        self.results: dict[keras.Layer, Moments] = {}
        self._started: Iterator[Any] | None = None

    def _inputs(self) -> Iterator[Any]:
        """One pass. The first goes on with the one that the survey started."""
        started, self._started = self._started, None
        return started or (x for x, _, _ in self.batches.read(self.measurer.model))

    def _measure(self, plan: Pass) -> dict[keras.Layer, Moments]:
        inputs = self.progress.over(self._inputs())
        return _of_inputs(self.measurer.measure(plan, inputs, self.batches.length, self.trial))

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
            if getattr(norm, "renorm", False):
                state += [(norm.moving_stddev, deviation), (norm.renorm_stddev, deviation)]
                state += [(norm.renorm_mean, mean)]
            seen = moments.count > 0
            for variable, value in state:
                if not affine.fits(variable.dtype, np.where(seen, value, 0)):
                    raise _refuse(self.norms[norm], f"its statistics overflow {variable.dtype}")
                self._set(variable, np.where(seen, value, wide(variable)))
            if getattr(norm, "averaged_batches", None) is not None and seen.any():
                worth = np.maximum(wide(norm.update_count), self.progress.batches)
                self._set(norm.update_count, np.array(worth))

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

    def _in_stages(self, plan: Sequence[stages.Stage]) -> bool:
        """Each layer runs about once. Returns whether a norm ran more often than planned."""
        recording, length = self.batches.recording, self.batches.length
        room = self.options.max_bytes - (recording.used if recording else 0)
        spool = Spool(room)
        cuts = Cuts(self.measurer.model, plan, spool if self.batches.fixed else None)
        try:
            for stage in range(len(plan)):
                inputs: Iterable[Any] = [None] * (length or 0)
                inputs = self._inputs() if cuts.needs_inputs(length) else inputs
                self._adopt(_of_inputs(cuts.measure(stage, self.progress.over(inputs), self.trial)))
        finally:
            spool.clear()
        return cuts.saw_repeat

    def _from_the_inputs(self, order: Sequence[keras.Layer], shared: bool) -> bool:
        """The model runs again for each norm. Returns whether a norm ran twice for a batch."""
        for position, norm in enumerate(order, 1):
            later = () if shared or self.measurer.saw_repeat else tuple(order[position:])
            self._adopt(self._measure(Pass((norm,), later)))
        return self.measurer.saw_repeat

    def find(self) -> None:
        model, batches, exact = self.measurer.model, self.batches, self.options.exact
        # With `steps`, each pass over a shuffled dataset would read other examples.
        varies = batches.steps is not None or not batches.repeatable
        if exact and (varies or (len(self.norms) > 1 and stages.has_graph(model))):
            batches.record(self.options.max_bytes, required=varies)
        inputs = self._inputs()
        first = next(inputs)
        self._started = itertools.chain([first], inputs)
        survey = self.measurer.survey(list(self.norms), first)
        for norm, problem in survey.problems.items():
            raise _refuse(self.norms[norm], problem)
        order, unreached = survey.order, [norm for norm in self.norms if not survey.calls[norm]]
        plan = stages.plan(model, survey) if exact and order else None
        passes = len(plan or order) + bool(unreached) if exact else 1
        self.progress = Progress(batches.length, passes, self.options.verbose)
        if not exact:
            self._adopt(self._measure(Pass(tuple(self.norms), batch_statistics=True)))
            return
        shared = any(survey.calls[norm] > 1 for norm in order)
        repeats = self._in_stages(plan) if plan else self._from_the_inputs(order, shared)
        # Other batches may take another path through the model.
        late = self._measure(Pass(tuple(unreached))) if unreached else {}
        self._adopt(late)
        if repeats or late:
            batches.record(self.options.max_bytes)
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


def _of_inputs(totals: Totals) -> dict[keras.Layer, Moments]:
    return {norm: sides[0] for norm, sides in totals.items()}


def run(measurer: Measurer, batches: Batches, options: Options) -> None:
    """`recalibrate`, for arguments that have been checked."""
    model = measurer.model
    norms = {k: path for k, path in targets(model, options.include_frozen).items() if k.built}
    paths = layer_paths(model).items()
    frozen = [path for k, path in paths if isinstance(k, NORMS) and is_frozen(k) and k not in norms]
    notes = [] if norms else [f"changed nothing in the model '{model.name}'"]
    if frozen and (options.include_frozen is None or not norms):
        notes.append(
            f"skipped the frozen norms {frozen}. Pass `include_frozen=True` to recalibrate them "
            "too, or False to skip them without this warning"
        )
    elif not norms:
        notes.append("found no batch normalization there")
    if notes:
        warnings.warn(f"`recalibrate` {' and '.join(notes)}.", stacklevel=3)
    if norms:
        # A copy, so that a recording of a dataset that can be read again ends with this run.
        recalibration = _Run(measurer, copy.copy(batches), norms, options)
        recalibration.find()
        recalibration.commit()


def recalibrate(
    model: keras.Model,
    data: Any,
    *,
    batch_size: int = 32,
    steps: int | None = None,
    exact: bool = True,
    include_frozen: bool | None = None,
    max_bytes: int = MAX_BYTES,
    verbose: str | int = "auto",
) -> None:
    """Set each norm's moving statistics to the mean and variance of what it receives over `data`.

    The model runs as in `predict`, and each norm is measured behind the final statistics of those
    before it. The order and batching of the data do not matter. Masked and non-finite values are
    left out. A failure changes nothing.

    Args:
        model: Any built model, with stock `BatchNormalization` layers or ours. Changed in place.
        data: Whatever `fit` takes as `x`. Targets and sample weights in it are ignored.
        batch_size: Examples per batch, if `data` holds arrays.
        steps: The greatest number of batches to use. Data that never ends needs it.
        exact: False makes one pass in all, in which the norms use each batch's own statistics. That
            is close only for large, shuffled batches.
        include_frozen: Whether to recalibrate frozen norms too. By default they are skipped, with a
            warning that names them.
        max_bytes: The most that temporary files may hold. Keeping each batch's tensors there from
            one norm to the next makes the time linear in the depth of a model that has a graph.
        verbose: 0 is silent, 1 or `"auto"` shows a progress bar, and 2 prints one line.

    Example:

    >>> model = keras.Sequential([keras.Input((1,)), norm := keras.layers.BatchNormalization()])
    >>> recalibrate(model, np.array([[4.0], [6.0]]), verbose=0)
    >>> norm.moving_mean.numpy().tolist()
    [5.0]
    """
    check_model(model)
    options = Options(exact, include_frozen, max_bytes, verbose).checked()
    run(Measurer(model), Batches(data, batch_size=batch_size, steps=steps, name="data"), options)

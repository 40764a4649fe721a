"""Runs a model one stage at a time over all the data, keeping the tensors between stages."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import keras
from keras import ops

from keras_norm.backends.keras_compat import mask_of
from keras_norm.maths import Tensor
from keras_norm.models.spool import Spool
from keras_norm.tools import measurement
from keras_norm.tools.measurement import Measured, Pass, Totals
from keras_norm.tools.stages import BATCH, Stage


class _Context(keras.layers.Layer):
    """Gives the layers that `run` calls the mode and the casts that their model would."""

    def call(self, inputs: None, run: Callable[[], None], training: bool | None = None) -> None:
        run()


class _Masked(keras.layers.Layer):
    """Attaches the `mask` of its call to its input, for Keras to propagate."""

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor) -> Tensor:
        return previous_mask

    def call(self, inputs: Tensor, mask: Tensor = None) -> Tensor:
        return inputs


class Cuts:
    """For each batch, the tensors that later stages read.

    A batch for which `spool` has no room starts each later pass from the last cut that it did keep,
    or from its inputs. So with a spool, the batches must be the same in every pass.

    Attributes:
        saw_repeat: Whether some batch called a norm more often than the graph says.
    """

    def __init__(self, model: keras.Layer, stages: Sequence[Stage], spool: Spool | None) -> None:
        self._stages, self._spool, self.saw_repeat = stages, spool, False
        self._context = _Context(name="context", dtype=model.dtype_policy)
        self._masked = _Masked(name="masked", autocast=False)
        self._context.built = self._masked.built = True
        self._next_stage: dict[int, int] = {}  # By the batch's number.
        self._variables = [  # Not all the model's, which would make each stage's cost grow with it.
            [
                variable
                for step in stage.steps + stage.norm_steps
                if step.enters is None
                for variable in getattr(step.operation, "variables", ())
            ]
            for stage in stages
        ]

    def needs_inputs(self, length: int | None) -> bool:
        """Whether any of `length` batches has kept no cut."""
        return len(self._next_stage) != length

    def _measure_batch(
        self, last: int, batch: int, x: Any, trial: Mapping[int, Tensor]
    ) -> Measured:
        first, values, written = self._next_stage.get(batch, 0), {BATCH: x}, set[int]()
        measured: Measured = {}

        def read(number: int) -> Any:
            if number not in values:
                assert self._spool is not None
                value, mask = self._spool.get((batch, number))
                values[number] = value if mask is None else self._masked(value, mask=mask)
            return values[number]

        def run(position: int) -> None:
            stage = self._stages[position]
            for step in stage.steps:
                values.update(step.run(read))
                written.update(step.writes)
            if position == last:
                direct = all(step.operation in stage.norms for step in stage.norm_steps)
                plan, steps = Pass(stage.norms, skip_calls=direct), stage.norm_steps
                measured.update(measurement.watch(plan, lambda: [s.run(read) for s in steps]))
            for number in stage.expired:
                values.pop(number, None)

        for position in range(first, last + 1):
            state = [(v, trial[id(v)]) for v in self._variables[position] if id(v) in trial]
            with measurement.isolated(state):
                self._context(None, run=functools.partial(run, position), training=False)
        if last + 1 < len(self._stages):
            self._keep(batch, last, {number: values[number] for number in written & set(values)})
        return measured

    def _keep(self, batch: int, last: int, new: dict[int, Tensor]) -> None:
        """Move the batch's cut to after stage `last`, if all its `new` values fit."""
        spool = self._spool
        if spool is None:
            return
        unwanted: Iterable[int] = new
        if all(
            spool.put((batch, number), (value, mask_of(value) if ops.is_tensor(value) else None))
            for number, value in new.items()
        ):
            passed = self._stages[self._next_stage.get(batch, 0) : last + 1]
            unwanted = [number for stage in passed for number in stage.expired]
            self._next_stage[batch] = last + 1
        for number in unwanted:
            spool.discard((batch, number))

    def measure(self, stage: int, batches: Iterable[Any], trial: Mapping[int, Tensor]) -> Totals:
        """The moments of what the norms of `stage` receive. Earlier stages must come first.

        `trial` holds values to use in place of variables, by the variables' `id`.
        """
        totals: Totals = {}
        steps = self._stages[stage].norm_steps
        loops = any(isinstance(step.operation, keras.layers.TimeDistributed) for step in steps)
        for batch, x in enumerate(batches):
            measured = self._measure_batch(stage, batch, x, trial)
            self.saw_repeat |= not loops and any(len(c) > len(steps) for c in measured.values())
            measurement.accumulate(totals, measured)
        return totals

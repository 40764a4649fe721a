"""Measures what the norms of any model receive, and changes none of its variables."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_norm import backends
from keras_norm.maths import Tensor
from keras_norm.models import compat, prediction
from keras_norm.models.calls import bind, intercept, norm_mask, replaced
from keras_norm.models.compat import reduced_axes
from keras_norm.models.layers import layer_paths
from keras_norm.ops.replicas import unreplicated
from keras_norm.tools import moments
from keras_norm.tools.moments import Moments

# Compiling a pass does not repay itself in fewer batches.
MOST_EAGER_BATCHES = 100 if keras.backend.backend() == "jax" else 32

Totals = dict[keras.Layer, list[Moments]]  # Of each norm's inputs, and perhaps of its outputs.
Measured = dict[keras.Layer, list[list[Tensor]]]  # The same for each call, from `moments.measure`.


class Finished(BaseException):
    """Ends a forward pass early. Keras would wrap an `Exception`."""


class Pass(NamedTuple):
    watched: tuple[keras.Layer, ...]
    stop_at: tuple[keras.Layer, ...] = ()  # The model runs until one of these is called.
    batch_statistics: bool = False  # Whether the watched layers normalize as in training.
    outputs: bool = False  # Whether to measure their outputs after their inputs.
    skip_calls: bool = False  # Whether nothing reads their outputs, so that they need not run.


class Survey(NamedTuple):
    """What one batch showed about a model."""

    order: list[keras.Layer]  # The norms that it reached, by their first call.
    problems: dict[keras.Layer, str]  # Why some of them cannot be measured.
    calls: Counter[keras.Layer]  # How often each layer ran.
    forces_training: bool  # Whether a layer got `training=True` up to the last call of a norm.


@contextlib.contextmanager
def isolated(state: Iterable[tuple[keras.Variable, Tensor]]) -> Iterator[None]:
    """A context in which variables have the values of `state`, and calls leave nothing behind."""
    with keras.StatelessScope(list(state)), backends.current().without_gradients(), unreplicated():
        yield


def watch(plan: Pass, run: Callable[[], object]) -> Measured:
    """The measurements of the calls that `run` makes."""
    measured: Measured = {norm: [] for norm in plan.watched}

    def measure(norm: keras.Layer, call: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Any:
        if norm not in measured:
            raise Finished
        given = bind(call, args, kwargs)
        if plan.batch_statistics:  # Also for a frozen layer.
            with (
                replaced(norm, compat.TRAINABLE_FLAG, True),
                replaced(norm, "freeze_statistics", False),
            ):
                outputs = call(**given | {"training": True})
        else:
            outputs = given["inputs"] if plan.skip_calls else call(**given)
        sides = [given["inputs"], outputs] if plan.outputs else [given["inputs"]]
        mask, reduced = norm_mask(norm, given), reduced_axes(norm)
        measured[norm].append([moments.measure(side, mask, reduced) for side in sides])
        return outputs

    with intercept(plan.watched + plan.stop_at, measure), contextlib.suppress(Finished):
        run()
    return measured


def accumulate(totals: Totals, measured: Measured) -> None:
    for norm, calls in measured.items():
        for sides in calls:
            new = [Moments.of(side) for side in sides]
            totals[norm] = list(map(Moments.pooled, totals[norm], new)) if norm in totals else new


class Measurer:
    """Runs the whole of `model` as `predict` does.

    Attributes:
        saw_repeat: Whether `measure` has seen a layer called more than once for a batch.
    """

    def __init__(self, model: keras.Layer) -> None:
        self.model, self.saw_repeat = model, False
        self._compiled: dict[Pass, Callable[..., Any]] = {}

    def _inside(self, kind: type) -> set[keras.Layer]:
        holders = [layer for layer in layer_paths(self.model) if isinstance(layer, kind)]
        return {layer for holder in holders for layer in layer_paths(holder)}

    def survey(self, norms: Sequence[keras.Layer], x: Any) -> Survey:
        """Run one batch, and note how it reaches `norms`."""
        wanted, recurrent = set(norms), self._inside(keras.layers.RNN)
        calls, problems = Counter[keras.Layer](), {}
        seen_training = forces_training = seen_state = False

        def note(layer: keras.Layer, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            nonlocal seen_training, forces_training, seen_state
            calls[layer] += 1
            seen_training |= kwargs.get("training") is True
            seen_state |= isinstance(layer, keras.layers.RNN) and layer.stateful
            outputs = call(*args, **kwargs)
            if layer in wanted:
                forces_training = seen_training
                try:
                    ops.convert_to_numpy(outputs)
                except Exception:  # Each backend has its own error for a value that is only traced.
                    problems[layer] = "it runs inside a traced loop, map or checkpoint"
                if seen_state:  # `predict` carries the state from one batch to the next.
                    problems[layer] = "it runs after a stateful recurrent layer"
                if layer in recurrent:  # Keras traces a cell, or runs its first step twice.
                    problems[layer] = "it is inside a recurrent cell"
            return outputs

        with isolated([]), intercept(layer_paths(self.model), note):
            prediction.run(self.model, x)
        return Survey([k for k in calls if k in wanted], problems, calls, forces_training)

    def _forward(self, plan: Pass, values: Sequence[Tensor], x: Any) -> list[Any]:
        with isolated(zip(self.model.variables, values, strict=True)):
            return list(watch(plan, lambda: prediction.run(self.model, x)).values())

    def _compiles(self, plan: Pass) -> bool:
        if not self._inside(keras.layers.TimeDistributed).isdisjoint(plan.watched):
            return False  # A length that tracing leaves unknown would turn its loop into a map.
        traces = keras.backend.backend() != "jax" or getattr(self.model, "jit_compile", False)
        return traces and not getattr(self.model, "run_eagerly", False)

    def measure(
        self,
        plan: Pass,
        batches: Iterable[Any],
        length: int | None,
        trial: Mapping[int, Tensor] | None = None,
    ) -> Totals:
        """The moments of each watched layer that runs on `batches`, of which there are `length`.

        `trial` holds values to use in place of variables, by the variables' `id`.
        """
        forward: Callable[..., Any] = functools.partial(self._forward, plan)
        values = [(trial or {}).get(id(v), v.value) for v in self.model.variables]
        compile_from = 0 if (length or 0) > MOST_EAGER_BATCHES else MOST_EAGER_BATCHES
        totals: Totals = {}
        for index, x in enumerate(batches):
            if index == compile_from and self._compiles(plan):
                forward = self._compiled.setdefault(plan, backends.current().compile(forward))
            measured = dict(zip(plan.watched, forward(values, x), strict=True))
            self.saw_repeat |= any(len(calls) > 1 for calls in measured.values())
            accumulate(totals, measured)
        return totals

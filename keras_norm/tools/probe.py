"""Measures what the norms of any model receive, and changes none of its variables."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_norm import backends
from keras_norm.models.calls import bind, intercept
from keras_norm.models.layers import layer_paths, reduced_axes
from keras_norm.ops.replicas import unreplicated
from keras_norm.tools import moments
from keras_norm.tools.data import without_targets
from keras_norm.tools.moments import Moments

_MOST_EAGER_BATCHES = 32  # Compiling a pass does not repay itself in fewer.


class _Finished(BaseException):
    """Ends a forward pass early. Keras would wrap an `Exception`."""


class Pass(NamedTuple):
    watched: tuple[keras.Layer, ...]
    stop_at: tuple[keras.Layer, ...] = ()  # The model runs until one of these is called.
    batch_statistics: bool = False  # Whether the watched layers normalize as in training.
    outputs: bool = False  # Whether to measure their outputs after their inputs.


class Probe:
    """Runs `model` as `predict` does.

    Attributes:
        saw_repeat: Whether some run called a watched layer more than once.
    """

    def __init__(self, model: keras.Layer) -> None:
        self.model, self.saw_repeat = model, False
        self._compiled: dict[Pass, Callable[..., Any]] = {}

    def _call(self, x: Any, layers: Iterable[keras.Layer], interceptor: Any, state: Any) -> None:
        with (
            keras.StatelessScope(state),
            backends.current().without_gradients(),
            unreplicated(),
            intercept(layers, interceptor),
            contextlib.suppress(_Finished),
        ):
            self.model(without_targets(x, self.model), training=False)

    def _inside(self, kind: type) -> set[keras.Layer]:
        holders = [layer for layer in layer_paths(self.model) if isinstance(layer, kind)]
        return {layer for holder in holders for layer in layer_paths(holder)}

    def order(self, norms: Sequence[keras.Layer], x: Any) -> dict[keras.Layer, str | None]:
        """The norms that batch `x` reaches, in order, each with any reason not to measure it."""
        found: dict[keras.Layer, str | None] = {}
        recurrent = self._inside(keras.layers.RNN)

        def note(norm: keras.Layer, call: Any, *args: Any, **kwargs: Any) -> Any:
            self.saw_repeat |= norm in found
            # Keras traces a cell, or runs its first step twice.
            found[norm] = "it is inside a recurrent cell" if norm in recurrent else None
            outputs = call(*args, **kwargs)
            try:
                ops.convert_to_numpy(outputs)
            except Exception:  # Each backend has its own error for a value that is only traced.
                found[norm] = found[norm] or "it runs inside a traced loop, map or checkpoint"
            return outputs

        self._call(x, norms, note, None)
        return found

    def _forward(self, plan: Pass, values: Sequence[Any], x: Any) -> list[list[Any]]:
        """For each watched layer, the measurements of each of its calls."""
        measured: dict[keras.Layer, list[Any]] = {norm: [] for norm in plan.watched}

        def watch(norm: keras.Layer, call: Any, *args: Any, **kwargs: Any) -> Any:
            if norm not in measured:
                raise _Finished
            given = bind(call, args, kwargs)
            if plan.batch_statistics:
                given["training"] = True
            outputs = call(**given)
            sides = [given["inputs"], outputs] if plan.outputs else [given["inputs"]]
            reduced = reduced_axes(norm)
            self.saw_repeat |= len(measured[norm]) > 0
            measured[norm].append([moments.measure(t, given.get("mask"), reduced) for t in sides])
            return outputs

        state = list(zip(self.model.variables, values, strict=True))
        self._call(x, plan.watched + plan.stop_at, watch, state)
        return list(measured.values())

    def _compiles(self, plan: Pass, length: int | None) -> bool:
        if length is not None and length <= _MOST_EAGER_BATCHES:
            return False
        if not self._inside(keras.layers.TimeDistributed).isdisjoint(plan.watched):
            return False  # A length that tracing leaves unknown would turn its loop into a map.
        traces = keras.backend.backend() != "jax" or getattr(self.model, "jit_compile", False)
        return traces and not getattr(self.model, "run_eagerly", False)

    def measure(
        self,
        plan: Pass,
        batches: Iterable[Any],
        length: int | None,
        trial: Mapping[int, Any] | None = None,
    ) -> dict[keras.Layer, list[Moments]]:
        """For each watched layer that ran, the moments of its inputs and perhaps its outputs.

        `trial` holds values to use in place of variables, by the variables' `id`.
        """
        function: Any = functools.partial(self._forward, plan)
        if self._compiles(plan, length):
            function = self._compiled.setdefault(plan, backends.current().compile(function))
        values = [(trial or {}).get(id(v), v.value) for v in self.model.variables]
        totals: dict[keras.Layer, list[Moments]] = {}
        for x in batches:
            for norm, calls in zip(plan.watched, function(values, x), strict=True):
                for sides in calls:
                    new = [Moments.of(side) for side in sides]
                    totals[norm] = (
                        list(map(Moments.pooled, totals[norm], new)) if norm in totals else new
                    )
        return totals


class Progress:
    """One progress bar over several passes. `batches` is the length of the last."""

    def __init__(self, batches: int | None, passes: int, verbose: int) -> None:
        self._bar = keras.utils.Progbar(batches and batches * passes, verbose=verbose)
        self._passes, self._done, self.batches = passes, 0, 0

    def over(self, batches: Iterable[Any]) -> Iterator[Any]:
        start = self._done
        for batch in batches:
            yield batch
            self._done += 1
            if self._bar.target is not None:  # Shared layers take more passes than planned.
                self._bar.target = max(self._bar.target, self._done)
            self._bar.update(self._done, finalize=False)
        self.batches = self._done - start
        if self._bar.target is None:
            self._bar.target = self.batches * self._passes

    def finish(self) -> None:
        self._bar.target = self._done
        self._bar.update(self._done, finalize=True)

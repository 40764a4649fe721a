"""The compiled step that adds a batch's gradients to the sums, and the loop around it."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_norm import axes, backends
from keras_norm.fisher import capture, independence, noise, outputs, sites
from keras_norm.fisher.blocks import Block, on_host, second_moment
from keras_norm.fisher.scores import FAULTS, Score
from keras_norm.maths import Tensor, working_dtype
from keras_norm.models.layers import layer_paths

_PASSES_BETWEEN_FLUSHES = 256  # Longer float32 sums would lose digits.


class Settings(NamedTuple):
    likelihoods: Any
    mode: str
    approx: str
    max_passes: int


class _Sums(NamedTuple):
    moments: list[Tensor]
    faults: Tensor  # How often each of `FAULTS` occurred.
    leaks: Tensor  # For each layer, the gradient in the rows of examples that were switched off.
    outside: Tensor  # For each layer, the gradient that reached its weights outside its calls.


def _examples(x: Any) -> int:
    return next(int(ops.shape(leaf)[0]) for leaf in keras.tree.flatten(x) if leaf is not None)


class Accumulator:
    """Turns batches into blocks. It compiles once, and reads the model's weights on each use."""

    def __init__(
        self, model: keras.Layer, layers: dict[str, keras.Layer], settings: Settings
    ) -> None:
        self.layers, self.settings = layers, settings
        self._everything = list(layer_paths(model))
        self._variables = list(model.variables)
        self._independent = False  # Whether a batch has shown that examples do not mix.
        self._repeatable = False  # Whether one has shown that the model draws no random numbers.
        eager = getattr(model, "run_eagerly", False)
        self._step = self._add if eager else backends.current().compile(self._add)

    def _surrogate(
        self, scores: Sequence[Score], keys: Tensor, active: Tensor, column: Tensor
    ) -> Tensor:
        """A number whose gradient by each output is that of the negative log-likelihood."""
        total = 0
        for stream, score in enumerate(scores):
            if self.settings.mode == "sampled":
                gradient = score.sampled(keys, stream)
            elif self.settings.mode == "exact":
                gradient, column = score.exact(column), column - score.size
            else:
                gradient = score.empirical()
            terms = ops.sum(score.values * gradient, axis=tuple(range(1, len(score.values.shape))))
            total = total + ops.sum(ops.cast(terms, "float32") * active)
        return total

    def _add(
        self,
        sums: _Sums,
        values: list[Tensor],
        batch: Any,
        keys: Tensor,
        active: Tensor,
        column: Any,
    ) -> tuple[_Sums, Tensor]:
        """One forward and one backward pass. Also returns how many columns "exact" has."""
        layers, examples = list(self.layers.values()), axes.static_shape(keys.shape)[0]
        state = list(zip(self._variables, map(ops.stop_gradient, values), strict=True))
        given = {id(variable): value for variable, value in state}
        weights = [list(sites.weights_of(layer).values()) for layer in layers]

        def objective(probes: list[capture.Probes], shared: Any, messenger: Tensor) -> Tensor:
            in_use[:] = probes
            for own, zeros in zip(weights, shared, strict=True):
                for variable, zero in zip(own, zeros, strict=True):
                    variable.assign(given[id(variable)] + zero)
            found = outputs.run(self._everything, self.settings.likelihoods, batch)
            scores = [Score(output, examples) for output in found]
            surrogate = self._surrogate(scores, keys, active, column)
            # Only gradients come back, so the other results travel as one.
            return surrogate + ops.sum(messenger * _report(scores))

        probes = [capture.zero_probes(layer, ops.shape(keys)[0]) for layer in layers]
        shared = [[ops.zeros(v.shape, v.dtype) for v in own] for own in weights]
        messenger = ops.zeros((len(FAULTS) + 1,), "float32")
        with capture.probing(self._everything, layers, state) as in_use:
            gradients, outside, report = backends.current().gradients(
                objective, probes, shared, messenger
            )
        rows = [_rows(own) for own in gradients]
        added = [second_moment(matrix, self.settings.approx) for matrix in rows]
        sizes = ops.stack([ops.cast(ops.sum(ops.abs(m), axis=1), "float32") for m in rows])
        return _Sums(
            [old + new for old, new in zip(sums.moments, added, strict=True)],
            sums.faults + report[:-1],
            sums.leaks + ops.sum(sizes * (1 - active), axis=1),
            sums.outside + ops.stack([sum(map(_size, own)) for own in outside]),
        ), report[-1]

    @functools.cached_property
    def _zeros(self) -> _Sums:
        rank = 1 if self.settings.approx == "diagonal" else 2
        moments = [
            np.zeros((sites.size_of(layer),) * rank, working_dtype(layer.compute_dtype))
            for layer in self.layers.values()
        ]
        counters = (np.zeros(n, "float32") for n in (len(FAULTS), len(moments), len(moments)))
        return _Sums([*map(ops.convert_to_tensor, moments)], *map(ops.convert_to_tensor, counters))

    def _checked_moments(self, sums: _Sums) -> list[np.ndarray]:
        for message, count in zip(FAULTS.values(), on_host("faults", sums.faults), strict=True):
            if count:
                raise ValueError(message)
        moments = [on_host("sums", moment) for moment in sums.moments]
        leaks, outside = on_host("leaks", sums.leaks), on_host("outside", sums.outside)
        for name, moment, leak, used in zip(self.layers, moments, leaks, outside, strict=True):
            if not np.isfinite(moment).all():
                raise ValueError(
                    f"The gradients of layer '{name}' are not finite. Look for NaN and inf in `x`, "
                    "`y` and the model's weights, and for overflow in float16."
                )
            if leak:
                raise ValueError(
                    f"One example's output depends on another example's row of layer '{name}'. "
                    "Either a later layer mixes the examples, or axis 0 of its input is not the "
                    "batch. In that case, leave it out with `layers`."
                )
            if used:
                raise ValueError(
                    f"The model uses the weights of layer '{name}' outside that layer's call, "
                    "which its block would miss. Leave it out with `layers`."
                )
        return moments

    def _checked_passes(self, passes: int) -> int:
        if passes > self.settings.max_passes:
            raise ValueError(
                f"The model has {passes} outputs for each example, and each takes a pass: more "
                f'than `max_passes={self.settings.max_passes}`. Use mode="sampled", or raise '
                "`max_passes`. Received: mode='exact'"
            )
        return passes

    def _parts(self, examples: int) -> list[np.ndarray]:
        """Which examples each pass counts. The first batch goes in halves, to show any leaks."""
        first_half = (np.arange(examples) < examples // 2).astype("float32")
        parts = [np.ones_like(first_half)] if self._independent else [first_half, 1 - first_half]
        return [part for part in parts if part.any()]

    def __call__(self, batches: Iterable[Any], seed: int, start: int) -> dict[str, Block]:
        """The blocks of `batches`. For the sampled labels, the first example is number `start`."""
        values = [ops.convert_to_tensor(variable.value) for variable in self._variables]
        sums = zeros = self._zeros
        totals: list[Any] = [0.0] * len(self.layers)
        count = unflushed = 0

        def flush() -> list[Any]:
            return [a + b for a, b in zip(totals, self._checked_moments(sums), strict=True)]

        for batch in batches:
            examples = _examples(batch[0])
            keys = ops.convert_to_tensor(noise.example_keys(seed, start + count, examples))
            for active in self._parts(examples):
                column, passes = 0, 1
                while column < passes:
                    small = (ops.convert_to_tensor(a) for a in (active, np.int32(column)))
                    sums, columns = self._step(sums, values, tuple(batch), keys, *small)
                    if column == 0 and self.settings.mode == "exact":
                        passes = self._checked_passes(int(columns))
                    column, unflushed = column + 1, unflushed + 1
                    if unflushed == _PASSES_BETWEEN_FLUSHES:
                        totals, sums, unflushed = flush(), zeros, 0
            if not self._repeatable or (examples > 1 and not self._independent):
                totals, sums = flush(), zeros
                independence.check(self._everything, self.settings.likelihoods, batch[0], examples)
                self._repeatable, self._independent = True, examples > 1
            count += examples
        if not count:
            raise ValueError("Argument `x` must hold at least one example. Received: none")
        return {
            name: Block(total / count, sites.shapes_of(layer), count, sites.is_paired(layer))
            for (name, layer), total in zip(self.layers.items(), flush(), strict=True)
        }


def _size(gradient: Tensor) -> Tensor:
    return ops.sum(ops.abs(ops.cast(gradient, "float32")))


def _rows(gradients: capture.Probes) -> Tensor:
    """A matrix with a row for each example: gamma's entries, then beta's."""
    parts = [gradients[name] for name in ("gamma", "beta") if name in gradients]
    return ops.concatenate([ops.reshape(g, (-1, int(np.prod(g.shape[1:])))) for g in parts], axis=1)


def _report(scores: Sequence[Score]) -> Tensor:
    """A count for each of `FAULTS`, and then the number of outputs of each example."""
    numbers = [
        sum(ops.cast(score.faults[name], "int32") for score in scores if name in score.faults)
        for name in FAULTS
    ]
    numbers.append(sum(score.size for score in scores))
    return ops.cast(ops.stack([ops.convert_to_tensor(n, "int32") for n in numbers]), "float32")

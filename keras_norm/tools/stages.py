"""Cuts a model's graph into stages, each of which ends where some norms can be measured."""

import graphlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import keras
from keras import tree

from keras_norm.maths import Tensor
from keras_norm.models import compat, prediction
from keras_norm.models.calls import replaced
from keras_norm.models.graph import Call, Graph
from keras_norm.models.layers import layer_paths, overrides
from keras_norm.tools.measurement import Finished, Survey

BATCH = 0
"""The number of the value that holds the batch itself. Each tensor of the graph has another."""


def has_graph(model: keras.Operation) -> bool:
    """Whether calling `model` only runs its graph."""
    function = compat.functional_of(model) if isinstance(model, keras.Sequential) else model
    is_model = isinstance(model, keras.Layer) and isinstance(function, keras.Function)
    return is_model and not overrides(model, "call", "__call__", "compute_mask")


@dataclass(eq=False)
class Step:
    """One call in a graph whose nested models have been opened up.

    A step that `enters` a model only makes that model's own inputs, with Keras's checks and casts.
    The first step enters the outermost model, and has no `call`.
    """

    operation: keras.Operation
    call: Call | None
    reads: dict[int, int]  # The number of each symbolic tensor's value, by the tensor's `id`.
    writes: list[int]
    enters: keras.Function | None

    def _call(self, read: Callable[[int], Any]) -> Any:
        if self.call is None:
            return prediction.run(self.operation, read(BATCH))
        args, kwargs = tree.map_structure(
            lambda item: read(self.reads[id(item)]) if id(item) in self.reads else item,
            (self.call.args, self.call.kwargs),
        )
        if "training" in kwargs:  # Older Keras stores a layer's default here, and overrides it.
            kwargs["training"] = False
        return self.operation(*args, **kwargs)

    def run(self, read: Callable[[int], Any]) -> dict[int, Tensor]:
        """The values that this step writes, from a function that gives those that it reads."""

        def stop(inputs: Any, *_: Any, **__: Any) -> NoReturn:
            raise Finished(inputs)

        if self.enters is None:
            return dict(zip(self.writes, tree.flatten(self._call(read)), strict=True))
        try:
            with replaced(self.enters, compat.RUN_GRAPH, stop):
                self._call(read)
        except Finished as finished:
            return dict(zip(self.writes, tree.flatten(finished.args[0]), strict=True))
        raise ValueError(f"The model '{self.operation.name}' does not run for every batch.")


class Stage(NamedTuple):
    steps: list[Step]  # They need no statistics but those of earlier stages.
    norms: tuple[keras.Layer, ...]  # All that these receive is known after `steps`.
    norm_steps: list[Step]  # The steps that call them.
    expired: list[int]  # The values that no later stage reads.


def _steps(model: keras.Layer, norms: set[keras.Layer]) -> list[Step]:
    steps, numbers = [], itertools.count(BATCH + 1)

    def add(operation: keras.Operation, call: Call | None, reads: dict[int, int]) -> list[int]:
        """Append the steps of one call, and return the numbers of its outputs."""
        opens = has_graph(operation) and not norms.isdisjoint(layer_paths(operation))
        if call is not None and not opens:
            steps.append(Step(operation, call, reads, [next(numbers) for _ in call.outputs], None))
            return steps[-1].writes
        graph = Graph(operation)
        known = {id(tensor): next(numbers) for tensor in graph.function.inputs}
        steps.append(Step(operation, call, reads, list(known.values()), graph.function))
        for inner in graph.calls:
            given = map(id, tree.flatten((inner.args, inner.kwargs)))
            outputs = add(inner.operation, inner, {i: known[i] for i in given if i in known})
            known.update(zip(map(id, inner.outputs), outputs, strict=True))
        return [known[id(tensor)] for tensor in graph.function.outputs]

    add(model, None, {})
    return steps


def _as_surveyed(norm: keras.Layer, steps: Sequence[Step], survey: Survey) -> bool:
    """Whether `steps` make all calls of `norm`, and none of them feeds it its own output."""
    uses = Counter(step.operation for step in steps)
    # A `TimeDistributed` calls its layer for each time step, but not on an earlier result.
    units = {k.layer if isinstance(k, keras.layers.TimeDistributed) else k for k in uses}
    return (
        all(survey.calls[layer] == count for layer, count in uses.items())
        and survey.calls[norm] == sum(survey.calls[unit] for unit in units)
        and (len(units) == 1 or norm in units)
    )


def _rounds(needs: dict[Any, list[Any]]) -> Iterator[tuple[list[Step], list[keras.Layer]]]:
    """In turn, all steps that can run, and then all norms that can be measured."""
    sorter = graphlib.TopologicalSorter(needs)
    sorter.prepare()
    while sorter.is_active():
        steps, norms = list[Step](), list[keras.Layer]()
        while ready := sorter.get_ready():
            norms += [node for node in ready if not isinstance(node, Step)]
            runnable = [node for node in ready if isinstance(node, Step)]
            steps += runnable
            sorter.done(*runnable)
        yield steps, norms
        sorter.done(*norms)


def plan(model: keras.Layer, survey: Survey) -> list[Stage] | None:
    """The stages for the surveyed norms, or None if the graph does not show what feeds each."""
    if not has_graph(model) or survey.forces_training or survey.calls[model] != 1:
        return None
    places = {norm: place for place, norm in enumerate(survey.order)}
    steps = _steps(model, set(places))
    writers = {number: step for step in steps for number in step.writes}
    needs: dict[Any, list[Any]] = defaultdict(list)  # What each step and each norm waits for.
    callers: dict[keras.Layer, list[Step]] = {norm: [] for norm in places}
    for step in steps:
        is_layer = isinstance(step.operation, keras.Layer) and step.enters is None
        inside = layer_paths(step.operation) if is_layer else ()
        norms = sorted(places.keys() & inside, key=places.__getitem__)
        sources = [writers[number] for number in step.reads.values()]
        needs[step] = [*sources, *norms]
        for place, norm in enumerate(norms):
            needs[norm] += [*sources, *norms[:place][-1:]]
            callers[norm].append(step)
    if not all(_as_surveyed(norm, callers[norm], survey) for norm in places):
        return None
    needed, pending = {}, list(places)
    while pending:  # What comes after the last norms need not run.
        if (node := pending.pop()) not in needed:
            needed[node] = needs[node]
            pending += needs[node]
    try:
        rounds = list(_rounds(needed))
    except graphlib.CycleError:  # A shared norm feeds itself.
        return None
    stages, last_reader = list[Stage](), dict[int, Stage]()
    for runnable, norms in rounds:
        norm_steps = list(dict.fromkeys(step for norm in norms for step in callers[norm]))
        stages.append(Stage(runnable, tuple(norms), norm_steps, []))
        written = [number for step in runnable for number in step.writes]
        read = [number for step in runnable + norm_steps for number in step.reads.values()]
        last_reader |= dict.fromkeys(written + read, stages[-1])
    for number, stage in last_reader.items():
        stage.expired.append(number)
    return stages

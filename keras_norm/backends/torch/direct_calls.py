"""Skips the work around a layer's call, Keras's and ours, where that work would change nothing.

Eager PyTorch pays for it on every step. Behind a convolution that has emptied the caches, it takes
as long as normalizing a million values.
"""

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from operator import is_
from typing import Any, NamedTuple

import keras
import torch
from torch import Tensor

from keras_norm.backends import keras_compat
from keras_norm.backends.torch import autograd, compat, execution, native

_is_compiling = torch.compiler.is_compiling


class _Repeat(NamedTuple):
    """A call that was one planned step on its tensors and the layer's variables, and no more."""

    settings: Sequence[Any]
    circumstances: list[Any]
    plan: execution.Plan
    variables: list[keras.Variable]
    positions: list[int]  # Of the step's arguments, among the variables' values and the tensors.


class _Log(threading.local):
    steps: list[tuple[execution.Plan, list[Tensor], Tensor]] | None = None


_log = _Log()
_repeats: weakref.WeakKeyDictionary[keras.Layer, _Repeat] = weakref.WeakKeyDictionary()


def values(variables: Iterable[keras.Variable]) -> list[Tensor]:
    """The `value` of variables that are never autocast."""
    if _is_compiling() or keras_compat.redirects_variables():
        return [variable.value for variable in variables]
    return keras_compat.own_values(variables)


def run_plan(plan: execution.Plan, arguments: list[Tensor]) -> Sequence[Tensor]:
    """The results of a forward step under autograd. With a rate they may end after `y`."""
    step, inputs = plan.step, len(plan.step.inputs)
    if plan.implementation == "native":
        named = dict(zip(step.inputs, arguments, strict=False))
        state = dict(zip(step.state, arguments[inputs:], strict=True))
        results: Any = list(native.run(step, named, state).values())
    elif plan.implementation != "portable" and plan.kept and torch.is_grad_enabled():
        results = autograd.record((plan, arguments[inputs:]), *arguments[:inputs])
        results = results if step.rate is None else (results,)
    else:
        results = plan.execute(arguments)
    if _log.steps is not None:
        _log.steps.append((plan, arguments, results[0]))
    return results  # type: ignore[no-any-return]


def _suits_input_spec(spec: keras.InputSpec | None, x: Tensor) -> bool:
    if spec is None or x.ndim != spec.ndim:
        return False
    return all(x.shape[axis] == length for axis, length in spec.axes.items())


def _call_and_note(
    layer: keras.Layer, tensors: list[Tensor], keywords: dict[str, Any], settings: Sequence[Any]
) -> Tensor:
    outer, _log.steps = _log.steps, []
    try:
        y, steps = layer.call(tensors[0], **keywords), _log.steps
    finally:
        _log.steps = outer
    if not (settings and len(steps) == 1 and steps[0][2] is y):
        return y
    (plan, arguments, _), everything = steps[0], layer.variables
    owners = dict(zip(map(id, keras_compat.own_values(everything)), everything, strict=True))
    variables = [owners[id(tensor)] for tensor in arguments if id(tensor) in owners]
    known = keras_compat.own_values(variables) + tensors
    places = {id(tensor): position for position, tensor in enumerate(known)}
    updates_elsewhere = plan.step.rate is None and not plan.step.operation.elementwise
    if not updates_elsewhere and sorted(map(id, arguments)) == sorted(places):
        positions = [places[id(tensor)] for tensor in arguments]
        _repeats[layer] = _Repeat(
            settings, _circumstances(known, keywords), plan, variables, positions
        )
    return y


def _circumstances(tensors: list[Tensor], keywords: dict[str, Any]) -> list[Any]:
    return [keywords.get("training"), torch.get_num_threads(), *compat.kinds_of(tensors)]


def call(
    layer: keras.Layer,
    settings_of: Callable[[keras.Layer], Sequence[Any]],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Tensor | None:
    """`layer(*args, **kwargs)`, or None if the call must go through Keras."""
    if _is_compiling() or len(args) != 1 or compat.is_hooked(layer):
        return None
    tensors = [args[0]]
    for name, value in kwargs.items():
        if name == "residual" and value is not None:
            tensors.append(value)
        elif name != "training" and value is not None:
            return None
    for tensor in tensors:
        if type(tensor) is not Tensor or keras_compat.has_attached_mask(tensor):
            return None
    if (keywords := keras_compat.resolved_keywords(layer, kwargs)) is None:
        return None
    if compat.is_watched() or keras_compat.redirects_variables() or "call" in layer.__dict__:
        return None
    settings, repeat = settings_of(layer), _repeats.get(layer)
    if repeat is not None and settings and all(map(is_, settings, repeat.settings)):
        known = keras_compat.own_values(repeat.variables) + tensors
        if _circumstances(known, keywords) == repeat.circumstances:
            return run_plan(repeat.plan, [known[position] for position in repeat.positions])[0]
    if not _suits_input_spec(layer.input_spec, args[0]):
        return None
    return _call_and_note(layer, tensors, keywords, settings)

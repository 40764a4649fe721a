"""Skips the work around a layer's call, Keras's and ours, where that work would change nothing.

Eager PyTorch pays for it on every step. Behind a convolution that has emptied the caches, it takes
as long as normalizing a million values.
"""

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from operator import is_, itemgetter
from typing import Any, NamedTuple

import keras
import torch
from torch import Tensor

from keras_norm.backends import keras_compat
from keras_norm.backends.keras_compat import ATTACHED_MASK
from keras_norm.backends.torch import autograd, compat, execution, native

_is_compiling = torch.compiler.is_compiling


class _Repeat(NamedTuple):
    """A call that was one planned step on its tensors and the layer's variables, and no more."""

    circumstances: tuple[Any, ...]
    names: Sequence[str]
    settings: Sequence[Any]  # The layer's attributes of those names.
    variables: list[keras.Variable]
    memory: list[Any]  # Of their values. It is the quickest test that they are the same.
    aliases: list[Tensor]  # Keep any other tensor from getting one of their addresses.
    plan: execution.Plan
    arrange: Callable[[list[Tensor]], Sequence[Tensor]]  # From values and tensors to arguments.


class _Log(threading.local):
    steps: list[tuple[execution.Plan, Sequence[Tensor], Tensor]] | None = None


_log = _Log()
_repeats: weakref.WeakKeyDictionary[keras.Layer, _Repeat] = weakref.WeakKeyDictionary()


def values(variables: Iterable[keras.Variable]) -> list[Tensor]:
    """The `value` of variables that are never autocast."""
    if _is_compiling() or keras_compat.redirects_variables():
        return [variable.value for variable in variables]
    return keras_compat.own_values(variables)


def run_plan(plan: execution.Plan, arguments: Sequence[Tensor]) -> Sequence[Tensor]:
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
    layer: keras.Layer,
    tensors: list[Tensor],
    keywords: dict[str, Any],
    names: Sequence[str],
    circumstances: tuple[Any, ...],
) -> Tensor:
    outer, _log.steps = _log.steps, []
    try:
        y, steps = layer.call(tensors[0], **keywords), _log.steps
    finally:
        _log.steps = outer
    if not (names and len(steps) == 1 and steps[0][2] is y):
        return y
    (plan, arguments, _), everything = steps[0], layer.variables
    owners = dict(zip(map(id, keras_compat.own_values(everything)), everything, strict=True))
    variables = [owners[id(tensor)] for tensor in arguments if id(tensor) in owners]
    own = keras_compat.own_values(variables)
    places = {id(tensor): position for position, tensor in enumerate(own + tensors)}
    updates_elsewhere = plan.step.rate is None and not plan.step.operation.elementwise
    if updates_elsewhere or sorted(map(id, arguments)) != sorted(places):
        return y
    memory = compat.memory_of(own) if all(map(compat.is_plain, own)) else None
    if memory and all(memory):  # Tensors on the meta device all have the address 0.
        _repeats[layer] = _Repeat(
            circumstances,
            names,
            list(map(layer.__dict__.get, names)),
            variables,
            memory,
            [value.detach() for value in own],
            plan,
            itemgetter(*[places[id(tensor)] for tensor in arguments]),
        )
    return y


def call(
    layer: keras.Layer,
    names_of_settings: Callable[[keras.Layer], Sequence[str]],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Tensor | None:
    """`layer(*args, **kwargs)`, or None if the call must go through Keras.

    With cold caches each Python function costs microseconds, comprehensions included.
    """
    if _is_compiling() or len(args) != 1 or compat.is_hooked(layer) or compat.is_watched():
        return None
    tensors = [args[0]]
    for name, value in kwargs.items():
        if name == "residual" and value is not None:
            tensors.append(value)
        elif name != "training" and value is not None:
            return None
    for tensor in tensors:
        if type(tensor) is not Tensor or tensor.is_nested:
            return None
        if getattr(tensor, ATTACHED_MASK, None) is not None:
            return None
    if (keywords := keras_compat.resolved_keywords(layer, kwargs)) is None:
        return None
    circumstances = keywords.get("training"), torch.get_num_threads(), *map(compat.kind_of, tensors)
    if (repeat := _repeats.get(layer)) is not None and circumstances == repeat.circumstances:
        own = list(map(keras_compat.own_value, repeat.variables))
        unchanged = all(map(is_, map(layer.__dict__.get, repeat.names), repeat.settings))
        if unchanged and compat.memory_of(own) == repeat.memory:
            return run_plan(repeat.plan, repeat.arrange(own + tensors))[0]
    if not _suits_input_spec(layer.input_spec, args[0]):
        return None
    return _call_and_note(layer, tensors, keywords, names_of_settings(layer), circumstances)

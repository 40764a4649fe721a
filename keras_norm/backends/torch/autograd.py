"""Joins the backward steps to autograd."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from keras_norm.backends.torch import compat, execution
from keras_norm.maths import Tensors
from keras_norm.maths.operations import Normalize, Step


def differentiable_gradients(step: Step, known: Tensors) -> Tensors:
    """Recomputed from the inputs: saved statistics would make higher orders silently wrong."""
    # Aliases, so that an input that was computed from another is not counted twice.
    inputs = {name: known[name].view_as(known[name]) for name in step.inputs}
    varied = {f"d{name}": tensor for name, tensor in inputs.items() if tensor.requires_grad}
    if not varied:
        return {}
    y = step.operation.forward(**inputs)["y"]
    gradients = torch.autograd.grad(y, list(varied.values()), known["dy"], create_graph=True)
    return dict(zip(varied, gradients, strict=True))


def unchanging(tensor: Tensor) -> Tensor:
    """Moving statistics may be assigned in place before the backward pass."""
    is_state = type(tensor) is torch.nn.Parameter and not tensor.requires_grad
    return tensor.clone() if is_state else tensor


def kept(step: Step, positions: Sequence[int], results: Any, inputs: Any) -> list[Tensor]:
    """The tensors to save for the backward step."""
    tensors = list(map((*results, *inputs).__getitem__, positions))
    return list(map(unchanging, tensors)) if type(step.operation) is Normalize else tensors


def gradients(
    forward: Step, backward: Step, arguments: Sequence[Tensor], execute: Callable[[], Any]
) -> list[Tensor | None]:
    """One for each input of `forward`. `execute` gives the first-order results of `backward`."""
    if arguments[0] is None:
        return [None] * len(forward.inputs)
    if torch.is_grad_enabled():
        known = dict(zip(backward.arguments, arguments, strict=True))
        found = differentiable_gradients(backward, known)
    else:
        results = execute()
        if len(results) == len(forward.inputs):
            return results  # type: ignore[no-any-return]
        found = dict(zip(backward.results, results, strict=True))
    found.setdefault("dresidual", arguments[0])
    return [found.get("d" + name) for name in forward.inputs]


def _first_order(
    plan: execution.Plan, memory: list[Any] | None, arguments: Sequence[Tensor]
) -> Sequence[Tensor]:
    """The results of the backward step. `memory` is that of its tensors when they were saved."""
    if compat.is_differentiated():
        return plan.backward.by_formula(*arguments)
    # A hook or a move to another device may have replaced them since.
    same = memory is not None and compat.memory_of(arguments[1:]) == memory
    plans = plan.backward_plans if same else {}
    kind = compat.has_dispatch_mode(), compat.kind_of(arguments[0])
    if (found := plans.get(kind)) is None:
        found = plans[kind] = execution.plan(plan.backward, arguments, plan.implementation)
    return found.execute(arguments)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, job: tuple[execution.Plan, Sequence[Tensor]], *inputs: Tensor) -> Any:
        plan, state = job
        results = plan.execute((*inputs, *state))
        tensors = kept(plan.step, plan.kept, results, inputs)
        context.save_for_backward(*tensors)
        context.noted = plan, compat.memory_of(tensors)
        if plan.step.rate is not None:  # Nobody else needs the statistics.
            return results[0]
        context.mark_non_differentiable(*results[1:])
        context.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(context: Any, dy: Tensor, *_: Tensor) -> Any:
        (plan, memory), arguments = context.noted, (dy, *context.saved_tensors)
        execute = functools.partial(_first_order, plan, memory, arguments)
        return None, *gradients(plan.step, plan.backward, arguments, execute)


record = compat.direct_apply(_Function)
"""`record((plan, state), *inputs)` gives the results of the plan's step, or with a rate just y."""

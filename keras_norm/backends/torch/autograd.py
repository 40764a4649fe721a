"""Joins the backward steps to autograd."""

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


def save(context: Any, step: Step, kept: Sequence[int], results: Any, inputs: Any) -> None:
    everything = *results, *inputs
    tensors = [everything[position] for position in kept]
    if type(step.operation) is Normalize:
        tensors = list(map(unchanging, tensors))
    context.save_for_backward(*tensors)
    context.mark_non_differentiable(*results[1:])
    context.set_materialize_grads(False)


def gradients(
    forward: Step, backward: Step, arguments: Sequence[Tensor], execute: Callable[[], Any]
) -> list[Tensor | None]:
    """One for each input of `forward`. `execute` gives the first-order results of `backward`."""
    if arguments[0] is None:
        return [None] * len(forward.inputs)
    if torch.is_grad_enabled():
        found = differentiable_gradients(
            backward, dict(zip(backward.arguments, arguments, strict=True))
        )
    else:
        found = dict(zip(backward.results, execute(), strict=True))
    found.setdefault("dresidual", arguments[0])
    return [found.get("d" + name) for name in forward.inputs]


class Function(torch.autograd.Function):
    """`apply((plan, state), *inputs)` gives the results of the plan's step."""

    @staticmethod
    def forward(context: Any, job: tuple[execution.Plan, list[Tensor]], *inputs: Tensor) -> Any:
        plan, state = job
        context.plan, results = plan, plan.execute((*inputs, *state))
        save(context, plan.step, plan.kept, results, inputs)
        return tuple(results)

    @staticmethod
    def backward(context: Any, dy: Tensor, *_: Tensor) -> Any:
        plan, arguments = context.plan, (dy, *context.saved_tensors)

        def execute() -> Sequence[Tensor]:
            if compat.is_differentiated():
                return plan.backward.by_formula(*arguments)
            return execution.plan(plan.backward, arguments, plan.implementation).execute(arguments)

        return None, *gradients(plan.step, plan.backward, arguments, execute)

"""PyTorch: the backward steps, joined to autograd and to `torch.compile`."""

import ast
import functools
from collections.abc import Sequence
from typing import Any

import torch

from keras_norm.backends import operations
from keras_norm.backends.operations import Operation, Step
from keras_norm.backends.torch_calls import (
    by_kernel,
    by_torch,
    in_host_memory,
    is_transformed,
    new_outputs,
)
from keras_norm.maths import Tensor


def _differentiable_gradients(
    operation: Operation, inputs: Sequence[Tensor], dy: Tensor
) -> list[Tensor]:
    """Recomputed from the inputs: saved statistics would make higher orders silently wrong."""
    # Aliases, so that an input that was computed from another is not counted twice.
    inputs = [t.view_as(t) for t in inputs]
    wanted = [t for t in inputs if t.requires_grad]
    gradients = iter(
        torch.autograd.grad(operation.forward(*inputs)[0], wanted, dy, create_graph=True)
    )
    return [next(gradients) if t.requires_grad else None for t in inputs]


def _is_state(tensor: Tensor) -> bool:
    return type(tensor) is torch.nn.Parameter and not tensor.requires_grad


def _save(context: Any, operation: Operation, saved: Sequence[Tensor], inputs: Any) -> None:
    context.operation = operation
    # Moving statistics may be assigned in place before the backward pass.
    context.save_for_backward(*saved, *[t.clone() if _is_state(t) else t for t in inputs])
    context.mark_non_differentiable(*saved)


def _gradients(context: Any, execute: Any, dy: Tensor) -> list[Tensor]:
    step, args = Step(context.operation, is_backward=True), (dy, *context.saved_tensors)
    inputs = step.inputs(args)
    if torch.is_grad_enabled():
        return _differentiable_gradients(context.operation, inputs, dy)
    gradients = execute(step, args)
    return [*gradients, *[None] * (len(inputs) - len(gradients))]


class Function(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, operation: Operation, execute: Any, *inputs: Tensor) -> Any:
        y, *saved = execute(Step(operation), inputs)
        context.execute = execute
        _save(context, operation, saved, inputs)
        return y, *saved

    @staticmethod
    def backward(context: Any, dy: Tensor, *_: Tensor) -> Any:
        execute = context.execute if in_host_memory([dy]) and not is_transformed() else by_torch
        return None, None, *_gradients(context, execute, dy)


# `torch.compile` takes a kernel as an operator, whose options must be plain values.


@functools.cache
def _step(name: str, fields: str, is_backward: bool) -> Step:
    return Step(getattr(operations, name)(*ast.literal_eval(fields)), is_backward)


@torch.library.custom_op("keras_norm::kernel", mutates_args=(), device_types="cpu")
def _operator(
    name: str, fields: str, is_backward: bool, args: list[torch.Tensor]
) -> list[torch.Tensor]:
    return list(by_kernel(_step(name, fields, is_backward), args))


def _spelled(value: Any) -> str:
    if isinstance(value, tuple):
        return "(" + "".join([f"{_spelled(part)}, " for part in value]) + ")"
    return repr(torch.fx.experimental.symbolic_shapes.guard_scalar(value))


def by_operator(step: Step, args: Sequence[Tensor]) -> Sequence[Tensor]:
    name, fields = type(step.operation).__name__, _spelled(tuple(step.operation.__dict__.values()))
    return _operator(name, fields, step.is_backward, list(args))  # type: ignore[no-any-return]


_operator.register_fake(lambda *call: new_outputs(_step(*call[:3]), call[3]))
_operator.register_autograd(
    lambda context, dys: (None, None, None, _gradients(context, by_operator, dys[0])),
    setup_context=lambda ctx, inputs, output: _save(
        ctx, _step(*inputs[:3]).operation, output[1:], inputs[3]
    ),
)

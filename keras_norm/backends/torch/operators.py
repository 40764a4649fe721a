"""What `torch.compile` must leave to run time, as custom operators."""

import ast
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from keras_norm.backends import recomputation
from keras_norm.backends.torch import autograd, compat, execution
from keras_norm.maths import operations
from keras_norm.maths.activations import Activation
from keras_norm.maths.operations import Step


def _spelled(value: Any) -> str:
    """An operator's options must be plain values, so a step travels as a Python literal."""
    if isinstance(value, tuple):
        return "(" + "".join([f"{_spelled(part)}, " for part in value]) + ")"
    return repr(value if isinstance(value, str) else compat.constant(value))


@functools.cache
def _parsed(spelling: str) -> tuple[Step, str]:
    name, options, inputs, is_backward, implementation = ast.literal_eval(spelling)
    options = {key: Activation(*v) if key == "activation" else v for key, v in options}
    return Step(getattr(operations, name)(**options), inputs, is_backward), implementation


@torch.library.custom_op("keras_norm::kernel", mutates_args=())
def _kernel(spelling: str, arguments: list[Tensor]) -> list[Tensor]:
    step, implementation = _parsed(spelling)
    # A compiled program holds real tensors, though a dispatch mode may watch its first run.
    usable = "closed_form" if compat.has_dispatch_mode() else implementation
    results = execution.plan(step, arguments, usable).execute(arguments)
    return [result.contiguous() for result in results]


@_kernel.register_fake
def _(spelling: str, arguments: list[Tensor]) -> list[Tensor]:
    step = _parsed(spelling)[0]
    specs = step.result_specs(dict(zip(step.arguments, arguments, strict=True)), torch.float32)
    return [arguments[0].new_empty(spec.shape, dtype=spec.dtype) for spec in specs]


def by_kernel(step: Step, arguments: Sequence[Tensor], implementation: str) -> list[Tensor]:
    name, options = type(step.operation).__name__, tuple(step.operation.__dict__.items())
    spelling = _spelled((name, options, step.inputs, step.is_backward, implementation))
    return _kernel(spelling, list(arguments))  # type: ignore[no-any-return]


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.step, ctx.implementation = _parsed(inputs[0])
    positions = execution.kept_positions(ctx.step)
    ctx.save_for_backward(*autograd.kept(ctx.step, positions, output, inputs[1]))
    ctx.mark_non_differentiable(*output[1:])


def _backward(context: Any, cotangents: list[Tensor]) -> Any:
    backward, arguments = context.step.backward(), (cotangents[0], *context.saved_tensors)
    execute = functools.partial(by_kernel, backward, arguments, context.implementation)
    return None, autograd.gradients(context.step, backward, arguments, execute)


_kernel.register_autograd(_backward, setup_context=_save)


@torch.library.custom_op("keras_norm::unless_recomputing", mutates_args=())
def unless_recomputing(size: Tensor) -> Tensor:
    """A batch's size, or zeros in a recomputation, which then updates nothing."""
    return torch.zeros_like(size) if compat.is_recomputing() else size.clone()


@torch.library.custom_op("keras_norm::as_first_seen", mutates_args=())
def as_first_seen(variable: Tensor, batch: Tensor, values: Tensor) -> Tensor:
    history = vars(variable).setdefault("_keras_norm_seen", recomputation.new_history())
    noted = recomputation.recall(history, batch.clone(), values.clone(), compat.is_recomputing())
    return noted.clone()


unless_recomputing.register_fake(torch.empty_like)
as_first_seen.register_fake(lambda variable, batch, values: torch.empty_like(values))

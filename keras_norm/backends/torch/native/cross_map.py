"""Cross-map normalization, with average pooling for the sums over its window."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from keras_norm.backends.torch import autograd
from keras_norm.maths import ops
from keras_norm.maths.operations import CrossMapNorm, Step


def _window_sum(x: Tensor, axis: int, before: int, after: int) -> Tensor:
    planes = x.reshape(math.prod(x.shape[:axis]), x.shape[axis], -1)
    if before != after:
        planes = functional.pad(planes, (0, 0, before, after))
    padding = (before if before == after else 0, 0)
    sums = functional.avg_pool2d(planes, (before + after + 1, 1), 1, padding, divisor_override=1)
    return sums.reshape(x.shape)


def _denominator(operation: CrossMapNorm, x: Tensor) -> Tensor:
    sums = _window_sum(x.square(), operation.axes[0], *operation.window)
    return torch.add(sums.new_full((), operation.k), sums, alpha=operation.alpha)


class CrossMapFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, step: Step, x: Tensor) -> Tensor:
        context.step, operation = step, step.operation
        context.save_for_backward(x)
        assert isinstance(operation, CrossMapNorm)
        wide = x.float() if x.itemsize == 2 else x
        return ops.cast(wide * _denominator(operation, wide).pow_(-operation.beta), x.dtype)

    @staticmethod
    def backward(context: Any, dy: Tensor) -> Any:
        step, operation, (x,) = context.step, context.step.operation, context.saved_tensors

        def execute() -> list[Tensor]:
            wide = x.float() if x.itemsize == 2 else x
            denominator = _denominator(operation, wide)
            direct = dy * denominator.pow(-operation.beta)
            terms = (direct * wide).div_(denominator)
            mirrored = _window_sum(terms, *operation.axes, *operation.window[::-1])
            factor = -2 * operation.alpha * operation.beta
            return [torch.addcmul(direct, wide, mirrored, value=factor).to(x.dtype)]

        return None, *autograd.gradients(step, step.backward(), (dy, x), execute)

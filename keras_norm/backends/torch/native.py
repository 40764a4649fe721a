"""Our operations in PyTorch's own fused ones: the default on an accelerator.

Its batch norm loses digits at a large mean, so it gets the input less a pivot. A 16-bit input has
too few digits for that to matter, and the subtraction would round it.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from keras_norm.backends.torch import autograd, execution
from keras_norm.maths import Tensors, ops
from keras_norm.maths.activations import Activation
from keras_norm.maths.operations import BatchNorm, CrossMapNorm, Normalize, Step
from keras_norm.maths.reduction import align
from keras_norm.maths.statistics import Statistics

_SAMPLES = 32
_LONGEST_FLOAT32_SUM = 256
_aten = torch.ops.aten

# One operation for each, where the closed forms take several. Others use those.
_ACTIVATION_GRADIENTS = {
    "relu": lambda dy, z, _: _aten.threshold_backward(dy, z, 0),
    "relu6": lambda dy, z, _: _aten.hardtanh_backward(dy, z, 0, 6),
    "leaky_relu": lambda dy, z, slope: _aten.leaky_relu_backward(dy, z, slope, False),
    "silu": lambda dy, z, _: _aten.silu_backward(dy, z),
    "hard_silu": lambda dy, z, _: _aten.hardswish_backward(dy, z),
}


class _Channels:
    """Views with the kept axis second, where PyTorch expects it."""

    def __init__(self, x: Tensor, reduced: tuple[int, ...]) -> None:
        self.shape, (self.axis,) = x.shape, set(range(x.ndim)) - set(reduced)
        self.as_rows = self.axis == x.ndim - 1 and x.is_contiguous()

    def second(self, x: Tensor) -> Tensor:
        return x.reshape(-1, x.shape[-1]) if self.as_rows else x.movedim(self.axis, 1)

    def restored(self, y: Tensor) -> Tensor:
        return y.reshape(self.shape) if self.as_rows else y.movedim(1, self.axis)


def _pivot(x: Tensor) -> Tensor:
    """Each channel's median of a sample. Outliers do not move it, and a constant is its own."""
    sample, wanted = x.detach().movedim(1, -1), _SAMPLES
    for axis, length in enumerate(sample.shape[:-1]):
        step = math.ceil(length / wanted)
        sample = sample[(slice(None),) * axis + (slice(step // 2, None, step),)]
        wanted = max(wanted // sample.shape[axis], 1)
    rows = sample.reshape(-1, x.shape[1])
    return rows.sort(0).values[len(rows) // 2]


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    # On a CPU the quicker of the two adds in sequence, and drops small terms behind an outlier.
    exact_enough = x.itemsize == 2 or x.numel() <= _LONGEST_FLOAT32_SUM * x.shape[1]
    if x.is_cuda or (x.is_cpu and exact_enough):
        # Given no running statistics, the CPU would round those of 16-bit inputs to 16 bits.
        unused = (
            x.new_zeros((2, x.shape[1]), dtype=torch.float32) if x.itemsize == 2 else [None] * 2
        )
        mean, variance = torch.batch_norm_update_stats(x, unused[0], unused[1], 0.0)
    else:
        wide = x.float() if x.itemsize == 2 else x
        variance, mean = torch.var_mean(wide, (0, *range(2, x.ndim)), correction=0)
    overflows = variance > torch.finfo(variance.dtype).max / (x.numel() // x.shape[1])
    return mean, variance.masked_fill(overflows, math.nan)


def _activation_gradient(activation: Activation, dy: Tensor, z: Tensor) -> Tensor:
    fused = _ACTIVATION_GRADIENTS.get(activation.name)
    return activation.gradient(dy, z) if fused is None else fused(dy, z, activation.slope)


def _before_activation(inputs: Tensors, mean: Tensor, variance: Tensor, epsilon: float) -> Tensor:
    weights = inputs["gamma"], inputs["beta"]
    z = functional.batch_norm(inputs["x"], mean, variance, *weights, eps=epsilon)
    return z + inputs["residual"] if "residual" in inputs else z


class _BatchNorm(torch.autograd.Function):
    """Of channels-second inputs, whose own moments are given."""

    @staticmethod
    def forward(context: Any, step: Step, mean: Tensor, variance: Tensor, *tensors: Tensor) -> Any:
        inputs, operation = dict(zip(step.inputs, tensors, strict=True)), step.operation
        context.step = step
        context.save_for_backward(mean, variance, *[inputs[n] for n in step.backward().inputs])
        assert isinstance(operation, BatchNorm)
        z = _before_activation(inputs, mean, variance, operation.epsilon)
        return operation.activation.value(z)

    @staticmethod
    def backward(context: Any, dy: Tensor) -> Any:
        step, operation = context.step.backward(), context.step.operation
        mean, variance, *tensors = context.saved_tensors
        inputs = dict(zip(step.inputs, tensors, strict=True))

        def execute() -> list[Tensor]:
            dz, epsilon = dy, operation.epsilon
            if operation.activation.name != "linear":
                z = _before_activation(inputs, mean, variance, epsilon)
                dz = _activation_gradient(operation.activation, dy, z)
            saved = mean, (variance + epsilon).rsqrt_()
            found = _aten.native_batch_norm_backward(
                dz, inputs["x"], inputs["gamma"], None, None, *saved, True, epsilon, [True] * 3
            )
            return [*found, dz][: len(step.results)]

        arguments = dy, mean, *tensors  # Only `execute` would read the statistics.
        return None, None, None, *autograd.gradients(context.step, step, arguments, execute)


def _batch_norm(step: Step, operation: BatchNorm, inputs: Tensors, state: Tensors) -> Tensors:
    channels = _Channels(inputs["x"], operation.reduced)
    inputs = inputs | {k: channels.second(inputs[k]) for k in ("x", "residual") if k in inputs}
    x, reduced = inputs["x"], (0, *range(2, inputs["x"].ndim))
    pivot = None if x.itemsize == 2 else _pivot(x)
    if pivot is not None:  # The backward pass keeps this in place of the input.
        inputs["x"] = x - align(pivot, x, reduced)
    offset, variance = _moments(inputs["x"].detach())
    second = Step(BatchNorm(reduced, operation.epsilon, operation.activation), step.inputs)
    y = channels.restored(_BatchNorm.apply(second, offset, variance, *inputs.values()))
    if step.rate is not None:
        measured = Statistics(0 if pivot is None else pivot, offset, variance, None)
        execution.update_in_place(measured, state, step.rate)
        return {"y": y}
    pivot = torch.zeros_like(offset) if pivot is None else pivot
    nearest, size = pivot + offset, torch.full_like(offset, x.numel() // x.shape[1])
    measured = Statistics(nearest, offset - (nearest - pivot), variance, size)
    return {"y": y, "statistics": measured.stacked()}


def _normalize(operation: Normalize, inputs: Tensors) -> Tensors:
    x, mean, variance = inputs["x"], inputs["mean"], inputs["variance"]
    if mean.requires_grad or variance.requires_grad:  # PyTorch gives statistics no gradient.
        return operation.forward(**inputs)
    if x.itemsize > 2:
        x, mean = x - align(mean, x, operation.reduced), torch.zeros_like(mean)
    if torch.is_grad_enabled():
        mean, variance = autograd.unchanging(mean), autograd.unchanging(variance)
    channels = _Channels(x, operation.reduced)
    inputs = inputs | {"x": x}
    inputs |= {name: channels.second(inputs[name]) for name in ("x", "residual") if name in inputs}
    z = _before_activation(inputs, mean, variance, operation.epsilon)
    return {"y": channels.restored(operation.activation.value(z))}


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


class _CrossMapNorm(torch.autograd.Function):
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


def run(step: Step, inputs: Tensors, state: Tensors) -> Tensors:
    """The results of a forward step. With a `rate` there are no statistics among them."""
    operation = step.operation
    if isinstance(operation, BatchNorm):
        return _batch_norm(step, operation, inputs, state)
    if isinstance(operation, Normalize):
        return _normalize(operation, inputs)
    if isinstance(operation, CrossMapNorm):
        return {"y": _CrossMapNorm.apply(step, inputs["x"])}
    return {"y": torch.addcmul(inputs["shift"], inputs["x"], inputs["scale"])}

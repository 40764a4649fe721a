"""Batch normalization around PyTorch's own, which applies the statistics that it is given."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from keras_norm.backends.torch import autograd, execution
from keras_norm.backends.torch.native import statistics
from keras_norm.maths import Tensors, ops
from keras_norm.maths.activations import Activation
from keras_norm.maths.operations import BatchNorm, Normalize, Step
from keras_norm.maths.reduction import align
from keras_norm.maths.statistics import Statistics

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

    def __init__(self, inputs: Tensors, reduced: tuple[int, ...]) -> None:
        x = inputs["x"]
        self.shape, (self.axis,) = x.shape, set(range(x.ndim)) - set(reduced)
        self.as_rows = self.axis == x.ndim - 1 and x.is_contiguous()

    def second(self, inputs: Tensors) -> Tensors:
        def moved(x: Tensor) -> Tensor:
            if not self.as_rows:
                return x.movedim(self.axis, 1)
            if x.shape[:-1] != self.shape[:-1]:  # A mask.
                x = x.expand(*self.shape[:-1], -1)
            return x.reshape(-1, x.shape[-1])

        return inputs | {k: moved(inputs[k]) for k in ("x", "residual", "mask") if k in inputs}

    def restored(self, y: Tensor) -> Tensor:
        return y.reshape(self.shape) if self.as_rows else y.movedim(1, self.axis)


def _activation_gradient(activation: Activation, dy: Tensor, z: Tensor) -> Tensor:
    fused = _ACTIVATION_GRADIENTS.get(activation.name)
    return activation.gradient(dy, z) if fused is None else fused(dy, z, activation.slope)


def _standardized(inputs: Tensors, mean: Tensor, variance: Tensor, epsilon: float) -> Tensor:
    weights = inputs["gamma"], inputs["beta"]
    return functional.batch_norm(inputs["x"], mean, variance, *weights, eps=epsilon)


def _plus_residual(z: Tensor, inputs: Tensors) -> Tensor:
    return z + inputs["residual"] if "residual" in inputs else z


class _Masking(NamedTuple):
    """What a masked call knows besides its inputs."""

    usable: Tensor  # Everywhere but at masked values that are not finite.
    size: Tensor
    zero: Tensor  # A number in its place would cost an operation at each use.

    def kept(self, values: Tensor) -> Tensor:
        return torch.where(self.usable, values, self.zero)


class _Known(NamedTuple):
    """The channels-second inputs of a `BatchNorm`, and the moments of that `x`."""

    inputs: Tensors
    epsilon: float
    mean: Tensor
    variance: Tensor
    masking: _Masking | None

    def before_activation(self) -> Tensor:
        z = _standardized(self.inputs, self.mean, self.variance, self.epsilon)
        return _plus_residual(z if self.masking is None else self.masking.kept(z), self.inputs)

    def gradients(self, dz: Tensor) -> Sequence[Tensor]:
        """Those of x, gamma and beta."""
        inputs, epsilon, mean, variance, masking = self
        x, gamma, inverse_deviation = inputs["x"], inputs["gamma"], (variance + epsilon).rsqrt_()
        backward, saved = _aten.native_batch_norm_backward, (mean, inverse_deviation)
        if masking is None:
            return backward(dz, x, gamma, None, None, *saved, True, epsilon, [True] * 3)  # type: ignore[no-any-return]
        # As with fixed statistics, plus what reaches the values that count through those.
        dz, x = masking.kept(dz.to(x.dtype)), masking.kept(x)
        dx, dgamma, dbeta = backward(
            dz, x, gamma, mean, variance, *saved, False, epsilon, [True] * 3
        )
        share = gamma * inverse_deviation / masking.size  # A size of 0 goes with a false mask.
        shared = {"x": x, "gamma": dgamma * share, "beta": dbeta * share}
        through_statistics = _standardized(shared, mean, variance, epsilon)
        return dx.sub_(torch.where(inputs["mask"], through_statistics, masking.zero)), dgamma, dbeta


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, step: Step, known: _Known, *_: Tensor) -> Tensor:
        """The further arguments are the known inputs, where autograd can see them."""
        context.step, kept = step, [known.inputs[name] for name in step.backward().inputs]
        context.save_for_backward(known.mean, known.variance, *kept, *known.masking or ())
        assert isinstance(step.operation, BatchNorm)
        return step.operation.activation.value(known.before_activation())

    @staticmethod
    def backward(context: Any, dy: Tensor) -> Any:
        step, operation = context.step.backward(), context.step.operation
        mean, variance, *saved = context.saved_tensors
        tensors, rest = saved[: len(step.inputs)], saved[len(step.inputs) :]
        inputs, masking = (
            dict(zip(step.inputs, tensors, strict=True)),
            _Masking(*rest) if rest else None,
        )
        known = _Known(inputs, operation.epsilon, mean, variance, masking)

        def execute() -> list[Tensor]:
            dz = dy
            if operation.activation.name != "linear":
                dz = _activation_gradient(operation.activation, dy, known.before_activation())
            return [*known.gradients(dz), dz][: len(step.results)]

        arguments = dy, mean, *tensors  # Only `execute` would read the statistics.
        return None, None, *autograd.gradients(context.step, step, arguments, execute)


def batch_norm(step: Step, operation: BatchNorm, inputs: Tensors, state: Tensors) -> Tensors:
    dtype, channels = inputs["x"].dtype, _Channels(inputs, operation.reduced)
    inputs, masking = channels.second(inputs), None
    if (mask := inputs.get("mask")) is None:
        x, measured = statistics.centred(inputs["x"])
    else:
        zero = inputs["gamma"].new_zeros(())
        x, measured = statistics.centred_under(mask, inputs["x"], zero)
        masking = _Masking(mask | (inputs["x"].detach().abs() < math.inf), measured.size, zero)
    # The backward pass keeps the centred input in place of the other.
    known = _Known(
        inputs | {"x": x}, operation.epsilon, measured.offset, measured.variance, masking
    )
    second = BatchNorm((0, *range(2, x.ndim)), operation.epsilon, operation.activation)
    y = _BatchNorm.apply(Step(second, step.inputs), known, *known.inputs.values())
    y = channels.restored(ops.cast(y, dtype))
    if step.rate is not None:
        execution.update_in_place(measured, state, step.rate)
        return {"y": y}
    pivot, offset, variance, size = measured
    nearest = pivot + offset
    size = torch.full_like(offset, x.numel() // x.shape[1]) if size is None else size
    return {
        "y": y,
        "statistics": Statistics(nearest, offset - (nearest - pivot), variance, size).stacked(),
    }


def normalize(operation: Normalize, inputs: Tensors) -> Tensors:
    x, mean, variance = inputs["x"], inputs["mean"], inputs["variance"]
    # PyTorch gives statistics no gradient, and would let a masked NaN into that of gamma.
    by_definition = inputs.values() if "mask" in inputs else (mean, variance)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in by_definition):
        return operation.forward(**inputs)
    if x.itemsize > 2:
        x, mean = x - align(mean, x, operation.reduced), torch.zeros_like(mean)
    if torch.is_grad_enabled():
        mean, variance = autograd.unchanging(mean), autograd.unchanging(variance)
    inputs = inputs | {"x": x}
    channels = _Channels(inputs, operation.reduced)
    inputs = channels.second(inputs)
    z = _standardized(inputs, mean.detach(), variance.detach(), operation.epsilon)
    if "mask" in inputs:
        z = torch.where(inputs["mask"], z, z.nan_to_num(0, 0, 0))
    return {"y": channels.restored(operation.activation.value(_plus_residual(z, inputs)))}

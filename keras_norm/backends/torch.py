"""PyTorch: an autograd function around the kernels or the closed forms.

Compilers, tracers, `torch.func` and forward mode get the portable form, which they can see through.
"""

import ctypes
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from keras import ops

from keras_norm.backends.base import Backend, Replicas
from keras_norm.backends.operations import Operation, Step
from keras_norm.maths import Tensor

_OpenMPBody = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_openmp_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
_IMPORTING_PROCESS = os.getpid()


def _launch_on_openmp(work: Callable[[], None], threads: int) -> None:
    """Borrow PyTorch's threads. They spin between operations, so others would fight for cores."""
    errors: list[BaseException] = []

    def body(_: Any) -> None:
        try:
            work()
        except BaseException as error:  # ctypes would print it and carry on.
            errors.append(error)

    assert _openmp_parallel is not None
    _openmp_parallel(_OpenMPBody(body), None, threads, 0)
    if errors:
        raise errors[0]


def _is_transformed() -> bool:
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


def _in_host_memory(tensors: Sequence[Tensor]) -> bool:
    """False for subclasses and for the batched gradients of a vectorized Jacobian, too."""
    return all(
        type(t) in (torch.Tensor, torch.nn.Parameter) and t.is_cpu and torch._C._has_storage(t)
        for t in tensors
    )


def _array(tensor: Tensor) -> np.ndarray:
    tensor = tensor.detach()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy(
        force=True
    )


def _run_kernel(step: Step, args: Sequence[Tensor]) -> tuple[Tensor, ...]:
    specs = step.outputs(args, torch.float32)
    outputs = tuple(torch.empty(shape, dtype=dtype, device="cpu") for shape, dtype in specs)
    # OpenMP's threads do not survive a fork.
    borrow = _openmp_parallel is not None and os.getpid() == _IMPORTING_PROCESS
    team = (torch.get_num_threads(), _launch_on_openmp) if borrow else (torch.get_num_threads(),)
    step.run_kernel([_array(t) for t in outputs], [_array(t.contiguous()) for t in args], *team)
    return outputs


def _is_state(tensor: Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, operation: Operation, use_kernel: bool, *inputs: Tensor) -> Any:
        step = Step(operation)
        y, *saved = _run_kernel(step, inputs) if use_kernel else step.portable(*inputs)
        context.operation, context.use_kernel = operation, use_kernel
        # Moving statistics may be assigned in place before the backward pass.
        kept = [t.clone() if _is_state(t) else t for t in inputs]
        context.save_for_backward(*saved, *kept)
        context.mark_non_differentiable(*saved)
        return y, *saved

    @staticmethod
    def backward(context: Any, dy: Tensor, *_: Tensor) -> Any:
        step, args = Step(context.operation, is_backward=True), (dy, *context.saved_tensors)
        inputs = step.inputs(args)
        if torch.is_grad_enabled():
            return None, None, *_differentiable_gradients(context.operation, inputs, dy)
        use_kernel = context.use_kernel and _in_host_memory([dy]) and not _is_transformed()
        gradients = _run_kernel(step, args) if use_kernel else step.portable(*args)
        return None, None, *gradients, *[None] * (len(inputs) - len(gradients))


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


class _SumOverReplicas(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, group: Any) -> Tensor:
        context.group = group
        total = values.clone(memory_format=torch.contiguous_format)
        torch.distributed.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return _SumOverReplicas.apply(gradient, context.group), None


class Adapter(Backend):
    def run(self, operation: Operation, *inputs: Tensor) -> tuple[Tensor, ...]:
        if _is_transformed():
            return operation.forward(*inputs)
        dtype = str(inputs[0].dtype).removeprefix("torch.")
        use_kernel = _in_host_memory(inputs) and operation.has_kernel(
            [t.shape for t in inputs], dtype
        )
        if not (torch.is_grad_enabled() and any(t.requires_grad for t in inputs)):
            return (
                _run_kernel(Step(operation), inputs) if use_kernel else operation.forward(*inputs)
            )
        if use_kernel or not operation.elementwise:
            return _Function.apply(operation, use_kernel, *inputs)
        return operation.forward(*inputs)

    def run_small(self, function: Callable[..., Any], options: Hashable, *tensors: Tensor) -> Any:
        if _is_transformed() or not _in_host_memory(tensors):
            return function(ops, options, *tensors)
        with np.errstate(all="ignore"):
            results = function(np, options, *map(_array, tensors))
        return [torch.from_numpy(np.asarray(result)) for result in results]

    def without_gradients(self) -> Any:
        return torch.no_grad()

    def replicas(self, synchronized: bool) -> Replicas | None:
        distributed = torch.distributed
        if not (distributed.is_available() and distributed.is_initialized()):
            return None
        wrapper = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()
        group = None if wrapper is None else wrapper.process_group
        size = distributed.get_world_size(group)
        if size == 1:
            return None
        return Replicas(
            size, distributed.get_rank(group), lambda t: _SumOverReplicas.apply(t, group)
        )

    def detects_recomputation(self) -> bool:
        return not torch.compiler.is_compiling()

    def is_recomputing(self) -> bool:
        return self.detects_recomputation() and torch._C._current_graph_task_id() != -1

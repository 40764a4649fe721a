"""PyTorch: an autograd function around the kernels or the closed forms.

Compilers, tracers, `torch.func` and forward mode get the portable form, which they can see through.
"""

import ctypes
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from keras_norm.backends.base import Backend, Replicas
from keras_norm.backends.operations import SMALL, Operation, ScaleShift, Step, Update, kernels
from keras_norm.maths import Tensor

# Kernels borrow PyTorch's threads. Those spin between operations, so others would fight for cores.
_OPENMP = ctypes.cast(getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0), ctypes.c_void_p)
_IMPORTING_PROCESS = os.getpid()
_PLAIN = torch.Tensor, torch.nn.Parameter
_CPU = torch.device("cpu")
_DTYPE_NAMES = {getattr(torch, name): name for name in ("float32", "bfloat16", "float16", "bool")}


def _is_transformed() -> bool:
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


def _in_host_memory(tensors: Sequence[Tensor]) -> bool:
    """False for subclasses and for the batched gradients of a vectorized Jacobian, too."""
    return all(type(t) in _PLAIN and t.is_cpu and torch._C._has_storage(t) for t in tensors)


def _dtype_names(tensors: Sequence[Tensor]) -> tuple[str, ...]:
    return tuple([_DTYPE_NAMES.get(t.dtype, "") for t in tensors])


@functools.lru_cache(maxsize=1024)
def _kernel_settings(step: Step, dtypes: tuple[str, ...], threads: int) -> bytes:
    if os.getpid() == _IMPORTING_PROCESS:  # OpenMP's threads do not survive a fork.
        kernels("team").borrow_openmp(_OPENMP.value or 0)
    return step.kernel_settings(dtypes, threads).tobytes()


def _by_kernel(step: Step, args: Sequence[Tensor]) -> Sequence[Tensor]:
    specs = step.outputs(args, torch.float32)
    outputs = [torch.empty(shape, dtype=dtype, device=_CPU) for shape, dtype in specs]
    tensors = [t.contiguous() for t in args] + outputs
    settings = _kernel_settings(step, _dtype_names(args), torch.get_num_threads())
    kernels("dispatch").run(settings, [(t.data_ptr(), t.shape) for t in tensors])
    return outputs


def _by_numpy(step: Step, args: Sequence[Tensor]) -> Sequence[Tensor]:
    with np.errstate(all="ignore"):
        results = step.portable(*[t.numpy(force=True) for t in args])
    return [torch.from_numpy(np.asarray(result)) for result in results]


def _by_torch(step: Step, args: Sequence[Tensor]) -> Sequence[Tensor]:
    return step.portable(*args)


def _choose(operation: Operation, inputs: Sequence[Tensor]) -> Callable[..., Sequence[Tensor]]:
    if inputs[0].numel() < SMALL:
        suits = operation.takes_numpy and inputs[0].dtype == torch.float32
        return _by_numpy if suits and _in_host_memory(inputs) else _by_torch
    suits = _in_host_memory(inputs)
    suits = suits and operation.has_kernel([t.shape for t in inputs], _dtype_names(inputs))
    return _by_kernel if suits else _by_torch


def _suits_addcmul(operation: Operation, x: Tensor, *operands: Tensor) -> bool:
    """It is one pass, where the portable form is two."""
    plain = isinstance(operation, ScaleShift) and not operation.shift_first
    return plain and all(t.dtype == x.dtype and t.device == x.device for t in operands)


def _is_state(tensor: Tensor) -> bool:
    return type(tensor) is torch.nn.Parameter and not tensor.requires_grad


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, operation: Operation, execute: Any, *inputs: Tensor) -> Any:
        y, *saved = execute(Step(operation), inputs)
        context.operation, context.execute = operation, execute
        # Moving statistics may be assigned in place before the backward pass.
        context.save_for_backward(*saved, *[t.clone() if _is_state(t) else t for t in inputs])
        context.mark_non_differentiable(*saved)
        return y, *saved

    @staticmethod
    def backward(context: Any, dy: Tensor, *_: Tensor) -> Any:
        step, args = Step(context.operation, is_backward=True), (dy, *context.saved_tensors)
        inputs = step.inputs(args)
        if torch.is_grad_enabled():
            return None, None, *_differentiable_gradients(context.operation, inputs, dy)
        execute = context.execute if _in_host_memory([dy]) and not _is_transformed() else _by_torch
        gradients = execute(step, args)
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
            return super().run(operation, *inputs)
        execute = _choose(operation, inputs)
        if execute is _by_torch and _suits_addcmul(operation, *inputs):
            return (torch.addcmul(inputs[2], inputs[0], inputs[1]),)
        recording = torch.is_grad_enabled() and any(t.requires_grad for t in inputs)
        if execute is _by_torch and (operation.elementwise or not recording):
            return super().run(operation, *inputs)
        if recording:
            return _Function.apply(operation, execute, *inputs)
        return tuple(execute(Step(operation), inputs))

    def update(self, operation: Update, batch: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        if _is_transformed() or not _in_host_memory(inputs):
            return super().update(operation, batch, *inputs)
        # Elsewhere a compiler or a graph makes its many small operations cheap.
        has_kernel = operation.has_kernel([batch.shape], _dtype_names([batch, *inputs]))
        return (_by_kernel if has_kernel else _by_numpy)(Step(operation), inputs)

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

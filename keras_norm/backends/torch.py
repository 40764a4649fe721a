"""PyTorch: an autograd function around the kernels or the closed forms.

Tracers, exporters, `torch.func` and forward mode get the portable form, which they can see through.
"""

from collections.abc import Sequence
from typing import Any

import torch

from keras_norm.backends import torch_calls as calls
from keras_norm.backends.base import Backend, Replicas
from keras_norm.backends.operations import Operation, ScaleShift, Step, Update
from keras_norm.backends.torch_autograd import Function, by_operator
from keras_norm.maths import Tensor


def _suits_addcmul(operation: Operation, x: Tensor, *operands: Tensor) -> bool:
    """It is one pass, where the portable form is two."""
    plain = isinstance(operation, ScaleShift) and not operation.shift_first
    return plain and all(t.dtype == x.dtype and t.device == x.device for t in operands)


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
        if calls.is_transformed():
            if calls.compiles_kernel(operation, inputs):
                # Views, because the compiler lets Keras attach a mask to no element of a list.
                return tuple([t.view_as(t) for t in by_operator(Step(operation), inputs)])
            return super().run(operation, *inputs)
        execute = calls.choose(operation, inputs)
        if execute is calls.by_torch and _suits_addcmul(operation, *inputs):
            return (torch.addcmul(inputs[2], inputs[0], inputs[1]),)
        recording = torch.is_grad_enabled() and any(t.requires_grad for t in inputs)
        if execute is calls.by_torch and (operation.elementwise or not recording):
            return super().run(operation, *inputs)
        if recording:
            return Function.apply(operation, execute, *inputs)
        return tuple(execute(Step(operation), inputs))

    def update(self, operation: Update, batch: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        if calls.is_transformed() or not calls.in_host_memory(inputs):
            return super().update(operation, batch, *inputs)
        # Elsewhere a compiler or a graph makes its many small operations cheap.
        has_kernel = operation.has_kernel([batch.shape], calls.dtype_names([batch, *inputs]))
        return (calls.by_kernel if has_kernel else calls.by_numpy)(Step(operation), inputs)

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

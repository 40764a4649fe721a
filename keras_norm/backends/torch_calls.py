"""PyTorch: the three ways to execute a step, and the choice among them."""

import ctypes
import functools
import os
from collections.abc import Callable, Sequence

import numpy as np
import torch

from keras_norm.backends.operations import SMALL, Operation, Step, kernels
from keras_norm.maths import Tensor

# Kernels borrow PyTorch's threads. Those spin between operations, so others would fight for cores.
_OPENMP = ctypes.cast(getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0), ctypes.c_void_p)
_IMPORTING_PROCESS = os.getpid()
_PLAIN = torch.Tensor, torch.nn.Parameter
_CPU = torch.device("cpu")
_DTYPE_NAMES = {getattr(torch, name): name for name in ("float32", "bfloat16", "float16", "bool")}


def _is_differentiated() -> bool:
    """Whether `torch.func` or forward mode is at work."""
    forward_mode = torch.autograd.forward_ad._current_level >= 0
    return bool(forward_mode or torch._C._are_functorch_transforms_active())


def is_transformed() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or _is_differentiated()


def in_host_memory(tensors: Sequence[Tensor]) -> bool:
    """False for subclasses and for the batched gradients of a vectorized Jacobian, too."""
    return all(type(t) in _PLAIN and t.is_cpu and torch._C._has_storage(t) for t in tensors)


def dtype_names(tensors: Sequence[Tensor]) -> tuple[str, ...]:
    return tuple([_DTYPE_NAMES.get(t.dtype, "") for t in tensors])


@functools.lru_cache(maxsize=1024)
def _kernel_settings(step: Step, dtypes: tuple[str, ...], threads: int) -> bytes:
    if os.getpid() == _IMPORTING_PROCESS:  # OpenMP's threads do not survive a fork.
        kernels("team").borrow_openmp(_OPENMP.value or 0)
    return step.kernel_settings(dtypes, threads).tobytes()


def new_outputs(step: Step, args: Sequence[Tensor]) -> list[Tensor]:
    specs = step.outputs(args, torch.float32)
    return [torch.empty(shape, dtype=dtype, device=_CPU) for shape, dtype in specs]


def by_kernel(step: Step, args: Sequence[Tensor]) -> Sequence[Tensor]:
    outputs = new_outputs(step, args)
    tensors = [t.contiguous() for t in args] + outputs
    settings = _kernel_settings(step, dtype_names(args), torch.get_num_threads())
    kernels("dispatch").run(settings, [(t.data_ptr(), t.shape) for t in tensors])
    return outputs


def by_numpy(step: Step, args: Sequence[Tensor]) -> Sequence[Tensor]:
    with np.errstate(all="ignore"):
        results = step.portable(*[t.numpy(force=True) for t in args])
    return [torch.from_numpy(np.asarray(result)) for result in results]


def by_torch(step: Step, args: Sequence[Tensor]) -> Sequence[Tensor]:
    return step.portable(*args)


def choose(operation: Operation, inputs: Sequence[Tensor]) -> Callable[..., Sequence[Tensor]]:
    if inputs[0].numel() < SMALL:
        suits = operation.takes_numpy and inputs[0].dtype == torch.float32
        return by_numpy if suits and in_host_memory(inputs) else by_torch
    suits = in_host_memory(inputs)
    suits = suits and operation.has_kernel([t.shape for t in inputs], dtype_names(inputs))
    return by_kernel if suits else by_torch


def compiles_kernel(operation: Operation, inputs: Sequence[Tensor]) -> bool:
    """The compiler fuses what is elementwise with its neighbours."""
    return (
        torch.compiler.is_dynamo_compiling()
        and not (operation.elementwise or torch.compiler.is_exporting() or _is_differentiated())
        and all(type(t) in _PLAIN and t.is_cpu for t in inputs)
        and inputs[0].dtype != torch.float16  # Its check of the processor cannot be traced.
        and operation.has_kernel([tuple(t.shape) for t in inputs], dtype_names(inputs))
    )

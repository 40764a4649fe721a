"""The names that PyTorch does not publish. `test_compat.py` checks each."""

import ctypes
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules import module as _modules
from torch.utils._python_dispatch import _disable_current_modes

OPENMP_PARALLEL = ctypes.cast(
    getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0), ctypes.c_void_p
).value
"""The address by which PyTorch starts its threads, or None."""

copy_each = torch._foreach_copy_
_PARAMETER, _dispatch_keys = torch.nn.Parameter, torch._C._dispatch_keys
_PLAIN = torch.Tensor, _PARAMETER


def is_differentiated() -> bool:
    """Whether `torch.func` or forward mode is at work."""
    forward_mode = torch.autograd.forward_ad._current_level >= 0
    return forward_mode or torch._C._are_functorch_transforms_active()  # type: ignore[no-any-return]


def has_dispatch_mode() -> bool:
    """Whether a tracer or counter watches each operation, and would miss a kernel's call."""
    return bool(torch._C._len_torch_dispatch_stack())


def is_watched() -> bool:
    """Whether a trace, a transformation, a dispatch mode or a recomputation is under way."""
    return bool(
        torch._C._is_tracing() or is_differentiated() or has_dispatch_mode() or is_recomputing()
    )


def is_hooked(module: torch.nn.Module) -> bool:
    """Whether calling the module involves more than its `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module._compiled_call_impl
        or "forward" in module.__dict__
        or _modules._global_forward_hooks
        or _modules._global_forward_pre_hooks
        or _modules._global_backward_hooks
        or _modules._global_backward_pre_hooks
    )


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its preparations for `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[no-any-return]


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN


def kinds_of(tensors: Iterable[Tensor]) -> list[Any]:
    """For each, its shape and all that decides whether `holds_its_values`, and on which device."""
    return [
        (t.shape, t.dtype, t.device, t.is_neg())  # Enough for a parameter, and quicker.
        if type(t) is _PARAMETER
        else (t.shape, t.dtype, type(t), _dispatch_keys(t).raw_repr())
        for t in tensors
    ]


def holds_its_values(tensor: Tensor) -> bool:
    """False for batched gradients, which have no storage, and for zeros and negated views."""
    wrapped = not torch._C._has_storage(tensor) or torch._is_functional_tensor(tensor)
    return not (wrapped or tensor._is_zerotensor() or tensor.is_neg())


def is_distributed(tensor: Tensor) -> bool:
    """Whether it is a DTensor, which stands for the whole batch."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def is_recomputing() -> bool:
    """A forward call during a backward pass repeats an earlier one."""
    return bool(torch._C._current_graph_task_id() != -1)


def data_parallel_group() -> Any:
    """That of the enclosing `DistributedDataParallel`, or None."""
    wrapper = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()
    return None if wrapper is None else wrapper.process_group


def constants(tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray] | None:
    """Their values, read without the exporter's notice. None if it holds only stand-ins."""
    if not all(map(is_plain, tensors.values())):
        return None
    with _disable_current_modes(), torch._C.DisableTorchFunction(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Converting a tensor")
        return {name: tensor.numpy(force=True) for name, tensor in tensors.items()}


def constant(value: Any) -> Any:
    """The present value of a number that `torch.compile` may have made symbolic."""
    return torch.fx.experimental.symbolic_shapes.guard_scalar(value)

"""The names that PyTorch does not publish. `test_compat.py` checks each."""

import ctypes
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules import module as _modules
from torch.utils._python_dispatch import _disable_current_modes

LIBRARY = ctypes.CDLL(torch._C.__file__)
"""It leads to the OpenMP by which PyTorch starts its threads."""

has_dispatch_mode: Callable[[], int] = torch._C._len_torch_dispatch_stack
"""Whether a tracer or counter watches each operation, and would miss a kernel's call."""

copy_each = torch._foreach_copy_
_PLAIN = torch.Tensor, torch.nn.Parameter
_dtype_and_size = attrgetter("dtype", "nbytes")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_own_hooks, _global_hooks = itemgetter(*_HOOKS), itemgetter(*[f"_global{name}" for name in _HOOKS])


def is_differentiated() -> bool:
    """Whether `torch.func` or forward mode is at work."""
    forward_mode = torch.autograd.forward_ad._current_level >= 0
    return forward_mode or torch._C._are_functorch_transforms_active()  # type: ignore[no-any-return]


def is_watched() -> bool:
    """Whether a trace, a transformation, a dispatch mode or a recomputation is under way."""
    return bool(
        torch._C._is_tracing() or is_differentiated() or has_dispatch_mode() or is_recomputing()
    )


def is_hooked(module: torch.nn.Module) -> bool:
    """Whether calling the module involves more than its `forward`."""
    own = module.__dict__
    replaced = "forward" in own or own.get("_compiled_call_impl") is not None
    return replaced or any(_own_hooks(own)) or any(_global_hooks(_modules.__dict__))


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its preparations for `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[no-any-return]


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN


def memory_of(tensors: Sequence[Tensor]) -> list[Any] | None:
    """Their addresses, and then their dtypes and sizes. None if one of them has no storage."""
    try:
        return [*map(Tensor.data_ptr, tensors), *map(_dtype_and_size, tensors)]
    except RuntimeError:
        return None


def kind_of(tensor: Tensor) -> tuple[Any, ...]:
    """Its shape, dtype and device, and all that decides `is_plain` and `holds_its_values`."""
    try:
        stored = type(tensor) in _PLAIN and tensor.data_ptr() != 0
    except RuntimeError:
        stored = False
    return tensor.shape, tensor.dtype, tensor.device, type(tensor), stored, tensor.is_neg()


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

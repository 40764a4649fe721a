"""The part of `keras.ops` that the definitions use, as direct calls of PyTorch.

Keras's versions take ten times as long to dispatch, and copy each Python number to the device.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

any, broadcast_to, clip, concatenate = torch.any, torch.broadcast_to, torch.clip, torch.cat
lerp, ones_like, reshape, rsqrt = torch.lerp, torch.ones_like, torch.reshape, torch.rsqrt
sigmoid, sign, sqrt, stack, sum = torch.sigmoid, torch.sign, torch.sqrt, torch.stack, torch.sum
addcmul, maximum, max, stop_gradient = torch.addcmul, torch.clamp_min, torch.max, torch.detach
relu, relu6, leaky_relu = torch.relu, functional.relu6, functional.leaky_relu
silu, hard_silu = functional.silu, functional.hardswish

DTYPE_NAMES = {getattr(torch, name): name for name in ("float32", "bfloat16", "float16", "bool")}


def cast(x: Tensor, dtype: str | torch.dtype) -> Tensor:
    return x.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)


def expand_dims(x: Tensor, axis: int | Sequence[int]) -> Tensor:
    for position in (axis,) if isinstance(axis, int) else axis:
        x = x.unsqueeze(position)
    return x


def pad(x: Tensor, widths: Sequence[tuple[int, int]]) -> Tensor:
    return functional.pad(x, [width for pair in widths[::-1] for width in pair])


def shape(x: Tensor) -> torch.Size:
    return x.shape


def where(condition: Tensor, chosen: Tensor | float, other: Tensor | float) -> Tensor:
    """The condition must not enlarge `other` if `chosen` is a number."""
    if isinstance(chosen, (int, float)):
        return torch.masked_fill(other, condition, chosen)
    return torch.where(condition, chosen, other)

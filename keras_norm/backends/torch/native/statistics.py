"""Centres a channels-second input and measures it, in few operations.

PyTorch's batch norm loses digits at a large mean, so it gets the input less a pivot. A 16-bit input
has too few digits for that to matter, and the subtraction would round it.
"""

import math

import torch
from torch import Tensor

from keras_norm.maths.reduction import align
from keras_norm.maths.statistics import Statistics

_SAMPLES = 32
_LONGEST_FLOAT32_SUM = 256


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


def centred(x: Tensor) -> tuple[Tensor, Statistics]:
    """`x` less the pivot, and its statistics. The pivot may be the number 0. The size is None."""
    if x.itemsize == 2:
        return x, Statistics(0, *_moments(x.detach()), None)
    pivot = _pivot(x)
    x = x - align(pivot, x, (0, *range(2, x.ndim)))
    return x, Statistics(pivot, *_moments(x.detach()), None)


def centred_under(mask: Tensor, x: Tensor, zero: Tensor) -> tuple[Tensor, Statistics]:
    """`x` less the pivot, in the dtype of the scalar `zero`, and its statistics under `mask`."""
    reduced = (0, *range(2, x.ndim))
    size = mask.expand(x.shape[0], -1, *x.shape[2:]).sum(reduced, dtype=zero.dtype)
    divisor = size.clamp(min=1)
    pivot = torch.where(mask, x.detach(), zero).sum(reduced, dtype=zero.dtype).div_(divisor)
    x = x - align(pivot, x, reduced)
    # Those of all values, the masked ones being 0. That is so near the mean that nothing cancels.
    mean, variance = _moments(torch.where(mask, x.detach(), zero))
    share = divisor / (x.numel() // x.shape[1])
    offset = mean / share
    variance = torch.addcmul(variance / share, offset, mean - offset).clamp_(min=0)
    return x, Statistics(pivot, offset, variance, size.expand_as(pivot))

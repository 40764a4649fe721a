"""`maths.moving_average.updated`, in place, by a single program.

Whether a warm-up goes on depends on every feature, so several programs could not do it without
waiting for each other.
"""

import triton
import triton.language as tl

from keras_norm.kernels.triton.launching import THREADS
from keras_norm.kernels.triton.tiles import only_if, read
from keras_norm.maths import moving_average

_AT_ONCE = tl.constexpr(2 * THREADS)
_WARMUP_STEPS = tl.constexpr(moving_average.WARMUP_STEPS)
_WARMUP_OFF = tl.constexpr(moving_average.WARMUP_OFF)


@triton.jit
def _batch(statistics: tl.tensor, features: tl.tensor, inside: tl.tensor) -> tl.tuple:
    """The mean, the variance, and whether they are fit to follow."""
    mean = read(statistics, inside) + read(statistics + features, inside)
    variance = read(statistics + 2 * features, inside)
    return mean, variance, (variance >= 0) & (read(statistics + 3 * features, inside) > 0)


@triton.jit
def update(
    statistics: tl.tensor,
    state: tl.tuple,
    state_size: tl.tensor,
    features: tl.tensor,
    rate: tl.tensor,
) -> None:
    """`state` is in the order of `STATE`, and its first `state_size` tensors are present."""
    moving_mean, moving_variance, update_count, last_written = state
    weight, warms_up = rate, state_size == 4
    if state_size > 2:
        # As integers, because the compiler would pack booleans by way of the stack.
        any_valid, touched = tl.zeros((_AT_ONCE,), tl.int32), tl.zeros((_AT_ONCE,), tl.int32)
        for start in range(0, features, _AT_ONCE):
            i = start + tl.arange(0, _AT_ONCE)
            any_valid |= _batch(statistics + i, features, i < features)[2]
            watched = only_if(warms_up, i < features)
            touched |= read(moving_mean + i, watched) != read(last_written + i, watched)
            written = read(last_written + features + i, watched)
            touched |= read(moving_variance + i, watched) != written
        count, last_rate = tl.load(update_count), read(last_written + 2 * features, warms_up)
        counts, over = tl.max(any_valid) > 0, tl.max(touched) > 0
        tl.debug_barrier()  # Every thread has read the count before one overwrites it.
        if warms_up:
            sign = tl.where(count > 0, 1.0, tl.where(count < 0, -1.0, count))
            over |= (sign * rate != last_rate) | (rate == 0)
            weight = tl.where(over, rate, tl.maximum(1 / (count / _WARMUP_STEPS + 1), rate))
            count = tl.where(over, _WARMUP_OFF, count + counts.to(tl.float32))
            tl.store(last_written + 2 * features, tl.minimum(tl.maximum(count, 0.0), 1.0) * rate)
        else:
            batches = (1 - rate) * count + 1
            weight, count = 1 / batches, tl.where(counts, batches, count)
        tl.store(update_count, count)
    for start in range(0, features, _AT_ONCE):
        i = start + tl.arange(0, _AT_ONCE)
        batch = _batch(statistics + i, features, i < features)
        for k in tl.static_range(2):
            old = read(state[k] + i, i < features)
            new = tl.where(batch[2], old * (1 - weight) + batch[k] * weight, old)
            tl.store(state[k] + i, new, i < features)
            tl.store(last_written + k * features + i, new, only_if(warms_up, i < features))

"""The update of moving statistics under the default rule, as `maths.moving_average` defines it."""

import numpy as np

from keras_norm.kernels import calls, native
from keras_norm.kernels.calls import OPTIONS, floats, product, tensor
from keras_norm.kernels.normalization import COUNT, OFFSET, PIVOT, VARIANCE


def update(settings: int, record: int) -> int:
    """The options are the momentum, the steps of warm-up, and the counter that turns it off.

    The tensors are the statistics, then the old and the new mean, variance and counter.
    """
    momentum, steps, off = native.array_at(settings, calls.LONGEST, np.float64)[OPTIONS:][:3]
    n = product(tensor(record, 1)[1])
    statistics, count = floats(record, 0, 4 * n).reshape((4, n)), floats(record, 3, 1)[0]
    old_mean, old_variance = floats(record, 1, n), floats(record, 2, n)
    mean, variance = floats(record, 4, n), floats(record, 5, n)

    warming = count >= 0
    for f in range(n if count == 0 else 0):
        warming &= old_mean[f] == 0 and old_variance[f] == 1
    weight = np.float32(max(steps / (count + steps) if warming else 0, 1 - momentum))
    kept, any_valid = np.float32(1) - weight, False
    for f in range(n):
        mean[f], variance[f] = old_mean[f], old_variance[f]
        if statistics[COUNT, f] > 0 and statistics[VARIANCE, f] >= 0:
            mean[f] = mean[f] * kept + (statistics[PIVOT, f] + statistics[OFFSET, f]) * weight
            variance[f] = variance[f] * kept + statistics[VARIANCE, f] * weight
            any_valid = True
    floats(record, 6, 1)[0] = (count + 1 if warming else off) if any_valid else count
    return 1

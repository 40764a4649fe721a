"""Casts batch normalization and its cases with fixed statistics as calls of `normalization`.

The options are the operation, ReLU or `shift_first`, epsilon, and a bit for each reduced axis.
The tensors are those of the operation's namesake in `maths`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from keras_norm.kernels import calls, native, normalization
from keras_norm.kernels.calls import OPTIONS, THREADS, address, floats, product, tensor
from keras_norm.kernels.compiler import allocating, subroutine
from keras_norm.kernels.memory import prepare_output
from keras_norm.kernels.normalization import COUNT, PIVOT, VARIANCE, Features, inverse_deviation

BATCH_NORM, MEASURE, NORMALIZE, SCALE_SHIFT = range(4)
_OPERATION, _FLAG, _EPSILON, _REDUCED = range(OPTIONS, OPTIONS + 4)
_INPUTS = (3, 1, 5, 3)  # Of each operation, before its mask.


@subroutine
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    """A slice assignment takes a second to compile."""
    for i in range(len(source)):
        target[i] = source[i]


@allocating
def _kept_shape(settings: np.ndarray, record: int, at: int) -> np.ndarray:
    """The shape of x, which is tensor `at`, with a 1 for each reduced axis."""
    shape = tensor(record, at)[1]
    reduced = int(settings[_REDUCED])
    if settings[_OPERATION] == SCALE_SHIFT:
        scale = calls.broadcast_strides(tensor(record, at + 1)[1], shape)
        shift = calls.broadcast_strides(tensor(record, at + 2)[1], shape)
        for axis in range(len(shape)):
            reduced |= (scale[axis] + shift[axis] == 0) << axis
    kept = np.empty(len(shape), np.int64)
    for axis, length in enumerate(shape):
        kept[axis] = 1 if reduced >> axis & 1 else length
    return kept


@allocating
def _operand(record: int, index: int, kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A scale, a shift or the gradient of one, and the place of each feature in it."""
    dimensions = tensor(record, index)[1]
    places = calls.positions(kept, calls.broadcast_strides(dimensions, kept))
    return floats(record, index, product(dimensions)), places


@allocating
def _features(settings: np.ndarray, record: int, at: int, kept: np.ndarray) -> Features:
    operation, flag, count = settings[_OPERATION], settings[_FLAG], product(kept)
    rows = np.zeros((8, count), np.float32)
    statistics, gamma, beta = rows[:4], rows[4], rows[5]
    if operation == SCALE_SHIFT:
        scale, scale_places = _operand(record, at + 1, kept)
        shift, shift_places = _operand(record, at + 2, kept)
        for f in range(count):
            gamma[f], statistics[VARIANCE, f] = scale[scale_places[f]], 1
            if flag:
                statistics[PIVOT, f] = -shift[shift_places[f]]
            else:
                beta[f] = shift[shift_places[f]]
    elif operation == NORMALIZE:
        _copy(floats(record, at + 1, count), statistics[PIVOT])
        _copy(floats(record, at + 2, count), statistics[VARIANCE])
        gamma, beta = floats(record, at + 3, count), floats(record, at + 4, count)
    else:
        statistics = floats(record, 1 if at else -1, 4 * count).reshape((4, count))
        if not at:
            statistics[:] = 0
            statistics[COUNT] = product(tensor(record, at)[1]) // count
        if operation == BATCH_NORM:
            gamma, beta = floats(record, at + 1, count), floats(record, at + 2, count)
    floor = np.float32(0 if flag and operation != SCALE_SHIFT else np.nan)
    epsilon = np.float32(settings[_EPSILON])
    return Features(statistics, gamma, beta, rows[6:], epsilon, floor, operation <= MEASURE)


@allocating
def _sum_to_operand(gradient: np.ndarray, record: int, index: int, kept: np.ndarray) -> None:
    target, places = _operand(record, index, kept)
    sums = np.zeros(len(target))
    for f, place in enumerate(places):
        sums[place] += gradient[f]
    _copy(sums, target)


@allocating
def _write_gradients(settings: Any, record: int, features: Features, kept: np.ndarray) -> None:
    gamma, dbeta, dgamma = features.gamma, features.gradients[0], features.gradients[1]
    count = len(gamma)
    if settings[_OPERATION] == SCALE_SHIFT:
        for f in range(count if settings[_FLAG] else 0):
            dbeta[f] *= gamma[f]
        _sum_to_operand(dgamma, record, -2, kept)
        _sum_to_operand(dbeta, record, -1, kept)
        return
    _copy(dgamma, floats(record, -2, count))
    _copy(dbeta, floats(record, -1, count))
    if settings[_OPERATION] == NORMALIZE:
        dmean, dvariance = floats(record, -4, count), floats(record, -3, count)
        for f in range(count):
            inverse = inverse_deviation(features, f)
            dmean[f] = -gamma[f] * inverse * dbeta[f]
            dvariance[f] = -0.5 * gamma[f] * inverse * inverse * dgamma[f]


@allocating
def _full_mask(record: int, index: int, shape: np.ndarray) -> np.ndarray:
    start, dimensions = tensor(record, index)
    strides = calls.broadcast_strides(dimensions, shape)
    mask = native.array_at(start, product(dimensions), np.bool_)
    if len(mask) == product(shape):
        return mask
    outer = len(shape)
    while outer and strides[outer - 1] == 0:
        outer -= 1
    full, repeats = np.empty(product(shape), np.bool_), product(shape[outer:])
    for i, place in enumerate(calls.positions(shape[:outer], strides[:outer])):
        full[i * repeats : (i + 1) * repeats] = mask[place]
    return full


def kernel(dtype: Any, backward: bool, masked: bool) -> Callable[[int, int], int]:
    def batch_norm(settings_address: int, record: int) -> int:
        settings = native.array_at(settings_address, calls.LONGEST, np.float64)
        operation = int(settings[_OPERATION])
        at = (2 if operation == BATCH_NORM else 1) if backward else 0  # Behind dy and statistics.
        after_inputs, shape = at + _INPUTS[operation], tensor(record, at)[1]
        size, kept = product(shape), _kept_shape(settings, record, at)
        features = _features(settings, record, at, kept)
        x = native.array_at(address(record, at, size), size, dtype)
        mask = _full_mask(record, after_inputs, shape) if masked else None
        dy = native.array_at(address(record, 0, size), size, dtype) if backward else None
        out = x[:0]
        if operation != MEASURE:
            out = native.array_at(address(record, after_inputs + masked, size), size, dtype)
            prepare_output(np.intp(out.ctypes.data), out.nbytes)
        normalization.run(x, mask, dy, out, features, (shape, kept), settings[THREADS])
        if backward:
            _write_gradients(settings, record, features, kept)
        return 1

    return batch_norm

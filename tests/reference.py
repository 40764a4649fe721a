"""Each operation in float64 NumPy, written for clarity and independently of the package."""

import numpy as np


def _wide(*arrays):
    return [np.asarray(a, "float64") for a in arrays]


def moments(x, reduced, mask=None):
    """Mean, variance and count, with the reduced axes kept."""
    (x,) = _wide(x)
    mask = np.broadcast_to(True if mask is None else mask, x.shape)
    count = mask.sum(reduced, keepdims=True)
    mean = np.where(mask, x, 0).sum(reduced, keepdims=True) / np.maximum(count, 1)
    squares = np.where(mask, x - mean, 0) ** 2
    return mean, squares.sum(reduced, keepdims=True) / np.maximum(count, 1), count


def batch_norm(x, gamma, beta, reduced, *, epsilon=1e-3, mask=None, relu=False, statistics=None):
    x, gamma, beta = _wide(x, np.expand_dims(gamma, reduced), np.expand_dims(beta, reduced))
    if statistics is None:
        mean, variance, _ = moments(x, reduced, mask)
    else:
        mean, variance = _wide(*(np.expand_dims(s, reduced) for s in statistics))
    y = gamma * (x - mean) / np.sqrt(variance + epsilon) + beta
    return np.maximum(y, 0) if relu else y


def batch_norm_gradients(dy, x, gamma, beta, reduced, *, epsilon=1e-3, mask=None, relu=False):
    """By the chain rule through the variance and the mean, one step at a time."""
    if relu:
        dy = dy * (batch_norm(x, gamma, beta, reduced, epsilon=epsilon, mask=mask) > 0)
    dy, x, gamma = _wide(dy, x, np.expand_dims(gamma, reduced))
    mean, variance, count = moments(x, reduced, mask)
    weight = (1 if mask is None else mask) / np.maximum(count, 1)
    deviation = np.sqrt(variance + epsilon)
    dvariance = (dy * gamma * (x - mean) * -0.5 / deviation**3).sum(reduced, keepdims=True)
    dmean = (-dy * gamma / deviation).sum(reduced, keepdims=True)
    dx = dy * gamma / deviation + weight * (dvariance * 2 * (x - mean) + dmean)
    return dx, (dy * (x - mean) / deviation).sum(reduced), dy.sum(reduced)


def ghost_batches(examples, size):
    starts = [i * size for i in range(max(examples // size, 1))]
    return [slice(a, b) for a, b in zip(starts, [*starts[1:], examples], strict=True)]


def _window_sum(x, axes, before, after):
    for axis in axes:
        maps = np.moveaxis(x, axis, 0)
        sums = [maps[max(i - before, 0) : i + after + 1].sum(0) for i in range(len(maps))]
        x = np.moveaxis(np.stack(sums), 0, axis)
    return x


def cross_map_norm(x, window, alpha, beta, k, axes):
    (x,) = _wide(x)
    return x * (k + alpha * _window_sum(x**2, axes, *window)) ** -beta


def cross_map_norm_gradient(dy, x, window, alpha, beta, k, axes):
    dy, x = _wide(dy, x)
    base = k + alpha * _window_sum(x**2, axes, *window)
    dbase = dy * x * -beta * base ** (-beta - 1)
    return dy * base**-beta + 2 * alpha * x * _window_sum(dbase, axes, *window[::-1])


def directional_derivative(function, x, direction, step=1e-5):
    """Central differences."""
    x, direction = _wide(x, direction)
    return (function(x + step * direction) - function(x - step * direction)) / (2 * step)


ACTIVATIONS = {
    "linear": lambda z: z,
    "relu": lambda z: np.maximum(z, 0),
    "relu6": lambda z: np.clip(z, 0, 6),
    "leaky_relu": lambda z: np.where(z > 0, z, 0.2 * z),
    "silu": lambda z: z * (1 + np.tanh(z / 2)) / 2,
    "hard_silu": lambda z: z * np.clip(z + 3, 0, 6) / 6,
    "tanh": np.tanh,
}


def away_from_kinks(dy, z, margin=1e-3):
    """Where rounding decides the side of a kink, either gradient is right."""
    distance = np.min([np.abs(z - kink) for kink in (-3, 0, 3, 6)], axis=0)
    return np.where(distance < margin, 0, dy).astype("float32")

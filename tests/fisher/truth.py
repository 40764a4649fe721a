"""Fisher blocks by a loop over examples, with finite differences of a float64 NumPy model."""

import keras
import numpy as np
from keras import layers

from keras_norm import MovingStatsNormalization, ScaleShift
from tests.support import array, assert_close


def softmax(z, axis=-1):
    e = np.exp(z - z.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


ACTIVATIONS = {"linear": lambda z: z, "relu": lambda z: np.maximum(z, 0), "tanh": np.tanh}


def learned(layer):
    if isinstance(layer, layers.RMSNormalization):
        return [layer.scale]
    return [v for v in (layer.gamma, layer.beta) if v is not None]


def randomized(model, seed=0):
    """Weights far from their initial values, and a 0 in each gamma that has several entries."""
    rng = np.random.default_rng(seed)
    for variable in model.weights:
        value = rng.normal(0, 0.6, variable.shape)
        if variable.name in ("gamma", "scale") and value.size > 1:
            value += 1
            value.flat[0] = 0
        variable.assign(0.5 + value**2 if variable.name == "moving_variance" else value)
    return model


def _standardized(x, axes, epsilon):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def apply(layer, x, values):
    """A layer in NumPy, without a final softmax or sigmoid. `values` are by `id(variable)`."""

    def along(variable, axis, absent=None):
        if variable is None:
            return absent
        kept = np.atleast_1d(axis).astype(int) % x.ndim
        return values[id(variable)].reshape([n if a in kept else 1 for a, n in enumerate(x.shape)])

    activation = getattr(getattr(layer, "activation", None), "__name__", "linear")
    activation = ACTIVATIONS.get(activation, ACTIVATIONS["linear"])
    match layer:
        case keras.Sequential():
            for inner in layer.layers:
                x = apply(inner, x, values)
            return x
        case layers.Dense():
            return activation(x @ values[id(layer.kernel)] + values[id(layer.bias)])
        case layers.Flatten():
            return x.reshape(len(x), -1)
        case layers.Embedding():
            return values[id(layer.embeddings)][x.astype(int)]
        case layers.TimeDistributed():
            return np.stack([apply(layer.layer, step, values) for step in x.swapaxes(0, 1)], 1)
        case layers.Activation() | layers.Dropout() | layers.Softmax():
            return activation(x)
        case ScaleShift():
            scale = along(layer.gamma, layer.axis, 1 if layer.scale is False else layer.scale)
            shift = along(layer.beta, layer.shift_axis, layer.shift)
            return scale * (x + shift) if layer.shift_first else scale * x + shift
        case layers.RMSNormalization():
            mean_square = (x**2).mean(tuple(layer.axis), keepdims=True)
            return x / np.sqrt(mean_square + layer.epsilon) * along(layer.scale, layer.axis)
        case MovingStatsNormalization() | layers.BatchNormalization():
            mean, variance = (
                along(v, layer.axis) for v in (layer.moving_mean, layer.moving_variance)
            )
            y = (x - mean) / np.sqrt(variance + layer.epsilon)
        case layers.LayerNormalization():
            y = _standardized(x, tuple(layer.axis), layer.epsilon)
        case layers.GroupNormalization():
            channels_first = np.moveaxis(x, layer.axis, 1)
            groups = _standardized(
                channels_first.reshape(len(x), layer.groups, -1), 2, layer.epsilon
            )
            y = np.moveaxis(groups.reshape(channels_first.shape), 1, layer.axis)
    return activation(y * along(layer.gamma, layer.axis, 1) + along(layer.beta, layer.axis, 0))


def _outputs_and_jacobian(forward, model, variables, example, step=1e-6):
    values = {id(v): array(v) for v in model.weights}
    columns = []
    for variable in variables:
        value = values[id(variable)]
        for index in np.ndindex(value.shape):
            original, ends = value[index], []
            for sign in (1, -1):
                value[index] = original + sign * step
                ends.append(forward(example[None], values)[0])
            value[index] = original
            columns.append((ends[0] - ends[1]) / (2 * step))
    return forward(example[None], values)[0], np.stack(columns, -1)


def block(model, layer, x, kind, *, targets=None, weights=None, forward=None):
    """The exact block, or the empirical one for dense `targets`. `weights` are by position."""
    forward = forward or (lambda x, values: apply(model, x, values))
    total = 0
    for i, example in enumerate(np.asarray(x, "float64")):
        z, jacobian = _outputs_and_jacobian(forward, model, learned(layer), example)
        weight = np.broadcast_to(1 if weights is None else weights[i], z.shape[:-1]).ravel()
        z, jacobian = z.reshape(len(weight), -1), jacobian.reshape(len(weight), z.shape[-1], -1)
        means = {"categorical": softmax, "binary": sigmoid, "gaussian": np.copy}[kind](z)
        if targets is not None:
            errors = means - np.reshape(targets[i], z.shape)
            gradient = np.einsum("t,tk,tkp->p", np.sqrt(weight), errors, jacobian)
            total += np.outer(gradient, gradient)
            continue
        for w, p, j in zip(weight, means, jacobian, strict=True):
            covariances = {
                "categorical": np.diag(p) - np.outer(p, p),
                "binary": np.diag(p * (1 - p)),
                "gaussian": np.eye(len(p)),
            }
            total += w * j.T @ covariances[kind] @ j
    return total / len(x)


def assert_blocks(estimate, x, kind, tolerance=1e-4, **options):
    for name, layer in estimate.layers.items():
        expected = block(estimate.model, layer, x, kind, **options)
        assert expected.any()
        if estimate.blocks[name].approx == "diagonal":
            expected = np.diag(expected.diagonal())
        assert_close(estimate.blocks[name].to_dense(), expected, tolerance)

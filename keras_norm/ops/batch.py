"""`moments` and `batch_norm`."""

from typing import Any

import keras
from keras import ops

from keras_norm import arguments, axes, backends
from keras_norm.backends.operations import Normalize
from keras_norm.maths import Tensor, working_dtype
from keras_norm.ops import replicas, tensors
from keras_norm.ops.training import Training, pooled_statistics


def check_virtual_batch_size(size: Any, reduced: axes.Axes | None = None) -> int | None:
    if size is None:
        return None
    if reduced is not None and 0 not in reduced:
        raise arguments.invalid("virtual_batch_size", size, "None while axis 0, the batch, is kept")
    return arguments.positive_integer("virtual_batch_size", size)


def _per_feature(name: str, value: Any, x: Tensor, kept: axes.Axes, dtype: str) -> Tensor:
    value = tensors.as_tensor(name, value)
    shape, sizes = axes.static_shape(value.shape), axes.static_shape(x.shape)
    expected = tuple(sizes[axis] for axis in kept)
    pairs = zip(shape, expected, strict=False)
    if len(shape) != len(expected) or any(m != n and None not in (m, n) for m, n in pairs):
        raise ValueError(
            f"Argument `{name}` must have the shape {expected}, that of the kept axes {kept}. "
            f"Received: {name} shape {shape}, input shape {sizes}"
        )
    return tensors.cast(value, dtype)


def moments(
    x: Tensor,
    axis: axes.AxisArgument | None = axes.LAST,
    *,
    reduce_axes: axes.AxisArgument | None = None,
    mask: Tensor = None,
    keepdims: bool = False,
    synchronized: bool = False,
) -> tuple[Tensor, Tensor]:
    """The mean and biased variance of each feature, accurate at any offset.

    Args:
        x: The input.
        axis: The axes to keep, as in the layer. `keras.ops.moments` names the others.
        reduce_axes: The axes to reduce, in place of `axis`.
        mask: True for the values that count. With none, the mean and variance are 0.
        keepdims: Whether to keep the reduced axes, with length 1.
        synchronized: Whether to pool the values of all replicas.

    Returns:
        `(mean, variance)`, in float32, or float64 for float64 inputs.
    """
    keepdims = arguments.flag("keepdims", keepdims)
    synchronized = arguments.flag("synchronized", synchronized)
    x = tensors.as_tensor("x", x)
    reduced = axes.reduced_axes(axis, reduce_axes, x.shape)
    dtype = working_dtype(tensors.float_dtype("x", x))
    if tensors.is_symbolic(x, mask):
        kept = axes.complement(reduced, len(x.shape))
        shape = axes.broadcast_shape(kept, x.shape) if keepdims else [x.shape[a] for a in kept]
        options = {"reduce_axes": reduced, "keepdims": keepdims, "synchronized": synchronized}
        return tensors.symbolic_call("moments", [(shape, dtype)] * 2, x=x, mask=mask, **options)
    group = replicas.find(True) if synchronized else None
    masks = tensors.aligned_mask(mask, x, reduced)
    measured = pooled_statistics(group, tensors.cast(x, dtype), masks, reduced)
    mean, variance = measured[0] + measured[1], measured[2]
    if keepdims and reduced:
        return ops.expand_dims(mean, reduced), ops.expand_dims(variance, reduced)
    return mean, variance


def batch_norm(
    x: Tensor,
    gamma: Tensor = None,
    beta: Tensor = None,
    *,
    mean: Tensor = None,
    variance: Tensor = None,
    axis: axes.AxisArgument | None = axes.LAST,
    reduce_axes: axes.AxisArgument | None = None,
    epsilon: float = 1e-3,
    mask: Tensor = None,
    activation: Any = None,
    virtual_batch_size: int | None = None,
    synchronized: bool = False,
    implementation: str = "auto",
) -> Tensor:
    """`activation(gamma * (x - mean) / sqrt(variance + epsilon) + beta)`.

    `gamma`, `beta`, `mean` and `variance` have the shape of the kept axes. Without `mean` and
    `variance`, the batch's own are used. The other arguments are those of
    `keras_norm.MovingStatsNormalization`.

    Returns:
        A tensor with the shape of `x` and its dtype, or Keras's default float for integers.
    """
    epsilon = arguments.non_negative("epsilon", epsilon)
    synchronized = arguments.flag("synchronized", synchronized)
    implementation = arguments.implementation(implementation)
    activation = keras.activations.get(activation)
    if (mean is None) != (variance is None):
        given = "mean" if variance is None else "variance"
        raise ValueError(f"Give both `mean` and `variance`, or neither. Received: only `{given}`")
    x = tensors.as_tensor("x", x)
    reduced = axes.reduced_axes(axis, reduce_axes, x.shape)
    kept, dtype = axes.complement(reduced, len(x.shape)), tensors.float_dtype("x", x)
    size = check_virtual_batch_size(virtual_batch_size, reduced)
    given_vectors = {"gamma": gamma, "beta": beta, "mean": mean, "variance": variance}
    vectors = {
        name: _per_feature(name, value, x, kept, working_dtype(dtype))
        for name, value in given_vectors.items()
        if value is not None
    }
    relu = activation is keras.activations.relu
    if tensors.is_symbolic(x, mask, *vectors.values()):
        y = tensors.symbolic_call(
            "batch_norm",
            [(x.shape, dtype)],
            x=x,
            mask=mask,
            **given_vectors,
            reduce_axes=reduced,
            epsilon=epsilon,
            activation="relu" if relu else None,
            virtual_batch_size=size,
            synchronized=synchronized,
            implementation=implementation,
        )
        return y if relu else activation(y)
    x, masks = tensors.cast(x, dtype), tensors.aligned_mask(mask, x, reduced)
    features = [ops.shape(x)[a] for a in kept]
    gamma = ops.ones(features, working_dtype(dtype)) if gamma is None else vectors["gamma"]
    beta = ops.zeros(features, working_dtype(dtype)) if beta is None else vectors["beta"]
    if mean is None:
        y, _ = Training(reduced, epsilon, relu, implementation, size, synchronized)(
            x, gamma, beta, masks
        )
    else:
        fixed = vectors["mean"], vectors["variance"]
        operation = Normalize(reduced, epsilon, relu)
        (y,) = backends.choose(implementation).run(operation, x, *fixed, gamma, beta, *masks)
    return y if relu else activation(y)

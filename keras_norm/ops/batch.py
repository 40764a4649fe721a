"""`moments` and `batch_norm`."""

from typing import Any

import keras
from keras import ops

from keras_norm import arguments, axes, backends
from keras_norm.maths import Tensor, working_dtype
from keras_norm.maths.activations import LINEAR, Activation
from keras_norm.maths.operations import Normalize
from keras_norm.ops import activations, replicas, tensors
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
    if not axes.agree(shape, expected):
        raise ValueError(
            f"Argument `{name}` must have the shape {expected}, that of the kept axes {kept}. "
            f"Received: {name} shape {shape}, input shape {sizes}"
        )
    return tensors.cast(value, dtype)


@backends.as_written
def moments(
    x: Tensor,
    axis: axes.AxisArgument | None = axes.LAST,
    *,
    reduce_axes: axes.AxisArgument | None = None,
    mask: Tensor = None,
    keepdims: bool = False,
    synchronized: arguments.Synchronized = False,
) -> tuple[Tensor, Tensor]:
    """The mean and biased variance of each feature, accurate at any offset.

    Args:
        x: The input.
        axis: The axes to keep, as in the layer. `keras.ops.moments` names the others.
        reduce_axes: The axes to reduce, in place of `axis`.
        mask: True for the values that count. With none, the mean and variance are 0.
        keepdims: Whether to keep the reduced axes, with length 1.
        synchronized: Whether to pool the values of all replicas, or on JAX over which named axes.

    Returns:
        `(mean, variance)`, in float32, or float64 for float64 inputs.

    Example:

    >>> [float(part[0]) for part in moments([[1.0], [3.0]])]
    [2.0, 1.0]
    """
    keepdims = arguments.flag("keepdims", keepdims)
    synchronized = arguments.synchronized(synchronized)
    x = tensors.as_tensor("x", x)
    reduced = axes.reduced_axes(axis, reduce_axes, x.shape)
    dtype = working_dtype(tensors.float_dtype("x", x))
    if tensors.is_symbolic(x, mask):
        kept = axes.complement(reduced, len(x.shape))
        shape = axes.broadcast_shape(kept, x.shape) if keepdims else [x.shape[a] for a in kept]
        options = {"reduce_axes": reduced, "keepdims": keepdims, "synchronized": synchronized}
        return tensors.symbolic_call("moments", [(shape, dtype)] * 2, x=x, mask=mask, **options)
    group = replicas.find(synchronized, x) if synchronized else None
    mask = tensors.aligned_mask(mask, x, reduced)
    measured = pooled_statistics(group, tensors.cast(x, dtype), mask, reduced)
    mean, variance = measured.mean, measured.variance
    if keepdims and reduced:
        return ops.expand_dims(mean, reduced), ops.expand_dims(variance, reduced)
    return mean, variance


@backends.as_written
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
    residual: Tensor = None,
    activation: Any = None,
    virtual_batch_size: int | None = None,
    synchronized: arguments.Synchronized = False,
    implementation: str = "auto",
) -> Tensor:
    """`activation(gamma * (x - mean) / sqrt(variance + epsilon) + beta + residual)`.

    Args:
        x: The input.
        gamma, beta: With the shape of the kept axes. By default, ones and zeros.
        mean, variance: Likewise. By default, the batch's own.
        axis: The kept axes.
        reduce_axes: The axes to reduce, in place of `axis`.
        epsilon: Added to the variance.
        mask: True for the values that count toward the batch's statistics.
        residual: A tensor with the shape of `x`, added before the activation.
        activation: Any Keras activation, as a name, a function or a layer.
        virtual_batch_size: Normalize contiguous groups of this many examples separately.
        synchronized: Whether to pool the values of all replicas, or on JAX over which named axes.
        implementation: `"auto"`, `"portable"`, `"numba"` or `"triton"`.

    Returns:
        A tensor with the shape of `x` and its dtype, or Keras's default float for integers.

    Example:

    >>> y = batch_norm([[1.0], [3.0]], epsilon=0, residual=[[0.5], [0.5]], activation="relu")
    >>> keras.ops.convert_to_numpy(y).tolist()
    [[0.0], [1.5]]
    """
    epsilon = arguments.non_negative("epsilon", epsilon)
    synchronized = arguments.synchronized(synchronized)
    implementation = arguments.implementation(implementation)
    if isinstance(activation, list):  # A node of a functional model keeps it in this form.
        fused: Activation | None = Activation(*activation)
    else:
        activation = keras.activations.get(activation)
        fused = activations.recognize(activation)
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
    if residual is not None:
        tensors.check_residual(tensors.as_tensor("residual", residual), x)
    if tensors.is_symbolic(x, mask, residual, *vectors.values()):
        y = tensors.symbolic_call(
            "batch_norm",
            [(x.shape, dtype)],
            x=x,
            mask=mask,
            residual=residual,
            **given_vectors,
            reduce_axes=reduced,
            epsilon=epsilon,
            activation=fused and list(fused),
            virtual_batch_size=size,
            synchronized=synchronized,
            implementation=implementation,
        )
        return y if fused else activation(y)
    features = [ops.shape(x)[a] for a in kept]
    inputs = {
        "x": tensors.cast(x, dtype),
        "gamma": ops.ones(features, working_dtype(dtype)) if gamma is None else vectors["gamma"],
        "beta": ops.zeros(features, working_dtype(dtype)) if beta is None else vectors["beta"],
        **vectors,
    }
    if residual is not None:
        inputs = tensors.with_residual(inputs, residual)
    if mask is not None:
        inputs["mask"] = tensors.aligned_mask(mask, x, reduced)
    if mean is None:
        y, _ = Training(reduced, epsilon, fused or LINEAR, implementation, size, synchronized)(
            inputs
        )
    else:
        operation = Normalize(reduced, epsilon, fused or LINEAR)
        y = backends.current().run(operation, inputs, implementation)["y"]
    y = tensors.cast(y, dtype)
    return y if fused else activation(y)

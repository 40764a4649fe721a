"""Runs a layer on the dense values of a ragged tensor."""

from collections.abc import Callable

import tensorflow as tf

from keras_norm.maths import Tensor, Tensors


def _flat(tensor: tf.RaggedTensor, ragged_rank: int) -> Tensor:
    """The values at the tensor's own rank, with all of its ragged axes merged into the first."""
    values = tensor.merge_dims(0, ragged_rank)
    return values[(slice(None), *[None] * ragged_rank)]


def over_ragged(function: Callable[..., Tensor], tensors: Tensors, axis: int) -> Tensor:
    """Without padding if the function may merge the ragged axes, and all tensors are ragged."""
    x, given = tensors["inputs"], {k: t for k, t in tensors.items() if hasattr(t, "shape")}
    ragged = {name: t for name, t in given.items() if isinstance(t, tf.RaggedTensor)}
    if axis > x.ragged_rank and len(ragged) == len(given):
        y = function(**tensors | {name: _flat(t, x.ragged_rank) for name, t in ragged.items()})
        return x.with_flat_values(y[(slice(None), *[0] * x.ragged_rank)])
    dense = tensors | {name: tensor.to_tensor() for name, tensor in ragged.items()}
    present = x.with_flat_values(tf.ones(tf.shape(x.flat_values)[:1], tf.bool)).to_tensor()
    if "mask" in dense:
        mask = tf.constant(True) if dense["mask"] is None else tf.cast(dense["mask"], tf.bool)
        present_here, mask = (
            t[(..., *[None] * (x.shape.rank - t.shape.rank))] for t in (present, mask)
        )
        dense["mask"] = present_here & mask
    return x.with_flat_values(tf.boolean_mask(function(**dense), present))

"""Rows and backend tensors from every kind of array that `fit` takes.

The kinds are told by their attributes, because their frameworks need not be installed.
"""

import numbers
import reprlib
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_norm import arguments
from keras_norm.maths import Tensor

KINDS = (
    "arrays, a list or dict of arrays, a tf.data.Dataset, a PyDataset, a DataLoader or a generator"
)


def is_array(value: object) -> bool:
    is_symbolic = isinstance(value, keras.KerasTensor)
    return not is_symbolic and (hasattr(value, "shape") or hasattr(value, "__array__"))


def _is_sparse(value: object) -> bool:
    """Whether it is a sparse array of SciPy, TensorFlow or JAX."""
    return any(hasattr(value, name) for name in ("tocoo", "dense_shape", "nse"))


def sliceable(name: str, values: Any) -> Any:
    """`values` as a nest of arrays that `rows` takes. A list of numbers or strings is one array."""

    def convert(value: Any) -> Any:
        if isinstance(value, list | tuple):
            plain = all(isinstance(v, numbers.Number | str | bytes) for v in tree.flatten(value))
            return np.asarray(value) if plain else None
        if value is None or tree.is_nested(value):
            return None  # Tells `traverse` to look inside.
        slices = hasattr(value, "iloc") or all(
            hasattr(value, attribute) for attribute in ("shape", "dtype", "__getitem__")
        )
        if is_array(value) and not (slices or _is_sparse(value)):
            value = np.asarray(value)
        if not (is_array(value) and len(value.shape)):
            raise arguments.invalid(name, reprlib.repr(value), f"{KINDS}, with a batch axis")
        return value.tocsr() if hasattr(value, "tocsr") else value

    return tree.traverse(convert, values)


def _entries(sparse: Any) -> tuple[np.ndarray, np.ndarray]:
    """The coordinates and the values that a sparse array stores."""
    if hasattr(sparse, "tocoo"):
        sparse = sparse.tocoo()
        order = np.lexsort((sparse.col, sparse.row))  # TensorFlow assumes this order.
        return np.stack([sparse.row, sparse.col], 1)[order], sparse.data[order]
    values = sparse.values if hasattr(sparse, "dense_shape") else sparse.data
    indices = np.asarray(sparse.indices)
    stored = (indices < tuple(sparse.shape)).all(1)  # JAX pads with coordinates out of range.
    return indices[stored], np.asarray(values)[stored]


def _sparse(kind: type, indices: np.ndarray, values: np.ndarray, shape: tuple[int, ...]) -> Any:
    """An instance of TensorFlow's or JAX's sparse class."""
    if hasattr(kind, "dense_shape"):
        return kind(indices.astype("int64"), values, shape)
    return kind((ops.convert_to_tensor(values), ops.convert_to_tensor(indices)), shape=shape)


def rows(value: Any, start: int, stop: int) -> Any:
    if value is None:
        return None
    if hasattr(value, "iloc"):
        return value.iloc[start:stop]
    if hasattr(value, "dense_shape"):  # A tf.SparseTensor has no slicing.
        return take(value, np.arange(start, min(stop, value.shape[0])))
    return value[start:stop]


def take(value: Tensor, chosen: np.ndarray) -> Tensor:
    """The rows of a tensor whose numbers are in `chosen`."""
    if not _is_sparse(value):
        return ops.take(value, chosen, axis=0) if ops.is_tensor(value) else value[chosen]
    indices, values = _entries(value)
    wanted = np.flatnonzero(np.isin(indices[:, 0], chosen))
    new_rows, places = np.nonzero(chosen[:, None] == indices[wanted, 0])
    indices = np.column_stack([new_rows, indices[wanted[places], 1:]])
    return _sparse(type(value), indices, values[wanted[places]], (len(chosen), *value.shape[1:]))


def _on_host(value: Any) -> np.ndarray:
    if _is_sparse(value):
        indices, values = _entries(value)
        value = np.zeros(tuple(value.shape), values.dtype)
        np.add.at(value, tuple(indices.T), values)
    elif hasattr(value, "iloc"):
        value = value.to_numpy().reshape(len(value), -1)  # As in `fit`, a series is a column.
    elif hasattr(value, "to_tensor"):  # Ragged.
        value = value.to_tensor()
    elif hasattr(value, "detach"):  # NumPy has no bfloat16.
        value = value.detach().cpu().to_dense()
        value = value.float() if "bfloat16" in str(value.dtype) else value
    value = np.asarray(value)
    if value.dtype == object and not any(isinstance(v, str | bytes) for v in value.flat):
        return value.astype(keras.config.floatx())
    return value


def to_tensor(value: Any, *, sparse: bool, floatx: bool) -> Tensor:
    """One array of a batch as a backend tensor. Strings stay in NumPy if the backend has none.

    Args:
        value: The array, or None.
        sparse: Whether a sparse array stays sparse, on a backend that has sparse tensors.
        floatx: Whether all floats become Keras's default float. NumPy's float64 always does.
    """
    if value is None:
        return None
    backend = keras.backend.backend()
    if _is_sparse(value) and sparse and backend in ("jax", "tensorflow"):
        kind = type(ops.one_hot([0], 1, sparse=True))  # Keras has no public name for it.
        indices, values = _entries(value)
        values = values.astype(keras.config.floatx()) if values.dtype == np.float64 else values
        value = _sparse(kind, indices, values, tuple(value.shape))
    elif _is_sparse(value) or not ops.is_tensor(value):
        value = _on_host(value)
        if value.dtype.kind in "OSU":
            return ops.convert_to_tensor(value, "string") if backend == "tensorflow" else value
        # A copy, because PyTorch takes neither negative strides nor read-only memory.
        value = value.astype(keras.config.floatx() if value.dtype == np.float64 else value.dtype)
    value = ops.convert_to_tensor(value)
    if floatx and "float" in str(value.dtype):
        return ops.convert_to_tensor(value, keras.config.floatx())
    return value

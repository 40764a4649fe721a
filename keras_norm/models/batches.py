"""Batches of backend tensors from anything that `fit` takes."""

import contextlib
import itertools
import math
import numbers
import reprlib
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from keras_norm import arguments

Batch = tuple[Any, Any, Any]

_INFINITE_CARDINALITY = -1  # tf.data's value.
_KINDS = (
    "arrays, a list or dict of arrays, a tf.data.Dataset, a PyDataset, a DataLoader or a generator"
)


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and not isinstance(value, keras.KerasTensor)


def _sliceable(name: str, values: Any) -> Any:
    """`values` as a nest of arrays whose first axis can be sliced."""

    def leaf(value: Any) -> Any:
        if value is not None and not (_is_array(value) and len(value.shape)):
            raise arguments.invalid(name, reprlib.repr(value), f"{_KINDS}, with a batch axis")
        return value.tocsr() if hasattr(value, "tocsr") else value

    leaves = tree.flatten(values)
    if isinstance(values, (list, tuple)) and all(isinstance(v, numbers.Number) for v in leaves):
        return np.asarray(values)
    return tree.map_structure(leaf, values)


def _rows(value: Any, start: int, stop: int) -> Any:
    if value is None:
        return None
    if hasattr(value, "iloc"):
        return value.iloc[start:stop]
    if hasattr(value, "dense_shape"):  # A tf.SparseTensor has no slicing.
        return _dense(value, start, stop)
    return value[start:stop]


def _dense(sparse: Any, start: int, stop: int) -> np.ndarray:
    indices, values = np.asarray(sparse.indices), np.asarray(sparse.values)
    rows = np.zeros((min(stop, sparse.shape[0]) - start, *sparse.shape[1:]), values.dtype)
    chosen = (start <= indices[:, 0]) & (indices[:, 0] < stop)
    rows[(indices[chosen, 0] - start, *indices[chosen, 1:].T)] = values[chosen]
    return rows


def _tensor(value: Any) -> Any:
    if value is None:
        return None
    if not ops.is_tensor(value):
        if hasattr(value, "iloc"):
            value = value.to_numpy().reshape(len(value), -1)  # As in `fit`, a series is a column.
        elif hasattr(value, "toarray"):
            value = value.toarray()
        elif hasattr(value, "dense_shape"):
            value = _dense(value, 0, value.shape[0])
        elif hasattr(value, "detach"):
            value = value.detach().cpu()
        value = np.asarray(value)
        if value.dtype == object and not any(isinstance(v, (str, bytes)) for v in value.flat):
            value = value.astype(keras.config.floatx())
        if value.dtype.kind in "OSU":
            is_tensorflow = keras.backend.backend() == "tensorflow"
            return ops.convert_to_tensor(value, "string") if is_tensorflow else value
        # A copy, because PyTorch takes neither negative strides nor read-only memory.
        value = value.astype(keras.config.floatx() if value.dtype == np.float64 else value.dtype)
    return ops.convert_to_tensor(value)


def _length(dataset: Any) -> float | None:
    """The number of batches: infinity if they never end, and None if that is not known."""
    if isinstance(dataset, keras.utils.PyDataset):
        return math.inf if dataset.num_batches is None else dataset.num_batches
    if hasattr(dataset, "cardinality"):
        count = int(dataset.cardinality())
        return math.inf if count == _INFINITE_CARDINALITY else count if count >= 0 else None
    with contextlib.suppress(TypeError):  # A DataLoader over a stream has a `__len__` that fails.
        return len(dataset) if isinstance(dataset, Sized) else None
    return None


def verbosity(verbose: Any) -> int:
    if verbose not in ("auto", 0, 1, 2):
        raise arguments.invalid("verbose", verbose, "'auto', 0, 1 or 2")
    return 1 if verbose == "auto" else int(verbose)


class Batches:
    """Checked data. Each iteration is one pass that yields `(x, y, sample_weight)`.

    `name` is what error messages call `x`. The other arguments are those of `iterate`.
    """

    def __init__(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        batch_size: int | None = 32,
        steps: int | None = None,
        verbose: str | int = "auto",
        name: str = "x",
    ) -> None:
        self.name = name
        self.batch_size = arguments.positive_integer(
            "batch_size", 32 if batch_size is None else batch_size
        )
        self.steps = None if steps is None else arguments.positive_integer("steps", steps)
        self.verbose = verbosity(verbose)
        self._arrays, self._dataset = None, None
        given = {name: x, "y": y, "sample_weight": sample_weight}
        if _is_array(x) or tree.is_nested(x):
            self._arrays = tuple(itertools.starmap(_sliceable, given.items()))
            length: float | None = math.ceil(self._examples() / self.batch_size)
        elif isinstance(x, Iterable) and not isinstance(x, (str, bytes, keras.KerasTensor)):
            for other in ("y", "sample_weight"):
                if given[other] is not None:
                    requirement = f"None when `{name}` yields batches, which must hold it instead"
                    raise arguments.invalid(other, reprlib.repr(given[other]), requirement)
            self._dataset, length = x, _length(x)
        else:
            raise arguments.invalid(name, x, _KINDS)
        if length == 0:
            raise self._empty()
        if length == math.inf and steps is None:
            raise arguments.invalid("steps", steps, f"a number of batches, as `{name}` never ends")
        self.length = None if length is None else int(min(length, self.steps or math.inf))

    @property
    def holds_arrays(self) -> bool:
        return self._dataset is None

    @property
    def repeatable(self) -> bool:
        """Whether a second pass starts again. A generator goes on from where it stopped."""
        return not isinstance(self._dataset, Iterator)

    def _examples(self) -> int:
        sizes = [int(v.shape[0]) for v in tree.flatten(self._arrays) if v is not None]
        if len(set(sizes)) > 1:
            raise ValueError(
                f"All arrays given with `{self.name}` must hold the same number of examples. "
                f"Received: arrays of lengths {sizes}"
            )
        return sizes[0] if sizes else 0

    def _empty(self) -> ValueError:
        return ValueError(
            f"Argument `{self.name}` must hold at least one batch. If it is a generator that has "
            "been used up, create it again. Received: no batches"
        )

    def _source(self) -> Iterator[Batch]:
        if self._dataset is None:
            for start in range(0, self._examples(), self.batch_size):
                stop = start + self.batch_size
                yield tree.map_structure(lambda v, a=start, b=stop: _rows(v, a, b), self._arrays)
        else:
            yield from map(keras.utils.unpack_x_y_sample_weight, self._dataset)

    def __iter__(self) -> Iterator[Batch]:
        dataset = self._dataset if isinstance(self._dataset, keras.utils.PyDataset) else None
        progress = keras.utils.Progbar(self.length or self.steps, verbose=self.verbose)
        done = 0
        if dataset is not None:
            dataset.on_epoch_begin()
        for done, batch in enumerate(itertools.islice(self._source(), self.steps), 1):
            yield tree.map_structure(_tensor, batch)
            progress.update(done, finalize=False)
        if dataset is not None:
            dataset.on_epoch_end()
        if not done:
            raise self._empty()
        progress.target = done
        progress.update(done, finalize=True)


def iterate(
    x: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    batch_size: int | None = 32,
    steps: int | None = None,
    verbose: str | int = "auto",
) -> Iterator[Batch]:
    """One pass of `(x, y, sample_weight)` batches of backend tensors, with None where absent.

    The arguments are checked at once, and only one batch is in memory at a time.

    Args:
        x: Arrays, tensors or pandas objects, alone or in lists and dicts. Or a `tf.data.Dataset`,
            `PyDataset`, `DataLoader` or generator of `x`, `(x, y)` or `(x, y, sample_weight)`.
        y: The targets, if `x` holds arrays.
        sample_weight: The examples' weights, if `x` holds arrays.
        batch_size: Examples per batch, if `x` holds arrays. The last batch may be smaller.
        steps: The greatest number of batches. Data that never ends needs it.
        verbose: 0 is silent, 1 or `"auto"` shows a progress bar, and 2 prints one line.
    """
    return iter(Batches(x, y, sample_weight, batch_size=batch_size, steps=steps, verbose=verbose))

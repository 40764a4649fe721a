"""Batches of backend tensors from anything that `fit` takes."""

import contextlib
import functools
import itertools
import math
import reprlib
import sys
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import keras
from keras import tree

from keras_norm import arguments
from keras_norm.models import arrays, prediction
from keras_norm.models.prediction import Batch
from keras_norm.models.spool import Spool

MOST_RECORDED_BATCHES = 50_000
"""Data of unknown length that goes on for longer is taken to be endless."""

_INFINITE_CARDINALITY = -1  # tf.data's value.


def _is_distributed(dataset: object) -> bool:
    return any(cls.__name__ == "DistributedDatasetInterface" for cls in type(dataset).__mro__)


def _length(dataset: Any) -> float | None:
    """The number of batches: infinity if they never end, and None if that is not known."""
    if isinstance(dataset, keras.utils.PyDataset):
        return math.inf if dataset.num_batches is None else dataset.num_batches
    if hasattr(dataset, "cardinality"):
        count = int(dataset.cardinality if _is_distributed(dataset) else dataset.cardinality())
        return math.inf if count == _INFINITE_CARDINALITY else count if count >= 0 else None
    with contextlib.suppress(TypeError):  # A DataLoader over a stream has a `__len__` that fails.
        if isinstance(dataset, Sized):
            return math.inf if len(dataset) == sys.maxsize else len(dataset)  # Grain's infinity.
    return None


def _replica_parts(batch: Batch) -> Iterator[Batch]:
    """The parts of a distributed batch that hold examples."""
    leaves = [
        leaf.values if type(leaf).__name__ == "PerReplica" else itertools.repeat(leaf)
        for leaf in tree.flatten(batch)
    ]
    replicas = max((len(leaf) for leaf in leaves if isinstance(leaf, Sized)), default=1)
    for part in itertools.islice(zip(*leaves, strict=False), replicas):
        if next(leaf for leaf in part if leaf is not None).shape[0]:
            yield tree.pack_sequence_as(batch, part)


def verbosity(verbose: str | int) -> int:
    if verbose not in ("auto", 0, 1, 2):
        raise arguments.invalid("verbose", verbose, "'auto', 0, 1 or 2")
    return 1 if verbose == "auto" else int(verbose)


class Batches:
    """Data that has been checked, and is read one batch at a time.

    Args:
        x: Arrays of any kind, alone or in lists and dicts. Or a `tf.data.Dataset`, distributed or
            not, a `PyDataset`, `DataLoader` or generator of `x`, `(x, y)` or
            `(x, y, sample_weight)`.
        y: The targets, if `x` holds arrays.
        sample_weight: The examples' weights, if `x` holds arrays.
        batch_size: Examples per batch, if `x` holds arrays. The last batch may be smaller.
        steps: The greatest number of batches. Data that never ends needs it.
        name: What error messages call `x`.

    Attributes:
        length: The number of batches, if it is known.
        arrays_in_x: The number of arrays in the `x` of the last batch that was read.
        recording: The copy that `record` made, if any.
    """

    def __init__(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        batch_size: int | None = 32,
        steps: int | None = None,
        name: str = "x",
    ) -> None:
        self.name, self.arrays_in_x = name, 0
        self.batch_size = arguments.positive_integer(
            "batch_size", 32 if batch_size is None else batch_size
        )
        self.steps = None if steps is None else arguments.positive_integer("steps", steps)
        self.recording: Spool | None = None
        self._arrays, self._dataset = None, None
        given = {name: x, "y": y, "sample_weight": sample_weight}
        if arrays.is_array(x) or tree.is_nested(x):
            self._arrays = tuple(itertools.starmap(arrays.sliceable, given.items()))
            length: float | None = math.ceil(self._examples() / self.batch_size)
        elif isinstance(x, Iterable) and not isinstance(x, str | bytes | keras.KerasTensor):
            for other in ("y", "sample_weight"):
                if given[other] is not None:
                    requirement = f"None when `{name}` yields batches, which must hold it instead"
                    raise arguments.invalid(other, reprlib.repr(given[other]), requirement)
            self._dataset, length = x, _length(x)
        else:
            raise arguments.invalid(name, x, arrays.KINDS)
        if length == 0:
            raise self._empty()
        if length == math.inf and steps is None:
            raise arguments.invalid("steps", steps, f"a number of batches, as `{name}` never ends")
        known = length is not None and not _is_distributed(x)  # Each replica's part is a batch.
        self.length = int(min(length or 0, self.steps or math.inf)) if known else None

    @property
    def repeatable(self) -> bool:
        """Whether a second pass starts again. A generator goes on from where it stopped."""
        return not isinstance(self._dataset, Iterator)

    @property
    def fixed(self) -> bool:
        """Whether every pass is sure to give the same batches in the same order."""
        return self._dataset is None or self.recording is not None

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
        """One pass, in the data's own types."""
        dataset = self._dataset
        if self.recording is not None:
            yield from map(self.recording.get, range(self.length or 0))
        elif dataset is None:
            for start in range(0, self._examples(), self.batch_size)[: self.steps]:
                part = functools.partial(arrays.rows, start=start, stop=start + self.batch_size)
                yield tree.map_structure(part, self._arrays)
        else:
            if isinstance(dataset, keras.utils.PyDataset):
                dataset.on_epoch_begin()
            for item in itertools.islice(dataset, self.steps):
                batch = keras.utils.unpack_x_y_sample_weight(item)
                yield from _replica_parts(batch) if _is_distributed(dataset) else [batch]
            if isinstance(dataset, keras.utils.PyDataset):
                dataset.on_epoch_end()

    def record(self, max_bytes: float, *, required: bool = True) -> None:
        """Make the data `fixed`, by a copy in temporary files of at most `max_bytes`.

        Data that does not fit raises an error if the copy is `required`, and else stays as it is.
        """
        if self.fixed:
            return
        spool, count = Spool(max_bytes), 0
        for count, batch in enumerate(self._source(), 1):
            endless = count > MOST_RECORDED_BATCHES and not (self.length or self.steps)
            if endless or not spool.put(count - 1, batch):
                spool.clear()
                if not (endless or required):
                    return
                raise ValueError(
                    f"Argument `{self.name}` must be copied to disk to be read several times. The "
                    f"copy may take `max_bytes={max_bytes:.0f}` and half of the free space, and "
                    f"without `steps`, {MOST_RECORDED_BATCHES:,} batches. Pass `steps` to say how "
                    f"many to use, or raise `max_bytes`. Received: {count:,} batches or more"
                )
        self.recording, self.length = spool, count

    def _prepare(self, model: keras.Layer | None, batch: Batch) -> Batch:
        batch = prediction.separate_targets(model, batch)
        self.arrays_in_x = len(tree.flatten(batch[0]))
        x, *targets = prediction.preprocess(model, batch)
        inputs = getattr(model, "inputs", None)
        sparse = not inputs or any(getattr(t, "sparse", False) for t in tree.flatten(inputs))
        convert = functools.partial(arrays.to_tensor, floatx=self._dataset is None)
        x = tree.map_structure(functools.partial(convert, sparse=sparse), x)
        y, weights = tree.map_structure(functools.partial(convert, sparse=False), targets)
        if prediction.has_own_step(model):  # `predict` hands it a dataset's targets too.
            x = keras.utils.pack_x_y_sample_weight(x, *(() if self._arrays else (y, weights)))
        return x, y, weights

    def read(self, model: keras.Layer | None = None, verbose: int = 0) -> Iterator[Batch]:
        """One pass of `(inputs, y, sample_weight)`, with `inputs` ready for `prediction.run`."""
        progress, done = keras.utils.Progbar(self.length or self.steps, verbose=verbose), 0
        for done, batch in enumerate(self._source(), 1):
            yield self._prepare(model, batch)
            progress.update(min(done, progress.target or done), finalize=False)
        if not done:
            raise self._empty()
        progress.target = done
        progress.update(done, finalize=True)

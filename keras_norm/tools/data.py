"""The inputs of a tool's `data` argument, read as often as the tool needs."""

import pickle
import tempfile
import weakref
from collections.abc import Iterator
from typing import IO, Any

import keras
from keras import tree

from keras_norm.models.batches import Batches, verbosity


def without_targets(x: Any, model: keras.Layer) -> Any:
    """A batch's inputs, if the model's own show that `x` is `(x, y)` or `(x, y, sample_weight)`."""
    inputs = len(getattr(model, "inputs", None) or ())
    if isinstance(x, tuple) and len(x) in (2, 3) and len(tree.flatten(x[0])) == inputs:
        return x[0]
    return x


class Inputs:
    """Each iteration is one pass over the batches of `x`.

    Attributes:
        length: The number of batches, if it is known.
    """

    def __init__(self, data: Any, batch_size: int, steps: int | None, verbose: str | int) -> None:
        self._batches = Batches(data, batch_size=batch_size, steps=steps, verbose=0, name="data")
        self.length, self.verbose = self._batches.length, verbosity(verbose)
        self.repeatable, self.steps = self._batches.repeatable, self._batches.steps
        self._file: IO[bytes] | None = None

    def record(self) -> None:
        """Make every later pass the same, by reading it from a temporary file."""
        if self._file is not None or self._batches.holds_arrays:
            return
        file, length = tempfile.TemporaryFile(), 0  # noqa: SIM115
        weakref.finalize(self, file.close)
        for x in self:
            # PyTorch would pickle the whole tensor that a batch is a view of.
            pickle.dump(
                tree.map_structure(lambda t: t.clone() if hasattr(t, "clone") else t, x), file
            )
            length += 1
        self._file, self.length = file, length

    def __iter__(self) -> Iterator[Any]:
        if self._file is None:
            yield from (x for x, _, _ in self._batches)
        else:
            self._file.seek(0)
            for _ in range(self.length or 0):
                yield pickle.load(self._file)

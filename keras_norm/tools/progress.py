"""One progress bar over several passes through the data."""

from collections.abc import Iterable, Iterator
from typing import Any

import keras


class Progress:
    """It expects `passes` passes of `batches` batches each. `batches` is the length of the last."""

    def __init__(self, batches: int | None, passes: int, verbose: int) -> None:
        self._bar = keras.utils.Progbar(batches and batches * passes, verbose=verbose)
        self._passes, self._done, self.batches = passes, 0, 0

    def over(self, batches: Iterable[Any]) -> Iterator[Any]:
        start = self._done
        for batch in batches:
            yield batch
            self._done += 1
            if self._bar.target is not None:  # Shared layers take more passes than planned.
                self._bar.target = max(self._bar.target, self._done)
            self._bar.update(self._done, finalize=False)
        self.batches = self._done - start
        if self._bar.target is None:
            self._bar.target = self.batches * self._passes

    def finish(self) -> None:
        self._bar.target = self._done
        self._bar.update(self._done, finalize=True)

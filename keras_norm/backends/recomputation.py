"""Lets a recomputed call see the values that its first run saw, though they were updated since."""

import collections

import keras

from keras_norm.maths import Tensor, ops

type History = collections.deque[tuple[Tensor, Tensor]]

MOST_PENDING_CALLS = 64


def new_history() -> History:
    return collections.deque(maxlen=MOST_PENDING_CALLS)


def recall(history: History, batch: Tensor, values: Tensor, repeated: bool) -> Tensor:
    """Note `values` in a layer's history, or find those that were noted with the nearest `batch`.

    The nearest, because sums on an accelerator may differ from run to run.
    """
    if not repeated:
        history.appendleft((batch, values))
    if not (repeated and history):
        return values
    distances = ops.stack([keras.ops.sum(abs(seen - batch)) for seen, _ in history])
    noted = ops.stack([noted for _, noted in history])
    return keras.ops.take(noted, keras.ops.argmin(distances), axis=0)

"""Statistics across the devices that share a batch."""

import contextlib
import threading
from collections.abc import Iterator

from keras import ops

from keras_norm import backends
from keras_norm.arguments import Synchronized
from keras_norm.backends.base import Replicas
from keras_norm.maths import Tensor
from keras_norm.maths.reduction import pad
from keras_norm.maths.statistics import Statistics, unstack


class _Scope(threading.local):
    alone = False


_scope = _Scope()


@contextlib.contextmanager
def unreplicated() -> Iterator[None]:
    """Within this context, training calls on this thread exchange nothing with other devices.

    Use it for a call of a synchronized layer that the other replicas do not make.

    Returns:
        A context manager.

    Example:

    >>> from keras_norm import MovingStatsNormalization
    >>> with unreplicated():
    ...     y = MovingStatsNormalization(synchronized=True)(np.ones((8, 4)), training=True)
    """
    previous, _scope.alone = _scope.alone, True
    try:
        yield
    finally:
        _scope.alone = previous


def find(synchronized: Synchronized, x: Tensor) -> Replicas | None:
    replicas = backends.current().replicas(synchronized, x)
    return None if replicas is None or _scope.alone else replicas


def gather(replicas: Replicas, values: Tensor, axis: int) -> Tensor:
    """Every replica's `values`, stacked along `axis`. Adding zeros loses no digits."""
    shape = [1] * (len(values.shape) + 1)
    shape[axis] = replicas.size
    own = ops.reshape(ops.equal(ops.arange(replicas.size), replicas.rank), shape)
    return replicas.sum(ops.where(own, ops.expand_dims(values, axis), 0))


def of_each(replicas: Replicas, own: Statistics) -> Statistics:
    """Every replica's statistics along a new first axis, by one collective."""
    return unstack(gather(replicas, own.stacked(), 1))


def concatenate(replicas: Replicas, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Every replica's `rows` in order, and the position of this replica's first."""
    count = ops.shape(rows)[0]
    counts = ops.cast(gather(replicas, ops.cast(count, "float32"), 0), "int32")
    start = ops.sum(ops.where(ops.arange(replicas.size) < replicas.rank, counts, 0))
    # A last row of zeros stands in for the rows of the others.
    padded = pad(rows, 0, 0, 1)
    positions = ops.arange(ops.sum(counts)) - start
    own = ops.logical_and(positions >= 0, positions < count)
    return replicas.sum(ops.take(padded, ops.where(own, positions, count), axis=0)), start

"""The update of a layer's moving statistics."""

from typing import Any

from keras_norm.maths import Tensor
from keras_norm.maths.arrays import namespace

WARMUP_STEPS = 19
WARMUP_OFF = -1.0
"""The counter of a layer whose statistics were not fresh at its first update."""


def _schedule(
    counting: str | None, momentum: float, valid: Tensor, state: tuple[Tensor, ...]
) -> tuple[Any, list[Tensor]]:
    """A function from a momentum to the batch's weight, and the next counter if there is one."""
    ops, count = namespace(valid), state[-1]
    if counting == "batches":
        total = momentum * count + 1
        return lambda _: 1 / total, [ops.where(ops.any(valid), total, count)]
    if counting is None:
        return lambda momentum: 1 - momentum, []
    fresh = ops.all(ops.logical_and(state[0] == 0, state[1] == 1))
    warming = ops.logical_or(count > 0, ops.logical_and(count == 0, fresh))
    least = ops.where(warming, WARMUP_STEPS / (count + WARMUP_STEPS), 0)
    counter = ops.where(ops.any(valid), ops.where(warming, count + 1, WARMUP_OFF), count)
    return lambda momentum: ops.maximum(least, 1 - momentum), [counter]


def updated(
    statistics: Tensor,
    *state: Tensor,
    momentum: float,
    renorm_momentum: float | None,
    epsilon: float,
    counting: str | None,
) -> list[Tensor]:
    """The next `state`: the layer's non-trainable weights.

    Unless `counting` is None, the last counts `"warmup"` steps or averaged `"batches"`.
    """
    ops = namespace(statistics)
    mean, variance = statistics[0] + statistics[1], statistics[2]
    # A mean that is not finite makes the variance NaN, and NaN fails the comparison.
    valid = ops.logical_and(statistics[3] > 0, variance >= 0)
    weight_for, counter = _schedule(counting, momentum, valid, state)

    def follow(momentum: float, *pairs: tuple[Tensor, Tensor]) -> list[Tensor]:
        weight = weight_for(momentum)
        return [ops.where(valid, old * (1 - weight) + new * weight, old) for old, new in pairs]

    if renorm_momentum is None:
        return follow(momentum, (state[0], mean), (state[1], variance)) + counter
    deviation = ops.sqrt(variance + epsilon)
    moving_mean, moving_deviation = follow(momentum, (state[0], mean), (state[2], deviation))
    moving_variance = ops.maximum(moving_deviation * moving_deviation - epsilon, 0)
    renorm = follow(renorm_momentum, (state[3], mean), (state[4], deviation))
    return [
        moving_mean,
        ops.where(valid, moving_variance, state[1]),
        moving_deviation,
        *renorm,
        *counter,
    ]

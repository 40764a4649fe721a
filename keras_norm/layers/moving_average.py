"""The update of a layer's moving statistics."""

from typing import Any, NamedTuple

from keras_norm.maths import Tensor

WARMUP_STEPS = 19
WARMUP_OFF = -1.0
"""The counter of a layer whose statistics were not fresh at its first update."""


class Rule(NamedTuple):
    momentum: float
    renorm_momentum: float | None
    epsilon: float
    warmup: bool
    averaging: bool = False


def updated(xp: Any, rule: Rule, statistics: Tensor, *state: Tensor) -> list[Tensor]:
    """The next `state`: the layer's non-trainable weights. `xp` is NumPy or `keras.ops`."""
    mean, variance = statistics[0] + statistics[1], statistics[2]
    # A mean that is not finite makes the variance NaN, and NaN fails the comparison.
    valid = xp.logical_and(statistics[3] > 0, variance >= 0)
    if rule.warmup:
        step = state[-1]
        fresh = xp.all(xp.logical_and(state[0] == 0, state[1] == 1))
        warming = xp.logical_or(step > 0, xp.logical_and(step == 0, fresh))
        least_weight = xp.where(warming, WARMUP_STEPS / (step + WARMUP_STEPS), 0)
        counter = [xp.where(xp.any(valid), xp.where(warming, step + 1, WARMUP_OFF), step)]
    elif rule.averaging:
        total = rule.momentum * state[-1] + 1
        counter = [xp.where(xp.any(valid), total, state[-1])]
    else:
        counter = []

    def follow(old: Tensor, new: Tensor, momentum: float) -> Tensor:
        weight = xp.maximum(least_weight, 1 - momentum) if rule.warmup else 1 - momentum
        weight = 1 / total if rule.averaging else weight
        return xp.where(valid, old * (1 - weight) + new * weight, old)

    moving_mean = follow(state[0], mean, rule.momentum)
    if rule.renorm_momentum is None:
        return [moving_mean, follow(state[1], variance, rule.momentum), *counter]
    deviation = xp.sqrt(variance + rule.epsilon)
    moving_deviation = follow(state[2], deviation, rule.momentum)
    moving_variance = xp.maximum(moving_deviation * moving_deviation - rule.epsilon, 0)
    return [
        moving_mean,
        xp.where(valid, moving_variance, state[1]),
        moving_deviation,
        follow(state[3], mean, rule.renorm_momentum),
        follow(state[4], deviation, rule.renorm_momentum),
        *counter,
    ]

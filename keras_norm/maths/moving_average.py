"""The update of a layer's moving statistics.

A warm-up lasts only while nobody else touches the layer. To notice that, `last_written` holds what
the last update left: the flat moving mean, the flat moving variance, and the rate of that update.
It starts as zeros, ones and 0. Once anything differs, `update_count` becomes `WARMUP_OFF` for good.
"""

from typing import NamedTuple

from keras_norm.maths import Tensor, Tensors, ops
from keras_norm.maths.statistics import Statistics

WARMUP_STEPS = 19
WARMUP_OFF = -1.0


class Rule(NamedTuple):
    """A rate is `1 - momentum`: the weight of the batch. It is a number or a scalar tensor."""

    rate: Tensor
    renorm_rate: Tensor = 0.0
    epsilon: Tensor = 0.0


def snapshot(mean: Tensor, variance: Tensor, rate: Tensor) -> Tensor:
    """A value for `last_written`."""
    return ops.concatenate([ops.reshape(part, (-1,)) for part in (mean, variance, rate)])


def _interpolate(old: Tensor, new: Tensor, weight: Tensor) -> Tensor:
    if hasattr(ops, "lerp"):  # One operation in place of four.
        return ops.lerp(old, new, weight)
    return old * (1 - weight) + new * weight


def _warm_up(state: Tensors, rate: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """The least weight that the batch gets, and the next count."""
    count = state["update_count"]
    # The sign makes any rate match before the first update, and none once the warm-up is off.
    present = snapshot(state["moving_mean"], state["moving_variance"], ops.sign(count) * rate)
    over = ops.any(present != state["last_written"])
    if not isinstance(rate, float) or rate == 0:
        over = over | (rate == 0)
    least = ops.where(over, 0, WARMUP_STEPS / (count + WARMUP_STEPS))
    return least, ops.where(over, WARMUP_OFF, count + ops.cast(ops.any(valid), count.dtype))


def updated(statistics: Statistics, state: Tensors, rule: Rule) -> Tensors:
    """The next `state`, whose keys are the names of the layer's variables.

    With `last_written`, `update_count` counts the steps of a warm-up. Without it, that is the
    number of batches which the statistics are worth. A size of None stands for more than 0.
    """
    # A mean that is not finite makes the variance NaN, and NaN fails the comparison.
    valid = statistics.variance >= 0
    if statistics.size is not None:
        valid = valid & (statistics.size > 0)
    new, least, rate = dict(state), None, rule.rate
    if "last_written" in state:
        least, new["update_count"] = _warm_up(state, rate, valid)
    elif "update_count" in state:
        batches = (1 - rate) * state["update_count"] + 1
        rate = 1 / batches
        new["update_count"] = ops.where(ops.any(valid), batches, state["update_count"])

    def follow(rate: Tensor, **targets: Tensor) -> None:
        weight = rate if least is None else ops.maximum(least, rate)
        for name, target in targets.items():
            new[name] = ops.where(valid, _interpolate(state[name], target, weight), state[name])

    mean = statistics.mean
    if "moving_stddev" in state:
        deviation = ops.sqrt(statistics.variance + rule.epsilon)
        follow(rate, moving_mean=mean, moving_stddev=deviation)
        follow(rule.renorm_rate, renorm_mean=mean, renorm_stddev=deviation)
        variance = ops.maximum(new["moving_stddev"] * new["moving_stddev"] - rule.epsilon, 0)
        new["moving_variance"] = ops.where(valid, variance, state["moving_variance"])
    else:
        follow(rate, moving_mean=mean, moving_variance=statistics.variance)
    if "last_written" in state:
        used = ops.clip(new["update_count"], 0, 1) * rate
        new["last_written"] = snapshot(new["moving_mean"], new["moving_variance"], used)
    return new

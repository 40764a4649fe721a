"""Emits the update of moving statistics in place, as `maths.moving_average.updated` defines it."""

from keras_norm.kernels.cpu.batch_norm.features import table
from keras_norm.kernels.cpu.runtime.emitting import Array, Fields, Variable, loop, when
from keras_norm.kernels.cpu.runtime.request import REQUEST, SETTINGS
from keras_norm.kernels.cpu.runtime.vectors import FLOAT, WIDTH, Value, first_lanes
from keras_norm.maths.statistics import Statistics


def update(address: Value) -> None:
    """Update the state of the request at `address` from its statistics."""
    request = Fields(address, REQUEST)
    settings, features = Fields(request.settings, SETTINGS), request.moving_mean.size
    rate, count = settings.rate.to(FLOAT), Array(request.update_count.data)
    moving = {"mean": Array(request.moving_mean.data), "var": Array(request.moving_variance.data)}
    written = table(request.last_written.data, (*moving, "rate"), features)
    rows = Statistics(**table(request.statistics.data, Statistics._fields, features))
    warms_up = request.last_written.size > 0
    averages = (request.update_count.size > 0) & ~warms_up

    weight, over, any_valid = Variable(rate), Variable(rate.equals(0)), Variable(Value.of(0) > 0)
    with when(warms_up):
        sign = (count[0] > 0).choose(1.0, (count[0] < 0).choose(-1.0, 0.0))
        over.value |= ~written["rate"][0].equals(sign * rate)
        for at in loop(0, features, WIDTH):
            lanes = first_lanes(features - at)
            for name, array in moving.items():
                over.value |= (~array.load(at, lanes).equals(written[name].load(at, lanes))).any()
        steps = settings.warmup_steps.to(FLOAT)
        weight.value = over.value.choose(0, steps / (count[0] + steps)).at_least(rate)
    with when(averages):
        weight.value = 1 / ((1 - rate) * count[0] + 1)

    for at in loop(0, features, WIDTH):
        lanes = first_lanes(features - at)
        batch = Statistics(*[row.load(at, lanes) for row in rows])
        valid = (batch.variance >= 0) & (batch.size > 0)
        any_valid.value |= valid.any()
        for name, target in {"mean": batch.mean, "var": batch.variance}.items():
            old = moving[name].load(at, lanes)
            new = valid.choose(old * (1 - weight.value) + target * weight.value, old)
            moving[name].store(at, new, lanes)
            with when(warms_up):
                written[name].store(at, new, lanes)

    with when(warms_up):
        count[0] = over.value.choose(settings.warmup_off, count[0] + any_valid.value.choose(1, 0))
        written["rate"][0] = count[0].clip(0, 1) * rate
    with when(averages & any_valid.value):
        count[0] = (1 - rate) * count[0] + 1

"""Emits what is done once for each feature of a part: coefficients, statistics and gradients.

The loops over the tensors see only a table of coefficients:

    z = (x - centre) * scale + shift + residual
    dx = dz * scale + (x - centre) * slope + bias

They return a table of sums in float64. Of `w`, which is `x - centre` going forward and `dz` going
backward, that has the sum, the sum of products with `x - centre`, and under a mask the count.
"""

from collections.abc import Iterator

import numpy as np

from keras_norm.kernels.cpu.batch_norm.plan import PLAN
from keras_norm.kernels.cpu.runtime import native
from keras_norm.kernels.cpu.runtime.emitting import Array, Fields, Variable, loop
from keras_norm.kernels.cpu.runtime.native import ADDRESS, INTEGER
from keras_norm.kernels.cpu.runtime.request import REQUEST, SETTINGS, Variant
from keras_norm.kernels.cpu.runtime.vectors import DOUBLE, FLOAT, WIDTH, Value, first_lanes, zeros
from keras_norm.maths.statistics import Statistics

COEFFICIENTS = ("centre", "scale", "shift", "slope", "bias")
SUMS = ("total", "products", "count")
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_MOST_CANCELLATION = 32  # The squared offset over the variance, beyond which sums are repeated.

PART = native.structure(
    plan=ADDRESS,
    kernel=ADDRESS,
    group=INTEGER,
    first_slot=INTEGER,
    slots=INTEGER,
    first_feature=INTEGER,
    features=INTEGER,
    coefficients=ADDRESS,  # By feature.
    sums=ADDRESS,  # By feature: `sum_tables` tables that are yet to be added up.
    sum_tables=INTEGER,
    slot_coefficients=ADDRESS,
    slot_sums=ADDRESS,  # A table for each task.
)


def is_measured(variant: Variant) -> bool:
    """Whether the statistics are the input's own."""
    return variant.operation in ("BatchNorm", "Measure")


def summed(variant: Variant) -> tuple[str, ...]:
    """The names of the sums that the variant takes."""
    return SUMS if variant.masked and not variant.is_backward else SUMS[:2]


def table(
    address: Value, names: tuple[str, ...], stride: Value, dtype: str = "float32"
) -> dict[str, Array]:
    """The rows of a table by name."""
    size = np.dtype(dtype).itemsize
    return {name: Array(address + stride * (i * size), dtype) for i, name in enumerate(names)}


class _Features:
    """Iterating moves through a part's features, a vector at a time."""

    def __init__(self, variant: Variant, address: Value) -> None:
        self.variant, self.part = variant, Fields(address, PART)
        self.plan = Fields(self.part.plan, PLAN)
        self.request = Fields(self.plan.request, REQUEST)
        self.epsilon = Fields(self.request.settings, SETTINGS).epsilon.to(FLOAT)
        self.coefficients = table(self.part.coefficients, COEFFICIENTS, self.plan.stride)

    def __iter__(self) -> Iterator[Value]:
        count, first = self.part.features, self.part.first_feature
        for self.index in loop(0, count, WIDTH):
            self.lanes, self.feature = first_lanes(count - self.index), first + self.index
            yield self.index

    def _tensor(self, name: str) -> Array:
        return Array(getattr(self.request, name).data)

    def _statistics(self) -> Statistics:
        rows = table(self.request.statistics.data, Statistics._fields, self.plan.features)
        return Statistics(**rows)

    def read(self, name: str) -> Value:
        return self._tensor(name).load(self.feature, self.lanes)

    def write(self, **vectors: Value) -> None:
        for name, vector in vectors.items():
            self._tensor(name).store(self.feature, vector, self.lanes)

    def read_statistics(self) -> Statistics:
        if is_measured(self.variant):
            return self._statistics().map(lambda row: row.load(self.feature, self.lanes))
        return Statistics(self.read("mean"), zeros(), self.read("variance"), None)

    def write_statistics(self, statistics: Statistics) -> None:
        for row, vector in zip(self._statistics(), statistics, strict=True):
            row.store(self.feature, vector, self.lanes)

    def set_coefficients(self, **vectors: Value) -> None:
        for name, vector in vectors.items():
            self.coefficients[name].store(self.index, vector)

    def inverse_deviation(self, statistics: Statistics) -> Value:
        return 1 / (statistics.variance + self.epsilon).sqrt()

    def standardize(self, statistics: Statistics) -> None:
        scale = self.read("gamma") * self.inverse_deviation(statistics)
        shift = self.read("beta") - statistics.offset * scale
        self.set_coefficients(centre=statistics.pivot, scale=scale, shift=shift)

    def sums(self) -> dict[str, Value]:
        totals = {name: Variable(zeros(DOUBLE)) for name in summed(self.variant)}
        stride = self.plan.stride
        rows = table(self.part.sums, SUMS, stride, "float64")
        for number in loop(0, self.part.sum_tables):
            for name, total in totals.items():
                total.value += rows[name].load(number * stride * len(SUMS) + self.index)
        return {name: total.value for name, total in totals.items()}


def set_up(variant: Variant, part: Value) -> None:
    """Set the coefficients that the first pass needs."""
    features = _Features(variant, part)
    for _ in features:
        if variant.operation == "ScaleAndShift":
            shift = features.read("shift")
            centre, shift = (shift * -1, zeros()) if variant.shift_first else (zeros(), shift)
            features.set_coefficients(centre=centre, scale=features.read("scale"), shift=shift)
        elif is_measured(variant) and not variant.is_backward:
            features.set_coefficients(centre=zeros())
        else:
            features.standardize(features.read_statistics())


def conclude_statistics(variant: Variant, part: Value) -> Value:
    """Move each centre to its mean. Returns whether one was too far off to trust the variance."""
    features, repeat = _Features(variant, part), Variable(Value.of(0) > 0)
    values = (features.request.x.size // features.plan.features).to(DOUBLE).filled()
    for index in features:
        sums = features.sums()
        count = sums.get("count", values)
        share = 1 / count.at_least(1)
        offset = sums["total"] * share
        variance = sums["products"] * share - offset * offset
        overflowed = ~(sums["products"] <= _FLOAT32_MAX)
        inexact = overflowed | (offset * offset > variance * _MOST_CANCELLATION)
        repeat.value |= (features.lanes & (abs(offset) < np.inf) & inexact).any()
        mean = features.coefficients["centre"].load(index) + offset
        pivot, variance = mean.to(FLOAT), overflowed.choose(np.nan, variance.at_least(0))
        statistics = Statistics(pivot, mean - pivot, variance, count).map(lambda v: v.to(FLOAT))
        features.write_statistics(statistics)
        if variant.operation == "Measure":
            features.set_coefficients(centre=pivot)
        else:
            features.standardize(statistics)
    return repeat.value


def conclude_gradients(variant: Variant, part: Value) -> None:
    """Write the gradients of the per-feature inputs, and set the coefficients of dx."""
    features = _Features(variant, part)
    for index in features:
        sums, scale = features.sums(), features.coefficients["scale"].load(index)
        total, products = sums["total"], sums["products"]
        if variant.operation == "ScaleAndShift":
            features.write(dscale=products, dshift=total * scale if variant.shift_first else total)
            continue
        statistics = features.read_statistics()
        inverse = features.inverse_deviation(statistics)
        dgamma = (products - statistics.offset * total) * inverse
        features.write(dgamma=dgamma, dbeta=total)
        if is_measured(variant):
            share = scale * -1 / statistics.size.at_least(1)
            slope = share * dgamma * inverse
            features.set_coefficients(slope=slope, bias=share * total - slope * statistics.offset)
        else:
            features.write(dmean=scale * total * -1, dvariance=dgamma * scale * inverse * -0.5)

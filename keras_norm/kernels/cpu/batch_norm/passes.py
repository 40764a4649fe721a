"""Emits the two passes over the tensors: one sums, the other writes y or dx.

Both take a few rows at a time and go down them slot by slot, so that coefficients and float32
sums stay in registers. `features` defines the coefficients and the sums.
"""

import math
from typing import NamedTuple

from keras_norm.kernels.cpu.batch_norm.activations import ACTIVATIONS
from keras_norm.kernels.cpu.batch_norm.features import (
    COEFFICIENTS,
    PART,
    SUMS,
    is_measured,
    summed,
    table,
)
from keras_norm.kernels.cpu.batch_norm.plan import PLAN
from keras_norm.kernels.cpu.runtime.emitting import Array, Fields, Variable, loop, when
from keras_norm.kernels.cpu.runtime.request import REQUEST, SETTINGS, Variant
from keras_norm.kernels.cpu.runtime.vectors import FLOAT, WIDTH, Value, first_lanes, zeros

Vectors = dict[str, Value]


class _Work(NamedTuple):
    """What one vector gives: outputs to store, and the two factors of the sums, if any."""

    outputs: Vectors
    weight: Value | None = None
    centred: Value | None = None
    counted: Value | None = None


def _zero_outside(keep: Value | None, values: Value) -> Value:
    return values if keep is None else keep.choose(values, 0)


class _Pass:
    def __init__(self, variant: Variant, sums: bool, address: Value) -> None:
        part = Fields(address, PART)
        plan = Fields(part.plan, PLAN)
        request = Fields(plan.request, REQUEST)
        self.variant, self.sum_names = variant, summed(variant) if sums else ()
        self.pitch, self.run, self.step, self.ahead = plan.pitch, plan.run, plan.step, plan.ahead
        self.stride, self.slope = plan.stride, Fields(request.settings, SETTINGS).slope.to(FLOAT)
        self.coefficients = table(part.slot_coefficients, COEFFICIENTS, self.stride)
        self.tensors = {
            name: Array(getattr(request, name).data, "bool" if name == "mask" else variant.dtype)
            for name in ("x", "residual", "mask", "y", "dy", "dx", "dresidual")
        }

    def _compute(self, at: Value, lanes: Value | None, c: Vectors) -> _Work:
        """The arithmetic of `maths.batch_norm` on the vector `at` a position."""
        variant, activation = self.variant, ACTIVATIONS[self.variant.activation]

        def load(name: str) -> Value:
            self.tensors[name].prefetch(at + self.ahead)
            return self.tensors[name].load(at, lanes)

        def before_activation() -> Value:
            z = _zero_outside(usable, centred.multiply_add(c["scale"], c["shift"]))
            return z + load("residual") if variant.has_residual else z

        x, counted = load("x"), load("mask") if variant.masked else None
        usable = None if counted is None else counted | (abs(x) < math.inf)
        centred = _zero_outside(usable, x - c["centre"])
        if not variant.is_backward:
            if not self.sum_names:
                return _Work({"y": activation.value(before_activation(), self.slope)})
            centred = _zero_outside(counted, centred)
            return _Work({}, centred, centred, counted)

        if variant.has_residual and not self.sum_names:
            dz = load("dresidual")  # The first pass left it, which saves reading two tensors.
        else:
            dz = activation.gradient(load("dy"), before_activation(), self.slope)
        outputs, dz = {"dresidual": dz} if variant.has_residual else {}, _zero_outside(usable, dz)
        if not self.sum_names:
            through_statistics = _zero_outside(counted, centred.multiply_add(c["slope"], c["bias"]))
            return _Work({"dx": dz.multiply_add(c["scale"], through_statistics)})
        if not is_measured(variant):  # Then dx needs no sums, and this is the only pass.
            outputs["dx"] = dz * c["scale"]
        return _Work(outputs, dz, centred)

    def _finish(
        self, work: _Work, at: Value, sums: dict[str, Variable], lanes: Value | None = None
    ) -> None:
        self._store(work, at, lanes)
        self._add(work, sums, lanes)

    def _store(self, work: _Work, at: Value, lanes: Value | None = None) -> None:
        for name, vector in work.outputs.items():
            self.tensors[name].prefetch(at + self.ahead)
            self.tensors[name].store(at, vector, lanes)

    def _add(self, work: _Work, sums: dict[str, Variable], lanes: Value | None) -> None:
        if work.weight is not None and work.centred is not None:
            weight, centred = _zero_outside(lanes, work.weight), _zero_outside(lanes, work.centred)
            sums["total"].value += weight
            sums["products"].value = weight.multiply_add(centred, sums["products"].value)
        if work.counted is not None:
            sums["count"].value += _zero_outside(lanes, work.counted.choose(1.0, 0.0))

    def columns(
        self, first: Value, stop: Value, slot: Value, lanes: Value | None, totals: dict[str, Array]
    ) -> None:
        """One vector of slots, in the rows that start from position `first` to `stop`."""
        c = {name: row.load(slot, lanes) for name, row in self.coefficients.items()}
        sums = {name: Variable(zeros()) for name in self.sum_names}
        for at in loop(first + slot, stop + slot, self.pitch):
            self._finish(self._compute(at, lanes, c), at, sums, lanes)
        for name, total in sums.items():
            totals[name].store(slot, totals[name].load(slot) + total.value)

    def runs(self, first: Value, stop: Value, slot: Value, totals: dict[str, Array]) -> None:
        """One slot's runs, in the rows that start from position `first` to `stop`."""
        c = {name: row[slot].filled() for name, row in self.coefficients.items()}
        sums = {name: Variable(zeros()) for name in self.sum_names}
        # Partial stores are slow on some processors, so the last vector overlaps the one before.
        # It is read first and written last, because the output may be the memory of an input.
        new_lanes = ~first_lanes((0 - self.run) & (WIDTH - 1))
        for start in loop(first + slot * self.run, stop + slot * self.run, self.pitch):
            last = start + self.run - WIDTH
            tail = self._compute(last, None, c)
            for at in loop(start, last, WIDTH):
                self._finish(self._compute(at, None, c), at, sums)
            self._store(tail, last)
            self._add(tail, sums, new_lanes)
        for name, total in sums.items():
            totals[name][slot] += total.value.total()


def sweep(
    variant: Variant, sums: bool, part: Value, start: Value, rows: Value, slots: Value, out: Value
) -> None:
    """Pass over `slots` of `rows` rows from position `start`. Any sums are added to table `out`."""
    own = _Pass(variant, sums, part)
    totals, whole = table(out, SUMS, own.stride, "float64"), slots & -WIDTH
    end, leap = start + rows * own.pitch, own.step * own.pitch
    for first in loop(start, end, leap):
        stop = (first + leap).at_most(end)
        with when(own.run > 1):
            for slot in loop(0, slots):
                own.runs(first, stop, slot, totals)
        with when(own.run.equals(1)):
            for slot in loop(0, whole, WIDTH):
                own.columns(first, stop, slot, None, totals)
            with when(whole < slots):
                own.columns(first, stop, whole, first_lanes(slots - whole), totals)

"""Emits the two passes over the tensors: one sums, the other writes y or dx.

They take a few rows at a time and go down them slot by slot, so that coefficients and float32 sums
stay in registers. Only wide rows are taken in the order of memory.
`features` defines the coefficients and the sums.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from keras_norm.kernels.cpu.batch_norm.activations import ACTIVATIONS, COSTLY
from keras_norm.kernels.cpu.batch_norm.features import (
    COEFFICIENTS,
    PART,
    SUMS,
    is_measured,
    summed,
    table,
)
from keras_norm.kernels.cpu.batch_norm.plan import PLAN
from keras_norm.kernels.cpu.runtime import compiler
from keras_norm.kernels.cpu.runtime.emitting import (
    Array,
    Fields,
    Variable,
    finish_streaming,
    loop,
    on_stack,
    when,
)
from keras_norm.kernels.cpu.runtime.native import CACHE_LINE
from keras_norm.kernels.cpu.runtime.request import REQUEST, SETTINGS, Variant
from keras_norm.kernels.cpu.runtime.vectors import FLOAT, WIDTH, Value, first_lanes, zeros

Vectors = dict[str, Value]
Totals = dict[str, Array]

_LONGEST_SUM = 32 * WIDTH  # In float32. Equal terms all round the same way, which adds up.
_AHEAD = 1024  # The fewest elements between a prefetch and its load.
_AHEAD_IN_ORDER = 768  # A whole row ahead would push the coefficients out of the first-level cache.
_WIDE = 16 * WIDTH  # Columns from which a row repays loading the coefficients for each vector.
_WIDEST = 128 * WIDTH  # Columns whose float32 sums have room on the stack.


class _Work(NamedTuple):
    """What one vector gives: outputs to store, and the factors of the sums, if any."""

    outputs: Vectors
    weight: Value | None = None
    centred: Value | None = None
    counted: Value | None = None


def _zero_outside(keep: Value | None, values: Value) -> Value:
    return values if keep is None else keep.choose(values, 0)


def _holder_of_dz(variant: Variant) -> str | None:
    """The output in which the first backward pass leaves dz for the second, if that pays."""
    if variant.has_residual:
        return "dresidual"
    exact = variant.dtype == "float32"
    return "dx" if exact and variant.activation in COSTLY and is_measured(variant) else None


def _streamable(variant: Variant) -> list[str]:
    """The outputs that may bypass the caches. Streaming has been measured only on x86."""
    if variant.dtype != "float32" or not compiler.x86_has("sse2"):
        return []
    return ["y", "dresidual"] + ["dx"] * (_holder_of_dz(variant) != "dx")


class _Prefetcher:
    """Goes through the coming rows in the order of memory, which is much quicker than down them."""

    def __init__(self, width: Value, pitch: Value) -> None:
        self.width, self.pitch, self.at, self.row_end = width, pitch, Variable(0), Variable(0)

    def restart(self, row: Value) -> None:
        self.at.value, self.row_end.value = row, row + self.width

    def stay_in_band(self) -> None:
        beyond = self.at.value >= self.row_end.value
        self.at.value += beyond.choose(self.pitch - self.width, 0)
        self.row_end.value += beyond.choose(self.pitch, 0)


class _Pass:
    def __init__(self, variant: Variant, sums: bool, address: Value, slots: Value) -> None:
        part = Fields(address, PART)
        plan = Fields(part.plan, PLAN)
        request = Fields(plan.request, REQUEST)
        self.variant, self.sum_names = variant, summed(variant) if sums else ()
        self.pitch, self.run, self.step, self.stride = plan.pitch, plan.run, plan.step, plan.stride
        self.slope = Fields(request.settings, SETTINGS).slope.to(FLOAT)
        self.coefficients = table(part.slot_coefficients, COEFFICIENTS, self.stride)
        self.prefetcher = _Prefetcher(slots * self.run, self.pitch)
        self.tensors = {
            name: Array(getattr(request, name).data, "bool" if name == "mask" else variant.dtype)
            for name in ("x", "residual", "mask", "y", "dy", "dx", "dresidual")
        }
        self.is_large, self.streams, self.prefetched = plan.streams > 0, {}, dict(self.tensors)
        for name in _streamable(variant):
            x, data = request.x.data, getattr(request, name).data
            in_place = data.equals(x) | data.equals(request.dy.data)  # Then it is cached already.
            self.streams[name] = self.is_large & (data % CACHE_LINE).equals(0) & ~in_place
            if name == "dresidual" and is_measured(variant):
                self.streams[name] &= self.run.equals(1)  # Runs stay cached for the second pass.
            self.prefetched[name] = Array(self.streams[name].choose(x, data))

    def _arithmetic(self, load: Callable[[str], Value], c: Vectors) -> _Work:
        """That of `maths.batch_norm`, on one vector with coefficients `c`."""
        variant, activation = self.variant, ACTIVATIONS[self.variant.activation]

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

        holder = _holder_of_dz(variant)
        if holder and not self.sum_names:
            dz = load(holder)
        else:
            dz = activation.gradient(load("dy"), before_activation(), self.slope)
        outputs, dz = {holder: dz} if holder else {}, _zero_outside(usable, dz)
        if not self.sum_names:
            through_statistics = _zero_outside(counted, centred.multiply_add(c["slope"], c["bias"]))
            return _Work({"dx": dz.multiply_add(c["scale"], through_statistics)})
        if not is_measured(variant):  # Then dx needs no sums, and this is the only pass.
            outputs["dx"] = dz * c["scale"]
        return _Work(outputs, dz, centred)

    def _compute(self, at: Value, c: Vectors, lanes: Value | None = None) -> _Work:
        touched: list[str] = []

        def load(name: str) -> Value:
            touched.append(name)
            return self.tensors[name].load(at, lanes)

        work = self._arithmetic(load, c)
        for name in dict.fromkeys([*touched, *work.outputs]):
            self.prefetched[name].prefetch(self.prefetcher.at.value)
        self.prefetcher.at.value += WIDTH
        return work

    def _store(self, work: _Work, at: Value, lanes: Value | None = None) -> None:
        for name, vector in work.outputs.items():
            if lanes is None and name in self.streams:
                self.tensors[name].stream(at, vector, self.streams[name])
            else:
                self.tensors[name].store(at, vector, lanes)

    def _add(self, work: _Work, sums: dict[str, Variable], lanes: Value | None) -> None:
        if work.weight is not None and work.centred is not None:
            weight, centred = _zero_outside(lanes, work.weight), _zero_outside(lanes, work.centred)
            sums["total"].value += weight
            sums["products"].value = weight.multiply_add(centred, sums["products"].value)
        if work.counted is not None:
            sums["count"].value += _zero_outside(lanes, work.counted.choose(1.0, 0.0))

    def _vector(
        self, at: Value, c: Vectors, sums: dict[str, Variable], lanes: Value | None = None
    ) -> None:
        work = self._compute(at, c, lanes)
        self._store(work, at, lanes)
        self._add(work, sums, lanes)

    def _columns(self, slots: Value) -> Iterator[tuple[Value, Vectors, Value | None]]:
        """Each vector of slots, with its coefficients, and its lanes if it is not whole."""

        def at(slot: Value, lanes: Value | None) -> tuple[Value, Vectors, Value | None]:
            return slot, {n: row.load(slot, lanes) for n, row in self.coefficients.items()}, lanes

        whole = slots & -WIDTH
        for slot in loop(0, whole, WIDTH):
            yield at(slot, None)
        with when(whole < slots):
            yield at(whole, first_lanes(slots - whole))

    def along_rows(self, first: Value, stop: Value, slots: Value, totals: Totals) -> None:
        """Take the rows that start from position `first` to `stop`, in the order of memory."""
        partial = {name: on_stack(_WIDEST // WIDTH) for name in self.sum_names}
        for row in partial.values():
            for slot in loop(0, slots, WIDTH):
                row.store(slot, zeros())
        near = _AHEAD_IN_ORDER // (2 if self.variant.is_backward else 1)  # It has more tensors.
        next_in_band = (self.pitch + _AHEAD - 1) // self.pitch * self.pitch
        ahead = slots.equals(self.pitch).choose(near, next_in_band)
        for start in loop(first, stop, self.pitch):
            self.prefetcher.restart(start + ahead)
            for slot, c, lanes in self._columns(slots):
                sums = {name: Variable(row.load(slot)) for name, row in partial.items()}
                self._vector(start + slot, c, sums, lanes)
                for name, row in partial.items():
                    row.store(slot, sums[name].value)
        for name, row in partial.items():
            for slot in loop(0, slots, WIDTH):
                totals[name].store(slot, totals[name].load(slot) + row.load(slot))

    def down_columns(self, first: Value, stop: Value, slots: Value, totals: Totals) -> None:
        """Take the columns of the rows that start from position `first` to `stop`."""
        for slot, c, lanes in self._columns(slots):
            sums = {name: Variable(zeros()) for name in self.sum_names}
            for at in loop(first + slot, stop + slot, self.pitch):
                self._vector(at, c, sums, lanes)
            self.prefetcher.stay_in_band()
            for name, total in sums.items():
                totals[name].store(slot, totals[name].load(slot) + total.value)

    def _runs(self, first: Value, stop: Value, slot: Value, totals: Totals, single: bool) -> None:
        c = {name: row[slot].filled() for name, row in self.coefficients.items()}
        sums = {name: Variable(zeros()) for name in self.sum_names}

        def flush() -> None:
            for name, total in sums.items():
                totals[name][slot] += total.value.total()
                total.value = zeros()

        for start in loop(first + slot * self.run, stop + slot * self.run, self.pitch):
            if single:
                self._vector(start, c, sums)
                continue
            # Partial stores are slow on some processors, so the last vector overlaps the one
            # before. It is read first and written last, as an output may be an input's memory.
            last = start + self.run - WIDTH
            tail = self._compute(last, c)
            for at in loop(start, last, WIDTH):
                self._vector(at, c, sums)
                with when(((at - start) % _LONGEST_SUM).equals(_LONGEST_SUM - WIDTH)):
                    flush()
            self._store(tail, last)
            self._add(tail, sums, ~first_lanes((0 - self.run) & (WIDTH - 1)))
        flush()

    def down_runs(
        self, first: Value, stop: Value, slots: Value, totals: Totals, single: bool
    ) -> None:
        """Take the runs, each perhaps a `single` vector, of the rows from `first` to `stop`."""
        for slot in loop(0, slots):
            self._runs(first, stop, slot, totals, single)
            self.prefetcher.stay_in_band()


def sweep(
    variant: Variant, sums: bool, part: Value, start: Value, rows: Value, slots: Value, out: Value
) -> None:
    """Pass over `slots` of `rows` rows from position `start`. Any sums are added to table `out`."""
    own = _Pass(variant, sums, part, slots)
    totals, end = table(out, SUMS, own.stride, "float64"), start + rows * own.pitch
    in_order = own.run.equals(1) & (slots >= _WIDE) & (slots <= _WIDEST)
    leap = in_order.choose(_LONGEST_SUM // WIDTH, own.step) * own.pitch
    ahead = (leap + _AHEAD - 1) // leap * leap
    for first in loop(start, end, leap):
        stop = (first + leap).at_most(end)
        own.prefetcher.restart(first + ahead)
        with when(in_order):
            own.along_rows(first, stop, slots, totals)
        with when(own.run.equals(1) & ~in_order):
            own.down_columns(first, stop, slots, totals)
        with when(own.run.equals(WIDTH)):
            own.down_runs(first, stop, slots, totals, single=True)
        with when(own.run > WIDTH):
            own.down_runs(first, stop, slots, totals, single=False)
    if own.streams:
        with when(own.is_large):
            finish_streaming()

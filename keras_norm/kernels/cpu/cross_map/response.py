"""Emits the arithmetic of cross-map normalization on one vector, given the sums over its windows.

The backward direction leaves in scratch arrays the `direct` part of dx, and the `ratios` whose
sums over mirrored windows give the rest.
"""

from collections.abc import Callable
from typing import NamedTuple

from keras_norm.kernels.cpu.cross_map.power import any_power, rough_fourth_root, three_quarters
from keras_norm.kernels.cpu.runtime import native
from keras_norm.kernels.cpu.runtime.emitting import Array, Fields, Variable, loop, when
from keras_norm.kernels.cpu.runtime.native import ADDRESS, INTEGER
from keras_norm.kernels.cpu.runtime.request import REQUEST, SETTINGS, Variant
from keras_norm.kernels.cpu.runtime.vectors import FLOAT, Operand, Value

USUAL_REACH, USUAL_BETA = 2, 0.75
"""As constants, these give tighter loops."""

PLAN = native.structure(
    request=ADDRESS,
    maps=INTEGER,
    inner=INTEGER,  # Elements from one map to the next.
    before=INTEGER,
    after=INTEGER,
    tiles=INTEGER,
    tasks=INTEGER,
    scratch=ADDRESS,  # Three arrays for each thread.
    scratch_length=INTEGER,
    # For `near_maps`:
    chunk=INTEGER,
    halo=INTEGER,  # The reach of a window, in whole vectors.
    lead=INTEGER,
    phases=INTEGER,  # How many need masks.
    masks=ADDRESS,  # By neighbour and phase.
    # For `far_maps`:
    strips=INTEGER,  # Of a plane. It is 0 where the maps are near.
    width=INTEGER,  # Of a strip. The last may be narrower.
)


class Place(NamedTuple):
    """A vector's position in the tensors and in the scratch arrays, and its lanes if not all."""

    at: Value
    here: Value
    lanes: Value | None = None


def add_up(term: Callable[[Operand], Value], first: Operand, last: Operand) -> Value:
    """The sum of `term(i)` from `first` to `last` inclusive."""
    if isinstance(first, int) and isinstance(last, int):
        middle = (first + last) // 2
        if first == last:
            return term(first)
        return add_up(term, first, middle) + add_up(term, middle + 1, last)
    total = Variable(term(first))
    for index in loop(first + 1, last + 1):
        total.value += term(index)
    return total.value


class Response:
    """The tensors, constants and scratch arrays of one thread, and the steps on a vector."""

    def __init__(self, variant: Variant, plan: Fields, thread: Value) -> None:
        request = Fields(plan.request, REQUEST)
        settings, self.usual = Fields(request.settings, SETTINGS), variant.usual_window
        self.is_backward, self.size = variant.is_backward, request.x.size
        self.x, self.dy = (
            Array(request.x.data, variant.dtype),
            Array(request.dy.data, variant.dtype),
        )
        self.out = Array((request.dx if self.is_backward else request.y).data, variant.dtype)
        self.squares, self.ratios, self.direct = (
            Array(plan.scratch + (thread * 3 + i) * plan.scratch_length * 4) for i in range(3)
        )
        self.before: Operand = USUAL_REACH if self.usual else plan.before
        self.after: Operand = USUAL_REACH if self.usual else plan.after
        self.alpha, self.beta, self.k = (
            value.to(FLOAT) for value in (settings.alpha, settings.beta, settings.k)
        )

    def square(self, place: Place) -> None:
        values = self.x.load(place.at, place.lanes)
        self.squares.store(place.here, values * values)

    def begin(self, sums: Value) -> tuple[Value, Value]:
        """The first half of `divide`.

        Loops take it one vector ahead, as the processor cannot overlap such long chains by itself.
        """
        denominator = sums.multiply_add(self.alpha, self.k)
        return denominator, rough_fourth_root(denominator)

    def _inverse_powers(self, base: Value, rough_root: Value) -> tuple[Value, Value]:
        """`base ** -beta` and `1 / base`."""
        if self.usual:
            return three_quarters(base, rough_root)
        factor, reciprocal = Variable(base), Variable(base)
        is_usual, is_half = self.beta.equals(USUAL_BETA), self.beta.equals(0.5)
        with when(is_usual):
            factor.value, reciprocal.value = three_quarters(base, rough_root)
        with when(~is_usual):
            factor.value = reciprocal.value = 1 / base
            with when(is_half):
                factor.value = reciprocal.value.sqrt()
            with when(~(is_half | self.beta.equals(1))):
                factor.value = any_power(base, self.beta * -1)
        return factor.value, reciprocal.value

    def divide(self, place: Place, denominator: Value, rough_root: Value) -> None:
        factor, reciprocal = self._inverse_powers(denominator, rough_root)
        x = self.x.load(place.at, place.lanes)
        if self.is_backward:
            scaled = self.dy.load(place.at, place.lanes) * factor
            self.direct.store(place.here, scaled)
            self.ratios.store(place.here, scaled * (x * reciprocal))
        else:
            self.out.store(place.at, x * factor, place.lanes)

    def mirror(self, place: Place, sums: Value) -> None:
        indirect, weight = self.x.load(place.at, place.lanes) * sums, self.alpha * self.beta * -2
        dx = indirect.multiply_add(weight, self.direct.load(place.here))
        self.out.store(place.at, dx, place.lanes)

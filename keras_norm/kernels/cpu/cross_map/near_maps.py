"""Emits cross-map normalization where neighbouring maps lie close together, as with channels last.

The tensor is one long line, taken in chunks that fit the first-level cache. A window is a few
shifted loads, so any number of maps fills the vectors. Near the end of a plane, bit masks cut off
the neighbours that belong to the next. A vector's phase is its position in its plane, counted from
`lead` before the plane.
"""

from keras_norm.kernels.cpu.cross_map.response import PLAN, Place, Response, add_up
from keras_norm.kernels.cpu.runtime.emitting import Array, Fields, Variable, loop, when
from keras_norm.kernels.cpu.runtime.vectors import FLOAT, WIDTH, Operand, Value, first_lanes


def set_masks(address: Value) -> None:
    """Fill in the masks of the plan at `address`."""
    plan = Fields(address, PLAN)
    masks, plane, length = Array(plan.masks, "int32"), plan.maps * plan.inner, plan.phases + WIDTH
    reach = plan.before.at_least(plan.after)
    for phase in loop(0, length):
        own = (phase + plane - plan.lead % plane) % plane // plan.inner
        for neighbour in loop(0, reach * 2 + 1):
            other = own + neighbour - reach
            masks[neighbour * length + phase] = ((other >= 0) & (other < plan.maps)).choose(-1, 0)


def tile(response: Response, plan: Fields, number: Value) -> None:
    """One chunk of the output."""
    inner, plane, phases, chunk = plan.inner, plan.maps * plan.inner, plan.phases, plan.chunk
    masks, reach = Array(plan.masks, "int32"), plan.before.at_least(plan.after)
    start, halo, turn = number * chunk, plan.halo, Value.of(WIDTH) % plane
    origin, phase = start - halo * 2, Variable(0)

    def extent(margin: Operand) -> tuple[Value, Value, Value, Place]:
        """Its start, the end of its whole vectors, whether more is left, and that rest."""
        first, end = (start - margin).at_least(0), (start + chunk + margin).at_most(response.size)
        whole, phase.value = end & -WIDTH, (first + plan.lead) % plane
        return first, whole, whole < end, Place(whole, whole - origin, first_lanes(end - whole))

    def window_sum(values: Array, at: Value, before: Operand, after: Operand) -> Value:
        """It also moves the phase on to the next vector."""

        def plain(shift: Operand) -> Value:
            return values.load(at - origin + inner * shift)

        def masked(shift: Operand) -> Value:
            if shift == 0:
                return plain(shift)
            bits = masks.load((reach + shift) * (phases + WIDTH) + phase.value)
            return (plain(shift).as_bits(bits.element) & bits).as_bits(FLOAT)

        sums, near_edge = Variable(plain(0)), phase.value < phases
        for condition, term in ((near_edge, masked), (~near_edge, plain)):
            with when(condition):
                sums.value = add_up(term, 0 - before, after)
        phase.value += turn
        phase.value -= (phase.value >= plane).choose(plane, 0)
        return sums.value

    def mirror(place: Place) -> None:
        sums = window_sum(response.ratios, place.at, response.after, response.before)
        response.mirror(place, sums)

    margin = halo if response.is_backward else 0
    first, end, has_rest, rest = extent(halo + margin)
    for at in loop(first, end, WIDTH):
        response.square(Place(at, at - origin))
    with when(has_rest):
        response.square(rest)

    first, end, has_rest, rest = extent(margin)
    sums = window_sum(response.squares, first, response.before, response.after)
    denominator, root = map(Variable, response.begin(sums))
    for at in loop(first, end, WIDTH):
        # This loop has the arithmetic to hide the memory traffic of the others.
        response.x.prefetch(at + chunk)
        if response.is_backward:
            response.out.prefetch(at)
        sums = window_sum(response.squares, at + WIDTH, response.before, response.after)
        response.divide(Place(at, at - origin), denominator.value, root.value)
        denominator.value, root.value = response.begin(sums)
    with when(has_rest):
        response.divide(rest, denominator.value, root.value)

    if response.is_backward:
        first, end, has_rest, rest = extent(0)
        for at in loop(first, end, WIDTH):
            mirror(Place(at, at - origin))
        with when(has_rest):
            mirror(rest)

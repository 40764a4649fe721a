"""Emits cross-map normalization where neighbouring maps lie far apart, as with channels first.

A tile is a strip through all maps of a plane, read line by line. Each line's squares go to a ring
that holds one window, where zeros stand beyond the edges. The outputs follow some lines behind.
"""

from collections.abc import Iterator

from keras_norm.kernels.cpu.cross_map.response import Place, Response, add_up
from keras_norm.kernels.cpu.runtime.emitting import Array, Fields, Variable, loop, when
from keras_norm.kernels.cpu.runtime.vectors import WIDTH, Operand, Value, zeros


def tile(response: Response, plan: Fields, number: Value) -> None:
    """One strip of the output."""
    maps, inner, size = plan.maps, plan.inner, response.before + response.after + 1
    pitch = plan.width | WIDTH  # Of a ring. An odd one spreads over the cache's sets.
    column = number % plan.strips * plan.width
    start, length = (
        number // plan.strips * maps * inner + column,
        plan.width.at_most(inner - column),
    )

    def places(line: Value) -> Iterator[tuple[Value, Place]]:
        # Partial stores are slow, so a line's last vector overlaps the one before.
        at, here = start + line * inner, line % size * pitch
        for j in loop(0, length, WIDTH):
            yield j, Place(at + j.at_most(length - WIDTH), here + j)

    def clear(ring: Array, first: Operand, count: Value) -> None:
        for j in loop(0, count, WIDTH):
            ring.store(first + j, zeros())

    def ring_sum(ring: Array, j: Operand) -> Value:
        return add_up(lambda line: ring.load(pitch * line + j), 0, size - 1)

    clear(response.squares, 0, pitch * size)
    clear(response.ratios, 0, pitch * size)
    for read in loop(0, maps + response.after + (response.before if response.is_backward else 0)):
        with when(read < maps):
            for _, place in places(read):
                response.square(place)
        with when(read >= maps):
            clear(response.squares, read % size * pitch, length)

        divided = read - response.after
        with when((divided >= 0) & (divided < maps)):
            denominator, root = map(Variable, response.begin(ring_sum(response.squares, 0)))
            for j, place in places(divided):
                # This loop has the arithmetic to hide the memory traffic of the others.
                response.x.prefetch(place.at + inner * (response.after + 1))
                response.out.prefetch(place.at + inner)
                if response.is_backward:
                    response.dy.prefetch(place.at + inner)
                sums = ring_sum(response.squares, j + WIDTH)
                response.divide(place, denominator.value, root.value)
                denominator.value, root.value = response.begin(sums)

        if response.is_backward:
            with when(divided >= maps):
                clear(response.ratios, divided % size * pitch, length)
            with when(divided >= response.before):
                for j, place in places(divided - response.before):
                    response.mirror(place, ring_sum(response.ratios, j))

"""Cross-map normalization where neighbouring maps lie far apart, as with channels first.

A tile is a strip through all maps of a plane, read line by line. Each line's squares go to a ring
that holds one window, where zeros stand beyond the edges. The outputs follow some lines behind.
"""

from typing import Any, NamedTuple

from keras_norm.kernels import response, simd
from keras_norm.kernels.compiler import inline, subroutine
from keras_norm.kernels.power import Vector
from keras_norm.kernels.response import Rule
from keras_norm.kernels.simd import WIDTH, load

_WIDEST_STRIP = 32 * WIDTH


class Layout(NamedTuple):
    tiles: int
    scratch: int  # The length of each ring.
    maps: int
    inner: int
    strips: int  # Of a plane.
    width: int  # Of a strip. The last may be narrower.
    pitch: int  # Between the lines of a ring.


@subroutine
def lay_out(planes: int, maps: int, inner: int, rule: Rule) -> Layout:
    vectors = -(-inner // WIDTH)
    width = -(-vectors // -(-inner // _WIDEST_STRIP)) * WIDTH
    strips, pitch = -(-inner // width), width | WIDTH  # An odd pitch spreads over the cache's sets.
    scratch = (rule.before + rule.after + 1) * pitch + WIDTH
    return Layout(planes * strips, scratch, maps, inner, strips, width, pitch)


@inline
def _ring_sum(ring: Any, column: int, pitch: int, size: int) -> Vector:
    sums = load(ring, column, WIDTH)
    if size == 5:
        sums = sums + load(ring, pitch + column, WIDTH)
        others = load(ring, 2 * pitch + column, WIDTH) + load(ring, 3 * pitch + column, WIDTH)
        return sums + others + load(ring, 4 * pitch + column, WIDTH)
    for line in range(1, size):
        sums = sums + load(ring, line * pitch + column, WIDTH)
    return sums


@inline
def _clear(ring: Any, at: int, length: int) -> None:
    for j in range(0, length, WIDTH):
        simd.store(ring, at + j, WIDTH, simd.fill(0))


@inline
def tile(x: Any, dy: Any, out: Any, scratch: Any, layout: Layout, rule: Rule, number: int) -> None:
    (squares, ratios, direct), (maps, inner, pitch) = (
        scratch,
        (layout.maps, layout.inner, layout.pitch),
    )
    size, column = rule.before + rule.after + 1, number % layout.strips * layout.width
    # Partial stores are slow, so a line's last vector overlaps the one before.
    last = min(layout.width, inner - column) - WIDTH
    start, length = number // layout.strips * maps * inner + column, last + WIDTH
    _clear(squares, 0, size * pitch)
    _clear(ratios, 0, size * pitch)
    for line in range(maps + rule.after + (0 if dy is None else rule.before)):
        at, here = start + line * inner, line % size * pitch
        if line < maps:
            for j in range(0, length, WIDTH):
                response.square(x, squares, (at + min(j, last), here + j, WIDTH))
        else:
            _clear(squares, here, length)

        ahead, line = at + inner, line - rule.after
        at, here = start + line * inner, (line + size) % size * pitch
        if 0 <= line < maps:
            begun = response.begin(_ring_sum(squares, 0, pitch, size), rule)
            for j in range(0, length, WIDTH):
                # This loop has the arithmetic to hide the memory traffic of the others.
                simd.prefetch(x, ahead + j)
                simd.prefetch(out, at + j + inner)
                if dy is not None:
                    simd.prefetch(dy, at + j + inner)
                sums = _ring_sum(squares, j + WIDTH, pitch, size)
                response.divide(
                    x, dy, out, scratch, (at + min(j, last), here + j, WIDTH), rule, begun
                )
                begun = response.begin(sums, rule)
        else:
            _clear(ratios, here, length)

        line -= rule.before
        if dy is not None and line >= 0:
            at, here = start + line * inner, line % size * pitch
            for j in range(0, length, WIDTH):
                place, sums = (
                    (at + min(j, last), here + j, WIDTH),
                    _ring_sum(ratios, j, pitch, size),
                )
                response.mirror(x, out, direct, place, rule, sums)

"""Cross-map normalization where neighbouring maps lie close together, as with channels last.

The tensor is one long line, taken in chunks that fit the first-level cache. A window is a few
shifted loads, so any number of maps fills the vectors. Near the end of a plane, bit masks cut off
the neighbours that belong to the next.
"""

from typing import Any, NamedTuple

import numpy as np

from keras_norm.kernels import response, simd
from keras_norm.kernels.compiler import allocating, inline
from keras_norm.kernels.power import Vector
from keras_norm.kernels.response import Rule
from keras_norm.kernels.simd import WIDTH, load

_CHUNK = 512


class Layout(NamedTuple):
    """A vector's phase is its position in its plane, counted from `lead` before the plane."""

    tiles: int
    scratch: int  # The length of each scratch array.
    chunk: int
    halo: int  # The reach of a window, in whole vectors.
    plane: int
    step: int  # Between neighbouring maps.
    lead: int
    turn: int  # Of the phase, from one vector to the next.
    masks: np.ndarray  # By neighbour and phase, for the phases that need any.


@allocating
def lay_out(planes: int, maps: int, inner: int, rule: Rule) -> Layout:
    reach, plane = max(rule.before, rule.after), maps * inner
    lead, halo = reach * inner + WIDTH - 1, -(-reach * inner // WIDTH) * WIDTH
    masks = np.empty((2 * reach + 1, min(lead + reach * inner, plane) + WIDTH), np.int32)
    for phase in range(masks.shape[1]):
        own = (phase - lead) % plane // inner
        for neighbour in range(len(masks)):
            masks[neighbour, phase] = -1 if 0 <= own + neighbour - reach < maps else 0
    chunk = max(_CHUNK, 16 * halo)
    tiles, scratch = -(-planes * plane // chunk), chunk + 4 * halo + 2 * WIDTH
    return Layout(tiles, scratch, chunk, halo, plane, inner, lead, WIDTH % plane, masks)


@inline
def _term(values: Any, here: int, phase: int, layout: Layout, shift: int) -> Vector:
    term, (neighbours, phases) = load(values, here + shift * layout.step, WIDTH), layout.masks.shape
    if phase < 0 or shift == 0:
        return term
    return simd.masked(term, load(layout.masks, (neighbours // 2 + shift) * phases + phase, WIDTH))


@inline
def _sum_terms(place: Any, before: int, after: int) -> Vector:
    if before == after == 2:
        ends, middle = _term(*place, -2) + _term(*place, 2), _term(*place, -1) + _term(*place, 1)
        return ends + middle + _term(*place, 0)
    sums = _term(*place, -before)
    for shift in range(1 - before, after + 1):
        sums = sums + _term(*place, shift)
    return sums


@inline
def _window_sum(
    values: Any, here: int, phase: int, layout: Layout, before: int, after: int
) -> Vector:
    if 0 <= phase < layout.masks.shape[1] - WIDTH:
        return _sum_terms((values, here, phase, layout), before, after)
    return _sum_terms((values, here, -1, layout), before, after)


@inline
def _next(phase: int, layout: Layout) -> int:
    phase += layout.turn
    return phase - layout.plane if phase >= layout.plane else phase


@inline
def _extent(x: Any, start: int, stop: int, margin: int, layout: Layout) -> tuple[int, ...]:
    """Its first position, the end of its whole vectors, the lanes of the rest, and its phase."""
    first, end = max(start - margin, 0), min(stop + margin, len(x))
    return first, end - end % WIDTH, end % WIDTH, (first + layout.lead) % layout.plane


@inline
def tile(x: Any, dy: Any, out: Any, scratch: Any, layout: Layout, rule: Rule, number: int) -> None:
    (squares, ratios, direct), before, after = scratch, rule.before, rule.after
    start, stop = number * layout.chunk, (number + 1) * layout.chunk
    origin, margin = start - 2 * layout.halo, 0 if dy is None else layout.halo

    first, end, rest, _ = _extent(x, start, stop, margin + layout.halo, layout)
    for at in range(first, end, WIDTH):
        response.square(x, squares, (at, at - origin, WIDTH))
    if rest:
        response.square(x, squares, (end, end - origin, rest))

    first, end, rest, phase = _extent(x, start, stop, margin, layout)
    begun = response.begin(_window_sum(squares, first - origin, phase, layout, before, after), rule)
    for at in range(first, end, WIDTH):
        # This loop has the arithmetic to hide the memory traffic of the others.
        simd.prefetch(x, at + layout.chunk)
        if dy is not None:
            simd.prefetch(out, at)
        phase = _next(phase, layout)
        sums = _window_sum(squares, at + WIDTH - origin, phase, layout, before, after)
        response.divide(x, dy, out, scratch, (at, at - origin, WIDTH), rule, begun)
        begun = response.begin(sums, rule)
    if rest:
        response.divide(x, dy, out, scratch, (end, end - origin, rest), rule, begun)
    if dy is None:
        return

    first, end, rest, phase = _extent(x, start, stop, 0, layout)
    for at in range(first, end, WIDTH):
        sums = _window_sum(ratios, at - origin, phase, layout, after, before)
        response.mirror(x, out, direct, (at, at - origin, WIDTH), rule, sums)
        phase = _next(phase, layout)
    if rest:
        sums = _window_sum(ratios, end - origin, phase, layout, after, before)
        response.mirror(x, out, direct, (end, end - origin, rest), rule, sums)

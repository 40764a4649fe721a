"""Cross-map normalization along one axis, in one pass each way.

The tensor is viewed as (planes, maps, inner) and read line by line. A line's squares go to a small
ring of scratch lines, where zeros stand beyond the edges. A window is then a few shifted loads with
no edge cases, and a huge value reaches its own windows alone. The outputs follow some lines behind.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_norm.kernels import native, simd
from keras_norm.kernels.compiler import inline, kernel, subroutine
from keras_norm.kernels.memory import aligned, source, target
from keras_norm.kernels.power import inverse_power
from keras_norm.kernels.simd import WIDTH, load, multiply_add, store, where
from keras_norm.kernels.stages import TASKS_PER_THREAD, first_task, new_board, next_task, take_seat
from keras_norm.kernels.team import Team, run_together

_TILE = 1 << 15  # Elements. Small planes are taken together up to this size.
_MIN_STRIP, _MAX_STRIP = 4 * WIDTH, 64 * WIDTH

Vector = Any


class _Layout(NamedTuple):
    """A line is a whole plane or, if `inner` is long, one map's part of a strip of the plane."""

    lines: int  # In a tile.
    all_lines: int
    stride: int  # Between lines of the tensor.
    length: int  # Of a line. The last strip may be shorter.
    ring: int  # Lines in the scratch ring.
    pitch: int  # Between them.
    margin: int  # Zeros on each side of them.
    step: int  # Between neighbouring maps in the ring.
    output_lag: int  # Lines until a window of squares is complete.
    gradient_lag: int  # Further lines until a mirrored window is.


def _round_up(count: int) -> int:
    return -(-count // WIDTH) * WIDTH


def _lay_out(planes: int, maps: int, inner: int, before: int, after: int) -> _Layout:
    if inner < _MIN_STRIP:
        plane, margin = maps * inner, _round_up(max(before, after) * inner)
        # Loads that straddle two recent stores stall, so short lines wait longer.
        lag = max(1, 8 * WIDTH // _round_up(plane))
        pitch, lines = _round_up(plane) + 2 * margin, max(1, _TILE // plane)
        return _Layout(lines, planes, plane, plane, lag + 1, pitch, margin, inner, lag, lag)
    length = _round_up(-(-inner // -(-inner // _MAX_STRIP)))
    pitch, ring = length | WIDTH, before + after + 1  # An odd pitch spreads over the cache's sets.
    return _Layout(maps, planes * maps, inner, length, ring, pitch, 0, pitch, after, before)


@inline
def _next(position: int, step: int, ring: np.ndarray) -> int:
    return position + step - (len(ring) if position + step >= len(ring) else 0)


@inline
def _window_sum(ring: np.ndarray, first: int, j: int, step: int, size: int) -> Vector:
    window = load(ring, first + j, WIDTH)
    while size > 1:
        first, size = _next(first, step, ring), size - 1
        window = window + load(ring, first + j, WIDTH)
    return window


@inline
def _keep(ring: np.ndarray, at: int, count: int, values: Vector) -> None:
    """The margins must stay zero, even beside a NaN."""
    store(ring, at, WIDTH, values if count >= WIDTH else where(simd.first_lanes(count), values, 0))


@inline
def _clear(ring: np.ndarray, at: int, length: int) -> None:
    for j in range(0, length, WIDTH):
        store(ring, at + j, WIDTH, simd.fill(0))


@inline
def _back(position: int, distance: int, ring: np.ndarray) -> int:
    return position - distance + (len(ring) if position < distance else 0)


# The three phases, for the vector at `j` of a line. `count` of its lanes belong to the line, and
# `room` may be read and written. `line` is its position in the tensor, in the rings, and that of
# its first window.


@inline
def _square(x: Any, squares: Any, line: Any, j: int, count: int, room: int) -> None:
    values = load(x, line[0] + j, room)
    _keep(squares, line[1] + j, count, values * values)


@inline
def _divide(
    x: Any, dy: Any, out: Any, rings: Any, rule: Any, line: Any, j: int, count: int, room: int
) -> None:
    (squares, ratios, direct), (step, size, alpha, beta, k), (at, here, first) = rings, rule, line
    denominator = multiply_add(_window_sum(squares, first, j, step, size), alpha, k)
    values, factor = load(x, at + j, room), inverse_power(denominator, beta)
    if dy is None:
        store(out, at + j, room, values * factor)
    else:
        scaled = load(dy, at + j, room) * factor
        store(direct, here + j, WIDTH, scaled)
        _keep(ratios, here + j, count, scaled * (values / denominator))


@inline
def _mirror(x: Any, out: Any, rings: Any, rule: Any, line: Any, j: int, room: int) -> None:
    (_, ratios, direct), (step, size, alpha, beta, _), (at, here, first) = rings, rule, line
    through = load(x, at + j, room) * _window_sum(ratios, first, j, step, size)
    store(
        out, at + j, room, multiply_add(through, -2 * alpha * beta, load(direct, here + j, WIDTH))
    )


@inline
def _tile(
    x: Any, dy: Any, out: Any, tile: Any, layout: Any, window: Any, rule: Any, own: Any
) -> None:
    (start, lines, length), (before, after) = tile, window
    rings = squares, ratios, _ = own[0], own[1], own[2]
    _clear(squares, 0, len(squares))
    _clear(ratios, 0, len(ratios))
    stride, whole, rest = layout.stride, length - length % WIDTH, length % WIDTH
    lag = layout.output_lag + (0 if dy is None else layout.gradient_lag)
    here = layout.margin
    for n in range(lines + lag):
        # Partial loads and stores are slow. If the next lines follow, it is safe to run into them.
        room = WIDTH if length == stride and (lines - 1 - n) * stride >= WIDTH else rest
        line = start + n * stride, here, 0
        if n < lines:
            for j in range(0, whole, WIDTH):
                _square(x, squares, line, j, WIDTH, WIDTH)
            if rest:
                _square(x, squares, line, whole, rest, room)
        else:
            _clear(squares, here, length)

        middle = _back(here, layout.output_lag * layout.pitch, squares)
        line = (
            line[0] - layout.output_lag * stride,
            middle,
            _back(middle, before * layout.step, squares),
        )
        if 0 <= n - layout.output_lag < lines:
            for j in range(0, whole, WIDTH):
                _divide(x, dy, out, rings, rule, line, j, WIDTH, WIDTH)
            if rest:
                _divide(x, dy, out, rings, rule, line, whole, rest, room)
        else:
            _clear(ratios, middle, length)

        if dy is not None and n >= lag:
            last = _back(middle, layout.gradient_lag * layout.pitch, ratios)
            line = (
                line[0] - layout.gradient_lag * stride,
                last,
                _back(last, after * layout.step, ratios),
            )
            for j in range(0, whole, WIDTH):
                _mirror(x, out, rings, rule, line, j, WIDTH)
            if rest:
                _mirror(x, out, rings, rule, line, whole, room)
        here = _next(here, layout.pitch, squares)


@subroutine
def _normalize(
    board: Any, x: Any, dy: Any, out: Any, sizes: Any, rule: Any, rings: Any, tasks: int
) -> None:
    layout, (before, after, alpha, beta, k) = _Layout(*sizes), rule
    size = before + after + 1
    strips = -(-layout.stride // layout.length)
    tiles = -(-layout.all_lines // layout.lines) * strips
    own = rings[take_seat(board)]
    task = first_task(board, 0, tasks)
    while task >= 0:
        for tile in range(task * tiles // tasks, (task + 1) * tiles // tasks):
            line, column = tile // strips * layout.lines, tile % strips * layout.length
            lines = min(layout.lines, layout.all_lines - line)
            length = min(layout.length, layout.stride - column)
            place = line * layout.stride + column, lines, length
            if size == 5 and beta == 0.75:  # As constants, the usual values give tighter loops.
                _tile(
                    x,
                    dy,
                    out,
                    place,
                    layout,
                    (before, after),
                    (layout.step, np.intp(5), alpha, 0.75, k),
                    own,
                )
            else:
                _tile(
                    x,
                    dy,
                    out,
                    place,
                    layout,
                    (before, after),
                    (layout.step, size, alpha, beta, k),
                    own,
                )
        task = next_task(board, 0, tasks)


@kernel
def _launch(team: Any, *args: Any) -> None:
    run_together(team, native.closure(_normalize, args))


def cross_map_norm(
    team: Team,
    outputs: Sequence[np.ndarray],
    x: np.ndarray,
    dy: np.ndarray | None = None,
    *,
    axes: tuple[int],
    window: tuple[int, int],
    alpha: float,
    beta: float,
    k: float,
) -> None:
    """Write y to `outputs`, or dx if `dy` is given."""
    (axis,) = axes
    maps = x.shape[axis]
    before, after = (min(reach, maps - 1) for reach in window)
    planes, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    layout = _lay_out(planes, maps, inner, before, after)
    _launch(
        tuple(team),
        new_board(),
        source(x),
        source(dy),
        target(outputs[0]),
        tuple(layout),
        (before, after, float(alpha), float(beta), float(k)),
        aligned((team.size, 3, layout.ring * layout.pitch)),
        team.size * TASKS_PER_THREAD,
    )


def cross_map_norm_gradients(
    team: Team, outputs: Sequence[np.ndarray], dy: np.ndarray, x: np.ndarray, **options: Any
) -> None:
    cross_map_norm(team, outputs, x, dy, **options)

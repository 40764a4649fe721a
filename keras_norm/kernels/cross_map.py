"""Cross-map normalization along one axis, in one pass each way.

The tensor is viewed as (planes, maps, inner) and cut into tiles that hold whole windows. A tile's
squares go to a scratch buffer with zeros around them, so a window is a few shifted loads with no
edge cases, and a huge value reaches its own windows alone.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_norm.kernels import simd
from keras_norm.kernels.compiler import flat, inline, kernel, subroutine
from keras_norm.kernels.simd import WIDTH, load, multiply_add, store, where
from keras_norm.kernels.team import Team, first_task, next_task, take_seat

_TILE = 2048  # Elements. Small planes are taken together up to this size.
_MAX_PLANE = 32768  # Larger planes are cut into strips, to stay in the second-level cache.
_MIN_STRIP = 8 * WIDTH
_TASKS_PER_THREAD = 8

Vector = Any


class _Layout(NamedTuple):
    """A tile is up to `lines` lines. A line is a whole plane, or one map's part of a strip."""

    lines: int
    all_lines: int
    stride: int  # Between lines of the tensor.
    length: int  # Of a line. The last strip may be shorter.
    pitch: int  # Between lines of the scratch buffer.
    step: int  # Between neighbouring maps in the scratch buffer.
    margin: int  # Zeros before the first line and after the last.


def _lay_out(planes: int, maps: int, inner: int, reach: int) -> _Layout:
    plane = maps * inner
    if plane <= _MAX_PLANE or inner <= _MIN_STRIP:
        margin = _round_up(reach * inner)
        lines = max(1, _TILE // plane)
        return _Layout(lines, planes, plane, plane, _round_up(plane) + margin, inner, margin)
    strips = -(-inner // max(_MIN_STRIP, _MAX_PLANE // maps))
    length = _round_up(-(-inner // strips))
    return _Layout(maps, planes * maps, inner, length, length, length, reach * length)


def _round_up(count: int) -> int:
    return -(-count // WIDTH) * WIDTH


@inline
def _window_sum(scratch: np.ndarray, first: int, step: int, size: int) -> Vector:
    window = load(scratch, first, WIDTH)
    if size == 5:  # The usual size, unrolled.
        window = (
            window + load(scratch, first + step, WIDTH) + load(scratch, first + 2 * step, WIDTH)
        )
        return window + (
            load(scratch, first + 3 * step, WIDTH) + load(scratch, first + 4 * step, WIDTH)
        )
    while size > 1:
        first, size = first + step, size - 1
        window = window + load(scratch, first, WIDTH)
    return window


@inline
def _any_power(base: Vector, power: float) -> Vector:
    """`base ** power` as 2 ** (power * log2(base)), by series that reach float32's precision."""
    twos = simd.exponent(base * math.sqrt(2))
    mantissa = base * simd.two_to_the(1 - twos) * 0.5
    z = (mantissa - 1) / (mantissa + 1)
    series = simd.fill(1 / 9)
    for coefficient in (1 / 7, 1 / 5, 1 / 3, 1.0):
        series = multiply_add(series, z * z, coefficient)
    logarithm = where(np.inf <= base, 1e30, multiply_add(z * series, 2 / math.log(2), twos)) * power
    logarithm = where(logarithm < -127, -127, where(logarithm > 128, 128, logarithm))
    whole = simd.floor(logarithm + 0.5)
    rest = (logarithm - whole) * math.log(2)
    series = simd.fill(1 / 5040)
    for coefficient in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = multiply_add(series, rest, coefficient)
    return series * simd.two_to_the(whole)


@inline
def _powers(denominator: Vector, beta: float) -> tuple[Vector, Vector]:
    """`denominator ** -beta` and `denominator ** -1`."""
    inverse = 1 / denominator
    if beta == 0.75:
        root = simd.sqrt(inverse)
        return root * simd.sqrt(root), inverse
    if beta == 0.5:
        return simd.sqrt(inverse), inverse
    if beta == 1:
        return inverse, inverse
    return _any_power(denominator, -beta), inverse


@subroutine
def _tile(
    x: Any,
    dy: Any,
    out: Any,
    start: int,
    lines: int,
    length: int,
    layout: Any,
    rule: Any,
    scratch: Any,
) -> None:
    before, after, alpha, beta, k = rule
    size, step = before + after + 1, layout.step
    squares, ratios, direct = scratch[0], scratch[1], scratch[2]
    for line in range(lines):
        at, here = start + line * layout.stride, layout.margin + line * layout.pitch
        j = 0
        while j < length:
            values = load(x, at + j, length - j)
            store(squares, here + j, WIDTH, values * values)
            j += WIDTH
    for line in range(lines):
        at, here = start + line * layout.stride, layout.margin + line * layout.pitch
        j = 0
        while j < length:
            window = _window_sum(squares, here + j - before * step, step, size)
            factor, inverse = _powers(multiply_add(window, alpha, k), beta)
            values = load(x, at + j, length - j)
            if dy is None:
                store(out, at + j, length - j, values * factor)
            else:
                scaled = load(dy, at + j, length - j) * factor
                ratio = scaled * (values * inverse)
                if length - j < WIDTH:  # The margins must stay zero, even beside a NaN.
                    ratio = where(simd.first_lanes(length - j), ratio, 0)
                store(direct, here + j, WIDTH, scaled)
                store(ratios, here + j, WIDTH, ratio)
            j += WIDTH
    if dy is None:
        return
    for line in range(lines):
        at, here = start + line * layout.stride, layout.margin + line * layout.pitch
        j = 0
        while j < length:
            mirrored = _window_sum(ratios, here + j - after * step, step, size)
            through_window = load(x, at + j, length - j) * mirrored
            dx = multiply_add(through_window, -2 * alpha * beta, load(direct, here + j, WIDTH))
            store(out, at + j, length - j, dx)
            j += WIDTH


@kernel
def _normalize(
    board: Any, x: Any, dy: Any, out: Any, sizes: Any, rule: Any, scratch: Any, tasks: int
) -> None:
    layout = _Layout(*sizes)
    strips = -(-layout.stride // layout.length)
    tiles = -(-layout.all_lines // layout.lines) * strips
    own = scratch[take_seat(board)]
    task = first_task(board, 0, tasks)
    if task >= 0:
        own[:2] = 0
    while task >= 0:
        for tile in range(task * tiles // tasks, (task + 1) * tiles // tasks):
            line, column = tile // strips * layout.lines, tile % strips * layout.length
            lines = min(layout.lines, layout.all_lines - line)
            length = min(layout.length, layout.stride - column)
            _tile(x, dy, out, line * layout.stride + column, lines, length, layout, rule, own)
        task = next_task(board, 0, tasks)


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
    layout = _lay_out(planes, maps, inner, max(before, after))
    room = 2 * layout.margin + layout.lines * layout.pitch
    team.run(
        _normalize,
        flat(x),
        flat(dy),
        flat(outputs[0], output=True),
        tuple(layout),
        (before, after, float(alpha), float(beta), float(k)),
        np.empty((team.size, 3, room), np.float32),
        team.size * _TASKS_PER_THREAD,
    )


def cross_map_norm_gradients(
    team: Team, outputs: Sequence[np.ndarray], dy: np.ndarray, x: np.ndarray, **options: Any
) -> None:
    cross_map_norm(team, outputs, x, dy, **options)

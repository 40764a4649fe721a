"""Cross-map normalization of an `(outer, maps, inner)` tensor, in one launch each way.

A thread computes `RUN` consecutive maps. It holds them and their neighbours as a tuple of tensors,
so a window is a few additions of registers. With maps last, one load gives `VECTOR` maps, which is
also the run. Otherwise it gives `VECTOR` positions of one map.
"""

# These tuples grow as the compiler unrolls its loops.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl

from keras_norm.kernels.triton import launching
from keras_norm.kernels.triton.tiles import read

_LANES = tl.constexpr(launching.THREADS)


@triton.jit
def _columns(block: tl.tensor) -> tl.tuple:
    """Those of a block of at most eight. Splitting moves nothing between threads."""
    columns = (block,)
    for _ in tl.static_range(3):
        if len(columns) < block.shape[1]:
            evens, odds = (), ()
            for i in tl.static_range(len(columns)):
                pairs = tl.reshape(columns[i], (_LANES, columns[i].shape[1] // 2, 2))
                even, odd = tl.split(pairs)
                evens, odds = evens + (even,), odds + (odd,)  # noqa: RUF005 (Triton has no `*`.)
            columns = evens + odds
    return columns


@triton.jit
def _block(columns: tl.tuple) -> tl.tensor:
    """The inverse of `_columns`."""
    for _ in tl.static_range(3):
        if len(columns) > 1:
            joined = ()
            for i in tl.static_range(len(columns) // 2):
                pairs = tl.join(columns[i], columns[i + len(columns) // 2])
                joined += (tl.reshape(pairs, (_LANES, 2 * columns[i].shape[1])),)
            columns = joined
    return columns[0]


@triton.jit
def _read_maps(
    pointers: tl.tensor,
    place: tl.tuple,
    START: tl.constexpr,
    STOP: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    """The maps from `START` to `STOP`, counted from the run's first. A load gives `WIDTH` maps."""
    first, maps, stride, inside = place
    lowest: tl.constexpr = -((WIDTH - 1 - START) // WIDTH) * WIDTH
    loaded = ()
    for i in tl.static_range(lowest, STOP, WIDTH):
        block = read(pointers + i * stride, inside & (first + i >= 0) & (first + i < maps))
        if WIDTH == 1:
            loaded += (block,)
        else:
            loaded += _columns(block)
    wanted = ()
    for i in tl.static_range(START - lowest, STOP - lowest):
        wanted += (loaded[i],)
    return wanted


@triton.jit
def _window_sum(values: tl.tuple, FIRST: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    sums = values[FIRST]
    for i in tl.static_range(FIRST + 1, FIRST + SIZE):
        sums += values[i]
    return sums


@launching.kernel
def cross_map(
    x: tl.tensor,
    dy: tl.tensor,
    y: tl.tensor,
    alpha: tl.float32,
    beta: tl.float32,
    k: tl.float32,
    lanes: tl.int64,
    maps: tl.int64,
    inner: tl.int64,
    BEFORE: tl.constexpr,
    AFTER: tl.constexpr,
    LAST: tl.constexpr,
    VECTOR: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """Writes the output to `y`, or, given a `dy`, the gradient of `x`."""
    lane = tl.program_id(0).to(tl.int64) * _LANES + tl.arange(0, _LANES)[:, None]
    runs, inside = (maps + RUN - 1) // RUN, lane < lanes
    if LAST:
        vector, first, stride = lane, lane % runs * RUN, 1
    else:
        length = inner.to(tl.int64) // VECTOR
        run = lane // length
        first, stride = run % runs * RUN, length * VECTOR
        vector = (run // runs * maps + first) * length + lane % length
    offsets, place = vector * VECTOR + tl.arange(0, VECTOR)[None, :], (first, maps, stride, inside)
    width: tl.constexpr = VECTOR if LAST else 1
    size: tl.constexpr = BEFORE + AFTER + 1
    # A gradient also needs the denominators of the maps whose windows reach the run.
    low: tl.constexpr = 0 if dy is None else AFTER
    high: tl.constexpr = 0 if dy is None else BEFORE

    values = _read_maps(x + offsets, place, -low - BEFORE, RUN + high + AFTER, width)
    if dy is not None:
        dys = _read_maps(dy + offsets, place, -low, RUN + high, width)
    squares, results, shares = (), (), ()
    for i in tl.static_range(len(values)):
        squares += (values[i] * values[i],)
    for i in tl.static_range(low + RUN + high):
        denominator = _window_sum(squares, i, size) * alpha + k
        power = tl.exp2(tl.log2(denominator) * -beta)
        if dy is None:
            results += (values[i + BEFORE] * power,)
        else:
            results += (dys[i] * power,)
            exists = (first + (i - low) >= 0) & (first + (i - low) < maps)
            shares += (tl.where(exists, results[i] * (values[i + BEFORE] / denominator), 0.0),)
    if dy is not None:
        direct, results = results, ()
        for i in tl.static_range(RUN):
            mirrored = _window_sum(shares, i, size) * (2 * alpha * beta)
            results += (direct[i + low] - values[i + low + BEFORE] * mirrored,)

    if LAST:
        tl.store(y + offsets, _block(results), inside)
    else:
        for i in tl.static_range(RUN):
            tl.store(y + offsets + i * stride, results[i], inside & (first + i < maps))

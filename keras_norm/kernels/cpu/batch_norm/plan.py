"""Cuts a tensor with any kept axes into independent parts, and those into rows for the loops.

Neighbouring axes of the same kind are merged. One reduced axis counts the *rows* of a *block*. The
axes before it arrange the blocks: kept ones into *groups* with different features, reduced ones
into the *members* of a group. Along a row lie *slots*, each with its own sums and coefficients.
A slot is either one column, or a *run* of neighbouring values. A feature has several slots if
short rows were joined to fill the vectors, or if a short reduced axis lies within the row.

A *part* is all the values of some features: a *band* of slots through every row of a group. One
that fits the cache is read from memory once for both passes.
"""

from keras_norm.kernels.cpu.runtime import native
from keras_norm.kernels.cpu.runtime.lowering import subroutine
from keras_norm.kernels.cpu.runtime.native import (
    ADDRESS,
    INTEGER,
    Record,
    larger,
    pieces,
    smaller,
    words,
)
from keras_norm.kernels.cpu.runtime.request import product
from keras_norm.kernels.cpu.runtime.vectors import WIDTH

_LONGEST_RUN = 256 * WIDTH  # Longer ones are folded into columns, whose rows threads can share.
_SMALLEST_BLOCK = 8 * WIDTH
_WIDEST_BAND = 1024  # Slots whose coefficients and sums stay in the first-level cache.
_CACHED = 1 << 15  # Elements of each tensor for which the second-level cache has room.
_STRETCH = 1 << 10  # Contiguous elements that memory needs to reach its speed.
_COLUMN_STEP = 8
_ROWS_PER_TASK = 256  # Fewer would not repay the task's own row of sums.
_MOST_TASKS_PER_THREAD = 8
_STREAMED = 3 << 18  # Elements for each thread from which an output would not stay in the caches.

PLAN = native.structure(
    request=ADDRESS,
    lengths=ADDRESS,  # Of the merged axes: reduced ones at even places, kept ones at odd.
    axes=INTEGER,
    features=INTEGER,
    rows_axis=INTEGER,
    block=INTEGER,  # Its elements.
    members=INTEGER,
    rows=INTEGER,  # Of a block. If they were joined, the last may be short.
    pitch=INTEGER,  # Elements from one row to the next.
    run=INTEGER,  # Elements of a slot in one row.
    slots=INTEGER,  # Of a row.
    group_features=INTEGER,
    band=INTEGER,  # Slots of a part.
    parts=INTEGER,
    part_threads=INTEGER,  # Threads that work together on one part.
    thread_tasks=INTEGER,  # Tasks for each of them in one pass: a power of two.
    step=INTEGER,  # Rows that the loops take together.
    streams=INTEGER,  # Whether outputs are so large, and so aligned, that they bypass the caches.
    slot_features=ADDRESS,  # The feature of each slot in a band, or 0 if they are the same.
    stride=INTEGER,  # Between the rows of the tables of sums and coefficients.
    scratch=ADDRESS,
    scratch_size=INTEGER,  # Bytes for each part that is in progress.
)


@subroutine
def merge_axes(plan: Record, x: Record, reduced: int) -> None:
    """Fill in `lengths`, `axes` and `features`. `reduced` has a bit for each reduced axis."""
    lengths, last = words(plan.lengths), 0
    lengths[0] = plan.features = 1
    for axis in range(x.rank):
        length, kept = words(x.dimensions)[axis], ~reduced >> axis & 1
        if length != 1 and kept != last & 1:
            last += 1
            lengths[last] = 1
        lengths[last] *= length
        plan.features *= length if kept else 1
    plan.axes = last + 1


@subroutine
def block_start(plan: Record, group: int, member: int) -> int:
    start, stride, axis = 0, plan.block, plan.rows_axis
    while axis > 0:
        kept, reduced = words(plan.lengths)[axis - 1], words(plan.lengths)[axis - 2]
        start += (group % kept + member % reduced * kept) * stride
        group, member, stride = group // kept, member // reduced, stride * kept * reduced
        axis -= 2
    return start


@subroutine
def map_slots(plan: Record) -> None:
    """Fill in `slot_features`, by repeating what the inner axes of a row give along the outer."""
    features, filled, count = words(plan.slot_features), 1, 1
    features[0] = 0
    for back in range(1, plan.axes - plan.rows_axis + 1):
        axis = plan.axes - back
        length, kept = words(plan.lengths)[axis], axis & 1
        for slot in range(filled, smaller(filled * length, plan.band)):
            features[slot] = features[slot - filled] + count * kept
        filled, count = filled * length, count * (length if kept else 1)


@subroutine
def _choose_rows(plan: Record) -> int:
    """Fill in the fields from `rows_axis` to `group_features`. Returns a band's granularity."""
    lengths, last = words(plan.lengths), plan.axes - 1
    axis, plan.run = last & ~1, 1
    if axis == last and axis > 0 and WIDTH <= lengths[last] <= _LONGEST_RUN:
        axis, plan.run = last - 2, lengths[last]
    while plan.run == 1 and axis > 0 and product(plan.lengths, axis, last + 1) < _SMALLEST_BLOCK:
        axis -= 2
    plan.rows_axis, plan.members, plan.group_features = axis, 1, plan.features
    for outer in range(axis >> 1):
        plan.members *= lengths[2 * outer]
        plan.group_features //= lengths[2 * outer + 1]

    pitch = joined = product(plan.lengths, axis + 1, last + 1)
    plan.block = lengths[axis] * pitch
    while joined & (WIDTH - 1) != 0 or joined < 2 * WIDTH:
        joined += pitch
    # Each slot has a cost of its own, so it needs many values.
    most = smaller(smaller(_WIDEST_BAND, plan.block), plan.block * plan.members >> 5)
    plan.pitch = joined if plan.run == 1 and joined <= most else pitch
    plan.rows, plan.slots = pieces(plan.block, plan.pitch), plan.pitch // plan.run
    if plan.pitch != pitch:
        return plan.slots
    # A band ends where an index of the row's first axis does, so that it holds whole features.
    return WIDTH if axis + 1 == last else product(plan.lengths, axis + 2, last + 1) // plan.run


@subroutine
def cut(plan: Record, threads: int, two_passes: bool) -> None:
    """Fill in the fields from `rows_axis` to `streams`, and `stride`."""
    unit = _choose_rows(plan)
    rows, groups = plan.rows * plan.members, plan.features // plan.group_features
    # One pass gains nothing from the cache, and columns are quickest in the order of memory.
    cached = larger(_CACHED // rows, _STRETCH) if two_passes and plan.run > 1 else plan.pitch
    # Frameworks divide rows among threads, so a band would read from the caches of other cores.
    uncut = plan.run == 1 and plan.slots <= 2 * _WIDEST_BAND and rows >= threads * _ROWS_PER_TASK
    bands = larger(pieces(plan.pitch, cached), 1 if uncut else pieces(plan.slots, _WIDEST_BAND))
    if bands > 1 or rows < threads:
        bands = pieces(bands, threads) * threads
    plan.band = smaller(pieces(pieces(plan.slots, bands), unit) * unit, plan.slots)
    plan.parts = groups * pieces(plan.slots, plan.band)
    plan.stride = (pieces(plan.band, WIDTH) | 1) * WIDTH  # Odd, to spread over the cache's sets.

    # Sharing a part pays only if parts are few, and each has enough for every thread to do.
    size = rows * plan.band * plan.run
    many = plan.parts >= 4 * threads or plan.parts % threads == 0
    alone = many or (plan.parts > 1 and size < threads * _CACHED)
    plan.part_threads, plan.thread_tasks = 1 if alone else smaller(threads, rows), 1
    most = smaller(rows * plan.run // _ROWS_PER_TASK, size // _CACHED) // plan.part_threads
    while 2 * plan.thread_tasks <= smaller(most, _MOST_TASKS_PER_THREAD):
        plan.thread_tasks *= 2

    plan.step = larger(1, smaller(128 // plan.run, 4)) if plan.run > 1 else _COLUMN_STEP
    whole_lines = (plan.pitch if plan.run == 1 else plan.run) & (WIDTH - 1) == 0
    plan.streams = whole_lines & (
        groups * plan.members * plan.block >= _STREAMED * larger(threads, 2)
    )

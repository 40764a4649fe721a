"""Takes each part through its stages: set up, sum, conclude for each feature, write.

This code is compiled once. It calls the loops of a variant through their addresses.
"""

from functools import partial

import numpy as np

from keras_norm.kernels.cpu import HIGHEST_RANK
from keras_norm.kernels.cpu.batch_norm import broadcasting, features, moving_average, passes
from keras_norm.kernels.cpu.batch_norm.features import COEFFICIENTS, PART, SUMS
from keras_norm.kernels.cpu.batch_norm.plan import PLAN, block_start, cut, map_slots, merge_axes
from keras_norm.kernels.cpu.runtime import compiler, memory, native, threads
from keras_norm.kernels.cpu.runtime.emitting import Functions
from keras_norm.kernels.cpu.runtime.lowering import callback, subroutine
from keras_norm.kernels.cpu.runtime.native import CACHE_LINE, WORD, Record, smaller, view
from keras_norm.kernels.cpu.runtime.request import KERNEL, REQUEST, SETTINGS, Variant, fits

_ATTEMPTS = 3
_COEFFICIENT_ROWS, _SUM_ROWS = len(COEFFICIENTS), len(SUMS)
_COEFFICIENT_BYTES, _SUM_BYTES = 4 * _COEFFICIENT_ROWS, 8 * _SUM_ROWS  # Of one slot.


@subroutine
def _sweep(part: Record, task: int, loop: int, sums: int) -> None:
    """Call `loop` on a task's share of the rows."""
    plan = view(part.plan, PLAN)
    rows, tasks = plan.members * plan.rows, plan.part_threads * plan.thread_tasks
    first, stop, address = task * rows // tasks, (task + 1) * rows // tasks, native.address(part)
    while first < stop:
        row = first % plan.rows
        start = block_start(plan, part.group, first // plan.rows) + row * plan.pitch
        left = plan.block - row * plan.pitch
        whole = smaller(stop - first, left // plan.pitch)
        slots, count = part.slots if whole > 0 else left, native.larger(whole, 1)
        native.call(loop, (address, start + part.first_slot * plan.run, count, slots, sums))
        first += count


@callback
def _sum_task(address: int, task: int, thread: int) -> None:
    part = view(address, PART)
    size = view(part.plan, PLAN).stride * _SUM_BYTES
    memory.fill(part.slot_sums + task * size, 0, size)
    _sweep(part, task, view(part.kernel, KERNEL).sum, part.slot_sums + task * size)


@callback
def _write_task(address: int, task: int, thread: int) -> None:
    part = view(address, PART)
    # Backward through each thread's share, whose end the cache still holds from the sums.
    _sweep(
        part, task ^ (view(part.plan, PLAN).thread_tasks - 1), view(part.kernel, KERNEL).write, 0
    )


@subroutine
def _coefficients_to_slots(plan: Record, part: Record) -> None:
    source = native.pointer(part.coefficients, np.float32)
    target = native.pointer(part.slot_coefficients, np.float32)
    for row in range(_COEFFICIENT_ROWS if plan.slot_features != 0 else 0):
        start = row * plan.stride
        for slot in range(part.slots):
            target[start + slot] = source[start + native.words(plan.slot_features)[slot]]


@subroutine
def _sums_to_features(plan: Record, part: Record, tasks: int) -> None:
    source, target = (
        native.pointer(part.slot_sums, np.float64),
        native.pointer(part.sums, np.float64),
    )
    memory.fill(part.sums, 0, plan.stride * _SUM_BYTES)
    for row in range(tasks * _SUM_ROWS):
        start, into = row * plan.stride, row % _SUM_ROWS * plan.stride
        for slot in range(part.slots):
            target[into + native.words(plan.slot_features)[slot]] += source[start + slot]


@callback
def _part_task(plan_address: int, number: int, thread: int) -> None:
    plan, part = view(plan_address, PLAN), native.new(PART)
    bands, tasks = native.pieces(plan.slots, plan.band), plan.part_threads * plan.thread_tasks
    part.plan, part.kernel = plan_address, view(plan.request, REQUEST).kernel
    part.group, part.first_slot = number // bands, number % bands * plan.band
    part.slots = smaller(plan.band, plan.slots - part.first_slot)
    part.features = part.slots * plan.group_features // plan.slots
    part.first_feature = (
        (part.group * plan.slots + part.first_slot) * plan.group_features // plan.slots
    )
    part.coefficients = part.slot_coefficients = plan.scratch + thread * plan.scratch_size
    part.sums = part.slot_sums = part.coefficients + 2 * plan.stride * _COEFFICIENT_BYTES
    part.sum_tables = tasks
    if plan.slot_features != 0:
        part.slot_coefficients += plan.stride * _COEFFICIENT_BYTES
        part.sums, part.sum_tables = part.slot_sums + tasks * plan.stride * _SUM_BYTES, 1

    kernel, address = view(part.kernel, KERNEL), native.address(part)
    native.call(kernel.set_up, (address,))
    _coefficients_to_slots(plan, part)
    # Sums around a centre of zero are accurate for most data. Where they are not, the mean that
    # they give is the centre of another attempt.
    for _ in range(_ATTEMPTS if kernel.sum != 0 else 0):
        threads.run(_sum_task(), address, tasks, plan.part_threads, kernel.write != 0)
        if plan.slot_features != 0:
            _sums_to_features(plan, part, tasks)
        repeat = native.call(kernel.conclude, (address,))
        _coefficients_to_slots(plan, part)
        if repeat == 0:
            break
    if kernel.write != 0:
        threads.run(_write_task(), address, tasks, plan.part_threads, False)


@subroutine
def _sizes_agree(r: Record, n: int) -> bool:
    """Whether the tensors of request `r` suit its `x`, which has `n` features."""
    size = r.x.size
    full = fits(r.y, size) & fits(r.dy, size) & fits(r.dx, size)
    full &= fits(r.residual, size) & fits(r.dresidual, size)
    inputs = fits(r.gamma, n) & fits(r.beta, n) & fits(r.mean, n) & fits(r.variance, n)
    gradients = fits(r.dgamma, n) & fits(r.dbeta, n) & fits(r.dmean, n) & fits(r.dvariance, n)
    state = fits(r.moving_mean, n) & fits(r.moving_variance, n) & fits(r.update_count, 1)
    state &= fits(r.last_written, 2 * n + 1)
    return full & inputs & gradients & state & fits(r.statistics, 4 * n)


@subroutine
def _move(state: Record, result: Record) -> bool:
    """Have the update happen in the `result` for a tensor of the state, if there is one."""
    if result.present == 0 or result.size != state.size:
        return result.present == 0
    memory.copy(result.data, state.data, 4 * state.size)
    state.data = result.data
    return True


@subroutine
def _move_state(r: Record) -> bool:
    moved = _move(r.moving_mean, r.next_moving_mean) & _move(r.update_count, r.next_update_count)
    moved &= _move(r.moving_variance, r.next_moving_variance)
    return moved & _move(r.last_written, r.next_last_written)


def _batch_norm(address: int) -> int:
    request, plan = view(address, REQUEST), native.new(PLAN)
    settings, kernel, x = view(request.settings, SETTINGS), view(request.kernel, KERNEL), request.x
    if x.rank > HIGHEST_RANK:
        return 0
    plan.request, plan.lengths = address, native.stack(x.rank + 2)
    merge_axes(plan, x, request.reduced)
    if not (_sizes_agree(request, plan.features) and _move_state(request)):
        return 0
    count = threads.worth(x.size, int(settings.threads))
    cut(plan, count, (kernel.sum != 0) & (kernel.write != 0))

    parts_at_once = smaller(count, plan.parts) if plan.part_threads == 1 else 1
    sum_tables = plan.part_threads * plan.thread_tasks + 1
    plan.scratch_size = plan.stride * (2 * _COEFFICIENT_BYTES + sum_tables * _SUM_BYTES)
    scratch = memory.allocate(CACHE_LINE + parts_at_once * plan.scratch_size + plan.band * WORD)
    if scratch == 0:
        return 0
    plan.scratch = (scratch + CACHE_LINE) & -CACHE_LINE
    if plan.slots != plan.group_features:
        plan.slot_features = plan.scratch + parts_at_once * plan.scratch_size
        map_slots(plan)
    size = x.size * int(settings.item_size)
    memory.prepare_output(request.y.data | request.dx.data, size)
    memory.prepare_output(request.dresidual.data, size)
    threads.run(_part_task(), native.address(plan), plan.parts, parts_at_once, False)
    memory.free(scratch)
    if request.moving_mean.size != 0:
        native.call(kernel.update, (address,))
    return 1


def loops(variant: Variant) -> Functions:
    """The functions to emit for a variant, by their fields in `KERNEL`."""
    measured, backward = features.is_measured(variant), variant.is_backward
    functions: Functions = {"set_up": partial(features.set_up, variant)}
    if measured or backward:
        conclude = features.conclude_gradients if backward else features.conclude_statistics
        functions["sum"] = partial(passes.sweep, variant, True)
        functions["conclude"] = partial(conclude, variant)
    if variant.operation == "BatchNorm" or not (measured or backward):
        functions["write"] = partial(passes.sweep, variant, False)
    return functions


def entries(variant: Variant) -> dict[str, int]:
    """The addresses of the code that variants share, by their fields in `KERNEL`."""
    found = {"entry": compiler.entry(_batch_norm)}
    if variant.masked or variant.operation == "ScaleAndShift":
        outer = broadcasting.with_full_mask if variant.masked else broadcasting.with_full_operands
        found = {"entry": compiler.entry(outer), "inner_entry": found["entry"]}
    if features.is_measured(variant) and not variant.is_backward:
        found |= compiler.emitted("moving_average", {"update": moving_average.update})
    return found

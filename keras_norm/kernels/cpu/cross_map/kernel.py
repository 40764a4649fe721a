"""Cross-map normalization along one axis, in one pass over memory each way.

The tensor is viewed as (planes, maps, inner). No sum is ever subtracted from, so a huge value
reaches its own windows alone.
"""

from keras_norm.kernels.cpu.cross_map import far_maps, near_maps
from keras_norm.kernels.cpu.cross_map.response import PLAN, USUAL_REACH, Response
from keras_norm.kernels.cpu.runtime import compiler, memory, native, threads
from keras_norm.kernels.cpu.runtime.emitting import Fields, Functions, loop, when
from keras_norm.kernels.cpu.runtime.lowering import subroutine
from keras_norm.kernels.cpu.runtime.native import CACHE_LINE, Record, larger, pieces, smaller, view
from keras_norm.kernels.cpu.runtime.request import KERNEL, REQUEST, SETTINGS, Variant, fits, product
from keras_norm.kernels.cpu.runtime.vectors import WIDTH, Value

_FAR, _WIDEST_STRIP, _CHUNK = 4 * WIDTH, 32 * WIDTH, 32 * WIDTH
_TASKS_PER_THREAD = 8


@subroutine
def _lay_out(plan: Record, size: int) -> int:
    """Fill in the tiles and the scratch arrays' length. Returns the number of masks."""
    plane, reach = plan.maps * plan.inner, larger(plan.before, plan.after)
    if plan.inner >= _FAR:
        plan.width = pieces(pieces(plan.inner, WIDTH), pieces(plan.inner, _WIDEST_STRIP)) * WIDTH
        plan.strips = pieces(plan.inner, plan.width)
        plan.tiles = size // plane * plan.strips
        plan.scratch_length = (plan.before + plan.after + 1) * (plan.width | WIDTH) + WIDTH
        return 0
    plan.lead, plan.halo = reach * plan.inner + WIDTH - 1, pieces(reach * plan.inner, WIDTH) * WIDTH
    plan.phases = smaller(plan.lead + reach * plan.inner, plane)
    plan.chunk = larger(_CHUNK, 16 * plan.halo)
    plan.tiles, plan.scratch_length = (
        pieces(size, plan.chunk),
        plan.chunk + 4 * plan.halo + 2 * WIDTH,
    )
    return (2 * reach + 1) * (plan.phases + WIDTH)


def _cross_map(address: int) -> int:
    request, plan = view(address, REQUEST), native.new(PLAN)
    settings, kernel, x = view(request.settings, SETTINGS), view(request.kernel, KERNEL), request.x
    axis, size = int(settings.axis), x.size
    if (
        not (axis < x.rank)
        & fits(request.y, size)
        & fits(request.dy, size)
        & fits(request.dx, size)
    ):
        return 0
    plan.request, plan.maps = address, native.words(x.dimensions)[axis]
    plan.inner, longest = (
        product(x.dimensions, axis + 1, x.rank),
        larger(plan.maps - 1, USUAL_REACH),
    )
    plan.before = smaller(int(settings.before), longest)
    plan.after = smaller(int(settings.after), longest)
    masks = _lay_out(plan, size)
    # It has the work of several passes, so a smaller tensor repays a thread.
    count = threads.worth(2 * size, int(settings.threads))
    plan.tasks, arrays = count * _TASKS_PER_THREAD, 4 * count * 3 * plan.scratch_length
    scratch = memory.allocate(CACHE_LINE + arrays + 4 * masks)
    if scratch == 0:
        return 0
    plan.scratch = (scratch + CACHE_LINE) & -CACHE_LINE
    plan.masks = plan.scratch + arrays
    if masks != 0:
        native.call(kernel.set_up, (native.address(plan),))
    memory.prepare_output(request.y.data | request.dx.data, size * int(settings.item_size))
    threads.run(kernel.write, native.address(plan), plan.tasks, count, False)
    memory.free(scratch)
    return 1


def loops(variant: Variant) -> Functions:
    """The functions to emit for a variant, by their fields in `KERNEL`."""

    def write(address: Value, task: Value, thread: Value) -> None:
        plan = Fields(address, PLAN)
        response = Response(variant, plan, thread)
        for number in loop(task * plan.tiles // plan.tasks, (task + 1) * plan.tiles // plan.tasks):
            with when(plan.strips.equals(0)):
                near_maps.tile(response, plan, number)
            with when(plan.strips > 0):
                far_maps.tile(response, plan, number)

    return {"set_up": near_maps.set_masks, "write": write}


def entries(variant: Variant) -> dict[str, int]:
    """The addresses of the code that variants share, by their fields in `KERNEL`."""
    return {"entry": compiler.entry(_cross_map)}

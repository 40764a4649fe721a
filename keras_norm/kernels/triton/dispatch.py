"""Allocates a step's results and launches its kernels."""

import functools
from collections.abc import Callable, Sequence
from operator import call
from typing import Any

import torch

from keras_norm.kernels.triton import ACTIVATIONS, gradients, statistics, tiles
from keras_norm.kernels.triton.cross_map import cross_map
from keras_norm.kernels.triton.launching import THREADS, VECTOR_BYTES, Launch, Launches, Slot
from keras_norm.kernels.triton.layout import Layout, clipped_window, layout_of
from keras_norm.kernels.triton.normalization import normalize
from keras_norm.maths.operations import (
    STATE,
    BatchNorm,
    CrossMapNorm,
    Measure,
    Normalize,
    Step,
    TensorSpec,
)

Slots = dict[str, Slot]
_LINEAR = ACTIVATIONS.index("linear")
_RUN = 5  # The maps that a thread computes with maps first. With 6 it runs out of registers.


def _vectors(layout: Layout, widest: int) -> tuple[int, dict[str, int]]:
    """How many values a load takes, and the variant that another length would need."""
    if layout.features_last:
        return 1 if layout.kept % widest else widest, {}
    return (1, {"VECTOR": widest}) if layout.inner % widest else (widest, {"VECTOR": 1})


def _layout(x: torch.Tensor, reduced: tuple[int, ...]) -> Layout:
    layout = layout_of(tuple(x.shape), reduced)
    assert layout is not None, "why_not refuses this"
    return layout


def _cross_map(operation: CrossMapNorm, x: torch.Tensor, slots: Slots) -> Launch:
    (axis,) = operation.axes
    layout = _layout(x, tuple([a for a in range(x.ndim) if a != axis]))
    last = layout.features_last
    before, after = clipped_window(operation.window, layout.kept)
    positions = 4 if before + after < 5 else 1  # As many of each map as a thread's registers hold.
    vector, other_variant = _vectors(layout, VECTOR_BYTES // x.itemsize if last else positions)
    run = vector if last else _RUN
    lanes = layout.outer * -(-layout.kept // run) * (1 if last else layout.inner // vector)
    operands = {
        "x": slots["x"],
        "dy": slots.get("dy"),
        "y": slots["dx" if "dy" in slots else "y"],
        **{name: float(getattr(operation, name)) for name in ("alpha", "beta", "k")},
        **{"lanes": lanes, "maps": layout.kept, "inner": layout.inner},
        **{"BEFORE": before, "AFTER": after, "LAST": last, "VECTOR": vector, "RUN": run},
    }
    return Launch(cross_map, -(-lanes // THREADS), operands, other_variant)


def _mask_shape(mask: torch.Tensor, x: torch.Tensor, layout: Layout) -> tuple[int, ...]:
    """A mask with a value for each position, or for each element, serves without a copy."""
    full = any(mask.shape[axis] > 1 for axis in layout.kept_axes)
    return tuple([n if full or a not in layout.kept_axes else 1 for a, n in enumerate(x.shape)])


def _batch_norm(
    step: Step, layout: Layout, tiling: tiles.Tiling, itemsize: int, slots: Slots, full_mask: bool
) -> list[Launch]:
    operation, measured = step.operation, "statistics" in slots
    assert isinstance(operation, BatchNorm | Normalize | Measure)
    vector, other_variant = _vectors(layout, VECTOR_BYTES // itemsize)
    features = layout.groups * layout.kept
    unused = slots["statistics" if measured else "mean"]
    operands: dict[str, Any] = {
        **dict.fromkeys(("residual", "dresidual"), slots["x"]),
        **dict.fromkeys(("mean", "variance", "dmean", "dvariance", *STATE), unused),
        "mask": None,
        **slots,
        **layout._asdict(),
        **tiling._asdict(),
        "full_mask": int(full_mask),
        "features": features,
        "measured": int(measured),
        "has_residual": int("residual" in slots),
        "state_size": len(step.state),
        "rate": float(step.rate or 0),
        "LAST": layout.features_last,
        "VECTOR": vector,
    }
    if not isinstance(operation, Measure):
        operands["epsilon"], operands["slope"] = map(
            float, (operation.epsilon, operation.activation.slope)
        )
        operands["activation"] = ACTIVATIONS.index(operation.activation.name)

    programs = layout.groups * tiling.blocks * tiling.parts

    def over_tiles(kernel: Any, **changes: Any) -> Launch:
        return Launch(kernel, programs, operands | changes, other_variant)

    launches = []
    if step.is_backward:
        launches.append(over_tiles(gradients.sum_parts))
        launches.append(Launch(gradients.weight_gradients, features, operands))
        if measured:
            summed = {"dy": slots.get("dresidual"), "activation": _LINEAR}
            changes = summed if "residual" in slots else {}
            launches.append(over_tiles(gradients.input_gradient, **changes))
        return launches
    if measured:
        launches.append(over_tiles(statistics.measure_parts))
        launches.append(Launch(statistics.measure, features, operands))
    if "y" in slots:
        launches.append(over_tiles(normalize))
    return launches


def _slots(*names: str) -> Slots:
    return {name: Slot(i) for i, name in enumerate(names)}


def bind(step: Step, like: Sequence[torch.Tensor]) -> Callable[[Sequence[torch.Tensor]], Any]:
    """A function from `step.arguments` to `step.results`, for a call that `why_not` allows.

    The arguments must have the shapes, dtypes and device of those in `like`.
    """
    named = dict(zip(step.arguments, like, strict=True))
    x, operation, mask_shape = named["x"], step.operation, None
    specs = dict(zip(step.results, step.result_specs(named, torch.float32), strict=True))
    if isinstance(operation, CrossMapNorm):
        launches = Launches([_cross_map(operation, x, _slots(*named, *specs))])
    else:
        layout = _layout(x, operation.__dict__["reduced"])
        tiling = tiles.tiling_of(layout)
        if step.is_backward or "statistics" in specs:
            shape = 2 if step.is_backward else 4, layout.groups * layout.kept, tiling.parts
            specs["partials"] = TensorSpec(shape, torch.float32)
        if "mask" in named:
            mask_shape = _mask_shape(named["mask"], x, layout)
        slots, full_mask = _slots(*named, *specs), mask_shape == x.shape
        launches = Launches(_batch_norm(step, layout, tiling, x.itemsize, slots, full_mask))
    allocators = [
        functools.partial(torch.empty, shape, dtype=dtype, device=x.device)
        for shape, dtype in specs.values()
    ]
    results = len(step.results)

    def execute(arguments: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        new, dense = list(map(call, allocators)), list(map(torch.Tensor.contiguous, arguments))
        if mask_shape is not None:
            i = slots["mask"].position
            dense[i] = dense[i].expand(mask_shape).contiguous().view(torch.uint8)
        launches(dense + new)
        return new[:results]

    return execute

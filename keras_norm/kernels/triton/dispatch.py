"""Allocates a step's results and launches its kernels."""

from collections.abc import Sequence
from typing import Any

import torch

from keras_norm.kernels.triton import ACTIVATIONS, gradients, launching, statistics, tiles
from keras_norm.kernels.triton.cross_map import cross_map
from keras_norm.kernels.triton.layout import Layout, clipped_window, layout_of
from keras_norm.kernels.triton.normalization import normalize
from keras_norm.maths.operations import STATE, BatchNorm, CrossMapNorm, Measure, Normalize, Step

Tensors = dict[str, torch.Tensor]
_VECTOR_BYTES = 16
_RUN = 6  # The maps that a thread computes with maps first. With 8 it runs out of registers.


def _vectors(layout: Layout, widest: int) -> tuple[int, dict[str, int]]:
    """How many values a load takes, and the variant that another length would need."""
    if layout.features_last:
        return 1 if layout.kept % widest else widest, {}
    return (1, {"VECTOR": widest}) if layout.inner % widest else (widest, {"VECTOR": 1})


def _layout(x: torch.Tensor, reduced: tuple[int, ...]) -> Layout:
    layout = layout_of(tuple(x.shape), reduced)
    assert layout is not None, "why_not refuses this"
    return layout


def _cross_map(operation: CrossMapNorm, tensors: Tensors) -> None:
    x, (axis,) = tensors["x"], operation.axes
    layout = _layout(x, tuple([a for a in range(x.ndim) if a != axis]))
    last = layout.features_last
    before, after = clipped_window(operation.window, layout.kept)
    positions = 4 if before + after < 5 else 1  # As many of each map as a thread's registers hold.
    vector, other_variant = _vectors(layout, _VECTOR_BYTES // x.itemsize if last else positions)
    run = vector if last else _RUN
    lanes = layout.outer * -(-layout.kept // run) * (1 if last else layout.inner // vector)
    operands = {
        "x": x,
        "dy": tensors.get("dy"),
        "y": tensors["dx" if "dy" in tensors else "y"],
        **{name: float(getattr(operation, name)) for name in ("alpha", "beta", "k")},
        **{"lanes": lanes, "maps": layout.kept, "inner": layout.inner},
        **{"BEFORE": before, "AFTER": after, "LAST": last, "VECTOR": vector, "RUN": run},
    }
    programs = -(-lanes // launching.THREADS)
    launching.launch(cross_map, programs, operands, other_variant)


def _mask_operands(mask: torch.Tensor | None, x: torch.Tensor, layout: Layout) -> dict[str, Any]:
    """A mask with a value for each position, or for each element, serves without a copy."""
    if mask is None:
        return {"mask": None, "full_mask": 0}
    full = any(mask.shape[axis] > 1 for axis in layout.kept_axes)
    shape = [n if full or axis not in layout.kept_axes else 1 for axis, n in enumerate(x.shape)]
    return {"mask": mask.expand(shape).contiguous().view(torch.uint8), "full_mask": int(full)}


def _batch_norm(step: Step, operation: BatchNorm | Normalize | Measure, tensors: Tensors) -> None:
    x, measured = tensors["x"], "statistics" in tensors
    layout = _layout(x, operation.reduced)
    vector, other_variant = _vectors(layout, _VECTOR_BYTES // x.itemsize)
    tiling, features = tiles.tiling_of(layout), layout.groups * layout.kept
    unused = tensors["statistics" if measured else "mean"]
    operands = {
        **dict.fromkeys(("residual", "dresidual"), x),
        **dict.fromkeys(("mean", "variance", "dmean", "dvariance", *STATE), unused),
        **tensors,
        **_mask_operands(tensors.get("mask"), x, layout),
        **layout._asdict(),
        **tiling._asdict(),
        "features": features,
        "measured": int(measured),
        "has_residual": int("residual" in tensors),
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
    if measured or step.is_backward:
        shape = (2 if step.is_backward else 4, features, tiling.parts)
        operands["partials"] = x.new_empty(shape, dtype=torch.float32)
    programs = layout.groups * tiling.blocks * tiling.parts

    if step.is_backward:
        launching.launch(gradients.sum_parts, programs, operands, other_variant)
        launching.launch(gradients.weight_gradients, features, operands)
        if "residual" in tensors:
            operands.update(dy=tensors["dresidual"], activation=ACTIVATIONS.index("linear"))
        if measured:
            launching.launch(gradients.input_gradient, programs, operands, other_variant)
        return
    if measured:
        launching.launch(statistics.measure_parts, programs, operands, other_variant)
        launching.launch(statistics.measure, features, operands)
    if "y" in tensors:
        launching.launch(normalize, programs, operands, other_variant)


def run(step: Step, arguments: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """`step.results` from contiguous `step.arguments`, for a call that `why_not` allows."""
    tensors = dict(zip(step.arguments, arguments, strict=True))
    x, operation = tensors["x"], step.operation
    specs = step.result_specs(tensors, torch.float32)
    results = [x.new_empty(spec.shape, dtype=spec.dtype) for spec in specs]
    tensors.update(zip(step.results, results, strict=True))
    with torch.cuda.device_of(x):  # Triton launches on the current device.
        if isinstance(operation, CrossMapNorm):
            _cross_map(operation, tensors)
        else:
            assert isinstance(operation, BatchNorm | Normalize | Measure)
            _batch_norm(step, operation, tensors)
    return results

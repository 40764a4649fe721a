"""Axis arguments, kept and reduced axes, broadcast shapes and mask alignment."""

from collections.abc import Sequence
from typing import Any

from keras_norm.arguments import invalid, is_integer, unwrap

Axes = tuple[int, ...]
AxisArgument = int | Sequence[int]
Shape = tuple[int | None, ...]


class _Default(int):
    """An integer that can be told from the same value given by the caller."""


LAST = _Default(-1)


def static_shape(shape: Any) -> Shape:
    """`shape` as a tuple, with None for each dimension that is unknown or symbolic."""
    return tuple(n if isinstance(n, int) else None for n in map(unwrap, shape))


def parse(name: str, value: Any) -> int | Axes:
    """An axis argument as Python's int or tuple of ints."""
    plain = unwrap(value)
    if is_integer(plain):
        return -1 if plain is LAST else int(plain)
    if isinstance(plain, (list, tuple, range)):
        axes = tuple(unwrap(axis) for axis in plain)
        if all(is_integer(axis) for axis in axes):
            if len(set(axes)) != len(axes):
                raise invalid(name, value, "free of repeated axes")
            return axes
    raise invalid(name, value, "an integer or a sequence of integers")


def resolve(name: str, value: Any, shape: Sequence[Any]) -> Axes:
    """An axis argument as sorted, non-negative axes of `shape`."""
    parsed, rank = parse(name, value), len(shape)
    axes = (parsed,) if isinstance(parsed, int) else parsed
    if not all(-rank <= axis < rank for axis in axes):
        where = f"an input of shape {static_shape(shape)}"
        raise invalid(name, value, f"in the range {-rank} to {rank - 1} for {where}")
    resolved = tuple(sorted(axis % rank for axis in axes))
    if len(set(resolved)) != len(resolved):
        raise invalid(name, value, f"free of repeated axes for an input of rank {rank}")
    return resolved


def complement(axes: Axes, rank: int) -> Axes:
    return tuple(axis for axis in range(rank) if axis not in axes)


def parse_kept_or_reduced(axis: Any, reduce_axes: Any) -> tuple[Any, Any]:
    """Both arguments parsed, with None for the one that is not in use."""
    if reduce_axes is None:
        return parse("axis", axis), None
    if axis is not None and not isinstance(axis, _Default):
        raise ValueError(
            "Give either `axis`, the kept axes, or `reduce_axes`, the others, but not both. "
            f"Received: axis={axis!r}, reduce_axes={reduce_axes!r}"
        )
    return None, parse("reduce_axes", reduce_axes)


def reduced_axes(axis: Any, reduce_axes: Any, shape: Sequence[Any]) -> Axes:
    axis, reduce_axes = parse_kept_or_reduced(axis, reduce_axes)
    if reduce_axes is None:
        return complement(resolve("axis", axis, shape), len(shape))
    return resolve("reduce_axes", reduce_axes, shape)


def weight_shape(name: str, kept: Axes, shape: Sequence[Any]) -> tuple[int, ...]:
    """The dimensions along `kept`, which must be known. `name` is the argument to blame."""
    shape = static_shape(shape)
    dimensions = tuple(n for axis in kept if (n := shape[axis]) is not None)
    if len(dimensions) != len(kept):
        raise ValueError(
            f"The weights vary along axes {kept}, so those dimensions must be known, not None. "
            f"Give the input a fixed size there, or change `{name}`. Received: input shape {shape}"
        )
    return dimensions


def broadcast_shape(kept: Axes, shape: Sequence[Any]) -> tuple[Any, ...]:
    """`shape` with 1 along each axis that is not kept."""
    return tuple(n if axis in kept else 1 for axis, n in enumerate(shape))


def broadcasts(operand: Shape, target: Shape) -> bool:
    """Whether `operand` may broadcast to `target` without enlarging it."""
    pairs = zip(operand[::-1], target[::-1], strict=False)
    return len(operand) <= len(target) and all(m in (1, n, None) or n is None for m, n in pairs)


def agree(first: Shape, second: Shape) -> bool:
    """Whether two shapes may be the same, once their unknown lengths are known."""
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all([m == n or None in (m, n) for m, n in pairs])


def mask_axes(mask: Shape, shape: Shape, reduced: Axes) -> Axes:
    """The axes of the input that the axes of a mask stand for."""
    readings = {tuple(range(len(mask)))} if len(mask) <= len(shape) else set()
    if len(mask) == len(reduced):
        readings.add(reduced)
    targets = {axes: tuple(shape[axis] for axis in axes) for axes in sorted(readings)}
    fitting = [axes for axes, target in targets.items() if broadcasts(mask, target)]
    # While tracing, a reading that pairs unknown with unknown beats one that merely might fit.
    exact = [a for a in fitting if all(m in (1, n) for m, n in zip(mask, targets[a], strict=True))]
    fitting = exact or fitting
    received = f"Received: mask shape {mask}, input shape {shape}, reduced axes {reduced}"
    if not fitting:
        raise ValueError(
            "Argument `mask` must broadcast to the input at full rank, or have the shape of the "
            f"input's leading axes or of its reduced axes. {received}"
        )
    if any(m != 1 and a != b for m, a, b in zip(mask, fitting[0], fitting[-1], strict=True)):
        raise ValueError(
            f"Argument `mask` is ambiguous: it fits both the leading axes {fitting[0]} and the "
            f"reduced axes. Pass a full-rank mask, with 1 along the axes it lacks. {received}"
        )
    return fitting[0]

"""A block from the inputs and output gradients of a scale-and-shift operation."""

import math
from typing import Any

import numpy as np

from keras_norm import arguments, axes
from keras_norm.fisher.blocks import MAX_BYTES, Block, check_approx, on_host, second_moment


def _calls(name: str, value: Any) -> list[np.ndarray]:
    several = isinstance(value, list | tuple) and value and all(hasattr(v, "shape") for v in value)
    return [on_host(name, call) for call in (value if several else [value])]


def _shape(name: str, value: Any) -> tuple[int, ...]:
    shape = axes.static_shape(value if np.iterable(value) else [value])
    if not all(n and n > 0 for n in shape):
        raise arguments.invalid(name, value, "a shape of known sizes, or None for no such weight")
    return tuple(n for n in shape if n)


def _padded(name: str, shape: tuple[int, ...], target: tuple[int, ...]) -> tuple[int, ...]:
    """A weight's shape at the rank of the input."""
    if len(shape) > len(target):
        raise arguments.invalid(name, shape, f"of no higher rank than the input's shape {target}")
    padded = (1,) * (len(target) - len(shape)) + shape
    if padded[0] != 1:
        raise arguments.invalid(name, shape, f"1 or absent along the batch axis of {target}")
    if not axes.broadcasts(padded, target):
        raise arguments.invalid(name, shape, f"a shape that broadcasts to the input's {target}")
    return padded


def _per_example(name: str, terms: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    padded = _padded(name, shape, terms.shape)
    summed = tuple(axis for axis, n in enumerate(padded) if axis and n == 1)
    return terms.sum(summed).reshape(len(terms), -1)


def _weight(name: str, value: Any, shape: tuple[int, ...] | None, absent: float) -> Any:
    """An operand's value, which only `shift_first` needs."""
    if value is None and shape is None:
        return absent
    if value is None:
        raise arguments.invalid(name, value, "the weight's value when `shift_first` is True")
    value = on_host(name, value)
    if shape is not None and value.shape != shape:
        raise arguments.invalid(f"{name}.shape", value.shape, f"equal to `{name}_shape`, {shape}")
    return value


def from_gradients(
    inputs: Any,
    output_gradients: Any,
    scale_shape: Any = None,
    shift_shape: Any = None,
    *,
    approx: str = "diagonal",
    shift_first: bool = False,
    scale: Any = None,
    shift: Any = None,
    max_bytes: int = MAX_BYTES,
) -> Block:
    """The block of `y = scale * x + shift`, for a custom training loop.

    Args:
        inputs: `x`, with the examples along axis 0. A list holds one `x` for each call.
        output_gradients: Likewise, the gradient by `y` of the loss summed over examples.
        scale_shape, shift_shape: The weights' shapes, which broadcast to `x` from the last axis.
            None for one that is not learned.
        approx: `"diagonal"` or `"full"`.
        shift_first: Whether `y = scale * (x + shift)`.
        scale, shift: The operands' values, which only `shift_first` needs.
        max_bytes: The most memory that a full block may take.

    Returns:
        The `Block` of these examples.

    Example:

    >>> from_gradients(np.full((1, 2), 3.0), np.ones((1, 2)), scale_shape=2).values.tolist()
    [9.0, 9.0]
    """
    given = {"scale_shape": scale_shape, "shift_shape": shift_shape}
    shapes = {name: _shape(name, value) for name, value in given.items() if value is not None}
    if not shapes:
        raise ValueError("Give `scale_shape`, `shift_shape` or both. Received: neither")
    check_approx(approx, max_bytes, {"these shapes": sum(map(math.prod, shapes.values()))})
    xs, dys = _calls("inputs", inputs), _calls("output_gradients", output_gradients)
    x_shapes, dy_shapes = [x.shape for x in xs], [dy.shape for dy in dys]
    if dy_shapes != x_shapes:
        raise arguments.invalid("output_gradients", dy_shapes, f"of the inputs' shapes {x_shapes}")
    if {shape[:1] for shape in x_shapes} not in [{(n,)} for n in x_shapes[0][:1] if n]:
        raise arguments.invalid("inputs", x_shapes, "of shapes that start with one batch size > 0")
    if arguments.flag("shift_first", shift_first):
        scale = _weight("scale", scale, shapes.get("scale_shape"), 1)
        shift = _weight("shift", shift, shapes.get("shift_shape"), 0)
    else:
        scale, shift = 1, 0
    gradients: Any = 0
    for x, dy in zip(xs, dys, strict=True):
        for name, operand in (("scale.shape", scale), ("shift.shape", shift)):
            _padded(name, np.shape(operand), x.shape)
        terms = {"scale_shape": (x + shift) * dy, "shift_shape": scale * dy}
        gradients += np.hstack([_per_example(n, terms[n], shape) for n, shape in shapes.items()])
    if not np.isfinite(gradients).all():
        raise ValueError("Arguments `inputs` and `output_gradients` must be free of NaN and inf.")
    aligned = [_padded(name, shape, x_shapes[0]) for name, shape in shapes.items()]
    names = {"scale_shape": "gamma", "shift_shape": "beta"}
    return Block(
        second_moment(gradients, approx) / len(gradients),
        {names[name]: shape for name, shape in shapes.items()},
        len(gradients),
        paired=aligned[:1] == aligned[1:] and not shift_first,
    )

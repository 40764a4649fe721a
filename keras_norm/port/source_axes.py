"""Where the axes of a channels-first source lie in the Keras input."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_norm import arguments, axes


class SourceAxes:
    """The source's input with its channels moved from axis 1 to `axis`.

    `ranks` are the ranks that the source takes, if it does not take all from 2.
    """

    def __init__(self, axis: Any, input_shape: Any, ranks: Sequence[int] = ()) -> None:
        self.axis: int = arguments.unwrap(axis)
        if not arguments.is_integer(self.axis):
            raise arguments.invalid("axis", axis, "one integer, the channels' axis")
        self.shape: axes.Shape | None = None
        if input_shape is not None:
            if not np.iterable(input_shape) or isinstance(input_shape, str):
                raise arguments.invalid("input_shape", input_shape, "a shape, such as (None, 8)")
            self.shape = axes.static_shape(input_shape)
            if len(self.shape) < 2 or (ranks and len(self.shape) not in ranks):
                allowed = " or ".join(map(str, ranks)) or "2 or more"
                requirement = f"of rank {allowed}, the batch included"
                raise arguments.invalid("input_shape", input_shape, requirement)
        self.rank = len(self.shape) if self.shape else ranks[0] if len(ranks) == 1 else None
        resolved = axes.resolve("axis", axis, [None] * self.rank) if self.rank else (self.axis,)
        if resolved == (0,):
            raise arguments.invalid("axis", axis, "the channels' axis, never the batch's")

    def position(self, source_axis: int) -> int:
        """The Keras axis that holds the source's axis `source_axis`."""
        if source_axis == 1:
            return self.axis
        if self.axis == 1:
            return source_axis
        if self.rank is None and (source_axis < 0 or self.axis < -1):
            raise ValueError(
                f"Where the source's axis {source_axis} lies with axis={self.axis} depends on the "
                "input's rank. Pass `input_shape`. Received: input_shape=None"
            )
        if self.rank is None:
            return source_axis - (self.axis == -1 or source_axis <= self.axis)
        order = [0, *range(2, self.rank)]
        order.insert(self.axis % self.rank, 1)
        index = order.index(axes.resolve("axis", source_axis, order)[0])
        return self.axis if order[index] == 1 else index

    def arrange(
        self, source_axes: Sequence[int], weights: dict[str, np.ndarray]
    ) -> tuple[axes.Axes, dict[str, np.ndarray]]:
        """The Keras axes of weights that vary along `source_axes`, and the weights to match."""
        positions = [self.position(axis) for axis in source_axes]
        keys = [p % self.rank if self.rank else (p < 0, p) for p in positions]
        order = sorted(range(len(keys)), key=keys.__getitem__)
        moved = {name: values.transpose(order) for name, values in weights.items()}
        return tuple(positions[i] for i in order), moved

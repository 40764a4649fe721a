"""A contiguous tensor of any rank, seen as four dimensions."""

import functools
import math
from typing import NamedTuple

from keras_norm.axes import Axes


class Layout(NamedTuple):
    """The shape `(groups, outer, kept, inner)`, whose second and fourth dimensions are reduced.

    Attributes:
        kept_axes: The axes that `kept` merges.
        features_last: Whether `inner` merges no axis. An axis of length 1 counts, so that no
            length decides which kernel runs.
    """

    groups: int
    outer: int
    kept: int
    inner: int
    kept_axes: range
    features_last: bool


@functools.lru_cache(maxsize=1024)
def layout_of(shape: tuple[int, ...], reduced: Axes) -> Layout | None:
    """None if kept and reduced axes alternate too often."""
    runs, end = [], len(shape)
    for is_reduced in (True, False, True, False):
        start = end
        while start and (start - 1 in reduced) == is_reduced:
            start -= 1
        runs.append(range(start, end))
        end = start
    if end:
        return None
    inner, kept, outer, groups = (math.prod(shape[run.start : run.stop]) for run in runs)
    if not inner:  # Kernels divide by it.
        outer, inner = 0, 1
    return Layout(groups, outer, kept, inner, runs[1], not runs[0])


def clipped_window(window: tuple[int, int], maps: int) -> tuple[int, int]:
    """`window` without the reach that finds no map from any centre."""
    return min(window[0], maps - 1), min(window[1], maps - 1)

"""Looks up the call stack, for the modes of a framework that leave no other trace."""

import inspect
from collections.abc import Callable
from types import FrameType


def find(matches: Callable[[FrameType], bool]) -> FrameType | None:
    """The innermost frame that matches."""
    frame = inspect.currentframe()
    while frame is not None and not matches(frame):
        frame = frame.f_back
    return frame


def is_within(matches: Callable[[FrameType], bool]) -> bool:
    return find(matches) is not None

"""Numbers a model's channels, and records which are tied, which must stay, and what holds them."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_norm.models.graph import Call
from keras_norm.tools.pruning import values


class Flow(NamedTuple):
    """The channels of one tensor.

    Attributes:
        axis: Where they lie, counted from the end. None if the tensor has none that can go.
        ids: The channel at each index of that axis. After a flatten, each appears many times.
        values: What is known of their values.
        why: Why there are none.
    """

    axis: int | None = None
    ids: np.ndarray = np.zeros(0, int)
    values: np.ndarray = np.zeros((0, 0))
    why: str = ""


class NotFollowed(Exception):
    """A rule cannot follow channels through a call. The message continues "which ..."."""


@dataclass
class Visit:
    """One run of a call. The calls of a nested model have one for each call of that model."""

    call: Call
    name: str
    flows: dict[int, Flow]
    input_shape: tuple[int, ...]  # These two have a size for every axis, and no batch axis.
    output_shape: tuple[int, ...]

    def flow(self, tensor: keras.KerasTensor | None = None) -> Flow:
        """That of one of the call's tensors, by default its first."""
        return self.flows[id(self.call.input if tensor is None else tensor)]


class Cost(NamedTuple):
    """Multiply-adds, which shrink in proportion to the number kept of each array of channels."""

    multiply_adds: float
    factors: tuple[np.ndarray, ...] = ()


@dataclass
class Change:
    """How to narrow one operation. Each function takes a mask of the channels that are kept.

    Attributes:
        cuts: For a variable's id and one of its axes, the channels along it.
        config: The entries of the configuration that change.
        weights: New values, by attribute, of the variables that need more than a cut.
    """

    cuts: dict[tuple[int, int], np.ndarray] = field(default_factory=dict)
    config: Callable[[np.ndarray], dict[str, Any]] = lambda kept: {}
    weights: Callable[[np.ndarray], dict[str, np.ndarray]] = lambda kept: {}


class Registry:
    """What tracing finds.

    Attributes:
        reasons: Channels that must stay, and why.
        norms: The channels of each norm.
        outputs: Those of every layer whose width counts for `multiple_of`.
        balanced: For grouped convolutions, channels in rows that must all lose the same number.
        touched: The channels that each operation reads.
        nested_inputs: The flow of each input of a nested model, by the tensor's id.
    """

    def __init__(self) -> None:
        self.size = 0
        self.rng = np.random.default_rng(0)
        self.reasons: list[tuple[np.ndarray, str]] = []
        self.norms: dict[keras.Layer, np.ndarray] = {}
        self.outputs: dict[keras.Layer, np.ndarray] = {}
        self.balanced: dict[tuple[keras.Layer, str], np.ndarray] = {}
        self.costs: list[Cost] = []
        self.changes: dict[keras.Operation, Change] = defaultdict(Change)
        self.touched: dict[keras.Operation, list[np.ndarray]] = defaultdict(list)
        self.nested_inputs: dict[int, tuple[keras.KerasTensor, Flow]] = {}
        self.ties: list[tuple[np.ndarray, np.ndarray]] = []
        self._shared: dict[Hashable, Flow] = {}

    def new(self, axis: int, width: int) -> Flow:
        self.size += width
        return Flow(axis, np.arange(self.size - width, self.size), values.varying(width, self.rng))

    def keep(self, ids: np.ndarray, why: str) -> None:
        self.reasons.append((ids, why))

    def why_kept(self, roots: np.ndarray) -> np.ndarray:
        """For each channel, the first reason that it or one tied to it must stay, or ""."""
        reasons = np.full(self.size, "", object)
        for ids, why in reversed(self.reasons):
            reasons[roots[ids]] = why
        return reasons[roots]

    def along(self, flow: Flow, axis: int, width: int, name: str) -> Flow:
        """`flow` if it lies along `axis`. Otherwise both it and the channels of `axis` stay."""
        if flow.axis == axis:
            return flow
        why = flow.why or f"'{name}' works along another axis than the layer before"
        fixed = self.new(axis, width)
        self.keep(np.concatenate([flow.ids, fixed.ids]), why)
        return fixed

    def share(self, key: Hashable, flow: Flow, name: str) -> None:
        """Tie `flow` to the others with this key: a shared layer has one width for all calls."""
        first = self._shared.setdefault(key, flow)
        if first.axis != flow.axis or len(first.ids) != len(flow.ids):
            why = f"'{name}' is shared, and another call of it cannot lose the same channels"
            self.keep(np.concatenate([first.ids, flow.ids]), why)
        elif first is not flow:
            self.ties.append((first.ids, flow.ids))


def components(size: int, ties: Iterable[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """For each channel, the lowest one that it is tied to, directly or not."""
    parents = list(range(size))

    def root(channel: int) -> int:
        while parents[channel] != channel:
            parents[channel] = channel = parents[parents[channel]]
        return channel

    for left, right in ties:
        for pair in zip(left.tolist(), right.tolist(), strict=True):
            low, high = sorted(map(root, pair))
            parents[high] = low
    return np.array([root(channel) for channel in range(size)], int)

"""What is timed: the layer cases of each suite."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

BATCH_NORM, CROSS_MAP, SCALE_SHIFT = "batch norm", "cross-map", "scale and shift"
SITE, WINDOW = "site", 5
PORTABLE, TEXTBOOK, FUNCTIONAL = "portable form", "textbook form", "F.batch_norm in a Keras layer"


@dataclass(frozen=True)
class Case:
    """Layers on one input.

    Attributes:
        group: Names the cases that one geometric mean covers.
        extras: Contenders beyond the usual ones.
    """

    group: str
    shape: tuple[int, ...]
    axis: int | tuple[int, ...] = -1
    layer: str = BATCH_NORM
    training: bool = True
    backward: bool = True
    depth: int = 1
    scale: bool = True
    activation: str | None = None
    residual: bool = False
    masked: bool = False
    renorm: bool = False
    virtual_batch_size: int | None = None
    policy: str = "float32"
    eager: bool = False
    extras: tuple[str, ...] = ()

    def __str__(self) -> str:
        after = " + residual" * self.residual + f", {self.activation}" * bool(self.activation)
        return f"{'x'.join(map(str, self.shape))} axis {self.axis}{after}"

    @property
    def dtype(self) -> str:
        return self.policy.removeprefix("mixed_")

    @property
    def input_bytes(self) -> int:
        return math.prod(self.shape) * (4 if self.dtype == "float32" else 2)

    @property
    def fuses(self) -> bool:
        return self.residual or self.activation is not None

    @property
    def has_options(self) -> bool:
        several_axes = not isinstance(self.axis, int)
        return several_axes or self.masked or self.renorm or bool(self.virtual_batch_size)

    def plain(self) -> "Case":
        return replace(self, axis=-1, masked=False, renorm=False, virtual_batch_size=None)

    @property
    def bytes_moved(self) -> int:
        """Reading x and writing y, then reading x and dy and writing dx."""
        return self.input_bytes * self.depth * (5 if self.backward else 2)

    @property
    def operations(self) -> int:
        if self.layer == CROSS_MAP:
            forward, backward = 2 * WINDOW + 3, 4 * WINDOW + 2
        else:
            forward, backward = (7, 9) if self.layer == BATCH_NORM and self.training else (2, 4)
        return math.prod(self.shape) * self.depth * (forward + backward * self.backward)


Layouts = list[tuple[tuple[int, ...], int]]

_BATCH_NORM_LAYOUTS: Layouts = [
    ((32, 14, 14, 256), -1),
    ((8, 128, 128, 32), -1),
    ((32, 64, 28, 28), 1),
    ((4096, 1001), -1),
]
_CROSS_MAP_LAYOUTS: Layouts = [((16, 27, 27, 256), -1), ((8, 54, 54, 96), -1), ((8, 64, 55, 55), 1)]


def _random_layouts(rng: np.random.Generator, ranks: list[int], fewest_features: int) -> Layouts:
    """1M to 16M elements, with features last and first in turn."""
    layouts: Layouts = []
    for i, rank in enumerate(ranks):
        elements = 2 ** rng.uniform(20, 24)
        features = round(2 ** rng.uniform(math.log2(fewest_features), 12 if rank < 4 else 10))
        batch = round(2 ** rng.uniform(2, 6)) if rank > 2 else math.ceil(elements / features)
        side = math.ceil((elements / features / batch) ** (1 / max(rank - 2, 1)))
        space = (side,) * (rank - 2)
        layouts.append(((batch, features, *space), 1) if i % 2 else ((batch, *space, features), -1))
    return layouts


def _training(rng: np.random.Generator | None) -> Iterator[Case]:
    layouts = _random_layouts(rng, [2, 3, 4, 4, 3, 5, 4, 4], 8) if rng else _BATCH_NORM_LAYOUTS
    for activation, (shape, axis) in itertools.product((None, "relu"), layouts):
        yield Case(BATCH_NORM + " with ReLU" * bool(activation), shape, axis, activation=activation)


def _cross_map(rng: np.random.Generator | None) -> Iterator[Case]:
    for shape, axis in _random_layouts(rng, [4] * 6, 16) if rng else _CROSS_MAP_LAYOUTS:
        yield Case(CROSS_MAP, shape, axis, CROSS_MAP)


def _inference(rng: np.random.Generator | None) -> Iterator[Case]:
    layouts = _random_layouts(rng, [2, 3, 4, 4], 8) if rng else _BATCH_NORM_LAYOUTS
    maps = _random_layouts(rng, [4, 4], 16) if rng else _CROSS_MAP_LAYOUTS
    for layer in (BATCH_NORM, SCALE_SHIFT, CROSS_MAP):
        for shape, axis in maps if layer == CROSS_MAP else layouts:
            yield Case(f"{layer}, inference", shape, axis, layer, training=False, backward=False)
    for shape, axis in layouts:
        yield Case(f"{SCALE_SHIFT}, training", shape, axis, SCALE_SHIFT)


def _stack(_: np.random.Generator | None) -> Iterator[Case]:
    shapes = (8, 128, 128, 32), (256, 17, 17, 32), (1024, 32)
    for backward, scale, shape in itertools.product((False, True), (True, False), shapes):
        group = "ten layers, forward" + " and backward" * backward + ", no scale" * (not scale)
        yield Case(
            group, shape, depth=10, backward=backward, scale=scale, extras=(PORTABLE, TEXTBOOK)
        )


def _options(rng: np.random.Generator | None) -> Iterator[Case]:
    batch, side, features = (
        map(int, rng.integers((2, 20, 48), (5, 36, 160))) if rng else (2, 28, 128)
    )
    shape = (batch * 16, side, side, features)
    yield Case("mask", shape, masked=True)
    yield Case("two kept axes", shape, (1, 3))
    yield Case("ghost batches", shape, virtual_batch_size=8)
    yield Case("renorm", shape, renorm=True)
    for policy, layer in itertools.product(
        ("mixed_bfloat16", "mixed_float16"), (BATCH_NORM, CROSS_MAP)
    ):
        yield Case(f"{layer}, {policy}", shape, layer=layer, policy=policy)


def _sizes(_: np.random.Generator | None) -> Iterator[Case]:
    for eager, shape in itertools.product((False, True), [(32, 32), (256, 64), (32, 8, 8, 64)]):
        suffix = ", eager" * eager
        yield Case(f"small{suffix}", shape, eager=eager)
        yield Case(f"small inference{suffix}", shape, training=False, backward=False, eager=eager)
    for layer in (BATCH_NORM, CROSS_MAP):
        yield Case(f"{layer}, eager", (32, 14, 14, 256), layer=layer, eager=True)
    for features in (1, 3, 17, 4096):
        yield Case("1 to 4096 features", (2**21 // features, features))
    for maps in (3, 17):
        yield Case("few maps", (8, 128, 128, maps), layer=CROSS_MAP)
    yield Case("100M elements", (128, 112, 112, 64))


def _fixed_cost(_: np.random.Generator | None) -> Iterator[Case]:
    for shape in [(32, 32), (8, 4, 4, 32), (256, 128)]:
        yield Case("fixed cost", shape, extras=(FUNCTIONAL,))


SUITES: dict[str, Callable[[np.random.Generator | None], Iterator[Case]]] = {
    "training": _training,
    "cross-map": _cross_map,
    "fixed-cost": _fixed_cost,
    "stack": _stack,
    "inference": _inference,
    "options": _options,
    "sizes": _sizes,
}

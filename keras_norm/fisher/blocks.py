"""One layer's block of the Fisher matrix, and its damped powers."""

import dataclasses
import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from keras import ops

from keras_norm import arguments
from keras_norm.maths import Tensor

APPROXIMATIONS = ("diagonal", "full")
MAX_BYTES = 2**28


def check_approx(approx: Any, max_bytes: Any, sizes: dict[str, int]) -> None:
    """Refuse an unknown approximation, and full blocks of `sizes` weights that are too large."""
    if approx not in APPROXIMATIONS:
        raise arguments.invalid("approx", approx, f"one of {APPROXIMATIONS}")
    max_bytes = arguments.number("max_bytes", max_bytes, "a number above 0", lambda v: v > 0)
    for owner, size in sizes.items():
        if approx == "full" and 8 * size**2 > max_bytes:
            raise ValueError(
                f"The full block of {owner} has {size} weights and needs {8 * size**2:,} bytes, "
                f'more than `max_bytes={max_bytes:.0f}`. Use approx="diagonal", or raise '
                "`max_bytes`. Received: approx='full'"
            )


def second_moment(rows: Tensor, approx: str) -> Tensor:
    """The sum of the squares, or of the outer products, of an array's or a tensor's rows."""
    namespace = np if isinstance(rows, np.ndarray) else ops
    if approx == "diagonal":
        return namespace.sum(rows * rows, axis=0)
    return namespace.transpose(rows) @ rows


def on_host(name: str, value: Any) -> np.ndarray:
    """A float64 copy of an array, a tensor or a variable."""
    try:
        array = value if isinstance(value, np.ndarray | list) else ops.convert_to_numpy(value)
        return np.array(array, "float64")
    except (TypeError, ValueError, NotImplementedError) as error:
        requirement = "numbers with known values, so call this outside compiled functions"
        raise arguments.invalid(name, value, requirement) from error


def flatten(name: str, values: Sequence[Any]) -> np.ndarray:
    """A layer's weights, or their gradients, as one vector in the block's order."""
    return np.concatenate([on_host(name, value).ravel() for value in values])


@dataclasses.dataclass(frozen=True, eq=False)
class Block:
    """The mean over examples of the squares, or the outer products, of one layer's gradients.

    Attributes:
        values: In float64, the diagonal or the whole matrix. Gamma's entries come before beta's.
        shapes: The shapes of `"gamma"` and `"beta"`, or of the one that is learned.
        count: The number of examples.
        paired: Whether an entry of gamma and the same entry of beta make one channel.
    """

    values: np.ndarray = dataclasses.field(repr=False)
    shapes: dict[str, tuple[int, ...]]
    count: int
    paired: bool = False

    def __post_init__(self) -> None:
        values, size = on_host("values", self.values), sum(self._sizes)
        if values.shape not in ((size,), (size, size)):
            requirement = f"({size},) or ({size}, {size}) for weights of shapes {self.shapes}"
            raise arguments.invalid("values.shape", values.shape, requirement)
        values.flags.writeable = False  # The eigenvectors are cached.
        object.__setattr__(self, "values", values)

    @property
    def _sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes.values()]

    @property
    def approx(self) -> str:
        return APPROXIMATIONS[self.values.ndim - 1]

    def to_dense(self) -> np.ndarray:
        """The block as a square matrix."""
        return np.diag(self.values) if self.approx == "diagonal" else self.values.copy()

    def diagonal(self) -> np.ndarray:
        return (self.values if self.approx == "diagonal" else self.values.diagonal()).copy()

    def split(self, vector: np.ndarray) -> list[np.ndarray]:
        """A vector in the block's order as one array for each weight.

        Args:
            vector: As many values as the block has weights.
        """
        parts = np.split(vector, np.cumsum(self._sizes)[:-1])
        return [part.reshape(s) for part, s in zip(parts, self.shapes.values(), strict=True)]

    def restricted(self, names: Collection[str]) -> "Block":
        """The block of some of the weights alone.

        Args:
            names: Those of `"gamma"` and `"beta"` to keep.
        """
        shapes = {name: shape for name, shape in self.shapes.items() if name in names}
        if shapes == self.shapes:
            return self
        kept = np.repeat([name in shapes for name in self.shapes], self._sizes)
        return Block(self.values[np.ix_(*[kept] * self.values.ndim)], shapes, self.count)

    def merge(self, other: "Block", *, decay: float | None = None) -> "Block":
        """The block of both sets of examples, or with `decay`, a step of a moving average.

        Args:
            other: A block of the same shapes and approximation.
            decay: The step is `decay * self + (1 - decay) * other`, and keeps this block's count.
        """
        decay = None if decay is None else arguments.fraction("decay", decay)
        if not isinstance(other, Block) or (other.approx, other.shapes) != (
            self.approx,
            self.shapes,
        ):
            raise arguments.invalid("other", other, f"a {self.approx} block of {self.shapes}")
        if not self.count:
            return other
        count = self.count + other.count if decay is None else self.count
        share = other.count / count if decay is None else 1 - decay
        values = (1 - share) * self.values + share * other.values
        return dataclasses.replace(self, values=values, count=count)

    @functools.cached_property
    def _spectrum(self) -> tuple[np.ndarray, np.ndarray | None]:
        if self.approx == "diagonal":
            return self.values, None
        eigenvalues, eigenvectors = np.linalg.eigh(self.values)
        return np.maximum(eigenvalues, 0), eigenvectors  # Rounding makes some negative.

    def power(self, exponent: float, damping: float = 0.0) -> "Block":
        """`(block + damping * I) ** exponent`, as a block. Apply it to a vector with `@`.

        Args:
            exponent: Any number. A negative one needs damping if the block is singular.
            damping: Added to the diagonal.
        """
        exponent = arguments.number("exponent", exponent)
        damping = arguments.non_negative("damping", damping)
        eigenvalues, eigenvectors = self._spectrum
        # A zero eigenvalue of a matrix summed in float32 comes out as noise of this size.
        noise = 0 if eigenvectors is None else np.finfo("float32").eps * eigenvalues.max()
        if exponent < 0 and damping == 0 and eigenvalues.min() <= noise:
            raise arguments.invalid("damping", damping, "above 0 to invert this singular block")
        values = (eigenvalues + damping) ** exponent
        if eigenvectors is not None:
            values = (eigenvectors * values) @ eigenvectors.T
        return dataclasses.replace(self, values=values)

    def __matmul__(self, vector: Any) -> np.ndarray:
        vector = on_host("vector", vector)
        if vector.shape != self.values.shape[:1]:
            raise arguments.invalid("vector.shape", vector.shape, str(self.values.shape[:1]))
        return self.values * vector if self.approx == "diagonal" else self.values @ vector

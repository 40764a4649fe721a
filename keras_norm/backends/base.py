"""What an adapter offers, with the portable behaviour as the default."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from keras import ops

from keras_norm.backends.operations import Operation, Update
from keras_norm.maths import Tensor


class Replicas(NamedTuple):
    """The devices that each hold a part of the batch."""

    size: int
    rank: Tensor
    sum: Callable[[Tensor], Tensor]  # One collective, and one more for its gradient.


class Backend:
    def run(self, operation: Operation, *inputs: Tensor) -> tuple[Tensor, ...]:
        """The operation's outputs, by the fastest path that is right for this call."""
        return operation.forward(*map(ops.convert_to_tensor, inputs))

    def update(self, operation: Update, batch: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        """The outputs of `operation`, which follows the normalization of `batch`."""
        return operation.forward(*map(ops.convert_to_tensor, inputs))

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A pure function of tensors, compiled as `fit` would by default."""
        return function

    def without_gradients(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which eager calls keep nothing for a backward pass."""
        return contextlib.nullcontext()

    def replicas(self, synchronized: bool) -> Replicas | None:
        """The replicas that make this call together, if there are several."""
        return None

    def detects_recomputation(self) -> bool:
        """Whether `is_recomputing` could be true for a repeat of this call."""
        return False

    def is_recomputing(self) -> bool:
        """Whether this call repeats an earlier one for the sake of its gradient."""
        return False

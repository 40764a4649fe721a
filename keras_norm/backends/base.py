"""What an adapter offers, with the portable behaviour as the default."""

import contextlib
import functools
import importlib
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import keras

from keras_norm import axes
from keras_norm.arguments import Synchronized
from keras_norm.backends import select
from keras_norm.maths import Tensor, Tensors, dtype_of, moving_average
from keras_norm.maths.operations import Operation, Step
from keras_norm.maths.statistics import Statistics, unstack


@functools.cache
def cpu_kernels(module: str) -> Any:
    """A module of `keras_norm.kernels.cpu`. Importing Numba takes too long to do it unasked."""
    return importlib.import_module(f"keras_norm.kernels.cpu.{module}")


def once[T](register: Callable[[], T]) -> Callable[[], T]:
    """Caches a registration, which a framework refuses if two threads both attempt it."""
    cached, lock = functools.cache(register), threading.Lock()

    def locked() -> T:
        with lock:
            return cached()

    return locked


def request_for(step: Step, arguments: Sequence[Any], **circumstances: Any) -> select.Request:
    """`arguments` are the step's tensors, or anything that has their shapes and dtypes."""
    named = list(zip(step.arguments, arguments, strict=True))
    shapes = {name: axes.static_shape(tensor.shape) for name, tensor in named}
    return select.Request(step, shapes, {name: dtype_of(t) for name, t in named}, **circumstances)


class Replicas(NamedTuple):
    """The devices that each hold a part of the batch."""

    size: int
    rank: Tensor
    sum: Callable[[Tensor], Tensor]  # One collective, and one more for its gradient.


class Backend:
    heeds_readers = False  # Whether `Step.reader` is worth finding out.

    def run(self, operation: Operation, inputs: Tensors, implementation: str) -> Tensors:
        """The operation's results, by the implementation that the table chooses."""
        tensors = list(map(keras.ops.convert_to_tensor, inputs.values()))
        step, reason = Step(operation, tuple(inputs)), "this backend has only plain operations"
        select.choose(implementation, request_for(step, tensors, why_plain=reason))
        return operation.forward(**dict(zip(inputs, tensors, strict=True)))

    def values(self, variables: Iterable[keras.Variable]) -> list[Tensor]:
        return [variable.value for variable in variables]

    def call_directly(
        self,
        layer: keras.Layer,
        names_of_settings: Callable[[keras.Layer], Sequence[str]],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Tensor | None:
        """`layer(*args, **kwargs)` if there is a quicker way than through Keras, or else None.

        `names_of_settings` gives the attributes on which `call` depends, or none if it cannot.
        """
        return None

    def run_and_update(
        self, step: Step, inputs: Tensors, state: Tensors, implementation: str
    ) -> tuple[Tensor, Tensors]:
        """The `y` of a step with a rate, and the next `state` unless that was written in place."""
        results = self.run(step.operation, inputs, implementation)
        measured = unstack(results["statistics"])
        return results["y"], self.updated(measured, state, moving_average.Rule(step.rate))

    def updated(self, statistics: Statistics, state: Tensors, rule: moving_average.Rule) -> Tensors:
        """`moving_average.updated`, unless this call repeats an earlier one for its gradient."""
        return moving_average.updated(statistics, state, rule)

    def as_first_seen(self, variable: Tensor, batch: Tensor, values: Tensor) -> Tensor:
        """A copy of `values`, or in a recomputation those that the same `batch` came with before.

        `variable` is any of the layer's own, and `batch` is a small tensor that identifies one.
        """
        return values

    def replicas(self, synchronized: Synchronized, x: Tensor) -> Replicas | None:
        """The replicas that pool statistics of `x`, if there are several."""
        return None

    def with_shape_of(self, x: Tensor, other: Tensor) -> Tensor:
        """`other`, checked as it runs against the lengths of `x` that are unknown now."""
        return other

    def filled(self, like: Tensor, value: float, dtype: str) -> Tensor:
        return keras.ops.full_like(like, value, dtype)

    def is_dense(self, x: Tensor) -> bool:
        return True

    def over_ragged(self, function: Callable[..., Tensor], tensors: Tensors, axis: int) -> Tensor:
        """`function(**tensors)` by way of dense tensors, for `inputs` that are not dense.

        The function may treat the axes before `axis` as one.
        """
        raise not_dense("inputs", tensors["inputs"])

    def beside(self, variable: keras.Variable) -> contextlib.AbstractContextManager[Any]:
        """A context in which new variables are placed as `variable` is."""
        return contextlib.nullcontext()

    def colocate(self, variables: Sequence[keras.Variable]) -> None:
        """Have the other `variables` follow the first, if the user has moved it to a device."""

    def as_written[T](self, function: T) -> T:
        """`function`, marked so that no tracer rewrites its source or that of what it calls."""
        return function

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A pure function of tensors, compiled as `fit` would by default."""
        return function

    def gradients(self, function: Callable[..., Tensor], *args: Any) -> tuple[Any, ...]:
        """Those of the scalar `function(*args)` by each of `args`, which are nests of tensors."""
        raise NotImplementedError(f"The {keras.backend.backend()} backend has no gradients.")

    def without_gradients(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which eager calls keep nothing for a backward pass."""
        return contextlib.nullcontext()


def not_dense(name: str, x: Tensor) -> ValueError:
    return ValueError(
        f"Argument `{name}` must be dense: normalizing would fill in a sparse tensor, and only the "
        "layers take ragged ones, on TensorFlow. Convert it to a dense tensor first. Received: "
        f"a sparse or ragged {type(x).__name__}"
    )

"""The operations that an implementation carries out, with named options and operands.

An operation's fields are its static options. Its tensors travel in dicts, by these names:

| Name | Shape and dtype |
|---|---|
| `x`, `residual`, `y` | Of the input |
| `gamma`, `beta`, `mean`, `variance` | The kept dimensions, in the working dtype |
| `statistics` | Four of those, stacked in the order of `Statistics` |
| `scale`, `shift` | Any that broadcasts to `x`, in the working dtype |
| `mask` | Booleans of the rank of `x` that broadcast to it |
| `dx`, `dgamma` and so on | The gradient of the tensor after the `d`, and like it |
| `next_moving_mean` and so on | The tensor of `STATE` after an update, and like it |

Where a framework or a kernel needs a list, a `Step` gives the order.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from keras_norm.axes import Axes
from keras_norm.maths import (
    Tensor,
    Tensors,
    batch_norm,
    cross_map,
    moving_average,
    scale_shift,
    statistics,
)
from keras_norm.maths.activations import LINEAR, Activation

PER_FEATURE = ("gamma", "beta", "mean", "variance")
STATE = ("moving_mean", "moving_variance", "update_count", "last_written")
"""The tensors that a step with a `rate` updates. The last two come with a warm-up."""

Reader = Literal["activation", "elementwise", "opaque", "unknown"]
"""One activation, any elementwise operations, or something into which no compiler fuses."""


@dataclass(frozen=True)
class Operation:
    """Pairs a definition with its closed-form gradient. Both take tensors and options by name."""

    definition: ClassVar[Callable[..., Tensors]]
    closed_form: ClassVar[Callable[..., Tensors]]
    results: ClassVar[tuple[str, ...]] = ("y",)  # Any after `y` are saved for the gradient.
    elementwise: ClassVar[bool] = False  # Then compilers fuse the definition with its neighbours.

    def forward(self, **inputs: Tensor) -> Tensors:
        return type(self).definition(**inputs, **self.__dict__)

    def backward(self, **arguments: Tensor) -> Tensors:
        return type(self).closed_form(**arguments, **self.__dict__)


@dataclass(frozen=True)
class Measure(Operation):
    """The statistics of `x` under a `mask`. It has no gradient."""

    reduced: Axes

    results = ("statistics",)

    def forward(self, **inputs: Tensor) -> Tensors:
        return {"statistics": statistics.measure(**inputs, reduced=self.reduced).stacked()}


@dataclass(frozen=True)
class BatchNorm(Operation):
    """Takes `x`, `gamma`, `beta`, and perhaps a `residual` and a `mask`."""

    reduced: Axes
    epsilon: float
    activation: Activation = LINEAR

    definition = batch_norm.batch_norm
    closed_form = batch_norm.batch_norm_gradients
    results = ("y", "statistics")


@dataclass(frozen=True)
class Normalize(Operation):
    """Takes `x`, `mean`, `variance`, `gamma`, `beta`, and perhaps a `residual` and a `mask`."""

    reduced: Axes
    epsilon: float
    activation: Activation = LINEAR

    definition = batch_norm.normalize
    closed_form = batch_norm.normalize_gradients
    elementwise = True


@dataclass(frozen=True)
class ExportedNormalize(Normalize):
    """The same in a form that exporters reduce to one product and one sum. It has no kernel."""

    centring: str = "if needed"


@dataclass(frozen=True)
class ScaleAndShift(Operation):
    """Takes `x`, `scale` and `shift`."""

    shift_first: bool

    definition = scale_shift.scale_shift
    closed_form = scale_shift.scale_shift_gradients
    elementwise = True


@dataclass(frozen=True)
class CrossMapNorm(Operation):
    """Takes `x`. The window is how many maps it reaches before and after its centre."""

    axes: Axes
    window: tuple[int, int]
    alpha: float
    beta: float
    k: float

    definition = cross_map.cross_map_norm
    closed_form = cross_map.cross_map_norm_gradients


class TensorSpec(NamedTuple):
    """A shape and a dtype, both in the terms of whichever framework is at work."""

    shape: Sequence[Any]
    dtype: Any


class Step(NamedTuple):
    """One direction of an operation on certain inputs.

    Attributes:
        inputs: The names of the operation's inputs that are present, `x` first.
        rate: If given, a step that measures statistics also does what `moving_average.updated` does
            with this rate. Then `state` names the tensors of `STATE` that are present.
        returns_state: Whether the updated state is among the results. Otherwise it is written in
            place.
        reader: What is known to read `y`. It decides speed, and no result.
    """

    operation: Operation
    inputs: tuple[str, ...]
    is_backward: bool = False
    rate: float | None = None
    state: tuple[str, ...] = ()
    returns_state: bool = False
    reader: Reader = "unknown"

    @property
    def differentiable(self) -> tuple[str, ...]:
        """The inputs that have a gradient."""
        has_gradient = "y" in self.operation.results
        return tuple([name for name in self.inputs if has_gradient and name != "mask"])

    @property
    def arguments(self) -> tuple[str, ...]:
        """The names of the tensors that the step reads."""
        if self.is_backward:
            return ("dy", *self.operation.results[1:], *self.inputs)
        return (*self.inputs, *self.state)

    @property
    def results(self) -> tuple[str, ...]:
        """The names of the new tensors that the step writes."""
        if self.is_backward:
            return tuple([f"d{name}" for name in self.differentiable])
        state = self.state if self.returns_state else ()
        return (*self.operation.results, *[f"next_{name}" for name in state])

    def backward(self) -> "Step":
        """The backward step. Without an activation it omits the residual, whose gradient is dy."""
        linear = getattr(self.operation, "activation", LINEAR).name == "linear"
        inputs = tuple([name for name in self.inputs if not (linear and name == "residual")])
        return Step(self.operation, inputs, is_backward=True, reader=self.reader)

    def by_formula(self, *arguments: Tensor) -> list[Tensor]:
        """The results by the definition or the closed form. It writes nothing in place."""
        formula = self.operation.backward if self.is_backward else self.operation.forward
        named = dict(zip(self.arguments, arguments, strict=True))
        state = {name: named.pop(name) for name in self.state}
        results = formula(**named)
        if self.returns_state:
            measured = statistics.unstack(results["statistics"])
            state = moving_average.updated(measured, state, moving_average.Rule(self.rate))
            results |= {f"next_{name}": tensor for name, tensor in state.items()}
        return [results[name] for name in self.results]

    def output_by_formula(
        self, execute: Callable[["Step", Sequence[Tensor]], Sequence[Tensor]], *arguments: Tensor
    ) -> list[Tensor]:
        """The results of a forward `BatchNorm`, of which `execute` gives all but `y`."""
        named, options = dict(zip(self.arguments, arguments, strict=True)), self.operation.__dict__
        data = tuple([name for name in ("x", "mask") if name in named])
        measuring = self._replace(operation=Measure(options["reduced"]), inputs=data)
        stacked, *state = execute(measuring, [named[name] for name in measuring.arguments])
        inputs = {name: named[name] for name in self.inputs}
        return [batch_norm.batch_norm_output(stacked, **inputs, **options), stacked, *state]

    def next_state(self, results: Sequence[Tensor]) -> Tensors:
        """The updated state among the `results` of a step that returns it, by its old names."""
        return dict(zip(self.state, results[len(self.operation.results) :], strict=True))

    def result_specs(self, arguments: Mapping[str, Any], working_dtype: Any) -> list[TensorSpec]:
        """The shape and dtype of each result, given anything that has those of the arguments."""

        def spec(name: str) -> TensorSpec:
            source = name[1:] if self.is_backward else name.partition("next_")[2] or "x"
            like = arguments[source]
            if name != "statistics":
                return TensorSpec(like.shape, like.dtype)
            reduced = self.operation.__dict__["reduced"]
            kept = [n for axis, n in enumerate(like.shape) if axis not in reduced]
            return TensorSpec((len(statistics.Statistics._fields), *kept), working_dtype)

        return [spec(name) for name in self.results]


def for_export(step: Step, constants: Mapping[str, np.ndarray] | None = None) -> Step:
    """`step` for a graph that may be exported, and is run by its formula alone.

    `constants` are the per-feature inputs, if the graph will hold these very values.
    """
    operation = step.operation
    if type(operation) is not Normalize or step.is_backward:
        return step
    centring = "if needed"
    if constants is not None:
        gamma, beta = constants["gamma"], constants["beta"]
        with np.errstate(all="ignore"):
            scaled_mean = (
                constants["mean"] * gamma / np.sqrt(constants["variance"] + operation.epsilon)
            )
        needed = batch_norm.cancels(scaled_mean, np.max(abs(gamma) + abs(beta), initial=0)).any()
        centring = "always" if needed else "never"
    return Step(ExportedNormalize(**operation.__dict__, centring=centring), step.inputs)

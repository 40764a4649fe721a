"""Pairs each portable definition with its closed-form gradient and its kernels.

An operation's fields are its static options. Its inputs are tensors: first the `differentiable`
ones, with `x` leading, then perhaps a mask. Its first output is the result, and any other is saved
for the backward step, which takes `(dy, *saved, *inputs)`.
"""

import functools
import importlib
import importlib.util
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import keras
import numpy as np

from keras_norm.axes import Axes, Shape
from keras_norm.maths import Tensor, batch_norm, cross_map, moving_average, scale_shift, statistics

SMALL = 1 << 15
"""Smaller tensors never start the compiler, which they could not repay."""

LARGER_THRESHOLDS = {("tensorflow", "ScaleShift"): 1 << 17, ("torch", "ScaleShift"): 1 << 18}
"""The sizes from which a kernel repays its call, where the benchmark puts them above `SMALL`."""

_NUMBA_IS_INSTALLED = importlib.util.find_spec("numba") is not None
_HIGHEST_KERNEL_RANK = 32
_WIDEST_KERNEL_WINDOW = 65  # The kernel's cost grows with the window; the portable form's hardly.


@functools.cache
def kernels(module: str) -> Any:
    """A module of `keras_norm.kernels`. Importing Numba takes too long to do it unasked."""
    return importlib.import_module(f"keras_norm.kernels.{module}")


def once(register: Callable[[], Any]) -> Callable[[], Any]:
    """Caches a registration, which a framework refuses if two threads both attempt it."""
    cached, lock = functools.cache(register), threading.Lock()

    def locked() -> Any:
        with lock:
            return cached()

    return locked


def _as_tuple(result: Any) -> tuple[Tensor, ...]:
    return tuple(result) if isinstance(result, (tuple, list)) else (result,)


@dataclass(frozen=True)
class Operation:
    differentiable: ClassVar[int]
    saved: ClassVar[int] = 0
    definition: ClassVar[Callable[..., Any]]
    closed_form: ClassVar[Callable[..., Any]]
    takes_numpy: ClassVar[bool] = False  # Whether its definitions use `maths.arrays`.
    works_in_place: ClassVar[bool] = True  # Whether its kernels may overwrite their first argument.
    elementwise: ClassVar[bool] = False  # Then, short of a kernel, plain autodiff is as good.

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return _as_tuple(type(self).definition(*inputs, **self.__dict__))

    def backward(self, dy: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        return _as_tuple(type(self).closed_form(dy, *others, **self.__dict__))

    def outputs(self, working_dtype: Any, x: Tensor, *_: Tensor) -> list[tuple[Any, Any]]:
        return [(x.shape, x.dtype)]

    def kernel_options(self) -> tuple[float, ...]:
        """The fields, as the operation's module in `kernels` reads them."""
        fields = self.__dict__
        flag = fields.get("relu") or fields.get("shift_first", False)
        return flag, fields.get("epsilon", 0), sum(1 << a for a in fields.get("reduced", ()))

    def suits_kernel(self, shapes: Sequence[Shape]) -> bool:
        return True

    def threshold(self) -> int:
        return LARGER_THRESHOLDS.get((keras.backend.backend(), type(self).__name__), SMALL)

    def has_kernel(self, shapes: Sequence[Shape], dtypes: Sequence[str]) -> bool:
        """Whether a kernel serves such inputs on a CPU. A size that is unknown may be large."""
        x, (dtype, *others) = shapes[0], dtypes
        large = None in x or math.prod(cast("Sequence[int]", x)) >= self.threshold()
        usual = len(x) <= _HIGHEST_KERNEL_RANK and {*others} <= {"float32", "bool"}
        if not (large and usual and _NUMBA_IS_INSTALLED and self.suits_kernel(shapes)):
            return False
        if dtype == "float16":
            return kernels("compiler").converts_float16()
        return dtype in ("float32", "bfloat16")


@dataclass(frozen=True)
class Step:
    """One direction of an operation."""

    operation: Operation
    is_backward: bool = False

    def portable(self, *args: Tensor) -> tuple[Tensor, ...]:
        return (self.operation.backward if self.is_backward else self.operation.forward)(*args)

    def inputs(self, args: Sequence[Tensor]) -> Sequence[Tensor]:
        """The operation's inputs among the arguments of this step."""
        return args[1 + self.operation.saved :] if self.is_backward else args

    def outputs(self, args: Sequence[Tensor], working_dtype: Any) -> list[tuple[Any, Any]]:
        """The shape and dtype of each output, given the dtype of statistics."""
        inputs = self.inputs(args)
        if self.is_backward:
            return [(t.shape, t.dtype) for t in inputs[: self.operation.differentiable]]
        return self.operation.outputs(working_dtype, *inputs)

    def kernel_settings(
        self, dtypes: Sequence[str], thread_setting: int = 0, *, load: bool = True
    ) -> np.ndarray:
        """What tells the kernels to take this step, on arguments of `dtypes`."""
        dispatch, name = kernels("dispatch"), type(self.operation).__name__
        kernel = dispatch.Kernel(name, dtypes[0], self.is_backward, dtypes[-1] == "bool")
        return dispatch.settings(kernel, self.operation.kernel_options(), thread_setting, load=load)


def _statistics_shape(x: Sequence[Any], reduced: Axes) -> tuple[Any, ...]:
    return (4, *(n for axis, n in enumerate(x) if axis not in reduced))


@dataclass(frozen=True)
class Measure(Operation):
    """Statistics alone. The caller stops gradients."""

    reduced: Axes

    differentiable = 0
    takes_numpy = True
    definition = statistics.measure
    works_in_place = False

    def outputs(self, working_dtype: Any, x: Tensor, *_: Tensor) -> list[tuple[Any, Any]]:
        return [(_statistics_shape(x.shape, self.reduced), working_dtype)]


@dataclass(frozen=True)
class BatchNorm(Operation):
    reduced: Axes
    epsilon: float
    relu: bool

    differentiable = 3
    saved = 1
    takes_numpy = True
    definition = batch_norm.batch_norm
    closed_form = batch_norm.batch_norm_gradients

    def outputs(self, working_dtype: Any, x: Tensor, *_: Tensor) -> list[tuple[Any, Any]]:
        return [(x.shape, x.dtype), (_statistics_shape(x.shape, self.reduced), working_dtype)]


@dataclass(frozen=True)
class Normalize(Operation):
    reduced: Axes
    epsilon: float
    relu: bool

    differentiable = 5
    takes_numpy = True
    definition = batch_norm.normalize
    closed_form = batch_norm.normalize_gradients
    elementwise = True


@dataclass(frozen=True)
class ScaleShift(Operation):
    shift_first: bool

    differentiable = 3
    definition = scale_shift.scale_shift
    closed_form = scale_shift.scale_shift_gradients
    elementwise = True

    def suits_kernel(self, shapes: Sequence[Shape]) -> bool:
        """The kernel builds a table of coefficients, which must be small beside the input."""
        x, scale, shift = ((1,) * (len(shapes[0]) - len(shape)) + shape for shape in shapes)
        shared = [n for n, a, b in zip(x, scale, shift, strict=True) if a == b == 1]
        return math.prod(32 if n is None else n for n in shared) >= 32


@dataclass(frozen=True)
class CrossMapNorm(Operation):
    axes: Axes
    window: tuple[int, int]
    alpha: float
    beta: float
    k: float

    differentiable = 1
    definition = cross_map.cross_map_norm
    closed_form = cross_map.cross_map_norm_gradients
    works_in_place = False

    def kernel_options(self) -> tuple[float, ...]:
        return *self.axes, *self.window, self.alpha, self.beta, self.k

    def suits_kernel(self, shapes: Sequence[Shape]) -> bool:
        normal_constants = 1e-30 < self.k < 1e30 and self.alpha < 1e30
        return len(self.axes) == 1 and sum(self.window) < _WIDEST_KERNEL_WINDOW and normal_constants


@dataclass(frozen=True)
class Update(Operation):
    """The next moving statistics, from a batch's statistics and the present ones."""

    momentum: float
    renorm_momentum: float | None
    epsilon: float
    counting: str | None

    differentiable = 0
    definition = moving_average.updated

    def outputs(self, working_dtype: Any, x: Tensor, *state: Tensor) -> list[tuple[Any, Any]]:
        return [(t.shape, t.dtype) for t in state]

    def kernel_options(self) -> tuple[float, ...]:
        return self.momentum, moving_average.WARMUP_STEPS, moving_average.WARMUP_OFF

    def suits_kernel(self, shapes: Sequence[Shape]) -> bool:
        return self.counting == "warmup" and self.renorm_momentum is None

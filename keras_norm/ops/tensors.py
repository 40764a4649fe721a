"""Turns what users pass into tensors of the right dtype, and calls on Keras tensors into nodes."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_norm import axes, backends
from keras_norm.arguments import invalid
from keras_norm.backends.base import not_dense
from keras_norm.maths import Tensor, Tensors, dtype_of, working_dtype
from keras_norm.maths.reduction import align


def is_symbolic(*values: Any) -> bool:
    return any(isinstance(value, keras.KerasTensor) for value in values)


def as_tensor(name: str, value: Any) -> Tensor:
    """A backend or Keras tensor. NumPy's int64 is kept where the backend has it."""
    if not backends.current().is_dense(value):
        raise not_dense(name, value)
    if isinstance(value, keras.Variable):
        return ops.convert_to_tensor(value.value)
    if isinstance(value, (list, tuple, int, float)) and not any(
        map(ops.is_tensor, keras.tree.flatten(value))
    ):
        value = np.asarray(value)
        value = value.astype(keras.config.floatx()) if value.dtype.kind == "f" else value
    if not isinstance(value, (np.ndarray, np.generic)):
        return value if ops.is_tensor(value) or is_symbolic(value) else ops.convert_to_tensor(value)
    if value.dtype != np.int64:
        return ops.convert_to_tensor(value)
    tensor = ops.convert_to_tensor(value, None if keras.backend.backend() == "jax" else "int64")
    if dtype_of(tensor) != "int64" and np.any(value != value.astype(np.int32)):
        raise ValueError(
            f"Argument `{name}` holds integers beyond 32 bits, which this backend would cut off. "
            "Set KERAS_X64_MODE=explicit_x64 and JAX_ENABLE_X64=1, or pass floats. "
            f"Received: values from {value.min()} to {value.max()}"
        )
    return tensor


def float_dtype(name: str, x: Tensor) -> str:
    """The dtype of a result computed from `x`: its own, or Keras's default for integers."""
    dtype = dtype_of(x)
    if "complex" in dtype or dtype == "string":
        raise invalid(name, f"a tensor of {dtype}", "a tensor of real numbers")
    return dtype if "float" in dtype else keras.config.floatx()


def cast(x: Tensor, dtype: str) -> Tensor:
    return x if dtype_of(x) == dtype else ops.cast(x, dtype)


def aligned_mask(mask: Any, x: Tensor, reduced: axes.Axes, *, leads: bool = False) -> Tensor:
    """A boolean mask of the rank of `x`, or None. `leads` prefers the first axes."""
    if mask is None:
        return None
    mask = cast(as_tensor("mask", mask), "bool")
    shapes = axes.static_shape(mask.shape), axes.static_shape(x.shape)
    present = tuple(range(len(mask.shape)))
    if not (leads and axes.broadcasts(shapes[0], shapes[1][: len(present)])):
        present = axes.mask_axes(*shapes, reduced)
    missing = axes.complement(present, len(x.shape))
    mask = align(mask, x, missing)
    return ops.expand_dims(mask, missing) if len(mask.shape) < len(x.shape) else mask


def check_residual(residual: Tensor, x: Tensor) -> None:
    own, wanted = axes.static_shape(residual.shape), axes.static_shape(x.shape)
    if not axes.agree(own, wanted):
        raise ValueError(
            "Argument `residual` must have the input's shape: it is not broadcast. Project, pool "
            f"or broadcast it first. Received: residual shape {own}, input shape {wanted}"
        )
    float_dtype("residual", residual)


def with_residual(inputs: Tensors, residual: Any) -> Tensors:
    """`inputs` and the residual, which shares a dtype with `x`: the wider if they differ."""
    x, residual = inputs["x"], as_tensor("residual", residual)
    check_residual(residual, x)
    if None in (*x.shape, *residual.shape):
        residual = backends.current().with_shape_of(x, residual)
    dtype = dtype_of(x) if dtype_of(x) == dtype_of(residual) else working_dtype(dtype_of(x))
    return inputs | {"x": cast(x, dtype), "residual": cast(residual, dtype)}


@keras.saving.register_keras_serializable("keras_norm", "Call")
class FunctionNode(keras.Operation):
    """A call of a function of `keras_norm.ops` in a functional model."""

    def __init__(
        self, function: str, options: dict[str, Any], outputs: Any, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        self.function, self.options, self.outputs = function, options, outputs

    def call(self, **tensors: Tensor) -> Any:
        from keras_norm import ops as functions

        return getattr(functions, self.function)(**tensors, **self.options)

    def compute_output_spec(self, **_: Tensor) -> Any:
        results = tuple(keras.KerasTensor(shape, dtype) for shape, dtype in self.outputs)
        return results if len(results) > 1 else results[0]

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "function": self.function,
            "options": self.options,
            "outputs": self.outputs,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "FunctionNode":
        return cls(**keras.saving.deserialize_keras_object(config))


def symbolic_call(function: str, outputs: list[tuple[Any, str]], **arguments: Any) -> Any:
    """Record a call whose results have the shapes and dtypes of `outputs`."""
    tensors, options = {}, {}
    for name, value in arguments.items():
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, keras.Variable):
            raise ValueError(
                f"Argument `{name}` is a variable, which a functional model would neither train "
                f"nor save. Call `{function}` inside the layer that owns it. "
                f"Received: {name}={value}"
            )
        if is_symbolic(value):
            tensors[name] = value
        else:
            options[name] = ops.convert_to_numpy(value) if ops.is_tensor(value) else value
    return FunctionNode(function, options, outputs)(**tensors)

"""Turns what users pass into tensors of the right dtype, and calls on Keras tensors into nodes."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_norm import axes
from keras_norm.arguments import invalid
from keras_norm.maths import Tensor, dtype_of


def is_symbolic(*values: Any) -> bool:
    return any(isinstance(value, keras.KerasTensor) for value in values)


def as_tensor(name: str, value: Any) -> Tensor:
    """A backend or Keras tensor. NumPy's int64 is kept where the backend has it."""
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


def aligned_mask(mask: Any, x: Tensor, reduced: axes.Axes) -> tuple[Tensor, ...]:
    """A boolean mask of the rank of `x`, as a tuple that is empty if there is none."""
    if mask is None:
        return ()
    mask = cast(as_tensor("mask", mask), "bool")
    present = axes.mask_axes(axes.static_shape(mask.shape), axes.static_shape(x.shape), reduced)
    missing = axes.complement(present, len(x.shape))
    return (ops.expand_dims(mask, missing) if missing else mask,)


@keras.saving.register_keras_serializable("keras_norm")
class Call(keras.Operation):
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
    def from_config(cls, config: dict[str, Any]) -> "Call":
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
    return Call(function, options, outputs)(**tensors)

"""Scale and shift."""

from typing import Any

import keras
import numpy as np

from keras_norm import arguments, axes, backends
from keras_norm.layers.base import NormalizationLayer, weight_objects
from keras_norm.maths import Tensor, dtype_of
from keras_norm.maths.reduction import align
from keras_norm.ops import tensors
from keras_norm.ops.scale import apply_checked, checked_operand, stays_integer


def _setting(name: str, value: Any) -> bool | int | float:
    plain = arguments.unwrap(value)
    if isinstance(plain, int):
        return plain
    return arguments.number(name, value, "True (learned), False (absent) or a finite number")


@keras.saving.register_keras_serializable("keras_norm")
class ScaleShift(NormalizationLayer):
    """`y = scale * x + shift`, with operands that are learned, fixed or given at call time.

    The output has the compute dtype. But if every operand is an integer, inputs of int32, of int64
    and of the layer's own integer `dtype` are computed exactly in theirs, and wrap on overflow.

    Args:
        axis: The axes along which a learned scale varies. `()` is a scalar. Never the batch axis.
        shift_axis: The same for a learned shift. By default, `axis`.
        scale: True to learn it as `gamma`, False for none, or a fixed number.
        shift: True to learn it as `beta`, False for none, or a fixed number.
        shift_first: Compute `scale * (x + shift)` instead.
        gamma_initializer, gamma_regularizer, gamma_constraint: For the learned scale.
        beta_initializer, beta_regularizer, beta_constraint: For the learned shift.
        keep_integers: Treat 8- and 16-bit integers in that way too, as `ops.scale_shift` does.
        implementation: `"auto"` for the fastest that can serve each call. `"portable"`, `"numba"`
            and `"triton"` name one, which raises the reason if it cannot.

    Call arguments:
        inputs: A tensor of any rank.
        scale: Replaces a fixed or absent scale, and gets gradients. It broadcasts to the input.
        shift: Likewise.

    Example:

    >>> layer = ScaleShift(scale=2, shift=1)
    >>> keras.ops.convert_to_numpy(layer(np.array([[1, 200]], "uint8")))
    array([[  3., 401.]], dtype=float32)
    """

    _plain_config = ("axis", "shift_axis", "scale", "shift", "shift_first", "keep_integers")
    _object_config = weight_objects("gamma", "beta")

    def __init__(
        self,
        axis: axes.AxisArgument = -1,
        *,
        shift_axis: axes.AxisArgument | None = None,
        scale: bool | float = True,
        shift: bool | float = True,
        shift_first: bool = False,
        gamma_initializer: Any = "ones",
        beta_initializer: Any = "zeros",
        gamma_regularizer: Any = None,
        beta_regularizer: Any = None,
        gamma_constraint: Any = None,
        beta_constraint: Any = None,
        keep_integers: bool = False,
        implementation: str = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(implementation, **kwargs)
        self.axis = axes.parse("axis", axis)
        self.shift_axis = self.axis if shift_axis is None else axes.parse("shift_axis", shift_axis)
        self.scale, self.shift = _setting("scale", scale), _setting("shift", shift)
        self.shift_first = arguments.flag("shift_first", shift_first)
        self.keep_integers = arguments.flag("keep_integers", keep_integers)
        self._set_objects(
            gamma_initializer=gamma_initializer,
            gamma_regularizer=gamma_regularizer,
            gamma_constraint=gamma_constraint,
            beta_initializer=beta_initializer,
            beta_regularizer=beta_regularizer,
            beta_constraint=beta_constraint,
        )
        self.gamma: keras.Variable | None = None
        self.beta: keras.Variable | None = None
        self._gamma_lacks: axes.Axes = ()
        self._beta_lacks: axes.Axes = ()

    def _weight_axes(self, name: str, input_shape: Any) -> axes.Axes:
        value = getattr(self, name)
        varying = axes.resolve(name, value, input_shape)
        if 0 in varying:
            where = f"an input of shape {axes.static_shape(input_shape)}"
            raise arguments.invalid(
                name, value, f"free of the batch axis of {where}; () is a scalar"
            )
        return varying

    def build(self, input_shape: Any) -> None:
        learned = [("gamma", "axis")] * (self.scale is True) + [("beta", "shift_axis")] * (
            self.shift is True
        )
        varying = {name: self._weight_axes(name, input_shape) for _, name in learned}
        shapes = {
            name: axes.weight_shape(name, along, input_shape) for name, along in varying.items()
        }
        for weight, name in learned:
            setattr(self, weight, self._add_trainable(weight, shapes[name]))
            setattr(self, f"_{weight}_lacks", axes.complement(varying[name], len(input_shape)))
        sizes = {axis: input_shape[axis] for along in varying.values() for axis in along}
        if sizes:
            self.input_spec = keras.InputSpec(ndim=len(input_shape), axes=sizes)

    def _operand(self, name: str, given: Any, inputs: Tensor) -> Any:
        setting = getattr(self, name)
        if setting is not True:
            return checked_operand(
                name, setting if given is None and setting is not False else given, inputs
            )
        if given is not None:
            raise ValueError(
                f"Layer '{self.name}' learns its {name}, so it takes none at call time. Create it "
                f"with `{name}=False`. Received: {name}={given!r}"
            )
        weight, missing = (
            (self.gamma, self._gamma_lacks) if name == "scale" else (self.beta, self._beta_lacks)
        )
        assert weight is not None
        backend_tensor = not tensors.is_symbolic(inputs)
        return align(weight.value, inputs, missing) if backend_tensor else weight

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and not isinstance(args[0], np.ndarray):
            return super().__call__(*args)

        def keep_int64(value: Any) -> Any:  # Keras would cut it to 32 bits.
            is_int64 = isinstance(value, np.ndarray) and value.dtype == np.int64
            return tensors.as_tensor("inputs", value) if is_int64 else value

        # Keras takes only tensors by position, and `scale` and `shift` may be numbers.
        named = dict(zip(("scale", "shift"), args[1:], strict=len(args) > 3))
        return super().__call__(
            *map(keep_int64, args[:1]),
            **{name: keep_int64(value) for name, value in named.items()},
            **{name: keep_int64(value) for name, value in kwargs.items()},
        )

    def _operands(self, inputs: Tensor, scale: Any, shift: Any) -> tuple[Any, Any, bool]:
        """The scale, the shift, and whether the result stays an integer."""
        scale, shift = self._operand("scale", scale, inputs), self._operand("shift", shift, inputs)
        asked = self.keep_integers or dtype_of(inputs) in ("int32", "int64", self.compute_dtype)
        return scale, shift, asked and stays_integer(inputs, scale, shift)

    def compute_output_spec(self, inputs: Tensor, scale: Any = None, shift: Any = None) -> Any:
        *_, exact = self._operands(inputs, scale, shift)
        return keras.KerasTensor(inputs.shape, dtype_of(inputs) if exact else self.compute_dtype)

    @backends.as_written
    def call(self, inputs: Tensor, scale: Any = None, shift: Any = None) -> Tensor:
        if not backends.current().is_dense(inputs):
            varying = axes.complement(self._gamma_lacks, len(inputs.shape)) * (self.scale is True)
            varying += axes.complement(self._beta_lacks, len(inputs.shape)) * (self.shift is True)
            given, first = (
                {"inputs": inputs, "scale": scale, "shift": shift},
                min(varying, default=len(inputs.shape)),
            )
            return backends.current().over_ragged(self._call_dense, given, first)
        return self._call_dense(inputs, scale, shift)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ScaleShift":
        # Format 1 has no such entry, and its layers kept every integer dtype.
        was_saved = "shift_first" in config and "implementation" in config
        return super().from_config({"keep_integers": was_saved, **config})  # type: ignore[no-any-return]

    def _call_dense(self, inputs: Tensor, scale: Any, shift: Any) -> Tensor:
        scale, shift, exact = self._operands(inputs, scale, shift)
        x = inputs if exact else self._floating(inputs)
        outputs = apply_checked(x, scale, shift, self.shift_first, self.implementation)
        return outputs if exact else tensors.cast(outputs, self.compute_dtype)

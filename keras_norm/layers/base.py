"""What the three layers share."""

from collections.abc import Callable
from typing import Any, ClassVar

import keras

from keras_norm import arguments
from keras_norm.maths import Tensor, dtype_of, working_dtype
from keras_norm.ops import tensors

_SERIALIZERS = {
    "initializer": keras.initializers,
    "regularizer": keras.regularizers,
    "constraint": keras.constraints,
}


class NormalizationLayer(keras.layers.Layer):
    """A layer that keeps its input's shape and mask, and does its own casting."""

    _plain_config: ClassVar[tuple[str, ...]] = ()
    _object_config: ClassVar[tuple[str, ...]] = ()

    def __init__(self, implementation: str, **kwargs: Any) -> None:
        # Autocasting would round a float32 input to 16 bits before its mean is subtracted.
        super().__init__(**{**kwargs, "autocast": False})
        self.implementation = arguments.implementation(implementation)
        self.supports_masking = True
        self.frozen_weights: tuple[str, ...] = ()

    def _set_objects(self, **identifiers: Any) -> None:
        """Set attributes such as `gamma_initializer` from their names or configurations."""
        for name, identifier in identifiers.items():
            setattr(self, name, _SERIALIZERS[name.rpartition("_")[2]].get(identifier))

    def _add_trainable(self, name: str, shape: tuple[int, ...]) -> keras.Variable:
        """It is frozen only afterwards, so that its place among the weights does not change."""
        objects = {kind: getattr(self, f"{name}_{kind}", None) for kind in _SERIALIZERS}
        variable = self.add_weight(name=name, shape=shape, autocast=False, **objects)
        if name in self.frozen_weights:
            variable.trainable = False
        return variable

    def _freeze(self) -> None:
        for name in self.frozen_weights:
            if getattr(self, name, None) is not None:
                getattr(self, name).trainable = False

    @keras.Layer.trainable.setter  # type: ignore[untyped-decorator]
    def trainable(self, value: bool) -> None:
        keras.Layer.trainable.fset(self, value)
        self._freeze()

    def _floating(self, inputs: Tensor) -> Tensor:
        """`inputs` in the compute dtype if they arrive so, and in the working dtype otherwise."""
        dtype = self.compute_dtype
        if dtype_of(inputs) == dtype and "float" in dtype:
            return inputs
        tensors.float_dtype("inputs", inputs)
        return tensors.cast(inputs, working_dtype(dtype))

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def rematerialized_call(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The backward pass needs the input alone, so a `RematScope` has nothing to save here."""
        return fn

    def get_config(self) -> dict[str, Any]:
        config = {name: getattr(self, name) for name in (*self._plain_config, "implementation")}
        for name in self._object_config:
            config[name] = _SERIALIZERS[name.rpartition("_")[2]].serialize(getattr(self, name))
        return {**super().get_config(), **config}


def weight_objects(*weights: str) -> tuple[str, ...]:
    """The names of the initializer, regularizer and constraint arguments of `weights`."""
    return tuple(f"{weight}_{kind}" for weight in weights for kind in _SERIALIZERS)

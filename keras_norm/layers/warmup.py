"""The state of a warm-up, which trains and is saved with a layer but is none of its weights."""

import math
from typing import Any

import keras
import numpy as np

from keras_norm.backends import keras_compat


class Warmup(keras.layers.Layer):
    """Holds the variables that `maths.moving_average` describes. It is never called.

    Being a sublayer gives them a group of their own in a weights file, which stock Keras ignores.
    """

    def __init__(self, shape: tuple[int, ...], dtype: str) -> None:
        super().__init__(name="warmup", dtype=dtype)
        self._features = math.prod(shape)
        self.build()

    def _untouched(self, *_: Any, **__: Any) -> np.ndarray:
        lengths = self._features, self._features, 1
        return np.repeat(np.array([0, 1, 0], self.variable_dtype), lengths)

    def build(self) -> None:
        def add(name: str, shape: tuple[int, ...], initializer: Any) -> keras.Variable:
            return keras_compat.add_replicated_weight(
                self,
                name=name,
                shape=shape,
                initializer=initializer,
                trainable=False,
                autocast=False,
                aggregation="only_first_replica",
            )

        def untouched(shape: Any, dtype: Any = None) -> Any:
            return keras.ops.convert_to_tensor(self._untouched(), dtype)

        self.update_count = add("update_count", (), "zeros")
        self.last_written = add("last_written", (2 * self._features + 1,), untouched)

    @property
    def weights(self) -> list[keras.Variable]:
        return []

    @property
    def variables(self) -> list[keras.Variable]:
        """They are none of PyTorch's parameters, so that a `state_dict` is the stock layer's."""
        return [] if keras_compat.is_listing_torch_parameters() else super().variables

    def resume(self, count: float, mean: Any, variance: Any, rate: float) -> None:
        """Go on as if `count` updates at `rate` had left these statistics. From 0, start anew."""
        written = np.concatenate([np.ravel(mean), np.ravel(variance), [rate]])
        self.update_count.assign(count)
        self.last_written.assign(written if count > 0 else self._untouched())

    def load_own_variables(self, store: Any) -> None:
        if len(store.keys()):  # A stock layer's file has none.
            super().load_own_variables(store)

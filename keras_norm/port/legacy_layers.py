"""Layers that keep the behaviour of tf.keras 2 where Keras 3 would train differently."""

import functools
from typing import Any

import keras
from keras import ops

from keras_norm.layers import MovingStatsNormalization
from keras_norm.maths import Tensor


@keras.saving.register_keras_serializable("keras_norm")
class UnmaskedNormalization(MovingStatsNormalization):
    """`MovingStatsNormalization` whose statistics include masked values. The mask still passes on.

    This is what the fused kernel of tf.keras does.
    """

    ignores_masks = True

    def call(
        self,
        inputs: Tensor,
        training: bool | None = None,
        mask: Tensor = None,
        residual: Tensor = None,
        inputs_mask: Tensor = None,
    ) -> Tensor:
        return super().call(inputs, training, residual=residual)


@keras.saving.register_keras_serializable("keras_norm")
class PooledTimeDistributed(keras.layers.TimeDistributed):
    """`TimeDistributed` that trains on all time steps as one batch, so that norms pool them."""

    def call(self, inputs: Tensor, training: bool | None = None, mask: Tensor = None) -> Tensor:
        if not training:
            return super().call(inputs, training, mask)

        def merged(x: Tensor) -> Tensor:
            return ops.reshape(x, (-1, *ops.shape(x)[2:]))

        takes_mask = mask is not None and "mask" in self.layer.call_signature_parameters
        options = {"mask": merged(mask)} if takes_mask else {}
        outputs = self.layer(merged(inputs), training=training, **options)
        return ops.reshape(outputs, (*ops.shape(inputs)[:2], *ops.shape(outputs)[1:]))


@keras.saving.register_keras_serializable("keras_norm")
class FixedMode(keras.layers.Wrapper):
    """Calls a layer with a fixed `training`, which Keras 3 would also give the calls after it.

    Args:
        layer: The layer or model.
        mode: The value of `training` for it.
    """

    def __init__(self, layer: keras.Layer, mode: bool, **kwargs: Any) -> None:
        super().__init__(layer, **{**kwargs, "autocast": False})
        self.mode, self.supports_masking = mode, True
        self._restore = keras.layers.Identity(name="restore", autocast=False)
        self._restore.built = True

    def build(self, input_shape: Any) -> None:
        if not self.layer.built:
            self.layer.build_from_config({"input_shape": input_shape})

    def compute_output_spec(self, inputs: Any, **_: Any) -> Any:
        return self.layer.compute_output_spec(inputs)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        """The wrapped layer has set any mask that its outputs have."""

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        outputs = self.layer(inputs, training=self.mode)
        # A call's explicit mode stays in force until another call gives one.
        return keras.tree.map_structure(
            functools.partial(self._restore, training=training), outputs
        )

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "mode": self.mode}

"""Layers that keep the behaviour of tf.keras 2 where Keras 3 would train differently."""

import functools
from typing import Any

import keras
from keras import ops

from keras_norm.layers import MovingStatsNormalization
from keras_norm.maths import Tensor
from keras_norm.models.layers import layer_paths


@keras.saving.register_keras_serializable("keras_norm")
def legacy_hard_sigmoid(x: Tensor) -> Tensor:
    """The `hard_sigmoid` of tf.keras. That of Keras 3 has a slope of 1/6."""
    return ops.clip(0.2 * x + 0.5, 0, 1)


class _PassesMask:
    """Keras 3.16 ends a mask at its layers for sequences, where tf.keras passes it on."""

    supports_masking = property(lambda _: True, lambda *_: None)


@keras.saving.register_keras_serializable("keras_norm")
class MaskPassingTimeDistributed(_PassesMask, keras.layers.TimeDistributed):
    """`TimeDistributed` that passes its mask on."""

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor) -> Tensor:
        inner = (layer for layer in layer_paths(self.layer) if not isinstance(layer, keras.Model))
        if previous_mask is None or all(layer.supports_masking for layer in inner):
            return previous_mask
        within_step = tuple(range(2, len(previous_mask.shape)))
        return ops.any(previous_mask, axis=within_step) if within_step else previous_mask


RECURRENT = ("RNN", "SimpleRNN", "GRU", "LSTM", "Bidirectional", *(f"ConvLSTM{n}D" for n in "123"))
MASK_PASSING = {keras.layers.TimeDistributed: MaskPassingTimeDistributed} | {
    base: keras.saving.register_keras_serializable("keras_norm")(
        type(f"MaskPassing{base.__name__}", (_PassesMask, base), {"__module__": __name__})
    )
    for base in (getattr(keras.layers, name) for name in RECURRENT)
}
"""For each of those layers, a subclass, because a saved model would forget a mere attribute."""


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
class PooledTimeDistributed(MaskPassingTimeDistributed):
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

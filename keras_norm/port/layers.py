"""Layers for the two ported behaviours that `MovingStatsNormalization` has no option for."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_norm import arguments, axes
from keras_norm.layers import MovingStatsNormalization
from keras_norm.layers.base import NormalizationLayer
from keras_norm.maths import Tensor
from keras_norm.ops import batch_norm, moments, tensors


@keras.saving.register_keras_serializable("keras_norm")
class BatchStatisticsNormalization(NormalizationLayer):
    """Batch normalization with the batch's own statistics, in inference as in training.

    This is PyTorch's `track_running_stats=False`. The arguments are those of
    `MovingStatsNormalization`, and the only weights are `gamma` and `beta`.
    """

    _plain_config = ("axis", "epsilon", "center", "scale", "synchronized", "frozen_weights")
    _object_config = ("gamma_initializer", "beta_initializer")
    constant_statistics = False  # While Fisher blocks are estimated, they carry no gradient.

    def __init__(
        self,
        axis: axes.AxisArgument = -1,
        *,
        epsilon: float = 1e-3,
        center: bool = True,
        scale: bool = True,
        gamma_initializer: Any = "ones",
        beta_initializer: Any = "zeros",
        synchronized: bool = False,
        activation: Any = None,
        frozen_weights: Sequence[str] = (),
        implementation: str = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(implementation, **kwargs)
        self.axis = axes.parse("axis", axis)
        self.epsilon = arguments.non_negative("epsilon", epsilon)
        self.center, self.scale = arguments.flag("center", center), arguments.flag("scale", scale)
        self.synchronized = arguments.flag("synchronized", synchronized)
        self.activation = keras.activations.get(activation)
        self.frozen_weights = arguments.frozen_weights(frozen_weights)
        self._set_objects(gamma_initializer=gamma_initializer, beta_initializer=beta_initializer)

    def build(self, input_shape: Any) -> None:
        shape = axes.weight_shape("axis", axes.resolve("axis", self.axis, input_shape), input_shape)

        def weight(name: str) -> keras.Variable:
            return self.add_weight(
                name=name,
                shape=shape,
                initializer=getattr(self, f"{name}_initializer"),
                trainable=name not in self.frozen_weights,
                autocast=False,
            )

        self.gamma = weight("gamma") if self.scale else None
        self.beta = weight("beta") if self.center else None
        if isinstance(self.activation, keras.Layer) and not self.activation.built:
            self.activation.build(input_shape)

    def call(self, inputs: Tensor, mask: Tensor = None) -> Tensor:
        x, mean, variance = self._floating(inputs), None, None
        if self.constant_statistics:
            mean, variance = moments(ops.stop_gradient(x), self.axis, mask=mask)
        outputs = batch_norm(
            x,
            self.gamma,
            self.beta,
            mean=mean,
            variance=variance,
            axis=self.axis,
            epsilon=self.epsilon,
            mask=mask,
            activation=self.activation,
            synchronized=self.synchronized,
            implementation=self.implementation,
        )
        return tensors.cast(outputs, self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        activation = keras.saving.serialize_keras_object(self.activation)
        return {**super().get_config(), "activation": activation}


@keras.saving.register_keras_serializable("keras_norm")
class StridedGhostNormalization(MovingStatsNormalization):
    """`MovingStatsNormalization` with the virtual batches of tf.keras 2.

    Of `g` groups, example `i` is in group `i % g`. A remainder joins the last group.
    """

    def call(self, inputs: Tensor, training: bool | None = None, mask: Tensor = None) -> Tensor:
        size = self.virtual_batch_size
        if not (training and size):
            return super().call(inputs, training, mask)
        examples = ops.shape(inputs)[0]
        groups, index = ops.maximum(examples // size, 1), ops.arange(examples)
        grouped = ops.logical_and(index < groups * size, groups > 1)
        order = ops.where(grouped, index % size * groups + index // size, index)
        inverse = ops.where(grouped, index % groups * size + index // groups, index)
        if mask is not None:
            aligned = tensors.aligned_mask(mask, inputs, self._reduction_axes)
            mask = ops.take(aligned, order % ops.shape(aligned)[0], axis=0)
        return ops.take(super().call(ops.take(inputs, order, axis=0), training, mask), inverse, 0)

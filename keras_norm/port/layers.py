"""Layers for the two ported behaviours that `MovingStatsNormalization` has no option for."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_norm import arguments, axes
from keras_norm.layers import MovingStatsNormalization
from keras_norm.layers.base import NormalizationLayer
from keras_norm.maths import Tensor
from keras_norm.models.calls import norm_mask
from keras_norm.ops import batch_norm, moments, tensors


@keras.saving.register_keras_serializable("keras_norm")
class BatchStatisticsNormalization(NormalizationLayer):
    """Batch normalization with the batch's own statistics, in inference as in training.

    This is PyTorch's `track_running_stats=False`. The only weights are `gamma` and `beta`.

    Args:
        axis, epsilon, center, scale, gamma_initializer, beta_initializer, synchronized, activation,
            frozen_weights, implementation: As for `MovingStatsNormalization`.
    """

    _plain_config = ("axis", "epsilon", "center", "scale", "synchronized", "frozen_weights")
    _object_config = ("gamma_initializer", "beta_initializer")
    constant_statistics = False  # While Fisher blocks are estimated, they carry no gradient.
    _loads_beta_first = False

    def __init__(
        self,
        axis: axes.AxisArgument = -1,
        *,
        epsilon: float = 1e-3,
        center: bool = True,
        scale: bool = True,
        gamma_initializer: Any = "ones",
        beta_initializer: Any = "zeros",
        synchronized: arguments.Synchronized = False,
        activation: Any = None,
        frozen_weights: Sequence[str] = (),
        implementation: str = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(implementation, **kwargs)
        self.axis = axes.parse("axis", axis)
        self.epsilon = arguments.non_negative("epsilon", epsilon)
        self.center, self.scale = arguments.flag("center", center), arguments.flag("scale", scale)
        self.synchronized = arguments.synchronized(synchronized)
        self.activation = keras.activations.get(activation)
        self.frozen_weights = arguments.frozen_weights(frozen_weights)
        self._set_objects(gamma_initializer=gamma_initializer, beta_initializer=beta_initializer)

    def build(self, input_shape: Any) -> None:
        kept = axes.resolve("axis", self.axis, input_shape)
        shape = axes.weight_shape("axis", kept, input_shape)
        self._reduction_axes = axes.complement(kept, len(input_shape))

        self.gamma = self._add_trainable("gamma", shape) if self.scale else None
        self.beta = self._add_trainable("beta", shape) if self.center else None
        if isinstance(self.activation, keras.Layer) and not self.activation.built:
            self.activation.build(input_shape)

    def call(self, inputs: Tensor, mask: Tensor = None) -> Tensor:
        x, mean, variance = self._floating(inputs), None, None
        mask = norm_mask(self, {"inputs": inputs, "mask": mask})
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
        return {**super().get_config(), "activation": activation, "gamma_first": True}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "BatchStatisticsNormalization":
        layer = cls(**{name: value for name, value in config.items() if name != "gamma_first"})
        # Format 1 has no such entry, and lists a frozen gamma after a beta that trains.
        is_old = "gamma_first" not in config and "implementation" in config
        layer._loads_beta_first = is_old and set(layer.frozen_weights) == {"gamma"}
        return layer

    def load_own_variables(self, store: Any) -> None:
        if self._loads_beta_first and len(store.keys()) == 2:
            store, self._loads_beta_first = {"0": store["1"], "1": store["0"]}, False
        super().load_own_variables(store)


@keras.saving.register_keras_serializable("keras_norm")
class StridedGhostNormalization(MovingStatsNormalization):
    """`MovingStatsNormalization` with the virtual batches of tf.keras 2.

    Of `g` groups, example `i` is in group `i % g`. A remainder joins the last group.
    """

    def call(
        self,
        inputs: Tensor,
        training: bool | None = None,
        mask: Tensor = None,
        residual: Tensor = None,
        inputs_mask: Tensor = None,
    ) -> Tensor:
        size = self.virtual_batch_size
        if not (training and size):
            return super().call(inputs, training, mask, residual, inputs_mask)
        examples = ops.shape(inputs)[0]
        groups, index = ops.maximum(examples // size, 1), ops.arange(examples)
        grouped = ops.logical_and(index < groups * size, groups > 1)
        order = ops.where(grouped, index % size * groups + index // size, index)
        inverse = ops.where(grouped, index % groups * size + index // groups, index)
        mask = norm_mask(self, {"inputs": inputs, "mask": mask, "inputs_mask": inputs_mask})
        if mask is not None:
            mask = ops.take(mask, order % ops.shape(mask)[0], axis=0)
        if residual is not None:
            tensors.check_residual(residual, inputs)
            residual = ops.take(residual, order, axis=0)
        outputs = super().call(ops.take(inputs, order, axis=0), training, mask, residual)
        return ops.take(outputs, inverse, axis=0)

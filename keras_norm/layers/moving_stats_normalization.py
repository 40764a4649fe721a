"""Batch normalization over any axes."""

import copy
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_norm import arguments, axes, backends
from keras_norm.backends import keras_compat
from keras_norm.layers.base import NormalizationLayer, weight_objects
from keras_norm.layers.training_call import train
from keras_norm.layers.warmup import Warmup
from keras_norm.maths import Tensor, working_dtype
from keras_norm.maths.activations import LINEAR
from keras_norm.maths.operations import Normalize
from keras_norm.ops import activations, tensors
from keras_norm.ops.batch import check_virtual_batch_size

_RENORM = ("moving_stddev", "renorm_mean", "renorm_stddev")
_SETTINGS = (
    *("activation", "momentum", "epsilon", "implementation", "warmup", "freeze_statistics"),
    *("virtual_batch_size", "unbiased_moving_variance", "synchronized", *keras_compat.PROPERTIES),
    *("gamma", "beta", "moving_mean", "moving_variance"),
)


def _names_of_settings(layer: keras.Layer) -> Sequence[str]:
    """What may change between two calls. Process groups, layers and subclasses hide changes."""
    is_subclass = type(layer) not in (MovingStatsNormalization, BatchNormalization)
    hidden = is_subclass or layer.synchronized or isinstance(layer.activation, keras.Layer)
    return () if hidden else _SETTINGS


@keras.saving.register_keras_serializable("keras_norm")
class MovingStatsNormalization(NormalizationLayer, keras.layers.BatchNormalization):
    """Batch normalization: `y = gamma * (x - mean) / sqrt(variance + epsilon) + beta`.

    Training uses the batch's mean and biased variance, then updates
    `moving = momentum * moving + (1 - momentum) * batch`. Inference, and `trainable=False`, use the
    moving values. A feature whose batch is empty, fully masked or not finite keeps its own.

    Args:
        axis: The kept axes, whose dimensions must be known. The weights have those dimensions.
        momentum: The weight of the old moving value, from 0 to 1.
        epsilon: Added to the variance.
        center: Whether to learn `beta`.
        scale: Whether to learn `gamma`.
        beta_initializer, beta_regularizer, beta_constraint: For `beta`.
        gamma_initializer, gamma_regularizer, gamma_constraint: For `gamma`.
        moving_mean_initializer, moving_variance_initializer: For the moving values.
        renorm: Whether to use batch renormalization, which adds three weights.
        renorm_clipping: A dict of limits on renorm's correction: `rmin`, `rmax` and `dmax`.
        renorm_momentum: The momentum of the values that renorm corrects toward.
        synchronized: Whether to normalize with the statistics of all replicas together. On JAX it
            may also be the name of the axis to pool over, or a tuple of such names.
        reduce_axes: The axes to reduce, in place of `axis`.
        warmup: Use the momentum `min(momentum, t / (t + 19))` at update `t`, from moving values of
            0 and 1. It ends for good if anything else changes those values or the momentum.
        activation: Any Keras activation, applied last. ReLU, ReLU6, leaky ReLU, SiLU and hard SiLU
            are fused.
        unbiased_moving_variance: Follow `n / (n - 1)` times the variance, as PyTorch does.
        virtual_batch_size: Normalize contiguous groups of this many examples separately. A
            remainder joins the last group.
        freeze_statistics: Always use the moving values, while `gamma` and `beta` train.
        averaged_batches: Follow the exact weighted mean of all batches, the initial values being
            worth this many. Momentum 1 gives the cumulative average. It needs `warmup=False`.
        frozen_weights: Those of `"gamma"` and `"beta"` that do not train, while the statistics do.
        implementation: `"auto"` for the fastest that can serve each call. `"portable"`, `"numba"`
            and `"triton"` name one, which raises the reason if it cannot.

    Call arguments:
        inputs: A tensor of any rank. The output has its shape.
        training: Whether to use the batch's statistics and update the moving ones.
        mask: True for the values that count. It broadcasts at full rank, or has the shape of the
            input's leading axes or of its reduced axes. Masked values that are not finite give 0.
        residual: A tensor with the input's shape, added before the activation.

    Example:

    >>> layer = MovingStatsNormalization(axis=(1, 3), activation="relu")
    >>> outputs = layer(keras.ops.ones((8, 3, 2, 5)), training=True)
    >>> tuple(layer.moving_mean.shape)
    (3, 5)
    """

    _plain_config = (
        *("axis", "momentum", "epsilon", "center", "scale", "synchronized"),
        *("renorm", "renorm_clipping", "renorm_momentum", "reduce_axes", "warmup"),
        *("unbiased_moving_variance", "virtual_batch_size", "freeze_statistics"),
        *("averaged_batches", "frozen_weights"),
    )
    _object_config = (
        *weight_objects("gamma", "beta"),
        *("moving_mean_initializer", "moving_variance_initializer"),
    )

    def __init__(
        self,
        axis: axes.AxisArgument | None = axes.LAST,
        momentum: float = 0.99,
        epsilon: float = 1e-3,
        center: bool = True,
        scale: bool = True,
        beta_initializer: Any = "zeros",
        gamma_initializer: Any = "ones",
        moving_mean_initializer: Any = "zeros",
        moving_variance_initializer: Any = "ones",
        beta_regularizer: Any = None,
        gamma_regularizer: Any = None,
        beta_constraint: Any = None,
        gamma_constraint: Any = None,
        renorm: bool = False,
        renorm_clipping: dict[str, float] | None = None,
        renorm_momentum: float = 0.99,
        synchronized: arguments.Synchronized = False,
        *,
        reduce_axes: axes.AxisArgument | None = None,
        warmup: bool = True,
        activation: Any = None,
        unbiased_moving_variance: bool = False,
        virtual_batch_size: int | None = None,
        freeze_statistics: bool = False,
        averaged_batches: float | None = None,
        frozen_weights: Sequence[str] = (),
        implementation: str = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(implementation, **kwargs)
        self.axis, self.reduce_axes = axes.parse_kept_or_reduced(axis, reduce_axes)
        self.momentum = arguments.fraction("momentum", momentum)
        self.epsilon = arguments.non_negative("epsilon", epsilon)
        self.center = arguments.flag("center", center)
        self.scale = arguments.flag("scale", scale)
        self.renorm = arguments.flag("renorm", renorm)
        if renorm:
            renorm_clipping = renorm_clipping or {}
            arguments.renorm_clipping(renorm_clipping)
            renorm_clipping = {key: arguments.unwrap(v) for key, v in renorm_clipping.items()}
        self.renorm_clipping = renorm_clipping
        self.renorm_momentum = arguments.fraction("renorm_momentum", renorm_momentum)
        self.synchronized = arguments.synchronized(synchronized)
        self.warmup = arguments.flag("warmup", warmup)
        self.activation = keras.activations.get(activation)
        self.unbiased_moving_variance = arguments.flag(
            "unbiased_moving_variance", unbiased_moving_variance
        )
        self.virtual_batch_size = check_virtual_batch_size(virtual_batch_size)
        self.freeze_statistics = arguments.flag("freeze_statistics", freeze_statistics)
        if averaged_batches is not None:
            if self.warmup or self.renorm:
                requirement = "None unless `warmup` and `renorm` are False"
                raise arguments.invalid("averaged_batches", averaged_batches, requirement)
            averaged_batches = arguments.non_negative("averaged_batches", averaged_batches)
        self.averaged_batches = averaged_batches
        self.frozen_weights = arguments.frozen_weights(frozen_weights)
        self._set_objects(
            gamma_initializer=gamma_initializer,
            gamma_regularizer=gamma_regularizer,
            gamma_constraint=gamma_constraint,
            beta_initializer=beta_initializer,
            beta_regularizer=beta_regularizer,
            beta_constraint=beta_constraint,
            moving_mean_initializer=moving_mean_initializer,
            moving_variance_initializer=moving_variance_initializer,
        )

    def build(self, input_shape: Any) -> None:
        reduced = axes.reduced_axes(self.axis, self.reduce_axes, input_shape)
        kept = axes.complement(reduced, len(input_shape))
        shape = axes.weight_shape("reduce_axes" if self.axis is None else "axis", kept, input_shape)
        check_virtual_batch_size(self.virtual_batch_size, reduced)
        self._reduction_axes = reduced
        self.input_spec = keras.InputSpec(
            ndim=len(input_shape), axes=dict(zip(kept, shape, strict=True))
        )

        def deviation_initializer(shape: Any, dtype: Any = None) -> Tensor:
            return ops.sqrt(copy.copy(self.moving_variance_initializer)(shape, dtype=dtype))

        if self.scale:
            self.gamma = self._add_trainable("gamma", shape)
        if self.center:
            self.beta = self._add_trainable("beta", shape)
        self.moving_mean = self._add_state("moving_mean", shape, self.moving_mean_initializer)
        self.moving_variance = self._add_state(
            "moving_variance", shape, self.moving_variance_initializer
        )
        if self.renorm:
            self.moving_stddev = self._add_state("moving_stddev", shape, deviation_initializer)
            self.renorm_mean = self._add_state("renorm_mean", shape, self.moving_mean_initializer)
            self.renorm_stddev = self._add_state("renorm_stddev", shape, deviation_initializer)
        if self.averaged_batches is not None:
            start = keras.initializers.Constant(self.averaged_batches)
            self._batches = self._add_state("update_count", (), start)
        self._complete(input_shape)

    def _complete(self, input_shape: Any) -> None:
        """Build what a stock layer lacks."""
        self._freeze()
        if self.warmup and self.warmup_state is None:
            self._warmup = Warmup(tuple(self.moving_mean.shape), self.moving_mean.dtype)
        if isinstance(self.activation, keras.Layer) and not self.activation.built:
            self.activation.build(input_shape)

    @property
    def warmup_state(self) -> Warmup | None:
        for layer in self._layers:  # Quicker than an attribute, on PyTorch.
            if type(layer) is Warmup:
                return layer
        return None

    @property
    def update_count(self) -> keras.Variable | None:
        """The warm-up's steps, or -1 once it is off. Or what `averaged_batches` has grown to."""
        if self.warmup_state is not None:
            return self.warmup_state.update_count
        return getattr(self, "_batches", None)

    def _add_state(self, name: str, shape: tuple[int, ...], initializer: Any) -> keras.Variable:
        return self.add_weight(
            name=name,
            shape=shape,
            initializer=initializer,
            dtype=working_dtype(self.variable_dtype),
            trainable=False,
            autocast=False,
            aggregation="only_first_replica",  # Every replica assigns the same value.
        )

    def _state_weights(self) -> dict[str, keras.Variable]:
        weights = {"moving_mean": self.moving_mean, "moving_variance": self.moving_variance}
        if self.renorm:
            weights |= {name: getattr(self, name) for name in _RENORM}
        if self.averaged_batches is not None:
            weights["update_count"] = self._batches
        return weights

    def _state(self) -> dict[str, keras.Variable]:
        state, warmup = self._state_weights(), self.warmup_state
        if warmup is not None and self.warmup:
            state["update_count"], state["last_written"] = warmup.update_count, warmup.last_written
        return state

    def compute_output_spec(self, inputs: Tensor, *args: Any, **kwargs: Any) -> keras.KerasTensor:
        residual = args[2] if len(args) > 2 else kwargs.get("residual")
        if residual is not None:
            tensors.check_residual(residual, inputs)
        return keras.KerasTensor(inputs.shape, self.compute_dtype)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if type(self).call is MovingStatsNormalization.call:
            y = backends.current().call_directly(self, _names_of_settings, args, kwargs)
            if y is not None:
                return y
        return super().__call__(*args, **kwargs)

    @backends.as_written
    def call(
        self,
        inputs: Tensor,
        training: bool | None = None,
        mask: Tensor = None,
        residual: Tensor = None,
        inputs_mask: Tensor = None,  # Where Keras puts the input's mask, given a second tensor.
    ) -> Tensor:
        mask = inputs_mask if mask is None else mask
        if backends.current().is_dense(inputs):
            return self._call_dense(inputs, training, mask, residual)
        kept = axes.complement(self._reduction_axes, len(inputs.shape))
        first = 0 if self.virtual_batch_size else min(kept, default=len(inputs.shape))
        given = {"inputs": inputs, "training": training, "mask": mask, "residual": residual}
        return backends.current().over_ragged(self._call_dense, given, first)

    def _read(self, variable: keras.Variable | None, dtype: str, absent: int = 0) -> Tensor:
        backend = backends.current()
        if variable is None:
            return backend.filled(self.moving_mean.value, absent, dtype)
        return tensors.cast(backend.values((variable,))[0], dtype)

    def _call_dense(self, inputs: Tensor, training: Any, mask: Tensor, residual: Tensor) -> Tensor:
        compute_dtype, reduced = self.compute_dtype, self._reduction_axes
        dtype = working_dtype(compute_dtype)
        operands = {
            "x": self._floating(inputs),
            "gamma": self._read(self.gamma, dtype, absent=1),
            "beta": self._read(self.beta, dtype),
        }
        if residual is not None:
            operands = tensors.with_residual(operands, residual)
        if mask is not None:
            own = keras_compat.mask_of(inputs)  # It lies along the leading axes, as do its like.
            propagated = own is not None and len(own.shape) == len(getattr(mask, "shape", ()))
            operands["mask"] = tensors.aligned_mask(mask, inputs, reduced, leads=propagated)
        fused = activations.recognize(self.activation, compute_dtype)
        if training and self.trainable and not self.freeze_statistics:
            y = train(self, self._state(), operands, fused or LINEAR, dtype)
        else:
            operands["mean"] = self._read(self.moving_mean, dtype)
            operands["variance"] = self._read(self.moving_variance, dtype)
            operation = Normalize(reduced, self.epsilon, fused or LINEAR)
            y = backends.current().run(operation, operands, self.implementation)["y"]
        y = tensors.cast(y, compute_dtype)
        return y if fused else self.activation(y)

    def set_weights(self, weights: Sequence[Any]) -> None:
        values = [np.asarray(value) for value in weights]
        expected, shapes = [tuple(v.shape) for v in self.weights], [value.shape for value in values]
        if shapes != expected:  # Keras would notice only after assigning some.
            raise ValueError(
                f"Argument `weights` of layer '{self.name}' must have the shapes {expected}, for "
                f"{[v.name for v in self.weights]}. Received: shapes {shapes}"
            )
        super().set_weights(values)

    def load_own_variables(self, store: Any) -> None:
        if self.warmup_state is None:
            super().load_own_variables(store)
            return
        values = [store[str(i)] for i in range(len(store.keys()))]
        own = (self.gamma is not None) + (self.beta is not None) + len(self._state_weights())
        # Format 1 has the warm-up's counter here, as one more entry.
        has_counter = len(values) == own + 1 and values[-1].shape == ()
        count = float(np.asarray(values.pop())) if has_counter else 0.0
        super().load_own_variables({str(i): value for i, value in enumerate(values)})
        mean, variance = map(ops.convert_to_numpy, (self.moving_mean, self.moving_variance))
        # Its own group, if the file has one, loads next.
        self.warmup_state.resume(count, mean, variance, 1 - self.momentum)

    def get_config(self) -> dict[str, Any]:
        if isinstance(self.activation, keras.Layer):
            activation = keras.saving.serialize_keras_object(self.activation)
        else:
            activation = keras.activations.serialize(self.activation)
        return {**super().get_config(), "activation": activation}


@keras.saving.register_keras_serializable("keras_norm")
class BatchNormalization(MovingStatsNormalization):
    """`MovingStatsNormalization` under the stock layer's name, with the same arguments.

    Keras keys a weights file by the layers' class names, so files pass between this layer and
    `keras.layers.BatchNormalization` in both directions.
    """

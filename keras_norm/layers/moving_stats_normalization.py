"""Batch normalization over any axes."""

import copy
import weakref
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_norm import arguments, axes, backends
from keras_norm.backends.operations import Normalize, Update
from keras_norm.layers.base import NormalizationLayer, weight_objects
from keras_norm.maths import Tensor, statistics, working_dtype
from keras_norm.maths.batch_norm import renormalize
from keras_norm.ops import replicas, tensors
from keras_norm.ops.batch import check_virtual_batch_size
from keras_norm.ops.training import Correction, Training

# What each renorm layer last corrected toward. A recomputed call must not see the update since.
_renorm_targets: weakref.WeakKeyDictionary[Any, list[Tensor]] = weakref.WeakKeyDictionary()


@keras.saving.register_keras_serializable("keras_norm")
class MovingStatsNormalization(NormalizationLayer):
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
        synchronized: Whether to normalize with the statistics of all replicas together.
        reduce_axes: The axes to reduce, in place of `axis`.
        warmup: Use the momentum `min(momentum, t / (t + 19))` at update `t`, if the moving values
            are still 0 and 1 at the first. It adds a counter as the last weight.
        activation: Any Keras activation, applied last. ReLU is fused.
        unbiased_moving_variance: Follow `n / (n - 1)` times the variance, as PyTorch does.
        virtual_batch_size: Normalize contiguous groups of this many examples separately. A
            remainder joins the last group.
        freeze_statistics: Always use the moving values, while `gamma` and `beta` train.
        averaged_batches: Follow the exact weighted mean of all batches, the initial values being
            worth this many. Momentum 1 gives the cumulative average. It needs `warmup=False`.
        frozen_weights: Those of `"gamma"` and `"beta"` that do not train, while the statistics do.
        implementation: `"auto"` for the fastest path, or `"portable"` for `keras.ops` alone.

    Call arguments:
        inputs: A tensor of any rank. The output has its shape.
        training: Whether to use the batch's statistics and update the moving ones.
        mask: True for the values that count. It broadcasts at full rank, or has the shape of the
            input's leading axes or of its reduced axes. Masked values that are not finite give 0.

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
        synchronized: bool = False,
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
        self.synchronized = arguments.flag("synchronized", synchronized)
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
        self.gamma: Any = None
        self.beta: Any = None
        self.moving_mean: Any = None
        self.moving_variance: Any = None
        self.update_count: Any = None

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
        self._freeze()
        self.moving_mean = self._add_state("moving_mean", shape, self.moving_mean_initializer)
        self.moving_variance = self._add_state(
            "moving_variance", shape, self.moving_variance_initializer
        )
        if self.renorm:
            self.moving_stddev = self._add_state("moving_stddev", shape, deviation_initializer)
            self.renorm_mean = self._add_state("renorm_mean", shape, self.moving_mean_initializer)
            self.renorm_stddev = self._add_state("renorm_stddev", shape, deviation_initializer)
        if self._counting:
            start = keras.initializers.Constant(self.averaged_batches or 0)
            self.update_count = self._add_state("update_count", (), start)
        if isinstance(self.activation, keras.Layer) and not self.activation.built:
            self.activation.build(input_shape)

    def _freeze(self) -> None:
        for variable in (self.gamma, self.beta):
            if variable is not None and variable.name in self.frozen_weights:
                variable.trainable = False

    @keras.Layer.trainable.setter  # type: ignore[untyped-decorator]
    def trainable(self, value: bool) -> None:
        keras.Layer.trainable.fset(self, value)
        self._freeze()

    @property
    def _counting(self) -> str | None:
        """What `update_count` counts, if the layer has one."""
        return "warmup" if self.warmup else None if self.averaged_batches is None else "batches"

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

    def _state(self) -> list[keras.Variable]:
        state = [self.moving_mean, self.moving_variance]
        if self.renorm:
            state += [self.moving_stddev, self.renorm_mean, self.renorm_stddev]
        return state if self.update_count is None else [*state, self.update_count]

    def _read(self, *variables: keras.Variable | None) -> list[Tensor]:
        """Their values in the working dtype."""
        dtype = working_dtype(self.compute_dtype)
        return [None if v is None else tensors.cast(v.value, dtype) for v in variables]

    def call(self, inputs: Tensor, training: bool | None = None, mask: Tensor = None) -> Tensor:
        x, reduced = self._floating(inputs), tuple(self._reduction_axes)
        masks = tensors.aligned_mask(mask, x, reduced)
        gamma, beta = self._read(self.gamma, self.beta)
        gamma = ops.ones_like(*self._read(self.moving_mean)) if gamma is None else gamma
        beta = ops.zeros_like(gamma) if beta is None else beta
        relu = self.activation is keras.activations.relu
        if training and self.trainable and not self.freeze_statistics:
            recomputing = backends.current().is_recomputing()
            normalize = Training(
                reduced,
                self.epsilon,
                relu,
                self.implementation,
                self.virtual_batch_size,
                self.synchronized,
                self.unbiased_moving_variance,
                self._renorm_correction(recomputing) if self.renorm else None,
            )
            y, measured = normalize(x, gamma, beta, masks)
            if not recomputing:
                self._update(x, measured)
        else:
            moving = self._read(self.moving_mean, self.moving_variance)
            operation = Normalize(reduced, self.epsilon, relu)
            (y,) = backends.choose(self.implementation).run(
                operation, x, *moving, gamma, beta, *masks
            )
        y = tensors.cast(y, self.compute_dtype)
        return y if relu else self.activation(y)

    def _renorm_correction(self, recomputing: bool) -> Correction:
        # Copies, because PyTorch assigns in place.
        targets = list(map(ops.copy, self._read(self.renorm_mean, self.renorm_stddev)))
        if backends.current().detects_recomputation():
            targets = _renorm_targets.get(self, targets) if recomputing else targets
            _renorm_targets[self] = targets
        options = {
            "epsilon": self.epsilon,
            "clipping": arguments.renorm_clipping(self.renorm_clipping),
        }
        return lambda measured, gamma, beta: renormalize(measured, gamma, beta, *targets, **options)  # type: ignore[arg-type]

    def _update(self, x: Tensor, measured: Tensor) -> None:
        others = None if self.synchronized else replicas.find(False)
        if others is not None:
            measured = statistics.average(replicas.gather(others, measured, 1))
        renorm_momentum = self.renorm_momentum if self.renorm else None
        operation, state = (
            Update(self.momentum, renorm_momentum, self.epsilon, self._counting),
            self._state(),
        )
        values = backends.choose(self.implementation).update(
            operation, x, measured, *self._read(*state)
        )
        for variable, value in zip(state, values, strict=True):
            variable.assign(value)

    def _with_counter(
        self, values: Sequence[Any], variables: Sequence[keras.Variable]
    ) -> list[Any]:
        """A stock layer's `values` with a fresh counter in its place among `variables`."""
        values = list(values)
        if self.warmup and self.update_count is not None and len(values) == len(variables) - 1:
            values.insert([v is self.update_count for v in variables].index(True), np.zeros(()))
        return values

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Set the weights from this layer's list, or from a stock layer's, which has no counter."""
        values = [np.asarray(value) for value in self._with_counter(weights, self.weights)]
        expected, shapes = [tuple(v.shape) for v in self.weights], [value.shape for value in values]
        if shapes != expected:  # Keras would notice only after assigning some.
            raise ValueError(
                f"Argument `weights` of layer '{self.name}' must have the shapes {expected}, for "
                f"{[v.name for v in self.weights]}. Received: shapes {shapes}"
            )
        super().set_weights(values)

    def load_own_variables(self, store: Any) -> None:
        own = [v for v in (self.gamma, self.beta) if v is not None] + (
            self._state() if self.built else []
        )
        values = self._with_counter([store[str(i)] for i in range(len(store.keys()))], own)
        super().load_own_variables({str(i): value for i, value in enumerate(values)})

    def get_config(self) -> dict[str, Any]:
        if isinstance(self.activation, keras.Layer):
            activation = keras.saving.serialize_keras_object(self.activation)
        else:
            activation = keras.activations.serialize(self.activation)
        return {**super().get_config(), "activation": activation}

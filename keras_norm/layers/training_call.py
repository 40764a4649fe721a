"""What a `MovingStatsNormalization` does in training: normalize, then update its state."""

import keras
from keras import ops

from keras_norm import arguments, backends
from keras_norm.layers.readers import reader_of
from keras_norm.maths import Tensor, Tensors, dtype_of, statistics
from keras_norm.maths.activations import Activation
from keras_norm.maths.batch_norm import renormalize
from keras_norm.maths.moving_average import Rule
from keras_norm.maths.operations import BatchNorm, Step
from keras_norm.maths.statistics import Statistics
from keras_norm.ops import activations, replicas, tensors
from keras_norm.ops.training import Training


def train(
    layer: keras.Layer,
    variables: dict[str, keras.Variable],
    operands: Tensors,
    activation: Activation,
    dtype: str,
) -> Tensor:
    """The output by the batch's statistics, which the `variables` of the state then follow."""
    backend, x = backends.current(), operands["x"]
    backend.colocate(list(variables.values()))
    values = backend.values(variables.values())
    state = {name: tensors.cast(v, dtype) for name, v in zip(variables, values, strict=True)}
    options = layer._reduction_axes, layer.epsilon, activation
    others = replicas.find(layer.synchronized, x)
    composite = layer.renorm or layer.virtual_batch_size or layer.unbiased_moving_variance
    if (
        not (composite or others)
        and layer.averaged_batches is None
        and isinstance(layer.momentum, float)
        and dtype_of(values[0]) == dtype
    ):
        step = Step(BatchNorm(*options), tuple(operands), False, 1 - layer.momentum, tuple(state))
        if backend.heeds_readers:
            applied_apart = activations.recognize(layer.activation, layer.compute_dtype) is None
            step = step._replace(reader="activation" if applied_apart else reader_of(layer))
        y, state = backend.run_and_update(step, operands, state, layer.implementation)
    else:
        y, measured = Training(
            *options,
            layer.implementation,
            layer.virtual_batch_size,
            layer.synchronized,
            layer.unbiased_moving_variance,
            (lambda *args: _renormalize(layer, state, *args)) if layer.renorm else None,
        )(operands)
        if others and not layer.synchronized:
            measured = statistics.average(replicas.of_each(others, measured))
        rule = Rule(1.0 - layer.momentum, 1.0 - layer.renorm_momentum, layer.epsilon)
        state = backend.updated(measured, state, rule)
    for name, value in state.items():
        variables[name].assign(value)
    return y


def _renormalize(
    layer: keras.Layer, state: Tensors, measured: Statistics, gamma: Tensor, beta: Tensor
) -> tuple[Tensor, ...]:
    values = state["renorm_mean"], state["renorm_stddev"]
    targets = ops.stack([tensors.cast(value, dtype_of(gamma)) for value in values])
    # A recomputed call must not see the updates since its first run.
    batch = ops.mean(ops.reshape(ops.stop_gradient(measured.mean), (-1, *targets.shape[1:])), 0)
    targets = backends.current().as_first_seen(layer.renorm_mean.value, batch, targets)
    options = {
        "epsilon": layer.epsilon,
        "clipping": arguments.renorm_clipping(layer.renorm_clipping),
    }
    return renormalize(measured, gamma, beta, targets[0], targets[1], **options)  # type: ignore[arg-type]

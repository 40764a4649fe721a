"""Runs a model with a zero probe for each example added to each scale and shift weight.

The gradient of the summed loss by a probe's row is that example's gradient by the weight. All calls
of a layer share its probes, so their contributions add up.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import keras
from keras import ops

from keras_norm import axes, backends
from keras_norm.fisher.sites import weights_of
from keras_norm.layers import ScaleShift
from keras_norm.maths import Tensor, dtype_of, working_dtype
from keras_norm.models import compat
from keras_norm.models.calls import bind, intercept, replaced
from keras_norm.models.compat import reduced_axes
from keras_norm.models.layers import NORMS, activation_of, is_frozen
from keras_norm.ops import scale_shift, tensors
from keras_norm.port.layers import BatchStatisticsNormalization

Probes = dict[str, Tensor]
LayerCall = Callable[..., Tensor]

_FUSED_RECURRENT = (keras.layers.GRU, keras.layers.LSTM)
_AMOUNTS_OF_NOISE = ("rate", "stddev", "dropout", "recurrent_dropout")


def zero_probes(layer: keras.Layer, examples: Any) -> Probes:
    dtype = working_dtype(layer.compute_dtype)
    return {name: ops.zeros((examples, *v.shape), dtype) for name, v in weights_of(layer).items()}


def _refuse_training(culprit: str) -> NoReturn:
    raise ValueError(
        f"Fisher blocks need a model that treats each example alone and alike, but {culprit} in "
        "inference mode. Build the model without `training=True` in its calls, and without "
        "stateful or always-random layers."
    )


def _probed(layer: keras.Layer, probes: Probes, name: str, axis: Any, x: Tensor) -> Tensor:
    """Each example's own copy of a weight that varies along `axis`, aligned with `x`."""
    varying, probe = axes.resolve("axis", axis, x.shape), probes[name]
    leading, examples = axes.static_shape(x.shape)[0], axes.static_shape(probe.shape)[0]
    if 0 in varying or (leading != examples and None not in (leading, examples)):
        raise ValueError(
            f"Layer '{layer.name}' must have the examples along axis 0 of its input, and weights "
            "that do not vary along it. Leave it out with `layers`. Received: input shape "
            f"{axes.static_shape(x.shape)}, weights along axes {varying}, {examples} examples"
        )
    # Without a gradient here, any that reaches the variable shows a use outside this call.
    weight = ops.stop_gradient(tensors.as_tensor(name, weights_of(layer)[name]))
    sizes = dict(zip(varying, weight.shape, strict=True))
    return ops.reshape(
        probe + tensors.cast(weight, dtype_of(probe)),
        [-1, *(sizes.get(a, 1) for a in range(1, len(x.shape)))],
    )


def _scale_shift(
    layer: ScaleShift, probes: Probes, call: LayerCall, given: dict[str, Any]
) -> Tensor:
    """The layer's own call, with the probed weights as operands given at call time."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(replaced(layer, "implementation", "portable"))
        for name, operand, axis in (("gamma", "scale", "axis"), ("beta", "shift", "shift_axis")):
            if name in probes:
                given[operand] = _probed(layer, probes, name, getattr(layer, axis), given["inputs"])
                stack.enter_context(replaced(layer, operand, False))
        return call(**given)


def _standardized(layer: keras.Layer, call: LayerCall, given: dict[str, Any]) -> Tensor:
    """The layer's own call with gamma 1 and beta 0, and without its activation."""
    if isinstance(layer, NORMS) and given.get("training") and not is_frozen(layer):
        _refuse_training(f"layer '{layer.name}' uses the batch's statistics")
    state = [(variable, variable.value) for variable in layer.variables]
    for name, variable in weights_of(layer).items():
        state.append((variable, ops.full(variable.shape, int(name == "gamma"), variable.dtype)))
    with keras.StatelessScope(state), replaced(layer, "activation", keras.activations.linear):
        return call(**given)


def _weight_axes(layer: keras.Layer, rank: int) -> axes.AxisArgument:
    if isinstance(layer, NORMS):
        return axes.complement(reduced_axes(layer), rank)
    if isinstance(layer, keras.layers.RMSNormalization) and keras.backend.backend() != "torch":
        return tuple(range(-len(layer.scale.shape), 0))  # There Keras scales the last axes anyway.
    return layer.axis


def _norm(layer: keras.Layer, probes: Probes, call: LayerCall, given: dict[str, Any]) -> Tensor:
    """The layer standardizes. The probed weights, the residual and the activation follow."""
    residual = given.pop("residual", None)
    x = _standardized(layer, call, given)
    dtype, axis = working_dtype(layer.compute_dtype), _weight_axes(layer, len(x.shape))
    weights = {name: _probed(layer, probes, name, axis, x) for name in probes}
    y = scale_shift(
        tensors.cast(x, dtype), weights.get("gamma"), weights.get("beta"), implementation="portable"
    )
    y = y if residual is None else y + tensors.cast(residual, dtype)
    y, activation = tensors.cast(y, layer.compute_dtype), activation_of(layer)
    return y if activation is None else activation(y)


def _without_remat(function: Any, *args: Any, **kwargs: Any) -> Any:
    return function


def _random_call(layer: keras.Layer, call: LayerCall, *args: Any, **kwargs: Any) -> Tensor:
    """The call of a layer that can draw random numbers, which must be switched off."""
    amounts = [getattr(layer, name) for name in _AMOUNTS_OF_NOISE if hasattr(layer, name)]
    if kwargs.get("training") and (any(amounts) or not amounts):
        _refuse_training(f"layer '{layer.name}' draws random numbers")
    return call(*args, **kwargs)


def _check_recorded(layer: keras.Layer) -> None:
    """`tf.recompute_grad` would give the probes zero gradients. Only its frame gives it away."""
    if compat.in_tensorflow_remat():
        raise ValueError(
            f"Layer '{layer.name}' runs inside `keras.remat`, where TensorFlow hides gradients. "
            "Use `keras.RematScope` instead, or leave the layer out with `layers`."
        )


@contextlib.contextmanager
def probing(
    everything: Sequence[keras.Layer],
    layers: Sequence[keras.Layer],
    state: Sequence[tuple[keras.Variable, Tensor]],
) -> Iterator[list[Probes]]:
    """A context for both passes, in which variables have the values of `state`.

    It yields a list for the caller to fill with the probes of `layers`. `everything` is the model
    and all that it holds.
    """
    places = {layer: place for place, layer in enumerate(layers)}
    probes: list[Probes] = []
    scope = keras.StatelessScope(state)

    def probed_call(layer: keras.Layer, call: LayerCall, *args: Any, **kwargs: Any) -> Tensor:
        _check_recorded(layer)
        apply = _scale_shift if isinstance(layer, ScaleShift) else _norm
        given, backend = bind(call, args, kwargs), backends.current()

        def dense(**given: Any) -> Tensor:
            return apply(layer, probes[places[layer]], call, given)

        is_dense = backend.is_dense(next(iter(given.values())))
        return dense(**given) if is_dense else backend.over_ragged(dense, given, 0)

    before = [scope.get_current_value(variable) for variable, _ in state]
    randoms = [layer for layer in everything if getattr(layer, "seed_generator", None) is not None]
    # A fused recurrent layer never calls the cell that holds its generator.
    recurrent = [layer for layer in everything if isinstance(layer, _FUSED_RECURRENT)]
    # Keras's recurrent cells draw their dropout masks even when they do not use them.
    harmless = {
        id(layer.seed_generator.state)
        for layer in randoms
        if type(layer).__module__.startswith("keras.")
    }
    with contextlib.ExitStack() as stack:
        stack.enter_context(scope)
        stack.enter_context(intercept(layers, probed_call))
        stack.enter_context(intercept(randoms + recurrent, _random_call))
        for layer in everything:
            stack.enter_context(replaced(layer, "rematerialized_call", _without_remat))
            if isinstance(layer, BatchStatisticsNormalization):
                stack.enter_context(replaced(layer, "constant_statistics", True))
        yield probes
    harmless |= {id(variable) for layer in layers for variable in weights_of(layer).values()}
    for (variable, _), value in zip(state, before, strict=True):
        if scope.get_current_value(variable) is not value and id(variable) not in harmless:
            _refuse_training(f"it changes '{variable.path}'")

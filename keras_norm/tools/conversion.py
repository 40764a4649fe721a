"""`convert`."""

import warnings

import keras

from keras_norm import axes
from keras_norm.layers import MovingStatsNormalization
from keras_norm.models.graph import Call
from keras_norm.models.layers import NORMS, activation_of, reduced_axes
from keras_norm.tools import copying, masks
from keras_norm.tools.rewriter import Replacement, Rewriter


def _is_plain_relu(operation: keras.Operation) -> bool:
    cls = type(operation)
    if cls is keras.layers.Activation:
        return operation.activation is keras.activations.relu
    # The layer, and the unexported operations of `keras.ops.relu` and `keras.activations.relu`.
    if not (cls.__module__.startswith("keras.") and cls.__name__ in ("ReLU", "Relu")):
        return False
    plain = {"max_value": None, "negative_slope": 0, "threshold": 0}
    return all(getattr(operation, name, value) == value for name, value in plain.items())


def _fusable_relus(rewriter: Rewriter) -> dict[Call, Call]:
    """The ReLU that follows a call, for each call whose result only that ReLU reads."""
    relus, masked = {}, masks.may_exist(rewriter)
    for call in rewriter.calls:
        relu = call.operation
        if not (_is_plain_relu(relu) and call.producer and call.reads_alone):
            continue
        if isinstance(relu, keras.Layer):
            same_dtype = relu.compute_dtype == call.input.dtype
            invisible = same_dtype and relu.activity_regularizer is None
        else:
            invisible = not masked  # An operation drops the mask, which our layer would pass on.
        names_an_output = call.is_output and len(rewriter.calls_of[relu]) > 1
        if invisible and not names_an_output and "training" not in call.kwargs:
            relus[call.producer] = call
    return relus


def _takes_mask(call: Call) -> bool:
    """A mask that fits the input in two ways is an error for our layer."""
    mask = call.arguments.get("mask")
    mask = getattr(call.input, "_keras_mask", None) if mask is None else mask
    try:
        if mask is not None:
            axes.mask_axes(mask.shape, call.input.shape, reduced_axes(call.operation))
    except ValueError:
        return False
    return True


def _converted(norm: keras.Layer, input_shape: axes.Shape, relu: bool) -> keras.Layer:
    changes = {"activation": "relu"} if relu else {}
    layer = copying.from_config(norm, MovingStatsNormalization, **changes)
    layer.build(input_shape)
    sources = {weight.name: weight for weight in norm.weights}
    for weight in layer.weights:
        if weight.name in sources:  # A stock layer has no counter.
            copying.assign(weight, sources[weight.name])
    return layer


def convert(model: keras.Model) -> keras.Model:
    """A copy of `model` with `MovingStatsNormalization` in place of each `BatchNormalization`.

    A plain ReLU that follows is fused if nothing else reads the value between. Weights, names,
    dtype policies, trainable flags and call arguments carry over. A warning names any stock layer
    that stays, such as a subclass.

    Args:
        model: A built Functional or Sequential model. It is not changed.

    Returns:
        A new, uncompiled model that shares no weights with `model`.
    """
    rewriter = Rewriter(model, "convert")
    relus, left = _fusable_relus(rewriter), {}
    for norm in rewriter.paths:
        if not isinstance(norm, NORMS):
            continue
        calls = rewriter.calls_of.get(norm, [])
        stock = isinstance(norm, keras.layers.BatchNormalization)
        if norm in rewriter.hidden:
            problem = rewriter.hidden[norm]
        elif type(norm) not in NORMS:
            problem = f"its class, {type(norm).__name__}, is a subclass"
        elif not all(map(_takes_mask, calls)):
            problem = "its mask fits both the leading axes and the reduced axes"
        else:
            fuse = activation_of(norm) is None and all(call in relus for call in calls)
            if stock or fuse:
                replacement = Replacement([_converted(norm, calls[0].input.shape, fuse)])
                rewriter.plan |= dict.fromkeys(calls, replacement)
                rewriter.plan |= {relus[call]: Replacement() for call in calls if fuse}
            continue
        if stock:
            left[rewriter.paths[norm]] = problem
    converted = rewriter.build()
    if left:
        notes = "".join(f"\n- '{path}': {problem}" for path, problem in left.items())
        warnings.warn(f"`convert` left these layers as they were:{notes}", stacklevel=2)
    return converted

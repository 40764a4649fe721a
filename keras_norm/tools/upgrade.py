"""Opens the weight files of models that came from version 0.1's `convert`."""

import keras

from keras_norm.backends import keras_compat
from keras_norm.layers import MovingStatsNormalization
from keras_norm.models.graph import Call
from keras_norm.models.layers import NORMS, activation_of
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
    relus, masked = {}, masks.may_exist(rewriter.paths)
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
    mask = call.arguments.get("mask")
    mask = keras_compat.mask_of(call.input) if mask is None else mask
    return mask is None or not masks.is_ambiguous_for(call.operation)


def convert_as_0_1(model: keras.Model) -> keras.Model:
    """A copy of `model` with the layers that version 0.1's `convert` gave it.

    A `.weights.h5` file finds its layers by class and position, and that version made each norm a
    `MovingStatsNormalization` and removed the ReLU after it, which moves other layers.

    Args:
        model: The built Functional or Sequential model that was converted then.

    Returns:
        A new, uncompiled model for `load_weights`.

    Example:

    >>> layers = [keras.Input((3,)), keras.layers.BatchNormalization(), keras.layers.ReLU()]
    >>> [type(layer).__name__ for layer in convert_as_0_1(keras.Sequential(layers)).layers]
    ['MovingStatsNormalization']
    """
    rewriter = Rewriter(model, "convert_as_0_1")
    relus = _fusable_relus(rewriter)
    for norm, calls in rewriter.calls_of.items():
        if type(norm) not in NORMS or not all(map(_takes_mask, calls)):
            continue
        fuse = activation_of(norm) is None and all(call in relus for call in calls)
        changes = {"activation": "relu"} if fuse else {}
        layer = copying.from_config(norm, MovingStatsNormalization, **changes)
        layer.autocast = False  # As our layer has it, and the stock one does not.
        layer.build(calls[0].input.shape)
        for weight, source in zip(layer.weights, norm.weights, strict=True):
            copying.assign(weight, source)
        rewriter.plan |= dict.fromkeys(calls, Replacement([layer]))
        rewriter.plan |= {relus[call]: Replacement() for call in calls if fuse}
    return rewriter.build()

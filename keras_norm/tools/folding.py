"""`fold`."""

import numbers

import keras
import numpy as np

from keras_norm import arguments
from keras_norm.layers import MovingStatsNormalization, ScaleShift
from keras_norm.models.graph import Call
from keras_norm.models.layers import NORMS, activation_of, is_frozen, subclass_note
from keras_norm.tools import affine, copying, linear, masks
from keras_norm.tools.affine import Affine
from keras_norm.tools.linear import Linear
from keras_norm.tools.rewriter import Replacement, Rewriter
from keras_norm.tools.tables import table

_FOLDABLE = (*NORMS, ScaleShift)


class _Folder:
    """Plans each call of a norm or `ScaleShift`, in the order in which they run."""

    def __init__(self, model: keras.Model) -> None:
        self.rewriter = Rewriter(model, "fold")
        self._non_finite_masks = masks.may_hide_non_finite_values(self.rewriter)
        self._hosts: dict[Call, Linear] = {}  # For a merged call, the layer that took it.
        self._stand_ins: dict[keras.Layer, Replacement] = {}

    def plan(self, call: Call) -> tuple[str, str]:
        """What becomes of the call, and where it goes or why."""
        layer, shape = call.operation, call.input.shape
        if problem := self._not_affine(call):
            return "kept", problem
        is_norm = isinstance(layer, NORMS)
        step = affine.of_norm(layer, len(shape)) if is_norm else affine.of_scale_shift(call)
        if not all(np.isfinite(part).all() for part in step):
            return "kept", "its weights are not finite, or its variance is negative"
        if 0 in affine.varying(step.scale):
            return "kept", "it varies along the batch axis"
        problem = self._merge(call, step)
        if problem is None:
            return "folded", f"into '{self._hosts[call].layer.name}'"
        if not is_norm:
            return "kept", problem
        if layer not in self._stand_ins:
            activation = self._activation(layer)  # The last layer takes the norm's name.
            name = f"{layer.name}_scale_shift" if activation else layer.name
            stand_ins = affine.as_layers(step, layer, shape, name)
            if stand_ins is None:
                return "kept", f"its scale would overflow {layer.variable_dtype}"
            layers = [*stand_ins, *activation]
            layers[-1].activity_regularizer = layer.activity_regularizer
            self._stand_ins[layer] = Replacement(layers, keeps_arguments=False)
        self.rewriter.plan[call] = self._stand_ins[layer]
        return "ScaleShift", problem

    def _not_affine(self, call: Call) -> str | None:
        layer, given = call.operation, call.arguments
        if note := subclass_note(layer):
            return note
        if isinstance(layer, ScaleShift):
            operands = [given.get("scale"), given.get("shift")]
            fixed = all(v is None or isinstance(v, numbers.Real) for v in operands)
            return None if fixed else "it is given tensors at call time"
        if layer in self.rewriter.in_training and not is_frozen(layer):
            return "it gets training=True, so it uses each batch's statistics"
        if self.rewriter.steers_later_calls(call):
            return "its `training` argument also reaches the layers after it"
        if any(other.arguments.get("mask") is not None for other in self.rewriter.calls_of[layer]):
            return "it is given a mask, which it passes on"
        if self._non_finite_masks and isinstance(layer, MovingStatsNormalization):
            source = call.producer and call.producer.operation
            if getattr(source, "supports_masking", True) or isinstance(source, keras.Model):
                return "it may have to clear masked values that are not finite"
        return None

    def _merge(self, call: Call, step: Affine) -> str | None:
        """Merge the call into the layer before, or say why not."""
        layer, producer = call.operation, call.producer
        if producer is None:
            return "it reads the model's input"
        if producer in self._hosts:
            host = self._hosts[producer]
        elif problem := self._not_a_host(producer.operation):
            return problem
        else:
            host = Linear(producer)
        name = host.layer.name
        if host.activation is not None:
            return f"an activation follows '{name}'"
        if not call.reads_alone:
            return f"something else reads the output of '{producer.operation.name}'"
        if host.layer.compute_dtype != layer.compute_dtype:
            return f"'{name}' computes in {host.layer.compute_dtype}"
        if isinstance(activation_of(layer), keras.Layer):
            return "its activation is a layer"
        if problem := host.absorb(step):
            return problem
        host.activation = activation_of(layer)
        host.activity_regularizer = layer.activity_regularizer
        self._hosts[call] = host
        self.rewriter.plan[call] = Replacement()
        return None

    def _not_a_host(self, layer: keras.Operation) -> str | None:
        if not isinstance(layer, linear.TYPES):
            return f"it follows '{layer.name}', which is no Dense, EinsumDense or convolution"
        if note := subclass_note(layer):
            return f"it follows '{layer.name}', and {note}"
        if len(self.rewriter.calls_of[layer]) > 1:
            return f"'{layer.name}' is shared"
        if layer.quantization_mode is not None:
            return f"'{layer.name}' is quantized"
        return f"'{layer.name}' has LoRA" if getattr(layer, "lora_enabled", False) else None

    def _activation(self, norm: keras.Layer) -> list[keras.Layer]:
        activation, name = activation_of(norm), norm.name
        if activation is None:
            return []
        if not isinstance(activation, keras.Layer):
            return [keras.layers.Activation(activation, name=name, dtype=norm.dtype_policy)]
        layer = copying.from_config(activation)
        layer.name = name
        copying.fill(activation, layer)
        return [layer]

    def build(self) -> keras.Model:
        for host in dict.fromkeys(self._hosts.values()):
            self.rewriter.plan[host.call] = Replacement([host.build()])
        return self.rewriter.build()


def fold(model: keras.Model, *, verbose: bool = True) -> keras.Model:
    """A copy of `model` for inference, with each norm or `ScaleShift` merged into the layer before.

    That layer is a Dense, an EinsumDense or any convolution. Where merging is not valid or would
    lose accuracy, a `ScaleShift` takes a norm's place. A norm that is not a fixed scale and shift,
    or is out of reach, stays.

    Args:
        model: A built Functional or Sequential model. It is not changed.
        verbose: Whether to print what became of each layer, and why.

    Returns:
        A new, uncompiled model that shares no weights with `model`.
    """
    verbose = arguments.flag("verbose", verbose)
    folder = _Folder(model)
    rewriter = folder.rewriter
    rows = [
        (rewriter.paths[call.operation], *folder.plan(call))
        for call in rewriter.calls
        if isinstance(call.operation, _FOLDABLE)
    ]
    hidden = rewriter.hidden.items()
    rows += [(rewriter.paths[k], "kept", why) for k, why in hidden if isinstance(k, _FOLDABLE)]
    folded = folder.build()
    if verbose:
        results = [result for _, result, _ in rows]
        print(table(("layer", "result", "detail"), rows))
        print(
            f"{results.count('folded')} folded, {results.count('ScaleShift')} replaced by "
            f"ScaleShift, {results.count('kept')} kept."
        )
    return folded

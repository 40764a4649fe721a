"""`fold`."""

import copy
import numbers

import keras
import numpy as np

from keras_norm import arguments
from keras_norm.layers import MovingStatsNormalization, ScaleShift
from keras_norm.layers.pass_through import PassThrough
from keras_norm.models import editing
from keras_norm.models.graph import Call
from keras_norm.models.layers import (
    NORMS,
    activation_of,
    check_model,
    is_frozen,
    layer_paths,
    policy_of,
    subclass_note,
    user_classes,
)
from keras_norm.tools import affine, fusion, linear, masks, separation
from keras_norm.tools.affine import Affine
from keras_norm.tools.cloning import Cloner
from keras_norm.tools.linear import Linear
from keras_norm.tools.rewriter import Replacement, Rewriter
from keras_norm.tools.tables import table

_FOLDABLE = (*NORMS, ScaleShift)
_IDENTITIES_AT_INFERENCE = (
    keras.layers.AlphaDropout,
    keras.layers.Dropout,  # And the spatial ones.
    keras.layers.GaussianDropout,
    keras.layers.GaussianNoise,
    keras.layers.Identity,
)


class _Folder:
    """Decides what becomes of each call of a norm or `ScaleShift`."""

    def __init__(self, model: keras.Model) -> None:
        self.rewriter = Rewriter(model, "fold", for_inference=True)
        self._non_finite_masks = masks.may_hide_non_finite_values(self.rewriter.paths)
        self._linears: dict[Call, Linear] = {}  # The calls that have taken something.
        self._before: dict[Call, Call] = {}  # For a call that is merged backward, where it went.
        self._after: dict[Call, list[Call]] = {}  # Likewise forward.
        self._stand_ins: dict[keras.Layer, Replacement] = {}

    def plan(self) -> dict[Call, tuple[str, str]]:
        """For each call its result, and where it goes or why."""
        calls = [call for call in self.rewriter.calls if isinstance(call.operation, _FOLDABLE)]
        results, left = dict.fromkeys(calls, ("", "")), []
        for call in calls:
            step = self._step(call)
            if isinstance(step, str):
                results[call] = "kept", step
            elif problem := self._merge_backward(call, step):
                left.append((call, step, problem))
        for call, step, before in reversed(left):
            if after := self._merge_forward(call, step):
                results[call] = self._stand_in(call, step, f"{before}, and {after}")
        for call, hosts in ({k: [v] for k, v in self._before.items()} | self._after).items():
            self.rewriter.plan[call] = Replacement()
            results[call] = "folded", "into " + ", ".join(f"'{h.operation.name}'" for h in hosts)
        return results

    def _step(self, call: Call) -> Affine | str:
        """What the call computes, or why that is no fixed scale and shift."""
        layer, rank = call.operation, len(call.input.shape)
        if problem := self._not_affine(call):
            return problem
        is_norm = isinstance(layer, NORMS)
        step = affine.of_norm(layer, rank) if is_norm else affine.of_scale_shift(call)
        if not all(np.isfinite(part).all() for part in step):
            return "its weights are not finite, or its variance is negative"
        return "it varies along the batch axis" if 0 in affine.varying(step.scale) else step

    def _stand_in(self, call: Call, step: Affine, problem: str) -> tuple[str, str]:
        layer = call.operation
        # A stock norm stays, so that a model of stock layers loads without this package.
        if not isinstance(layer, MovingStatsNormalization):
            return "kept", problem
        if layer not in self._stand_ins:
            activation = activation_of(layer)  # The last layer takes the norm's name.
            name = layer.name if activation is None else f"{layer.name}_scale_shift"
            stand_ins = affine.as_layers(step, layer, call.input.shape, name)
            if stand_ins is None:
                return "kept", f"its scale would overflow {layer.variable_dtype}"
            layers = list[keras.Layer](stand_ins)
            if activation is not None:
                policy = policy_of(layer)
                layers.append(keras.layers.Activation(activation, name=layer.name, dtype=policy))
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
            if "int" in call.outputs[0].dtype:
                return "it computes with integers"
            return None if fixed else "it is given tensors at call time"
        if given.get("residual") is not None or isinstance(activation_of(layer), keras.Layer):
            return "it has a residual or an activation layer, and has a mask or is called from code"
        if layer in self.rewriter.in_training and not is_frozen(layer):
            return "it gets training=True, so it uses each batch's statistics"
        if self.rewriter.steers_later_calls(call):
            return "its `training` argument also reaches the layers after it"
        if any(masks.is_given_to(other.node) for other in self.rewriter.calls_of[layer]):
            return "it is given a mask, which it passes on"
        if self._non_finite_masks and isinstance(layer, MovingStatsNormalization):
            source = call.producer and call.producer.operation
            if getattr(source, "supports_masking", True) or isinstance(source, keras.Model):
                return "it may have to clear masked values that are not finite"
        return None

    def _passes_through(self, call: Call, dtype: str) -> bool:
        """Whether the call returns its input during `predict`, as dropout does."""
        layer = call.operation
        if not isinstance(layer, _IDENTITIES_AT_INFERENCE) or user_classes(layer):
            return False
        is_single = isinstance(call.input, keras.KerasTensor)
        return is_single and layer not in self.rewriter.in_training and layer.compute_dtype == dtype

    def _merge_backward(self, call: Call, step: Affine) -> str | None:
        """Merge the call into the layer before, or say why not."""
        layer, activation, path = call.operation, activation_of(call.operation), [call]
        while (producer := path[-1].producer) and self._passes_through(
            producer, layer.compute_dtype
        ):
            path.append(producer)
        if producer is None:
            return "it reads the model's input"
        host = self._host(self._before.get(producer, producer), layer)
        if isinstance(host, str):
            return f"it follows {host}"
        if host.activation is not None:
            return f"an activation follows '{host.layer.name}'"
        if not all(one.reads_alone for one in path):
            return f"something else reads the output of '{producer.operation.name}'"
        if problem := host.absorb(step):
            return problem
        host.activation, host.activity_regularizer = activation, layer.activity_regularizer
        self._linears[host.call], self._before[call] = host, host.call
        return None

    def _merge_forward(self, call: Call, step: Affine) -> str | None:
        """Merge the call into all the layers that read it, or into none, and say why not."""
        layer, hosts, sources = call.operation, [], [call]
        if activation_of(layer) is not None:
            return "it has an activation"
        if "float" not in call.input.dtype:  # Keras casts only floats for the next layer.
            return f"it also casts from {call.input.dtype}"
        for source in sources:
            if (readers := source.consumers) is None:
                return "its result is an output, or is regularized"
            for reader in readers:
                if reader in self._after or self._passes_through(reader, layer.compute_dtype):
                    sources.append(reader)
                    continue
                host = self._host(reader, layer)
                if isinstance(host, str):
                    return f"it feeds {host}"
                if problem := host.absorb_before(step):
                    return problem
                hosts.append(host)
        self._linears |= {host.call: host for host in hosts}
        self._after[call] = [host.call for host in hosts]
        return None

    def _host(self, call: Call, norm: keras.Layer) -> Linear | str:
        """The weights of `call` so far, to try a merge on, or why it can take none."""
        if problem := self._not_a_host(call.operation, norm.compute_dtype):
            return f"'{call.operation.name}', {problem}"
        return copy.copy(self._linears[call]) if call in self._linears else Linear(call)

    def _not_a_host(self, layer: keras.Operation, dtype: str) -> str | None:
        if not isinstance(layer, linear.TYPES):
            return "which is no Dense, EinsumDense or convolution"
        if note := subclass_note(layer, "__init__", "build") or self.rewriter.hidden.get(layer):
            return f"and {note}"
        if layer.compute_dtype != dtype:
            return f"which computes in {layer.compute_dtype}"
        if len(self.rewriter.calls_of[layer]) > 1:
            return "which is shared"
        if layer.quantization_mode is not None:
            return "which is quantized"
        return "which has LoRA" if getattr(layer, "lora_enabled", False) else None

    def build(self) -> keras.Model:
        for host in self._linears.values():
            self.rewriter.plan[host.call] = Replacement([host.build()])
        return self.rewriter.build()


def _separated(model: keras.Model) -> keras.Model:
    """`model`, or a copy of it without what cannot move into a host: adds and pass-throughs."""
    if not any(map(separation.is_fused, layer_paths(model))):
        return model
    model = Cloner()(model)
    editor, paths = editing.Editor(editing.models_in(model)), layer_paths(model)
    whole = {*fusion.called_from_code(paths), *separation.masked_alone(model)}

    def is_split(call: Call) -> bool:
        followed = any(isinstance(c.operation, PassThrough) for c in call.consumers or ())
        is_layer = isinstance(activation_of(call.operation), keras.Layer)
        return followed or is_layer or call.arguments.get("residual") is not None

    norms = [n for n in paths if isinstance(n, MovingStatsNormalization) and n not in whole]
    norms = [n for n in norms if any(map(is_split, editor.calls_of.get(n, ())))]
    separation.separate(editor, [norm for norm in norms if not subclass_note(norm)], paths)
    return model


def fold(model: keras.Model, *, verbose: bool = True) -> keras.Model:
    """A copy of `model` for inference, with each norm or `ScaleShift` merged into a neighbour.

    That layer is a Dense, an EinsumDense or any convolution, before it or else after it, with or
    without dropout between. Where merging is not exact, a stock norm stays, and a `ScaleShift`
    takes the place of one of ours. A norm that is no fixed scale and shift, or is out of reach,
    stays too.

    Args:
        model: A built Functional or Sequential model, or a KerasHub task. It is not changed.
        verbose: Whether to print what became of each layer, and why.

    Returns:
        A new, uncompiled model that shares no weights with `model`.

    Example:

    >>> layers = [keras.Input((3,)), keras.layers.Dense(2), keras.layers.BatchNormalization()]
    >>> len(fold(keras.Sequential(layers), verbose=False).layers)
    1
    """
    check_model(model)
    verbose = arguments.flag("verbose", verbose)
    editing.finish_steps(editing.models_in(model))
    folder = _Folder(_separated(model))
    rewriter = folder.rewriter
    rows = [(rewriter.paths[call.operation], *result) for call, result in folder.plan().items()]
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

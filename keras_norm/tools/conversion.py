"""`convert` and `revert`."""

import gc
import warnings
from collections.abc import Iterable
from typing import Any

import keras

from keras_norm import arguments
from keras_norm.layers import MovingStatsNormalization, swapping
from keras_norm.layers.pass_through import PassThrough
from keras_norm.models import editing
from keras_norm.models.layers import NORMS, check_model, chosen, layer_paths
from keras_norm.tools import fusion, masks, separation
from keras_norm.tools.cloning import Cloner


def _listed(problems: dict[keras.Layer, str], paths: dict[keras.Layer, str]) -> str:
    return "".join(f"\n- '{paths[layer]}': {problem}" for layer, problem in problems.items())


def _models(model: keras.Model, inplace: bool, edits_graphs: bool) -> list[keras.Model]:
    """The models that a change to the layers of `model` reaches."""
    if not inplace:
        return editing.models_in(model)
    if edits_graphs:
        gc.collect()  # A model that was thrown away must not stand in the way.
    return editing.models_sharing(model)


def _why_not_converted(norm: keras.Layer) -> str | None:
    if isinstance(norm, MovingStatsNormalization):
        return None
    if type(norm) is not keras.layers.BatchNormalization:
        return f"its class, {type(norm).__name__}, is a subclass"
    if masks.is_given(norm) and masks.is_ambiguous_for(norm):
        return "its `mask` fits both its leading axes and its reduced axes"
    return None


def convert(
    model: keras.Model,
    *,
    inplace: bool = False,
    fuse: bool = False,
    layers: keras.Layer | str | Iterable[keras.Layer | str] | None = None,
    **options: Any,
) -> keras.Model:
    """Turn every stock `BatchNormalization` of any model into `keras_norm.BatchNormalization`.

    The model keeps its class, attributes, layers, names, weights and optimizer state. A warning
    names any stock norm that stays, such as a subclass. After an error, nothing has changed.

    Args:
        model: A built model or layer.
        inplace: Whether to change `model` itself, keeping its variables, and not a copy.
        fuse: Whether norms also take over the add and the activation that follow them in a graph.
            A pass-through layer keeps each old name.
        layers: The norms to convert, or layers that hold them: objects, names or paths.
        **options: Arguments of the layer, such as `synchronized=True`. They are set on each norm,
            those that were ours already included.

    Returns:
        The converted model. Unless `inplace` is set, it shares no weights with `model`.

    Example:

    >>> model = keras.Sequential([keras.Input((3,)), keras.layers.BatchNormalization()])
    >>> convert(model, momentum=0.9).layers[0].momentum
    0.9
    """
    check_model(model)
    inplace, fuse = arguments.flag("inplace", inplace), arguments.flag("fuse", fuse)
    paths = layer_paths(model)
    norms = chosen(model, layers, (layer for layer in paths if isinstance(layer, NORMS)))
    left = {norm: why for norm in norms if (why := _why_not_converted(norm))}
    norms = [norm for norm in norms if norm not in left]
    for norm in norms or [keras.layers.BatchNormalization(name="norm")]:
        swapping.check_options(norm, **options)
    if left:  # First, as a warning may be an error.
        warnings.warn(f"`convert` leaves these layers stock:{_listed(left, paths)}", stacklevel=2)
    editing.finish_steps(editing.models_in(model))
    with editing.scope(model):
        if not inplace:
            clone = Cloner()
            model, norms = clone(model), clone(norms)
        models = _models(model, inplace, fuse)
        editing.finish_steps(models)
        before = {id(weight): weight for norm in norms for weight in norm.weights}
        for norm in norms:
            swapping.to_ours(norm, **options)
        new = [weight for norm in norms for weight in norm.weights if id(weight) not in before]
        editing.register_weights([model, *models], new)
        if fuse:
            fusion.fuse(editing.Editor(models), norms)
    editing.forget_steps(models)
    return model


def _why_not_reverted(layer: keras.Layer) -> str | None:
    ours = [cls for cls in type(layer).__mro__ if cls.__module__.partition(".")[0] == "keras_norm"]
    if not ours:
        return None
    if not isinstance(layer, (MovingStatsNormalization, PassThrough)):
        return f"Keras has no layer like {ours[0].__name__}"
    if type(layer) is not ours[0]:
        return f"its class, {type(layer).__name__}, is a subclass of {ours[0].__name__}"
    return None if isinstance(layer, PassThrough) else swapping.why_not_stock(layer)


def revert(model: keras.Model, *, inplace: bool = False) -> keras.Model:
    """Turn a model back into stock layers, which train on and load without keras_norm.

    A norm's residual and activation become layers again: those that `convert` fused, or new ones.

    Args:
        model: A built model or layer.
        inplace: Whether to change `model` itself, keeping its variables, and not a copy.

    Returns:
        The model of stock layers, with the class, attributes and optimizer state of `model`.

    Raises:
        ValueError: Naming each layer that stock layers cannot express. Nothing has changed then.

    Example:

    >>> model = keras.Sequential([keras.Input((3,)), MovingStatsNormalization(activation="relu")])
    >>> [type(layer).__name__ for layer in revert(model).layers]
    ['BatchNormalization', 'Activation']
    """
    check_model(model)
    inplace = arguments.flag("inplace", inplace)
    paths = layer_paths(model)
    norms = [layer for layer in paths if isinstance(layer, MovingStatsNormalization)]
    edits_graphs = any(map(separation.is_fused, paths))
    models = _models(model, inplace, edits_graphs)
    editing.finish_steps(models)
    problems = separation.obstacles(model, models)
    problems |= {layer: why for layer in paths if (why := _why_not_reverted(layer))}
    if problems:
        raise ValueError(
            "`revert` cannot express these with stock layers. Change or replace them first:"
            + _listed(problems, paths)
        )
    with editing.scope(model):
        if not inplace:
            clone = Cloner()
            model, norms = clone(model), clone(norms)
            models = editing.models_in(model)
        if edits_graphs:
            separation.separate(editing.Editor(models), norms, layer_paths(model))
        for norm in norms:
            swapping.to_stock(norm)
    editing.forget_steps(models)
    return model

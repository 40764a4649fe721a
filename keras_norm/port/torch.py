"""PyTorch's conventions."""

from collections.abc import Sequence
from typing import Any

import keras

from keras_norm import arguments
from keras_norm.layers import MovingStatsNormalization
from keras_norm.port import building
from keras_norm.port.layers import BatchStatisticsNormalization
from keras_norm.port.layout import Layout

_RANKS = {
    "BatchNorm1d": (2, 3),
    "BatchNorm2d": (4,),
    "BatchNorm3d": (5,),
    "SyncBatchNorm": (),
    "LocalResponseNorm": (),
}
_WEIGHTS = {
    "gamma": "weight",
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}


def from_torch(
    module: Any,
    *,
    axis: int = -1,
    input_shape: Sequence[int | None] | None = None,
    **options: Any,
) -> keras.Layer:
    """A layer that matches a PyTorch module in training and in inference, on any backend.

    The weights are copied. The mode is not: Keras's `training` argument selects it at each call.

    Args:
        module: A `BatchNorm1d`, `BatchNorm2d`, `BatchNorm3d`, `SyncBatchNorm` or
            `LocalResponseNorm`.
        axis: The channels' axis in the Keras input: -1 for channels last, 1 for PyTorch's layout.
        input_shape: The Keras input's shape, batch included. Without it, a module that takes
            several ranks gives a layer whose weights appear at its first call.
        **options: For the layer, such as `name`, `dtype` and `activation`.
    """
    kind = _kind(module)
    layout = Layout(axis, input_shape, _RANKS[kind])
    if kind == "LocalResponseNorm":
        constants = module.size, module.alpha, module.beta, module.k
        return building.averaging_lrn(*constants, longer_before=True, axis=layout.axis, **options)
    found = {ours: t for ours, name in _WEIGHTS.items() if (t := getattr(module, name)) is not None}
    if any(tensor.is_meta for tensor in found.values()):
        raise arguments.invalid("module", module, "off the meta device: load its weights first")
    if getattr(module, "process_group", None) is not None:
        raise ValueError(
            "The module synchronizes within its `process_group`, but the layer would over all "
            "processes. Set `module.process_group = None` to accept that."
        )
    dtype = next((str(tensor.dtype).removeprefix("torch.") for tensor in found.values()), "float32")
    frozen = [name for name in ("gamma", "beta") if name in found and not found[name].requires_grad]
    options = {
        "epsilon": module.eps,
        "scale": "gamma" in found,
        "center": "beta" in found,
        "synchronized": kind == "SyncBatchNorm",
        "frozen_weights": frozen,
        **building.dtype_option(dtype, options),
        **options,
    }
    weights = {name: tensor.detach().cpu().double().numpy() for name, tensor in found.items()}
    if "moving_mean" in found:
        options = {"warmup": False, "unbiased_moving_variance": True, **_rule(module), **options}
        return building.with_weights(MovingStatsNormalization, layout, weights, options)
    if not weights:
        return BatchStatisticsNormalization(layout.axis, **options)
    return building.with_weights(BatchStatisticsNormalization, layout, weights, options)


def _rule(module: Any) -> dict[str, float]:
    if not module.track_running_stats:  # Turned off later: the buffers are read, but never updated.
        return {"momentum": 1.0}
    if module.momentum is None:
        return {"momentum": 1.0, "averaged_batches": float(module.num_batches_tracked)}
    return {"momentum": 1 - arguments.fraction("module.momentum", module.momentum)}


def _kind(module: Any) -> str:
    """The name of the PyTorch class whose behaviour `module` has."""
    from torch import nn

    name = type(module).__name__
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):
        raise ValueError(f"The {name} is not initialized. Call it once on an input, then port it.")
    kind = next((kind for kind in _RANKS if isinstance(module, getattr(nn, kind))), None)
    if kind is None:
        raise TypeError(
            f"Argument `module` must be one of torch.nn's {', '.join(_RANKS)}. Port a network one "
            f"module at a time. Received: an instance of {name}"
        )
    for method in ("forward", "__call__", "train"):
        own = getattr(module, method)
        if getattr(own, "__func__", own) is not getattr(getattr(nn, kind), method):
            raise ValueError(
                f"The {name} has its own `{method}`, so it may compute something other than "
                f"{kind}. Load its state_dict into a plain torch.nn.{kind}, port that, and add "
                'the rest in Keras: for example, from_torch(plain, activation="relu").'
            )
    if module._forward_hooks or module._forward_pre_hooks or hasattr(module, "parametrizations"):
        raise ValueError(
            f"The {name} has forward hooks or parametrizations, which cannot be ported. Remove "
            "them first: see `handle.remove`, `prune.remove` and `remove_parametrizations`."
        )
    return kind

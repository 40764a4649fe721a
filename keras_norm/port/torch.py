"""PyTorch's conventions."""

import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_norm import arguments
from keras_norm.layers import MovingStatsNormalization
from keras_norm.port import building
from keras_norm.port.layers import BatchStatisticsNormalization
from keras_norm.port.source_axes import SourceAxes

if TYPE_CHECKING:
    from torch.nn import Module

# The classes of torch.nn, with the ranks that each takes if not all.
_RANKS = {
    "BatchNorm1d": (2, 3),
    "BatchNorm2d": (4,),
    "BatchNorm3d": (5,),
    "SyncBatchNorm": (),
    "InstanceNorm1d": (3,),
    "InstanceNorm2d": (4,),
    "InstanceNorm3d": (5,),
    "LocalResponseNorm": (),
}
# Those of timm and torchvision, which are known by name and then checked by what they compute.
_WITH_ACTIVATION = ("BatchNormAct2d", "SyncBatchNormAct")
_FROZEN = ("FrozenBatchNorm2d", "FrozenBatchNormAct2d")
_ACTIVATIONS = {
    "Identity": "linear",
    "ReLU": "relu",
    "ReLU6": "relu6",
    **dict.fromkeys(("SiLU", "Swish", "SwishMe"), "silu"),
    **dict.fromkeys(("Hardswish", "HardSwish", "HardSwishMe"), "hard_silu"),
    **dict.fromkeys(("Hardsigmoid", "HardSigmoid", "HardSigmoidMe"), "hard_sigmoid"),
    **dict.fromkeys(("Mish", "MishMe"), "mish"),
    **{name: name.lower() for name in ("GELU", "ELU", "CELU", "SELU", "Sigmoid", "Tanh")},
}
_WEIGHTS = {
    "gamma": "weight",
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}


def from_torch(
    module: "Module",
    *,
    axis: int = -1,
    input_shape: Sequence[int | None] | None = None,
    **options: Any,
) -> keras.Layer:
    """A layer that matches a PyTorch module in training and in inference, on any backend.

    The weights are copied. The mode is not: Keras's `training` argument selects it at each call.

    Args:
        module: A `BatchNorm1d`, `BatchNorm2d`, `BatchNorm3d`, `SyncBatchNorm`, `LocalResponseNorm`,
            or an `InstanceNorm` with running statistics. Or timm's `BatchNormAct2d`,
            `SyncBatchNormAct` or `FrozenBatchNormAct2d`, or torchvision's `FrozenBatchNorm2d`.
        axis: The channels' axis in the Keras input: -1 for channels last, 1 for PyTorch's layout.
        input_shape: The Keras input's shape, batch included. Without it, a module that takes
            several ranks gives a layer whose weights appear at its first call.
        **options: For the layer, such as `name`, `dtype` and `activation`.

    Returns:
        A `MovingStatsNormalization`, `BatchStatisticsNormalization` or `CrossMapNormalization`.

    Example:

    >>> import torch
    >>> from_torch(torch.nn.BatchNorm2d(3, momentum=0.25)).momentum
    0.75
    """
    kind, variant = _kind(module)
    places = SourceAxes(axis, input_shape, _RANKS[kind])
    if kind == "LocalResponseNorm":
        constants = module.size, module.alpha, module.beta, module.k
        return building.averaging_lrn(*constants, longer_before=True, axis=places.axis, **options)
    found = {ours: t for ours, name in _WEIGHTS.items() if (t := getattr(module, name)) is not None}
    if any(tensor.is_meta for tensor in found.values()):
        raise arguments.invalid("module", module, "off the meta device: load its weights first")
    if getattr(module, "process_group", None) is not None:
        raise ValueError(
            "The module synchronizes within its `process_group`, but the layer would over all "
            "processes. Set `module.process_group = None` to accept that."
        )
    if variant:
        _check_computation(module, variant, len(next(iter(found.values()), [0])))
    if variant and hasattr(module, "act") and "activation" not in options:
        options["activation"] = _activation(module.act, options.get("dtype"))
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
    if "moving_mean" in found or kind.startswith("Instance"):
        rule = {"freeze_statistics": True} if variant in _FROZEN else _rule(module, kind)
        options = {"warmup": False, "unbiased_moving_variance": True, **rule, **options}
        return building.with_weights(MovingStatsNormalization, places, weights, options)
    if not weights:
        return BatchStatisticsNormalization(places.axis, **options)
    return building.with_weights(BatchStatisticsNormalization, places, weights, options)


def _rule(module: "Module", kind: str) -> dict[str, float]:
    """The options that make the statistics move as the module's do."""
    per_example = kind.startswith("Instance")
    if per_example and not module.track_running_stats:
        raise ValueError(
            f"The {kind} has no running statistics, so it is no batch norm. Use "
            "`keras.layers.GroupNormalization(groups=-1)`, with its weight and bias."
        )
    if not module.track_running_stats:  # Turned off later: the buffers are read, but never updated.
        return {"momentum": 1.0}
    if module.momentum is None and not per_example:
        return {"momentum": 1.0, "averaged_batches": float(module.num_batches_tracked)}
    momentum = 1 - arguments.fraction("module.momentum", module.momentum or 0)
    return {"momentum": momentum, **({"virtual_batch_size": 1} if per_example else {})}


def _activation(act: "Module", dtype: Any) -> str | keras.Layer:
    """Keras's equivalent of the activation module `act`, which its values must confirm."""
    import torch

    name, x = type(act).__name__, np.linspace(-30, 30, 241, dtype="float32")
    found = _ACTIVATIONS.get(name)
    function: Callable[..., Any] = keras.activations.get(found)
    if name == "LeakyReLU":
        found = keras.layers.LeakyReLU(act.negative_slope, dtype=dtype)
        function = keras.layers.LeakyReLU(act.negative_slope, dtype="float32")
    if found is None or not np.allclose(
        keras.ops.convert_to_numpy(function(x)), act(torch.tensor(x)).numpy(), 1e-5, 1e-5
    ):
        raise ValueError(
            f"The module's activation, {act}, has no equivalent that is known here. Pass one as "
            "`activation`, or pass None and apply it afterwards."
        )
    return found


def _check_computation(module: "Module", name: str, channels: int) -> None:
    """Refuse a class with a known name that does more than normalize and apply its `act`."""
    import torch

    drop = getattr(module, "drop", None)
    drops = not (drop is None or type(drop) is torch.nn.Identity or getattr(drop, "p", None) == 0)
    twin, generator = copy.deepcopy(module).cpu().double(), torch.Generator().manual_seed(0)
    x = 10 * torch.randn(4, channels, 2, 2, generator=generator, dtype=torch.float64)
    # A synchronized module trains only on an accelerator.
    modes = (False,) if isinstance(module, torch.nn.SyncBatchNorm) else (False, True)

    def matches(training: bool) -> bool:
        weight, bias, mean, variance = (getattr(twin, key) for key in _WEIGHTS.values())
        stored = (mean, variance) if name in _FROZEN or not training else (None, None)
        y = torch.nn.functional.batch_norm(x, *stored, weight, bias, stored[0] is None, 0, twin.eps)
        y = twin.act(y) if hasattr(twin, "act") else y
        return torch.allclose(twin.train(training)(x.clone()), y, equal_nan=True)

    if drops or not all(map(matches, modes)):
        raise ValueError(
            f"The {name} does more than normalize and apply its activation. If it has dropout, set "
            "`module.drop = torch.nn.Identity()`, port it, and add the dropout in Keras."
        )


def _kind(module: "Module") -> tuple[str, str | None]:
    """The class of torch.nn that `module` behaves as, and that of timm or torchvision if any."""
    from torch import nn

    name = type(module).__name__
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):
        raise ValueError(f"The {name} is not initialized. Call it once on an input, then port it.")
    kind = next((kind for kind in _RANKS if isinstance(module, getattr(nn, kind))), None)
    names = _WITH_ACTIVATION if kind else _FROZEN
    variant = next((cls for cls in type(module).__mro__ if cls.__name__ in names), None)
    if kind is None and not (variant and hasattr(module, "eps")):
        known = ", ".join([*_RANKS, *_WITH_ACTIVATION, *_FROZEN])
        raise TypeError(
            f"Argument `module` must be one of {known}. Port a network one module at a time. "
            f"Received: an instance of {name}"
        )
    kind = kind or "BatchNorm2d"
    for method in ("forward", "__call__", "train"):
        own, base = getattr(module, method), variant if method == "forward" else None
        if getattr(own, "__func__", own) is not getattr(base or getattr(nn, kind), method):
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
    return kind, variant.__name__ if variant else None

"""The names that JAX does not publish. `test_compat.py` checks each."""

import sys
from collections.abc import Hashable
from typing import Any

from jax._src import core

from keras_norm import stack


def named_axes() -> dict[Hashable, int]:
    """The size of each axis that an enclosing `vmap`, `pmap` or `shard_map` has named."""
    sizes = core.get_axis_env().axis_sizes
    return {name: size for name, size in sizes.items() if isinstance(name, (str, int, tuple))}


def lowering_platforms(context: Any) -> tuple[str, ...]:
    return tuple(context.module_context.platforms)


def lowers_for_one_device(context: Any) -> bool:
    return getattr(context.module_context.axis_context, "num_devices", None) == 1


def lowers_for_export(context: Any) -> bool:
    return bool(context.module_context.lowering_parameters.for_export)


def is_converting_to_onnx() -> bool:
    return "jax2onnx" in sys.modules and stack.is_within(
        lambda frame: frame.f_globals.get("__name__", "").startswith("jax2onnx.")
    )

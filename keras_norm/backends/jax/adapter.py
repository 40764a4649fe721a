"""JAX: the choice between our primitive and the definition, and collectives over named axes."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from keras_norm import arguments
from keras_norm.backends import select
from keras_norm.backends.base import Backend, Replicas, request_for
from keras_norm.backends.jax import compat, primitive
from keras_norm.maths import Tensor, Tensors, moving_average
from keras_norm.maths.operations import PER_FEATURE, Operation, Step, for_export
from keras_norm.maths.statistics import Statistics

_updated = jax.jit(moving_average.updated)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(step: Step, implementation: str, *inputs: Tensor) -> list[Tensor]:
    # The primitive's types say nothing of meshes.
    on_a_mesh = not all(jax.typeof(tensor).sharding.mesh.empty for tensor in inputs)
    if on_a_mesh or implementation in ("portable", "triton", "native"):
        reason = "the arrays lie on a mesh" if on_a_mesh else None
        select.choose(implementation, request_for(step, inputs, why_plain=reason))
        return step.by_formula(*inputs)
    return primitive.bind(step, implementation, *inputs)  # The device is known only at lowering.


def _pooled_axes(synchronized: arguments.Synchronized) -> tuple[Hashable, ...]:
    """Under `jit` a sharded batch is one array. Only a named axis shows its parts."""
    sizes = compat.named_axes() if synchronized else {}
    if isinstance(synchronized, bool) or not sizes:
        names = tuple(name for name, size in sizes.items() if size > 1)
        if len(names) > 1:
            requirement = f"the names of those among the axes {names} that divide the batch"
            raise arguments.invalid("synchronized", synchronized, requirement)
        return names
    names = (synchronized,) if isinstance(synchronized, str) else synchronized
    if not set(names) <= set(sizes):
        requirement = f"among the names of the enclosing axes, {tuple(sizes)}"
        raise arguments.invalid("synchronized", synchronized, requirement)
    return names


def _constants(inputs: Tensors) -> dict[str, np.ndarray] | None:
    vectors = {name: inputs[name] for name in PER_FEATURE if name in inputs}
    traced = any(isinstance(vector, jax.core.Tracer) for vector in vectors.values())
    return None if traced else {name: np.asarray(vector) for name, vector in vectors.items()}


def _is_exported(x: Tensor) -> bool:
    """Symbolic lengths come from an export, and jax2onnx knows only JAX's own primitives."""
    return not all(isinstance(n, int) for n in x.shape) or compat.is_converting_to_onnx()


class Adapter(Backend):
    heeds_readers = True

    def run(self, operation: Operation, inputs: Tensors, implementation: str) -> Tensors:
        step, tensors = Step(operation, tuple(inputs)), list(inputs.values())
        if not isinstance(inputs["x"], jax.core.Tracer):  # An eager call is fused with nothing.
            step = step._replace(reader="opaque")
        if _is_exported(inputs["x"]):
            select.choose(implementation, request_for(step, tensors, why_plain="it is exported"))
            results = for_export(step, _constants(inputs)).by_formula(*tensors)
        else:
            results = _run(step, implementation, *tensors)
        return dict(zip(operation.results, results, strict=True))

    def run_and_update(
        self, step: Step, inputs: Tensors, state: Tensors, implementation: str
    ) -> tuple[Tensor, Tensors]:
        # The rate is compiled into a step, and eager calls may each have another.
        if not isinstance(state["moving_mean"], jax.core.Tracer) or _is_exported(inputs["x"]):
            return super().run_and_update(step, inputs, state, implementation)
        step = step._replace(returns_state=True)
        results = _run(step, implementation, *inputs.values(), *state.values())
        return results[0], step.next_state(results)

    def updated(self, statistics: Statistics, state: Tensors, rule: moving_average.Rule) -> Tensors:
        return _updated(statistics, state, rule)  # type: ignore[no-any-return]

    def replicas(self, synchronized: arguments.Synchronized, x: Tensor) -> Replicas | None:
        if not (names := _pooled_axes(synchronized)):
            return None
        total = functools.partial(jax.lax.psum, axis_name=names)
        return Replicas(jax.lax.axis_size(names), jax.lax.axis_index(names), total)

    def filled(self, like: Tensor, value: float, dtype: str) -> Tensor:
        return np.full(like.shape, value, dtype)  # A constant, even while tracing.

    def is_dense(self, x: Tensor) -> bool:
        return not hasattr(x, "todense")

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return jax.jit(function)

    def gradients(self, function: Callable[..., Tensor], *args: Any) -> tuple[Any, ...]:
        return tuple(jax.grad(function, tuple(range(len(args))))(*args))

"""JAX: a primitive that becomes a kernel where one can run, and the portable form elsewhere.

A foreign function cannot be differentiated, batched, partitioned or exported, and `custom_vjp`
forbids forward mode. A primitive has a rule for each of these.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from keras_norm import stack
from keras_norm.backends.base import Backend, Replicas
from keras_norm.backends.operations import Operation, Step, Update, kernels, once
from keras_norm.maths import Tensor, working_dtype

_primitive = Primitive("keras_norm")
_primitive.multiple_results = True


@dataclass(frozen=True)
class _Tangent(Step):
    """The derivative, from `(*tangents, *saved, *inputs)`. Its transpose is the backward step."""

    def inputs(self, args: Sequence[Tensor]) -> Sequence[Tensor]:
        return args[self.operation.differentiable + self.operation.saved :]

    def outputs(self, args: Sequence[Tensor], working_dtype: Any) -> list[tuple[Any, Any]]:
        return super().outputs(args, working_dtype)[:1]

    def portable(self, *args: Tensor) -> tuple[Tensor, ...]:
        function, primals = _of_differentiable(self.operation, self.inputs(args))
        return (jax.jvp(function, primals, args[: len(primals)])[1],)


def _of_differentiable(operation: Operation, inputs: Sequence[Tensor]) -> tuple[Any, Any]:
    """The result as a function of the differentiable inputs alone, and those inputs."""
    n = operation.differentiable
    return lambda *primals: operation.forward(*primals, *inputs[n:])[0], tuple(inputs[:n])


def _differentiable_form(step: Step, *args: Tensor) -> tuple[Tensor, ...]:
    """The step without its saved values, whose dependence on x autodiff would not see."""
    if not step.is_backward:
        return step.portable(*args)
    function, primals = _of_differentiable(step.operation, step.inputs(args))
    return jax.vjp(function, *primals)[1](args[0])


def _output_types(*args: Any, step: Step) -> list[Any]:
    outputs = step.outputs(args, np.dtype(working_dtype(args[0].dtype.name)))
    return [jax.core.ShapedArray(shape, dtype) for shape, dtype in outputs]


def _jvp(primals: Any, tangents: Any, *, step: Step) -> tuple[Any, Any]:
    operation = step.operation
    if (
        operation.elementwise
        and step == Step(operation)
        and all(type(t) is ad.Zero for t in tangents[1:])
    ):
        # With frozen weights the derivative is one product, which XLA can fuse.
        return jax.jvp(lambda x: step.portable(x, *primals[1:]), primals[:1], tangents[:1])
    tangents = [ad.instantiate_zeros(tangent) for tangent in tangents]
    if step != Step(operation) or not operation.differentiable:
        return jax.jvp(functools.partial(_differentiable_form, step), list(primals), tangents)
    y, *saved = _primitive.bind(*primals, step=step)
    tangents = tangents[: operation.differentiable]
    (dy,) = _primitive.bind(*tangents, *saved, *primals, step=_Tangent(operation))
    return [y, *saved], [dy, *(ad.Zero(jax.typeof(value)) for value in saved)]


def _transpose(cotangents: Any, *args: Any, step: Step) -> list[Any]:
    operation = step.operation
    linear = 1 if step.is_backward else operation.differentiable
    transposed = _Tangent(operation) if step.is_backward else Step(operation, is_backward=True)
    results = _primitive.bind(
        *map(ad.instantiate_zeros, cotangents), *args[linear:], step=transposed
    )
    return [results[i] if ad.is_undefined_primal(arg) else None for i, arg in enumerate(args)]


def _batch(args: Any, axes: Any, *, step: Step) -> tuple[Any, Any]:
    outputs = jax.vmap(functools.partial(_differentiable_form, step), tuple(axes))(*args)
    return outputs, [0] * len(outputs)


def _portable(*args: Tensor, step: Step) -> tuple[Tensor, ...]:
    return step.portable(*args)


@once
def _target() -> str:
    bridge = kernels("xla_bridge")
    jax.ffi.register_ffi_target(bridge.TARGET, jax.ffi.pycapsule(bridge.handler()), "cpu")
    return str(bridge.TARGET)


def _kernel(*args: Tensor, step: Step) -> Any:
    settings = step.kernel_settings([t.dtype.name for t in args])
    return jax.ffi.ffi_call(_target(), _output_types(*args, step=step))(*args, settings=settings)


def _lower(context: Any, *args: Any, step: Step) -> Any:
    module, inputs = context.module_context, step.inputs(context.avals_in)
    on_this_host = (
        tuple(module.platforms) == ("cpu",)
        and getattr(module.axis_context, "num_devices", None) == 1
        and not module.lowering_parameters.for_export
    )
    use_kernel = (
        on_this_host
        and not isinstance(step, _Tangent)
        and (step.is_backward or not step.operation.elementwise)  # XLA fuses it with neighbours.
        and step.operation.has_kernel([t.shape for t in inputs], [t.dtype.name for t in inputs])
    )
    return mlir.lower_fun(_kernel if use_kernel else _portable)(context, *args, step=step)


_primitive.def_impl(_portable)
_primitive.def_abstract_eval(_output_types)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, _lower)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(operation: Operation, as_primitive: bool, *inputs: Tensor) -> tuple[Tensor, ...]:
    if as_primitive:
        return tuple(_primitive.bind(*inputs, step=Step(operation)))
    return operation.forward(*inputs)


def _is_converting_to_onnx() -> bool:
    """jax2onnx reads the traced program and knows only JAX's own primitives."""
    return "jax2onnx" in sys.modules and stack.is_within(
        lambda frame: frame.f_globals.get("__name__", "").startswith("jax2onnx.")
    )


class Adapter(Backend):
    def run(self, operation: Operation, *inputs: Tensor) -> tuple[Tensor, ...]:
        if not all(isinstance(n, int) for n in inputs[0].shape) or _is_converting_to_onnx():
            return operation.forward(*inputs)
        # The primitive's types say nothing of meshes.
        unsharded = all(jax.typeof(t).sharding.mesh.empty for t in inputs)
        return _run(operation, unsharded, *inputs)

    def update(self, operation: Update, batch: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        return _run(operation, False, *inputs)

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return jax.jit(function)

    def replicas(self, synchronized: bool) -> Replicas | None:
        # Under `jit` a sharded batch is one array. Only `shard_map` and `pmap` show its parts.
        names = jax.sharding.get_abstract_mesh().manual_axes if synchronized else ()
        if not names:
            return None
        total = functools.partial(jax.lax.psum, axis_name=names)
        return Replicas(jax.lax.axis_size(names), jax.lax.axis_index(names), total)

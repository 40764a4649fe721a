"""A primitive that becomes a kernel where one can run, and plain operations elsewhere.

A foreign function cannot be differentiated, batched, partitioned or exported, and `custom_vjp`
forbids forward mode. A primitive has a rule for each of these.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from keras_norm.backends import select
from keras_norm.backends.base import cpu_kernels, once, request_for
from keras_norm.backends.jax import compat
from keras_norm.maths import Tensor, working_dtype
from keras_norm.maths.operations import Normalize, Step, for_export

_primitive = Primitive("keras_norm")
_primitive.multiple_results = True


class _Tangent(Step):
    """The derivative of `y` along `dx` and the like. Its transpose is the backward step."""

    def __eq__(self, other: object) -> bool:
        return type(other) is _Tangent and super().__eq__(other)

    __hash__ = Step.__hash__

    @property
    def arguments(self) -> tuple[str, ...]:
        tangents = (f"d{name}" for name in self.differentiable)
        return (*tangents, *self.operation.results[1:], *self.inputs)

    @property
    def results(self) -> tuple[str, ...]:
        return ("dy",)

    def by_formula(self, *arguments: Tensor) -> list[Tensor]:
        function, primals = _of_differentiable(self, arguments)
        return [jax.jvp(function, primals, arguments[: len(primals)])[1]]


def bind(step: Step, implementation: str, *arguments: Tensor) -> list[Tensor]:
    return list(_primitive.bind(*arguments, step=step, implementation=implementation))


def _of_differentiable(
    step: Step, arguments: Sequence[Tensor]
) -> tuple[Callable[..., Tensor], tuple[Tensor, ...]]:
    """`y` as a function of the differentiable inputs alone, and those inputs."""
    named = dict(zip(step.arguments, arguments, strict=True))
    inputs = {name: named[name] for name in step.inputs}

    def function(*primals: Tensor) -> Tensor:
        varied = dict(zip(step.differentiable, primals, strict=True))
        return step.operation.forward(**inputs | varied)["y"]

    return function, tuple(inputs[name] for name in step.differentiable)


def _differentiable_form(step: Step, *arguments: Tensor) -> list[Tensor]:
    """The step without its saved statistics, whose dependence on x autodiff would not see."""
    if not step.is_backward:
        return step.by_formula(*arguments)
    function, primals = _of_differentiable(step, arguments)
    return list(jax.vjp(function, *primals)[1](arguments[0]))


def _result_types(*arguments: Any, step: Step, **_: str) -> list[Any]:
    named = dict(zip(step.arguments, arguments, strict=True))
    specs = step.result_specs(named, np.dtype(working_dtype(named["x"].dtype.name)))
    return [jax.core.ShapedArray(*spec) for spec in specs]


def _jvp(primals: Any, tangents: Any, *, step: Step, implementation: str) -> tuple[Any, Any]:
    is_forward = not (step.is_backward or isinstance(step, _Tangent))
    varied = {n for n, t in zip(step.arguments, tangents, strict=True) if type(t) is not ad.Zero}
    if is_forward and step.operation.elementwise and varied == {"x"} and implementation == "auto":
        # With frozen weights the derivative is one product, which XLA can fuse.
        return jax.jvp(lambda x: step.by_formula(x, *primals[1:]), primals[:1], tangents[:1])
    tangents = [ad.instantiate_zeros(tangent) for tangent in tangents]
    if not (is_forward and step.differentiable) or varied & set(step.state):
        return jax.jvp(functools.partial(_differentiable_form, step), list(primals), tangents)
    results = bind(step, implementation, *primals)
    known = dict(zip((*step.arguments, *step.results), (*primals, *results), strict=True))
    known |= {f"d{name}": t for name, t in zip(step.arguments, tangents, strict=True)}
    derivative = _Tangent(step.operation, step.inputs, reader=step.reader)
    (dy,) = bind(derivative, implementation, *(known[name] for name in derivative.arguments))
    return results, [dy, *(ad.Zero(jax.typeof(value)) for value in results[1:])]


def _transpose(cotangents: Any, *arguments: Any, step: Step, implementation: str) -> list[Any]:
    known = dict(zip(step.arguments, arguments, strict=True))
    known |= zip(step.results, map(ad.instantiate_zeros, cotangents), strict=True)
    other = _Tangent(step.operation, step.inputs) if step.is_backward else step.backward()
    results = bind(other, implementation, *(known[name] for name in other.arguments))
    found = {"dresidual": known["dy"], **dict(zip(other.results, results, strict=True))}
    pairs = zip(step.arguments, arguments, strict=True)
    return [found[name] if ad.is_undefined_primal(value) else None for name, value in pairs]


def _batch(arguments: Any, axes: Any, *, step: Step, implementation: str) -> tuple[Any, Any]:
    if implementation != "closed_form":
        select.choose(implementation, request_for(step, arguments, why_plain="`vmap` batches it"))
    results = jax.vmap(functools.partial(_differentiable_form, step), tuple(axes))(*arguments)
    return results, [0] * len(results)


@once
def _connect() -> str | None:
    bridge = cpu_kernels("runtime.xla_bridge")
    version = bridge.version_of_headers(jax.ffi.include_dir())
    if reason := bridge.why_not(version):
        return str(reason)
    try:
        jax.ffi.register_ffi_target(
            bridge.TARGET, jax.ffi.pycapsule(bridge.handler(version)), "cpu"
        )
    except jax.errors.JaxRuntimeError as error:  # XLA drops an old version after a year.
        return f"XLA refuses them ({error})"
    return None


def _call_kernel(step: Step, arguments: Sequence[Tensor]) -> Any:
    settings = cpu_kernels("dispatch").settings(step, arguments[0].dtype.name)
    target = cpu_kernels("runtime.xla_bridge").TARGET
    aliases = {0: 0} if select.overwrites_dy(step) else {}
    call = jax.ffi.ffi_call(
        target, _result_types(*arguments, step=step), input_output_aliases=aliases
    )
    return call(*arguments, settings=settings)


def _by_kernel(*arguments: Tensor, step: Step, leaves_output: bool) -> Any:
    if leaves_output:
        return step.output_by_formula(_call_kernel, *arguments)
    return _call_kernel(step, arguments)


def _by_formula(*arguments: Tensor, step: Step, **_: str) -> list[Tensor]:
    return step.by_formula(*arguments)


def _as_one_loop(*arguments: Tensor, step: Step) -> list[Tensor]:
    """Ends in an operation that changes nothing, and that XLA's CPU library lacks.

    That library would otherwise take a chain that ends in a sum, and run it an operation at a time.
    """
    named = dict(zip(step.arguments, arguments, strict=True))
    if isinstance(step.operation, Normalize):
        named["precomputed"] = jax.lax.optimization_barrier
    y = step.operation.forward(**named)["y"]
    bits = jax.numpy.finfo(y.dtype)
    return [jax.lax.reduce_precision(y, bits.nexp, bits.nmant)]


def _lower(context: Any, *arguments: Any, step: Step, implementation: str) -> Any:
    if isinstance(step, _Tangent):
        return mlir.lower_fun(_by_formula)(context, *arguments, step=step)
    reason = None
    if compat.lowers_for_export(context):
        reason, step = "an exported program must run without this package", for_export(step)
    elif not compat.lowers_for_one_device(context):
        reason = "the program spans several devices"
    device = " and ".join(compat.lowering_platforms(context))
    request = request_for(
        step, context.avals_in, device=device, compiled=True, why_no_kernel=reason, connect=_connect
    )
    function: Callable[..., Any] = _by_formula
    if select.choose(implementation, request) == "numba":
        leaves_output = select.leaves_output_to_compiler(implementation, request)
        function = functools.partial(_by_kernel, leaves_output=leaves_output)
    elif step.operation.elementwise and not (step.is_backward or reason) and device == "cpu":
        function = _as_one_loop
    return mlir.lower_fun(function)(context, *arguments, step=step)


_primitive.def_impl(_by_formula)
_primitive.def_abstract_eval(_result_types)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, _lower)

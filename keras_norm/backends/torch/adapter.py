"""PyTorch: runs the chosen implementation under autograd, and sums over process groups.

Tracers, exporters, `torch.func` and forward mode get the definition, which they can see through.
"""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch
from torch import Tensor

from keras_norm.arguments import Synchronized
from keras_norm.backends import keras_compat, select
from keras_norm.backends.base import Backend, Replicas, request_for
from keras_norm.backends.torch import compat, direct_calls, execution, operators
from keras_norm.maths import Tensors, moving_average
from keras_norm.maths.operations import PER_FEATURE, Operation, Step, for_export
from keras_norm.maths.statistics import Statistics

# `torch.compile` cannot trace an import, so it asks while tracing and keeps the answer.
torch.compiler.assume_constant_result(select.why_numba_is_unavailable)


def _is_transformed() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or compat.is_differentiated()


def _compiles_for_this_process() -> bool:
    exporting = torch.compiler.is_exporting() or compat.is_differentiated()
    return torch.compiler.is_dynamo_compiling() and not exporting


def _updates_in_place(variable: Tensor) -> bool:
    return compat.is_plain(variable) and not (
        _is_transformed() or keras_compat.in_stateless_scope() or compat.is_recomputing()
    )


def _on_one_device(inputs: Tensors) -> Tensors:
    """As any Keras operation does, it takes a tensor from the host to Keras's device."""
    weight = inputs.get("gamma", inputs.get("scale"))
    if weight is None or weight.is_cpu == inputs["x"].is_cpu:
        return inputs
    return {name: keras.ops.convert_to_tensor(t, t.dtype) for name, t in inputs.items()}


def _exported(step: Step, inputs: Tensors) -> Step:
    """Where the weights' values are at hand, the form that the runtimes make the most of."""
    if torch.compiler.is_dynamo_compiling() or not torch.onnx.is_in_onnx_export():
        return step
    constants = compat.constants({name: inputs[name] for name in PER_FEATURE if name in inputs})
    return step if constants is None else for_export(step, constants)


def _run_transformed(step: Step, inputs: Tensors, implementation: str) -> list[Tensor]:
    tensors, why_plain, why_no_kernel = list(inputs.values()), None, None
    if not (_compiles_for_this_process() and all([compat.is_plain(t) for t in tensors])):
        why_plain = "a tracer, an exporter or a transformation must see each operation"
    elif inputs["x"].dtype == torch.float16 and inputs["x"].is_cpu:
        why_no_kernel = "`torch.compile` cannot ask whether the processor converts float16"
    circumstances = {"why_plain": why_plain, "why_no_kernel": why_no_kernel, "compiled": True}
    request = request_for(step, tensors, device=inputs["x"].device.type, **circumstances)
    if (chosen := select.choose(implementation, request)) == "portable":
        return _exported(step, inputs).by_formula(*tensors)
    # Views, because the compiler lets Keras attach a mask to no element of a list.
    return [result.view_as(result) for result in operators.by_kernel(step, tensors, chosen)]


def _run_eagerly(step: Step, inputs: Tensors, state: Tensors, implementation: str) -> Any:
    arguments = [*inputs.values(), *state.values()]
    return direct_calls.run_plan(execution.plan(step, arguments, implementation), arguments)


class _SumOverReplicas(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, group: Any) -> Tensor:
        context.group = group
        total = values.clone(memory_format=torch.contiguous_format)
        torch.distributed.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return _SumOverReplicas.apply(gradient, context.group), None


class Adapter(Backend):
    values = staticmethod(direct_calls.values)  # type: ignore[assignment]
    call_directly = staticmethod(direct_calls.call)  # type: ignore[assignment]

    def run(self, operation: Operation, inputs: Tensors, implementation: str) -> Tensors:
        step, inputs = Step(operation, tuple(inputs)), _on_one_device(inputs)
        if _is_transformed():
            results = _run_transformed(step, inputs, implementation)
        else:
            results = _run_eagerly(step, inputs, {}, implementation)
        return dict(zip(operation.results, results, strict=True))

    def run_and_update(
        self, step: Step, inputs: Tensors, state: Tensors, implementation: str
    ) -> tuple[Tensor, Tensors]:
        if not _updates_in_place(state["moving_mean"]):
            return super().run_and_update(step, inputs, state, implementation)
        return _run_eagerly(step, _on_one_device(inputs), state, implementation)[0], {}

    def updated(self, statistics: Statistics, state: Tensors, rule: moving_average.Rule) -> Tensors:
        if _compiles_for_this_process() and compat.is_plain(statistics.size):
            statistics = statistics._replace(size=operators.unless_recomputing(statistics.size))
        elif not torch.compiler.is_compiling() and compat.is_recomputing():
            return {}
        return moving_average.updated(statistics, state, rule)

    def as_first_seen(self, variable: Tensor, batch: Tensor, values: Tensor) -> Tensor:
        runs_here = _compiles_for_this_process() or not _is_transformed()
        if runs_here and compat.is_plain(batch):
            return operators.as_first_seen(variable, batch, values)  # type: ignore[no-any-return]
        return values

    def replicas(self, synchronized: Synchronized, x: Tensor) -> Replicas | None:
        distributed = torch.distributed
        if not (synchronized and distributed.is_available() and distributed.is_initialized()):
            return None
        group = compat.data_parallel_group()
        size = distributed.get_world_size(group)
        if size == 1 or x.is_meta or compat.is_distributed(x):
            return None
        return Replicas(
            size, distributed.get_rank(group), lambda t: _SumOverReplicas.apply(t, group)
        )

    def filled(self, like: Tensor, value: float, dtype: str) -> Tensor:
        return torch.full_like(like, value, dtype=getattr(torch, dtype))

    def is_dense(self, x: Tensor) -> bool:
        return not isinstance(x, Tensor) or (x.layout == torch.strided and not x.is_nested)

    def colocate(self, variables: Sequence[keras.Variable]) -> None:
        if keras_compat.in_stateless_scope():
            return
        values = keras_compat.own_values(variables)
        for variable, value in zip(variables, values, strict=True):
            if value.device != values[0].device:
                moved = torch.nn.Parameter(value.to(values[0].device), requires_grad=False)
                keras_compat.set_own_value(variable, moved)

    def gradients(self, function: Callable[..., Tensor], *args: Any) -> tuple[Any, ...]:
        args = keras.tree.map_structure(lambda tensor: tensor.detach().requires_grad_(), args)
        with torch.enable_grad():
            value = function(*args)
        found = torch.autograd.grad(value, keras.tree.flatten(args), materialize_grads=True)
        return tuple(keras.tree.pack_sequence_as(args, found))

    def without_gradients(self) -> Any:
        return torch.no_grad()

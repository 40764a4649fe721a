"""How each implementation carries out a step on eager tensors, and the cache of those choices."""

import functools
import importlib
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from keras_norm.backends import select
from keras_norm.backends.base import cpu_kernels, request_for
from keras_norm.backends.torch import compat
from keras_norm.kernels import triton
from keras_norm.maths import Tensors, moving_average, statistics
from keras_norm.maths.operations import Step

Execute = Callable[[Sequence[Tensor]], Sequence[Tensor]]

_IMPORTING_PROCESS = os.getpid()
_MOST_PLANS = 4096


class Plan(NamedTuple):
    """The implementation that serves a step on tensors of certain shapes and kinds."""

    implementation: str
    execute: Execute
    step: Step
    backward: Step
    kept: tuple[int, ...]  # Where the backward step's arguments are among results and inputs.
    backward_plans: dict[Any, "Plan"]  # For the very tensors that were kept, by the kind of dy.


_plans: dict[Any, Plan] = {}


def update_in_place(measured: statistics.Statistics, state: Tensors, rate: float) -> None:
    with torch.no_grad():
        new = moving_average.updated(measured, state, moving_average.Rule(rate))
        compat.copy_each(list(state.values()), [new[name] for name in state])


def _by_formula(step: Step) -> Execute:
    def execute(arguments: Sequence[Tensor]) -> Sequence[Tensor]:
        results = step.by_formula(*arguments)
        if step.rate is not None:
            state = dict(zip(step.state, arguments[len(step.inputs) :], strict=True))
            update_in_place(statistics.unstack(results[1]), state, step.rate)
        return results

    return execute


def _by_numba(step: Step, arguments: Sequence[Tensor]) -> Execute:
    dispatch = cpu_kernels("dispatch")
    # PyTorch's threads spin between operations, so others would fight them for the cores.
    if os.getpid() == _IMPORTING_PROCESS:  # OpenMP's threads do not survive a fork.
        dispatch.borrow_openmp(compat.LIBRARY)
    dtype = str(arguments[0].dtype).removeprefix("torch.")
    specs = step.result_specs(dict(zip(step.arguments, arguments, strict=True)), torch.float32)
    shapes = [tuple(tensor.shape) for tensor in (*arguments, *specs)]
    kernel = dispatch.bind(dispatch.settings(step, dtype, torch.get_num_threads()), shapes)
    # `empty_like` is the quickest way to a new tensor, and makes a dense one of an expanded scalar.
    templates = [torch.empty((), dtype=s.dtype, device="cpu").expand(s.shape) for s in specs]
    empty_like, contiguous, address = torch.empty_like, Tensor.contiguous, Tensor.data_ptr

    def execute(arguments: Sequence[Tensor]) -> Sequence[Tensor]:
        results, dense = list(map(empty_like, templates)), list(map(contiguous, arguments))
        kernel(*map(address, dense), *map(address, results))
        return results

    return execute


def _by_triton(step: Step, arguments: Sequence[Tensor]) -> Execute:
    dispatch = importlib.import_module("keras_norm.kernels.triton.dispatch")
    return dispatch.bind(step, arguments)  # type: ignore[no-any-return]


def _new_plan(step: Step, arguments: Sequence[Tensor], implementation: str) -> Plan:
    why_plain = why_no_kernel = None
    if not all(map(compat.is_plain, arguments)):
        why_plain = "a subclass of `Tensor` must see each operation"
    elif not all(map(compat.holds_its_values, arguments)):
        why_no_kernel = "a tensor's values are not at its address"
    elif compat.has_dispatch_mode():
        why_no_kernel = "a dispatch mode must see each operation"
    elif len({tensor.device for tensor in arguments}) > 1:
        why_no_kernel = "the tensors are on several devices"
    device = arguments[0].device
    connect = functools.partial(triton.why_not_on, device.index) if device.type == "cuda" else None
    reasons = {"why_plain": why_plain, "why_no_kernel": why_no_kernel}
    request = request_for(step, arguments, device=device.type, connect=connect, **reasons)
    if step.is_backward:  # The forward step has chosen, but dy may be a tensor of any kind.
        serves = select.IMPLEMENTATIONS[implementation].why_not(request) is None
        chosen = implementation if serves else "closed_form"
    else:
        chosen = select.choose(implementation, request)
    execute = _by_formula(step)
    if chosen in ("numba", "triton"):
        execute = (_by_numba if chosen == "numba" else _by_triton)(step, arguments)
    return Plan(chosen, execute, step, step.backward(), kept_positions(step), {})


def kept_positions(step: Step) -> tuple[int, ...]:
    """Where the tensors that the backward step needs are among the results and then the inputs."""
    if step.is_backward or not step.differentiable:
        return ()
    return tuple(map((*step.results, *step.inputs).index, step.backward().arguments[1:]))


def plan(step: Step, arguments: Sequence[Tensor], implementation: str) -> Plan:
    kinds = map(compat.kind_of, arguments)
    key = step, implementation, torch.get_num_threads(), compat.has_dispatch_mode(), *kinds
    if (found := _plans.get(key)) is None:
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        found = _plans[key] = _new_plan(step, arguments, implementation)
    return found


def forget_plans() -> None:
    _plans.clear()

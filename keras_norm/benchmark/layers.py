"""Contests between layers that are called directly."""

import functools
import math
from collections import deque
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_norm import axes
from keras_norm.benchmark import contenders, frameworks
from keras_norm.benchmark.cases import SITE, Case
from keras_norm.benchmark.frameworks import Inputs
from keras_norm.benchmark.timing import Contest, check_agreement
from keras_norm.maths import Tensor
from keras_norm.maths.operations import BatchNorm, Step

FLOOR, PLAIN = "memory floor", "keras_norm, no options"
FLOOR_IN_A_LAYER, KERNELS = "memory floor in a Keras layer", "keras_norm, kernels alone"
COPIES = "copies of as many bytes"
_STEPS_IN_A_GRAPH = 20


class Multiply(keras.Layer):
    def call(self, inputs: Tensor) -> Tensor:
        return inputs * 1.5


@functools.lru_cache(maxsize=1)
def _normal(shape: tuple[int, ...], dtype: str) -> Inputs:
    """Three tensors that cases share. The numbers repeat after a prime count, which saves time."""
    rows = np.random.default_rng(0).standard_normal((3, min(math.prod(shape), 1000003)), "float32")
    rows[0] += 0.5
    return tuple([ops.cast(np.resize(row, shape), dtype) for row in rows])


def tensors(case: Case) -> tuple[Inputs, Tensor, Tensor]:
    """The inputs, dy and the mask."""
    x, residual, dy = _normal(case.shape, case.dtype)
    keep = np.random.default_rng(0).random(case.shape[:-1]) < 0.8 if case.masked else None
    mask = None if keep is None else ops.convert_to_tensor(keep)
    return (x, residual) if case.residual else (x,), dy, mask


def _torch_kernels(case: Case, x: Tensor, dy: Tensor) -> Callable[[], Any]:
    """Both steps of a plain norm. Like the floor, they have no layer and no autograd."""
    from keras_norm.backends.torch.execution import plan

    reduced = axes.reduced_axes(case.axis, None, case.shape)
    step = Step(BatchNorm(reduced, contenders.EPSILON), ("x", "gamma", "beta"))
    features = [case.shape[axis] for axis in axes.complement(reduced, len(case.shape))]
    inputs = x, ops.ones(features, "float32"), ops.zeros(features, "float32")
    forward = plan(step, inputs, "triton" if x.is_cuda else "auto")
    arguments = dy, forward.execute(inputs)[1], *inputs
    backward = plan(forward.backward, arguments, forward.implementation)

    def run() -> Any:
        y, statistics = forward.execute(inputs)
        return y, backward.execute((dy, statistics, *inputs))

    return run


def _in_a_cuda_graph(step: Callable[[], Any]) -> Callable[[], None]:
    """Runs many steps without the host, so that the time is the card's."""
    import torch

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(_STEPS_IN_A_GRAPH):
            step()

    def replay(_: Any = step) -> None:  # The graph reads the tensors that `step` holds.
        graph.replay()
        torch.cuda.synchronize()

    return replay


def contest(case: Case, torch_compile: bool = False) -> Contest:
    if torch_compile:
        frameworks.forget_compilations()
    inputs, dy, mask = tensors(case)

    def prepare(subject: frameworks.Subject, raw: Any = None) -> Any:
        options = {"backward": case.backward, "eager": case.eager}
        return frameworks.prepare(subject, inputs, dy, raw=raw, **options)

    subjects = contenders.subjects(case, mask, torch_compile)
    runs = {name: prepare(subject) for name, subject in subjects.items()}
    # In 16 bits, a peer that rounds before it adds the residual moves values across the kink.
    tolerance, expected = 5e-3 if case.dtype == "float32" else 6e-2 if case.fuses else 2e-2, None
    for name, run in runs.items():
        y, gradients, _ = run()
        found = [y, *gradients[: len(inputs)]]
        expected = expected or found
        for actual, wanted in zip(found, expected, strict=True) if found is not expected else ():
            check_agreement(f"{name} on {case}", actual, wanted, tolerance)
    if case.has_options:
        runs[PLAIN] = prepare(contenders.stack(case.plain(), contenders.our_layers))

    def floor(multiply: Any) -> Any:
        def passes(inputs: Inputs, dy: Tensor) -> Any:
            """As many as it takes to read each input, in each direction, and write each result."""
            x, *residual = inputs
            y = x + residual[0] if residual else multiply(x)
            if not case.backward:
                return y
            return y, x * dy, multiply(dy) if residual and case.activation else ()

        once = prepare(frameworks.stateless(multiply), passes)
        once()
        return lambda: deque((once() for _ in range(case.depth)), maxlen=1)

    runs[FLOOR] = floor(lambda x: x * 1.5)
    if not case.fuses:
        if case.eager or frameworks.BACKEND == "torch":  # Tracing removes a layer call's cost.
            runs[FLOOR_IN_A_LAYER] = floor(Multiply(dtype=case.policy))
        if case.group == SITE and frameworks.BACKEND == "torch":
            if dy.is_cpu:
                runs[KERNELS] = _torch_kernels(case, inputs[0], dy)
            elif contenders.has_triton():
                runs[KERNELS] = _in_a_cuda_graph(_torch_kernels(case, inputs[0], dy))
                runs[COPIES] = _in_a_cuda_graph(lambda: [t.clone() for t in (inputs[0], dy) * 2])
    host_bytes = case.input_bytes if frameworks.on_cpu() else 0
    facts = {"elements": math.prod(case.shape), "bytes": host_bytes}
    steps = dict.fromkeys((KERNELS, COPIES), _STEPS_IN_A_GRAPH) if COPIES in runs else {}
    return Contest(case.group, str(case), runs, case.bytes_moved, case.operations, facts, {}, steps)

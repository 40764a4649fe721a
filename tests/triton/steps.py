"""Runs a step on the kernels, and by its definition in float64."""

import numpy as np
import torch

from keras_norm.kernels import triton
from keras_norm.kernels.triton import dispatch
from keras_norm.maths.operations import CrossMapNorm, Measure, Normalize, Step
from tests.triton.guards import INTERPRETED

DEVICE = "cuda" if torch.cuda.is_available() and not INTERPRETED else "cpu"
# For 16 bits: a rounding of the result, and with a residual another of its gradient.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2**-10, torch.bfloat16: 2**-7}


def tensor(values, dtype=torch.float32):
    return torch.tensor(np.asarray(values)).to(DEVICE, dtype).contiguous()


def inputs_of(operation, shape, dtype=torch.float32, residual=False, mask=None):
    """Random inputs. `mask` is the shape of one."""
    rng = np.random.default_rng(0)
    inputs = {"x": tensor(rng.normal(1, 2, shape), dtype)}
    if not isinstance(operation, CrossMapNorm | Measure):
        kept = [n for axis, n in enumerate(shape) if axis not in operation.reduced]
        if isinstance(operation, Normalize):
            inputs.update(
                mean=tensor(rng.normal(1, 1, kept)), variance=tensor(1 + rng.random(kept))
            )
        inputs.update(gamma=tensor(rng.normal(2, 1, kept)), beta=tensor(rng.normal(0, 1, kept)))
    if residual:
        inputs["residual"] = tensor(rng.normal(0, 1, shape), dtype)
    if mask is not None:
        inputs["mask"] = tensor(rng.random(mask) < 0.7, torch.bool)
    return inputs


def why_not(step, tensors, device=DEVICE):
    shapes = {name: tuple(t.shape) for name, t in tensors.items()}
    dtypes = {name: str(t.dtype).removeprefix("torch.") for name, t in tensors.items()}
    return triton.why_not(step, shapes, dtypes, device)


def run(step, arguments):
    return dispatch.bind(step, arguments)(arguments)


def run_again(step, arguments):
    """On a card, a second call takes a shorter way to the same kernels."""
    execute = dispatch.bind(step, arguments)
    first = execute(arguments)
    if DEVICE == "cuda":
        torch.testing.assert_close(execute(arguments), first, rtol=0, atol=0, equal_nan=True)
    return first


def both_ways(operation, inputs, run=run_again):
    """The results of the forward and the backward step, by name."""
    x, forward = inputs["x"], Step(operation, tuple(inputs))
    dy = np.random.default_rng(1).integers(-64, 64, x.shape) / 32  # Exact in every dtype.
    tensors, results = {**inputs, "dy": tensor(dy, x.dtype).to(x.device)}, {}
    for step in [forward] if isinstance(operation, Measure) else [forward, forward.backward()]:
        arguments = [{**tensors, **results}[name] for name in step.arguments]
        results.update(zip(step.results, run(step, arguments), strict=True))
    return results


def assert_matches_definition(operation, inputs):
    assert why_not(Step(operation, tuple(inputs)), inputs) is None
    wide = {name: t.double() if t.is_floating_point() else t for name, t in inputs.items()}
    expected = both_ways(operation, wide, lambda step, arguments: step.by_formula(*arguments))
    actual = both_ways(operation, inputs)
    for name, result in actual.items():
        pairs = [(result.double(), expected[name])]
        if name == "statistics":  # Where the mean is cut in two depends on the dtype.
            pairs = zip(*[(s[0] + s[1], s[2], s[3]) for s in pairs[0]], strict=True)
        for got, wanted in pairs:
            bound = TOLERANCES[result.dtype] * float(wanted.nan_to_num(0).abs().max())
            np.testing.assert_allclose(got.cpu(), wanted.cpu(), 0, bound, err_msg=name, strict=True)
    return actual

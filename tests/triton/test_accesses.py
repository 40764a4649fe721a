"""Launches, memory traffic and very large offsets, as the interpreter sees them."""

from unittest import mock

import numpy as np
import pytest
import torch
import triton.language as tl

from keras_norm.kernels.triton import launching
from keras_norm.maths.activations import Activation
from keras_norm.maths.operations import STATE, BatchNorm, CrossMapNorm, Normalize, Step
from tests.triton.guards import INTERPRETED
from tests.triton.steps import both_ways, inputs_of, run, tensor

pytestmark = pytest.mark.skipif(not INTERPRETED, reason="only the interpreter shows each access")
RELU = Activation("relu")


@pytest.mark.parametrize(("shape", "reduced"), [((256, 32), (0,)), ((8, 2, 512), (0, 2))])
@pytest.mark.parametrize(
    ("kind", "residual", "count", "passes"),
    [(BatchNorm, False, 6, 8), (BatchNorm, True, 6, 11), (Normalize, False, 3, 5)],
)
def test_launches_and_passes(shape, reduced, kind, residual, count, passes, launches):
    operation = kind(reduced, 1e-3, RELU)
    inputs = inputs_of(operation, shape, residual=residual)
    both_ways(operation, inputs)
    assert len(launches) == count
    # The rest is the per-feature vectors and partial sums of a small tensor.
    assert passes <= sum(n for _, n in launches) / inputs["x"].nbytes < passes + 0.3


def test_the_update_and_a_mask_need_no_launch_of_their_own(launches, monkeypatch):
    operation = BatchNorm((0, 1), 1e-3)
    inputs = inputs_of(operation, (4, 5, 2), mask=(4, 5, 1))
    state = [tensor([0, 0]), tensor([1, 1]), tensor(0), tensor([0, 0, 1, 1, 0])]
    step = Step(operation, tuple(inputs), rate=0.01, state=STATE)
    monkeypatch.setattr(launching, "launch", launch := mock.Mock(wraps=launching.launch))
    run(step, [*inputs.values(), *state])
    mask = launch.call_args.args[2]["mask"]
    assert (len(launches), state[2], mask.data_ptr()) == (3, 1, inputs["mask"].data_ptr())


@launching.kernel
def faulty(x: tl.tensor, read_at: tl.int32, write_at: tl.int32):
    tl.store(x + write_at + tl.program_id(0), tl.load(x + read_at + tl.program_id(0)))


@pytest.mark.parametrize(
    ("read_at", "write_at", "fault"), [(-1, 2, "guard band"), (0, 3, "guard band"), (0, 1, "race")]
)
def test_the_guards_notice_faults(read_at, write_at, fault):
    launching.launch(faulty, 2, {"x": torch.zeros(4), "read_at": 0, "write_at": 2})
    with pytest.raises(Exception, match=fault):
        launching.launch(faulty, 2, {"x": torch.zeros(4), "read_at": read_at, "write_at": write_at})


@pytest.fixture
def last_program_only(monkeypatch):
    """Untouched pages take no memory, so a tensor may be huge."""
    from triton.runtime.interpreter import interpreter_builder

    def launch(kernel, programs, *others):
        def as_last(*_):
            interpreter_builder.grid_idx = (programs - 1, 0, 0)

        monkeypatch.setattr(interpreter_builder, "set_grid_idx", as_last)
        whole_launch(kernel, 1, *others)

    whole_launch = launching.launch
    monkeypatch.setattr(launching, "launch", launch)


@pytest.mark.unguarded
@pytest.mark.usefixtures("last_program_only")
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    "shape", [(2**26 + 1024, 32), (2**20 + 64, 2, 1024), (1, 1, 2**31 + 2**15)]
)
def test_batch_norm_beyond_two_to_the_31(shape, masked):
    operation = Normalize((0, 2)[: len(shape) - 1], 0.0, RELU)
    x, ones = torch.empty(shape, dtype=torch.float16), torch.ones(shape[1])
    end = x.view(-1)[-32:].copy_(torch.arange(-8, 24))
    inputs = {
        "x": x,
        "mean": ones,
        "variance": ones,
        "gamma": 2 * ones,
        "beta": ones,
        "residual": x,
    }
    if masked:
        inputs["mask"] = torch.empty(shape, dtype=torch.bool)
    step = Step(operation, tuple(inputs))
    (y,) = run(step, list(inputs.values()))
    dx = run(step.backward(), [x, *inputs.values()])[0]
    assert (y.view(-1)[-32:] == (3 * end - 1).relu()).all()
    assert (dx.view(-1)[-32:] == 2 * end.relu()).all()


@pytest.mark.unguarded
@pytest.mark.usefixtures("last_program_only")
@pytest.mark.parametrize("shape", [(2**28 + 128, 8), (2**26 + 128, 8, 4)])
def test_cross_map_beyond_two_to_the_31(shape):
    operation = CrossMapNorm((1,), (2, 2), 1, 0.75, 1)
    x = torch.empty(shape, dtype=torch.float16)
    end = x[-2:].copy_(torch.randn(2, *shape[1:]))
    (y,) = run(Step(operation, ("x",)), [x])
    np.testing.assert_allclose(y[-2:], operation.forward(x=end.double())["y"], atol=1e-3)

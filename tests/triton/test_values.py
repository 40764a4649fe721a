"""The kernels against the definitions in float64: in the interpreter, or on a GPU."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from keras_norm.backends import select
from keras_norm.backends.base import request_for
from keras_norm.kernels import triton
from keras_norm.kernels.triton import dispatch
from keras_norm.maths import activations, moving_average, statistics
from keras_norm.maths.activations import Activation
from keras_norm.maths.operations import (
    STATE,
    BatchNorm,
    CrossMapNorm,
    Measure,
    Normalize,
    ScaleAndShift,
    Step,
)
from tests.triton.guards import INTERPRETED
from tests.triton.steps import (
    DEVICE,
    TOLERANCES,
    assert_matches_definition,
    both_ways,
    inputs_of,
    run,
    tensor,
    why_not,
)

LAYOUTS = {  # Shape, reduced axes, and a mask's shape.
    "last": ((3, 50, 8), (0, 1), (3, 50, 1)),
    "last, two blocks, no vectors": ((5, 7, 35), (0, 1), (5, 1, 1)),
    "last, two kept axes": ((9, 2, 4), (0,), (9, 2, 4)),
    "first": ((30, 2, 72), (0, 2), (30, 1, 72)),
    "first, no vectors": ((25, 2, 7, 7), (0, 2, 3), (25, 2, 1, 1)),
    "first, longer than a tile": ((2, 2, 2504), (0, 2), (1, 1, 2504)),
    "first, length 1": ((9, 2, 1), (0, 2), (9, 1, 1)),
    "ghost batches, last": ((2, 4, 9, 8), (1, 2), (2, 4, 9, 1)),
    "ghost batches, first": ((2, 4, 2, 8), (1, 3), (2, 4, 1, 8)),
    "no kept axis": ((5, 8), (0, 1), (5, 8)),
}
BOTH_LAYOUTS = [((300, 4), (0,)), ((6, 2, 200), (0, 2))]


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("kind", [BatchNorm, Normalize])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, kind, masked):
    shape, reduced, mask = LAYOUTS[layout]
    operation = kind(reduced, 1e-3, Activation("silu"))
    inputs = inputs_of(operation, shape, residual=masked, mask=mask if masked else None)
    assert_matches_definition(operation, inputs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", ["last", "first", "first, no vectors"])
def test_16_bit_dtypes(layout, dtype):
    shape, reduced, mask = LAYOUTS[layout]
    operation = BatchNorm(reduced, 1e-3, Activation("hard_silu"))
    assert_matches_definition(operation, inputs_of(operation, shape, dtype, True, mask))


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("name", activations.FORMULAS)
def test_activations(name, residual):
    operation = BatchNorm((0,), 1e-3, Activation(name, -1.5))
    inputs = inputs_of(operation, (64, 3), residual=residual)
    inputs["gamma"] *= 3  # To reach every piece,
    inputs["x"][0, 0] = np.nan  # and NaN.
    assert assert_matches_definition(operation, inputs)["y"][:, 0].isnan().all()


@pytest.mark.parametrize("name", activations.FORMULAS)
def test_activations_at_their_kinks(name):
    operation = Normalize((0,), 0.0, Activation(name, 0.25))
    zero, one, x = tensor([0]), tensor([1]), tensor([[-200], [-3], [0], [3], [6], [200]])
    inputs = {"x": x, "mean": zero, "variance": one, "gamma": one, "beta": zero}
    assert_matches_definition(operation, inputs)


def test_more_parts_than_the_second_launch_loads_at_once(monkeypatch):
    shape = (128 * 600, 4)
    if INTERPRETED:  # It would take a minute over so many programs.
        shape = (128 * 5, 4)
        for module in (dispatch.statistics, dispatch.gradients):
            monkeypatch.setattr(module, "PARTS_AT_ONCE", 2)
    operation = BatchNorm((0,), 1e-3)
    inputs = inputs_of(operation, shape)
    inputs["x"] += 1e6 + torch.linspace(0, 50, shape[0], device=DEVICE)[:, None]
    assert_matches_definition(operation, inputs)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(("shape", "reduced"), BOTH_LAYOUTS)
@pytest.mark.parametrize("outlier", [0, 1e4])
def test_a_mean_of_a_million(shape, reduced, masked, outlier):
    operation = BatchNorm(reduced, 1e-3)
    inputs = inputs_of(operation, shape, mask=shape if masked else None)
    inputs["x"] += 1e6
    inputs["x"].view(-1)[0] += outlier
    if masked:  # No pivot may come from the padding, which fills whole tiles.
        inputs["mask"][: shape[0] * 5 // 6] = False
        inputs["x"][: shape[0] * 5 // 6] = np.nan
    assert_matches_definition(operation, inputs)


@pytest.mark.parametrize("constant", [0.1, -1234.567, 1e6 + 0.3, 7e12])
@pytest.mark.parametrize(("shape", "reduced"), BOTH_LAYOUTS)
def test_a_constant_gives_exactly_beta(shape, reduced, constant):
    operation = BatchNorm(reduced, 1e-3)
    inputs = inputs_of(operation, shape)
    inputs["x"].fill_(constant)
    y, _ = run(Step(operation, tuple(inputs)), list(inputs.values()))
    assert (y.movedim(1, -1) == inputs["beta"]).all()


@pytest.mark.parametrize("bad", [1e25, np.inf, np.nan])
@pytest.mark.parametrize(("shape", "reduced"), BOTH_LAYOUTS)
def test_overflow_gives_nan_in_its_own_feature(shape, reduced, bad):
    operation = BatchNorm(reduced, 1e-3, Activation("relu"))
    inputs = inputs_of(operation, shape)
    inputs["x"][3, 0] = bad
    y, _ = run(Step(operation, tuple(inputs)), list(inputs.values()))
    assert y[:, 0].isnan().all()
    assert y[:, 1:].isfinite().all()


@pytest.mark.parametrize("kind", [BatchNorm, Normalize])
def test_values_that_are_not_finite_under_a_mask(kind):
    operation = kind((0,), 1e-3, Activation("silu"))
    inputs = inputs_of(operation, (40, 4), residual=True, mask=(40, 4))
    inputs["mask"][:3] = inputs["mask"][:, 0] = False
    inputs["x"][:3] = tensor([[np.nan], [np.inf], [-np.inf]])
    assert all(t.isfinite().all() for t in assert_matches_definition(operation, inputs).values())


@pytest.mark.parametrize("shape", [(0, 2, 4), (3, 2, 0), (3, 0, 4)])
def test_empty_inputs(shape):
    for operation in (BatchNorm((0, 2), 1e-3), CrossMapNorm((1,), (2, 2), 1, 0.75, 1)):
        results = both_ways(operation, inputs_of(operation, shape))
        assert results["y"].shape == results["dx"].shape == shape
        assert all((result == 0).all() for result in results.values())


def test_measuring_alone():
    assert_matches_definition(Measure((0,)), inputs_of(Measure((0,)), (70, 3), mask=(70, 1)))


@pytest.mark.parametrize("state_size", [2, 3, 4])
@pytest.mark.parametrize("event", ["none", "new rate", "new mean", "new variance", "rate 0"])
def test_the_moving_statistics(state_size, event):
    features = 3 if event != "new variance" or state_size < 4 else 260  # Past one block.
    operation = BatchNorm((0,), 1e-3)
    inputs, zeros = inputs_of(operation, (6, features), mask=(6, 1)), np.zeros(features)
    start = [zeros, zeros + 1, 0, [*zeros, *zeros + 1, 0]]
    state = dict(zip(STATE[:state_size], map(tensor, start), strict=False))
    inputs["x"][:, 1] = np.inf  # This feature keeps its statistics.
    for i in range(4 if features == 3 else 2):
        rate = {"new rate": 0.02 if i > 1 else 0.01, "rate 0": 0.0}.get(event, 0.01)
        if i == 1 and event in ("new mean", "new variance"):
            state[f"moving_{event.split()[1]}"][-1] += 1
        inputs["mask"].fill_(i != 2 or event != "none")  # An empty batch does not count.
        inputs["x"] += 1
        before = {name: t.clone() for name, t in state.items()}
        step = Step(operation, tuple(inputs), rate=rate, state=tuple(state))
        _, measured = run(step, [*inputs.values(), *state.values()])
        rule = moving_average.Rule(rate)
        expected = moving_average.updated(statistics.unstack(measured), before, rule)
        torch.testing.assert_close(state, expected, rtol=1e-6, atol=1e-7)
    assert (state["moving_mean"][1], state["moving_variance"][1]) == (0, 1)
    if state_size == 4:
        assert state["update_count"] == (3 if event == "none" else moving_average.WARMUP_OFF)


@pytest.mark.parametrize(
    ("shape", "axis", "window", "dtype"),
    [
        (shape, axis, window, dtype)
        for shape, axis in [((35, 16), 1), ((5, 11), 1), ((2, 11, 3, 4), 1), ((2, 19, 23), 1)]
        for window, dtype in [
            *itertools.product([(2, 2)], TOLERANCES),
            *itertools.product([(0, 0), (1, 2), (8, 0), (4, 4)], [torch.float32]),
        ]
    ]
    + [((4, 3), 1, (30, 30), torch.float32), ((5, 6), 0, (1, 1), torch.float32)],
    ids=str,
)
def test_cross_map(shape, axis, window, dtype):
    operation = CrossMapNorm((axis,), window, 0.3, 0.75, 2)
    assert_matches_definition(operation, inputs_of(operation, shape, dtype))


@pytest.mark.parametrize("shape", [(3, 16), (3, 16, 4)])
@pytest.mark.parametrize(("beta", "k"), [(0.5, 0), (1.3, 1)])
def test_cross_map_keeps_nan_in_its_windows(shape, beta, k):
    operation = CrossMapNorm((1,), (0, 2), 1, beta, k)
    inputs = inputs_of(operation, shape)
    inputs["x"][1, 0] = np.nan
    assert assert_matches_definition(operation, inputs)["dx"][[0, 2]].isfinite().all()


def test_results_repeat_bit_for_bit():
    operation = BatchNorm((0,), 1e-3, Activation("relu"))
    inputs = inputs_of(operation, (300, 4))
    first, second = (both_ways(operation, inputs) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("operation", "shape", "dtype", "reason"),
    [
        (BatchNorm((0,), 1e-3), (4, 2), torch.float64, "x is float64"),
        (BatchNorm((0, 2), 1e-3), (2, 2, 2, 2), torch.float32, "kept axes"),
        (BatchNorm((0,), 1e-3, Activation("gelu")), (4, 2), torch.float32, "fuses gelu"),
        (CrossMapNorm((1, 2), (1, 1), 1, 1, 1), (2, 2, 2), torch.float32, "one axis"),
        (CrossMapNorm((1,), (4, 5), 1, 1, 1), (2, 20), torch.float32, "more than 9 maps"),
        (ScaleAndShift(False), (4, 2), torch.float32, "ScaleAndShift"),
    ],
)
def test_refusals_give_their_reason(operation, shape, dtype, reason):
    assert reason in why_not(Step(operation, ("x",)), {"x": torch.zeros(shape, dtype=dtype)})


def test_a_card_that_triton_cannot_use(monkeypatch):
    from triton import runtime

    def no_compiler():
        raise RuntimeError("Failed to find C compiler")

    driver = SimpleNamespace(get_current_target=lambda: None)
    monkeypatch.setattr(runtime, "driver", SimpleNamespace(active=driver))
    monkeypatch.setattr(torch.cuda, "get_device_capability", [(7, 5), (8, 0)].__getitem__)
    why_not_on = triton.why_not_on.__wrapped__
    assert "capability 7.5" in why_not_on(0)
    assert why_not_on(1) is None
    driver.get_current_target = no_compiler
    assert "C compiler" in why_not_on(1)


def test_auto_does_not_choose_kernels_that_have_not_won_on_a_card():
    step, x = Step(BatchNorm((0,), 1e-3), ("x",)), torch.zeros(4, 2)
    request = request_for(step, [x], device="cuda")
    assert [select.choose(name, request) for name in ("auto", "triton")] == ["native", "triton"]
    with pytest.raises(ValueError, match="an old card"):
        select.choose("triton", request._replace(connect=lambda: "an old card"))


def test_refusals_of_devices_and_mixed_dtypes(monkeypatch):
    step, x = Step(BatchNorm((0,), 1e-3), ("x", "residual")), torch.zeros(4, 2)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert why_not(step, {"x": x}, "cuda:1") is None
    assert "TRITON_INTERPRET" in why_not(step, {"x": x}, "cpu")
    assert "mps" in why_not(step, {"x": x}, "mps")
    assert "residual is float16" in why_not(step, {"x": x, "residual": x.half()}, "cuda")
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert "ROCm" in why_not(step, {"x": x}, "cuda")
    monkeypatch.setattr(triton, "_installed", lambda: False)
    assert "not installed" in why_not(step, {"x": x}, "cuda")

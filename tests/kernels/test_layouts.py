"""The kernels on plain arrays, over shapes that reach every kind of tile."""

import copy

import ml_dtypes
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from keras_norm.maths import moving_average
from keras_norm.maths.activations import FORMULAS, Activation
from keras_norm.maths.operations import (
    STATE,
    BatchNorm,
    CrossMapNorm,
    Measure,
    Normalize,
    ScaleAndShift,
    Step,
)
from keras_norm.maths.statistics import unstack
from tests import reference
from tests.support import assert_close, normal, run_kernel

pytestmark = pytest.mark.backends("numpy")

lengths = st.sampled_from([1, 2, 3, 7, 16, 17, 33, 64, 130, 1100, 5000])
shapes = st.lists(lengths, min_size=1, max_size=5).filter(lambda s: np.prod(s, dtype=float) < 1.2e6)


def guarded(shape, dtype="float32"):
    """An output of NaNs, aligned as the frameworks' are, and a check of the memory around it."""
    size = np.prod(shape, dtype=int) + 64
    memory = np.full(size + 32, np.nan, dtype)
    memory = memory[-memory.ctypes.data % 64 // memory.itemsize :][:size]
    return memory[32:-32].reshape(shape), lambda: np.isnan(np.r_[memory[:32], memory[-32:]]).all()


AFFINE, FIXED = ("x", "gamma", "beta"), ("x", "mean", "variance", "gamma", "beta")


def results(step, threads=1, overwrite=False, **tensors):
    """Those of a step by name. Nothing may be written around them."""
    specs = step.result_specs(tensors, "float32")
    outputs, checks = map(list, zip(*[guarded(*spec) for spec in specs], strict=True))
    args = [tensors[name] for name in step.arguments]
    if overwrite:
        outputs[0][...] = args[0]
        args[0] = outputs[0]
    run_kernel(step, args, outputs, threads)
    assert all(intact() for intact in checks)
    return dict(zip(step.results, outputs, strict=True))


def both_ways(step, threads=1, overwrite=False, **tensors):
    forward = results(step, threads, overwrite, **tensors)
    return forward | results(step.backward(), threads, overwrite, **tensors, **forward)


def assert_gradients(found, **expected):
    for name, wanted in expected.items():
        # With one value to a feature, the true gradients are all zero.
        bound = 2e-5 * max(np.abs(wanted).max(), 1)
        np.testing.assert_allclose(found[name], wanted, rtol=0, atol=bound, err_msg=name)


@settings(max_examples=200)
@given(shapes, st.sets(st.integers(0, 4)), st.booleans(), st.integers(1, 5))
@example([5, 70, 33, 64], {0, 2, 3}, False, 2)  # Threads work alone, on runs.
@example([30, 3, 30, 130], {0, 2, 3}, True, 4)  # Together, on runs with a tail.
@example([3, 5, 300, 130], {0, 2, 3}, True, 4)  # On runs that are folded into columns.
@example([40, 17001], {0}, True, 2)  # Alone, on bands.
@example([3000, 300], {0}, True, 2)  # Together, along wide rows with a tail.
@example([520, 2048], {0}, True, 2)  # Along the widest rows that are not cut.
@example([64, 1100, 7], {0, 2}, False, 3)  # Bands of several columns to a feature.
@example([2, 300, 4101], {1}, False, 5)  # Groups that are cut into bands.
@example([7, 3, 4001, 7], {0, 2}, True, 4)  # Joined rows, with a short one in each member.
@example([3, 4, 5, 6, 130, 3], {0, 2, 4}, False, 1)  # Several axes of groups and members.
def test_batch_norm(shape, axes, masked, threads):
    rng = np.random.default_rng(0)
    reduced = tuple(sorted(axis for axis in axes if axis < len(shape)))
    kept = tuple(n for axis, n in enumerate(shape) if axis not in reduced)
    x, dy, gamma, beta = normal(rng, shape, shape, kept, kept)
    # Keeps a lone feature's sums from cancelling by chance to below the rounding of their terms.
    dy += (x + 1) * np.float32(3 * np.sqrt(gamma.size / x.size) * (gamma.size == 1))
    mask = rng.random([n if rng.random() < 0.6 else 1 for n in shape]) < 0.8 if masked else None
    step = Step(BatchNorm(reduced, 0.1), AFFINE + ("mask",) * masked)

    found = both_ways(step, threads, threads % 2, x=x, dy=dy, gamma=gamma, beta=beta, mask=mask)
    measured = results(Step(Measure(reduced), ("x", *["mask"] * masked)), threads, x=x, mask=mask)

    truth = x, gamma, beta, reduced
    assert_close(found["y"], reference.batch_norm(*truth, epsilon=0.1, mask=mask))
    dx, dgamma, dbeta = reference.batch_norm_gradients(dy, *truth, epsilon=0.1, mask=mask)
    assert_gradients(found, dx=dx, dgamma=dgamma, dbeta=dbeta)
    mean, variance, size = (m.reshape(kept) for m in reference.moments(x, reduced, mask))
    for statistics in (unstack(r["statistics"]) for r in (found, measured)):
        np.testing.assert_allclose(statistics.mean, mean, rtol=0, atol=1e-6)
        assert_close(statistics.variance, variance)
        np.testing.assert_array_equal(statistics.size, size)


def activate(name, z):
    """In float64, with a slope of 0.3."""
    return {
        "linear": lambda: z,
        "relu": lambda: np.maximum(z, 0),
        "relu6": lambda: np.clip(z, 0, 6),
        "leaky_relu": lambda: np.where(z < 0, 0.3 * z, z),
        "silu": lambda: z / (1 + np.exp(-z)),
        "hard_silu": lambda: z * np.clip(z + 3, 0, 6) / 6,
    }[name]()


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize(
    ("fixed", "extras"),
    [(False, ()), (False, ("residual",)), (False, ("residual", "mask")), (True, ("residual",))],
)
def test_activations_and_the_residual(name, fixed, extras, rng):
    for shape in (9001, 40), (70, 37), (75, 301), (9, 21, 49):
        reduced = (0, *range(2, len(shape)))
        x, dy, residual, gamma, beta = normal(rng, shape, shape, shape, *[shape[1:2]] * 2)
        mask = rng.random(shape) < 0.8 if "mask" in extras else None
        given = (beta / 2, np.full_like(beta, 2)) if fixed else None
        truth, options = (x, 3 * gamma, beta, reduced), {"epsilon": 0.1, "mask": mask}
        z = reference.batch_norm(*truth, **options, statistics=given)
        z += residual * ("residual" in extras)
        dy[np.abs(z[..., None] - [-3, 0, 3, 6]).min(-1) < 1e-4] = 0  # Rounding decides at a kink.
        dz = dy * reference.directional_derivative(lambda z: activate(name, z), z, 1)
        operation = (Normalize if fixed else BatchNorm)(reduced, 0.1, Activation(name, 0.3))
        tensors = dict(zip(("mean", "variance"), given or (), strict=False))
        tensors |= {"x": x, "gamma": 3 * gamma, "beta": beta, "residual": residual, "mask": mask}

        step = Step(operation, (FIXED if fixed else AFFINE) + extras)
        found = both_ways(step, 2, True, dy=dy, **tensors)

        assert_close(found["y"], activate(name, z))
        dx, dgamma, dbeta = reference.batch_norm_gradients(dz, *truth, **options)
        if fixed:
            dx = dz * np.expand_dims(3 * gamma, reduced) / np.sqrt(2.1)
            dgamma = (dz * (x - np.expand_dims(beta / 2, reduced))).sum(reduced) / np.sqrt(2.1)
        assert_gradients(found, dx=dx, dgamma=dgamma, dbeta=dbeta)
        if extras and name != "linear":
            assert_gradients(found, dresidual=dz)


@pytest.mark.parametrize(
    ("shape", "reduced"),
    [((3100, 512), (0,)), ((66001, 24), (0,)), ((100, 62, 256), (0, 2)), ((3, 33001, 17), (1,))],
)
@pytest.mark.parametrize("overwrite", [False, True])
def test_outputs_that_bypass_the_caches(shape, reduced, overwrite, rng):
    """The last shape's second and third blocks start within a cache line."""
    kept = tuple(n for axis, n in enumerate(shape) if axis not in reduced)
    x, dy, residual, gamma, beta = normal(rng, shape, shape, shape, kept, kept)
    z = reference.batch_norm(x, gamma, beta, reduced) + residual
    dy[np.abs(z) < 1e-4] = 0
    step = Step(BatchNorm(reduced, 1e-3, Activation("relu")), (*AFFINE, "residual"))

    found = both_ways(step, 2, overwrite, x=x, dy=dy, gamma=gamma, beta=beta, residual=residual)

    assert_close(found["y"], np.maximum(z, 0))
    dx, dgamma, dbeta = reference.batch_norm_gradients(dy * (z > 0), x, gamma, beta, reduced)
    assert_gradients(found, dx=dx, dgamma=dgamma, dbeta=dbeta, dresidual=dy * (z > 0))


@pytest.mark.parametrize("name", FORMULAS)
def test_an_activation_follows_its_definition_over_the_whole_range(name):
    sizes = np.r_[np.geomspace(1e-20, 3e37, 2000), np.linspace(0, 120, 9601), np.inf, np.nan]
    x, one, zero = np.r_[sizes, -sizes].astype("f"), np.array(1, "f"), np.array(0, "f")
    activation, dy = Activation(name, 0.3), np.ones_like(x)
    step = Step(Normalize((0,), 0, activation), FIXED)
    found = both_ways(step, x=x, dy=dy, mean=zero, variance=one, gamma=one, beta=zero)
    with np.errstate(all="ignore"):
        y, dx = activate(name, x.astype("float64")), activation.gradient(dy, x)
    np.testing.assert_allclose(found["y"], y, rtol=5e-6, atol=1e-19)
    np.testing.assert_allclose(found["dx"], dx, rtol=0, atol=3e-6)
    for values in (np.abs(found["y"]), np.abs(found["dx"])):
        assert not ((values > 0) & (values < 1e-30)).any()  # Subnormal products would be slow.


@pytest.mark.parametrize(("shape", "reduced"), [((70001, 24), (0,)), ((70, 5, 4096), (0, 2))])
@pytest.mark.parametrize("mean", [5, 1e3, 1e6])
def test_a_large_mean_costs_no_accuracy(shape, reduced, mean, rng):
    x, gamma = normal(rng, shape) + np.float32(mean), np.ones(shape[1], "f")
    found = results(Step(BatchNorm(reduced, 1e-3), AFFINE), 3, x=x, gamma=gamma, beta=0 * gamma)
    assert_close(found["y"], reference.batch_norm(x, gamma, 0 * gamma, reduced))


@pytest.mark.parametrize("shape", [(8, 64, 1024), (8, 64, 4096), (9000, 64, 1), (999, 512, 1)])
def test_a_constant_background_costs_no_accuracy(shape, rng):
    """Adding one value again and again rounds the same way each time."""
    level, ones = rng.uniform(1, 2, (shape[1], 1)), np.ones(shape[1], "f")
    x = np.broadcast_to(level, shape).astype("f")
    x[::8] *= 1.6  # The mean is 5.4 deviations, just short of a second attempt.
    found = results(Step(BatchNorm((0, 2), 1e-3), AFFINE), x=x, gamma=ones, beta=0 * ones)
    assert_close(found["y"], reference.batch_norm(x, ones, 0 * ones, (0, 2)))


@settings(max_examples=40)
@given(shapes, st.booleans(), st.integers(0, 99))
def test_scale_and_shift_that_broadcast_differently(shape, shift_first, seed):
    rng = np.random.default_rng(seed)
    own = [[n if rng.random() < 0.4 else 1 for n in shape] for _ in range(2)]
    x, dy, scale, shift = normal(rng, shape, shape, own[0], own[1][seed % 2 :])
    step = Step(ScaleAndShift(shift_first), ("x", "scale", "shift"))

    found = both_ways(step, 3, x=x, dy=dy, scale=scale, shift=shift)

    x, dy = x.astype("float64"), dy.astype("float64")
    assert_close(found["y"], (x + shift) * scale if shift_first else x * scale + shift)
    assert_close(found["dx"], dy * scale)
    terms = {"dscale": dy * (x + shift * shift_first), "dshift": dy * scale**shift_first}
    for name, term in terms.items():
        padded = (1,) * (x.ndim - found[name].ndim) + found[name].shape
        shared = tuple(axis for axis, n in enumerate(padded) if n == 1)
        bound = 2e-5 * np.sqrt((term * term).sum(shared).max())
        np.testing.assert_allclose(found[name].ravel(), term.sum(shared).ravel(), 0, bound)


@settings(max_examples=120)
@given(
    shapes,
    st.integers(0, 4),
    st.tuples(st.integers(0, 9), st.integers(0, 9)),
    st.sampled_from([0.75, 0.5, 1, 0.3, 2.5, -0.5, 0]),
    st.integers(1, 5),
)
@example([2, 33, 1100], 1, (2, 2), 0.75, 3)
@example([2, 7, 64], 1, (0, 3), 0.75, 2)
@example([50, 2, 70], 1, (2, 2), 0.75, 1)
@example([500, 1], 1, (2, 2), 0.75, 1)
@example([300001, 3], 1, (2, 2), 0.75, 2)
@example([9, 700, 49], 1, (2, 2), 0.75, 2)
@example([3, 40, 63], 1, (9, 1), 0.75, 1)
@example([3, 9, 1029], 1, (2, 2), 0.75, 1)
def test_cross_map_norm(shape, axis, window, beta, threads):
    x, dy = normal(np.random.default_rng(0), shape, shape)
    rule = {"window": window, "alpha": 0.7, "beta": beta, "k": 0.5, "axes": (axis % len(shape),)}
    found = both_ways(Step(CrossMapNorm(**rule), ("x",)), threads, x=x, dy=dy)
    assert_close(found["y"], reference.cross_map_norm(x, **rule))
    assert_close(found["dx"], reference.cross_map_norm_gradient(dy, x, **rule))


@pytest.mark.parametrize("beta", [0.1, 0.6, 0.75, 1.7, -0.4])
def test_any_power_is_accurate_over_the_whole_range(beta):
    x = np.geomspace(1e-8, 1e8, 10001, dtype="float32")[:, None]
    y, rule = (
        np.empty_like(x),
        {"window": (0, 0), "alpha": 1, "beta": beta, "k": 1e-12, "axes": (1,)},
    )
    run_kernel(Step(CrossMapNorm(**rule), ("x",)), [x], [y])
    np.testing.assert_allclose(y, reference.cross_map_norm(x, **rule), rtol=2e-5)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_float_is_read_and_rounded_as_numpy_does(dtype):
    x = np.arange(2**16, dtype="uint16").view(dtype)
    y = np.empty_like(x)
    step = Step(ScaleAndShift(False), ("x", "scale", "shift"))
    run_kernel(step, [x, np.array(1.25, "f"), np.array(0, "f")], [y])
    with np.errstate(all="ignore"):
        expected = (x.astype("float32") * np.float32(1.25)).astype(dtype)
        np.testing.assert_array_equal(y.astype("float32"), expected.astype("float32"))


@settings(max_examples=40)
@given(shapes, st.sets(st.integers(0, 4)), st.integers(1, 5))
def test_fixed_statistics_written_over_the_first_argument(shape, axes, threads):
    reduced = tuple(sorted(axis for axis in axes if axis < len(shape)))
    kept = tuple(n for axis, n in enumerate(shape) if axis not in reduced)
    x, dy, mean, gamma, beta = normal(np.random.default_rng(0), shape, shape, kept, kept, kept)
    operation, vectors = Normalize(reduced, 0), [mean, np.full(kept, 4, "f"), gamma, beta]
    y, dx, gradients = x.copy(), dy.copy(), [np.empty(kept, "f") for _ in vectors]

    run_kernel(Step(operation, FIXED), [y, *vectors], [y], threads)
    run_kernel(Step(operation, FIXED, True), [dx, x, *vectors], [dx, *gradients], threads)

    mean, gamma, beta = (np.expand_dims(v, reduced).astype("float64") for v in (mean, gamma, beta))
    assert_close(y, (x - mean) / 2 * gamma + beta)
    assert_close(dx, dy / 2 * gamma)
    terms = (
        -dy / 2 * gamma,
        -dy * (x - mean) * gamma / 16,
        dy * (x - mean) / 2,
        dy.astype("float64"),
    )
    for actual, term in zip(gradients, terms, strict=True):
        size = np.sqrt((term * term).sum(reduced).max())
        np.testing.assert_allclose(actual, term.sum(reduced), rtol=0, atol=2e-5 * size)


@pytest.mark.parametrize("names", [STATE[:2], STATE[:3], STATE])
@pytest.mark.parametrize("first_rate", [0.1, 0.0])
@pytest.mark.parametrize("event", [None, "assigned", "new rate", "one bad", "all bad", "no values"])
@pytest.mark.parametrize("when", [0, 2])
def test_the_update_follows_its_definition(names, first_rate, event, when, rng):
    ones, zero = np.ones(19, "f"), np.array(0, "f")
    values = 0 * ones, ones.copy(), zero.copy(), moving_average.snapshot(0 * ones, ones, zero)
    state = dict(zip(names, values, strict=False))
    for turn in range(4):
        now = event if turn == when else None
        x, mask = normal(rng, (8, 19)) + turn, np.full((8, 1), now != "no values")
        x[0, {"one bad": 17, "all bad": slice(None)}.get(now, slice(0))] = np.nan
        state["moving_variance"][18] += now == "assigned"
        rate, before = 0.2 if now == "new rate" else first_rate, copy.deepcopy(state)
        step = Step(BatchNorm((0,), 1e-3), (*AFFINE, "mask"), rate=rate, state=names)
        tensors = {"x": x, "gamma": ones, "beta": ones, "mask": mask, **state}

        returned = results(step._replace(returns_state=True), **tensors)
        np.testing.assert_equal(state, before)
        found = results(step, **tensors)

        np.testing.assert_equal({name: returned[f"next_{name}"] for name in names}, state)
        rule = moving_average.Rule(np.float32(rate))
        for name, value in moving_average.updated(
            unstack(found["statistics"]), before, rule
        ).items():
            np.testing.assert_allclose(state[name], value, rtol=1e-6, atol=1e-6, err_msg=name)


@pytest.mark.parametrize(
    "step",
    [
        Step(BatchNorm((0,), 1e-3), (*AFFINE, "residual", "mask"), rate=0.1, state=STATE),
        Step(BatchNorm((0,), 1e-3), AFFINE, rate=0.1, state=STATE, returns_state=True),
        Step(Normalize((0,), 1e-3, Activation("relu")), (*FIXED, "residual"), True),
        Step(ScaleAndShift(False), ("x", "scale", "shift"), True),
        Step(CrossMapNorm((1,), (2, 2), 1, 0.75, 1), ("x",), True),
    ],
)
def test_a_tensor_of_the_wrong_size_is_refused(step):
    special = {"mask": (8, 1), "statistics": (4, 3), "update_count": (), "last_written": (7,)}
    special |= {d + name: (8, 3) for name in ("x", "y", "residual") for d in ("", "d")}
    special |= {"next_update_count": (), "next_last_written": (7,)}
    names = step.arguments + step.results

    def run(**wrong):
        shapes = special | wrong
        arrays = [np.ones(shapes.get(n, (3,)), bool if n == "mask" else "f") for n in names]
        run_kernel(step, arrays[: len(step.arguments)], arrays[len(step.arguments) :])

    run()
    for wrong in [{name: (2,)} for name in names] + [{"x": (0, 3)}]:
        with pytest.raises(RuntimeError, match="sizes disagree"):
            run(**wrong)

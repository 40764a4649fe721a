"""The kernels on plain arrays, over shapes that reach every kind of tile."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from keras_norm.backends.operations import (
    BatchNorm,
    CrossMapNorm,
    Normalize,
    ScaleShift,
    Step,
    Update,
)

from tests import reference
from tests.support import assert_close, normal, run_kernel

pytestmark = pytest.mark.backends("numpy")

lengths = st.sampled_from([1, 2, 3, 7, 16, 17, 33, 64, 130, 1100, 5000])
shapes = st.lists(lengths, min_size=1, max_size=5).filter(lambda s: np.prod(s, dtype=float) < 1.2e6)


def guarded(shape, dtype="float32"):
    """An output of NaNs, and a check that nothing was written around it."""
    memory = np.full(np.prod(shape, dtype=int) + 64, np.nan, dtype)
    return memory[32:-32].reshape(shape), lambda: np.isnan(np.r_[memory[:32], memory[-32:]]).all()


@settings(max_examples=200)
@given(shapes, st.sets(st.integers(0, 4)), st.booleans(), st.integers(1, 5))
@example([5, 70, 33, 64], {0, 2, 3}, False, 2)  # Threads work alone, on groups.
@example([3, 5, 300, 130], {0, 2, 3}, True, 4)  # Together, on one part after another.
@example([40, 17001], {0}, True, 2)  # Alone, on bands.
@example([64, 1100, 7], {0, 2}, False, 3)  # Bands of several columns to a feature.
@example([2, 300, 4101], {1}, False, 5)  # Groups that are cut into bands.
def test_batch_norm(shape, axes, masked, threads):
    rng = np.random.default_rng(0)
    reduced = tuple(sorted(axis for axis in axes if axis < len(shape)))
    kept = tuple(n for axis, n in enumerate(shape) if axis not in reduced)
    x, dy, gamma, beta = normal(rng, shape, shape, kept, kept)
    mask = rng.random([n if rng.random() < 0.6 else 1 for n in shape]) < 0.8 if masked else None
    (y, y_intact), (dx, dx_intact) = guarded(shape), guarded(shape)
    statistics, dgamma, dbeta = (np.empty(s, "float32") for s in ((4, *kept), kept, kept))
    operation, inputs = BatchNorm(reduced, 0.1, False), [x, gamma, beta, *[mask] * masked]

    run_kernel(Step(operation), inputs, [y, statistics], threads)
    run_kernel(Step(operation, True), [dy, statistics, *inputs], [dx, dgamma, dbeta], threads)

    truth = x, gamma, beta, reduced
    assert y_intact()
    assert dx_intact()
    assert_close(y, reference.batch_norm(*truth, epsilon=0.1, mask=mask))
    expected = reference.batch_norm_gradients(dy, *truth, epsilon=0.1, mask=mask)
    for actual, wanted in zip((dx, dgamma, dbeta), expected, strict=True):
        # With one value to a feature, the true gradients are all zero.
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=2e-5 * max(np.abs(wanted).max(), 1))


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
@example([300001, 3], 1, (2, 2), 0.75, 2)
@example([9, 700, 49], 1, (2, 2), 0.75, 2)
@example([3, 40, 63], 1, (9, 1), 0.75, 1)
@example([3, 9, 1029], 1, (2, 2), 0.75, 1)
def test_cross_map_norm(shape, axis, window, beta, threads):
    x, dy = normal(np.random.default_rng(0), shape, shape)
    rule = {"window": window, "alpha": 0.7, "beta": beta, "k": 0.5, "axes": (axis % len(shape),)}
    (y, y_intact), (dx, dx_intact) = guarded(shape), guarded(shape)

    run_kernel(Step(CrossMapNorm(**rule)), [x], [y], threads)
    run_kernel(Step(CrossMapNorm(**rule), True), [dy, x], [dx], threads)

    assert y_intact()
    assert dx_intact()
    assert_close(y, reference.cross_map_norm(x, **rule))
    assert_close(dx, reference.cross_map_norm_gradient(dy, x, **rule))


@pytest.mark.parametrize("beta", [0.1, 0.6, 0.75, 1.7, -0.4])
def test_any_power_is_accurate_over_the_whole_range(beta):
    x = np.geomspace(1e-8, 1e8, 10001, dtype="float32")[:, None]
    y, rule = (
        np.empty_like(x),
        {"window": (0, 0), "alpha": 1, "beta": beta, "k": 1e-12, "axes": (1,)},
    )
    run_kernel(Step(CrossMapNorm(**rule)), [x], [y])
    np.testing.assert_allclose(y, reference.cross_map_norm(x, **rule), rtol=2e-5)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_float_is_read_and_rounded_as_numpy_does(dtype):
    x = np.arange(2**16, dtype="uint16").view(dtype)
    y = np.empty_like(x)
    run_kernel(Step(ScaleShift(False)), [x, np.array(1.25, "f"), np.array(0, "f")], [y])
    with np.errstate(all="ignore"):
        expected = (x.astype("float32") * np.float32(1.25)).astype(dtype)
        np.testing.assert_array_equal(y.astype("float32"), expected.astype("float32"))


@settings(max_examples=40)
@given(shapes, st.sets(st.integers(0, 4)), st.integers(1, 5))
def test_fixed_statistics_written_over_the_first_argument(shape, axes, threads):
    reduced = tuple(sorted(axis for axis in axes if axis < len(shape)))
    kept = tuple(n for axis, n in enumerate(shape) if axis not in reduced)
    x, dy, mean, gamma, beta = normal(np.random.default_rng(0), shape, shape, kept, kept, kept)
    operation, vectors = Normalize(reduced, 0, False), [mean, np.full(kept, 4, "f"), gamma, beta]
    y, dx, gradients = x.copy(), dy.copy(), [np.empty(kept, "f") for _ in vectors]

    run_kernel(Step(operation), [y, *vectors], [y], threads)
    run_kernel(Step(operation, True), [dx, x, *vectors], [dx, *gradients], threads)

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


@pytest.mark.parametrize("count", [-1, 0, 1, 7, 1e5])
@pytest.mark.parametrize("fresh", [False, True])
@pytest.mark.parametrize("variances", [[2, 3, 0], [np.nan, 3, 1], [np.nan] * 3])
def test_the_update_follows_its_definition(count, fresh, variances):
    statistics = np.array([[5, -1, 2], [1e-3, 0, 0], variances, [8, 8, 0]], "f")
    state = [np.array([0, 0, not fresh], "f"), np.ones(3, "f"), np.array(count, "f")]
    operation, updated = Update(0.9, None, 1e-3, "warmup"), [np.empty_like(v) for v in state]
    run_kernel(Step(operation), [statistics, *state], updated)
    for actual, expected in zip(updated, operation.forward(statistics, *state), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("wrong", range(1, 6))
def test_a_tensor_of_the_wrong_size_is_refused(wrong):
    shapes = [(8, 3), (3,), (3,), (8, 1), (8, 3), (4, 3)]
    shapes[wrong] = (2,)
    arrays = [np.zeros(s, bool if i == 3 else "f") for i, s in enumerate(shapes)]
    with pytest.raises(RuntimeError, match="sizes disagree"):
        run_kernel(Step(BatchNorm((0,), 1e-3, False)), arrays[:4], arrays[4:])

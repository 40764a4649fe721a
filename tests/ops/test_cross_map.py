import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_norm import ops
from tests import reference
from tests.support import array, assert_close, dtype_of, normal, on_cpu, value_and_gradients


@pytest.mark.parametrize(
    ("shape", "axis", "size", "window", "beta", "fast"),
    [
        ((4, 7), (1,), 4, (1, 2), 0.75, False),
        ((9, 31, 29, 37), (3,), 5, (2, 2), 0.75, True),
        ((9, 37, 31, 29), (1,), 2, (0, 1), 0.5, True),
        ((3, 9, 101, 97), (1,), (3, 0), (3, 0), 0.6, True),
        ((9000, 9), (1,), 31, (15, 15), 1.0, True),
        ((2, 9, 8, 3), (1, 2), (1, 2), (1, 2), 0.75, False),
        ((700, 100), (1,), 10**9, (100, 100), 0.75, False),
    ],
)
def test_matches_float64(rng, kernel_calls, implementation, shape, axis, size, window, beta, fast):
    x, dy = normal(rng, shape, shape)
    options = {"alpha": 1.5, "beta": beta, "k": 2, "axis": axis, "implementation": implementation}

    y, (dx,) = value_and_gradients(lambda x: ops.cross_map_norm(x, size, **options), [x], dy)

    assert_close(y, reference.cross_map_norm(x, window, 1.5, beta, 2, axis))
    assert_close(dx, reference.cross_map_norm_gradient(dy, x, window, 1.5, beta, 2, axis))
    fast = fast and implementation == "auto" and on_cpu()
    assert {step.is_backward for step in kernel_calls()} == ({False, True} if fast else set())


@pytest.mark.backends("numpy", "torch")
@given(st.integers(1, 40), st.integers(0, 30), st.integers(0, 30))
def test_any_window(maps, before, after):
    x = normal(np.random.default_rng(maps), (2, maps))
    y = ops.cross_map_norm(x, [before, after], alpha=0.5)
    assert_close(y, reference.cross_map_norm(x, (before, after), 0.5, 0.75, 1, [1]))


@pytest.mark.backends("numpy")
def test_the_reference_gradient_matches_finite_differences(rng):
    x, dy, direction = normal(rng, *[(3, 6, 5)] * 3)
    rule = (1, 2), 1.5, 0.6, 2, (1, 2)
    slope = reference.directional_derivative(
        lambda x: reference.cross_map_norm(x, *rule), x, direction
    )
    gradient = reference.cross_map_norm_gradient(dy, x, *rule)
    assert (gradient * direction).sum() == pytest.approx((slope * dy).sum(), rel=1e-6)


@pytest.mark.parametrize("rows", [4, 4000])
@pytest.mark.parametrize("huge", [1e4, np.inf, np.nan])
def test_a_huge_map_stays_in_its_windows(rng, implementation, rows, huge):
    clean, dy = normal(rng, (rows, 21), (rows, 21))
    x = clean.copy()
    x[::2, -1] = huge

    y, (dx,) = value_and_gradients(
        lambda x: ops.cross_map_norm(x, alpha=1.0, implementation=implementation), [x], dy
    )

    rule = (2, 2), 1, 0.75, 1, [1]
    assert_close(y[:, :-3], reference.cross_map_norm(clean, *rule)[:, :-3])
    expected = reference.cross_map_norm_gradient(dy, clean, *rule)
    assert_close(dx[:, :-5], expected[:, :-5])
    assert_close(dx[1::2], expected[1::2])


@pytest.mark.parametrize("rows", [4, 4000])
def test_float16_squares_do_not_overflow(implementation, rows):
    x = np.full((rows, 20), 300, "float16")
    y = ops.cross_map_norm(x, implementation=implementation)
    assert dtype_of(y) == "float16"
    assert_close(y, reference.cross_map_norm(x, (2, 2), 1e-4, 0.75, 1, [1]), 2**-10)


def test_integers_and_empty_batches():
    y = ops.cross_map_norm(np.array([[3, 4]], "uint8"), 3, alpha=1, beta=0.5, k=75)
    assert_close(y, [[0.3, 0.4]])
    assert array(ops.cross_map_norm(np.zeros((0, 4), "float32"))).shape == (0, 4)

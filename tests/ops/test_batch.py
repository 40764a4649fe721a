import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_norm import ops
from tests import reference
from tests.support import BACKEND, array, assert_close, normal, on_cpu, value_and_gradients

CASES = {
    "small": ((6, 5, 4, 3), (3,)),
    "last": ((9, 31, 29, 37), (3,)),
    "first": ((9, 37, 31, 29), (1,)),
    "dense": ((700, 129), (1,)),
    "two axes": ((33, 7, 11, 40), (1, 3)),
    "no axis": ((300, 300), ()),
}


def draw(rng, shape, kept):
    features = tuple(shape[axis] for axis in kept)
    x, dy, gamma, beta = normal(rng, shape, shape, features, features)
    return x * 2 + 3, dy, gamma, beta, tuple(a for a in range(len(shape)) if a not in kept)


def away_from_the_kink(dy, preactivation):
    """Where rounding decides the side of the ReLU, either gradient is right."""
    return np.where(np.abs(preactivation) < 1e-4, 0, dy).astype("float32")


@pytest.mark.parametrize(
    ("case", "relu", "masked"),
    [(case, False, False) for case in CASES]
    + [("small", True, True), ("last", True, False), ("first", True, True), ("last", False, True)],
)
def test_training_matches_float64(rng, kernel_calls, implementation, case, relu, masked):
    shape, kept = CASES[case]
    x, dy, gamma, beta, reduced = draw(rng, shape, kept)
    mask = rng.random((shape[0], 1, shape[2], 1)) < 0.7 if masked else None
    dy = away_from_the_kink(dy, reference.batch_norm(x, gamma, beta, reduced, mask=mask))
    options = {"axis": kept, "mask": mask, "activation": "relu" if relu else None}

    y, gradients = value_and_gradients(
        lambda *inputs: ops.batch_norm(*inputs, **options, implementation=implementation),
        (x, gamma, beta),
        dy,
    )

    assert_close(y, reference.batch_norm(x, gamma, beta, reduced, mask=mask, relu=relu))
    expected = reference.batch_norm_gradients(dy, x, gamma, beta, reduced, mask=mask, relu=relu)
    for actual, wanted in zip(gradients, expected, strict=True):
        assert_close(actual, wanted)
    fast = implementation == "auto" and (case != "small" or BACKEND == "torch") and on_cpu()
    assert {step.is_backward for step in kernel_calls()} == ({False, True} if fast else set())


@pytest.mark.parametrize("case", ["small", "last", "first"])
def test_given_statistics_match_float64(rng, kernel_calls, implementation, case):
    shape, kept = CASES[case]
    x, dy, gamma, beta, reduced = draw(rng, shape, kept)
    inputs = [x, gamma, beta, normal(rng, gamma.shape), gamma**2 + 1]

    def truth(x, gamma, beta, *statistics, relu=True):
        return reference.batch_norm(x, gamma, beta, reduced, relu=relu, statistics=statistics)

    def ours(x, gamma, beta, mean, variance):
        options = {"axis": kept, "activation": "relu", "implementation": implementation}
        return ops.batch_norm(x, gamma, beta, mean=mean, variance=variance, **options)

    dy = away_from_the_kink(dy, truth(*inputs, relu=False))
    y, gradients = value_and_gradients(ours, inputs, dy)

    assert_close(y, truth(*inputs))
    for i, gradient in enumerate(gradients):
        slope = reference.directional_derivative(
            lambda v, i=i: truth(*inputs[:i], v, *inputs[i + 1 :]), inputs[i], 1, step=1e-7
        )
        assert_close(gradient, (slope * dy).sum(reduced if i else ()))
    assert bool(kernel_calls()) == (implementation == "auto" and case != "small" and on_cpu())


@pytest.mark.backends("numpy")
@pytest.mark.parametrize("relu", [False, True])
def test_the_reference_gradient_matches_finite_differences(rng, relu):
    x, dy, gamma, beta, reduced = draw(rng, (6, 5, 4), (1,))
    inputs, options = [x, gamma, beta], {"mask": rng.random((6, 1, 4)) < 0.7, "relu": relu}
    for i, gradient in enumerate(reference.batch_norm_gradients(dy, *inputs, reduced, **options)):
        direction = rng.standard_normal(gradient.shape)
        slope = reference.directional_derivative(
            lambda v, i=i: reference.batch_norm(
                *inputs[:i], v, *inputs[i + 1 :], reduced, **options
            ),
            inputs[i],
            direction,
        )
        assert (gradient * direction).sum() == pytest.approx((slope * dy).sum(), rel=1e-6)


@pytest.mark.parametrize(("examples", "size"), [(12, 4), (14, 4), (3, 4), (5, 1)])
def test_ghost_batches_are_normalized_apart(rng, implementation, examples, size):
    x, dy, gamma, beta, reduced = draw(rng, (examples, 900, 20), (2,))
    options = {"virtual_batch_size": size, "implementation": implementation}

    y, gradients = value_and_gradients(
        lambda *v: ops.batch_norm(*v, **options), (x, gamma, beta), dy
    )

    groups = reference.ghost_batches(examples, size)
    parts = [reference.batch_norm_gradients(dy[g], x[g], gamma, beta, reduced) for g in groups]
    assert_close(
        y, np.concatenate([reference.batch_norm(x[g], gamma, beta, reduced) for g in groups])
    )
    assert_close(gradients[0], np.concatenate([part[0] for part in parts]))
    assert_close(gradients[1], sum(part[1] for part in parts))
    assert_close(gradients[2], sum(part[2] for part in parts))


@pytest.mark.backends("tensorflow", "torch", "numpy")
@given(st.data())
def test_moments_over_any_axes(data):
    shape = data.draw(st.lists(st.integers(1, 5), min_size=1, max_size=5))
    reduced = tuple(data.draw(st.sets(st.integers(0, len(shape) - 1))))
    offset = data.draw(st.sampled_from([0, 1e3, -1e6]))
    rng = np.random.default_rng(len(shape))
    x, mask = normal(rng, shape) + np.float32(offset), rng.random(shape) < 0.8

    mean, variance = ops.moments(x, reduce_axes=reduced, mask=mask, keepdims=True)

    expected = reference.moments(x, reduced, mask)
    assert_close(mean, expected[0])
    assert_close(variance, expected[1])


def test_moments_have_gradients(rng):
    x, dy = normal(rng, (40, 3), (2, 3))
    _, (dx,) = value_and_gradients(lambda x: keras.ops.stack(ops.moments(x)), [x + 100], dy)
    assert_close(dx, (dy[0] + dy[1] * 2 * (x - x.mean(0))) / 40)


def test_spellings_of_the_axes_agree(rng):
    x = normal(rng, (4, 3, 2, 5))
    expected = array(ops.batch_norm(x, axis=(1, 3)))
    for axis in ([1, 3], (-1, 1), np.array([3, -3]), (np.int64(1), np.int32(3)), range(1, 4, 2)):
        np.testing.assert_array_equal(array(ops.batch_norm(x, axis=axis)), expected)
    np.testing.assert_array_equal(array(ops.batch_norm(x.tolist(), reduce_axes=[0, -2])), expected)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"gamma": np.ones(4)}, r"`gamma` must have the shape \(3,\)"),
        ({"mean": np.ones(3)}, "both `mean` and `variance`"),
        ({"axis": -1, "reduce_axes": 0}, "not both"),
        ({"axis": 0, "virtual_batch_size": 2}, "`virtual_batch_size`"),
        ({"mask": np.ones(5)}, "`mask` must broadcast"),
    ],
)
def test_bad_arguments(options, cause):
    with pytest.raises(ValueError, match=cause):
        ops.batch_norm(np.ones((4, 3), "float32"), **options)

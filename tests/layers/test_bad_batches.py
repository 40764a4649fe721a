"""Inputs on which other implementations go wrong, with every implementation."""

import keras
import numpy as np
import pytest

from keras_norm import MovingStatsNormalization
from tests import reference
from tests.support import array, assert_close, dtype_of, entries, gradients, normal, on_cpu

ONES, ZEROS = np.ones(4), np.zeros(4)
ROWS = 16384


@pytest.fixture(params=[(256, "auto"), *((ROWS, name) for name in entries())], ids=str)
def case(request, rng, every_name):
    rows, implementation = request.param
    if implementation == "native" and (
        "empty" in request.node.name or "virtual" in request.node.name
    ):
        implementation, rows = "closed_form", 256  # What serves them on an accelerator.
    if implementation == "triton" and on_cpu():
        rows = 384  # Three programs. The interpreter takes minutes over more.

    if implementation == "numba" and "empty" in request.node.name:
        implementation = "auto"  # No kernel takes an empty tensor.

    def layer(**options):
        built = MovingStatsNormalization(implementation=implementation, **options)
        built.build((None, 4))
        return built

    return normal(rng, (rows, 4)), layer


def state(layer):
    return [array(weight) for weight in layer.non_trainable_variables]


def gradients_of(layer, x, dy, **options):
    def call(x, gamma, beta):
        with keras.StatelessScope([(layer.gamma, gamma), (layer.beta, beta)]):
            return layer(x, **options)

    return [array(g) for g in gradients(call, [x, layer.gamma.value, layer.beta.value], dy)]


@pytest.mark.parametrize("mean", [1e4, -1e6])
@pytest.mark.parametrize("outlier", [0, 3e4])
def test_large_means(rng, case, mean, outlier):
    x, make = case
    x += np.float32(mean)
    x[0] += outlier
    layer, dy = make(), normal(rng, x.shape)
    expected = reference.batch_norm_gradients(dy, x, ONES, ZEROS, (0,))
    for actual, wanted in zip(gradients_of(layer, x, dy, training=True), expected, strict=True):
        assert_close(actual, wanted)
    y = array(layer(x, training=True))
    np.testing.assert_allclose(y, reference.batch_norm(x, ONES, ZEROS, (0,)), rtol=0, atol=1e-4)
    assert_close(layer.moving_variance, x.astype("float64").var(0))
    assert_close(layer(x), reference.batch_norm(x, ONES, ZEROS, (0,), statistics=state(layer)[:2]))


@pytest.mark.parametrize("rows", [65536, 2**21])
def test_long_batches(rng, implementation, rows):
    x = normal(rng, (rows, 2)) + np.float32(1e4)
    x[0, 0] = 0
    y = array(MovingStatsNormalization(implementation=implementation)(x, training=True))
    expected = reference.batch_norm(x, ONES[:2], ZEROS[:2], (0,))
    np.testing.assert_allclose(y[1:], expected[1:], rtol=0, atol=1e-4)


def test_a_large_mean_under_a_mask(case):
    x, make = case
    mask = np.arange(len(x)) > 100
    x[mask] += np.float32(1e6)
    y = array(make()(x, training=True, mask=mask))
    assert_close(y[mask], reference.batch_norm(x[mask], ONES, ZEROS, (0,)))


def test_a_constant_gives_exactly_beta(case):
    x, make = case
    layer = make(beta_initializer=keras.initializers.Constant(0.25))
    x = np.tile(np.float32([1e6 + 0.1, -0.37, 1e20, 0]), (len(x) + 1, 1))
    assert np.all(array(layer(x, training=True)) == 0.25)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 1e20])
@pytest.mark.parametrize("options", [{"activation": "relu"}, {"renorm": True}], ids=str)
def test_a_feature_that_is_not_finite_keeps_its_statistics(case, bad, options):
    x, make = case
    layer = make(**options)
    layer(x, training=True)
    before = state(layer)
    x = x + 1
    x[7, 2] = bad

    y = array(layer(x, training=True))

    assert np.isfinite(y).all(0).tolist() == [True, True, False, True]
    for old, new in zip(before[:-2], state(layer), strict=False):
        assert new[2] == old[2]
        assert np.isfinite(new).all()
    assert state(layer)[0][0] > 0.5


def test_a_float16_overflow_reaches_loss_scaling_and_not_the_statistics(case):
    x, make = case
    x = x.astype("float16")
    x[3, 1] = np.inf
    layer = make(dtype="mixed_float16")
    assert not np.isfinite(array(layer(x, training=True))[:, 1]).any()
    assert (state(layer)[0][1], state(layer)[1][1]) == (0, 1)


@pytest.mark.parametrize("options", [{}, {"renorm": True, "virtual_batch_size": 100}], ids=str)
@pytest.mark.parametrize("how", ["empty", "masked"])
def test_a_batch_without_values_changes_nothing(case, how, options):
    x, make = case
    layer = make(**options)
    layer(x + 3, training=True)
    before = state(layer)
    x, mask = (x[:0], None) if how == "empty" else (x, np.zeros(len(x), bool))

    results = gradients_of(layer, x, x, training=True, mask=mask)
    y = array(layer(x, training=True, mask=mask))

    assert y.shape == x.shape
    assert all(np.isfinite(result).all() for result in (y, *results))
    for old, new in zip(before, state(layer), strict=True):
        np.testing.assert_array_equal(new, old)


@pytest.mark.parametrize("training", [True, False])
def test_values_that_are_masked_and_not_finite_reach_nothing(rng, case, training):
    x, make = case
    dy, mask = normal(rng, x.shape), np.arange(len(x)) >= 3
    x[:3] = [[np.nan], [np.inf], [-np.inf]]
    layer, clean = make(), make()

    dx, *dweights = gradients_of(layer, x, dy, training=training, mask=mask)
    y = array(layer(x, training=training, mask=mask))

    expected_dx, *expected = gradients_of(clean, x[3:], dy[3:], training=training)
    assert_close(y, np.pad(array(clean(x[3:], training=training)), [(3, 0), (0, 0)]))
    assert_close(dx, np.pad(expected_dx, [(3, 0), (0, 0)]))
    for actual, wanted in zip(dweights + state(layer), expected + state(clean), strict=True):
        assert_close(actual, wanted)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_pure_half_precision_keeps_statistics_in_float32(case, dtype):
    x, make = case
    layer = make(dtype=dtype)
    layer.set_weights([ONES, ZEROS, ONES * 9.99, ONES * 1e5])
    x = keras.ops.cast(x * 400 + 10, dtype)
    layer(x, training=True)
    assert {dtype_of(weight) for weight in layer.non_trainable_weights} == {"float32"}
    assert_close(layer.moving_mean, 0.99 * 9.99 + 0.01 * array(x).mean(0))
    assert_close(layer.moving_variance, 0.99 * 1e5 + 0.01 * array(x).var(0))


def test_float32_input_is_centred_before_it_is_rounded(case):
    x, make = case
    x += 1000
    y = make(dtype="mixed_bfloat16")(x, training=True)
    assert dtype_of(y) == "bfloat16"
    np.testing.assert_allclose(array(y), reference.batch_norm(x, ONES, ZEROS, (0,)), 2**-8, 1e-5)

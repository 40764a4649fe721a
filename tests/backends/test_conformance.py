"""One suite for every entry of the table of implementations, against float64."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_norm import MovingStatsNormalization, ops
from tests import reference
from tests.support import BACKEND, array, assert_close, normal, on_cpu, value_and_gradients

LAYOUTS = {"last": ((5, 9, 7, 24), 3), "first": ((5, 6, 9, 8), 1), "rows": ((150, 19), 1)}
ROUNDING = {"float32": 2e-5, "float16": 2**-9, "bfloat16": 2**-6}


def rounded(dtype, *arrays):
    return [array(keras.ops.cast(a, dtype)).astype("float32") for a in arrays]


def check_norm(entry, shape, axis, activation, *, training, added, masked=False, dtype="float32"):
    rng, reduced = np.random.default_rng(0), tuple(a for a in range(len(shape)) if a != axis)
    x, dy, residual, gamma, beta, mean = normal(rng, *[shape] * 3, *[shape[axis]] * 3)
    x, dy, residual = rounded(dtype, x * 2 + 3, dy, residual * added)
    gamma, fixed = gamma * 2, {} if training else {"mean": mean + 3, "variance": mean**2 + 2}
    mask = rng.random((shape[0], *[1] * (len(shape) - 2), shape[-1])) < 0.8 if masked else None
    options = {"mask": mask, "statistics": tuple(fixed.values()) or None}
    z = reference.batch_norm(x, gamma, beta, reduced, **options) + residual
    dy = reference.away_from_kinks(dy, z, 1e-3 if dtype == "float32" else 0.1)

    def ours(x, gamma, beta, residual=None):
        x, residual = (t if t is None else keras.ops.cast(t, dtype) for t in (x, residual))
        options = {"axis": axis, "mask": mask, "activation": activation, "implementation": entry}
        return ops.batch_norm(x, gamma, beta, residual=residual, **fixed, **options)

    y, found = value_and_gradients(ours, [x, gamma, beta, *[residual] * added], dy)

    function = reference.ACTIVATIONS[activation]
    dz = dy * reference.directional_derivative(function, z, 1, step=1e-6)
    expected = reference.batch_norm_gradients(dz, x, gamma, beta, reduced, mask=mask)
    if not training:
        unit = reference.batch_norm(x, gamma**0, 0 * beta, reduced, **options)
        scale = np.expand_dims(gamma / np.sqrt(fixed["variance"] + 1e-3), reduced)
        expected = dz * scale, (dz * unit).sum(reduced), dz.sum(reduced)
    for actual, wanted in zip((y, *found), (function(z), *expected, dz), strict=False):
        assert_close(actual, wanted, ROUNDING[dtype])


@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
@pytest.mark.parametrize(
    ("layout", "training", "added"),
    [("last", True, True), ("first", True, False), ("rows", False, True)],
)
def test_activations_and_residuals(entry, activation, layout, training, added):
    check_norm(entry, *LAYOUTS[layout], activation, training=training, added=added)


@pytest.mark.parametrize(("layout", "training"), [("first", True), ("last", True), ("last", False)])
def test_masks(entry, layout, training):
    check_norm(entry, *LAYOUTS[layout], "silu", training=training, added=True, masked=True)


@pytest.mark.backends("torch")
@pytest.mark.parametrize("activation", ["linear", "relu"])
@pytest.mark.parametrize("dtype", ROUNDING)
def test_masks_in_each_precision(entry, activation, dtype):
    options = {"training": True, "added": True, "masked": True, "dtype": dtype}
    check_norm(entry, *LAYOUTS["first"], activation, **options)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("layout", "training"), [("last", True), ("first", False)])
def test_half_precision(entry, dtype, layout, training):
    check_norm(entry, *LAYOUTS[layout], "relu", training=training, added=True, dtype=dtype)


@pytest.mark.backends("torch")
@settings(max_examples=10)
@given(st.lists(st.sampled_from([3, 4, 17]), min_size=2, max_size=4), st.integers(0, 3))
def test_any_shape_and_axis(entry, shape, axis):
    check_norm(entry, tuple(shape), axis % len(shape), "relu", training=True, added=True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("layout", "window"), [("last", (2, 2)), ("first", (1, 2))])
def test_cross_map(rng, entry, dtype, layout, window):
    shape, axis = LAYOUTS[layout]
    x, dy = rounded(dtype, *normal(rng, shape, shape))
    options = {"alpha": 0.5, "axis": axis, "implementation": entry}
    y, (dx,) = value_and_gradients(
        lambda x: ops.cross_map_norm(keras.ops.cast(x, dtype), window, **options), [x], dy
    )
    rule = window, 0.5, 0.75, 1, [axis]
    assert_close(y, reference.cross_map_norm(x, *rule), ROUNDING[dtype])
    assert_close(dx, reference.cross_map_norm_gradient(dy, x, *rule), ROUNDING[dtype])


def test_scale_and_shift(rng, entry):
    x, dy, scale, shift = normal(rng, (70, 5), (70, 5), 5, 5)
    if entry == "triton":
        with pytest.raises(ValueError, match="no Triton kernel"):
            ops.scale_shift(x, scale, shift, implementation=entry)
        return
    y, found = value_and_gradients(
        lambda *v: ops.scale_shift(*v, implementation=entry), [x, scale, shift], dy
    )
    x, dy = np.float64(x), np.float64(dy)
    expected = x * scale + shift, dy * scale, (dy * x).sum(0), dy.sum(0)
    for actual, wanted in zip((y, *found), expected, strict=True):
        assert_close(actual, wanted)


@pytest.mark.parametrize("warmup", [True, False])
@pytest.mark.parametrize("in_a_step", [False, True])
def test_moving_statistics(rng, entry, warmup, in_a_step):
    layer = MovingStatsNormalization(1, 0.9, warmup=warmup, implementation=entry)
    model, expected = keras.Sequential([layer]), np.array([[0.0] * 6, [1.0] * 6])
    model.compile("sgd", "mse", jit_compile=BACKEND == "jax")
    for step in range(5):
        if step == 3:  # That ends a warm-up.
            layer.moving_variance.assign(np.r_[array(layer.moving_variance)[:5], 7])
            expected[1, 5] = 7
        x = normal(rng, LAYOUTS["first"][0]) * 2 + step
        model.train_on_batch(x, x) if in_a_step else layer(x, training=True)
        momentum = step / (step + 19) if warmup and step < 3 else 0.9
        expected += (1 - momentum) * (np.squeeze(reference.moments(x, (0, 2, 3))[:2]) - expected)
        assert_close(np.array(layer.get_weights()[2:]), expected)


def test_only_the_named_entry_runs_a_cpu_kernel(entry, kernel_calls):
    check_norm(entry, (2**12, 16), 1, "relu", training=True, added=False)
    assert len({kernel.is_backward for kernel in kernel_calls()}) == 2 * (entry == "numba")


@pytest.mark.backends("jax", "tensorflow", "torch", "numpy")
def test_a_named_entry_gives_the_reason_why_it_cannot_serve():
    x = np.ones((4, 5, 6), "float32")
    reason = "one axis only" if on_cpu() and BACKEND != "numpy" else "the device|plain operations"
    with pytest.raises(ValueError, match=f"'numba' cannot serve.*({reason})"):
        ops.cross_map_norm(x, axis=(1, 2), implementation="numba")
    with pytest.raises(ValueError, match=r"'triton' cannot serve.*(PyTorch|CUDA|one axis)"):
        ops.cross_map_norm(x, axis=(1, 2), implementation="triton")


@pytest.mark.skipif(not on_cpu(), reason="Numba serves the CPU")
def test_a_named_entry_does_not_stop_keras_from_inferring_shapes(rng, kernel_calls):
    class Block(keras.Layer):
        def build(self, shape):
            self.norm = MovingStatsNormalization(implementation="numba")

        def call(self, x):
            return self.norm(x)

    model, x = keras.Sequential([keras.Input((3,)), Block()]), normal(rng, (4, 3))
    assert_close(model.predict_on_batch(x), x / np.sqrt(1.001))
    assert kernel_calls()

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import ops as K

from keras_norm import ops
from tests.support import BACKEND, assert_close, dtype_of, normal, on_cpu, value_and_gradients

LARGE = (9, 31, 29, 37)


def summed_to(gradient, shape):
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    return gradient.sum(tuple(i for i, n in enumerate(padded) if n == 1)).reshape(shape)


@pytest.mark.parametrize(
    ("shape", "scale_shape", "shift_shape", "shift_first", "fast"),
    [
        ((4, 3), (3,), (4, 1), False, False),
        ((4, 3), (), (4, 3), True, False),
        (LARGE, (37,), (37,), False, True),
        (LARGE, (31, 1, 1), (37,), True, True),
        (LARGE, (9, 1, 1, 37), (), False, True),
        (LARGE, (), (), True, True),
        (LARGE, LARGE, (37,), False, False),
    ],
)
def test_matches_float64(
    rng, kernel_calls, implementation, shape, scale_shape, shift_shape, shift_first, fast
):
    *inputs, dy = normal(rng, shape, scale_shape, shift_shape, shape)
    dy += 1
    options = {"shift_first": shift_first, "implementation": implementation}

    y, (dx, dscale, dshift) = value_and_gradients(
        lambda *v: ops.scale_shift(*v, **options), inputs, dy
    )

    x, scale, shift, dy = (a.astype("float64") for a in (*inputs, dy))
    assert_close(y, scale * (x + shift) if shift_first else scale * x + shift)
    assert_close(dx, dy * scale)
    assert_close(dscale, summed_to(dy * (x + shift if shift_first else x), scale_shape))
    assert_close(dshift, summed_to(dy * scale if shift_first else dy, shift_shape))
    assert bool(kernel_calls()) == (fast and implementation == "auto" and on_cpu())


@pytest.mark.parametrize("rows", [1, 2**16])
def test_shifting_first_does_not_cancel(rows):
    x = np.full((rows, 2), 1e7 + 1, "float32")
    assert_close(ops.scale_shift(x, 0.3, -1e7, shift_first=True), np.full(x.shape, 0.3))


@pytest.mark.backends("jax", "tensorflow", "torch", "numpy")
@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "int32", "int64"])
@given(scale=st.integers(-(2**70), 2**70), shift=st.integers(-300, 300))
def test_integers_are_exact_and_wrap(dtype, scale, shift):
    dtype = "int32" if (dtype, BACKEND) == ("int64", "jax") else dtype
    limits = np.iinfo(dtype)
    values = [limits.min, 0, 1, 77, limits.max]

    y = ops.scale_shift(np.array(values, dtype), scale, np.int16(shift))

    assert dtype_of(y) == dtype
    wrapped = [(v * scale + shift - limits.min) % 2**limits.bits + limits.min for v in values]
    assert K.convert_to_numpy(y).tolist() == wrapped


@pytest.mark.parametrize("scale", [0.5, np.float32(0.5), np.array([0.5, 0.5]), [0.5]])
def test_a_scale_is_never_truncated(scale):
    y = ops.scale_shift(np.array([1, 3], "uint8"), scale, 1)
    assert dtype_of(y) == "float32"
    assert_close(y, [1.5, 2.5])


@pytest.mark.backends("jax")
def test_integers_that_jax_would_cut_are_refused():
    with pytest.raises(ValueError, match="beyond 32 bits"):
        ops.scale_shift(np.array([2**40]), 1)


@pytest.mark.parametrize("shape", [(4,), (2, 4, 3), (2, 1)])
def test_operands_must_broadcast_without_enlarging(shape):
    with pytest.raises(ValueError, match="`scale` must broadcast"):
        ops.scale_shift(np.ones((1, 3)), np.ones(shape))

"""Under the thresholds that users have, large tensors reach the kernels and small ones do not."""

import keras
import numpy as np
import pytest

from keras_norm import CrossMapNormalization, MovingStatsNormalization, ScaleShift
from tests import reference
from tests.support import BACKEND, assert_close, normal, on_cpu, value_and_gradients


@pytest.mark.real_thresholds
@pytest.mark.parametrize(("shape", "large"), [((5, 7, 11, 67), False), ((9, 61, 59, 67), True)])
def test_all_three_layers(rng, kernel_calls, shape, large):
    x, dy, gamma, beta = normal(rng, shape, shape, 67, 67)
    layers = MovingStatsNormalization(), CrossMapNormalization(alpha=0.5), ScaleShift()
    for layer in layers:
        layer.build(shape)
    layers[2].set_weights([gamma, beta])

    def model(x):
        with keras.StatelessScope():
            return layers[2](layers[1](layers[0](x, training=True)))

    y, (dx,) = value_and_gradients(model, [x], dy)

    norm, rule = (np.ones(67), np.zeros(67), (0, 1, 2)), ((2, 2), 0.5, 0.75, 1, [3])
    hidden = reference.batch_norm(x, *norm)
    assert_close(y, reference.cross_map_norm(hidden, *rule) * gamma + beta)
    dhidden = reference.cross_map_norm_gradient(dy * gamma, hidden, *rule)
    assert_close(dx, reference.batch_norm_gradients(dhidden, x, *norm)[0])
    expected = {"BatchNorm", "CrossMapNorm"} | (set() if BACKEND == "jax" else {"ScaleAndShift"})
    always = {"BatchNorm"} if BACKEND == "torch" else set()
    served = {step.operation for step in kernel_calls() if step.is_backward}
    assert served == ((expected if large else always) if on_cpu() else set())


def assert_served_under_xla(kernel_calls, operation):
    served = {kernel.operation for kernel in kernel_calls() if not kernel.is_backward}
    assert served == {operation}


@pytest.mark.backends("jax", "tensorflow")
@pytest.mark.skipif(not on_cpu(), reason="Numba serves the CPU")
@pytest.mark.parametrize(
    ("reader", "examples", "kernel"),
    [
        (keras.layers.ReLU, 8, "Measure"),
        (lambda: keras.layers.Dense(2), 128, "BatchNorm"),
        (keras.layers.Identity, 8, "BatchNorm"),
        (keras.layers.Identity, 128, "Measure"),
    ],
)
def test_xla_writes_an_output_that_it_may_fuse(rng, kernel_calls, reader, examples, kernel):
    x = normal(rng, (examples, 160, 30))
    norm = MovingStatsNormalization()
    model = keras.Sequential([keras.Input(batch_shape=x.shape), norm, reader()])
    model.compile("sgd", lambda _, y: keras.ops.mean(y), jit_compile=True)
    model.train_on_batch(x, x[:, 0, 0])
    assert_served_under_xla(kernel_calls, kernel)
    assert_close(norm.moving_variance, reference.moments(x, (0, 1))[1].ravel())


@pytest.mark.backends("jax", "tensorflow")
@pytest.mark.skipif(not on_cpu(), reason="Numba serves the CPU")
@pytest.mark.parametrize(("axis", "masked", "offset"), [(2, False, 1e6), (1, True, 0)])
def test_training_with_the_output_left_to_xla(rng, kernel_calls, axis, masked, offset):
    shape, reduced = (8, 70, 70), (0, 3 - axis)
    x, dy, gamma, beta = normal(rng, shape, shape, 70, 70)
    x, mask = x + np.float32(offset), rng.random((8, 1, 70)) < (0.8 if masked else 2)
    norm = MovingStatsNormalization(axis, activation="tanh")  # It is not fused.
    inputs = [keras.Input(shape[1:]), keras.Input(mask.shape[1:], dtype="bool")][: 1 + masked]
    model = keras.Model(inputs, norm(inputs[0], mask=inputs[1] if masked else None))
    norm.set_weights([gamma, beta, *norm.get_weights()[2:]])
    model.compile(keras.optimizers.SGD(1.0), lambda dy, y: keras.ops.sum(dy * y), jit_compile=True)
    data = [x, mask][: 1 + masked]
    (loss,) = model.fit(data, dy, batch_size=8, shuffle=False, verbose=0).history["loss"]

    y = np.tanh(reference.batch_norm(x, gamma, beta, reduced, mask=mask))
    _, *steps = reference.batch_norm_gradients(dy * (1 - y**2), x, gamma, beta, reduced, mask=mask)
    mean, variance = (part.ravel() for part in reference.moments(x, reduced, mask)[:2])
    assert loss == pytest.approx((dy * y).sum(), abs=2e-3)
    expected = gamma - steps[0], beta - steps[1], mean, variance
    for actual, wanted in zip(norm.weights, expected, strict=True):
        assert_close(actual, wanted)
    assert_served_under_xla(kernel_calls, "Measure")

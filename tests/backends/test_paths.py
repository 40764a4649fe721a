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

import keras
import numpy as np
import pytest

from keras_norm import ops
from tests.support import array, assert_close, normal


def everything(x, mask):
    mean, variance = ops.moments(x, mask=mask)
    y = ops.batch_norm(x, np.arange(3.0), mean=mean, variance=variance, activation="tanh")
    y = ops.batch_norm(y, beta=mean, activation="relu", virtual_batch_size=2)
    return ops.scale_shift(ops.cross_map_norm(y, (0, 1), alpha=1), [1, 2, 3], x, shift_first=True)


def test_keras_tensors_build_a_model_that_saves(rng, tmp_path):
    inputs = [keras.Input((None, 3)), keras.Input((None,), dtype="bool")]
    model = keras.Model(inputs, everything(*inputs))
    assert model.output.shape == (None, None, 3)
    model.save(tmp_path / "model.keras")

    data = [normal(rng, (4, 5, 3)), rng.random((4, 5)) < 0.7]
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(data), array(everything(*data)))


def test_a_variable_would_be_lost_in_a_functional_model():
    with pytest.raises(ValueError, match="`scale` is a variable"):
        ops.scale_shift(keras.Input((3,)), keras.Variable(np.ones(3, "float32")))

import keras
import numpy as np
import pytest

from keras_norm import ScaleShift
from tests.support import array, assert_close, dtype_of, normal, value_and_gradients


@pytest.mark.parametrize("shift_first", [False, True])
@pytest.mark.parametrize(
    ("options", "gamma_shape", "beta_shape"),
    [
        ({}, (5,), (5,)),
        ({"axis": 1}, (3, 1, 1), (3, 1, 1)),
        ({"axis": [3, 1], "shift_axis": ()}, (3, 1, 5), ()),
        ({"axis": (), "shift_axis": -2}, (), (2, 1)),
    ],
)
def test_learned_weights_broadcast_separately(rng, options, gamma_shape, beta_shape, shift_first):
    x, gamma, beta = normal(rng, (4, 3, 2, 5), gamma_shape, beta_shape)
    layer = ScaleShift(**options, shift_first=shift_first)
    layer.build((None, 3, 2, 5))
    layer.set_weights([gamma.squeeze(), beta.squeeze()])
    assert_close(layer(x), gamma * (x + beta) if shift_first else gamma * x + beta)


@pytest.mark.parametrize(
    ("scale", "shift", "weights", "expected"),
    [
        (1, 0, [], 3),
        (2.5, False, [], 7.5),
        (False, -1, [], 2),
        (True, 4, ["gamma"], 7),
        (0, True, ["beta"], 0),
        (False, False, [], 3),
    ],
)
def test_fixed_absent_and_learned(scale, shift, weights, expected):
    layer = ScaleShift.from_config(ScaleShift(scale=scale, shift=shift).get_config())
    assert_close(layer(np.full((1, 1), 3.0)), [[expected]])
    assert [weight.name for weight in layer.weights] == weights


def test_call_time_tensors_replace_fixed_values_and_get_gradients(rng):
    x, scale, shift, dy = normal(rng, (4, 2, 3), (4, 1, 3), (3,), (4, 2, 3))
    y, (_, dscale, dshift) = value_and_gradients(
        ScaleShift(scale=7, shift=False), (x, scale, shift), dy
    )
    assert_close(y, scale * x + shift)
    assert_close(dscale, (dy * x).sum(1, keepdims=True))
    assert_close(dshift, dy.sum((0, 1)))


def test_numbers_may_be_given_by_position():
    assert_close(ScaleShift(scale=False, shift=False)(np.ones((1, 1)), 2, 0.5), [[2.5]])


def test_conditioning_in_a_saved_model(rng, tmp_path):
    inputs = keras.Input((None, 3)), keras.Input((1, 3))
    model = keras.Model(inputs, ScaleShift(scale=False)(inputs[0], scale=inputs[1]))
    model.save(tmp_path / "model.keras")
    x, scale = normal(rng, (5, 2, 3), (5, 1, 3))
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(loaded.predict((x, scale), batch_size=2, verbose=0), x * scale)


def test_a_learned_operand_takes_no_tensor():
    with pytest.raises(ValueError, match="learns its shift"):
        ScaleShift(scale=False)(np.ones((2, 3)), shift=np.ones(3))


@pytest.mark.parametrize(
    ("options", "dtype", "expected"),
    [
        ({"scale": 2, "shift": -255}, "float32", 145),
        ({"scale": 2, "shift": -1}, "float32", 399),
        ({"scale": 2, "shift": -1, "dtype": "uint8"}, "uint8", 143),
        ({"scale": 2, "shift": -1, "keep_integers": True}, "uint8", 143),
        ({"scale": 2.0, "shift": -1}, "float32", 399),
        ({"shift": 1}, "float32", 201),
    ],
)
def test_the_dtype_of_integer_inputs_in_a_model(options, dtype, expected):
    inputs = keras.Input((1,), dtype="uint8")
    model = keras.Model(inputs, ScaleShift(**options)(inputs))
    y = model(np.array([[200]], "uint8"))
    assert dtype_of(y) == model.output.dtype == dtype
    assert array(y).item() == expected


@pytest.mark.backends("tensorflow", "torch", "numpy")
def test_int64_keeps_every_digit():
    y = ScaleShift(scale=3, shift=False)(np.array([[2**60 + 1]]), shift=np.array([2**40]))
    assert keras.ops.convert_to_numpy(y).item() == 3 * (2**60 + 1) + 2**40

"""The layers inside models: kinds of model, masks, dtypes and files."""

import pickle

import keras
import numpy as np
import pytest

import keras_norm
from keras_norm import CrossMapNormalization, MovingStatsNormalization, ScaleShift
from tests import reference
from tests.support import (
    BACKEND,
    array,
    assert_close,
    dtype_of,
    normal,
    on_cpu,
    run_python,
    value_and_gradients,
)

EVERY_BACKEND = pytest.mark.backends("jax", "tensorflow", "torch", "numpy", "openvino")


def three_layers(**options):
    random = {
        "gamma_initializer": keras.initializers.RandomUniform(1, 2, 0),
        "beta_initializer": "ones",
    }
    return [
        MovingStatsNormalization(np.int64(-1), activation="relu", **random, **options),
        CrossMapNormalization([1, 2], alpha=np.float32(0.5), **options),
        ScaleShift(shift_axis=(), **random, **options),
    ]


def truth(layers, x, training=False):
    gamma, beta, *moving = map(array, layers[0].weights)
    reduced, statistics = tuple(range(x.ndim - 1)), None if training else moving
    y = reference.batch_norm(x, gamma, beta, reduced, relu=True, statistics=statistics)
    y = reference.cross_map_norm(y, (1, 2), 0.5, 0.75, 1, [x.ndim - 1])
    return y * array(layers[2].gamma) + array(layers[2].beta)


@keras.saving.register_keras_serializable("tests")
class ThreeLayerModel(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.parts = three_layers()

    def build(self, shape):
        for layer in self.parts:
            layer.build(shape)

    def call(self, x, training=None):
        for layer in self.parts:
            x = layer(x)
        return x


def make_model(kind):
    if kind == "subclassed":
        model = ThreeLayerModel()
        model.build((None, None, None, 6))
        return model, model.parts
    layers, inputs = three_layers(), keras.Input((None, None, 6))
    if kind == "sequential":
        return keras.Sequential([inputs, *layers]), layers
    return keras.Model(inputs, layers[2](layers[1](layers[0](inputs)))), layers


@pytest.mark.parametrize("kind", ["sequential", "functional", "subclassed"])
def test_train_save_and_reload(rng, tmp_path, kernel_calls, kind):
    model, layers = make_model(kind)
    model.compile("sgd", "mse")
    x = normal(rng, (10, 60, 50, 6)) + 2
    model.fit(x, x, batch_size=4, verbose=0)
    assert array(layers[0].update_count) == 3
    assert not on_cpu() or {s.operation for s in kernel_calls() if s.is_backward} >= {
        "BatchNorm",
        "CrossMapNorm",
    }

    model.save(tmp_path / "model.keras")
    model.save_weights(tmp_path / "model.weights.h5")
    reweighted, _ = make_model(kind)
    reweighted.load_weights(tmp_path / "model.weights.h5")
    loaded = keras.saving.load_model(tmp_path / "model.keras", keras_norm.custom_objects())
    other_size = normal(rng, (2, 3, 4, 6))
    for copy in (loaded, reweighted, pickle.loads(pickle.dumps(model))):
        assert_close(copy(other_size), truth(layers, other_size))
        for actual, expected in zip(copy.get_weights(), model.get_weights(), strict=True):
            np.testing.assert_array_equal(actual, expected)


@pytest.mark.backends("jax", "tensorflow")  # PyTorch's compiler has a test of its own.
def test_jit_compile_on_and_off_agree(rng):
    x, weights = normal(rng, (4, 60, 50, 6)), []
    for jit_compile in (False, True):
        model, _ = make_model("sequential")
        model.compile("sgd", "mse", jit_compile=jit_compile)
        model.fit(x, x, epochs=2, shuffle=False, verbose=0)
        weights.append(model.get_weights())
    for compiled, plain in zip(*weights, strict=True):
        assert_close(compiled, plain)


@EVERY_BACKEND
def test_predict(rng):
    model, layers = make_model("functional")
    layers[0].moving_mean.assign(normal(rng, 6))
    x = normal(rng, (5, 3, 4, 6))
    assert_close(model.predict(x, batch_size=3, verbose=0), truth(layers, x))


def test_masks_pass_through_and_count(rng):
    tokens = np.array([[1, 2, 0, 0], [3, 1, 2, 0], [2, 0, 0, 0]])
    embedding, last = keras.layers.Embedding(4, 6, mask_zero=True), MovingStatsNormalization()
    body = keras.Sequential([keras.Input((None,), dtype="int32"), embedding, *three_layers()])
    expected = array(body(tokens, training=True))[tokens > 0].mean(0)
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *body.layers, last])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    model.fit(tokens, np.zeros((3, 4, 6)), verbose=0)
    assert_close(last.moving_mean, expected)


@pytest.mark.parametrize("rows", [16, 16384])
@pytest.mark.parametrize("policy", ["float16", "mixed_float16", "bfloat16", "mixed_bfloat16"])
def test_half_precision_is_right_to_its_rounding(rng, kernel_calls, policy, rows):
    dtype = policy.removeprefix("mixed_")
    x, dy = (
        array(keras.ops.cast(v, dtype)).astype("float32") for v in normal(rng, (rows, 6), (rows, 6))
    )
    for half, full in zip(
        three_layers(dtype=policy), three_layers(implementation="portable"), strict=True
    ):
        half.build(x.shape)
        full.build(x.shape)
        full.set_weights([array(weight) for weight in half.weights])
        assert half(keras.Input((6,))).dtype == dtype_of(half(x)) == dtype

        def call(layer, x, dtype):
            with keras.StatelessScope():
                return layer(keras.ops.cast(x, dtype), training=True)

        y, (dx,) = value_and_gradients(lambda x, f=half: call(f, x, dtype), [x], dy)
        wanted_y, (wanted_dx,) = value_and_gradients(
            lambda x, f=full: call(f, x, "float32"), [x], dy
        )
        rounding = 2**-8 if dtype == "bfloat16" else 2**-11
        np.testing.assert_allclose(y, wanted_y, rounding, 1e-5)
        np.testing.assert_allclose(dx, wanted_dx, rounding, 1e-5)
    assert bool(kernel_calls()) == ((rows > 16 or BACKEND == "torch") and on_cpu())


def check_float64():
    rng = np.random.default_rng(0)
    x, dy = rng.standard_normal((2, 16384, 6))
    x += 1e3
    for implementation in ("auto", "portable"):
        layers = three_layers(dtype="float64", implementation=implementation)
        y = layers[2](layers[1](layers[0](x, training=True)))
        assert dtype_of(y) == "float64"
        assert_close(y, truth(layers, x, training=True), 1e-11)
        layers[0](x + 1, training=True)
        assert_close(layers[0].moving_mean, x.mean(0) + 0.95, 1e-13)
        assert_close(layers[0].moving_variance, x.var(0), 1e-12)
        late = MovingStatsNormalization(
            momentum=0.01, dtype="float64", implementation=implementation
        )
        late(x, training=True)
        late(x + 1, training=True)
        assert_close(late.moving_mean, x.mean(0) + 0.99, 1e-13)
        _, (dx,) = value_and_gradients(
            lambda x, i=implementation: keras_norm.ops.batch_norm(x, implementation=i), [x], dy
        )
        assert_close(
            dx, reference.batch_norm_gradients(dy, x, np.ones(6), np.zeros(6), (0,))[0], 1e-11
        )
    y = ScaleShift(scale=3, shift=1)(np.array([[2**60]]))
    assert keras.ops.convert_to_numpy(y).item() == 3 * 2**60 + 1


def test_float64_is_computed_in_float64():
    program = "from tests.layers.test_models import check_float64; check_float64(); print('done')"
    assert "done" in run_python("-c", program, KERAS_X64_MODE="explicit_x64", JAX_ENABLE_X64="1")


def test_frozen_weights_stay_frozen_when_the_model_is_made_trainable():
    model = keras.Sequential([keras.Input((3,)), MovingStatsNormalization(frozen_weights=["beta"])])
    for trainable, expected in [(False, []), (True, ["gamma"])]:
        model.trainable = trainable
        assert [weight.name for weight in model.trainable_weights] == expected

import pytest

from keras_norm import port
from tests.support import assert_close, run_python


@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize("arguments", [(), (0,), (2, 2.0, 0.3, 0.75)])
def test_matches_lrn(arguments, rng):
    import tensorflow as tf

    x = rng.normal(size=(2, 2, 3, 13)).astype("float32")
    assert_close(port.from_tensorflow(*arguments)(x), tf.nn.lrn(x, *arguments).numpy())


@pytest.mark.parametrize("arguments", [{"depth_radius": -1}, {"depth_radius": 1.5}, {"bias": 0}])
def test_errors_use_tensorflow_s_names(arguments):
    with pytest.raises(ValueError, match=f"`{next(iter(arguments))}` must be"):
        port.from_tensorflow(**arguments)


@pytest.mark.backends("torch")
def test_importing_loads_no_source_framework():
    """Keras imports TensorFlow wherever it is installed, so only what follows Keras counts."""
    before = "import sys, keras; old = {*sys.modules}"
    loaded = run_python(
        "-c",
        f"{before}; import keras_norm.port; print({{*sys.modules}} - old)",
        KERAS_BACKEND="jax",
    )
    assert "'keras_norm.port'" in loaded
    assert not [
        name for name in ("torch", "onnx", "tensorflow", "tf_keras") if f"'{name}'" in loaded
    ]

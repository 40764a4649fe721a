"""Exports run in their own runtimes, in a process that cannot import this package."""

import keras
import numpy as np
import pytest

from keras_norm import CrossMapNormalization, MovingStatsNormalization, ScaleShift
from tests.support import array, assert_close, normal, run_python

RUNTIMES = {
    "tf_saved_model": """
import tensorflow as tf
loaded = tf.saved_model.load(path)
run = loaded.serve
""",
    "onnx": """
import onnxruntime
session = onnxruntime.InferenceSession(path)
run = lambda x: session.run(None, {session.get_inputs()[0].name: x})[0]
""",
    "litert": """
from ai_edge_litert.interpreter import Interpreter
runner = Interpreter(model_path=path).get_signature_runner()
(name,) = runner.get_input_details()
run = lambda x: next(iter(runner(**{name: x}).values()))
""",
}
PROGRAM = """
import sys
import numpy as np
sys.modules["keras_norm"] = None
path = sys.argv[1]
{}
np.savez("outputs.npz", *[np.asarray(run(x)) for x in np.load("inputs.npz").values()])
"""
FILES = {"tf_saved_model": "model", "onnx": "model.onnx", "litert": "model.tflite"}


@pytest.mark.parametrize(
    ("form", "dynamic"),
    [
        pytest.param("tf_saved_model", True, marks=pytest.mark.backends("jax", "tensorflow")),
        ("onnx", True),
        ("onnx", False),
        pytest.param("litert", True, marks=pytest.mark.backends("tensorflow")),
    ],
)
def test_export(rng, tmp_path, form, dynamic):
    shapes = [(4, 40, 30, 16), (1, 2, 7, 16)] if dynamic else [(4, 40, 30, 16)]
    model = keras.Sequential(
        [
            keras.Input(batch_shape=(None, None, None, 16) if dynamic else shapes[0]),
            MovingStatsNormalization(activation="relu"),
            CrossMapNormalization(4, alpha=0.5),
            CrossMapNormalization(3, alpha=0.5, beta=0.6, axis=(1, 2)),
            MovingStatsNormalization(scale=False, renorm=True, virtual_batch_size=2),
            ScaleShift(shift=0.5, shift_first=True),
        ]
    )
    model.set_weights([rng.uniform(0.5, 1.5, weight.shape) for weight in model.get_weights()])
    inputs = [normal(rng, shape) + 1 for shape in shapes]
    expected = [array(model(x)) for x in inputs]

    model.export(str(tmp_path / FILES[form]), format=form, verbose=False)

    np.savez(tmp_path / "inputs.npz", *inputs)
    run_python("-c", PROGRAM.format(RUNTIMES[form]), FILES[form], cwd=tmp_path)
    for actual, wanted in zip(np.load(tmp_path / "outputs.npz").values(), expected, strict=True):
        assert_close(actual, wanted)

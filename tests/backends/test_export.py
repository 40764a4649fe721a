"""Exports run in their own runtimes, in a process that cannot import this package."""

import keras
import numpy as np
import pytest
from keras import layers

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
    first = keras.Input(batch_shape=(None, None, None, 16) if dynamic else shapes[0])
    fused = MovingStatsNormalization(activation="silu")(first, residual=first * 1e-5)
    model = keras.Sequential(
        [
            keras.Input(batch_shape=first.shape),
            keras.Model(first, fused),
            MovingStatsNormalization(activation="relu"),
            CrossMapNormalization(4, alpha=0.5),
            CrossMapNormalization(3, alpha=0.5, beta=0.6, axis=(1, 2)),
            MovingStatsNormalization(scale=False, renorm=True, virtual_batch_size=2),
            ScaleShift(shift=0.5, shift_first=True),
        ]
    )
    model.set_weights([rng.uniform(0.5, 1.5, weight.shape) for weight in model.get_weights()])
    model.layers[0].layers[1].moving_mean.assign_add(np.arange(16) % 2 * 1e5)  # It must be centred.
    inputs = [normal(rng, shape) + np.float32(1 + np.arange(16) % 2 * 1e5) for shape in shapes]
    expected = [array(model(x)) for x in inputs]

    model.export(str(tmp_path / FILES[form]), format=form, verbose=False)

    np.savez(tmp_path / "inputs.npz", *inputs)
    run_python("-c", PROGRAM.format(RUNTIMES[form]), FILES[form], cwd=tmp_path)
    for actual, wanted in zip(np.load(tmp_path / "outputs.npz").values(), expected, strict=True):
        assert_close(actual, wanted)


def _deployed(norm):
    keras.utils.set_random_seed(0)
    steps = [
        *(layers.Conv2D(8, 3, use_bias=False), norm(), layers.ReLU()),
        *(layers.DepthwiseConv2D(3, use_bias=False), norm(), layers.ReLU(6)),
        *(norm(scale=False), layers.GlobalAveragePooling2D()),
        *(layers.Dense(8), norm(), layers.ReLU(), layers.Dense(8, use_bias=False), norm()),
    ]
    model = keras.Sequential([keras.Input((64, 64, 3)), *steps])
    rng = np.random.default_rng(0)
    for weight in model.weights:
        if weight.name != "kernel":
            weight.assign(rng.uniform(0.5, 1.5, weight.shape) - (weight.name == "moving_mean"))
    model(np.zeros((1, 64, 64, 3)))
    return model


def _in_onnxruntime(path, x):
    import onnx
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = f"{path}.optimized"
    session = onnxruntime.InferenceSession(path, options)
    operations = [node.op_type for node in onnx.load(f"{path}.optimized", "protobuf").graph.node]
    return operations, session.run(None, {session.get_inputs()[0].name: x})[0]


def _in_litert(path, x):
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_path=path)
    operations = [operation["op_name"] for operation in interpreter._get_ops_details()]
    runner = interpreter.get_signature_runner()
    (name,) = runner.get_input_details()
    return operations, next(iter(runner(**{name: x}).values()))


@pytest.mark.parametrize(
    "form",
    [
        "onnx",
        pytest.param("litert", marks=pytest.mark.backends("tensorflow")),
        pytest.param("int8", marks=pytest.mark.backends("tensorflow")),
    ],
)
def test_runtimes_run_no_more_operations_than_for_the_stock_layer(rng, tmp_path, form):
    x, options, found = normal(rng, (8, 64, 64, 3)), {}, []
    if form == "int8":
        import tensorflow as tf

        options = {
            "optimizations": [tf.lite.Optimize.DEFAULT],
            "representative_dataset": lambda: ([example[None]] for example in x),
        }
    for norm in (layers.BatchNormalization, MovingStatsNormalization):
        model, kind = _deployed(norm), "onnx" if form == "onnx" else "litert"
        path = str(tmp_path / f"{norm.__name__}{FILES[kind]}")
        model.export(path, format=kind, verbose=False, **options)
        operations, y = (_in_onnxruntime if form == "onnx" else _in_litert)(path, x)
        expected = array(model(x))
        found.append((operations, np.abs(y - expected).mean() / np.abs(expected).mean()))
    (stock, stock_error), (ours, error) = found
    assert len(ours) <= len(stock), f"{ours} against {stock}"
    assert error <= max(stock_error * 1.001, 2e-5)

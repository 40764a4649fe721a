import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from keras_norm import port
from tests import reference
from tests.support import assert_close, dtype_of

# The translation is the same on every backend, and PyTorch compiles nothing.
pytestmark = pytest.mark.backends("torch")

NAMES = ["scale", "bias", "mean", "var"]


def model_of(nodes, weights=None, opset=15, dtype="float32"):
    def value(name):
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), None
        )

    stored = [numpy_helper.from_array(v, name) for name, v in (weights or {}).items()]
    graph = helper.make_graph(nodes, "g", [value("x")], list(map(value, nodes[-1].output)), stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)


def run(model, x):
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    return session.run(None, {"x": x})


def batch_norm(outputs=("y",), **attributes):
    return helper.make_node("BatchNormalization", ["x", *NAMES], outputs, **attributes)


def random_weights(rng, *shape):
    return dict(zip(NAMES, rng.uniform(0.5, 1.5, (4, *shape)).astype("float32"), strict=True))


@pytest.fixture
def x(rng):
    return rng.normal(1, 2, (2, 5, 3, 2)).astype("float32")


@pytest.mark.parametrize("attributes", [{}, {"alpha": 1.5, "beta": 0.6, "bias": 2.0}])
def test_lrn(attributes, x):
    node, x = helper.make_node("LRN", ["x"], ["y"], size=3, **attributes), 30 * x
    assert_close(port.from_onnx(node, axis=1)(x), run(model_of([node]), x)[0])


def test_an_even_window_reaches_further_after_the_centre(x):
    """onnxruntime has no even windows, so this follows the operator's specification."""
    layer = port.from_onnx(helper.make_node("LRN", ["x"], ["y"], size=4, alpha=2.0), axis=1)
    assert_close(layer(x), reference.cross_map_norm(x, (1, 2), 0.5, 0.75, 1, [1]))


@pytest.mark.parametrize("form", ["model", "graph", "dict"])
def test_inference(form, x, rng):
    weights = random_weights(rng, 5)
    model = model_of([batch_norm(epsilon=0.1)], weights)
    source = {"model": model, "graph": model.graph, "dict": weights}[form]
    layer = port.from_onnx(model.graph.node[0], source)
    assert_close(layer(np.moveaxis(x, 1, -1)), np.moveaxis(run(model, x)[0], 1, -1))


@pytest.mark.parametrize("attributes", [{}, {"momentum": 0.7}])
def test_training(attributes, x, rng):
    weights = {**random_weights(rng, 5), "mean": np.zeros(5, "f"), "var": np.ones(5, "f")}
    node = batch_norm(["y", "new_mean", "new_var"], training_mode=1, **attributes)
    layer = port.from_onnx(node, weights, axis=1)
    actual = layer(x, training=True), layer.moving_mean, layer.moving_variance
    for ours, theirs in zip(actual, run(model_of([node], weights), x), strict=True):
        assert_close(ours, theirs)


def test_weights_behind_constant_and_identity_nodes(x, rng):
    weights = random_weights(rng, 5)
    nodes = [
        helper.make_node("Constant", [], ["c"], value=numpy_helper.from_array(weights.pop("var"))),
        helper.make_node("Constant", [], ["bias"], value_floats=weights.pop("bias").tolist()),
        helper.make_node("Identity", ["c"], ["d"]),
        helper.make_node("Identity", ["d"], ["var"]),
        batch_norm(),
    ]
    model = model_of(nodes, weights)
    assert_close(port.from_onnx(nodes[-1], model, axis=1)(x), run(model, x)[0])


@pytest.mark.parametrize("axis", [1, -1])
def test_statistics_for_each_position(axis, x, rng):
    model = model_of([batch_norm(spatial=0)], random_weights(rng, 5, 3, 2), opset=7)
    layer = port.from_onnx(model.graph.node[0], model, axis=axis)
    assert_close(layer(np.moveaxis(x, 1, axis)), np.moveaxis(run(model, x)[0], 1, axis))


@pytest.mark.parametrize("declared", [True, False])
@pytest.mark.parametrize(
    ("dtype", "stored", "policy"),
    [
        ("float16", "float16", "float16"),
        ("float16", "float32", "mixed_float16"),
        ("float32", "float16", "float32"),
        ("float32", "float64", "float32"),
    ],
)
def test_y_has_the_type_of_x(dtype, stored, policy, declared, x, rng):
    weights = {name: v.astype(stored) for name, v in random_weights(rng, 5).items()}
    nodes = [helper.make_node("Identity", ["x"], ["h"]), batch_norm()]
    nodes[1].input[0] = "x" if declared else "h"
    layer = port.from_onnx(nodes[1], model_of(nodes, weights, dtype=dtype), axis=1)
    y, values = layer(x.astype(dtype)), [v.astype("float64") for v in weights.values()]
    assert (dtype_of(y), layer.dtype_policy.name) == (dtype, policy)
    expected = reference.batch_norm(
        x.astype(dtype), *values[:2], (0, 2, 3), epsilon=1e-5, statistics=values[2:]
    )
    assert_close(y, expected, 1e-3 if dtype == "float16" else 2e-5)


def test_lrn_has_the_type_of_x_too():
    node = helper.make_node("LRN", ["x"], ["y"], size=3)
    assert port.from_onnx(node, model_of([node], dtype="float16")).compute_dtype == "float16"


def test_weights_that_nodes_compute_from_constants(x, rng):
    stored = {"half": rng.uniform(1, 2, (1, 5)).astype("float16"), "size": np.array([5])}
    fill = numpy_helper.from_array(np.array([2], "float32"))
    nodes = [
        helper.make_node("ConstantOfShape", ["size"], ["scale"], value=fill),
        helper.make_node("Cast", ["half"], ["wide"], to=onnx.TensorProto.FLOAT),
        helper.make_node("Reshape", ["wide", "size"], ["bias"]),
        helper.make_node("Constant", [], ["step"], value_float=0.25),
        helper.make_node("Sub", ["bias", "step"], ["mean"]),
        helper.make_node("Mul", ["bias", "scale"], ["var"]),
        batch_norm(),
    ]
    model = model_of(nodes, stored)
    assert_close(port.from_onnx(nodes[-1], model, axis=1)(x), run(model, x)[0])


def computed_scale(kind, inputs, **attributes):
    nodes = [helper.make_node(kind, inputs, ["scale"], **attributes), batch_norm()]
    return model_of(nodes, dict.fromkeys(NAMES[1:], np.ones(2, "float32")))


def external_model():
    model = model_of([batch_norm()], dict.fromkeys(NAMES, np.ones(2, "float32")))
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "weights.bin")
    return model


@pytest.mark.parametrize(
    ("node", "source", "message"),
    [
        (model_of([batch_norm()]), None, "an instance of ModelProto"),
        (helper.make_node("Relu", ["x"], ["y"]), None, "node='Relu'"),
        (helper.make_node("LRN", ["x"], ["y"], domain="own", size=3), None, "own.LRN"),
        (helper.make_node("LRN", ["x"], ["y"]), None, "size=None"),
        (helper.make_node("BatchNormalization", ["x"], ["y"]), {}, "X, scale, B"),
        (batch_norm(other=1), {}, "'other': 1"),
        (batch_norm(), None, "`source` must be the ONNX model"),
        (batch_norm(), model_of([batch_norm()]), "'scale' is not a constant"),
        (batch_norm(), computed_scale("Abs", ["x"]), "'scale' is not a constant"),
        (batch_norm(), computed_scale("RandomNormal", [], shape=[2]), "'scale' is not a constant"),
        (batch_norm(), computed_scale("Unknown", ["bias"]), "cannot be evaluated"),
        (batch_norm(), external_model(), "load_external_data"),
        (batch_norm(), {**dict.fromkeys(NAMES, np.ones(2)), "var": np.ones(3)}, "one shape"),
    ],
)
def test_refusals(node, source, message):
    with pytest.raises((TypeError, ValueError), match=message):
        port.from_onnx(node, source)

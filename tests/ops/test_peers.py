"""Agreement with other frameworks' own operations."""

import importlib

import numpy as np
import pytest

from keras_norm import ops
from tests.support import assert_close, normal, value_and_gradients


def assert_same_with_gradients(ours, theirs, inputs, dy):
    y, gradients = value_and_gradients(ours, inputs, dy)
    expected_y, expected_gradients = value_and_gradients(theirs, inputs, dy)
    for actual, expected in zip((y, *gradients), (expected_y, *expected_gradients), strict=True):
        assert_close(actual, expected)


@pytest.mark.backends("torch")
@pytest.mark.parametrize("shape", [(5, 6, 4, 3), (8, 24, 20, 20)])
def test_pytorch(rng, shape):
    from torch.nn import functional

    x, dy, gamma, beta = normal(rng, shape, shape, shape[1], shape[1])
    assert_same_with_gradients(
        lambda *v: ops.batch_norm(*v, axis=1, epsilon=1e-5),
        lambda x, gamma, beta: functional.batch_norm(x, None, None, gamma, beta, training=True),
        (x, gamma, beta),
        dy,
    )
    assert_same_with_gradients(
        lambda x: ops.cross_map_norm(x, (2, 1), alpha=1.5 / 4, axis=1),
        lambda x: functional.local_response_norm(x, 4, alpha=1.5),
        [x],
        dy,
    )


@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize("shape", [(5, 4, 3, 6), (8, 20, 20, 24)])
def test_tensorflow(rng, shape):
    import tensorflow as tf

    x, dy, gamma, beta = normal(rng, shape, shape, shape[3], shape[3])
    assert_same_with_gradients(
        ops.batch_norm, lambda *v: tf.compat.v1.nn.fused_batch_norm(*v)[0], (x, gamma, beta), dy
    )
    assert_same_with_gradients(
        lambda x: ops.cross_map_norm(x, 5, alpha=0.3, beta=0.5),
        lambda x: tf.nn.lrn(x, 2, alpha=0.3),
        [x],
        dy,
    )


@pytest.fixture(scope="module")
def onnx_cases():
    """(operator, attributes, inputs, outputs). Importing a case's module generates it."""
    import onnx
    from onnx.backend.test.case import node

    for name in ("lrn", "batch_normalization"):
        importlib.import_module(f"{node.__name__}.{name}")
    cases = []
    for case in node._NodeTestCases:
        operator = case.model.graph.node[0]
        attributes = {a.name: onnx.helper.get_attribute_value(a) for a in operator.attribute}
        cases.append((operator.op_type, attributes, *case.data_sets[0]))
    return cases


def test_onnx_lrn_cases(onnx_cases, implementation):
    cases = [case[1:] for case in onnx_cases if case[0] == "LRN"]
    assert len(cases) >= 2
    for attributes, (x,), (expected,) in cases:
        size, k, beta = attributes["size"], attributes.get("bias", 1), attributes.get("beta", 0.75)
        options = {"k": k, "beta": beta, "axis": 1, "implementation": implementation}
        alpha = attributes.get("alpha", 1e-4) / size
        assert_close(ops.cross_map_norm(x, size, alpha=alpha, **options), expected, 1e-6)
        with pytest.raises(AssertionError):  # The tolerance is tight enough to see the window.
            assert_close(ops.cross_map_norm(x, size, alpha=0, **options), expected, 1e-6)


def test_onnx_batch_normalization_cases(onnx_cases, implementation):
    cases = [case[1:] for case in onnx_cases if case[0] == "BatchNormalization"]
    assert len(cases) >= 4
    for attributes, (x, gamma, beta, mean, variance), outputs in cases:
        fixed = {} if attributes.get("training_mode") else {"mean": mean, "variance": variance}
        options = {"epsilon": attributes.get("epsilon", 1e-5), "implementation": implementation}
        assert_close(ops.batch_norm(x, gamma, beta, axis=1, **fixed, **options), outputs[0])
        if not fixed:
            batch_mean, batch_variance = ops.moments(x, axis=np.int64(1))
            assert_close(batch_mean, (outputs[1] - 0.9 * mean) / 0.1)
            assert_close(batch_variance, (outputs[2] - 0.9 * variance) / 0.1)

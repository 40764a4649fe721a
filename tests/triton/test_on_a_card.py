"""What only a real card shows: full sizes, streams and graphs, and whole models."""

import keras
import numpy as np
import pytest
import torch

import keras_norm
from keras_norm.maths.activations import Activation
from keras_norm.maths.operations import BatchNorm, CrossMapNorm, Step
from tests.support import array, assert_close
from tests.triton.steps import DEVICE, TOLERANCES, assert_matches_definition, inputs_of, run

pytestmark = pytest.mark.skipif(DEVICE != "cuda", reason="it needs a card")
SILU = Activation("silu")  # Among millions of values, some would round across a ReLU's kink.


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((32, 56, 56, 24), 3), ((32, 7, 7, 2048), 3), ((32, 24, 56, 56), 1), ((32, 2048, 7, 7), 1)],
    ids=str,
)
def test_the_sizes_of_real_networks(shape, axis, dtype):
    operation = BatchNorm(tuple(a for a in range(4) if a != axis), 1e-3, SILU)
    assert_matches_definition(operation, inputs_of(operation, shape, dtype, residual=True))
    operation = CrossMapNorm((axis,), (2, 2), 0.3, 0.75, 2)
    assert_matches_definition(operation, inputs_of(operation, shape, dtype))


@pytest.mark.parametrize(("shape", "reduced"), [((1024, 64), (0,)), ((4, 16, 1024), (0, 2))])
def test_more_than_two_to_the_31_elements(shape, reduced):
    """Copies of a batch have its statistics, so each gets the batch's own results."""
    if torch.cuda.mem_get_info()[0] < 20e9:
        pytest.skip("it needs 20 GB")
    operation = BatchNorm(reduced, 1e-3, SILU)
    step, results = Step(operation, ("x", "gamma", "beta")), []
    small, *weights = inputs_of(operation, shape, torch.bfloat16).values()
    for copies in (1, 2**15 + 1):
        x = small.repeat(copies, *[1] * (len(shape) - 1))
        y, statistics = run(step, [x, *weights])
        dx = run(step.backward(), [x, statistics, x, *weights])[0]
        results.append([array(t[-len(small) :].float()) for t in (y, dx)])
    del x, y, dx
    torch.cuda.empty_cache()
    for expected, actual in zip(*results, strict=True):
        assert_close(actual, expected, TOLERANCES[torch.bfloat16])


def test_a_layer_on_another_stream_and_in_a_cuda_graph():
    x, dy = torch.randn(2, 64, 9, 9, 32, device=DEVICE)
    ours, truth = (
        keras_norm.BatchNormalization(activation="silu", implementation=name)
        for name in ("triton", "portable")
    )

    def step(layer):
        given = x.detach().requires_grad_()
        y = layer(given, training=True)
        return y.detach(), *torch.autograd.grad(y, [given, layer.gamma.value], dy)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(ours), step(ours)
    with torch.cuda.graph(graph, stream=stream):
        results = step(ours)
    step(truth), step(truth)
    x.mul_(2).add_(1)
    graph.replay()
    for actual, expected in zip(results, step(truth), strict=True):
        assert_close(actual, array(expected))
    assert_close(ours.moving_variance, array(truth.moving_variance))


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_a_fused_model_trains_as_the_stock_one(data_format, rng):
    layers, axis = keras.layers, -1 if data_format == "channels_last" else 1
    x = inputs = keras.Input((16, 16, 16))
    for _ in range(2):
        y = layers.Conv2D(16, 3, padding="same", data_format=data_format)(x)
        x = layers.Activation("silu")(layers.Add()([x, layers.BatchNormalization(axis)(y)]))
    stock = keras.Model(inputs, x)
    ours = keras_norm.convert(stock, fuse=True, implementation="triton", warmup=False)
    data = rng.standard_normal((2, 40, 16, 16, 16), np.float32)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for model in (stock, ours):
            model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=False)
            model.fit(*data, batch_size=16, epochs=2, shuffle=False, verbose=0)
        assert_close(ours.predict(data[0], verbose=0), stock.predict(data[0], verbose=0), 1e-4)

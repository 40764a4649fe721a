import numpy as np
import pytest

from keras_norm import MovingStatsNormalization, ops
from tests import reference
from tests.backends.cases import DIRECTION, DY, X, each_case
from tests.support import BACKEND, assert_close, normal

pytestmark = pytest.mark.backends("tensorflow")
if BACKEND == "tensorflow":
    import tensorflow as tf

each_mode = pytest.mark.parametrize("mode", ["eager", "graph", "xla"])


def run(mode, function, *arrays):
    wrapped = (
        function
        if mode == "eager"
        else tf.function(function, jit_compile=mode == "xla", autograph=False)
    )
    return wrapped(*map(tf.constant, arrays))


def gradient(function, x, dy=None):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    return tape.gradient(y, x, dy)


@each_case
@each_mode
def test_first_order(case, mode, kernel_calls):
    assert_close(
        run(mode, lambda x, dy: gradient(case.function, x, dy), X, DY), case.gradient(DY, X)
    )
    assert any(step.is_backward for step in kernel_calls()) == (mode != "xla")


@each_case
@pytest.mark.parametrize(
    ("mode", "traced"), [("eager", False), ("eager", True), ("graph", False), ("xla", False)]
)
def test_second_order(case, mode, traced):
    function = tf.function(case.function, autograph=False) if traced else case.function

    def first(x):
        return gradient(lambda x: DY * function(x) ** 2 / 2, x)

    assert_close(run(mode, lambda x, v: gradient(first, x, v), X, DIRECTION), case.curvature())


@each_case
@pytest.mark.parametrize(("mode", "traced"), [("eager", False), ("graph", False), ("eager", True)])
def test_forward_mode(case, mode, traced):
    function = tf.function(case.function, autograph=False) if traced else case.function

    def tangent(x, direction):
        with tf.autodiff.ForwardAccumulator(x, direction) as accumulator:
            y = function(x)
        return accumulator.jvp(y)

    assert_close(run(mode, tangent, X, DIRECTION), case.tangent())


@each_case
def test_vectorized_map(case):
    xs = [X, 2 * DIRECTION]
    y, dx = tf.vectorized_map(
        lambda x: (case.function(x), gradient(case.function, x, tf.constant(DY))), tf.stack(xs)
    )
    assert_close(y, [case.value(x) for x in xs])
    assert_close(dx, [case.gradient(DY, x) for x in xs])


@each_case
def test_a_traced_graph_is_free_of_kernels(case, tmp_path):
    module = tf.Module()
    module.step = tf.function(lambda x, dy: gradient(case.function, x, dy), autograph=False)
    module.step(X, DY)

    assert_close(run("xla", module.step, X, DY), case.gradient(DY, X))
    tf.saved_model.save(module, str(tmp_path))
    assert b"KerasNormKernel" not in (tmp_path / "saved_model.pb").read_bytes()


def test_unknown_sizes_choose_their_path_as_they_run(rng, kernel_calls):
    function = tf.function(ops.batch_norm).get_concrete_function(tf.TensorSpec((None, None, 4)))
    for shape, fast in [((2, 3, 4), False), ((200, 300, 4), True)]:
        x = normal(rng, shape)
        assert_close(
            function(tf.constant(x)), reference.batch_norm(x, np.ones(4), np.zeros(4), (0, 1))
        )
        assert bool(kernel_calls()) == fast


@pytest.mark.parametrize("examples", [0, 3, 8, 11])
def test_ghost_batches_and_a_time_mask_with_unknown_sizes(rng, examples):
    traced, eager = (
        MovingStatsNormalization(1, virtual_batch_size=4, renorm=True) for _ in range(2)
    )
    traced.build((None, 3, None))
    specs = tf.TensorSpec((None, 3, None)), tf.TensorSpec((None, None), tf.bool)
    step = tf.function(lambda x, mask: traced(x, training=True, mask=mask), specs)
    x, mask = normal(rng, (examples, 3, 7)), rng.random((examples, 7)) < 0.8
    assert_close(step(x, mask), eager(x, training=True, mask=mask).numpy())
    for actual, expected in zip(traced.get_weights(), eager.get_weights(), strict=True):
        assert_close(actual, expected)


def test_an_operand_of_unknown_size_cannot_enlarge_the_input():
    function = tf.function(ops.scale_shift, [tf.TensorSpec((None, 3))] * 2)
    with pytest.raises(tf.errors.InvalidArgumentError):
        function(tf.ones((1, 3)), tf.ones((2, 3)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, a, b: ops.scale_shift(x, a, b[:, None][:1], shift_first=True),
        lambda x, a, b: ops.scale_shift(x, a[0], b),
        lambda x, a, b: ops.batch_norm(x, a, b, mean=a * b, variance=a * a + 1, activation="relu"),
    ],
)
def test_weight_gradients_below_the_kernels_size_in_a_graph_that_has_one(rng, function):
    *inputs, dy = map(tf.constant, normal(rng, (5, 4), 4, 4, (5, 4)))
    specs = [tf.TensorSpec((None, 4)), tf.TensorSpec(4), tf.TensorSpec(4)]
    traced = tf.function(lambda *v: gradient(lambda v: function(*v), v, dy), specs, autograph=False)
    by_autodiff = gradient(lambda v: function(*v), inputs, dy)
    for actual, expected in zip(traced(*inputs), by_autodiff, strict=True):
        assert_close(actual, expected)

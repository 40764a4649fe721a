import gc
import socket
import subprocess
import sys

import keras
import numpy as np
import pytest

from keras_norm import CrossMapNormalization, MovingStatsNormalization, ScaleShift, ops
from tests import reference
from tests.backends.cases import DIRECTION, DY, X, each_case
from tests.support import BACKEND, assert_close, normal, run_python

pytestmark = pytest.mark.backends("tensorflow")
if BACKEND == "tensorflow":
    import tensorflow as tf

    from keras_norm.backends.tensorflow import kernel_calls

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


def _model(implementation, jit_compile, first=None):
    """The input of one norm has a second reader, so no kernel may write over it."""
    shared = {"implementation": implementation}
    inputs = keras.Input(X.shape[1:])
    x = ScaleShift(**shared)(inputs if first is None else first(inputs))
    x = x + MovingStatsNormalization(activation="relu", **shared)(x, mask=x[..., 0] > -1)
    x = MovingStatsNormalization((), renorm=True, **shared)(x)
    x = CrossMapNormalization(alpha=0.5, **shared)(x)
    model = keras.Model(inputs, keras.ops.mean(x * DY[0], axis=0, keepdims=True))
    model.compile(keras.optimizers.SGD(10.0), lambda _, y: y * y, jit_compile=jit_compile)
    return model


def _assert_train_alike(tuned, portable, x):
    for model in (tuned, portable):
        # The last batch is short, so the size of a batch is unknown while tracing.
        model.fit(x, x, batch_size=len(X), shuffle=False, verbose=0)
    for actual, expected in zip(tuned.get_weights(), portable.get_weights(), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_the_trainer_runs_kernels_and_leaves_none_to_export(jit_compile, kernel_calls, tmp_path):
    tuned, portable = (_model(i, jit_compile) for i in ("auto", "portable"))
    _assert_train_alike(tuned, portable, np.concatenate([X, DIRECTION[:1]]))
    assert_close(tuned.predict_on_batch(X), portable.predict_on_batch(X))
    assert {k.operation for k in kernel_calls() if k.is_backward} >= {"BatchNorm", "CrossMapNorm"}
    tuned.export(tmp_path / "model", verbose=False)
    saved = (tmp_path / "model/saved_model.pb").read_bytes()
    assert b"KerasNormKernel" not in saved
    assert b"XlaCallModule" not in saved


def test_lengths_that_depend_on_data_under_xla():
    def some_examples():
        return keras.layers.Lambda(lambda x: x[x[:, 0, 0] > np.median(X[:, 0, 0])], lambda s: s)

    _assert_train_alike(*(_model(i, True, some_examples()) for i in ("auto", "portable")), X)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_sizes_that_disagree_only_as_the_graph_runs_are_an_error():
    specs = tf.TensorSpec((None, None)), tf.TensorSpec([None])
    function = tf.function(ops.batch_norm).get_concrete_function(*specs)
    with pytest.raises(tf.errors.InvalidArgumentError, match="sizes disagree"):
        function(tf.ones((2**12, 64)), tf.ones(8))


def test_dropped_models_leave_no_graphs_behind():
    def graphs_after_a_model():
        model = keras.Sequential([keras.Input(X.shape[1:]), MovingStatsNormalization(renorm=True)])
        model.compile("sgd", "mse")
        model.train_on_batch(X, DY)
        del model
        keras.backend.clear_session()
        gc.collect()
        return sum(type(item).__name__.endswith("FuncGraph") for item in gc.get_objects())

    counts = [graphs_after_a_model() for _ in range(3)]
    assert counts[2] == counts[1]


def test_autograph_leaves_our_code_alone(monkeypatch):
    monkeypatch.setenv("AUTOGRAPH_STRICT_CONVERSION", "1")  # Its warnings become errors.
    norm, maps = MovingStatsNormalization(), CrossMapNormalization()
    norm.build(X.shape), maps.build(X.shape)

    @tf.function
    def users_function(x):
        by_ops = ops.batch_norm(x), ops.cross_map_norm(x), ops.moments(x)[0]
        return by_ops, norm(x, training=True), norm.call(x, training=True), maps.call(x)

    (y, mapped, mean), *by_layers = users_function(X)
    assert_close(mean, np.float64(X).mean((0, 1)))
    assert_close(y, reference.batch_norm(X, np.ones(30), np.zeros(30), (0, 1)))
    assert_close(np.stack(by_layers), [y, y, mapped])


@pytest.mark.parametrize("autograph", [False, True])
def test_a_users_function_with_the_name_of_a_keras_step_is_saved_without_kernels(
    tmp_path, autograph
):
    def one_step_on_data(x):
        return ops.batch_norm(x)

    module = tf.Module()
    module.step = tf.function(one_step_on_data, [tf.TensorSpec(X.shape)], autograph=autograph)
    tf.saved_model.save(module, str(tmp_path))
    assert b"KerasNormKernel" not in (tmp_path / "saved_model.pb").read_bytes()
    assert_close(tf.saved_model.load(str(tmp_path)).step(X), module.step(X))


@pytest.mark.parametrize("options", [{}, {"virtual_batch_size": 2}], ids=str)
def test_more_alternating_axes_than_tensorflow_broadcasts(rng, implementation, options):
    shape, reduced = (4, 2, 3, 2, 3, 2), (0, 2, 4)
    (x, dy), mask = normal(rng, shape, shape), rng.random((4, 3, 3)) < 0.8
    layer = MovingStatsNormalization((1, 3, 5), implementation=implementation, **options)
    scale = ScaleShift((1, 3, 5))

    def function(x):
        return scale(layer(x, training=True, mask=mask))

    weights, full = (
        (np.ones((2, 2, 2)), np.zeros((2, 2, 2)), reduced),
        np.expand_dims(mask, (1, 3, 5)),
    )
    groups = reference.ghost_batches(4, options.get("virtual_batch_size", 4))
    expected = [reference.batch_norm(x[g], *weights, mask=full[g]) for g in groups]
    assert_close(function(x), np.concatenate(expected))
    expected = [
        reference.batch_norm_gradients(dy[g], x[g], *weights, mask=full[g])[0] for g in groups
    ]
    assert_close(gradient(function, tf.constant(x), tf.constant(dy)), np.concatenate(expected))


def test_an_accelerator_gets_no_float64_and_no_cpu_kernel(monkeypatch):
    monkeypatch.setattr(kernel_calls, "call", None)

    def step(x, dy):
        with tf.device("/GPU:0"):
            return gradient(lambda x: ops.cross_map_norm(ops.batch_norm(x)), tf.identity(x), dy)

    graph = tf.function(step, autograph=False).get_concrete_function(X, DY).graph
    operations = graph.get_operations()
    assert any(operation.type == "Sum" for operation in operations)
    assert tf.float64 not in {t.dtype for operation in operations for t in operation.outputs}


def test_a_remote_worker_trains():
    """The worker, on loopback, has never imported the package."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        cluster = {"worker": [f"127.0.0.1:{free.getsockname()[1]}"]}
    start = f"import tensorflow as tf; cluster = tf.train.ClusterSpec({cluster})\n"
    program = """
tf.config.experimental_connect_to_cluster(cluster, make_master_device_default=False)
import keras, keras_norm
from tests.backends.cases import X
from tests.support import assert_close
with tf.device("/job:worker/task:0/cpu:0"):
    layer = keras_norm.MovingStatsNormalization()
    model = keras.Sequential([keras.Input(X.shape[1:]), layer])
    model.compile("sgd", "mse")
    model.train_on_batch(X + 1, X)
    model(X + 1, training=True)
    assert_close(layer.moving_mean, X.mean((0, 1)) + 1)
print(layer.moving_mean.value.device)
"""
    worker = subprocess.Popen(
        [sys.executable, "-c", start + "tf.distribute.Server(cluster).join()"]
    )
    try:
        assert "job:worker" in run_python("-c", start + program)
    finally:
        worker.kill()
        worker.wait()


@pytest.mark.parametrize(
    "order", ["dense norm relu declare", "mask dense norm relu declare", "mask dense declare norm"]
)
def test_under_xla_another_layer_may_declare_a_length(rng, order):
    x, weights = rng.standard_normal((32, 16, 16, 16), "float32"), []

    def declare(tensor):
        tensor.set_shape((16, *x.shape[1:]))
        return tensor

    for norm in MovingStatsNormalization(warmup=False), keras.layers.BatchNormalization():
        keras.utils.set_random_seed(0)
        layers = {
            "mask": keras.layers.Lambda(lambda t: t[t[:, 0, 0, 0] < 100], x.shape[1:]),
            "dense": keras.layers.Dense(16),
            "norm": norm,
            "relu": keras.layers.ReLU(),
            "declare": keras.layers.Lambda(lambda t: declare(tf.identity(t)), x.shape[1:]),
        }
        model = keras.Sequential([keras.Input(x.shape[1:]), *map(layers.get, order.split())])
        model.compile(
            "sgd", lambda _, y: tf.reduce_mean(y**3), jit_compile=True, steps_per_execution=2
        )
        model.fit(tf.data.Dataset.from_tensor_slices((x, x)).batch(16), shuffle=False, verbose=0)
        weights.append(model.get_weights())
    for ours, stock in zip(*weights, strict=True):
        np.testing.assert_allclose(ours, stock, rtol=0, atol=1e-5)


def test_renorm_uses_the_reads_on_which_its_update_depends():
    layer = MovingStatsNormalization(renorm=True, virtual_batch_size=2)
    layer.build((4, 3))
    graph = tf.function(layer).get_concrete_function(tf.ones((4, 3)), training=True).graph
    inputs = {id(outer): inner for outer, inner in graph.captures}
    for variable in layer.renorm_mean, layer.renorm_stddev:
        users = [operation.type for operation in inputs[id(variable.value.handle)].consumers()]
        assert sorted(users) == ["AssignVariableOp", "ReadVariableOp"]

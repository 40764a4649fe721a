import functools
import math
import re

import keras
import numpy as np
import pytest

from keras_norm import MovingStatsNormalization, ops
from tests import reference
from tests.backends.cases import DIRECTION, DY, X, each_case
from tests.support import BACKEND, assert_close, normal, on_cpu, run_python, value_and_gradients

pytestmark = pytest.mark.backends("jax")
if BACKEND == "jax":
    import jax


def pull_back(case):
    return lambda x, dy: jax.vjp(case.function, x)[1](dy)[0]


@each_case
def test_forward_mode(case):
    assert_close(jax.jvp(case.function, [X], [DIRECTION])[1], case.tangent())


@each_case
def test_second_order_every_way(case):
    def loss(x):
        return (DY * case.function(x) ** 2).sum() / 2

    for product in (
        lambda x: jax.jvp(jax.grad(loss), [x], [DIRECTION])[1],
        jax.grad(lambda x: (jax.grad(loss)(x) * DIRECTION).sum()),
        jax.grad(lambda x: jax.jvp(loss, [x], [DIRECTION])[1]),
    ):
        assert_close(jax.jit(product)(X), case.curvature())


@each_case
def test_a_gradient_transposes_back_to_the_tangent(case):
    transposed = jax.linear_transpose(jax.vjp(case.function, X)[1], DY)
    assert_close(transposed((DIRECTION,))[0], case.tangent())


@each_case
def test_vmap(case):
    xs = np.stack([X, 2 * DIRECTION], axis=1)
    y, dx = jax.jit(jax.vmap(lambda x: (case.function(x), pull_back(case)(x, DY)), 1))(xs)
    assert_close(y, [case.value(X), case.value(2 * DIRECTION)])
    assert_close(dx, [case.gradient(DY, X), case.gradient(DY, 2 * DIRECTION)])


def test_a_layers_traced_state_goes_through_each_transformation():
    layer = MovingStatsNormalization(momentum=0.75, warmup=False)
    layer.build(X.shape)
    weights, state = [v.value for v in layer.trainable_variables], [X[0, 0], X[0, 1] ** 2]

    def call(x, state):
        return layer.stateless_call(weights, state, x, training=True)

    def loss(x, state):
        y, (mean, _) = call(x, state)
        return (y * DY).sum() + mean.sum()

    def moved(x):
        moments = np.squeeze(reference.moments(x, (0, 1))[:2])
        return 0.75 * np.float64(state) + 0.25 * moments

    dx = reference.batch_norm_gradients(DY, X, *weights, (0, 1))[0]
    assert_close(jax.jit(jax.grad(jax.checkpoint(loss)))(X, state), dx)
    found, (dmean, _) = jax.jit(jax.grad(loss, (0, 1)))(X, state)
    assert_close(found, dx)
    assert_close(dmean, np.full(30, 0.75))
    _, states = jax.jit(jax.vmap(call, (0, None)))(np.stack([X, DY]), state)
    assert_close(np.stack(states, 1), [moved(X), moved(DY)])


@each_case
def test_checkpoint_inside_scan(case):
    def loss(xs):
        return jax.lax.map(jax.checkpoint(lambda x: (case.function(x) * DY).sum()), xs).sum()

    assert_close(jax.grad(loss)(X[None])[0], case.gradient(DY, X))


@each_case
def test_an_export_holds_no_kernel(case, kernel_calls):
    exported = jax.export.export(jax.jit(pull_back(case)))(X, DY)
    assert_close(exported.call(X, DY), case.gradient(DY, X))
    assert not kernel_calls()


def test_state_leaves_a_checkpoint_through_stateless_call():
    layer = MovingStatsNormalization()
    layer.build(X.shape)
    weights, state = (
        [v.value for v in vs] for vs in (layer.trainable_variables, layer.non_trainable_variables)
    )
    call = keras.remat(lambda x: layer.stateless_call(weights, state, x, training=True))
    _, _, (mean, _, count, _) = jax.vjp(call, X + 1, has_aux=True)
    assert_close(mean, X.mean((0, 1)) + 1)
    assert count == 1


@pytest.mark.parametrize("frozen", [False, True])
def test_fixed_statistics_take_a_kernel_only_for_the_gradients_of_weights(frozen, kernel_calls):
    def loss(x, gamma):
        return (DY * ops.batch_norm(x, gamma, mean=0 * ones, variance=4 * ones, epsilon=0)).sum()

    ones = np.ones(X.shape[-1], "float32")
    dx, *dgamma = jax.grad(loss, (0,) if frozen else (0, 1))(X, 3 * ones)
    assert_close(dx, 1.5 * DY)
    if not frozen:
        assert_close(dgamma[0], (DY.astype("float64") * X).sum((0, 1)) / 2)
    assert [kernel.is_backward for kernel in kernel_calls()] == [True] * (on_cpu() and not frozen)


def test_a_compilation_cached_by_another_process_runs(tmp_path):
    program = """
import jax, keras_norm, numpy as np
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append("cache_hits" in event))
y = jax.jit(keras_norm.ops.batch_norm)(np.arange(2.0**16, dtype="float32").reshape(-1, 2))
print(round(float(np.std(y)), 3), any(hits))
"""
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    printed = [run_python("-c", program, **cache).split() for _ in range(2)]
    assert printed == [["1.0", "False"], ["1.0", "True"]]


@pytest.mark.parametrize(
    ("synchronized", "pooled"), [("a", (0,)), ("b", (1,)), (["a", "b"], (0, 1)), (False, ())]
)
def test_statistics_are_pooled_over_the_named_axes(rng, synchronized, pooled):
    x, dy = normal(rng, (2, 3, 4, 5), (2, 3, 4, 5))
    x += np.arange(6, dtype="float32").reshape(2, 3, 1, 1)
    function = functools.partial(ops.batch_norm, synchronized=synchronized)
    mapped = jax.vmap(jax.vmap(function, axis_name="b"), axis_name="a")
    y, (dx,) = value_and_gradients(mapped, [x], dy)
    reduced = (*pooled, 2)
    weights = np.ones(x.sum(reduced).shape), np.zeros(x.sum(reduced).shape)
    assert_close(y, reference.batch_norm(x, *weights, reduced))
    assert_close(dx, reference.batch_norm_gradients(dy, x, *weights, reduced)[0])


def test_true_means_the_only_named_axis_and_nothing_is_guessed(rng):
    x = normal(rng, (2, 3, 4, 5))

    def mapped(synchronized, outer):
        function = functools.partial(ops.batch_norm, synchronized=synchronized)
        return jax.vmap(jax.vmap(function, axis_name="b"), axis_name=outer)(x)

    assert_close(
        mapped(True, None), reference.batch_norm(x, np.ones((2, 5)), np.zeros((2, 5)), (1, 2))
    )
    with pytest.raises(ValueError, match=r"`synchronized`.*names.*\('a', 'b'\)"):
        mapped(True, "a")
    with pytest.raises(ValueError, match=r"`synchronized`.*enclosing axes.*'c'"):
        mapped("c", "a")


@pytest.mark.parametrize("implementation", ["portable", "closed_form"])
def test_a_compiled_step_needs_one_round_of_sums_each_way(every_name, implementation):
    """Sums that do not wait for each other share a pass: 1 + 2 forward and 2 + 3 backward."""

    def step(x, gamma, dy):
        function = functools.partial(ops.batch_norm, implementation=implementation)
        y, pull_back = jax.vjp(function, x, gamma)
        return y, pull_back(dy)

    compiled = jax.jit(step).lower(X, np.ones(X.shape[-1], "float32"), DY).compile().as_text()
    sizes, rounds = {}, {}
    entry = compiled[compiled.index("ENTRY") :]
    for name, shape, rest in re.findall(r"(%[\w.-]+) = (\(.*?\)|\S+) (.*)", entry):
        lengths = re.findall(r"\[([\d,]*)\]", shape)
        sizes[name] = max(math.prod(map(int, filter(None, n.split(",")))) for n in lengths)
        operands = [operand for operand in re.findall(r"%[\w.-]+", rest) if operand in rounds]
        reads_all = any(sizes[operand] == X.size for operand in operands)
        called = re.findall(r"calls=(%[\w.-]+)", rest)
        body = called and compiled.partition(f"\n{called[0]} ")[2].partition("\n}")[0]
        samples = re.search(r"slice=.*\d:\d+:\d", body or rest)
        is_sum = reads_all and sizes[name] < X.size and not samples
        rounds[name] = max((rounds[operand] for operand in operands), default=0) + is_sum
    assert max(rounds.values()) == 2


@pytest.mark.skipif(not on_cpu(), reason="it concerns XLA's loops on the CPU")
def test_inference_works_out_the_scale_before_its_loop():
    def infer(x, gamma, beta, mean, variance):
        return ops.batch_norm(x, gamma, beta, mean=mean, variance=variance)

    x, *vectors = (np.ones(shape, "float32") for shape in [(64, 24), *[24] * 4])
    computations = jax.jit(infer).lower(x, *vectors).compile().as_text().split("\n}")
    (loop,) = (text for text in computations if "f32[64,24]" in text and " subtract(" in text)
    assert loop.count(" multiply(") == 1

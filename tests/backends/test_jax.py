import keras
import numpy as np
import pytest

from keras_norm import MovingStatsNormalization, ops
from tests.backends.cases import DIRECTION, DY, X, each_case
from tests.support import BACKEND, assert_close, on_cpu, run_python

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

import keras
import numpy as np
import pytest

from keras_norm import MovingStatsNormalization
from tests.backends.cases import DIRECTION, DY, X, each_case
from tests.support import BACKEND, assert_close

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
    _, _, (mean, _, count) = jax.vjp(call, X + 1, has_aux=True)
    assert_close(mean, X.mean((0, 1)) + 1)
    assert count == 1

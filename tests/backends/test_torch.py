import keras
import numpy as np
import pytest

from keras_norm import CrossMapNormalization, MovingStatsNormalization, ScaleShift, ops
from tests import reference
from tests.backends.cases import (
    BETA,
    CASES,
    DIRECTION,
    DY,
    GAMMA,
    MASK,
    REDUCED,
    RULE,
    X,
    each_case,
)
from tests.support import BACKEND, array, assert_close, on_cpu

pytestmark = pytest.mark.backends("torch")
if BACKEND == "torch":
    import torch

    def leaf(values):
        return torch.tensor(values, requires_grad=True)


@each_case
def test_second_order(case):
    x = leaf(X)
    loss = (torch.tensor(DY) * case.function(x) ** 2).sum() / 2
    (first,) = torch.autograd.grad(loss, x, create_graph=True)
    assert_close(torch.autograd.grad(first, x, torch.tensor(DIRECTION))[0], case.curvature())


def test_an_operand_computed_from_the_input_counts_once():
    x = leaf(X)
    y = ops.scale_shift(x, x[0, 0], 1.0)
    plain, kept = (
        torch.autograd.grad(y.sum(), x, retain_graph=True, create_graph=c)[0] for c in (False, True)
    )
    assert_close(kept, array(plain))


@each_case
def test_forward_mode(case):
    x, direction = leaf(X), torch.tensor(DIRECTION)
    assert_close(torch.func.jvp(case.function, (x,), (direction,))[1], case.tangent())
    with torch.autograd.forward_ad.dual_level():
        y = case.function(torch.autograd.forward_ad.make_dual(x, direction))
        assert_close(torch.autograd.forward_ad.unpack_dual(y).tangent, case.tangent())


@each_case
def test_vmap_and_batched_gradients(case):
    pair, x = torch.tensor(np.stack([DY, DIRECTION])), leaf(X)
    per_input = torch.func.vmap(torch.func.grad(lambda x: (case.function(x) * pair[0]).sum()))(pair)
    assert_close(per_input, [case.gradient(DY, v) for v in (DY, DIRECTION)])
    (per_output,) = torch.autograd.grad(case.function(x), x, pair, is_grads_batched=True)
    assert_close(per_output, [case.gradient(v, X) for v in (DY, DIRECTION)])


@each_case
def test_tensors_that_are_not_contiguous(case):
    x = leaf(np.ascontiguousarray(X.T))
    y = case.function(x.permute(2, 1, 0))
    y.backward(torch.tensor(DY[:1]).expand(X.shape))
    assert_close(y, case.value(X))
    assert_close(x.grad.permute(2, 1, 0), case.gradient(np.broadcast_to(DY[:1], X.shape), X))


def test_layers_compile_as_one_graph():
    results = []
    for wrap in (lambda f: f, lambda f: torch.compile(f, fullgraph=True, backend="aot_eager")):
        norm = MovingStatsNormalization(renorm=True, virtual_batch_size=3, activation="relu")
        layers = norm, CrossMapNormalization(), ScaleShift(1, shift=0.0)
        for layer in layers:
            layer.build(X.shape)
        x, mask = leaf(X), torch.tensor(DY[..., 0] > -1)
        y = wrap(lambda x, f=layers, m=mask: f[2](f[1](f[0](x, training=True, mask=m))))(x)
        y.backward(torch.tensor(DY))
        results.append([array(t) for t in (y, x.grad, norm.gamma.value.grad, *norm.weights)])
    for eager, compiled in zip(*results, strict=True):
        assert_close(compiled, eager)


@pytest.mark.parametrize("rows", [2, 8])
def test_an_update_does_not_disturb_a_pending_backward_pass(rows):
    layer, x = MovingStatsNormalization(), leaf(X[:rows])
    y = layer(x)
    layer(x * 3 + 1, training=True)
    y.sum().backward()
    assert_close(x.grad, np.full(x.shape, 1.001**-0.5))


@pytest.mark.parametrize("rows", [2, 8])
@pytest.mark.parametrize(
    "layer", [lambda: MovingStatsNormalization(activation="relu"), CrossMapNormalization]
)
def test_backward_keeps_the_input_and_nothing_else_of_full_size(layer, rows):
    x, saved = leaf(X[:rows]), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layer()(x, training=True)
    assert [t.data_ptr() for t in saved if t.numel() > 4 * X.shape[-1]] == [x.data_ptr()]


def test_reentrant_checkpoint_updates_once():
    layer = MovingStatsNormalization()
    checkpoint = torch.utils.checkpoint.checkpoint
    checkpoint(lambda x: layer(x, training=True), leaf(X), use_reentrant=True).sum().backward()
    assert array(layer.update_count) == 1


def test_compiled_graphs_call_the_kernels_and_exported_ones_do_not(kernel_calls):
    module = torch.nn.Module()
    module.forward = lambda x: ops.cross_map_norm(ops.batch_norm(x), 4, alpha=0.5)
    norm = np.ones(X.shape[-1]), np.zeros(X.shape[-1]), REDUCED
    hidden = reference.batch_norm(X, *norm)
    exported = torch.export.export(module, (torch.tensor(X),), strict=True).module()
    assert_close(exported(torch.tensor(X)), reference.cross_map_norm(hidden, *RULE))
    assert not kernel_calls()

    x = leaf(X)
    y = torch.compile(module, fullgraph=True, backend="aot_eager")(x)
    y.backward(torch.tensor(DY))
    assert_close(y, reference.cross_map_norm(hidden, *RULE))
    dhidden = reference.cross_map_norm_gradient(DY, hidden, *RULE)
    assert_close(x.grad, reference.batch_norm_gradients(dhidden, X, *norm)[0])
    assert len(kernel_calls()) == 4 * on_cpu()


def test_weights_that_pytorch_converted_never_reach_a_kernel_unconverted():
    layer = MovingStatsNormalization()
    layer.build(X.shape)
    expected = array(layer(X, training=True))
    assert_close(layer.half()(X, training=True), expected)


@each_case
def test_gradients_whose_values_are_not_at_their_address(case):
    x = leaf(X)
    torch.sgn(case.function(x)).sum().backward()  # It sends back a tensor with no memory.
    assert not x.grad.any()
    negated = torch.complex(torch.zeros(X.shape), torch.tensor(DY)).conj().imag
    assert negated.is_neg()
    assert_close(torch.autograd.grad(case.function(x), x, negated)[0], case.gradient(-DY, X))
    assert_close(case.function(torch._neg_view(leaf(-X))), case.value(X))


@each_case
def test_a_trace_by_a_dispatch_mode_holds_the_whole_computation(case):
    from torch.fx.experimental.proxy_tensor import make_fx

    traced = make_fx(lambda x: case.function(x))(torch.tensor(DY))
    assert_close(traced(torch.tensor(X)), case.value(X))


@pytest.mark.parametrize("how", ["eager", "checkpoint outside", "checkpoint inside"])
def test_recomputation_changes_nothing_even_under_inductor(how):
    """Two calls are pending at once, and renorm's corrections have moved on since the first."""
    results = []
    for recompute in (False, True):
        layer = MovingStatsNormalization(renorm=True, implementation="portable")
        layer.build((None, 30))

        def block(x, layer=layer):
            return layer(x, training=True).sin()

        def checkpointed(function):
            return lambda x: torch.utils.checkpoint.checkpoint(function, x, use_reentrant=False)

        if recompute:
            block = {
                "eager": lambda f: checkpointed(f),
                "checkpoint outside": lambda f: checkpointed(torch.compile(f)),
                "checkpoint inside": lambda f: torch.compile(checkpointed(f)),
            }[how](block)
        first, second = leaf(X[0] * 2 + 1), leaf(X[1] - 1)
        (block(first) + block(second)).sum().backward()
        results.append([array(t) for t in (first.grad, second.grad, *layer.variables)])
    for recomputed, plain in zip(*results[::-1], strict=True):
        assert_close(recomputed, plain)


def test_dynamic_shapes_compile_as_one_graph():
    layer = MovingStatsNormalization(activation="relu")
    layer.build(X.shape)
    compiled = torch.compile(
        lambda x: layer(x, training=True), dynamic=True, fullgraph=True, backend="aot_eager"
    )
    for x in X, X[:3, :7]:
        expected = reference.batch_norm(x, np.ones(30), np.zeros(30), REDUCED, relu=True)
        assert_close(compiled(leaf(x)), expected)


def test_inductor_moves_eight_times_the_input():
    from torch._inductor import metrics

    x = leaf(np.tile(X, (4, 1, 1)))
    gamma = leaf(np.ones(30, "float32"))
    metrics.reset()
    with torch._inductor.config.patch(force_disable_caches=True):
        torch._logging.set_logs(inductor_metrics=True)
        try:
            y = torch.compile(lambda x, gamma: ops.batch_norm(x, gamma, implementation="portable"))(
                x, gamma
            )
            y.backward(torch.ones_like(y))
        finally:
            torch._logging.set_logs()
    assert 5 < metrics.num_bytes_accessed / (4 * x.numel()) < 8.2


def test_later_calls_still_get_all_that_keras_does_around_a_call():
    """From its second call a layer may skip Keras's `__call__`."""
    layer, x, seen = MovingStatsNormalization(), torch.tensor(X[0] + 1), []
    layer(x)

    class Outer(keras.Layer):
        def call(self, x, pinned):
            layer(x, **pinned)
            return layer(x)

    outer = Outer()
    outer.built = True
    for given, pinned, steps in (
        ({}, {}, 0),
        ({"training": True}, {}, 2),
        ({}, {"training": True}, 4),
    ):
        outer(x, pinned=pinned, **given)
        assert array(layer.update_count) == steps

    with layer.register_forward_hook(lambda *call: seen.append(call[-1])):
        assert layer(x) is seen[0]
    with pytest.raises(ValueError, match="incompatible"):
        layer(x[:, :5])
    with keras.StatelessScope([(layer.beta, np.full(30, 9, "float32"))]):
        assert_close(layer(x, training=True).mean(), 9)
    assert array(layer.update_count) == 4
    masked = keras.layers.Masking()(x * (x[:, :1] > 1))
    assert layer(masked)._keras_mask is masked._keras_mask
    layer.activity_regularizer = keras.regularizers.L1(1.0)
    y = layer(x)
    assert len(layer.losses) == 1 and layer.losses[0] >= y.abs().sum(1).mean() * 0.999


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: setattr(layer, "momentum", 0.5),
        lambda layer: setattr(layer, "epsilon", 1.0),
        lambda layer: setattr(layer, "activation", keras.activations.tanh),
        lambda layer: setattr(layer, "trainable", False),
        lambda layer: setattr(layer, "virtual_batch_size", 100),
        lambda layer: setattr(layer, "dtype_policy", "mixed_bfloat16"),
        lambda layer: layer.gamma.assign(np.arange(30)),
        lambda layer: layer.half(),
        lambda layer: setattr(layer.gamma.value, "data", torch.arange(30.0).double()),
    ],
)
def test_a_repeated_call_notices_what_changed(change):
    results = []
    for call in (lambda layer, *a, **k: layer(*a, **k), keras.Layer.__call__):
        layer, x, r = MovingStatsNormalization(activation="relu"), leaf(X[0]), leaf(X[1])
        for _ in range(3):
            call(layer, x, training=True, residual=r)
        change(layer)
        ys = [call(layer, x, training=True, residual=r), call(layer, x, training=True, residual=x)]
        ys += [call(layer, r, training=True, residual=x), call(layer, x), call(layer, r[:5])]
        sum(y.sum() for y in ys).backward()
        results.append([array(t) for t in (*ys, x.grad, r.grad, *layer.variables)])
    np.testing.assert_equal(*results)


def test_second_order_under_a_mask(entry):
    x = leaf(X)
    y = ops.batch_norm(x, GAMMA, BETA, mask=MASK, implementation=entry)
    (dx,) = torch.autograd.grad((y * y * leaf(DY)).sum() / 2, x, create_graph=True)
    assert_close(torch.autograd.grad(dx, x, leaf(DIRECTION))[0], CASES["batch norm"].curvature())


@pytest.mark.parametrize("how", ["hook", "new data"])
def test_a_backward_pass_notices_that_a_saved_tensor_was_replaced(how):
    """The kernel of the earlier steps would read the float64 values as float32."""
    layer, x, dy = MovingStatsNormalization(), leaf(X), leaf(DY)
    expected = [torch.autograd.grad(layer(x, training=True), x, dy)[0] for _ in range(3)][-1]
    unpack = torch.Tensor.double if how == "hook" else lambda tensor: tensor
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, unpack):
        y = layer(x, training=True)
    if how == "new data":
        layer.gamma.value.data = layer.gamma.value.data.double()
    assert_close(torch.autograd.grad(y, x, dy)[0], array(expected))


def test_a_subclass_may_compute_its_settings():
    momenta = [1.0]

    class Scheduled(MovingStatsNormalization):
        momentum = property(lambda _: momenta[0], lambda *_: None)

    layer = Scheduled(warmup=False)
    for _ in range(3):
        layer(leaf(X), training=True)
    momenta[0] = 0.0
    layer(leaf(X), training=True)
    assert_close(layer.moving_variance, X.astype("float64").var((0, 1)))


def test_a_tensor_of_another_kind_at_a_known_address_is_noticed():
    layer, x, dy = MovingStatsNormalization(), leaf(X).bfloat16().float(), leaf(DY)
    expected = [torch.autograd.grad(layer(x, training=True), x, dy)[0] for _ in range(3)][-1]

    def halved_in_place(tensor):
        if tensor.shape != x.shape:
            return tensor
        values, memory = tensor.bfloat16(), tensor.data.view(torch.bfloat16).view(-1)
        return memory[: x.numel()].view(x.shape).copy_(values)

    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, halved_in_place):
        y = layer(x * 1, training=True)
    assert_close(torch.autograd.grad(y, x, dy)[0], array(expected), 2**-8)

    for weight in layer.weights:
        weight.value.data = weight.value.data[:16]
    with pytest.raises(RuntimeError, match="size"):
        layer(x, training=True)

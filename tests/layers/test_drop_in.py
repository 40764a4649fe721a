"""What works with the stock layer works with ours."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_norm
from keras_norm import BatchNormalization, CrossMapNormalization, ScaleShift
from keras_norm import MovingStatsNormalization as Ours
from keras_norm.layers import swapping
from tests import reference
from tests.support import BACKEND, array, assert_close, dtype_of, normal

Stock = layers.BatchNormalization


def network(norm, **options):
    steps = layers.Dense(4, name="dense"), norm(name="bn", **options), norm(name="last")
    model = keras.Sequential([keras.Input((3,)), *steps])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model


def trained(model, steps=(0, 1)):
    for step in steps:
        x, y = normal(np.random.default_rng(step), (8, 3), (8, 4))
        model.train_on_batch(x + 2, y)
    return model


def assert_same_weights(model, other):
    np.testing.assert_equal(model.get_weights(), other.get_weights())


def test_it_is_a_stock_layer_with_the_stock_weights():
    stock, ours = trained(network(Stock)), network(Ours)
    ours.set_weights(stock.get_weights())
    assert ours.count_params() == stock.count_params()
    for layer in ours.layers:
        if isinstance(layer, Stock):
            layer.trainable = False
    ours.compile("sgd", "mse")
    np.testing.assert_equal(trained(ours).get_weights()[2:], stock.get_weights()[2:])


@pytest.mark.parametrize("pair", [(Stock, BatchNormalization), (BatchNormalization, Stock)])
def test_weight_files_pass_both_ways(tmp_path, pair):
    source = trained(network(pair[0]))
    source.save_weights(tmp_path / "m.weights.h5")
    source.save(tmp_path / "m.keras")
    source.save(tmp_path / "m.h5", include_optimizer=False)
    for name, options in ("weights.h5", {}), ("keras", {}), ("h5", {}), ("h5", {"by_name": True}):
        target = network(pair[1])
        target.optimizer.build(target.trainable_variables)
        target.load_weights(str(tmp_path / f"m.{name}"), **options)
        assert_same_weights(target, source)
    for name in ("keras", "h5"):
        for objects in (None, keras_norm.custom_objects()):
            loaded = keras.saving.load_model(tmp_path / f"m.{name}", objects, compile=False)
            assert type(loaded.get_layer("bn")) is pair[0]


class Subclassed(keras.Model):
    def __init__(self, norm):
        super().__init__(name="model")
        self.dense, self.norm = layers.Dense(4, name="dense"), norm(name="bn")

    def call(self, x):
        return self.norm(self.dense(x))


def named(kind, norm):
    """PyTorch's keys are the variables' paths, so every name is fixed."""
    model, x = Subclassed(norm), keras.Input((3,))
    steps = model.dense, model.norm, layers.ReLU(name="relu")
    if kind == "sequential":
        model = keras.Sequential([x, *steps], name="model")
    elif kind == "functional":
        model = keras.Model(x, steps[2](steps[1](steps[0](x))), name="model")
    model(np.ones((2, 3)))
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model


@pytest.mark.backends("torch")
@pytest.mark.parametrize("policy", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", ["sequential", "functional", "subclassed"])
def test_a_state_dict_passes_both_ways(kind, policy):
    keras.config.set_dtype_policy(policy)
    for make in (
        lambda: named(kind, BatchNormalization),
        lambda: keras_norm.convert(named(kind, Stock), fuse=True),
        lambda: keras_norm.convert(named(kind, Stock), inplace=True),
        lambda: keras_norm.revert(named(kind, BatchNormalization)),
    ):
        stock, ours = named(kind, Stock), make()
        assert [p.shape for p in ours.parameters()] == [p.shape for p in stock.parameters()]
        for source, target in (stock, ours), (ours, stock):
            target.load_state_dict(trained(source).state_dict())
            for loaded, saved in zip(target.weights, source.weights, strict=True):
                assert_close(loaded, array(saved), 2**-8 * (policy == "bfloat16"))


@pytest.mark.backends("torch")
def test_pytorch_learns_of_the_weights_that_convert_adds():
    model = keras_norm.convert(named("functional", Stock), activation=layers.PReLU())
    assert {id(p) for p in model.parameters()} == {id(weight.value) for weight in model.weights}
    assert len(model.weights) == 7


@pytest.mark.backends("torch")
def test_the_warm_up_follows_the_weights_to_another_device():
    import torch

    layer, x = BatchNormalization(), torch.ones(4, 3, device="meta")
    layer(np.ones((4, 3)), training=True)
    for weight in layer.weights:  # `layer.to` would do so in place, but not for this device.
        weight._value = torch.nn.Parameter(weight.value.to("meta"), weight.trainable)
    with keras.device("meta"):
        assert layer(x, training=True).is_meta
    assert [variable.value.is_meta for variable in layer.variables] == [True] * 6


def test_a_run_resumes_exactly_and_a_stock_file_is_not_warmed_up(tmp_path):
    whole = trained(network(BatchNormalization))
    whole.save(tmp_path / "m.keras")
    whole.save_weights(tmp_path / "m.weights.h5")
    reloaded, reweighted = (
        keras.saving.load_model(tmp_path / "m.keras"),
        network(BatchNormalization),
    )
    trained(reweighted).load_weights(tmp_path / "m.weights.h5")
    for model in (whole, reloaded, reweighted):
        assert_same_weights(trained(model, [2]), whole)
        assert array(model.get_layer("bn").update_count) == 3

    stock = trained(network(Stock))
    stock.save_weights(tmp_path / "stock.weights.h5")
    whole.load_weights(tmp_path / "stock.weights.h5")
    models = trained(whole, [2]), trained(stock, [2])
    assert_close(
        models[0].get_layer("bn").moving_mean, array(models[1].get_layer("bn").moving_mean)
    )


@pytest.mark.parametrize("how", ["assign", "set_weights"])
def test_a_warmup_yields_to_assigned_statistics(how):
    layer, zeros = Ours(), np.zeros((4, 1), "float32")
    model = keras.Sequential([keras.Input((1,)), layer])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    model.train_on_batch(zeros + 3, zeros)
    if how == "assign":
        layer.moving_mean.assign([100.0])
    else:
        model.set_weights([np.array([value]) for value in (1, 0, 100, 1)])
    for expected in (99, 98.01):
        model.train_on_batch(zeros, zeros)
        assert_close(layer.moving_mean, [expected])


@pytest.mark.parametrize("steps_before", [0, 3])
def test_a_warmup_yields_to_a_schedule_of_the_momentum(steps_before):
    layer = Ours()
    layer.build((None, 1))
    for _ in range(steps_before):
        layer(np.full((2, 1), 7, "float32"), training=True)
    layer.moving_mean.assign([0.0])
    layer.moving_variance.assign([1.0])
    for i in range(10):
        layer.momentum = i / (i + 1)
        layer(np.full((2, 1), i, "float32"), training=True)
    assert_close(layer.moving_mean, [4.5])


def test_a_momentum_set_before_training_keeps_the_warmup():
    layer = Ours()
    layer.build((None, 1))
    layer.momentum = 0.9
    for value in (5, 25):
        layer(np.full((2, 1), value, "float32"), training=True)
    assert_close(layer.moving_mean, [24])


def test_statistics_never_move_at_momentum_one(rng, implementation):
    layer = Ours(momentum=1.0, implementation=implementation)
    for _ in range(3):
        layer(normal(rng, (8, 2)) + 3, training=True)
    np.testing.assert_equal(layer.get_weights()[2:], [[0, 0], [1, 1]])
    layer.momentum = 0.5
    layer(np.full((8, 2), 4, "float32"), training=True)
    assert_close(layer.moving_mean, [2, 2])


def test_the_momentum_may_be_a_tensor():
    layer = Ours(warmup=False)
    layer.momentum = keras.ops.convert_to_tensor(0.75)
    layer(np.full((2, 1), 4, "float32"), training=True)
    assert_close(layer.moving_mean, [1])


def test_a_propagated_mask_is_never_ambiguous(rng):
    x = normal(rng, (4, 3, 3))
    x[:2, 2] = 0
    stock, ours = (
        keras.Sequential([keras.Input((3, 3)), layers.Masking(), norm(1)]) for norm in (Stock, Ours)
    )
    assert_close(ours(x, training=True), array(stock(x, training=True)))


def test_a_propagated_mask_counts_beside_a_residual_and_passes_on(rng):
    x, r = normal(rng, (4, 5, 3), (4, 5, 3))
    x[:, 3:] = 0
    inputs = keras.Input((5, 3)), keras.Input((5, 3))
    y = Ours(activation="relu")(layers.Masking()(inputs[0]), residual=inputs[1])
    model = keras.Model(inputs, layers.GlobalAveragePooling1D()(y))
    z = reference.batch_norm(x[:, :3], np.ones(3), np.zeros(3), (0, 1)) + r[:, :3]
    assert_close(model((x, r), training=True), np.maximum(z, 0).mean(1))


@pytest.mark.parametrize("shape", [(4, 1), (3,), (2, 3)])
def test_a_residual_of_another_shape_is_refused(shape):
    x, residual = np.ones((4, 3), "float32"), np.ones(shape, "float32")
    for function in (Ours(), keras_norm.ops.batch_norm):
        for make in (lambda a: a, lambda a: keras.KerasTensor(a.shape)):
            with pytest.raises(ValueError, match="`residual` must have the input's shape"):
                function(make(x), residual=make(residual))


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "float16"])
def test_a_residual_of_another_dtype(rng, policy):
    layer, (x, r) = Ours(dtype=policy), normal(rng, (8, 3), (8, 3))
    x = keras.ops.cast(x, layer.compute_dtype)
    y = layer(x, residual=r)
    assert dtype_of(y) == layer.compute_dtype
    assert_close(y, array(x) / np.sqrt(1.001) + r, 2**-8)


@pytest.mark.parametrize("policy", ["float32", "float16"])
def test_a_built_layer_is_swapped_in_place_and_back(tmp_path, policy):
    model = trained(network(Stock, dtype=policy))
    layer, x = model.get_layer("bn"), np.ones((2, 3), "float32")
    gamma, before, config = layer.gamma, array(model(x)), layer.get_config()
    with pytest.raises(ValueError, match="`axis`"):
        swapping.to_ours(layer, axis=0)

    swapping.to_ours(layer, activation=layers.LeakyReLU(1.0))
    assert type(layer) is BatchNormalization and layer.gamma is gamma
    assert dtype_of(layer.moving_mean) == "float32"
    assert [v.path.split("/", 1)[1] for v in layer.variables][3:5] == [
        "bn/moving_variance",
        "bn/warmup/update_count",
    ]
    assert_close(model(x), before, 2**-9)
    assert BACKEND != "torch" or len(layer.torch_params) == 4

    swapping.to_stock(layer)
    assert layer.get_config() == config and len(layer.variables) == 4 and not layer._layers
    assert_close(model(x), before, 2**-9)


def test_an_unbuilt_layer_is_swapped(rng):
    layer = Stock()
    swapping.to_ours(layer)
    x = normal(rng, (8, 3)) + 3
    layer(x, training=True, residual=x)
    assert_close(layer.moving_mean, x.mean(0))


@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize("traced", [False, True])
def test_ragged_tensors(rng, traced):
    import tensorflow as tf

    values, lengths = normal(rng, (7, 4)) + 2, [3, 0, 4]
    x, rows = tf.RaggedTensor.from_row_lengths(values, lengths), np.split(values, [3])
    weights, rule = (np.ones(4), np.zeros(4), (0,)), ((1, 1), 0.5, 0.75, 1)
    whole, scales = reference.batch_norm(values, *weights), normal(rng, (3, 1, 4))
    kept = values[:, 0] > 1.5
    cases = [
        (Ours(), {"training": True, "residual": x}, whole + values),
        (
            Ours(),
            {"training": True, "mask": x.with_values(kept)},
            reference.batch_norm(values, *weights, mask=kept[:, None]),
        ),
        (
            Ours(virtual_batch_size=1),
            {"training": True},
            [reference.batch_norm(r, *weights) for r in rows],
        ),
        (CrossMapNormalization(3, alpha=0.5), {}, reference.cross_map_norm(values, *rule, [1])),
        (
            CrossMapNormalization(3, alpha=0.5, axis=1),
            {},
            [reference.cross_map_norm(r, *rule, [0]) for r in rows],
        ),
        (ScaleShift(beta_initializer="ones"), {}, values + 1),
        (ScaleShift(scale=False), {"scale": scales}, values * np.repeat(scales[:, 0], lengths, 0)),
    ]
    for layer, options, expected in cases:
        layer.build(x.shape)
        y = (tf.function(layer) if traced else layer)(x, **options)
        assert y.row_lengths().numpy().tolist() == lengths
        assert_close(y.values, np.vstack(expected))
    assert_close(cases[0][0].moving_mean, values.mean(0))


@pytest.mark.backends("tensorflow")
def test_a_model_trains_on_ragged_tensors_as_a_stock_one(rng):
    import tensorflow as tf

    x, results = tf.RaggedTensor.from_row_lengths(normal(rng, (7, 4)) + 2, [3, 1, 3]), []
    for layer in (Stock(), Ours(warmup=False)):
        mean = layers.Lambda(lambda x: tf.reduce_mean(x, 1), (4,))
        model = keras.Sequential([keras.Input((None, 4), ragged=True), layer, mean])
        model.compile("sgd", "mse")
        model.fit(x, np.ones((3, 4)), verbose=0)
        results.append(np.array(model.get_weights()))
    assert_close(*results[::-1])


@pytest.mark.parametrize("layer", [Ours, CrossMapNormalization, ScaleShift, None])
def test_sparse_tensors_are_refused(layer):
    dense = keras.ops.eye(3)
    if BACKEND == "jax":
        from jax.experimental.sparse import BCOO

        x = BCOO.fromdense(dense)
    else:
        x = (
            dense.to_sparse()
            if BACKEND == "torch"
            else __import__(BACKEND).sparse.from_dense(dense)
        )
    with pytest.raises(ValueError, match=r"must be dense.*sparse"):
        (layer() if layer else keras_norm.ops.batch_norm)(x)


def test_importing_leaves_the_users_own_optimizer_alone(tmp_path):
    class AdamW(keras.optimizers.SGD):
        pass

    model = network(Ours)
    model.compile(AdamW(), "mse")
    trained(model).save(tmp_path / "m.keras")
    assert type(keras.saving.load_model(tmp_path / "m.keras", {"AdamW": AdamW}).optimizer) is AdamW

import copy
import inspect
import itertools

import keras
import numpy as np
import pytest

from keras_norm import MovingStatsNormalization
from tests import reference
from tests.support import array, assert_close, gradients, normal

Stock = keras.layers.BatchNormalization


def assert_same_weights(layer, expected):
    for actual, wanted in zip(layer.get_weights(), expected, strict=True):
        assert_close(actual, wanted)


def test_arguments_are_stock_keras_first():
    stock = list(inspect.signature(Stock.__init__).parameters.values())[:-1]
    stock = stock if hasattr(Stock(), "renorm") else stock[:-1]
    ours = inspect.signature(MovingStatsNormalization.__init__).parameters.values()
    assert [(p.name, p.default) for p in ours][: len(stock)] == [(p.name, p.default) for p in stock]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"axis": 1, "center": False, "momentum": 0.5, "epsilon": 0.1},
        {"scale": False, "moving_mean_initializer": "ones", "beta_initializer": "ones"},
        {"renorm": True, "renorm_momentum": 0.7, "momentum": 0.8},
        {
            "renorm": True,
            "scale": False,
            "renorm_clipping": {"rmin": 0.9, "rmax": 1.1, "dmax": 0.2},
        },
    ],
)
def test_without_warmup_it_is_the_stock_layer(rng, options):
    if "renorm" in options and not hasattr(Stock(), "renorm"):
        pytest.skip("this Keras has no renorm")
    stock, ours = Stock(**options), MovingStatsNormalization(**options, warmup=False)
    for _ in range(3):
        x, dy = normal(rng, (6, 5, 4), (6, 5, 4))
        x = x * 2 + 1
        assert_close(ours(x, training=True), array(stock(x, training=True)))
        assert_same_weights(ours, stock.get_weights())
    assert_close(ours(x), array(stock(x)))
    with keras.StatelessScope():
        actual, expected = (
            gradients(lambda x, f=f: f(x, training=True), [x], dy) for f in (ours, stock)
        )
    assert_close(actual[0], array(expected[0]))
    assert [w.name for w in ours.weights] == [w.name for w in stock.weights]
    assert {name for name in vars(stock) if not name.startswith("_")} <= set(dir(ours))
    assert {**stock.get_config(), "name": ours.name}.items() <= ours.get_config().items()


OPTIONS = {
    "axes": {"axis": (1, 3)},
    "mask": {},
    "renorm": {"renorm": True, "renorm_momentum": 0.6, "renorm_clipping": {"rmax": 1.5, "dmax": 1}},
    "synchronized": {"synchronized": True},
    "ghost": {"virtual_batch_size": 3},
    "unbiased": {"unbiased_moving_variance": True},
    "frozen": {"freeze_statistics": True},
    "relu": {"activation": "relu"},
    "residual": {},
    "no warmup": {"warmup": False},
    "no affine": {"center": False, "scale": False},
}


class Float64Layer:
    """What the layer should do with the options named in `chosen`."""

    def __init__(self, chosen, gamma, beta):
        self.chosen, self.gamma, self.beta, self.step = chosen, gamma, beta, 0
        self.reduced = (0, 2) if "axes" in chosen else (0, 1, 2)
        self.state = [np.full(gamma.shape, value) for value in (0.0, 1.0, 1.0, 0.0, 1.0)]

    def __call__(self, x, dy, mask, residual):
        """The output, and the gradients of x and of the residual."""
        z = copy.deepcopy(self).norm(x, dy, mask)[0] + residual
        relu = "relu" in self.chosen
        dz = dy * (z > 0) if relu else dy
        return np.maximum(z, 0) if relu else z, self.norm(x, dz, mask)[1], dz

    def norm(self, x, dy, mask):
        options = {}
        if "frozen" in self.chosen:
            y = reference.batch_norm(
                x,
                self.gamma,
                self.beta,
                self.reduced,
                statistics=(np.zeros_like(self.gamma), np.ones_like(self.gamma)),
            )
            return y, dy * np.expand_dims(self.gamma, self.reduced) / np.sqrt(1.001)
        ys, dxs, moments = [], [], []
        for group in reference.ghost_batches(len(x), 3 if "ghost" in self.chosen else len(x)):
            options["mask"] = mask[group]
            mean, variance, n = (
                m.squeeze(self.reduced)
                for m in reference.moments(x[group], self.reduced, mask[group])
            )
            gamma, beta = self.gamma, self.beta
            if "renorm" in self.chosen:
                r = np.minimum(np.sqrt(variance + 1e-3) / self.state[4], 1.5)
                d = np.clip((mean - self.state[3]) / self.state[4], -1, 1)
                gamma, beta = r * gamma, d * gamma + beta
            ys.append(reference.batch_norm(x[group], gamma, beta, self.reduced, **options))
            dxs.append(
                reference.batch_norm_gradients(
                    dy[group], x[group], gamma, beta, self.reduced, **options
                )[0]
            )
            moments.append(
                (mean, variance * n / (n - 1) if "unbiased" in self.chosen else variance, n)
            )
        means, variances, counts = zip(*moments, strict=True)
        self.update(np.average(means, 0, counts), np.average(variances, 0, counts))
        return np.concatenate(ys), np.concatenate(dxs)

    def update(self, mean, variance):
        limit = 1 if "no warmup" in self.chosen else self.step / (self.step + 19)
        deviation = np.sqrt(variance + 1e-3)
        targets = mean, variance, deviation, mean, deviation
        for state, target, momentum in zip(
            self.state, targets, (0.9, 0.9, 0.9, 0.6, 0.6), strict=True
        ):
            state += (1 - min(momentum, limit)) * (target - state)
        if "renorm" in self.chosen:
            self.state[1] = self.state[2] ** 2 - 1e-3
        self.step += 1


def check_options(rng, chosen, shape, implementation):
    options = {key: value for name in chosen for key, value in OPTIONS[name].items()}
    layer = MovingStatsNormalization(momentum=0.9, implementation=implementation, **options)
    layer.build(shape)
    features = tuple(layer.moving_mean.shape)
    gamma, beta = np.ones(features), np.zeros(features)
    if "no affine" not in chosen:
        gamma, beta = normal(rng, features, features)
        layer.gamma.assign(gamma)
        layer.beta.assign(beta)
    truth = Float64Layer(chosen, gamma, beta)
    for _ in range(2):
        x, dy, residual = normal(rng, shape, shape, shape)
        x, residual = x * 2 + 1, residual * ("residual" in chosen)
        mask = rng.random(shape[:3]) < 0.8 if "mask" in chosen else None

        def call(x, residual=None, mask=mask):
            return layer(x, training=True, mask=mask, residual=residual)

        inputs = [x, residual] if "residual" in chosen else [x]
        with keras.StatelessScope():
            y = array(call(*inputs))
        dy = np.where((y != 0) & (abs(y) < 1e-4), 0, dy)  # Too near the ReLU's kink to call.
        with keras.StatelessScope():
            found = gradients(call, inputs, dy)
        call(*inputs)
        full_mask = np.ones((*shape[:3], 1), bool) if mask is None else mask[..., None]
        for actual, expected in zip((y, *found), truth(x, dy, full_mask, residual), strict=False):
            assert_close(actual, expected)
    state = layer.non_trainable_weights
    assert len(state) == (5 if "renorm" in chosen else 2)
    for actual, expected in zip(state, truth.state, strict=False):
        assert_close(actual, expected)


@pytest.mark.parametrize("pair", list(itertools.combinations(OPTIONS, 2)), ids="+".join)
def test_options_in_pairs(rng, pair):
    check_options(rng, pair, (8, 3, 9, 4), "auto")


@pytest.mark.parametrize("left_out", [("frozen", "no affine"), ("frozen", "ghost", "axes")])
def test_options_together_at_kernel_size(rng, implementation, left_out):
    chosen = [name for name in OPTIONS if name not in left_out]
    check_options(rng, chosen, (8, 6, 200, 20), implementation)


def test_weights_have_the_kept_dimensions_in_order():
    layer = MovingStatsNormalization(reduce_axes=(0, 2), renorm=True)
    layer.build((None, 3, None, 5))
    names = "gamma beta moving_mean moving_variance moving_stddev renorm_mean renorm_stddev"
    expected = [(name, (3, 5)) for name in names.split()]
    assert [(w.name, tuple(w.shape)) for w in layer.weights] == expected


def test_warmup_follows_its_rule_until_the_momentum_takes_over():
    layer, expected = MovingStatsNormalization(momentum=0.2), 0
    for t in range(8):
        layer(np.full((2, 1), t + 1, "float32"), training=True)
        momentum = min(0.2, t / (t + 19))
        expected = momentum * expected + (1 - momentum) * (t + 1)
        assert_close(layer.moving_mean, [expected])
    assert array(layer.update_count) == 8


@pytest.mark.parametrize("source", ["assigned", "initializer", "stock weights"])
def test_warmup_never_wipes_statistics(source):
    x = np.full((2, 1), 100, "float32")
    layer = MovingStatsNormalization(
        moving_mean_initializer="ones" if source == "initializer" else "zeros"
    )
    layer.build(x.shape)
    if source == "assigned":
        layer.moving_mean.assign([1.0])
    if source == "stock weights":
        layer(x, training=True)
        layer.set_weights([np.ones(1)] * 4)
    for _ in range(2):
        layer(x, training=True)
    assert_close(layer.moving_mean, [100 - 99 * 0.99**2])


@pytest.mark.parametrize("options", [{"trainable": False}, {"freeze_statistics": True}])
def test_frozen_layers_use_and_keep_the_moving_values(rng, options):
    x, layer = normal(rng, (8, 3)) + 5, MovingStatsNormalization(**options)
    assert_close(layer(x, training=True), x / np.sqrt(1.001))
    assert_same_weights(layer, [np.ones(3), np.zeros(3), np.zeros(3), np.ones(3)])
    assert len(layer.trainable_weights) == (2 if layer.trainable else 0)


def test_one_value_is_safe_for_the_unbiased_variance():
    layer = MovingStatsNormalization(unbiased_moving_variance=True, warmup=False)
    layer(np.ones((1, 2), "float32"), training=True)
    assert_close(layer.moving_variance, [0.99, 0.99])


def test_averaged_batches_weigh_every_batch_alike():
    layer = MovingStatsNormalization(momentum=1, warmup=False, averaged_batches=1)
    for value in (4, 6, 10):
        layer(np.full((2, 1), value, "float32"), training=True)
    assert_close(layer.moving_mean, [5])


def test_regularizers_and_constraints_act_in_fit(rng):
    layer = MovingStatsNormalization(
        gamma_regularizer=keras.regularizers.L2(2), beta_constraint="non_neg"
    )
    model = keras.Sequential([keras.Input((3,)), layer])
    assert_close(model.losses[0], 6)
    model.compile("sgd", "mse")
    model.fit(normal(rng, (8, 3)), np.tile([-1.0, 1, 1], (8, 1)), verbose=0)
    assert np.sign(array(layer.beta)).tolist() == [0, 1, 1]


@pytest.mark.parametrize("activation", ["gelu", keras.activations.tanh, keras.layers.PReLU])
def test_any_activation_is_applied_last_and_saved(rng, tmp_path, activation):
    activation = activation("ones") if isinstance(activation, type) else activation
    model = keras.Sequential([keras.Input((3,)), MovingStatsNormalization(activation=activation)])
    model.set_weights([w + 0.5 for w in model.get_weights()])
    model.save(tmp_path / "model.keras")
    x = normal(rng, (8, 3))
    linear = keras.ops.convert_to_tensor(1.5 * (x - 0.5) / np.float32(1.501**0.5) + 0.5)
    expected = array(keras.activations.get(activation)(linear))
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(x), expected)


@pytest.mark.parametrize(
    ("shape", "axis", "mask_shape", "aligned"),
    [
        ((4, 5, 3), -1, (4, 5), (4, 5, 1)),
        ((4, 5, 1), -1, (4, 5), (4, 5, 1)),
        ((4, 3, 5), 1, (4, 5), (4, 1, 5)),
        ((4, 1, 5), 1, (4, 5), (4, 1, 5)),
        ((4, 5, 5), 1, (4, 1, 5), (4, 1, 5)),
        ((4, 5, 3), -1, (4,), (4, 1, 1)),
        ((4, 5, 3), -1, (4, 5, 3), (4, 5, 3)),
        ((4, 5, 3), -1, (1, 5, 1), (1, 5, 1)),
    ],
)
def test_masks_in_any_layout(rng, shape, axis, mask_shape, aligned):
    x, mask = normal(rng, shape), np.arange(np.prod(mask_shape)).reshape(mask_shape) % 4 > 0
    layer = MovingStatsNormalization(axis)
    y = layer(x, training=True, mask=mask.astype("float32"))
    reduced, ones = (0, 2 if axis == 1 else 1), np.ones(shape[axis])
    assert_close(y, reference.batch_norm(x, ones, 0 * ones, reduced, mask=mask.reshape(aligned)))
    assert_close(layer.moving_mean, reference.moments(x, reduced, mask.reshape(aligned))[0].ravel())


def test_an_ambiguous_mask_is_refused():
    with pytest.raises(ValueError, match=r"ambiguous.*full-rank"):
        MovingStatsNormalization(1)(np.ones((4, 5, 5)), training=True, mask=np.ones((4, 5)))


def test_bad_weights_change_nothing():
    layer = MovingStatsNormalization()
    layer.build((None, 2))
    with pytest.raises(ValueError, match="`weights`"):
        layer.set_weights([np.full(2, 7), np.ones(2), np.ones(2), np.ones(3)])
    assert_close(layer.gamma, [1, 1])


@pytest.mark.parametrize("mode", ["scope", "function"])
@pytest.mark.parametrize("renorm", [False, True])
def test_recomputation_updates_once(rng, mode, renorm):
    if (mode, keras.backend.backend()) == ("function", "jax"):
        pytest.skip("no state can leave jax.checkpoint; docs/training.md has the way around")

    class Block(keras.Model):
        def __init__(self, mode):
            super().__init__()
            with keras.RematScope("full" if mode == "scope" else None):
                self.norm = MovingStatsNormalization(renorm=renorm, gamma_initializer="ones")
            self.norm.build((None, 3))
            self.wrap = keras.remat if mode == "function" else lambda f: f

        def call(self, x):
            return self.wrap(lambda x: keras.ops.sin(self.norm(x, training=True)))(x)

    x, models = normal(rng, (8, 3)) * 2 + 1, [Block(mode), Block(None)]
    for model in models:
        model.build(x.shape)
        model.compile("sgd", "mse")
        model.built = True
        model.train_on_batch(x, x)
    steps = [array(model.norm.update_count) for model in models]
    assert steps[0] == steps[1] > 0
    assert_same_weights(models[0], models[1].get_weights())

"""Each kind of layer and model against a float64 loop over examples."""

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import layers, ops

from keras_norm import MovingStatsNormalization, ScaleShift, fisher, port
from tests.fisher import truth
from tests.fisher.models import LOGITS, X, Y, classifier, dense, estimate, once, sequential
from tests.support import BACKEND, array, assert_close

Stock = layers.BatchNormalization


def test_every_kind_of_layer(rng):
    norms = [
        MovingStatsNormalization(axis=(1, 3), activation="tanh"),
        ScaleShift(axis=(1, 2), shift_axis=-1, shift_first=True),
        layers.BatchNormalization(axis=1, trainable=False),
        layers.GroupNormalization(2),
        layers.LayerNormalization(axis=(1, 3)),
        layers.RMSNormalization(),
        MovingStatsNormalization(activation="relu"),
    ]
    tail = [layers.Dropout(0.5), layers.Flatten(), layers.Dense(3, activation="softmax")]
    model = sequential((2, 3, 4), *norms, *tail)
    model.compile(loss="sparse_categorical_crossentropy")
    x, y = rng.normal(size=(6, 2, 3, 4)), Y[:6]
    before = [array(v) for v in model.variables]
    result = estimate(model, x, y, mode="empirical", approx="full")
    truth.assert_blocks(result, x, "categorical", targets=np.eye(3)[y])
    own = [v for layer in norms for v in truth.learned(layer)]
    assert list(map(id, result.variables)) == list(map(id, own))
    for variable, value in zip(model.variables, before, strict=True):
        np.testing.assert_array_equal(array(variable), value)


@once
@pytest.mark.parametrize(
    "make",
    [
        lambda: MovingStatsNormalization(center=False, activation="tanh"),
        lambda: MovingStatsNormalization(axis=1, scale=False, renorm=True),
        lambda: MovingStatsNormalization(axis=()),
        lambda: layers.BatchNormalization(scale=False),
        lambda: layers.LayerNormalization(center=False),
        lambda: layers.GroupNormalization(-1, axis=1, scale=False),
        lambda: layers.RMSNormalization(axis=(1, 2)),
        lambda: layers.RMSNormalization(axis=1),
    ],
)
def test_layer_options(make, rng):
    model = sequential((3, 4), make(), layers.Flatten(), layers.Dense(2))
    x = rng.normal(size=(5, 3, 4))
    truth.assert_blocks(estimate(model, x, loss="mse", mode="exact", approx="full"), x, "gaussian")


_AXES = st.sets(st.integers(1, 3)).map(tuple)
_OPERANDS = [(True, True), (True, False), (False, True), (True, 0.5), (-2.0, True)]


@once
@given(_AXES, _AXES, st.sampled_from(_OPERANDS), st.booleans(), st.integers(1, 5))
def test_scale_shift_at_any_broadcast(axis, shift_axis, operands, shift_first, batch_size):
    scale, shift = operands
    layer = ScaleShift(
        axis, shift_axis=shift_axis, scale=scale, shift=shift, shift_first=shift_first
    )
    model = sequential((2, 3, 2), layer, layers.Flatten(), layers.Dense(2))
    x = np.random.default_rng(0).normal(size=(4, 2, 3, 2))
    result = estimate(model, x, loss=LOGITS, mode="exact", approx="full", batch_size=batch_size)
    truth.assert_blocks(result, x, "categorical")


class Twice(keras.Model):
    """Subclassed, with a nested model that runs twice and a scale given at call time."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.inner = keras.Sequential([layers.LayerNormalization(), ScaleShift(), layers.Dense(4)])
        self.film = ScaleShift(scale=False)

    def call(self, x):
        return self.film(self.inner(ops.tanh(self.inner(x))), scale=x)

    def reference(self, x, values):
        hidden = truth.apply(self.inner, np.tanh(truth.apply(self.inner, x, values)), values)
        return x * hidden + values[id(self.film.beta)]


def test_calls_of_a_shared_layer_add_up_before_squaring():
    model = Twice()
    model(X)
    result = estimate(truth.randomized(model), X, loss=LOGITS, mode="exact")
    assert len(result.blocks) == 3
    truth.assert_blocks(result, X, "categorical", forward=model.reference)


def test_time_distributed_and_rematerialized_layers(rng):
    with keras.RematScope("full"):
        stack = [layers.LayerNormalization(), layers.Dense(2, activation="tanh")]
    model = sequential((2, 3), layers.TimeDistributed(ScaleShift()), *stack)
    x, y = rng.normal(size=(4, 2, 3)), rng.normal(size=(4, 2, 2))
    result = estimate(model, x, y, loss="mse", mode="empirical")
    truth.assert_blocks(result, x, "gaussian", targets=y)


def test_layers_inside_keras_remat():
    class Remat(Twice):
        def call(self, x):
            return keras.remat(super().call)(x)

    model = Remat()
    Twice.call(model, X)
    model.built = True
    if BACKEND == "tensorflow":
        with pytest.raises(ValueError, match="RematScope"):
            estimate(model, X, loss="mse")
        return
    result = estimate(truth.randomized(model), X, X, loss="mse", mode="empirical")
    truth.assert_blocks(result, X, "gaussian", targets=X, forward=model.reference)


@pytest.mark.parametrize(
    ("policy", "tolerance"), [("mixed_bfloat16", 0.05), ("mixed_float16", 0.01)]
)
def test_mixed_precision(policy, tolerance):
    keras.config.set_dtype_policy(policy)
    norms = MovingStatsNormalization(), layers.BatchNormalization(), ScaleShift()
    model = sequential((4,), *norms, layers.Dense(3, activation="softmax"))
    result = estimate(model, X, Y, loss="sparse_categorical_crossentropy", mode="empirical")
    truth.assert_blocks(result, X, "categorical", tolerance, targets=np.eye(3)[Y])


@pytest.mark.backends("tensorflow")  # The others need a switch at start-up.
def test_float64_models_keep_their_digits():
    keras.config.set_dtype_policy("float64")
    result = estimate(classifier(), X, loss=LOGITS, mode="exact", approx="full")
    truth.assert_blocks(result, X, "categorical", 1e-8)


@once
def test_nan_under_the_mask_reaches_no_block(rng):
    inputs, mask = keras.Input((3, 2)), keras.Input((3,), dtype="bool")
    outputs = MovingStatsNormalization(name="norm")(inputs, mask=mask)
    model = truth.randomized(keras.Model([inputs, mask], outputs))
    x, keep = rng.normal(size=(4, 3, 2)), np.arange(3) < np.array([[1], [2], [3], [2]])
    result = estimate(model, [np.where(keep[..., None], x, np.nan), keep], loss="mse", mode="exact")
    norm = result.layers["norm"]
    forward = lambda x, values: truth.apply(norm, x, values)  # noqa: E731
    truth.assert_blocks(result, x, "gaussian", weights=keep, forward=forward)


@once
def test_choosing_layers_and_repeated_names():
    left, right = (keras.Sequential([ScaleShift(name="norm")], name=n) for n in ("left", "right"))
    last = layers.LayerNormalization(name="last")
    model = sequential((4,), left, right, last)

    def chosen(choice):
        return estimate(model, X, loss="mse", mode="exact", layers=choice)

    everything = chosen(None)
    assert list(everything.blocks) == ["left/norm", "right/norm", "last"]
    truth.assert_blocks(everything, X, "gaussian")
    assert list(chosen(last).blocks) == list(chosen("last").blocks) == ["last"]
    assert list(chosen([last, "right"]).blocks) == ["last", "right/norm"]
    assert_close(dense(chosen("left/norm"), "left/norm"), dense(everything, "left/norm"))


def _functional(function, shape=(4,)):
    inputs = keras.Input(shape)
    return keras.Model(inputs, function(inputs))


class Sampling(layers.Layer):
    def __init__(self):
        super().__init__()
        self.seed_generator = keras.random.SeedGenerator(0)

    def call(self, x):
        return x + keras.random.normal(ops.shape(x), seed=self.seed_generator)


class Noisy(layers.Layer):
    def __init__(self, draw):
        super().__init__()
        self.draw = draw

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        return x + ops.cast(self.draw((2,)), "float32")


class Seeded:
    """Holds a generator where Keras does not track it."""

    def __init__(self):
        self.generator = keras.random.SeedGenerator(0)

    def __call__(self, shape):
        return keras.random.normal(shape, seed=self.generator)


class Borrowing(layers.Layer):
    def __init__(self, norm):
        super().__init__()
        self.scale = lambda: norm.gamma

    def call(self, x):
        return x * self.scale()


def _time_major(x):
    return ops.swapaxes(ScaleShift()(ops.swapaxes(x, 0, 1)), 0, 1)


def _folded_time(x):
    return ops.reshape(ScaleShift()(ops.reshape(x, (-1, 2))), (-1, 4, 2))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: MovingStatsNormalization()(x, training=True), "uses the batch's statistics"),
        (lambda x: ScaleShift()(layers.BatchNormalization()(x, training=True)), "batch's stat"),
        (lambda x: ScaleShift()(Stock(center=False, scale=False)(x, training=True)), "moving_mean"),
        (lambda x: layers.Dropout(0.5)(ScaleShift()(x), training=True), "training=True"),
        (lambda x: layers.GRU(2, dropout=0.5)(ScaleShift()(x), training=True), "random numbers"),
        (lambda x: Sampling()(ScaleShift()(x)), "seed_generator_state"),
        (_folded_time, "examples along axis 0"),
        (_time_major, "another example's row"),  # As many steps as examples: no shape tells.
        (lambda x: (y := ScaleShift()(x)) - ops.mean(y, axis=0), "mixes the examples"),
        (lambda x: ScaleShift()(x - ops.mean(x, axis=0)), "mixes the examples of a batch"),
        (lambda x: ScaleShift()(ops.cumsum(x, axis=0)), "mixes the examples of a batch"),
        (lambda x: ScaleShift()(Noisy(np.random.standard_normal)(x)), "draws random numbers"),
        (lambda x: ScaleShift()(Noisy(keras.random.normal)(x)), "random numbers|[sS]eed"),
        (lambda x: ScaleShift()(Noisy(Seeded())(x)), "draws random numbers"),
        (lambda x: Borrowing(norm := ScaleShift(name="n"))(norm(x)), "'n' outside that layer"),
    ],
)
def test_models_that_mix_examples_are_refused_and_left_alone(function, message, rng):
    model, x = _functional(function, (4, 2)), rng.normal(size=(4, 4, 2))
    before = [array(v) for v in model.variables]
    with pytest.raises(ValueError, match=message):
        estimate(model, x, loss="mse", mode="exact")
    for variable, value in zip(model.variables, before, strict=True):
        np.testing.assert_array_equal(array(variable), value)
    assert not any({"call", "rematerialized_call"} & set(vars(layer)) for layer in model.layers)


@pytest.mark.backends("jax", "torch")
def test_dropout_inside_recurrent_layers_is_off(rng):
    x, results = rng.normal(size=(3, 2, 2)), []
    for rate in (0.0, 0.5):
        model = sequential((2, 2), ScaleShift(name="norm"), layers.LSTM(2, dropout=rate))
        results.append(dense(estimate(model, x, loss="mse", mode="exact")))
    assert_close(*results)


@once
def test_training_true_is_harmless_for_frozen_statistics():
    norm = MovingStatsNormalization(freeze_statistics=True)
    model = truth.randomized(_functional(lambda x: norm(x, training=True)))
    result = estimate(model, X, loss="mse", mode="exact")
    truth.assert_blocks(result, X, "gaussian", forward=lambda x, v: truth.apply(norm, x, v))


@once
def test_a_subclass_with_its_own_call_is_refused():
    class Doubled(layers.LayerNormalization):
        def call(self, x):
            return super().call(x) ** 2

    model = sequential((4,), Doubled(name="own"), ScaleShift(name="plain"))
    with pytest.raises(ValueError, match=r"'own'.*its own `call`"):
        estimate(model, X, loss="mse")
    assert list(estimate(model, X, loss="mse", layers="plain").blocks) == ["plain"]


@once
def test_an_estimate_leaves_nothing_on_the_layers():
    model = classifier("softmax")
    model(X)
    before = [dict(vars(layer)) for layer in model.layers]
    fisher.estimate(model, X, loss="sparse_categorical_crossentropy")
    for layer, attributes in zip(model.layers, before, strict=True):
        assert vars(layer).keys() == attributes.keys()
        assert vars(layer).get("activation") is attributes.get("activation")


@once
def test_layers_that_share_a_weight_are_refused():
    model = sequential((4,), first := ScaleShift(name="a"), second := ScaleShift(name="b"))
    vars(second)["gamma"] = first.gamma
    for choice, message in [(None, "'b'.*shares its weights"), ("a", "'a' outside that layer")]:
        with pytest.raises(ValueError, match=message):
            estimate(model, X, loss="mse", layers=choice)


def test_ported_layers():
    """A layer that uses the batch's statistics has the blocks of one that has stored them."""
    ghost = port.StridedGhostNormalization(virtual_batch_size=2, name="ghost")
    batch = port.BatchStatisticsNormalization(activation="tanh", name="norm")
    model = sequential((4,), ghost, batch, head := layers.Dense(3))
    stored = MovingStatsNormalization(activation="tanh", name="norm")
    twin = keras.Sequential([keras.Input((4,)), ghost, stored, head])
    seen = array(ghost(X))
    for variable, value in zip(
        stored.weights[:4], [*batch.get_weights(), seen.mean(0), seen.var(0)], strict=True
    ):
        variable.assign(value)
    result = estimate(model, X, loss="mse", mode="exact", approx="full")
    for layer in (ghost, stored):
        assert_close(dense(result, layer.name), truth.block(twin, layer, X, "gaussian"), 1e-4)


@pytest.mark.parametrize(
    ("activation", "function"),
    [
        (lambda: "silu", lambda z: z * truth.sigmoid(z)),
        pytest.param(lambda: layers.LeakyReLU(0.2), lambda z: np.maximum(z, 0.2 * z), marks=once),
        pytest.param(lambda: "relu6", lambda z: np.clip(z, 0, 6), marks=once),
    ],
)
def test_a_fused_layer_with_a_residual_and_a_propagated_mask(activation, function, rng):
    first, norm = ScaleShift(), MovingStatsNormalization(activation=activation())
    inputs = keras.Input((3, 2))
    hidden = first(layers.Masking()(inputs))
    model = truth.randomized(keras.Model(inputs, norm(hidden, residual=hidden)))
    keep = np.arange(3) < np.array([[1], [2], [3], [2]])
    x = rng.normal(size=(4, 3, 2)) * keep[..., None]

    def forward(x, values):
        hidden = truth.apply(first, x, values)
        gamma, beta, mean, variance = (values[id(v)] for v in norm.weights)
        return function((hidden - mean) / np.sqrt(variance + 1e-3) * gamma + beta + hidden)

    result = estimate(model, x, loss="mse", mode="exact", approx="full")
    truth.assert_blocks(result, x, "gaussian", weights=keep, forward=forward)

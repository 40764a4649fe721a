"""Losses, modes, masks, weights and several outputs."""

import keras
import numpy as np
import pytest
from keras import layers, losses, ops

from keras_norm import MovingStatsNormalization, ScaleShift
from keras_norm.fisher import noise
from tests.fisher import truth
from tests.fisher.models import LOGITS, X, Y, classifier, dense, estimate, once, sequential
from tests.support import array, assert_close

ONE_HOT = np.eye(3)[Y]
BITS = np.random.default_rng(2).integers(0, 2, (12, 3))


def _opaque(function):
    """A last step whose logits no layer's `activation` gives away."""
    model = classifier()
    inputs = keras.Input((4,))
    return keras.Model(inputs, function(model(inputs))), lambda x, v: truth.apply(model, x, v)


CASES = {
    "sparse logits": (LOGITS, None, "categorical", Y, ONE_HOT),
    "sparse column": (
        "sparse_categorical_crossentropy",
        "softmax",
        "categorical",
        Y[:, None],
        ONE_HOT,
    ),
    "dense": (losses.categorical_crossentropy, "softmax", "categorical", ONE_HOT, ONE_HOT),
    "opaque softmax": ("categorical_crossentropy", ops.softmax, "categorical", ONE_HOT, ONE_HOT),
    "unnormalized": ("categorical_crossentropy", ops.exp, "categorical", ONE_HOT, ONE_HOT),
    "smoothed": (
        losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.3),
        *(None, "categorical", ONE_HOT, 0.7 * ONE_HOT + 0.1),
    ),
    "binary logits": (
        losses.BinaryCrossentropy(from_logits=True, label_smoothing=0.2),
        *(None, "binary", BITS, 0.8 * BITS + 0.1),
    ),
    "binary": ("binary_crossentropy", "sigmoid", "binary", BITS, BITS),
    "opaque sigmoid": (losses.BinaryCrossentropy(), ops.sigmoid, "binary", BITS, BITS),
    "gaussian": ("mse", None, "gaussian", X[:, :3], X[:, :3]),
}
if "label_smoothing" in losses.SparseCategoricalCrossentropy().get_config():  # Newer Keras.
    CASES["smoothed sparse"] = (
        losses.SparseCategoricalCrossentropy(label_smoothing=0.3),
        *("softmax", "categorical", Y, 0.7 * ONE_HOT + 0.1),
    )


@once
@pytest.mark.parametrize(
    ("case", "mode"),
    [(case, mode) for case in CASES for mode in ("exact", "empirical")]
    + [(c, "sampled") for c in ("dense", "unnormalized", "binary", "opaque sigmoid", "gaussian")],
)
def test_each_likelihood(case, mode):
    loss, activation, kind, y, targets = CASES[case]
    model, forward = _opaque(activation) if callable(activation) else (classifier(activation), None)
    model.compile(loss=loss)
    data = (np.tile(X, (2000, 1)),) if mode == "sampled" else (X, y)
    result = estimate(model, *data, mode=mode, approx="full", batch_size=48000, seed=0)
    tolerance = 0.04 if mode == "sampled" else 1e-4
    targets = targets if mode == "empirical" else None
    truth.assert_blocks(result, X, kind, tolerance, targets=targets, forward=forward)


@once
def test_sampled_converges_to_exact_at_the_rate_of_a_mean():
    model = classifier()
    exact = dense(estimate(model, X, loss=LOGITS, mode="exact", approx="full"))

    def error(copies):
        x, options = (
            np.tile(X, (copies, 1)),
            {"loss": LOGITS, "approx": "full", "batch_size": 10**6},
        )
        results = [dense(estimate(model, x, seed=seed, **options)) for seed in range(8)]
        return np.sqrt(np.mean([(result - exact) ** 2 for result in results]))

    assert 10 < error(2) / error(800) < 40  # The square root of 400 is 20.


def test_noise_is_uniform_independent_and_the_same_on_every_backend():
    keys = ops.convert_to_tensor(noise.example_keys(0, 0, 20000))
    u = np.hstack([array(noise.uniform(keys, stream, (8,), "float32")) for stream in (0, 1)])
    assert np.abs(np.corrcoef(u.T) - np.eye(16)).max() < 4.5 / np.sqrt(20000)
    assert np.abs(np.sort(u.ravel()) - np.linspace(0, 1, u.size)).max() < 2 / np.sqrt(u.size)
    assert (u[0, :2] * 2**23).tolist() == [2604395.5, 5239248.5]


def _tagger():
    embedding = layers.Embedding(5, 3, mask_zero=True)
    head = layers.Dense(3, activation="softmax")
    return sequential((None,), embedding, MovingStatsNormalization(name="norm"), head)


TOKENS = np.array([[1, 2, 3, 4], [4, 1, 0, 0], [2, 0, 0, 0], [0, 0, 0, 0], [3, 3, 1, 0]])


@pytest.mark.parametrize("mode", ["exact", "empirical"])
def test_sequences_with_masks_weights_and_an_ignored_class(mode, rng):
    y, weights = rng.integers(0, 3, TOKENS.shape), rng.uniform(0.2, 3, TOKENS.shape)
    y[0, 1] = -1
    loss = losses.SparseCategoricalCrossentropy(ignore_class=-1)
    result = estimate(
        _tagger(), TOKENS, y, sample_weight=weights, loss=loss, mode=mode, approx="full"
    )
    targets = np.eye(3)[y] if mode == "empirical" else None
    weights = weights * (TOKENS > 0) * (y >= 0)
    truth.assert_blocks(result, TOKENS, "categorical", targets=targets, weights=weights)


def test_sampled_labels_depend_on_neither_batches_nor_padding():
    model, options = _tagger(), {"loss": "categorical_crossentropy", "seed": 3}
    whole = estimate(model, TOKENS, **options)
    parts = estimate(model, iter([TOKENS[:1], TOKENS[1:4, :2]]), **options).update(TOKENS[4:, :3])
    assert_close(dense(parts), dense(whole))


@once
def test_a_weight_for_each_example_of_a_sequence_and_classes_first(rng):
    model = sequential((3, 5), ScaleShift(axis=1), layers.Dense(5), layers.Softmax(axis=1))
    x, y, weights = rng.normal(size=(5, 3, 5)), rng.integers(0, 3, (5, 5)), np.arange(5.0)
    loss = losses.SparseCategoricalCrossentropy(axis=1)
    result = estimate(model, x, y, sample_weight=weights, loss=loss, mode="empirical")
    forward = lambda x, values: truth.apply(model, x, values).swapaxes(1, 2)  # noqa: E731
    options = {"targets": np.eye(3)[y], "weights": weights, "forward": forward}
    truth.assert_blocks(result, x, "categorical", **options)


@once
@pytest.mark.parametrize("squeeze", [False, True])
def test_one_binary_output_with_flat_labels(squeeze):
    inner = classifier(units=1)
    model = keras.Sequential([keras.Input((4,)), inner, layers.Reshape(() if squeeze else (1,))])
    loss = losses.BinaryCrossentropy(from_logits=True)
    result = estimate(model, X, Y > 0, loss=loss, mode="empirical")
    forward = lambda x, values: truth.apply(inner, x, values)  # noqa: E731
    truth.assert_blocks(result, X, "binary", targets=Y > 0, forward=forward)


def _saturated(activation, gain):
    model = sequential((2,), ScaleShift(name="norm"), layers.Activation(activation))
    model.set_weights([np.full(2, gain), np.zeros(2)])
    return model, np.array([[1.0, -1.0]])


@pytest.mark.parametrize(
    ("activation", "loss"),
    [("softmax", "categorical_crossentropy"), ("sigmoid", "binary_crossentropy")],
)
def test_a_confident_mistake_keeps_its_gradient(activation, loss):
    model, x = _saturated(activation, 200)
    result = estimate(model, x, np.array([[0, 1]]), loss=loss, mode="empirical")
    assert_close(dense(result), np.eye(4))


@once
@pytest.mark.parametrize("mode", ["exact", "empirical"])
def test_near_certainty_keeps_its_digits(mode):
    model, x = _saturated("softmax", 10)
    result = estimate(model, x, [0], loss="sparse_categorical_crossentropy", mode=mode)
    assert_close(dense(result), np.eye(4) * np.exp(-20 if mode == "exact" else -40), 1e-4)


@once
@pytest.mark.parametrize(
    ("function", "loss"),
    [(ops.softmax, "categorical_crossentropy"), (ops.sigmoid, "binary_crossentropy")],
)
def test_saturation_without_logits(function, loss):
    model, x = _saturated(function, 200)
    for mode in ("exact", "sampled"):
        assert not dense(estimate(model, x, loss=loss, mode=mode)).any()
    with pytest.raises(ValueError, match=r"rounds to 0.*from_logits=True"):
        estimate(model, x, np.array([[0, 1]]), loss=loss, mode="empirical")


@once
def test_sigmoid_outputs_under_a_categorical_loss_are_not_taken_for_a_softmax():
    model = classifier("sigmoid")
    result = estimate(model, X, loss="categorical_crossentropy", mode="exact")
    forward = lambda x, values: np.log(truth.sigmoid(truth.apply(model, x, values)))  # noqa: E731
    truth.assert_blocks(result, X, "categorical", forward=forward)


def _three_heads(as_dict):
    inputs, norm = keras.Input((4,)), MovingStatsNormalization(name="norm")
    heads = [layers.Dense(n, name=name) for name, n in (("z", 3), ("unused", 1), ("a", 2))]
    outputs = {head.name: head(norm(inputs)) for head in heads}
    model = truth.randomized(keras.Model(inputs, outputs if as_dict else list(outputs.values())))

    def exact(head, kind, **options):
        forward = lambda x, v: truth.apply(head, truth.apply(norm, x, v), v)  # noqa: E731
        return truth.block(model, norm, X, kind, forward=forward, **options)

    return model, exact(heads[0], "categorical", weights=Y), exact(heads[2], "gaussian")


@pytest.mark.parametrize("form", [pytest.param("list", marks=once), "dict"])
def test_several_outputs_with_loss_weights(form):
    model, first, second = _three_heads(form == "dict")
    if form == "dict":
        model.compile(loss={"z": LOGITS, "a": "mse"}, loss_weights={"a": 0.25, "z": 2.0})
        weights = {"z": Y}
    else:
        model.compile(loss=[LOGITS, None, "mse"], loss_weights=[2.0, None, 0.25])
        weights = [Y, Y, np.ones(12)]
    result = estimate(model, X, sample_weight=weights, mode="exact", approx="full")
    assert_close(dense(result), 2 * first + 0.25 * second, 1e-4)


@once
def test_a_list_of_weights_for_named_losses_follows_the_outputs():
    model, first, second = _three_heads(False)
    model.compile(loss={"a": "mse", "unused": None, "z": LOGITS}, loss_weights=[2.0, None, 0.25])
    result = estimate(model, X, sample_weight={"z": Y}, mode="exact", approx="full")
    assert_close(dense(result), 2 * first + 0.25 * second, 1e-4)


@once
def test_several_outputs_draw_independent_labels_and_take_labels_by_name():
    inputs = keras.Input((1,))
    hidden = ScaleShift(scale=False, name="norm")(inputs)
    model = keras.Model(inputs, [layers.Identity(name=name)(hidden) for name in "ba"])
    x = np.zeros((20000, 1))
    assert_close(dense(estimate(model, x, loss="mse", batch_size=20000, seed=0)), [[2]], 0.04)
    options = {"loss": {"a": "mse", "b": "mse"}, "loss_weights": {"a": 4}, "mode": "empirical"}
    result = estimate(model, x[:1], {"a": np.ones(1), "b": np.full(1, 3)}, **options)
    assert_close(dense(result), [[(2 * 1 + 3) ** 2]])

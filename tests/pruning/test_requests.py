"""What `prune` chooses, keeps, prints and refuses. None of it depends on the backend."""

import re

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_norm import CrossMapNormalization, MovingStatsNormalization, ScaleShift, fisher, prune
from tests.pruning.models import bn, chain, outputs, randomized, removed, widths, zero
from tests.support import array, assert_close

pytestmark = pytest.mark.backends("torch")


def residual_network(size=8):
    def unit(x, width, name):
        return bn(name)(layers.Conv2D(width, 3, padding="same", use_bias=False)(x))

    inputs = keras.Input((size, size, 3))
    x = layers.ReLU()(unit(inputs, 32, "stem"))
    x = layers.ReLU()(x + unit(layers.ReLU()(unit(x, 24, "inner")), 32, "outer"))
    x = layers.GlobalAveragePooling2D()(layers.ReLU()(unit(x, 10, "odd")))
    return randomized(keras.Model(inputs, layers.Dense(2)(x)))


@pytest.fixture(scope="module")
def model():
    keras.utils.set_random_seed(0)
    return residual_network()


def counted_by_torch(model):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        model(np.zeros((1, *model.input_shape[1:]), "float32"))
    return counter.get_total_flops() // 2


def printed(capsys, label):
    before, after = re.search(rf"{label}.*: ([\d,]+) -> ([\d,]+)", capsys.readouterr().out).groups()
    return int(before.replace(",", "")), int(after.replace(",", ""))


@pytest.mark.parametrize("amount", [0, 0.2, np.float32(0.5), 0.85])
def test_amount_is_a_share_of_the_multiply_adds(model, amount):
    pruned = prune(model, amount, verbose=False)
    assert amount <= 1 - counted_by_torch(pruned) / counted_by_torch(model) < amount + 0.1
    after = widths(pruned)
    assert after["stem"] == after["outer"]
    assert after["stem"] % 8 == after["inner"] % 8 == 0


def test_no_step_is_taken_that_a_later_one_makes_needless(model):
    scores = {name: np.full(width, 1.0) for name, width in widths(model).items()}
    # A step of the stem is enough alone, but single channels of "odd" are cheaper and come first.
    scores |= {"odd": scores["odd"] / 1e3, "inner": scores["inner"] * 1e3}
    pruned = prune(model, 0.249, importance=scores, verbose=False)
    assert widths(pruned) == {"stem": 24, "inner": 24, "outer": 24, "odd": 10}


def test_the_report_counts_every_kind_of_layer_as_torch_does(capsys):
    inside = [layers.SeparableConv2D(16, 3, depth_multiplier=2), bn("b"), layers.DepthwiseConv2D(2)]
    model = chain(
        (9, 9, 2),
        *(layers.Conv2D(16, 3, strides=2), bn("a"), layers.Conv2DTranspose(16, 2, 2), bn("c")),
        keras.Sequential([keras.Input((None, None, 16)), *inside]),
        *(layers.Conv2D(16, 1, groups=2), bn("d"), layers.Flatten(), layers.Dense(2)),
    )
    pruned = prune(model, 0.6)
    assert printed(capsys, "Multiply-adds") == (counted_by_torch(model), counted_by_torch(pruned))


def test_the_report_has_parameters_and_each_group(model, capsys):
    pruned = prune(model, channels={"outer": [0, -1], "odd": np.array([3])})
    text = capsys.readouterr().out
    rows = [[cell.strip() for cell in line.split("|")[:3]] for line in text.splitlines()[2:5]]
    assert rows == [["stem, outer", "32", "30"], ["inner", "24", "24"], ["odd", "10", "9"]]
    assert f"{model.count_params():,} -> {pruned.count_params():,}" in text
    assert removed(model, pruned)["stem"].tolist() == [0, 31]


def test_open_sizes_stay_open(capsys):
    assert prune(residual_network(None), 0.5).input_shape == (None, None, None, 3)
    assert "with 256 for open sizes" in capsys.readouterr().out


def test_the_scores_of_tied_channels_add_up(model, capsys):
    stem, outer = np.ones(32), np.ones(32)
    stem[:8], outer[:8], stem[8:16], outer[8:16] = 0, 5, 0.5, 0.5
    pruned = prune(model, 0.1, importance={"stem": stem, "outer": list(outer)})
    assert {k: v.tolist() for k, v in removed(model, pruned).items() if len(v)} == {
        "stem": list(range(8, 16)),
        "outer": list(range(8, 16)),
    }
    assert "`importance` has no scores" in capsys.readouterr().out


def test_a_layer_with_low_scores_loses_more(model):
    scores = {name: np.full(width, 1.0) for name, width in widths(model).items()}
    for name in ("inner", "odd"):
        pruned = prune(model, 0.1, importance={**scores, name: scores[name] / 1e3}, verbose=False)
        assert [k for k, v in removed(model, pruned).items() if len(v)] == [name]


def test_each_group_of_a_grouped_convolution_loses_its_own_worst():
    model = chain((3, 2), layers.Conv1D(8, 1), bn(), layers.Conv1D(2, 1, groups=2))
    scores = {"bn": [5, -1, 5, 5, 5, 5, 5, 0]}
    pruned = prune(model, 0.25, importance=scores, multiple_of=1, verbose=False)
    assert removed(model, pruned)["bn"].tolist() == [1, 7]


def test_a_saliency_serves_as_it_is(rng):
    inner = keras.Sequential([keras.Input((3,)), layers.Dense(16), bn(), ScaleShift()], name="in")
    model = chain((3,), inner, layers.Dense(8), bn(), layers.LayerNormalization(), layers.Dense(2))
    saliency = fisher.estimate(model, rng.random((8, 3)), loss="mse", verbose=0).saliency()
    lost = removed(model, prune(model, 0.3, importance=saliency, verbose=False))
    assert set(lost["in/bn"]) == set(np.argsort(saliency["in/bn"])[:8])
    assert widths(prune(model, 0.3, layers="in", verbose=False)) == {"in/bn": 8, "bn": 8}


def test_the_default_ignores_the_scale_of_a_layer_and_sees_what_is_not_read():
    reader = layers.Dense(4)
    model = chain((4,), layers.Dense(16), bn(), layers.ReLU(), reader)
    unread = np.arange(16) % 2 == 1
    # Channels with a large gamma matter no more if their outgoing weights are smaller still.
    model.get_layer("bn").gamma.assign(np.where(unread, 10.0, 1.0))
    reader.kernel.assign(array(reader.kernel) * np.where(unread, 1e-3, 1)[:, None])
    lost = removed(model, prune(model, 0.5, verbose=False))["bn"]
    assert lost.tolist() == np.flatnonzero(unread).tolist()


def test_amount_keeps_the_mean_of_the_outputs(rng):
    model = chain((16,), layers.Dense(16, use_bias=False), bn(), layers.ReLU(), layers.Dense(4))
    x = rng.standard_normal((20_000, 16), "float32")
    hidden = array(model.layers[1](x))
    model.get_layer("bn").moving_mean.assign(hidden.mean(0))
    model.get_layer("bn").moving_variance.assign(hidden.var(0))
    assert_close(array(prune(model, 0.5, verbose=False)(x)).mean(0), array(model(x)).mean(0), 0.03)


def test_layers_limits_the_norms(model):
    pruned = prune(model, 0.3, layers=["inner", model.get_layer("stem")], verbose=False)
    assert widths(pruned) == {"stem": 32, "inner": 8, "outer": 32, "odd": 10}


class Reversed(layers.Layer):
    def call(self, x):
        return ops.flip(x, -1)


class ReversedReLU(layers.ReLU):
    def call(self, x):
        return ops.flip(x, -1)


def with_lora(x):
    layer = layers.Dense(8)
    y = layer(x)
    layer.enable_lora(2)
    return y


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (CrossMapNormalization, "mixes channels"),
        (layers.LayerNormalization, "mixes channels"),
        (lambda: layers.Activation("softmax"), "softmax, that may mix"),
        (lambda: MovingStatsNormalization(activation="softmax"), "softmax, that may mix"),
        (lambda: bn("across", axis=1), "another axis"),
        (lambda: MovingStatsNormalization(axis=(1, 2)), "single axis"),
        (Reversed, "Reversed, that `prune` does not know"),
        (ReversedReLU, "ReversedReLU, that `prune` does not know"),
        (lambda: lambda x: layers.Reshape((2, 12))(x[:, :3]), "several axes"),
        (lambda: layers.MaxPooling1D(1, data_format="channels_first"), "positions"),
        (lambda: layers.Rescaling([2.0] * 8), "constant for each channel"),
        (lambda: lambda x: x * np.arange(8, dtype="float32"), "constant for each channel"),
        (lambda: lambda x: x[..., ::-1], "picks channels"),
        (lambda: lambda x: x - ops.mean(x, -1, keepdims=True), "mixes channels"),
        (lambda: lambda x: x + Reversed()(x), "does not know"),
        (lambda: with_lora, "has LoRA"),
    ],
)
def test_channels_stay_where_they_cannot_be_followed(make, why, capsys):
    steps = layers.Dense(8), bn(), make(), layers.Dense(16), bn("free"), layers.Dense(2)
    model = chain((4, 2), *steps)
    after = widths(prune(model, 0.2))
    assert (after["bn"], after["free"]) == (8, 8)
    assert re.search(rf"^ bn\b.*{why}", capsys.readouterr().out, re.MULTILINE)
    with pytest.raises(ValueError, match=f"'bn' must stay.*{why}"):
        prune(model, channels={"bn": [0]})


def test_inputs_and_outputs_stay_and_the_rest_of_a_concatenation_can_go():
    def joined(x):
        return layers.concatenate([x, layers.Dense(3)(x)])

    model = chain((2,), joined, bn(), layers.Dense(4), bn("last"))
    assert widths(prune(model, channels={"bn": [3]}, verbose=False)) == {"bn": 4, "last": 4}
    with pytest.raises(ValueError, match=r"inputs of the model. Those that can go are \[2, 3, 4\]"):
        prune(model, channels={"bn": [0]})
    with pytest.raises(ValueError, match="outputs of the model"):
        prune(model, channels={"last": [0]})


def test_a_shared_layer_that_also_reads_the_input_keeps_its_width():
    shared = layers.Dense(4)
    with pytest.raises(ValueError, match="must stay"):
        prune(chain((4,), shared, bn(), shared, layers.Dense(2)), channels={"bn": [0]})


def test_tied_channels_of_one_norm_must_all_be_named():
    model = chain((2, 2), layers.Dense(3), layers.Flatten(), bn(), layers.Dense(2))
    with pytest.raises(ValueError, match=r"Remove all of \[1, 4\]"):
        prune(model, channels={"bn": [1]})


def test_settings_survive():
    initial = keras.initializers.Constant(np.ones(8))
    dense = layers.Dense(8, kernel_regularizer="l2", trainable=False, dtype="mixed_bfloat16")
    norm = bn(momentum=0.5, gamma_initializer=initial, center=False)
    model = keras.Sequential([keras.Input((2,)), dense, norm, layers.Dense(2)], name="plain")
    norm.gamma.trainable = False
    pruned = prune(model, channels={"bn": range(3)}, verbose=False)
    assert (type(pruned), pruned.name) == (keras.Sequential, "plain")
    assert pruned.layers[0].get_config() == {**dense.get_config(), "units": 5}
    assert [w.trainable for w in pruned.weights] == [w.trainable for w in model.weights]
    assert (pruned.layers[1].momentum, outputs(pruned).shape) == (0.5, (3, 2))
    assert "keras_norm" not in pruned.to_json()


def test_a_narrower_layer_is_still_recomputed():
    calls = []

    def noted(x):
        calls.append(x.shape[-1])
        return ops.tanh(x)

    with keras.RematScope():
        first, last = layers.Dense(4), layers.Dense(2, noted)
    pruned = prune(chain((2,), first, bn(), last), channels={"bn": [1]}, verbose=False)
    total = pruned(np.ones((3, 2), "float32")).sum()
    calls.clear()
    total.backward()
    assert calls == [2]


def test_a_warm_up_goes_on(rng):
    model = chain((2,), layers.Dense(4), MovingStatsNormalization(name="bn"), layers.Dense(2))
    norm, (first, second) = model.get_layer("bn"), rng.random((2, 8, 2))
    norm.set_weights([np.ones(4), np.zeros(4), np.zeros(4), np.ones(4)])
    model(first, training=True)
    pruned = prune(model, channels={"bn": [1]}, verbose=False)
    for each in (model, pruned):
        each(second, training=True)
    assert_close(pruned.get_layer("bn").moving_mean, array(norm.moving_mean)[[0, 2, 3]])


def test_the_limit_that_an_error_names_can_be_reached(model):
    with pytest.raises(ValueError, match="at most") as error:
        prune(model, 0.99)
    limit = float(re.search(r"at most ([\d.]+)", str(error.value))[1])
    assert widths(prune(model, limit, verbose=False))["inner"] == 8
    with pytest.raises(ValueError, match="at most"):
        prune(model, limit + 0.001)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "exactly one of"),
        ({"amount": 0.5, "channels": {}}, "exactly one of"),
        ({"amount": 1}, "`amount` must be"),
        ({"amount": True}, "`amount` must be"),
        ({"amount": 0.5, "multiple_of": 0}, "`multiple_of`"),
        ({"amount": 0.5, "layers": "nobody"}, "`layers`"),
        ({"amount": 0.5, "layers": "odd"}, "at most 0.1.*'stem' is not in `layers`"),
        ({"amount": 0.5, "importance": [1]}, "`importance` must be a dict"),
        ({"amount": 0.5, "importance": {"nobody": [1]}}, r"among \['stem'"),
        ({"amount": 0.5, "importance": {"odd": [1]}}, r"shape \(10,\)"),
        ({"amount": 0.5, "importance": {"odd": [np.nan] * 10}}, "finite"),
        ({"channels": {}, "importance": {}}, "`importance` must be None"),
        ({"channels": {"odd": [10]}}, "indices of the norm's 10"),
        ({"channels": {"odd": [True]}}, "indices"),
        ({"channels": {"odd": range(10)}}, "would empty .* At most 9"),
    ],
)
def test_bad_requests(model, options, message):
    with pytest.raises(ValueError, match=message):
        prune(model, **options)


def test_an_activation_layer_that_has_not_run_yet():
    prelu = layers.PReLU(keras.initializers.Constant(0.5))
    steps = layers.Dense(4), bn(), layers.Activation(prelu), layers.Dense(2, layers.PReLU())
    model = chain((3,), *steps)
    zero(model, {"bn": [1]})
    pruned = prune(model, channels={"bn": [1]}, verbose=False)
    assert widths(pruned) == {"bn": 3}
    assert_close(outputs(pruned), outputs(model))


class Head(layers.Dense):
    def __init__(self, classes, **kwargs):
        super().__init__(2 * classes, **kwargs)


class QuickNorm(layers.BatchNormalization):
    def __init__(self, **kwargs):
        super().__init__(momentum=0.5, **kwargs)


class Gelu(layers.Dense):
    def __init__(self, units, activation="gelu", **kwargs):
        super().__init__(units, activation, **kwargs)


def test_channels_stay_at_a_subclass_that_cannot_be_made_narrower(capsys):
    steps = layers.Dense(8), QuickNorm(name="quick"), Gelu(8), bn("free"), layers.Dense(8), bn()
    model = chain((3,), *steps, Head(2))
    zero(model, {"free": [1]})
    pruned = prune(model, 0.05, multiple_of=1)
    assert widths(pruned) == {"quick": 8, "free": 7, "bn": 8}
    assert capsys.readouterr().out.count("has a constructor that cannot make it narrower") == 2
    assert_close(outputs(pruned), outputs(model))

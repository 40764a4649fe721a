import functools

import keras
import numpy as np
import pytest
from keras import layers

from keras_norm import ScaleShift
from keras_norm.tools import fold
from tests import reference
from tests.support import array, assert_close
from tests.tools.models import (
    Doubling,
    Ours,
    Stock,
    Subclassed,
    assert_same_outputs,
    both_norms,
    chain,
    keeps_call_arguments,
    kinds,
    norms_in,
    randomize,
    sample,
)

CONVOLUTIONS = {
    **{f"Conv{n}D": (n, {"filters": 4}) for n in (1, 2, 3)},
    **{f"Conv{n}DTranspose": (n, {"filters": 4, "strides": 2}) for n in (1, 2, 3)},
    **{f"DepthwiseConv{n}D": (n, {"depth_multiplier": 2}) for n in (1, 2)},
    **{f"SeparableConv{n}D": (n, {"filters": 4, "depth_multiplier": 2}) for n in (1, 2)},
    "Conv2D grouped": (2, {"filters": 4, "groups": 2}),
}


def assert_folds_to(model, expected, x=None, **options):
    folded = fold(model)
    assert kinds(folded) == expected
    assert_same_outputs(folded, model, x, **options)
    return folded


# TensorFlow cannot run every convolution channels first on a CPU.
CHANNELS_FIRST = pytest.param("channels_first", marks=pytest.mark.backends("torch"))


@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.parametrize("data_format", ["channels_last", CHANNELS_FIRST])
def test_convolutions(name, data_format):
    (rank, options), cls = CONVOLUTIONS[name], getattr(layers, name.split()[0])
    first = data_format == "channels_first"
    # `randomize` fills them. JAX would compile a random initializer for each shape.
    kernels = {"Depth": ["depthwise"], "Separ": ["depthwise", "pointwise"]}.get(
        name[:5], ["kernel"]
    )
    options = options | {f"{kernel}_initializer": "zeros" for kernel in kernels}

    def build(use_bias):
        # Equal sizes everywhere, so that a wrong axis would still broadcast.
        convolution = cls(kernel_size=2, data_format=data_format, use_bias=use_bias, **options)
        norm = (Stock if use_bias else Ours)(axis=1 if first else -1)
        return chain((4,) * (rank + 1), convolution, norm, layers.Flatten())

    for use_bias in (True, False):
        assert_folds_to(build(use_bias), [cls, layers.Flatten])


@pytest.mark.backends("torch")
@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.parametrize("axis", [-1, 1])
def test_a_norm_merges_into_the_next_convolution_unless_zeros_are_read(name, axis):
    (rank, options), cls = CONVOLUTIONS[name], getattr(layers, name.split()[0])
    options = options | {"data_format": "channels_first" if axis == 1 else "channels_last"}
    cases = [
        ({"kernel_size": 2}, True, "Transpose" not in name),
        ({"kernel_size": 2, "padding": "same"}, True, False),
        ({"kernel_size": 2, "padding": "same"}, False, True),
        ({"kernel_size": 1, "padding": "same", "strides": 1, "use_bias": False}, True, True),
        ({"kernel_size": 1, "padding": "same", "strides": 2}, True, "Transpose" not in name),
    ]
    for changes, shifts, merges in cases:
        norm = Stock(axis) if shifts else ScaleShift(axis, shift=False)
        model = chain((4,) * (rank + 1), norm, cls(**options | changes))
        assert_folds_to(model, [cls] if merges else [type(norm), cls])


@pytest.mark.backends("torch")
@pytest.mark.parametrize(
    ("equation", "shape", "bias_axes", "axis", "merges"),
    [
        ("abc,cd->abd", (3, 3), None, -1, True),
        ("abc,ecd->abde", (3, 3, 3), "d", -1, True),
        ("abc,cbd->ad", 3, None, (1, 2), True),
        ("abc,cbd->ad", 3, "d", 1, True),
        ("abc,bcd->abd", (3, 3), "d", 1, True),
        ("...c,dc->...d", 3, "d", -1, True),
        ("ab...,bd->ad...", 3, "d", 1, True),
        ("abc,cd->abd", (3, 3), "d", 1, False),
        ("abc,cd->ad", 3, "d", -1, False),
    ],
)
def test_a_norm_merges_into_the_next_einsum_dense(equation, shape, bias_axes, axis, merges):
    model = chain((3, 3), Ours(axis), layers.EinsumDense(equation, shape, bias_axes=bias_axes))
    assert_folds_to(model, [*[ScaleShift] * (not merges), layers.EinsumDense])


def two_readers(other):
    return lambda x: layers.Add()([layers.Dense(3)(x), other(x)])


AROUND = {
    "after an activation": (lambda: [layers.Dense(3, "relu"), Stock(), layers.Dense(3)], 0),
    "dropout after": (lambda: [Stock(), layers.Dropout(0.5), layers.Dense(3), Stock()], 0),
    "dropout before": (lambda: [layers.Dense(3), layers.GaussianNoise(1.0), Stock()], 0),
    "several": (lambda: [Stock(), layers.SpatialDropout1D(0.5), Stock(), layers.Dense(3)], 0),
    "two hosts": (lambda: [Stock(), two_readers(layers.Dense(3))], 0),
    "one host of two": (lambda: [Stock(), two_readers(layers.ReLU())], 1),
    "another axis": (lambda: [Stock(1), layers.Dense(3)], 1),
    "narrower dropout": (
        lambda: [Stock(), layers.Dropout(0.5, dtype="float16"), layers.Dense(3)],
        1,
    ),
    "Monte Carlo dropout": (
        lambda: [
            Stock(),
            functools.partial(layers.Dropout(0.5, seed=1), training=True),
            layers.Dense(3),
        ],
        1,
    ),
}


@pytest.mark.backends("torch")
@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[keeps_call_arguments] * ("Monte" in c)) for c in AROUND]
)
def test_dense_layers_on_either_side(case):
    steps, left = AROUND[case]
    model = chain((3, 3), *steps())
    folded = fold(model)
    assert norms_in(folded) == [Stock] * left and ScaleShift not in kinds(folded)
    assert_same_outputs(folded, model)


@pytest.mark.parametrize(
    ("equation", "shape", "bias_axes", "axis", "merges"),
    [
        ("abc,cd->abd", (3, 3), None, -1, True),
        ("abc,cd->abd", (3, 3), "bd", -1, True),
        ("abc,cde->abde", (3, 3, 3), "e", 2, True),
        ("abc,ecd->abde", (3, 3, 3), "d", (2, 3), True),
        ("abc,cd->adb", (3, 3), None, 1, True),
        ("...c,dc->...d", 3, "d", -1, True),
        ("ab...,bd->ad...", 3, "d", 1, True),
        ("abc,cd->abd", (3, 3), "d", 1, False),
        ("...c,cd->...d", 3, None, 1, False),
    ],
)
def test_einsum_dense(equation, shape, bias_axes, axis, merges):
    dense = layers.EinsumDense(equation, shape, bias_axes=bias_axes, kernel_initializer="zeros")
    model = chain((3, 3), dense, Ours(axis), layers.Flatten())
    assert_folds_to(model, [layers.EinsumDense, *[ScaleShift] * (not merges), layers.Flatten])


@pytest.mark.parametrize(
    "steps",
    [
        lambda: [Stock(center=False, scale=False, epsilon=0.5)],
        lambda: [(Stock if hasattr(Stock(), "renorm") else Ours)(renorm=True)],
        lambda: [Ours(reduce_axes=(0, 1), activation="softmax")],
        lambda: [Ours(axis=())],
        lambda: [functools.partial(Ours(freeze_statistics=True), training=True)],
        lambda: [ScaleShift(shift_first=True, shift_axis=())],
        lambda: [ScaleShift(scale=3, shift=False)],
        lambda: [functools.partial(ScaleShift(scale=False), scale=-2.0)],
        lambda: [Stock(scale=False), ScaleShift(), Ours(activation="relu")],
    ],
)
def test_dense_absorbs(steps):
    model = chain((2, 3), layers.Dense(3, name="dense"), *steps(), layers.Dense(2))
    folded = assert_folds_to(model, [layers.Dense, layers.Dense])
    assert folded.layers[1].name == "dense"


def dense_after(change):
    dense = layers.Dense(3, name="dense")
    dense.build((None, 3, 3))
    change(dense)
    return dense


def with_lora(dense):
    dense.enable_lora(2)
    dense.lora_kernel_b.assign(np.ones((2, 3)))


class OwnDense(layers.Dense):
    def call(self, inputs):
        return super().call(inputs) ** 2


def second_reader(x):
    between = layers.Dense(3)(x)
    return Ours(name="norm")(between) + between


REASONS = {
    "an activation follows": lambda norm: [layers.Dense(3, activation="relu"), norm],
    "something else reads": lambda _: [second_reader],
    "else reads the output": lambda norm: [layers.Dense(3, activity_regularizer="l1"), norm],
    "is shared": lambda norm: [*[layers.Dense(3)] * 2, norm],
    "is quantized": lambda norm: [dense_after(lambda dense: dense.quantize("int8")), norm],
    "has LoRA": lambda norm: [dense_after(with_lora), norm],
    "another axis": lambda _: [layers.Dense(3), Ours(axis=(1, 2), name="norm")],
    "OwnDense": lambda norm: [OwnDense(3), norm],
    "the model's input": lambda norm: [norm],
    "no Dense": lambda norm: [layers.Dense(3), layers.ReLU(), norm],
    "computes in float16": lambda norm: [layers.Dense(3, dtype="mixed_float16"), norm],
}


@pytest.mark.parametrize("reason", REASONS)
def test_scale_shift_stands_in_and_the_reason_is_printed(reason, capsys):
    model = chain((3, 3), *REASONS[reason](Ours(name="norm")))
    folded = fold(model)
    assert type(folded.get_layer("norm")) is ScaleShift
    assert_same_outputs(folded, model)
    printed = capsys.readouterr().out
    assert reason in printed and "0 folded, 1 replaced by ScaleShift, 0 kept" in printed


@pytest.mark.parametrize("activation", [lambda: "relu", layers.PReLU])
def test_a_fused_activation_survives_without_a_layer_to_merge_into(activation):
    model = chain((3,), Ours(activation=activation(), name="norm"))
    folded = fold(model)
    assert kinds(folded)[0] is ScaleShift and folded.output_names == ["norm"]
    assert_same_outputs(folded, model)


def test_a_shared_norm_is_merged_where_it_can_be():
    norm = Ours()
    model = chain((3,), norm, layers.Dense(3), norm, layers.ReLU(), norm)
    folded = fold(model)
    assert sorted(kind.__name__ for kind in kinds(folded)) == ["Dense", "ReLU", "ScaleShift"]
    assert_same_outputs(folded, model)


def test_what_is_not_a_fixed_scale_and_shift_is_kept(capsys):
    def film(x):
        return ScaleShift(scale=False, name="film")(layers.Dense(3)(x), scale=x)

    steps = [layers.Dense(3), Doubling(name="doubling"), Subclassed(name="block"), film]
    model = chain((3,), *steps, layers.Dense(3), Stock(name="good"))
    assert_same_outputs(fold(model), model)
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines()[2:-1]]
    assert {row[0].strip(): row[1].strip() for row in rows} == {
        **dict.fromkeys(["doubling", "block/first", "block/second", "film"], "kept"),
        "good": "folded",
    }
    fold(model, verbose=False)
    assert not capsys.readouterr().out


@pytest.mark.parametrize("offset", [1e2, 1e4, 1e6])
@pytest.mark.parametrize("dense", [False, True])
def test_large_means_lose_no_accuracy(offset, dense):
    identity = [layers.Dense(3, use_bias=False, kernel_initializer="identity")] * dense
    model = chain((3,), *identity, norm := Ours())
    norm.moving_mean.assign(norm.moving_mean + offset)
    x = sample(model) + np.float32(offset)
    gamma, beta, *statistics = map(array, norm.weights)
    folded = fold(model)
    assert Ours not in kinds(folded)
    assert_close(folded(x), reference.batch_norm(x, gamma, beta, (0,), statistics=statistics))


@both_norms
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16", "float16"])
def test_sixteen_bits(Norm, policy):
    keras.config.set_dtype_policy(policy)
    model = chain((3,), Ours(), layers.ReLU(), Norm(), layers.Dense(3), Norm(), layers.Flatten())
    keras.config.set_dtype_policy("float32")
    tolerance = 4 * 2.0 ** (-8 if "bfloat" in policy else -11)  # Four roundings.
    folded = assert_folds_to(
        model, [ScaleShift, layers.ReLU, layers.Dense, layers.Flatten], tolerance=tolerance
    )
    assert {layer.dtype_policy.name for layer in folded.layers[1:]} == {policy}


def test_a_kernel_that_would_overflow_float16_is_not_merged():
    keras.config.set_dtype_policy("mixed_float16")
    model = chain((3,), layers.Dense(3, use_bias=False), norm := Ours(epsilon=1e-12))
    norm.set_weights([np.ones(3), np.zeros(3), np.zeros(3), np.full(3, 1e-12)])
    assert_folds_to(model, [layers.Dense, ScaleShift], sample(model) / 1000, tolerance=2**-10)


def test_a_feature_that_is_not_finite_keeps_its_layer():
    model = chain((3,), layers.Dense(3), norm := Stock())
    norm.moving_variance.assign([1, np.nan, 1])
    assert kinds(fold(model)) == [layers.Dense, Stock]


class MaskNaN(layers.Layer):
    def call(self, x):
        return x + 0

    def compute_mask(self, x, previous_mask=None):
        return keras.ops.all(keras.ops.isfinite(x), -1)


def test_nan_under_a_mask_is_still_cleared():
    model = chain((2, 3), MaskNaN(), layers.Dense(3), Ours(), layers.GlobalAveragePooling1D())
    x = sample(model)
    x[0, 1] = np.nan
    assert_same_outputs(fold(model), model, x)


def test_sequential():
    model = keras.Sequential([keras.Input((3,)), Stock(), layers.Dense(3), Stock()])
    assert type(assert_folds_to(randomize(model), [layers.Dense])) is keras.Sequential


@pytest.mark.parametrize("use_bias", [False, True])
def test_an_activation_layer_is_not_shared_with_the_original(use_bias):
    dense = layers.Dense(4, activation=layers.PReLU(), use_bias=use_bias)
    model = chain((3,), Stock(), dense)
    folded, alpha = assert_folds_to(model, [layers.Dense]), array(dense.activation.alpha)
    dense.activation.alpha.assign(alpha + 1)
    assert_close(folded.layers[-1].activation.alpha, alpha)


@both_norms
@pytest.mark.parametrize("dtype", ["uint8", "int32"])
def test_integers_still_become_floats(Norm, dtype):
    model = chain((4, 3), Norm(), layers.Conv1D(2, 3), dtype=dtype)
    assert_same_outputs(fold(model), model, np.arange(24, dtype=dtype).reshape(2, 4, 3))


@pytest.mark.backends("torch")
def test_the_outputs_of_a_shared_norm_keep_its_name():
    inputs, norm = keras.Input((3,)), Stock(name="norm")
    model = keras.Model(inputs, [norm(layers.Dense(2)(inputs)) for _ in range(2)])
    randomize(model)
    folded = fold(model)
    assert not norms_in(folded)
    assert folded.output_names == model.output_names == ["norm"] * 2
    assert_same_outputs(folded, model)

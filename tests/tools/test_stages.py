"""Exact recalibration of a graph, one stage at a time."""

import tempfile
from collections import Counter, defaultdict

import keras
import numpy as np
import pytest
from keras import layers

from keras_norm.models.calls import bind, intercept
from keras_norm.models.layers import NORMS, layer_paths
from keras_norm.tools import measurement, recalibrate
from tests.support import array
from tests.tools.models import Ours, Stock, assert_holds, chain, randomize, sorted_classes

X = sorted_classes()[13:37]
TOKENS = np.random.default_rng(0).integers(0, 4, (24, 3))
once = pytest.mark.backends("torch")


def assert_calibrated(model, x):
    """Each norm holds the moments of what it now receives, which only the exact result does."""
    seen = defaultdict(list)

    def record(norm, call, *args, **kwargs):
        given = bind(call, args, kwargs)
        values = array(given["inputs"])
        values = values[TOKENS > 0] if x is TOKENS else values
        seen[norm].append(values.reshape(-1, values.shape[-1]))
        return call(*args, **kwargs)

    norms = [layer for layer in layer_paths(model) if isinstance(layer, NORMS)]
    with intercept(norms, record):
        model(x, training=False)
    for norm in norms:
        assert_holds(norm, np.concatenate(seen[norm]))


def most_calls(model, x, **options):
    """Recalibrate on two batches, and count the calls of the dense layer that ran most often."""
    calls = Counter()

    def count(layer, call, *args, **kwargs):
        calls[layer] += 1
        return call(*args, **kwargs)

    with intercept([k for k in layer_paths(model) if isinstance(k, layers.Dense)], count):
        recalibrate(model, x, batch_size=12, verbose=0, **options)
    return max(calls.values())


def block(x):
    return x + Stock()(layers.Dense(3)(Ours(activation="tanh")(layers.Dense(3)(x))))


def residual():
    return chain((3,), block, block, block), X


def fused():
    """With masks, which reach a norm under another name when it has a residual."""

    def fused_block(x):
        return Ours(activation="silu")(layers.Dense(3)(x), residual=x)

    table = layers.Embedding(4, 3, mask_zero=True)
    return chain((3,), table, fused_block, fused_block, dtype="int32"), TOKENS


def nested():
    inner = [keras.Sequential([layers.Dense(3), Stock(), chain((3,), block)]) for _ in range(2)]
    return chain((3,), *inner), X


def shared_tower():
    tower, pair = chain((3,), block, block), [keras.Input((3,)), keras.Input((3,))]
    outputs = Stock()(tower(pair[0]) * tower(pair[1]))
    return randomize(keras.Model(pair, outputs)), [X, 2 * X[::-1].copy()]


def masked():
    steps = [layers.Dense(3), Stock(), layers.Dense(3), Ours()]
    table = layers.Embedding(4, 3, mask_zero=True)
    return chain((3,), table, Stock(), keras.Sequential(steps), dtype="int32"), TOKENS


def long_skips():
    def gather(x):
        outputs = [x := Stock()(layers.Dense(3)(x)) for _ in range(4)]
        return Stock()(layers.Concatenate()(outputs))

    return chain((3,), gather), X


class Block(layers.Layer):
    def __init__(self):
        super().__init__()
        self.second, self.first, self.dense = Stock(), Stock(), layers.Dense(3)

    def call(self, x):
        return self.second(self.dense(self.first(x)))


def custom_layers():
    return chain((3,), *(Block() for _ in range(4))), X


def time_distributed():
    wrapped = [layers.TimeDistributed(Stock()) for _ in range(3)]
    return chain((2, 3), layers.Dense(3), *wrapped), np.stack([X, X**2], 1)


@pytest.mark.parametrize(
    ("make", "calls"),
    [
        (residual, 3),  # One call for each batch, and one to look at the model first.
        (fused, 3),
        pytest.param(masked, 3, marks=once),
        pytest.param(nested, 3, marks=once),
        pytest.param(shared_tower, 6, marks=once),
        pytest.param(long_skips, 3, marks=once),
        pytest.param(time_distributed, 3, marks=once),
        pytest.param(custom_layers, 7, marks=once),  # A block also runs for each of its norms.
    ],
)
def test_exact_with_a_number_of_calls_that_depth_does_not_change(make, calls):
    model, x = make()
    assert most_calls(model, x) == calls
    assert_calibrated(model, x)


@once
def test_a_dataset_is_read_once():
    class Shuffled(keras.utils.PyDataset):
        num_batches, reads = 2, 0

        def __getitem__(self, index):
            self.reads += 1
            return X[(index + self.reads // 3) % 2 :: 2]

    model, data = residual()[0], Shuffled()
    assert most_calls(model, data) == 3
    assert data.reads == 2
    assert_calibrated(model, X)


@once
@pytest.mark.parametrize("max_bytes", [0, 1500, 2500])
def test_the_budget_holds_and_changes_no_value(max_bytes, monkeypatch, tmp_path):
    sizes, accumulate = [], measurement.accumulate

    def note_size(*args):
        sizes.append(sum(path.stat().st_size for path in tmp_path.glob("*/*")))
        accumulate(*args)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(measurement, "accumulate", note_size)
    model, x = long_skips()
    assert most_calls(model, x, max_bytes=max_bytes) > (3 if max_bytes < 2000 else 2)
    assert max_bytes / 3 <= max(sizes) <= max_bytes
    assert not list(tmp_path.glob("*/*"))
    assert_calibrated(model, x)


@once
def test_without_a_temporary_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    model, x = residual()
    recalibrate(model, x, verbose=0)
    assert_calibrated(model, x)


@once
def test_a_call_that_forces_training_is_followed():
    def forced(x):
        return layers.Dropout(0.0)(x, training=True)

    model = chain((3,), forced, block)
    recalibrate(model, X, verbose=0)
    assert_calibrated(model, X)


@once
def test_mixed_precision_gives_the_values_of_whole_passes():
    keras.config.set_dtype_policy("mixed_bfloat16")
    model, x = nested()
    recalibrate(model, x, verbose=0)
    assert_calibrated(model, x)

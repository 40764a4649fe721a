import keras
import numpy as np
import pytest
from keras import layers

from keras_norm.tools import diagnose, recalibrate
from tests.support import array, assert_close
from tests.tools.models import (
    Doubling,
    Ours,
    Stock,
    assert_unchanged,
    both_norms,
    chain,
    deep,
    padded_tokens,
    snapshot,
    sorted_classes,
)

X = sorted_classes()


@both_norms
def test_figures(Norm):
    model = chain((3,), norm := Norm(name="norm[0]", epsilon=0.1))
    report = diagnose(model, X, verbose=0)
    found, deviation = report.layers["norm[0]"], np.sqrt(array(norm.moving_variance) + 0.1)
    shift = (X.mean(0) - array(norm.moving_mean)) / deviation
    ratio = np.sqrt(X.var(0) + 0.1) / deviation
    assert_close(found.mean_shift, shift)
    assert_close(found.std_ratio, ratio)
    distance = np.sqrt(np.mean(shift**2 + np.log(ratio) ** 2))
    assert [cell.strip() for cell in str(report).splitlines()[2].split("|")] == [
        *("norm[0]", "3", f"{distance:.2f}", f"{np.abs(shift).max():.2f}"),
        *(f"{ratio.min():.2f} to {ratio.max():.2f}", "0", "0", "stale"),
    ]


def test_it_changes_nothing_and_finds_nothing_after_recalibrate():
    model = deep()
    before = snapshot(model)
    assert all("stale" in found.problems for found in diagnose(model, X).layers.values())
    assert_unchanged(model, before)
    recalibrate(model, X, verbose=0)
    report = diagnose(model, (X[i : i + 32] for i in (0, 32)), verbose=0)
    assert list(report.layers) == [layer.name for layer in model.layers[1::4]]
    assert max(found.distance for found in report.layers.values()) < 1e-5


def test_dead_and_non_finite_features(rng):
    x = rng.normal(size=(40, 7)).astype("float32")
    x[:, 1], x[35, 4], x[0, 6] = 0.1, np.nan, 1e30
    model = keras.Sequential([keras.Input((7,)), norm := Ours(activation="relu", name="norm")])
    norm.gamma.assign([1, 1, 0, 1, 1, 1, 1])
    norm.beta.assign([0, 1, 1, -9, 0, 0, 0])
    norm.moving_variance.assign([1, 1, 1, 1, 1, np.inf, 1])
    found = diagnose(model, x, verbose=0).layers["norm"]
    assert np.flatnonzero(found.dead).tolist() == [1, 2, 3]
    assert np.flatnonzero(found.non_finite).tolist() == [4, 5, 6]
    assert found.problems[-2:] == ["dead", "non-finite"]


def test_masks_frozen_layers_and_subclasses():
    table = layers.Embedding(5, 3, mask_zero=True)
    steps = Stock(trainable=False, name="frozen"), Doubling(name="doubling")
    tokens = padded_tokens()
    report = diagnose(chain((4,), table, *steps, dtype="int32"), tokens, verbose=0)
    assert_close(
        report.layers["frozen"].variance, array(table.embeddings)[tokens[tokens > 0]].var(0)
    )
    assert list(report.skipped) == ["doubling"] and "Skipped 'doubling'" in str(report)


@pytest.mark.backends("torch")
def test_plot(tmp_path):
    pytest.importorskip("matplotlib")
    report = diagnose(deep(), X, verbose=0)
    figure = report.plot()
    figure.savefig(tmp_path / "plot.png")
    shifts, ratios, counts = figure.axes
    for index, found in enumerate(report.layers.values()):
        assert_close(shifts.collections[index].get_offsets().data[:, 1], found.mean_shift)
        assert_close(ratios.collections[index].get_offsets().data[:, 1], found.std_ratio)
    assert [label.get_text() for label in counts.get_xticklabels()] == list(report.layers)


@pytest.mark.backends("torch")
def test_a_name_with_dollars_is_plotted_as_text(tmp_path):
    figure = diagnose(chain((3,), Stock(name="a$x_$")), X, verbose=0).plot()
    figure.savefig(tmp_path / "plot.png")
    assert [label.get_text() for label in figure.axes[-1].get_xticklabels()] == ["a$x_$"]


def test_a_fused_layer_is_measured_before_its_residual_and_under_its_mask():
    table, norm = layers.Embedding(5, 3, mask_zero=True), Ours(activation="relu6", name="norm")
    scale, shift = np.array([[0, 1, 0], [0, 0, -9]], "float32")
    model = chain((4,), table, lambda x: norm(x, residual=x * scale + shift), dtype="int32")
    norm.gamma.assign([1, 0, 1]), norm.beta.assign([1, 1, 1])
    tokens = padded_tokens()
    found = diagnose(model, tokens, verbose=0).layers["norm"]
    assert_close(found.variance, array(table.embeddings)[tokens[tokens > 0]].var(0))
    assert found.dead.tolist() == [False, False, True]

"""Accumulation, saving and bad arguments."""

import gc
import json
import weakref

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_norm import ScaleShift, fisher
from tests.fisher import truth
from tests.fisher.models import LOGITS, X, Y, classifier, dense, estimate, fitted, once, sequential
from tests.support import assert_close


@once
@pytest.mark.parametrize("mode", ["sampled", "exact", "empirical"])
def test_batch_size_and_approximation_do_not_change_the_answer(mode):
    whole = fitted(mode=mode, seed=1)
    for batch_size in (1, 5):
        assert_close(dense(fitted(mode=mode, seed=1, batch_size=batch_size)), dense(whole))
    diagonal = fitted("diagonal", mode=mode, seed=1).blocks["norm"]
    assert diagonal.values.shape == (8,)
    assert_close(diagonal.to_dense(), np.diag(dense(whole).diagonal()))


@once
def test_seeds():
    assert not np.allclose(dense(fitted(seed=1)), dense(fitted(seed=2)))
    results = []
    for _ in range(2):
        keras.utils.set_random_seed(5)
        results.append(dense(fitted()))
    np.testing.assert_array_equal(*results)


@once
def test_shards_are_weighted_by_their_counts():
    model, options = classifier(), {"loss": LOGITS, "mode": "exact", "approx": "full"}
    first, second = estimate(model, X[:2], **options), estimate(model, X[2:], **options)
    merged = first.merge(second)
    truth.assert_blocks(merged, X, "categorical")
    assert (first.count, second.count, merged.count) == (2, 10, 12)
    for other in (fitted(mode="empirical"), fitted("diagonal", mode="exact"), first.blocks):
        with pytest.raises(ValueError, match="`other`"):
            first.merge(other)


def test_updates_see_new_weights_without_tracing_again():
    class Counting(layers.Activation):
        def call(self, x):
            traces.append(x.shape)
            return x

    traces = []
    model = sequential((4,), ScaleShift(name="norm"), Counting("linear"), layers.Dense(3))
    result = estimate(model, X, Y, loss=LOGITS, mode="empirical", approx="full", batch_size=4)
    old, traced = dense(result), len(traces)
    truth.randomized(model, seed=1)
    assert result.update((X[:8], Y[:8]), decay=0.75) is result
    new = truth.block(model, model.layers[0], X[:8], "categorical", targets=np.eye(3)[Y])
    assert_close(dense(result), 0.75 * old + 0.25 * new, 1e-4)
    assert result.count == 12
    assert len(traces) == traced + 2 * (keras.backend.backend() == "torch")


@once
def test_update_tells_a_tuple_of_inputs_from_a_batch():
    a, b = keras.Input((4,)), keras.Input((4,))
    model = keras.Model((a, b), ScaleShift(name="norm")(a + b))
    result = estimate(model, (X, X), loss="mse", mode="exact")
    expected = dense(result)
    result.update((X, X)).update(((X, X), X))
    assert result.count == 36
    assert_close(dense(result), expected)


@once
def test_long_runs_keep_their_digits_and_let_go_of_each_batch():
    model, alive = keras.Sequential([keras.Input((1,)), ScaleShift(shift=False, name="norm")]), []

    def data():
        for index in range(300):
            batch = ops.full((1, 1), 1.0 if index else 4096.0)  # Float32 cannot add 1 to 2**24.
            alive.append(weakref.ref(batch))
            yield batch
        gc.collect()
        assert sum(reference() is not None for reference in alive) <= 2

    total = 300 * dense(estimate(model, data(), loss="mse", mode="exact")).item()
    assert 300 - 256 - 1e-3 <= total - 2**24 <= 299


@once
def test_datasets_steps_and_progress(capsys):
    class Data(keras.utils.PyDataset):
        num_batches = None

        def __getitem__(self, index):
            return X[4 * index : 4 * index + 4], Y[4 * index : 4 * index + 4], np.full(4, 3.0)

    result = fisher.estimate(classifier(), Data(), loss=LOGITS, mode="empirical", steps=3)
    assert "3/3" in capsys.readouterr().out
    assert_close(dense(result), 3 * dense(fitted("diagonal", mode="empirical")))


@once
@pytest.mark.parametrize("approx", ["diagonal", "full"])
def test_a_loaded_estimate_goes_on_where_it_stopped(approx, tmp_path):
    saved = fitted(approx, seed=4, loss=[LOGITS], loss_weights=[2.0])
    saved.save(tmp_path / "blocks")
    assert [path.name for path in tmp_path.iterdir()] == ["blocks"]
    loaded = fisher.load(tmp_path / "blocks", classifier())
    np.testing.assert_array_equal(dense(loaded), dense(saved))
    np.testing.assert_array_equal(loaded.saliency()["norm"], saved.saliency()["norm"])
    assert_close(dense(loaded.update((X, Y))), dense(saved.update(X)))
    assert loaded.count == 24


@once
def test_loading_into_other_layers(tmp_path):
    path, saved = tmp_path / "blocks.npz", fitted()
    saved.save(path)
    renamed = sequential(
        (4,), layers.BatchNormalization(name="a"), layers.Dense(3), ScaleShift(name="b")
    )
    for choice in (None, ["b", "a"]):
        with pytest.raises(ValueError, match="must have the saved layers"):
            fisher.load(path, renamed, layers=choice)
    assert_close(dense(fisher.load(path, renamed, layers=["a", "b"]), "a"), dense(saved))


@once
def test_other_files_are_refused(tmp_path):
    path = tmp_path / "blocks.npz"
    writers = {
        "version 2": lambda: np.savez(
            path, header=json.dumps({"format": "keras_norm.fisher", "version": 2})
        ),
        "dtype object": lambda: np.savez(path, header=np.array({}, object)),
        "Fisher blocks": lambda: path.write_bytes(b""),
        "load_blocks": lambda: fisher.save_blocks(path, fitted().blocks),
    }
    for message, write in writers.items():
        write()
        with pytest.raises(ValueError, match=message):
            fisher.load(path, classifier())


@once
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "true"}, "`mode`.*'sampled', 'exact', 'empirical'"),
        ({"approx": "kron"}, "`approx`.*'diagonal', 'full'"),
        ({"loss": "hinge"}, "`loss`.*binary_crossentropy.*'hinge'"),
        ({"loss": "nonsense"}, "`loss`.*mean_squared_error"),
        ({"loss": lambda a, b: a - b}, "`loss`.*categorical_crossentropy"),
        ({"loss": None}, "none compiled"),
        ({"loss_weights": [1, 2]}, "`loss_weights`"),
        ({"loss_weights": -1}, "`loss_weights`"),
        ({"layers": ["norm", "absent"]}, r"`layers`.*\['norm', 'affine'\].*absent"),
        ({"layers": []}, "`layers`"),
        ({"seed": -1}, "`seed`"),
        ({"batch_size": 0}, "`batch_size`"),
        ({"approx": "full", "max_bytes": 511}, "'norm'.*512 bytes.*\"diagonal\""),
        ({"model": keras.Sequential([ScaleShift()])}, "`model` must be built"),
        ({"model": keras.Sequential([keras.Input((4,)), layers.Dense(1)])}, "RMSNormalization"),
    ],
)
def test_bad_arguments_are_refused_before_any_data_is_read(options, message):
    data = iter([X])
    with pytest.raises(ValueError, match=message):
        estimate(**{"model": classifier(), "x": data, "loss": LOGITS, **options})
    assert next(data) is X


@once
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "exact", "max_passes": 2}, '3 outputs.*mode="sampled"'),
        ({"mode": "empirical", "y": None}, "`y` must be the labels"),
        ({"mode": "empirical", "y": np.eye(3)[Y]}, r"`y.shape`.*\(12, 3\)"),
        ({"mode": "empirical", "loss": "categorical_crossentropy"}, "`y.shape`"),
        ({"loss": [LOGITS, LOGITS]}, "`loss` must be one item, 1 in a list"),
        ({"sample_weight": X}, "`sample_weight.shape`"),
        ({"loss": "sparse_categorical_crossentropy"}, "from_logits=True"),
        ({"loss": "binary_crossentropy"}, "from_logits=True"),
    ],
)
def test_data_that_does_not_fit_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        estimate(**{"model": classifier(), "x": X, "y": Y, "loss": LOGITS, **options})


def test_a_failed_update_changes_nothing():
    result = fitted(mode="empirical", sample_weight=np.ones(12))
    before, ones, last = dense(result), np.ones(12), np.arange(12) == 11
    bad = {
        "not finite": (np.where(last[:, None], np.nan, X), Y, ones),
        "`y` must hold classes": (X, Y + last, ones),
        "`sample_weight`": (X, Y, ones - 2 * last),
    }
    for message, batch in bad.items():
        with pytest.raises(ValueError, match=message):
            result.update(iter([(X, Y, ones), batch]))
    with pytest.raises(ValueError, match="`decay`"):
        result.update(X, Y, decay=1.5)
    np.testing.assert_array_equal(dense(result), before)
    assert result.count == 12

import itertools

import keras
import numpy as np
import pytest
from keras.callbacks import EarlyStopping, ModelCheckpoint, SwapEMAWeights

from keras_norm.callbacks import Recalibrate
from tests.support import array, assert_close
from tests.tools.models import Doubling, Ours, assert_holds, chain, sorted_classes

X = sorted_classes()
Y = np.sin(X[:, :2]) + 2


@pytest.fixture(scope="module")
def compiled():
    """One model for all, because compiling its steps is most of the cost."""
    model = chain((3,), keras.layers.Dense(2), Ours())
    model.compile(keras.optimizers.SGD(0.05, use_ema=True, ema_momentum=0.8), "mse")
    model.optimizer.build(model.trainable_variables)
    return model, [(v, array(v)) for v in (*model.variables, *model.optimizer.variables)]


def reset(model, state):
    for variable, value in state:
        variable.assign(value)
    return model


@pytest.fixture
def model(compiled):
    return reset(*compiled)


def fit(model, callbacks, validate=True):
    data = (X, Y) if validate else None
    return model.fit(X, Y, 10, 2, 0, callbacks, validation_data=data, shuffle=False)


def assert_calibrated(model):
    _, dense, norm = model.layers
    assert_holds(norm, X @ array(dense.kernel) + array(dense.bias))


class Watch(keras.callbacks.Callback):
    """Keeps the weights that validation used, and those that a checkpoint would save."""

    def __init__(self):
        super().__init__()
        self.validated, self.saved = [], []

    def on_test_batch_end(self, batch, logs=None):
        if batch == 0:
            self.validated.append(self.model.get_weights())

    def on_epoch_end(self, epoch, logs=None):
        self.saved.append(self.model.get_weights())


@pytest.mark.parametrize("swap", ["none", "before", "after", "on epoch before", "on epoch after"])
def test_validation_and_the_final_model_are_calibrated(model, swap):
    callbacks = [Recalibrate(X), watch := Watch()]
    if swap != "none":
        callbacks.insert("after" in swap, SwapEMAWeights(swap_on_epoch="epoch" in swap))
    fit(model, callbacks)
    assert_calibrated(model)
    assert len(watch.validated) == 2
    for weights in watch.validated + (watch.saved if swap not in ("before", "after") else []):
        model.set_weights(weights)
        assert_calibrated(model)


def test_a_checkpoint_of_unaveraged_weights_keeps_their_own_statistics(compiled):
    fit(reset(*compiled), [SwapEMAWeights(), plain := Watch()])
    fit(reset(*compiled), [watch := Watch(), Recalibrate(X), SwapEMAWeights()])
    for actual, expected in zip(watch.saved[0], plain.saved[0], strict=True):
        assert_close(actual, expected)
    assert np.abs(watch.validated[0][4] - plain.validated[0][4]).max() > 0.1


def test_without_validation_and_with_a_generator_used_twice(compiled):
    callback = Recalibrate(X[i : i + 25] for i in (0, 25))
    for _ in range(2):
        fit(model := reset(*compiled), [callback], validate=False)
        assert_calibrated(model)


def test_mistakes_show_before_training():
    with pytest.raises(ValueError, match="batch_size=0"):
        Recalibrate(X, batch_size=0)
    callback = Recalibrate(X)
    callback.set_model(chain((3,), Doubling()))
    with pytest.raises(ValueError, match="Doubling"):
        callback.on_train_begin()


class Checkpoint(ModelCheckpoint):
    """Keeps in memory what it would write."""

    def __init__(self):
        super().__init__("unused.keras")
        self.saved = []

    def on_epoch_end(self, epoch, logs=None):
        self.saved.append(self.model.get_weights())


@pytest.mark.parametrize(
    ("order", "validate", "on_epoch"),
    [
        pytest.param(*case, marks=() if index % 13 == 0 else pytest.mark.backends("torch"))
        for index, case in enumerate(
            itertools.product(itertools.permutations("RSC"), (True, False), (True, False))
        )
    ],
)
def test_checkpoints_are_calibrated_in_any_order(model, order, validate, on_epoch):
    named = {"R": Recalibrate(X), "S": SwapEMAWeights(swap_on_epoch=on_epoch), "C": Checkpoint()}
    fit(model, [named[letter] for letter in order], validate)
    assert len(named["C"].saved) == 2
    for weights in [model.get_weights(), *named["C"].saved]:
        model.set_weights(weights)
        assert_calibrated(model)


@pytest.mark.skipif(not hasattr(keras.callbacks, "OrbaxCheckpoint"), reason="needs a newer Keras")
def test_an_orbax_checkpoint_is_calibrated(model, tmp_path, monkeypatch):
    pytest.importorskip("orbax.checkpoint")
    checkpoint, saved = keras.callbacks.OrbaxCheckpoint(str(tmp_path)), []
    monkeypatch.setattr(checkpoint, "on_epoch_end", lambda *_: saved.append(model.get_weights()))
    fit(model, [checkpoint, Recalibrate(X)], validate=False)
    assert len(saved) == 2
    for weights in saved:
        model.set_weights(weights)
        assert_calibrated(model)


def test_weights_that_a_later_callback_restores_are_calibrated(model):
    stopping = EarlyStopping("loss", mode="max", patience=9, restore_best_weights=True)
    fit(model, [Recalibrate(X), stopping], validate=False)
    assert stopping.best_epoch == 0
    assert_close(model.layers[1].kernel, stopping.best_weights[0])
    assert_calibrated(model)


class Reshuffled(keras.utils.PyDataset):
    order = np.arange(len(X))

    def __len__(self):
        return len(X) // 5

    def __getitem__(self, index):
        rows = self.order[5 * index : 5 * index + 5]
        return X[rows], Y[rows]

    def on_epoch_end(self):
        self.order = self.order[::-1]


@pytest.mark.parametrize("in_fit", [True, False])
def test_validation_on_the_same_dataset_sees_each_example_once(model, in_fit):
    data = Reshuffled()
    if in_fit:
        callbacks = [Recalibrate(data), SwapEMAWeights()]
        history = model.fit(X, Y, 10, 1, 0, callbacks, validation_data=data)
        loss = history.history["val_loss"][0]
    else:
        loss = model.evaluate(data, verbose=0, callbacks=[Recalibrate(data)])
    assert_calibrated(model)
    assert_close(loss, np.mean((array(model(X)) - Y) ** 2))

"""A copy computes, trains and saves as its original does, and shares nothing that changes."""

import dataclasses
import functools
import sys
import threading
import weakref

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_norm.tools.cloning import Cloner
from tests.support import BACKEND, array, assert_close
from tests.tools.models import (
    Stock,
    assert_same_outputs,
    assert_unchanged,
    chain,
    randomize,
    sample,
    snapshot,
)


@dataclasses.dataclass(slots=True)
class Slots:
    layer: keras.Layer


class Knotted(keras.Model):
    """Reaches its layers in every way, and has no configuration."""

    def __init__(self, dense):
        super().__init__()
        self.dense, self.lock = dense, threading.Lock()
        self.named = {"norm": Stock(), "more": [(layers.Dense(3),)]}
        self.closure = lambda x: dense(x) * ops.sum(self.dense.kernel)
        self.partial = functools.partial(self.method, layer=self.named["more"][0][0])
        self.slots = Slots(self.named["norm"])
        self.tied, self.weak = dense.kernel, weakref.ref(dense)

    def method(self, x, layer):
        return layer(x) @ self.tied + self.weak().bias

    def call(self, x):
        return self.slots.layer(self.partial(self.closure(x)))


def knotted():
    dense = layers.Dense(3)
    dense.build((None, 3))
    return chain((3,), Knotted(dense), layers.GaussianNoise(0.2), dense)


def test_a_trained_model_is_copied_with_its_optimizer():
    model = knotted()
    x = sample(model)
    optimizer = keras.optimizers.AdamW(0.01, weight_decay=1)
    optimizer.exclude_from_weight_decay([model.layers[-1].kernel])
    model.compile(optimizer, "mse", metrics=["mae"])
    model.fit(x, x, verbose=0)
    twin, before = Cloner()(model), snapshot(model)
    assert len(twin.weights) == len(model.weights)
    trained = twin.fit(x, x, epochs=2, shuffle=False, verbose=0).history
    assert_unchanged(model, before)
    expected = model.fit(x, x, epochs=2, shuffle=False, verbose=0).history
    assert_close(trained["mae"], expected["mae"])
    assert_same_outputs(twin, model)


@pytest.mark.backends("torch")
def test_only_the_calls_of_the_model_itself_are_copied(tmp_path):
    dense = layers.Dense(3)
    dense(layers.Dense(3, name="foreign")(keras.Input((3,))))
    model = chain((3,), dense, Stock(), dense)
    twin = Cloner()(model)
    (copied,) = (layer for layer in twin.layers if layer.name == dense.name)
    assert len(copied._inbound_nodes) == 2
    twin.save(tmp_path / "twin.keras")
    assert_same_outputs(keras.saving.load_model(tmp_path / "twin.keras"), model)


@pytest.mark.backends("torch")
def test_a_torch_module_gets_its_own_parameters_and_buffers():
    nn = sys.modules["torch"].nn
    model = chain(
        (3,),
        layers.TorchModuleWrapper(
            nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), output_shape=(None, 3)
        ),
    )
    twin, x = Cloner()(model), sample(model)
    expected = array(model(x, training=False))
    twin.compile("sgd", "mse")
    twin.fit(x, x, verbose=0)
    assert np.abs(array(twin(x, training=False)) - expected).max() > 1e-3
    assert_close(model(x, training=False), expected)


class Compiled(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense = layers.Dense(3)
        framework = sys.modules[BACKEND]
        self.run = (framework.jit if BACKEND == "jax" else framework.function)(self.forward)

    def build(self, input_shape):
        self.dense.build(input_shape)

    def forward(self, x):
        return self.dense(x)

    def call(self, x):
        return self.run(x)


@pytest.mark.backends("jax", "tensorflow")
def test_a_compiled_function_does_not_keep_the_old_weights():
    model = chain((3,), Compiled(), Stock())
    twin, x = Cloner()(model), sample(model)
    twin.layers[1].dense.kernel.assign(np.zeros((3, 3)))
    assert array(twin(x)).std(0).max() < 1e-6 < array(model(x)).std(0).min()


@pytest.mark.backends("tensorflow")
def test_tensorflow_checkpoints_hold_the_copy(tmp_path):
    model = chain((3,), layers.Dense(3), keras.Sequential([Stock()]))
    twin, checkpoint = Cloner()(model), sys.modules["tensorflow"].train.Checkpoint
    path, before = (
        checkpoint(randomize(model, 1)).save(tmp_path / "file"),
        snapshot(randomize(model)),
    )
    checkpoint(twin).restore(path)
    assert_unchanged(model, before)
    assert_same_outputs(twin, randomize(model, 1))

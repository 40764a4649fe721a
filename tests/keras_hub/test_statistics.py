"""The statistics tools and Fisher on a KerasHub task, whose `predict` applies a preprocessor."""

import keras
import numpy as np
import pytest

import keras_norm
from tests.support import array, assert_close

try:
    import keras_hub
except Exception as error:  # It also fails on a Keras that is newer than itself.
    pytest.skip(f"KerasHub does not import: {error}", allow_module_level=True)

IMAGES = np.random.default_rng(0).integers(0, 256, (8, 20, 20, 3)).astype("float32")
LABELS = np.arange(8) % 2


@pytest.fixture
def task():
    backbone = keras_hub.models.ResNetBackbone(
        input_conv_filters=[64],
        input_conv_kernel_sizes=[3],
        stackwise_num_filters=[64],
        stackwise_num_blocks=[1],
        stackwise_num_strides=[1],
        block_type="basic_block",
    )
    converter = keras_hub.layers.ResNetImageConverter(image_size=(16, 16), scale=1 / 255)
    preprocessor = keras_hub.models.ResNetImageClassifierPreprocessor(converter)
    return keras_hub.models.ResNetImageClassifier(backbone, 2, preprocessor=preprocessor)


def plain(task):
    """The task's layers without its preprocessor, and the images that they then need."""
    return keras.Model(task.input, task.output), array(task.preprocessor(IMAGES))


def assert_calibrated(task):
    model, images = plain(task)
    assert_close(task.predict(IMAGES, verbose=0), array(model(images, training=True)), 1e-3)


def test_recalibrate_and_diagnose(task):
    keras_norm.recalibrate(*plain(task)[:1], IMAGES, verbose=0)  # As if there were no preprocessor.
    first = next(iter(keras_norm.diagnose(task, IMAGES, verbose=0).layers.values()))
    assert "stale" in first.problems
    keras_norm.recalibrate(task, (IMAGES, LABELS), batch_size=4, verbose=0)
    report = keras_norm.diagnose(task, IMAGES, verbose=0)
    assert max(layer.distance for layer in report.layers.values()) < 1e-4
    assert_calibrated(task)


def test_the_callback(task):
    task.fit(IMAGES, LABELS, callbacks=[keras_norm.callbacks.Recalibrate(IMAGES)], verbose=0)
    assert_calibrated(task)


def test_fisher(task):
    options = {"loss": task.loss, "mode": "empirical", "verbose": 0}
    found = keras_norm.fisher.estimate(task, IMAGES, LABELS, **options)
    expected = keras_norm.fisher.estimate(*plain(task), LABELS, **options)
    for name, block in expected.blocks.items():
        assert_close(found.blocks[name].values, block.values)
    with pytest.raises(ValueError, match="would skip this model's preprocessor"):
        found.consolidate()

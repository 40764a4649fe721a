"""`convert`, `revert` and `fold` on small KerasHub models with random weights."""

import keras
import numpy as np
import pytest

from keras_norm import BatchNormalization, convert, fold, revert
from tests.support import assert_close
from tests.tools.models import Stock, assert_same_outputs, norms_in, randomize

try:
    import keras_hub
except ImportError as error:  # Also where it is installed, but does not fit this Keras.
    pytest.skip(f"KerasHub does not import: {error}", allow_module_level=True)

models = keras_hub.models
IMAGES = np.random.default_rng(0).normal(size=(2, 32, 32, 3)).astype("float32")


def resnet():
    backbone = models.ResNetBackbone(
        input_conv_filters=[64],
        input_conv_kernel_sizes=[3],
        stackwise_num_filters=[64, 4, 4, 4],
        stackwise_num_blocks=[1, 1, 1, 1],
        stackwise_num_strides=[1, 2, 2, 2],
        block_type="basic_block",
    )
    return randomize(backbone)


def mobilenet():
    backbone = models.MobileNetBackbone(
        stackwise_expansion=[[8, 8]],
        stackwise_num_blocks=[2],
        stackwise_num_filters=[[8, 8]],
        stackwise_kernel_size=[[3, 3]],
        stackwise_num_strides=[[2, 1]],
        stackwise_se_ratio=[[None, 0.25]],
        stackwise_activation=[["relu", "hard_swish"]],
        stackwise_padding=[[1, 1]],
        output_num_filters=8,
        depthwise_filters=8,
        depthwise_stride=1,
        depthwise_residual=False,
        last_layer_filter=8,
        squeeze_and_excite=0.5,
        input_num_filters=8,
    )
    return randomize(backbone)


def classifier(backbone):
    converter = keras_hub.layers.ResNetImageConverter(image_size=(32, 32), scale=3.0, offset=1.0)
    preprocessor = models.ResNetImageClassifierPreprocessor(converter)
    return models.ResNetImageClassifier(backbone, num_classes=3, preprocessor=preprocessor)


def detector(encoder):
    backbone = models.RetinaNetBackbone(encoder, 3, 5, use_p5=True, use_fpn_batch_norm=True)
    return models.RetinaNetObjectDetector(backbone, num_classes=2, pre_logits_num_conv_layers=1)


def segmenter(encoder):
    backbone = models.DeepLabV3Backbone(encoder, "P4", 4, [2], low_level_feature_key="P2")
    return models.DeepLabV3ImageSegmenter(backbone, num_classes=2)


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("build", [resnet, mobilenet])
def test_a_backbone_keeps_its_class_and_saves_as_a_preset(build, fuse, tmp_path):
    backbone = build()
    new = convert(backbone, fuse=fuse)
    assert type(new) is type(backbone) and set(norms_in(new)) == {BatchNormalization}
    assert_same_outputs(new, backbone, IMAGES)
    new.save_to_preset(str(tmp_path))
    assert_same_outputs(models.Backbone.from_preset(str(tmp_path)), backbone, IMAGES)
    assert set(norms_in(revert(new))) == {Stock}


@pytest.mark.parametrize("build", [detector, segmenter])
def test_a_converted_backbone_feeds_a_task_and_the_task_converts_and_folds(build, tmp_path):
    task = randomize(build(convert(resnet(), fuse=True)))
    stock = revert(task)
    new = convert(stock, fuse=True)
    assert set(norms_in(stock)) == {Stock} and set(norms_in(new)) == {BatchNormalization}
    new.save(tmp_path / "task.keras")
    folded = fold(new, verbose=False)
    assert type(folded) is type(task) and len(norms_in(folded)) < len(norms_in(task)) / 2
    for other in (stock, new, keras.saving.load_model(tmp_path / "task.keras"), folded):
        assert_same_outputs(other, task, IMAGES, tolerance=1e-4)


@pytest.mark.parametrize("inplace", [False, True])
def test_a_task_trains_on_with_its_preprocessor(inplace):
    task = classifier(resnet())
    task.compile(optimizer=keras.optimizers.SGD(0.01))
    stock = revert(task)
    new = convert(task, inplace=inplace)
    assert set(norms_in(new.backbone)) == {BatchNormalization}
    ours, theirs = (m.fit(IMAGES, np.arange(2), epochs=2, verbose=0) for m in (new, stock))
    assert_close(ours.history["loss"], theirs.history["loss"], 1e-4)


def test_a_folded_task_still_preprocesses_and_loads(tmp_path):
    task = classifier(resnet())
    folded = fold(task, verbose=False)
    assert type(folded) is type(task) and not norms_in(folded)
    assert folded.backbone in folded.layers
    folded.save(tmp_path / "folded.keras")
    for other in (folded, keras.saving.load_model(tmp_path / "folded.keras")):
        assert_close(other.predict(IMAGES, verbose=0), task.predict(IMAGES, verbose=0))


def test_a_folded_backbone_loads(tmp_path):
    backbone = resnet()
    fold(backbone, verbose=False).save(tmp_path / "folded.keras")
    assert_same_outputs(keras.saving.load_model(tmp_path / "folded.keras"), backbone, IMAGES)

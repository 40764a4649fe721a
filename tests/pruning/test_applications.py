"""The smallest member of each family in `keras.applications` that has batch norms."""

import keras
import numpy as np
import pytest

from keras_norm import prune
from tests.pruning.models import outputs, randomized, removed, zero
from tests.support import array, assert_close

SIZES = {
    "DenseNet121": 32,
    "EfficientNetB0": 32,
    "EfficientNetV2B0": 32,
    "InceptionResNetV2": 75,
    "InceptionV3": 75,
    "MobileNet": 32,
    "MobileNetV2": 32,
    "MobileNetV3Small": 32,
    "NASNetMobile": 32,
    "ResNet50": 32,
    "ResNet50V2": 32,
    "Xception": 71,
}


@pytest.mark.slow
@pytest.mark.backends("tensorflow")
@pytest.mark.parametrize(("name", "size"), SIZES.items())
def test_it_prunes_by_half_trains_reloads_and_exports(name, size, tmp_path, rng, capsys):
    import tensorflow as tf

    options = {"weights": None, "classes": 10, "classifier_activation": None}
    model = randomized(getattr(keras.applications, name)(input_shape=(size, size, 3), **options))
    pruned = prune(model, 0.5)
    assert "does not know" not in capsys.readouterr().out
    assert [layer.name for layer in pruned.layers] == [layer.name for layer in model.layers]

    channels = removed(model, pruned)
    exact = prune(model, channels=channels, verbose=False)
    zero(model, channels)
    if name == "InceptionResNetV2":  # Its residual branches end in a convolution with no norm.
        for conv in (layer for layer in model.layers if getattr(layer, "use_bias", False)):
            stays = np.isin(array(conv.bias), array(exact.get_layer(conv.name).bias))
            conv.set_weights([weight * stays for weight in conv.get_weights()])
    assert_close(outputs(exact), outputs(model))

    x = rng.standard_normal((8, size, size, 3), "float32")
    pruned.compile(keras.optimizers.Adam(1e-4), "mse", run_eagerly=True)
    assert np.isfinite(pruned.train_on_batch(x, np.ones((8, 10))))
    pruned.save(tmp_path / "model.keras")
    assert_close(outputs(keras.saving.load_model(tmp_path / "model.keras")), outputs(pruned))
    pruned.export(tmp_path / "exported", verbose=False)
    exported = tf.saved_model.load(tmp_path / "exported")
    assert_close(exported.serve(x), pruned(x), 1e-4)

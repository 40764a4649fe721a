"""The files and the expected results come from tf.keras itself: see `make_legacy_files.py`."""

import json
import shutil
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest

from keras_norm import MovingStatsNormalization, port
from tests import reference
from tests.support import array, assert_close

FOLDER = Path(__file__).parent / "legacy"
RESULTS = dict(np.load(FOLDER / "results.npz"))


def run(model, x, training=False):
    outputs = model(x, training=training)
    return np.stack([array(y) for y in outputs]) if isinstance(outputs, list) else outputs


def edited(tmp_path, name, edit):
    path = shutil.copy(FOLDER / f"{name}.h5", tmp_path)
    with h5py.File(path, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        edit(file, config)
        if "model_config" in file.attrs:
            file.attrs["model_config"] = json.dumps(config)
    return path


EAGER = pytest.mark.backends("tensorflow", "torch")  # JAX would compile each of the many shapes.


@pytest.mark.parametrize(
    "name",
    ["ghost", "nested", *(pytest.param(name, marks=EAGER) for name in ("axes", "fused", "others"))],
)
def test_matches_tf_keras_before_during_and_after_a_training_call(name, tmp_path):
    model, x = port.load_legacy_h5(FOLDER / f"{name}.h5"), RESULTS[f"{name}/x"]
    assert_close(run(model, x), RESULTS[f"{name}/before"])
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(run(model, x, training=True), RESULTS[f"{name}/training"])
    assert_close(run(model, x), RESULTS[f"{name}/after"])


def test_contiguous_virtual_batches_give_the_plain_layer():
    model = port.load_legacy_h5(FOLDER / "ghost.h5", strided_virtual_batches=False)
    assert [type(layer) for layer in model.layers[1:]] == [MovingStatsNormalization] * 2
    assert [layer.virtual_batch_size for layer in model.layers[1:]] == [2, 4]
    assert_close(model(RESULTS["ghost/x"]), RESULTS["ghost/before"])


@EAGER
@pytest.mark.parametrize(("examples", "groups"), [(7, [[0, 2, 4], [1, 3, 5, 6]]), (2, [[0, 1]])])
def test_strided_groups_with_a_remainder_and_a_mask(examples, groups, rng):
    x, mask = rng.normal(size=(examples, 4, 2)).astype("float32"), rng.random((examples, 4)) < 0.7
    y = array(port.StridedGhostNormalization(virtual_batch_size=3)(x, training=True, mask=mask))
    for rows in groups:
        weights = np.ones(2), np.zeros(2)
        expected = reference.batch_norm(x[rows], *weights, (0, 1), mask=mask[rows, :, None])
        assert_close(y[rows], expected)


def test_strided_groups_train_in_fit(rng):
    layer = port.StridedGhostNormalization(virtual_batch_size=2, momentum=0.0)
    model = keras.Sequential([keras.Input((3,)), layer])
    model.compile("sgd", "mse")
    x = rng.normal(size=(10, 3)).astype("float32")
    model.fit(x, x, batch_size=6, shuffle=False, verbose=0)
    assert_close(layer.moving_variance, (x[6::2].var(0) + x[7::2].var(0)) / 2)


@EAGER
def test_reads_the_oldest_form_of_a_sequential_model(tmp_path):
    def edit(file, config):
        config["config"] = config["config"]["layers"][1:]
        attributes = file["model_weights"].attrs
        names = attributes.pop("layer_names")
        attributes["layer_names0"], attributes["layer_names1"] = names[:2], names[2:]

    model = port.load_legacy_h5(edited(tmp_path, "axes", edit))
    assert_close(model(RESULTS["axes/x"]), RESULTS["axes/before"])


@EAGER
def test_a_custom_layer_keeps_its_axes(tmp_path):
    class Own(keras.layers.Softmax):
        pass

    path = edited(tmp_path, "axes", lambda _, c: c["config"]["layers"][-1].update(class_name="Own"))
    assert_close(port.load_legacy_h5(path, {"Own": Own})(RESULTS["axes/x"]), RESULTS["axes/before"])


def test_a_mixed_precision_policy_is_kept(tmp_path):
    policy = {"class_name": "Policy", "config": {"name": "mixed_float16"}}
    path = edited(
        tmp_path, "ghost", lambda _, c: c["config"]["layers"][1]["config"].update(dtype=policy)
    )
    assert port.load_legacy_h5(path).layers[1].dtype_policy.name == "mixed_float16"


def reorder(file, config):
    attributes = file["model_weights/batch_normalization"].attrs
    attributes["weight_names"] = attributes["weight_names"][::-1]


def link_out(file, config):
    name = "model_weights/batch_normalization/batch_normalization/gamma:0"
    del file[name]
    file[name] = h5py.ExternalLink(shutil.copy(FOLDER / "axes.h5", f"{file.filename}.2"), name)


def add_lambda(file, config):
    code = {"name": "code", "function": ["", None, None], "function_type": "lambda"}
    config["config"]["layers"].append({"class_name": "Lambda", "config": code})


@EAGER
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda file, _: file.attrs.pop("model_config"), "not weights alone"),
        (lambda file, _: file.attrs.update(keras_version="3.1.0"), "from Keras 2"),
        (lambda _, config: config["config"]["layers"].pop(2), "where Keras 3 expects"),
        (reorder, "moving_variance.*expects.*gamma"),
        (link_out, "another file"),
        (add_lambda, "safe_mode"),
    ],
)
def test_refuses_a_file_that_it_cannot_follow(edit, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        port.load_legacy_h5(edited(tmp_path, "axes", edit))


def test_refuses_other_files(tmp_path):
    with pytest.raises(ValueError, match="`filepath` must be an HDF5 file"):
        port.load_legacy_h5(__file__)
    with pytest.raises(FileNotFoundError):
        port.load_legacy_h5(tmp_path / "absent.h5")

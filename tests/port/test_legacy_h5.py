"""The files and the expected results come from tf.keras itself: see `make_legacy_files.py`."""

import base64
import json
import marshal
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
    [
        *("ghost", "nested", "modes"),
        *(pytest.param(n, marks=EAGER) for n in ("axes", "fused", "others", "video", "masked")),
        *(pytest.param(n, marks=EAGER) for n in ("sequences", "gates", "attention", "states")),
    ],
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
    layer = port.StridedGhostNormalization(virtual_batch_size=3)
    y = array(layer(x, training=True, mask=mask, residual=2 * x)) - 2 * x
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


@EAGER
@pytest.mark.parametrize("weights", ["modes_weights.h5", "modes.h5"])
def test_a_json_file_and_weights_whose_layers_have_other_names(weights, tmp_path):
    text = (FOLDER / "modes.json").read_text()
    (tmp_path / "model.json").write_text(text.replace('"dense_', '"renamed_'))
    model = port.load_legacy_h5(tmp_path / "model.json", weights=FOLDER / weights)
    assert_close(model(RESULTS["modes/x"]), RESULTS["modes/before"])


def test_a_json_file_of_a_sequential_model_that_holds_a_functional_one():
    model = port.load_legacy_h5(FOLDER / "stacked.json", weights=FOLDER / "stacked.h5")
    assert model.built
    assert_close(model(RESULTS["stacked/x"]), RESULTS["stacked/before"])


def test_a_lambda_in_a_json_file_needs_safe_mode_off(tmp_path):
    config = json.loads((FOLDER / "stacked.json").read_text())
    code = base64.b64encode(marshal.dumps((lambda x: -x).__code__)).decode()
    options = {"name": "negate", "function": [code, None, None], "function_type": "lambda"}
    entry = {"module": "keras.layers", "class_name": "Lambda", "config": options}
    config["config"]["layers"].append(entry)
    (path := tmp_path / "model.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="safe_mode"):
        port.load_legacy_h5(path, weights=FOLDER / "stacked.h5")
    model = port.load_legacy_h5(path, weights=FOLDER / "stacked.h5", safe_mode=False)
    assert_close(model(RESULTS["stacked/x"]), -RESULTS["stacked/before"])


@EAGER
@pytest.mark.parametrize(
    ("weights", "message"),
    [(None, "`weights` must be an HDF5 file"), (FOLDER / "ghost.h5", "where Keras 3 expects")],
)
def test_a_json_file_without_its_weights(weights, message):
    with pytest.raises(ValueError, match=message):
        port.load_legacy_h5(FOLDER / "modes.json", weights=weights)


@EAGER
def test_a_layer_called_in_two_modes_is_refused(tmp_path):
    def edit(_, config):
        shared = next(k for k in config["config"]["layers"] if len(k["inbound_nodes"]) == 2)
        shared["inbound_nodes"][0][0][3] = {"training": False}

    with pytest.raises(ValueError, match="in several modes"):
        port.load_legacy_h5(edited(tmp_path, "nested", edit))


@EAGER
def test_a_frozen_layer_of_tensorflow_1_trains_on_the_batch_and_changes_nothing(tmp_path):
    def edit(_, config):
        entry = config["config"]["layers"][1]
        entry["class_name"], entry["config"]["trainable"] = "BatchNormalizationV1", False

    norm, x = port.load_legacy_h5(edited(tmp_path, "fused", edit)).layers[1], RESULTS["fused/x"]
    before = norm.get_weights()
    assert_close(norm(x, training=True), reference.batch_norm(x, *before[:2], (0, 1, 2)))
    np.testing.assert_array_equal(norm.get_weights(), before)
    assert not norm.trainable_weights


@pytest.mark.parametrize("name", ["video", "modes"])
def test_the_layers_that_keep_old_behaviour_train_in_fit(name):
    model, x = port.load_legacy_h5(FOLDER / f"{name}.h5"), RESULTS[f"{name}/x"]
    model.compile(keras.optimizers.SGD(0.0), "mse")
    assert model.train_on_batch(x, RESULTS[f"{name}/training"]) < 1e-9
    assert_close(model.predict(x, verbose=0), RESULTS[f"{name}/after"])

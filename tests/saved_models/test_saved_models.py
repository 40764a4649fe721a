"""Models saved on each backend open on this one, and go on training as they would have."""

from pathlib import Path

import keras
import numpy as np
import pytest

import keras_norm
from tests.saved_models import make
from tests.support import BACKEND, array, assert_close

OBJECTS = keras_norm.custom_objects(torch_optimizers=True)
SAVED = sorted(Path(__file__).parent.glob("format_*/*.keras"))


def check(path, version=2):
    expected_prediction, *expected = np.load(path.with_suffix(".npz")).values()
    model, reweighted = keras.saving.load_model(path, OBJECTS), make.build(version)
    model.jit_compile = BACKEND == "jax"
    reweighted.load_weights(path.with_suffix(".weights.h5"))
    for actual, wanted in zip(reweighted.variables, model.variables, strict=True):
        np.testing.assert_array_equal(array(actual), array(wanted))

    prediction, *weights = make.carry_on(model)

    assert_close(prediction, expected_prediction)
    for actual, wanted in zip(weights, expected, strict=True):
        # The data is of order 1, also where a weight, such as a mean of normalized data, is not.
        np.testing.assert_allclose(actual, wanted, rtol=2e-5, atol=1e-6)


@pytest.mark.parametrize("path", SAVED, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_committed_model(path):
    check(path, int(path.parent.name.removeprefix("format_")))


def test_a_model_saved_today(tmp_path):
    assert len(SAVED) >= 6
    make.save(tmp_path)
    check(tmp_path / f"{BACKEND}.keras")

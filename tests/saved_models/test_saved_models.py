"""Models saved on each backend open on this one, and go on training as they would have."""

from pathlib import Path

import keras
import numpy as np
import pytest

from tests.saved_models import make
from tests.support import BACKEND, assert_close

SAVED = sorted(Path(__file__).parent.glob("format_*/*.keras"))


def check(path):
    expected = np.load(path.with_suffix(".npz")).values()
    model = keras.saving.load_model(path)
    for actual, wanted in zip(make.carry_on(model), expected, strict=True):
        assert_close(actual, wanted)
    return model


@pytest.mark.parametrize("path", SAVED, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_committed_model(path):
    model = check(path)
    model.load_weights(path.with_suffix(".weights.h5"))
    assert_close(
        model.predict_on_batch(make.batch(2)[0]), np.load(path.with_suffix(".npz"))["arr_0"]
    )


def test_a_model_saved_today(tmp_path):
    assert len(SAVED) >= 3
    make.save(tmp_path)
    check(tmp_path / f"{BACKEND}.keras")

"""The changelog's step opens the weight files of a model from version 0.1's `convert`."""

import re

import keras
import numpy as np

from tests.saved_models.make_converted import FOLDER, stock_model, train
from tests.support import ROOT, assert_close


def test_training_goes_on_exactly(monkeypatch):
    blocks = re.findall(r"```python\n(.*?) *```", (ROOT / "CHANGELOG.md").read_text(), re.DOTALL)
    (step,) = (block for block in blocks if "convert_as_0_1" in block)
    names = {"build_model": stock_model, "keras": keras}
    monkeypatch.chdir(FOLDER)
    exec(re.sub(r"(?m)^  ", "", step), names)
    _, x = train(names["model"], 3)
    expected = np.load("outputs_after_three_more_steps.npy")
    assert_close(names["model"].predict(x, verbose=0), expected)

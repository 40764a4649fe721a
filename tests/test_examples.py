import re

import keras
import numpy as np
import pytest
from sklearn.datasets import load_digits

from tests.support import BACKEND, ROOT, assert_close, run_python

RELOAD = """
import keras, keras_norm, numpy as np, sklearn.datasets
images = sklearn.datasets.load_digits().images[:200, ..., None]
np.save("predictions.npy", keras.saving.load_model("digits.keras").predict(images, verbose=0))
"""


def test_the_demo_keeps_up_with_exact_statistics_and_moves_to_another_backend(tmp_path):
    printed = run_python("examples/digits.py", "--steps", 140, "--output", tmp_path)

    rows = np.array([line.split() for line in printed.splitlines()[1:-1]], float)
    _, ours, stock, exact = rows[rows[:, 0] >= 100].T
    assert len(ours) == 3
    assert np.all(ours >= exact - 3)
    assert np.all(ours > np.maximum(stock, 90))
    assert (tmp_path / "digits.png").read_bytes().startswith(b"\x89PNG")

    other = {"jax": "tensorflow", "tensorflow": "torch", "torch": "jax"}[BACKEND]
    run_python("-c", RELOAD, cwd=tmp_path, KERAS_BACKEND=other)
    model = keras.saving.load_model(tmp_path / "digits.keras")
    expected = model.predict(load_digits().images[:200, ..., None], verbose=0)
    assert_close(np.load(tmp_path / "predictions.npy"), expected)


def test_two_devices():
    (difference,) = re.findall(r"against one: (\S+)", run_python("examples/two_devices.py"))
    assert float(difference) == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        pytest.param(command, expected, marks=pytest.mark.backends(backend))
        for command, expected, backend in [
            ("adapt_to_shift.py --epochs 1 --width 2", "Saved", "torch"),
            ("port_resnet18.py --random-width 4 --size 32 --images 2", "olded", "torch"),
            ("natural_gradient.py --seeds=1 --epochs=1 --steps=2 --grid=1", "Adam", "torch"),
        ]
    ],
)
def test_an_example_runs_small(command, expected, tmp_path):
    script, *arguments = command.split()
    assert expected in run_python(ROOT / "examples" / script, *arguments, cwd=tmp_path)


@pytest.mark.backends("torch")
@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("alexnet_fashion_mnist.py --examples 16 --width 2", "of 16 images"),
        ("prune_fashion_mnist.py --width 12 --amounts 0.3", "Saved pruning.png"),
    ],
)
def test_an_example_reads_idx_files(command, expected, tmp_path, rng):
    for split in ("train", "t10k"):
        for kind, shape in (("images-idx3", (16, 28, 28)), ("labels-idx1", (16,))):
            header = np.array([0x800 + len(shape), *shape], ">u4").tobytes()
            content = rng.integers(0, 10, shape, "uint8").tobytes()
            (tmp_path / f"{split}-{kind}-ubyte").write_bytes(header + content)
    script, *options = *command.split(), "--data", tmp_path, "--epochs", 1
    assert expected in run_python(ROOT / "examples" / script, *options, cwd=tmp_path)

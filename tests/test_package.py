import zipfile

import pytest

from tests.support import ROOT, run_python


@pytest.mark.backends("jax", "torch", "numpy")
def test_importing_loads_nothing_that_keras_did_not():
    """Nor does a small call, except in training on PyTorch, which a kernel serves."""
    program = """
import sys
import keras
before = set(sys.modules)
import keras_norm
training = keras.backend.backend() != "torch"
keras_norm.MovingStatsNormalization()(keras.ops.ones((8, 4)), training=training)
heavy = {"jax", "torch", "tensorflow", "numba", "matplotlib", "onnx"}
print(sorted(heavy & set(sys.modules) - before))
"""
    assert run_python("-c", program).strip() == "[]"


@pytest.mark.backends("torch")
def test_the_wheel_works_outside_the_checkout(tmp_path):
    run_python("-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    shipped = {path.relative_to(tmp_path / "site") for path in (tmp_path / "site").rglob("*")}
    sources = [*ROOT.glob("keras_norm/**/*.py"), ROOT / "keras_norm/py.typed"]
    assert {path.relative_to(ROOT) for path in sources} <= shipped
    program = "import keras_norm; keras_norm.ops.batch_norm([[1.0]]); print(keras_norm.__file__)"
    assert str(tmp_path) in run_python(
        "-c", program, cwd=tmp_path, PYTHONPATH=str(tmp_path / "site")
    )

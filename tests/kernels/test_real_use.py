"""The kernels among threads, forks, thread settings and awkward installations."""

import os
import platform
import shutil
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest

from keras_norm import CrossMapNormalization, MovingStatsNormalization, ops
from keras_norm.kernels.cpu import dispatch
from tests import reference
from tests.support import BACKEND, ROOT, array, assert_close, normal, on_cpu, run_python

SHAPE = (8, 1200, 32)
on = pytest.mark.backends
PREAMBLE = """
import os, sys
import numpy as np
{}
import keras, keras_norm
from tests import reference
from tests.support import assert_close
x = np.random.default_rng(0).standard_normal((8, 1200, 32), "float32")
def check():
    expected = reference.cross_map_norm(x, (2, 2), 1, 0.75, 1, [2])
    assert_close(keras_norm.ops.cross_map_norm(x, alpha=1), expected)
"""


def test_predict_and_train_from_several_threads(rng, kernel_calls):
    model = keras.Sequential(
        [keras.Input(SHAPE[1:]), MovingStatsNormalization(), CrossMapNormalization()]
    )
    inputs = [normal(rng, SHAPE) + i for i in range(4)]

    def work(x):
        # On JAX, Keras's `predict` donates the model's state, so no model can share it.
        return array(model(x) if BACKEND == "jax" else model.predict_on_batch(x)), array(
            ops.batch_norm(x)
        )

    expected = [work(x) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, inputs * 6))
    for actual, wanted in zip(results, expected * 6, strict=True):
        np.testing.assert_array_equal(actual, wanted)
    assert len(kernel_calls()) >= 2 * 28 * on_cpu()


def test_numpy_arrays_that_are_not_contiguous(rng):
    x = normal(rng, (64, 2400, 4)).T[:, ::-2]
    assert_close(
        ops.batch_norm(np.array(x, order="K")),
        reference.batch_norm(x, np.ones(64), np.zeros(64), (0, 1)),
    )


@pytest.mark.backends("torch")
def test_forked_workers_after_the_parent_used_its_threads():
    program = """
import multiprocessing, torch
check()
class Data(torch.utils.data.Dataset):
    __len__ = lambda self: 4
    __getitem__ = lambda self, i: check() or i
print(sum(torch.utils.data.DataLoader(Data(), num_workers=2, multiprocessing_context="fork")))
child = multiprocessing.get_context("fork").Process(target=check)
child.start()
child.join(60)
print(child.exitcode)
"""
    assert run_python("-c", PREAMBLE.format("") + program).split() == ["tensor([6])", "0"]


@pytest.mark.backends("torch")
@pytest.mark.skipif(platform.system() != "Linux", reason="It counts the threads in /proc.")
def test_the_kernels_run_on_pytorchs_own_threads():
    program = """
import torch
keras_norm.ops.batch_norm(x[:1])  # Too small for a thread of ours.
large = torch.rand(1 << 16, 32)
large.sum()  # PyTorch starts its threads.
before = os.listdir("/proc/self/task")
keras_norm.ops.batch_norm(large)
print(os.listdir("/proc/self/task") == before)
"""
    assert run_python("-c", PREAMBLE.format("") + program).split() == ["True"]


@pytest.mark.backends("numpy")
@pytest.mark.skipif(
    platform.system() != "Linux" or len(os.sched_getaffinity(0)) < 2, reason="It needs two cores."
)
def test_a_worker_avoids_its_callers_core_and_no_other_thread_is_moved():
    program = """
from keras_norm.maths.operations import ScaleAndShift, Step
from tests.support import run_kernel
cores, one = sorted(os.sched_getaffinity(0))[:2], np.ones((), "f")
def run(): run_kernel(Step(ScaleAndShift(False), ("x", "scale", "shift")), [x, one, one], [x], 2)
def masks(): return {t: os.sched_getaffinity(int(t)) for t in os.listdir("/proc/self/task")}
os.sched_setaffinity(0, cores)
before = masks()
run()
after = masks()
(worker,) = after.keys() - before.keys()
print(len(after.pop(worker)), after == before)
for core in cores:  # A caller with no other core.
    os.sched_setaffinity(0, [core])
    run()
"""
    assert run_python("-c", PREAMBLE.format("") + program).split() == ["1", "True"]


@pytest.mark.backends("torch")
def test_pytorchs_thread_setting_is_followed_and_left_alone(rng, monkeypatch):
    import torch

    given, bind, before = [], dispatch.bind, torch.get_num_threads()
    monkeypatch.setattr(dispatch, "bind", lambda *args: given.append(args[0]) or bind(*args))
    torch.set_num_threads(1)
    try:
        ops.batch_norm(normal(rng, SHAPE))
        position = dispatch.SETTINGS.names.index("threads")
        assert [settings[position] for settings in given] == [1] * on_cpu()
        assert torch.get_num_threads() == 1
    finally:
        torch.set_num_threads(before)


@pytest.mark.backends("numpy")
@pytest.mark.parametrize(
    ("environment", "expected"),
    [({"NUMBA_NUM_THREADS": "7"}, 7), ({"NUMBA_NUM_THREADS": "7", "OMP_NUM_THREADS": "3,1"}, 3)],
)
def test_thread_settings_in_the_environment(environment, expected, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    program = "from keras_norm.kernels.cpu.runtime.threads import limit; print(limit(), limit(2))"
    assert run_python("-c", program, **environment).split() == [str(expected), "2"]


@pytest.mark.parametrize(
    ("setting_up", "cause"),
    [
        pytest.param("sys.modules['numba'] = None", "not installed", marks=on("jax")),
        pytest.param("sys.modules['llvmlite.ir'] = None", "cannot be imported", marks=on("torch")),
        pytest.param("os.environ['NUMBA_DISABLE_JIT'] = '1'", "DISABLE_JIT", marks=on("torch")),
    ],
)
def test_without_a_working_numba_there_is_one_warning(setting_up, cause):
    program = """
import warnings
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    check()
    assert_close(keras_norm.ops.batch_norm(x), reference.batch_norm(x, [1] * 32, [0] * 32, (0, 1)))
print(*[w.message for w in caught if "keras_norm" in str(w.message)], sep="\\n")
"""
    (warning,) = run_python("-c", PREAMBLE.format(setting_up) + program).splitlines()
    assert cause in warning


def test_importing_the_package_afresh():
    program = """
import gc
check()
for name in [name for name in sys.modules if name.startswith("keras_norm")]:
    del sys.modules[name]
import keras_norm
gc.collect()
x = x[1:]
check()
assert_close(keras_norm.ops.batch_norm(x), reference.batch_norm(x, [1] * 32, [0] * 32, (0, 1)))
print(sys.modules["keras_norm.kernels.cpu.dispatch"].served().total())
"""
    assert not on_cpu() or run_python("-c", PREAMBLE.format("") + program).split() == ["3"]


@pytest.mark.backends("jax")
def test_a_read_only_installation_compiles_once_and_says_so(tmp_path):
    shutil.copytree(
        ROOT / "keras_norm", tmp_path / "keras_norm", ignore=shutil.ignore_patterns("__pycache__")
    )
    # Permissions do not stop root, but a file in the place of the folder does.
    (tmp_path / "keras_norm/kernels/cpu/__pycache__").touch()
    program = PREAMBLE.format("sys.stderr = sys.stdout") + "check(); print(keras_norm.__file__)"
    home = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "NUMBA_CACHE_DIR": ""}
    first, second = (run_python("-c", program, cwd=tmp_path, **home) for _ in range(2))
    assert str(tmp_path / "keras_norm") in first
    assert first.count("compiling") == 1
    assert str(tmp_path / "cache") in first
    assert "compiling" not in second


@pytest.mark.backends("torch")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="It names processors of that kind.")
@pytest.mark.slow
@pytest.mark.parametrize("features", ["+avx,+avx2,+fma,+f16c", "+sse2,+avx,+f16c"])
def test_processors_with_narrower_vectors(features, tmp_path):
    target = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features}
    environment = {"KERAS_BACKEND": "numpy", "NUMBA_CACHE_DIR": str(tmp_path), **target}
    run_python("-m", "pytest", "tests/kernels/test_layouts.py", **environment)


@pytest.mark.backends("numpy")
def test_more_threads_than_cores_and_several_callers():
    program = """
from concurrent.futures import ThreadPoolExecutor
from keras_norm.maths.operations import BatchNorm, Step
from tests.support import run_kernel
x = np.tile(x, (4, 1, 1))
def work(i):
    y, ones = np.empty_like(x), np.ones(32, "float32")
    step = Step(BatchNorm((0, 1), 1e-3), ("x", "gamma", "beta"))
    run_kernel(step, [x + i, ones, 0 * ones], [y, np.empty((4, 32), "float32")], threads=9)
    assert_close(y, reference.batch_norm(x + i, ones, 0 * ones, (0, 1)))
print(len(list(ThreadPoolExecutor(3).map(work, range(90)))))
"""
    assert run_python("-c", PREAMBLE.format("") + program).split() == ["90"]


@pytest.mark.backends("jax", "tensorflow")
def test_several_threads_make_the_first_call():
    program = """
from concurrent.futures import ThreadPoolExecutor
def work(rows):
    expected = reference.cross_map_norm(x[:rows], (2, 2), 1, 0.75, 1, [2])
    assert_close(keras_norm.ops.cross_map_norm(x[:rows], alpha=1), expected)
print(len(list(ThreadPoolExecutor(4).map(work, range(4, 8)))))
"""
    assert run_python("-c", PREAMBLE.format("") + program).split() == ["4"]

"""The cache of machine code, and the advice about huge pages."""

import ctypes
import mmap
import os
import sys
import uuid
from pathlib import Path

import llvmlite.binding
import numba
import numpy as np
import pytest

from keras_norm.kernels.cpu.runtime import compiler
from keras_norm.maths.operations import ScaleAndShift, Step
from tests.support import run_kernel

pytestmark = pytest.mark.backends("numpy")


@pytest.fixture
def compiles(tmp_path, monkeypatch, caplog):
    """A function that loads some code as a new process would, and says whether it compiled."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    name = uuid.uuid4().hex

    def load():
        built = []
        llvmlite.binding.add_symbol(compiler.symbol(f"{name}_triple"), 0)
        compiler._announce.cache_clear()
        caplog.clear()
        address = compiler.emitted(name, {"triple": lambda n: built.append(1) or n * 3})["triple"]
        assert ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(address)(14) == 42
        assert len(caplog.messages) == len(built)
        return bool(built)

    return load


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:70] + bytes([b[70] ^ 1]) + b[71:]],
    ids=["empty", "truncated", "one bit"],
)
def test_a_damaged_file_is_compiled_again_and_replaced(compiles, damage, tmp_path):
    assert [compiles(), compiles()] == [True, False]
    (file,) = tmp_path.rglob("*.o")
    file.write_bytes(damage(file.read_bytes()))
    assert [compiles(), compiles()] == [True, False]


def test_a_full_disk_leaves_no_file(compiles, tmp_path, monkeypatch):
    def write_half(path, content, write=Path.write_bytes):
        write(path, content[: len(content) // 2])
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_half)
    assert [compiles(), compiles()] == [True, True]
    assert not list(tmp_path.glob("*/*"))


def test_without_a_writable_folder_each_process_compiles(compiles, monkeypatch, caplog):
    monkeypatch.setattr(numba.config, "CACHE_DIR", os.devnull)
    assert [compiles(), compiles()] == [True, True]
    assert "No cache folder is writable" in caplog.text


def advised_ranges():
    for line in Path("/proc/self/smaps").read_text().splitlines():
        if not line.split()[0].endswith(":"):
            bounds = [int(bound, 16) for bound in line.split()[0].split("-")]
        elif line.startswith("VmFlags:") and "hg" in line.split():
            yield bounds


@pytest.mark.skipif(
    sys.platform != "linux" or not Path("/sys/kernel/mm/transparent_hugepage").exists(),
    reason="There are no huge pages.",
)
def test_huge_pages_are_advised_within_the_output_alone():
    memory = np.frombuffer(mmap.mmap(-1, 16 << 20, mmap.MAP_PRIVATE), "float32")
    start = (-memory.ctypes.data % (2 << 20) + (3 << 20)) // 4  # Half way through a huge page.
    y, one = memory[start : start + (1 << 20)], np.ones((), "f")

    run_kernel(Step(ScaleAndShift(False), ("x", "scale", "shift")), [y, one, one], [y])

    low, high, first = memory.ctypes.data, memory.ctypes.data + memory.nbytes, y.ctypes.data
    advised = [(a - first, b - first) for a, b in advised_ranges() if a < high and b > low]
    assert advised == [(1 << 20, 3 << 20)]

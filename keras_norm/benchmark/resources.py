"""Memory, from Linux's count of resident pages, and the cost of loading the kernels."""

import gc
import multiprocessing
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

from keras_norm.benchmark import contenders, frameworks, layers
from keras_norm.benchmark.cases import BATCH_NORM, CROSS_MAP, Case
from keras_norm.benchmark.timing import Row

_FIRST_CALLS = """
import time, keras, keras_norm
def seconds(rows):
    x = keras.ops.ones((rows, 64))
    start = time.perf_counter()
    keras.ops.convert_to_numpy(keras.ops.grad(keras_norm.ops.batch_norm)(x))
    return time.perf_counter() - start
seconds(2)
print(seconds(32768) - seconds(32769))
"""


def _resident(field: str) -> int:
    gc.collect()
    time.sleep(0.2)  # JAX frees in the background.
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) * 1024


def _memory() -> list[Row]:
    """In multiples of the input, which is large enough for freed tensors to leave the process."""
    rows = []
    for layer in (BATCH_NORM, CROSS_MAP):
        case = Case(layer, (64, 64, 64, 64), layer=layer, relu=layer == BATCH_NORM, eager=True)
        x, dy, _ = layers.tensors(case)
        size = replace(case, backward=False).bytes_moved / 2
        for name, subject in contenders.subjects(case, None).items():
            run = frameworks.prepare(
                subject, x, dy, backward=True, eager=frameworks.BACKEND == "torch"
            )
            run()
            frameworks.prepare(subject, x, dy, backward=True, eager=True)()
            before = _resident("VmRSS")
            Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
            run()
            peak = _resident("VmHWM") - before
            before = _resident("VmRSS")
            recorded = frameworks.record(subject, x)
            float(recorded[0][0, 0, 0, 0] > 0)  # Waits for it.
            kept = _resident("VmRSS") - before - size
            del recorded
            rows.append(
                {
                    "group": "memory",
                    "case": f"{layer}{' with ReLU' * case.relu}, {case}",
                    "contender": name,
                    "kept beside x and y": kept / size,
                    "peak beside x and dy": peak / size,
                }
            )
    return rows


def memory() -> list[Row]:
    """In a new process, because a heap that other suites have grown would hide the tensors."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_memory).result()


def start_up() -> Iterator[Row]:
    for _ in range(2):  # The first process fills the cache if need be.
        printed = subprocess.check_output([sys.executable, "-c", _FIRST_CALLS], text=True)
    yield {"group": "start-up", "case": "loading cached kernels", "seconds": float(printed)}

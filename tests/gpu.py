"""What `make gpu` runs: tests and timings on each backend that sees a GPU, then one table.

It fails if a test or a benchmark does, and not for a missed speed target. Logs and results go to
build/gpu.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import rich.console
import rich.table

RESULTS = Path("build/gpu")
TESTS = ["tests/backends/test_conformance.py", "tests/layers", "tests/ops/test_batch.py"]
TRITON_TESTS = ["tests/triton/test_values.py", "tests/triton/test_on_a_card.py"]
NETWORKS = "--suite sites models --networks ResNet50 EfficientNetB0 --batch 128 --torch-compile"
BENCHMARKS = {
    "float32": f"{NETWORKS} --dtype float32",
    "bfloat16": f"{NETWORKS} --dtype bfloat16",
    "cross-map": "--suite cross-map",
}
REHEARSAL = {"bfloat16": "--networks ResNet50 --batch 16 --pixels 32 --seconds 0 --dtype bfloat16"}
COLUMNS = ("backend", "run", "target", "ratio", "measured", "goal", "met", "worst")
_DEVICE = "import keras; x = keras.ops.zeros(()); print(getattr(x.device, 'platform', x.device))"


def run(backend, name, *arguments):
    """Whether Python succeeded with these arguments, and the last line that it printed."""
    print(f"{backend}: {name}", file=sys.stderr)
    environment = {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # Some tests start another process.
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "NVIDIA_TF32_OVERRIDE": "0",  # The tests' tolerances are those of float32.
        **os.environ,
        "KERAS_BACKEND": backend,
    }
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )
    (RESULTS / f"{backend}-{name}.log").write_text(done.stdout + done.stderr)
    return done.returncode == 0, (done.stdout or done.stderr or "\n").splitlines()[-1]


def checks(backend, rehearse):
    """The table's rows. Those of a run that failed have `failed`."""
    has_triton = backend == "torch" and importlib.util.find_spec("triton") and not rehearse
    tests = TESTS[:1] if rehearse else TESTS + TRITON_TESTS * bool(has_triton)
    passed, last = run(backend, "tests", "-m", "pytest", "-q", *tests)
    yield {"run": "tests", "target": last, "met": "yes" if passed else "NO", "failed": not passed}
    for name, options in (REHEARSAL if rehearse else BENCHMARKS).items():
        path = RESULTS / f"{backend}-{name}.json"
        if not run(backend, name, "-m", "keras_norm.benchmark", *options.split(), "--json", path)[
            0
        ]:
            yield {"run": name, "target": f"see {path.with_suffix('.log')}", "failed": True}
            continue
        results = json.loads(path.read_text())
        for line in results["targets"]:
            yield {**line, "run": f"{name} on {results['environment']['device']}"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    backends = ["torch", "jax", "tensorflow"]
    parser.add_argument("--backends", nargs="+", choices=backends, default=backends)
    parser.add_argument("--rehearse", action="store_true", help="a little of each, on any device")
    options = parser.parse_args()
    RESULTS.mkdir(parents=True, exist_ok=True)
    table, rows = rich.table.Table(*COLUMNS), []
    for backend in filter(importlib.util.find_spec, options.backends):
        starts, device = run(backend, "device", "-c", _DEVICE)
        if starts and (options.rehearse or "cuda" in device or "gpu" in device.lower()):
            rows += [{"backend": backend, **row} for row in checks(backend, options.rehearse)]
    if not rows:
        sys.exit(f"No framework sees a GPU from {sys.executable}. See {RESULTS}/*-device.log.")
    for row in rows:
        cells = [row.get(column, "") for column in COLUMNS]
        table.add_row(*[f"{cell:.2f}" if isinstance(cell, float) else cell for cell in cells])
    rich.console.Console(width=200, markup=False).print(table)
    sys.exit(any(row.get("failed") for row in rows))


if __name__ == "__main__":
    main()

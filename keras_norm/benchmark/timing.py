"""Checks that contenders agree, and times them side by side."""

import random
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from keras import ops

Row = dict[str, Any]
_FEWEST_ROUNDS, _MOST_ROUNDS = 7, 300


class Contest(NamedTuple):
    """`runs` are timed against the first of them, which is ours.

    Attributes:
        facts: For the summary. Each row gets them, and no table shows them.
        undo: What must follow each run, by the run's name. It is not timed.
        steps: How many steps a run takes, by its name, if more than one.
    """

    group: str
    case: str
    runs: Mapping[str, Callable[[], Any]]
    bytes_moved: int | None = None
    operations: int | None = None
    facts: Mapping[str, Any] = {}
    undo: Mapping[str, Callable[[], Any]] = {}
    steps: Mapping[str, int] = {}


def check_agreement(name: str, actual: Any, expected: Any, tolerance: float) -> None:
    """By the norm of the difference, since rounding moves single values across a ReLU's kink."""
    actual, expected = (ops.stop_gradient(ops.cast(t, "float32")) for t in (actual, expected))
    error = float(ops.sum(ops.square(actual - expected)) / ops.sum(ops.square(expected))) ** 0.5
    if not error <= tolerance:
        raise AssertionError(f"{name} disagrees: relative error {error:.1e}, above {tolerance}")


def _kernel_calls() -> int:
    """Without importing the CPU kernels, which need Numba."""
    dispatch = sys.modules.get("keras_norm.kernels.cpu.dispatch")
    return 0 if dispatch is None else dispatch.served().total()


def _page_faults() -> int:
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def measure(contest: Contest, seconds: float) -> list[Row]:
    """Medians of rounds in shuffled order, for about `seconds` to each contender."""

    faults: dict[str, list[int]] = {name: [] for name in contest.runs}

    def timed(name: str) -> float:
        earlier, start = _page_faults(), time.perf_counter()
        results = contest.runs[name]()
        elapsed = time.perf_counter() - start
        del results  # Only now: a free may make the allocator return what others have used.
        faults[name].append(_page_faults() - earlier)
        contest.undo.get(name, lambda: None)()
        return elapsed / contest.steps.get(name, 1)

    paths = {}
    for name in contest.runs:  # This round is also the warm-up.
        before = _kernel_calls()
        timed(name)
        paths[name] = "CPU kernel" if _kernel_calls() > before else "other"
    times: dict[str, list[float]] = {name: [] for name in contest.runs}
    order, deadline = list(contest.runs), time.perf_counter() + seconds * len(times)
    for completed in range(_MOST_ROUNDS):
        if completed >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        random.shuffle(order)
        for name in order:
            times[name].append(timed(name))
    quartiles = {name: np.percentile(samples, (25, 50, 75)) for name, samples in times.items()}
    ours = next(iter(quartiles.values()))[1]
    return [
        {
            "group": contest.group,
            "case": contest.case,
            "contender": name,
            "path": paths[name],
            "ms": median * 1e3,
            "spread %": (high - low) / median * 100,
            "ratio": median / ours,
            "page faults": int(np.median(faults[name])),
            "GB/s": contest.bytes_moved and contest.bytes_moved / median / 1e9,
            "GFLOP/s": contest.operations and contest.operations / median / 1e9,
            "facts": contest.facts,
        }
        for name, (low, median, high) in quartiles.items()
    ]

"""Times keras_norm against its peers on the backend that KERAS_BACKEND names."""

import argparse
import functools
import json
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import rich
import rich.console
import rich.progress

from keras_norm.benchmark import cases, frameworks, layers, models, report, resources, timing

_MEASUREMENTS: dict[str, Callable[[], Iterable[timing.Row]]] = {
    "memory": resources.memory,
    "start-up": resources.start_up,
}
_SUITES = [*cases.SUITES, *models.SUITES, *_MEASUREMENTS]


def _rows(suite: str, options: argparse.Namespace) -> list[timing.Row]:
    if suite in _MEASUREMENTS:
        return list(_MEASUREMENTS[suite]())
    if suite in models.SUITES:
        makers = list(models.SUITES[suite]())
    else:
        rng = None if options.seed is None else np.random.default_rng(options.seed)
        makers = [functools.partial(layers.contest, case) for case in cases.SUITES[suite](rng)]
    progress = rich.progress.track(
        makers, suite, auto_refresh=False, console=rich.console.Console(stderr=True)
    )
    return [row for make in progress for row in timing.measure(make(), options.seconds)]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m keras_norm.benchmark", description=__doc__)
    parser.add_argument(
        "--suite", nargs="+", choices=[*_SUITES, "all"], default=["training", "stack"]
    )
    parser.add_argument(
        "--random-shapes",
        dest="seed",
        nargs="?",
        type=int,
        const=int(np.random.default_rng().integers(10**6)),
        help="draw the shapes of training, inference and options, from SEED or a fresh one",
    )
    parser.add_argument("--seconds", type=float, default=0.3, help="to each contender of a case")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    options = parser.parse_args(arguments)
    if frameworks.BACKEND not in ("jax", "tensorflow", "torch"):
        parser.error(f"set KERAS_BACKEND to jax, tensorflow or torch, not {frameworks.BACKEND}")

    environment, suites = {**report.environment(), "seed": options.seed}, {}
    print(", ".join(f"{name}: {value}" for name, value in environment.items()))
    console = rich.console.Console(width=max(rich.get_console().width, 150))
    for suite in _SUITES if "all" in options.suite else options.suite:
        rows = suites[suite] = _rows(suite, options)
        console.print(report.table(suite, rows))
        if suite in cases.SUITES:
            console.print(report.table("The contender's time over ours", report.summarize(rows)))
        if options.json:
            options.json.write_text(
                json.dumps({"environment": environment, "suites": suites}, indent=1)
            )


if __name__ == "__main__":
    main()

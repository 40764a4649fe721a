"""Times keras_norm against its peers on the backend that KERAS_BACKEND names."""

import argparse
import functools
import json
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import rich.console
import rich.progress

from keras_norm.benchmark import (
    cases,
    frameworks,
    layers,
    models,
    networks,
    report,
    resources,
    targets,
    timing,
)

_MEASUREMENTS: dict[str, Callable[[argparse.Namespace], Iterable[timing.Row]]] = {
    "memory": resources.memory,
    "model-memory": resources.model_memory,
    "start-up": resources.start_up,
}
_CONTESTS = {"sites": networks.contests, **models.SUITES}
_SUITES = [*_CONTESTS, *cases.SUITES, *_MEASUREMENTS]


def _rows(suite: str, options: argparse.Namespace) -> list[timing.Row]:
    if suite in _MEASUREMENTS:
        return list(_MEASUREMENTS[suite](options))
    if suite in _CONTESTS:
        makers = list(_CONTESTS[suite](options))
    else:
        rng = None if options.seed is None else np.random.default_rng(options.seed)
        contest = functools.partial(layers.contest, torch_compile=options.torch_compile)
        makers = [functools.partial(contest, case) for case in cases.SUITES[suite](rng)]
    seconds = (0.04 if suite == "sites" else 0.3) if options.seconds is None else options.seconds
    progress = rich.progress.track(
        makers, suite, auto_refresh=False, console=rich.console.Console(stderr=True)
    )
    return [row for make in progress for row in timing.measure(make(), seconds)]


def _positive(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a positive integer, not {text}")
    return int(text)


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m keras_norm.benchmark", description=__doc__)
    add = parser.add_argument
    add("--suite", nargs="+", choices=[*_SUITES, "all"], default=["sites"])
    add("--networks", nargs="+", choices=networks.NAMES, default=networks.NAMES)
    add("--batch", type=_positive, help="of the networks: 32 for sites, 8 for models and predict")
    add("--pixels", type=_positive, default=128, help="the side of their images, 32 or more")
    add(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        default="float32",
        help="of the networks",
    )
    add("--features", nargs="+", choices=["last", "first"], default=["last"], help="of sites")
    add("--torch-compile", action="store_true", help="add that peer: seconds for each case")
    add(
        "--random-shapes",
        dest="seed",
        nargs="?",
        type=int,
        const=int(np.random.default_rng().integers(10**6)),
        help="draw those of training, cross-map, inference and options, from SEED or a fresh one",
    )
    add("--seconds", type=float, help="to each contender of a case: 0.04 for sites, otherwise 0.3")
    add("--details", action="store_true", help="also print each site, as other suites print cases")
    add("--json", type=Path, help="also write the results to this file")
    options = parser.parse_args(arguments)
    if frameworks.BACKEND not in ("jax", "tensorflow", "torch"):
        parser.error(f"set KERAS_BACKEND to jax, tensorflow or torch, not {frameworks.BACKEND}")
    options.networks, options.features = map(dict.fromkeys, (options.networks, options.features))
    options.policy = options.dtype if options.dtype == "float32" else f"mixed_{options.dtype}"
    return options


def main(arguments: list[str] | None = None) -> None:
    options = _parse(arguments)
    environment = {**report.environment(), "seed": options.seed}
    suites: dict[str, list[timing.Row]] = {}
    print(", ".join(f"{name}: {value}" for name, value in environment.items()))
    for suite in _SUITES if "all" in options.suite else options.suite:
        rows = suites[suite] = _rows(suite, options)
        if suite != "sites" or options.details:
            report.show(suite, rows)
        if suite in cases.SUITES:
            report.show("The contender's time over ours", report.summarize(rows))
        lines = list(targets.summary(suites, frameworks.BACKEND, frameworks.on_cpu()))
        if options.json:
            results = {"environment": environment, "targets": lines, "suites": suites}
            options.json.write_text(json.dumps(results, indent=1))
    if lines:
        report.show("Targets", lines)


if __name__ == "__main__":
    main()

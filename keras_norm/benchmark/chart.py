"""Draws the `training` suite of saved results: `python -m keras_norm.benchmark.chart`."""

import argparse
import json
from pathlib import Path

from matplotlib import pyplot

from keras_norm.benchmark.layers import FLOOR
from keras_norm.benchmark.report import summarize


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="files written with --json")
    parser.add_argument("--output", default="speed.png")
    options = parser.parse_args(arguments)
    runs = [json.loads(path.read_text()) for path in options.results]
    tables = [
        [r for r in summarize(run["suites"]["training"]) if FLOOR not in r["contender"]]
        for run in runs
    ]
    heights = [len(rows) for rows in tables]
    figure, panels = pyplot.subplots(
        len(runs),
        figsize=(9, 1.5 + 0.3 * sum(heights)),
        height_ratios=heights,
        sharex=True,
        squeeze=False,
        layout="constrained",
    )
    for (panel,), run, rows in zip(panels, runs, tables, strict=True):
        labels = [f"{row['group']}: {row['contender']}" for row in rows]
        panel.hlines(
            labels, [r["lowest"] for r in rows], [r["highest"] for r in rows], color="silver", lw=4
        )
        panel.plot([row["geometric mean"] for row in rows], labels, "o")
        panel.axvline(1, color="black", lw=1)
        panel.axvline(2, color="black", lw=1, ls=":")
        panel.set(title=run["environment"]["backend"], xscale="log", ylim=(len(rows) - 0.5, -0.5))
    ticks = [0.5, 1, 2, 5, 10, 20, 50]
    panel.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    panel.set_xlabel("The peer's time over ours: geometric mean, and range over shapes")
    figure.savefig(options.output, dpi=100)


if __name__ == "__main__":
    main()

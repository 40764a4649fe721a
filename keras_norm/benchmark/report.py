"""Summaries and tables."""

import collections
import os
import platform
import statistics
import sys
from collections.abc import Iterable
from typing import Any

import keras
import rich.box
import rich.console
import rich.table

from keras_norm.benchmark.timing import Row


def environment() -> dict[str, Any]:
    backend = keras.backend.backend()
    device = keras.ops.zeros(()).device
    if backend == "torch" and device.type == "cuda":
        device = sys.modules["torch"].cuda.get_device_name(device)
    return {
        "backend": backend,
        "device": str(getattr(device, "device_kind", device)),
        "machine": f"{platform.machine()}, {os.cpu_count()} cores",
        **{name: sys.modules[name].__version__ for name in ("keras", backend)},
    }


def summarize(rows: Iterable[Row]) -> list[Row]:
    """For each group and peer, its time over ours."""
    ratios = collections.defaultdict(list)
    ours: dict[str, str] = {}
    for row in rows:
        if "ratio" in row and ours.setdefault(row["group"], row["contender"]) != row["contender"]:
            ratios[row["group"], row["contender"]].append(row["ratio"])
    return [
        {
            "group": group,
            "contender": contender,
            "geometric mean": statistics.geometric_mean(values),
            "lowest": min(values),
            "highest": max(values),
        }
        for (group, contender), values in ratios.items()
    ]


def show(title: str, rows: list[Row]) -> None:
    """Print a table. A leading cell that repeats the one above it is left blank."""
    keys = dict.fromkeys(key for row in sorted(rows, key=len, reverse=True) for key in row)
    columns = [k for k in keys if k != "facts" and any(row.get(k) is not None for row in rows)]
    result = rich.table.Table(title=title, box=rich.box.SIMPLE_HEAD)
    for column in columns:
        numeric = not any(isinstance(row.get(column), str) for row in rows)
        result.add_column(column, justify="right" if numeric else "left", overflow="fold")
    for above, row in zip([{}, *rows], rows, strict=False):
        cells = [
            f"{v:.2f}" if isinstance(v, float) else str(v or "") for v in map(row.get, columns)
        ]
        for i, column in enumerate(columns):
            if column not in ("group", "case", "target") or row.get(column) != above.get(column):
                break
            cells[i] = ""
        result.add_row(*cells)
    rich.console.Console(width=max(rich.get_console().width, 200), markup=False).print(result)

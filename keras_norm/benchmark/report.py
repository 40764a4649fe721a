"""Summaries and tables."""

import collections
import importlib.metadata
import os
import platform
import statistics
from collections.abc import Iterable
from typing import Any

import keras
import rich.box
import rich.table

from keras_norm.benchmark.timing import Row


def environment() -> dict[str, Any]:
    backend = keras.backend.backend()
    tensor = keras.ops.zeros(())
    return {
        "backend": backend,
        "device": str(getattr(tensor.device, "device_kind", tensor.device)),
        "machine": f"{platform.machine()}, {os.cpu_count()} cores",
        **{name: importlib.metadata.version(name) for name in ("keras", backend)},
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


def table(title: str, rows: list[Row]) -> rich.table.Table:
    """A leading cell that repeats the one above it is left blank."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    result = rich.table.Table(title=title, box=rich.box.SIMPLE_HEAD)
    for column in columns:
        numeric = not any(isinstance(row.get(column), str) for row in rows)
        result.add_column(column, justify="right" if numeric else "left", overflow="fold")
    for above, row in zip([{}, *rows], rows, strict=False):
        cells = [f"{v:.2f}" if isinstance(v, float) else v or "" for v in map(row.get, columns)]
        for i, column in enumerate(("group", "case")):
            if column not in row or row[column] != above.get(column):
                break
            cells[i] = ""
        result.add_row(*cells)
    return result

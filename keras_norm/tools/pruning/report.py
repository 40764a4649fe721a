"""What `prune` prints."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import keras
import numpy as np

from keras_norm.tools.pruning.selection import multiply_adds
from keras_norm.tools.pruning.tracing import NOMINAL_SIZE, Trace
from keras_norm.tools.tables import table

_MOST_NAMES = 4


def _groups(trace: Trace, roots: np.ndarray, kept: np.ndarray) -> Iterator[tuple[object, ...]]:
    """A row for the channels that have the same norms, and stay for the same reason."""
    paths, reasons = trace.rewriter.paths, trace.why_kept(roots)
    norms_of: dict[int, dict[keras.Layer, int]] = defaultdict(dict)
    for norm, ids in trace.norms.items():
        for root, count in Counter(roots[ids].tolist()).items():
            norms_of[root][norm] = count
    widths: dict[tuple[tuple[keras.Layer, ...], str], list[int]] = defaultdict(lambda: [0, 0])
    for root, counts in norms_of.items():
        row, count = widths[tuple(counts), reasons[root]], next(iter(counts.values()))
        row[0] += count
        row[1] += count * int(kept[root])
    for (norms, why), (before, after) in widths.items():
        names = ", ".join(paths[norm] for norm in norms[:_MOST_NAMES])
        more = len(norms) - _MOST_NAMES
        yield f"{names} and {more} more" if more > 0 else names, before, after, why
    for norm, why in trace.unreached.items():
        if norm not in trace.norms and norm.built:
            width = np.prod(norm.moving_mean.shape, dtype=int)
            yield paths[norm], width, width, why


def _change(label: str, before: float, after: float) -> str:
    fewer = f" ({1 - after / before:.1%} fewer)" if before else ""
    return f"{label}: {before:,.0f} -> {after:,.0f}{fewer}"


def describe(trace: Trace, roots: np.ndarray, kept: np.ndarray, pruned: keras.Model) -> str:
    costs = [multiply_adds(trace, mask) for mask in (np.ones_like(kept), kept)]
    label = f"Multiply-adds, with {NOMINAL_SIZE} for open sizes" if trace.is_nominal else None
    return "\n".join(
        [
            table(("norms", "before", "after", "kept because"), _groups(trace, roots, kept)),
            _change("Parameters", trace.rewriter.model.count_params(), pruned.count_params()),
            _change(label or "Multiply-adds", *costs),
        ]
    )

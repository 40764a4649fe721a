"""`prune`."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

import keras
import numpy as np
from numpy.typing import ArrayLike

from keras_norm import arguments
from keras_norm.models.layers import NORMS, chosen
from keras_norm.tools.pruning import building, report, requests, scores, selection
from keras_norm.tools.pruning.channels import components
from keras_norm.tools.pruning.tracing import Trace
from keras_norm.tools.rewriter import Rewriter


def _out_of_reach(trace: Trace, roots: np.ndarray, amount: float, most: float) -> ValueError:
    reasons = trace.why_kept(roots)
    counts = Counter(why for ids in trace.norms.values() for why in reasons[ids] if why)
    counts.update(trace.unreached.values())
    detail = "Only channels of batch norms can go, in steps of `multiple_of`, and no layer's last"
    if counts:
        detail += ". Some stay because " + "; or ".join(why for why, _ in counts.most_common(3))
    limit = math.floor(most * 1000) / 1000
    return ValueError(
        f"Argument `amount` can be at most {limit:g} for this model. {detail}. "
        f"Received: amount={amount}"
    )


def _by_amount(
    trace: Trace,
    roots: np.ndarray,
    amount: float,
    importance: Mapping[str, ArrayLike] | None,
    multiple_of: int,
) -> np.ndarray:
    """A mask of the channels to keep."""
    if importance is None:
        ranking, scored = scores.default(trace, roots), list(trace.norms)
    else:
        by_norm = requests.importance(trace, importance)
        ranking, scored = scores.given(trace, by_norm), [n for n in by_norm if n in trace.norms]
    unscored = np.ones(trace.size, bool)
    for norm in scored:
        unscored[roots[trace.norms[norm]]] = False
    trace.keep(np.flatnonzero(unscored[roots]), "`importance` has no scores for them")
    kept = selection.select(trace, roots, ranking, amount, multiple_of)
    before, after = (selection.multiply_adds(trace, mask) for mask in (np.ones_like(kept), kept))
    reached = 1 - after / before if before else 0
    if reached < amount - 1e-9:
        raise _out_of_reach(trace, roots, amount, reached)
    for product in trace.products.values():
        product.carries_means = True
    return kept


def prune(
    model: keras.Model,
    amount: float | None = None,
    *,
    importance: Mapping[str, ArrayLike] | None = None,
    channels: Mapping[str, Iterable[int]] | None = None,
    layers: str | keras.Layer | Iterable[str | keras.Layer] | None = None,
    multiple_of: int = 8,
    verbose: bool = True,
) -> keras.Model:
    """A copy of `model` without some channels of its batch norms, in every layer that holds them.

    Channels that are tied, as by a residual sum, go together. Those that reach a layer which mixes
    them, or one that is not known, stay. Removing channels whose gamma and beta are zero in all
    their norms changes no output. After removing others, recalibrate and fine-tune the copy.

    Args:
        model: A built Functional or Sequential model. It is not changed.
        amount: The least share of the multiply-adds to remove, from 0 to below 1.
        importance: For `amount`, a score for each channel by the norm's name, such as
            `fisher.estimate(...).saliency()`. Low scores go first. The default needs no data.
        channels: In place of `amount`, the indices to remove, by the norm's name.
        layers: The norms that may lose channels, or the nested models that hold them, as layers or
            names. By default, all.
        multiple_of: Under `amount`, a width that is a multiple of this stays one.
        verbose: Whether to print the widths, parameters and multiply-adds before and after, and
            why channels had to stay.

    Returns:
        A new, uncompiled model with the same layers, inputs and outputs. It shares no weights with
        `model`.

    Example:

    >>> norm = keras.layers.BatchNormalization(name="bn")
    >>> dense = [keras.layers.Dense(32), norm, keras.layers.ReLU(), keras.layers.Dense(2)]
    >>> model = keras.Sequential([keras.Input((4,)), *dense])
    >>> prune(model, 0.5, verbose=False).get_layer("bn").output.shape
    (None, 16)
    """
    if (amount is None) == (channels is None):
        raise ValueError(
            "`prune` takes exactly one of `amount` and `channels`. "
            f"Received: amount={amount!r}, channels={channels!r}"
        )
    if amount is not None:
        requirement = "a share of the multiply-adds, from 0 to below 1"
        amount = arguments.number("amount", amount, requirement, lambda v: 0 <= v < 1)
    elif importance is not None:
        raise arguments.invalid(
            "importance", importance, "None when `channels` says what to remove"
        )
    multiple_of = arguments.positive_integer("multiple_of", multiple_of)
    verbose = arguments.flag("verbose", verbose)
    rewriter = Rewriter(model, "prune")
    allowed = set(chosen(model, layers, (k for k in rewriter.paths if isinstance(k, NORMS))))
    trace = Trace(rewriter)
    for norm, ids in trace.norms.items():
        if norm not in allowed:
            trace.keep(ids, f"'{rewriter.paths[norm]}' is not in `layers`")
    roots = components(trace.size, trace.ties)
    if amount is None:
        kept = requests.channels(trace, roots, channels)
    else:
        kept = _by_amount(trace, roots, amount, importance, multiple_of)
    pruned = building.build(trace, kept)
    if verbose:
        print(report.describe(trace, roots, kept, pruned))
    return pruned

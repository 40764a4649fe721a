"""Reads the arguments `importance` and `channels`, and checks that a list of channels can go."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_norm import arguments
from keras_norm.models.layers import NORMS, wide
from keras_norm.tools.pruning.scaling import gamma_and_beta
from keras_norm.tools.pruning.tracing import Trace


def _by_norm(
    trace: Trace, name: str, mapping: Any, skips_others: bool
) -> Iterator[tuple[keras.Layer, str, Any]]:
    """The entries of an argument whose keys are norms, their names or their paths."""
    if not isinstance(mapping, Mapping):
        raise arguments.invalid(name, mapping, "a dict whose keys are the names of norms")
    paths, known = trace.rewriter.paths, defaultdict(list)
    for layer, path in paths.items():
        for key in {layer, path, layer.name}:
            known[key].append(layer)
    for key, value in mapping.items():
        norms = [layer for layer in known[key] if isinstance(layer, NORMS)]
        norms = [norm for norm in norms if paths[norm] == key] or norms
        if len(norms) == 1:
            yield norms[0], f"{name}[{paths[norms[0]]!r}]", value
        elif norms or not (skips_others and known[key]):
            names = [paths[layer] for layer in norms or paths if isinstance(layer, NORMS)]
            raise arguments.invalid(name, key, f"a dict whose keys are among {names}")


def importance(trace: Trace, mapping: Any) -> dict[keras.Layer, np.ndarray]:
    """The scores of each norm. Those of other layers, which a saliency has too, are left out."""
    found = {}
    for norm, name, value in _by_norm(trace, "importance", mapping, skips_others=True):
        shape = tuple(norm.moving_mean.shape)
        try:
            scores = wide(value) if ops.is_tensor(value) else np.array(value, np.float64)
        except (TypeError, ValueError):
            scores = np.array(np.nan)
        if scores.shape != shape or not np.isfinite(scores).all():
            raise arguments.invalid(name, value, f"finite numbers in the shape {shape}")
        found[norm] = scores
    return found


def _indices(name: str, value: Any, width: int) -> np.ndarray:
    plain = arguments.unwrap(ops.convert_to_numpy(value) if ops.is_tensor(value) else value)
    is_list = isinstance(plain, (list, tuple, set, frozenset, range))
    indices = list(map(arguments.unwrap, plain if is_list else [plain]))
    if not all(arguments.is_integer(index) and -width <= index < width for index in indices):
        raise arguments.invalid(name, value, f"indices of the norm's {width} channels")
    return np.unique(np.array(indices, int) % width)


def _refuse(problem: str) -> ValueError:
    return ValueError(f"Argument `channels` cannot be met: {problem}.")


def _check_widths(trace: Trace, kept: np.ndarray) -> None:
    paths = trace.rewriter.paths
    for layer, ids in trace.outputs.items():
        if not kept[ids].any():
            raise _refuse(f"it would empty '{paths[layer]}'. At most {len(ids) - 1} can go")
    for (layer, side), rows in trace.balanced.items():
        if len(set(lost := (~kept[rows]).sum(1).tolist())) > 1:
            raise _refuse(
                f"the groups of '{paths[layer]}' would lose {lost} {side}. Remove the same number "
                f"from each run of {rows.shape[1]} channels"
            )


def _check_exact(trace: Trace, roots: np.ndarray, kept: np.ndarray) -> None:
    """Channels whose gamma and beta are zero in all their norms must go without any effect."""
    is_live = np.zeros(trace.size, bool)
    for norm, ids in trace.norms.items():
        is_live[roots[ids[np.any(gamma_and_beta(norm), axis=0)]]] = True
    for product in trace.products.values():
        ids = product.reads[0].ids[~product.is_replaceable()]
        wrong = roots[ids[~kept[ids] & ~is_live[roots[ids]]]]
        if wrong.size:
            norm, ids = next(item for item in trace.norms.items() if wrong[0] in roots[item[1]])
            raise _refuse(
                f"the channels {np.flatnonzero(np.isin(roots[ids], wrong)).tolist()} of "
                f"'{trace.rewriter.paths[norm]}' have a gamma and beta of zero, but what they "
                f"bring to '{product.name}' is no constant that its bias could add, because of "
                "padding, a shared layer or another branch. Leave them out, or accept a change of "
                "the outputs by using `amount`, with their `importance` lowest"
            )


def channels(trace: Trace, roots: np.ndarray, mapping: Any) -> np.ndarray:
    """A mask of the channels that are kept when those in `mapping` go, and all tied to them."""
    kept, reasons = np.ones(trace.size, bool), trace.why_kept(roots)
    for norm, name, value in _by_norm(trace, "channels", mapping, skips_others=False):
        path, width = trace.rewriter.paths[norm], np.prod(norm.moving_mean.shape, dtype=int)
        if not (indices := _indices(name, value, width)).size:
            continue
        if norm not in trace.norms:
            raise _refuse(f"no channel of '{path}' can go, because {trace.unreached[norm]}")
        ids = trace.norms[norm]
        if why := next(filter(None, reasons[ids[indices]]), None):
            free = np.flatnonzero(reasons[ids] == "").tolist()
            remedy = f"Those that can go are {free}" if free else "None of its channels can go"
            raise _refuse(f"channels of '{path}' must stay, because {why}. {remedy}")
        tied = np.flatnonzero(np.isin(roots[ids], roots[ids[indices]]))
        if len(tied) > len(indices):
            raise _refuse(f"'{path}' has channels that are tied. Remove all of {tied.tolist()}")
        kept[roots[ids[indices]]] = False
    kept = kept[roots]
    _check_widths(trace, kept)
    _check_exact(trace, roots, kept)
    return kept

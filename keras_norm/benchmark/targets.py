"""One line for each speed and memory target that a run has measured."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from keras_norm.benchmark.cases import BATCH_NORM, FUNCTIONAL
from keras_norm.benchmark.contenders import APART, OURS, STOCK, TRITON
from keras_norm.benchmark.layers import COPIES, FLOOR, FLOOR_IN_A_LAYER, KERNELS
from keras_norm.benchmark.models import BARE
from keras_norm.benchmark.resources import COLD
from keras_norm.benchmark.timing import Row

PAGE_FAULT_BYTES = 25e6  # From this size, faults on fresh outputs can change a time threefold.
_MS_FOR_A_FAULT = 1e-3  # Roughly. A smaller case is set apart once faults are a tenth of its time.
_STOCK_XLA, _COMPILED = f"{STOCK}, XLA", "torch.nn, torch.compile"
_PEERS = (STOCK, "Flax", _STOCK_XLA, "torch.nn", _COMPILED)
_CROSS_MAP_PEERS = ("reduce_window", "tf.nn.lrn", "local_response_norm")


class Pair(NamedTuple):
    """Two contenders on one case, which counts `weight` times."""

    case: str
    numerator: float
    denominator: float
    weight: int
    faults_decide: bool

    @property
    def ratio(self) -> float:
        return self.numerator / self.denominator


def _faults_decide(*rows: Row) -> bool:
    return any(
        row["facts"].get("bytes", 0) >= PAGE_FAULT_BYTES
        or row["page faults"] * _MS_FOR_A_FAULT > row["ms"] / 10
        for row in rows
    )


def _pairs(
    rows: Iterable[Row], top: str, bottom: str, weight: Callable[[Any], int] = lambda _: 1
) -> list[Pair]:
    """`weight` takes the facts of a case, and leaves it out by giving 0."""
    cases: dict[tuple[str, str], dict[str, Row]] = defaultdict(dict)
    for row in rows:
        cases[row["group"], row["case"]][row["contender"]] = row
    return [
        Pair(
            case,
            found[top]["ms"],
            found[bottom]["ms"],
            count,
            _faults_decide(found[top], found[bottom]),
        )
        for (_, case), found in cases.items()
        if top in found and bottom in found and (count := weight(found[top]["facts"]))
    ]


def _total(pairs: list[Pair]) -> float:
    return sum(p.numerator * p.weight for p in pairs) / sum(p.denominator * p.weight for p in pairs)


def _mean(pairs: list[Pair]) -> float:
    return statistics.geometric_mean([p.ratio for p in pairs for _ in range(p.weight)])


def _verdict(target: str, ratio: str, values: list[float], goal: float | None, most: bool) -> Row:
    line = {"target": target, "ratio": ratio, "measured": values[0]}
    if goal is None:
        return line
    met = max(values) <= goal if most else min(values) >= goal
    return {**line, "goal": f"{'<=' if most else '>='} {goal:g}", "met": "yes" if met else "NO"}


def _line(
    target: str,
    rows: Iterable[Row],
    contenders: tuple[str, str],
    goal: float | None,
    weight: Callable[[Any], int] = lambda _: 1,
    combine: Callable[[list[Pair]], float] | None = None,
    most: bool = False,
) -> Iterator[Row]:
    """The first contender's time over the second's, in the worst case unless `combine` says.

    A goal is met only if it is also met without the cases that page faults decide.
    """
    if not (pairs := _pairs(rows, *contenders, weight)):
        return

    def worst(pairs: list[Pair]) -> Pair:
        return (max if most else min)(pairs, key=lambda pair: pair.ratio)

    whole, small, large = (
        (combine(part) if combine else worst(part).ratio) if part else None
        for part in (
            pairs,
            [pair for pair in pairs if not pair.faults_decide],
            [pair for pair in pairs if pair.faults_decide],
        )
    )
    values = [value for value in (whole, small) if value is not None]
    is_our_total = combine is _total and contenders[1] != FLOOR
    yield {
        **_verdict(target, " / ".join(contenders), values, goal, most),
        "few faults": small if large else None,
        "many faults": large,
        "our ms": sum(p.denominator * p.weight for p in pairs) if is_our_total else None,
        "worst": f"{worst(pairs).ratio:.2f} at {worst(pairs).case}",
    }


def _sites(rows: list[Row], backend: str, on_cpu: bool) -> Iterator[Row]:
    duels = [*itertools.product(_PEERS, (OURS, TRITON)), (_STOCK_XLA, f"{OURS}, XLA")]
    goals: dict[str, float] = {**dict.fromkeys(_PEERS, 2), _COMPILED: 1.5}
    if not on_cpu:
        goals = {STOCK: 4, "torch.nn": 1.5, _COMPILED: 1} if backend == "torch" else {STOCK: 1}
    bounds = [(name, FLOOR) for name in (OURS, _STOCK_XLA, "torch.nn", STOCK)]  # What is to gain.
    for network in dict.fromkeys(name for row in rows for name in row["facts"]["sites"]):
        for duel in (*duels, *bounds):
            count = lambda facts, network=network: facts["sites"].get(network, 0)  # noqa: E731
            goal = None if duel in bounds else goals.get(duel[0])
            yield from _line(f"{network}, all sites", rows, duel, goal, count, _total)

    def norms_from(elements: float) -> Callable[[Any], int]:
        return lambda facts: sum(facts["norms"].values()) * (facts["elements"] >= elements)

    if not on_cpu:
        yield from _line("plain, from 10M", rows, (COPIES, KERNELS), 0.8, norms_from(1e7))
        for duel in (*duels, (STOCK, APART)):
            yield from _line("any site", rows, duel, None)
        return
    eager_duels = [duel for duel in duels if duel[0] != _COMPILED]
    for duel in (*eager_duels, *bounds):
        goal = None if duel in bounds else 2 if backend == "jax" else 1.3
        yield from _line("plain, geometric mean", rows, duel, goal, norms_from(0), _mean)
    for duel in eager_duels:
        yield from _line("any site from 100K", rows, duel, 1, lambda f: f["elements"] >= 1e5)
    for duel in [(STOCK, APART), (_STOCK_XLA, f"{APART}, XLA")]:
        yield from _line("any site, unfused", rows, duel, 1)
    alone = KERNELS if backend == "torch" else OURS  # Elsewhere the floor has the same overhead.
    for duel in dict.fromkeys([(alone, FLOOR), (OURS, FLOOR), (OURS, FLOOR_IN_A_LAYER)]):
        most = 1.7 if duel == (alone, FLOOR) else None
        yield from _line("plain, from 1M", rows, duel, most, norms_from(1e6), most=True)


def _by_group(rows: list[Row], column: str) -> Iterable[tuple[str, dict[str, float]]]:
    for group, found in itertools.groupby(rows, lambda row: row["group"]):
        yield group, {row["contender"]: row[column] for row in found}


def summary(suites: Mapping[str, list[Row]], backend: str, on_cpu: bool) -> Iterator[Row]:
    """A GPU has its own goals."""
    rows = defaultdict(list, suites)
    for features in ("last", "first"):
        sites = [row for row in rows["sites"] if row["facts"]["features"] == features]
        for line in _sites(sites, backend, on_cpu):
            yield {**line, "target": line["target"] + ", features first" * (features == "first")}
    goal = 8 if backend == "torch" and not on_cpu else None
    for duel in itertools.product(_CROSS_MAP_PEERS, (OURS, TRITON)):
        yield from _line("cross-map, geometric mean", rows["cross-map"], duel, goal, combine=_mean)
    yield from _line("fixed cost", rows["fixed-cost"], (OURS, FUNCTIONAL), 1.2, most=True)
    for suite, group in (("inference", "inference"), ("interfaces", "predict, jit_compile=True")):
        chosen = [row for row in rows[suite] if row["group"] == f"{BATCH_NORM}, {group}"]
        for duel in [(STOCK, OURS), (_STOCK_XLA, f"{OURS}, XLA")]:
            yield from _line(group, chosen, duel, 0.95)
    for group, ms in _by_group(rows["models"], "ms"):
        for ours in filter(ms.__contains__, (OURS, TRITON, APART, FLOOR)):
            least = 0.75 if ours == OURS else None
            share = (ms[STOCK] - ms[ours]) / (ms[STOCK] - ms[BARE])
            ratio = f"time that {ours} saves / time of the sites"
            yield {**_verdict(group, ratio, [share], least, False), "our ms": ms[ours]}
    for group, kept in _by_group(rows["model-memory"], "MB for each example"):
        share, most = kept[OURS] / kept[STOCK], None if backend == "jax" else 0.5
        yield _verdict(f"{group}, memory", f"{OURS} / {STOCK}", [share], most, True)
    for group, ms in _by_group(rows["tools"], "ms"):
        yield _verdict(group, "10x / 1x", [ms["10x"] / ms["1x"]], None, True)
    for row in rows["start-up"]:
        most = 5 if row["case"] == COLD else None
        yield _verdict(row["case"], "CPU seconds", [row["CPU seconds"]], most, True)

"""Chooses the channels that remove a share of the multiply-adds at the least loss."""

import heapq
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from keras_norm.tools.pruning.channels import Registry, components


def multiply_adds(registry: Registry, kept: np.ndarray) -> float:
    return sum(
        count * math.prod(kept[ids].mean() for ids in factors) for count, factors in registry.costs
    )


def _memberships(arrays: list[np.ndarray], roots: np.ndarray) -> dict[int, list[tuple[int, int]]]:
    """For each set of tied channels, the arrays that hold it, and how many times."""
    found = defaultdict(list)
    for index, ids in enumerate(arrays):
        for root, count in Counter(roots[ids].tolist()).items():
            found[root].append((index, count))
    return found


def _balance(registry: Registry, roots: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """`roots`, with one channel of each group of a grouped convolution tied to one of every other.

    Those of equal rank are tied. If the channels have several origins or are also grouped another
    way, that would tie too many in the end, so those at equal positions are.
    """
    layouts = {
        (len(ids), roots[ids].tobytes()): roots[ids] for ids in registry.balanced.values()
    }.values()
    uses = Counter(root for rows in layouts for root in rows.ravel().tolist())
    memberships = _memberships(list(registry.outputs.values()), roots)
    pooled = np.bincount(roots, scores, registry.size)
    ties = [(np.arange(registry.size), roots)]
    for rows in layouts:
        members = rows.ravel().tolist()
        if all(uses[m] == 1 and memberships[m] == memberships[members[0]] for m in members):
            rows = np.take_along_axis(rows, pooled[rows].argsort(1, kind="stable"), 1)
        ties += [(rows[0], row) for row in rows[1:]]
    return components(registry.size, ties)


@dataclass
class _Group:
    """Sets of tied channels that lie in the same layers, so that any of them saves as much.

    Attributes:
        members: Their roots, least important first.
        counts: How many channels of each array one member is.
        step: How many go at a time.
        losses: The estimated loss from removing the first n, for each n.
    """

    members: np.ndarray
    counts: dict[int, int]
    step: int
    losses: np.ndarray
    removed: int = 0
    costs: set[int] = field(default_factory=set)

    @property
    def last_loss(self) -> float:
        return float(self.losses[self.removed] - self.losses[max(self.removed - self.step, 0)])

    @property
    def next_loss(self) -> float:
        return float(self.losses[self.removed + self.step] - self.losses[self.removed])


def _losses(scores: np.ndarray, total: float) -> np.ndarray:
    """Scores add up while few channels go. The loss grows without bound as the last ones do."""
    removed = np.concatenate([[0], np.cumsum(scores)])
    return removed / np.maximum(1 - removed / total, 1e-9) if total > 0 else removed


class _Selection:
    def __init__(
        self, registry: Registry, roots: np.ndarray, scores: np.ndarray, multiple_of: int
    ) -> None:
        # The layers' outputs come first among the arrays of channels whose widths matter.
        outputs = list(registry.outputs.values())
        arrays = {id(ids): ids for ids in outputs}
        aligned = [len(ids) % multiple_of == 0 for ids in arrays.values()]
        arrays |= {id(ids): ids for cost in registry.costs for ids in cost.factors}
        index = {key: i for i, key in enumerate(arrays)}
        self.widths = [len(ids) for ids in arrays.values()]
        self.costs = [
            (count / math.prod(map(len, factors)), [index[id(ids)] for ids in factors])
            for count, factors in registry.costs
        ]
        costs_of = defaultdict(list)
        for i, (_, factors) in enumerate(self.costs):
            for array in factors:
                costs_of[array].append(i)
        pooled = np.bincount(roots, scores, registry.size)
        totals = [pooled[np.unique(roots[ids])].sum() for ids in arrays.values()]
        is_free = registry.why_kept(roots) == ""
        alike = defaultdict(list)
        for root, membership in _memberships(list(arrays.values()), roots).items():
            if is_free[root]:
                alike[tuple(membership)].append(root)
        self.groups = []
        for key, found in alike.items():
            members = np.array(found)[pooled[found].argsort(kind="stable")]
            counts = dict(key)
            sizes = [n for array, n in key if array < len(aligned) and aligned[array]]
            step = multiple_of // math.gcd(multiple_of, *sizes)
            losses = _losses(pooled[members], min(totals[array] for array in counts))
            costs = {i for array in counts for i in costs_of[array]}
            self.groups.append(_Group(members, counts, step, losses, costs=costs))

    def saving(self, group: _Group) -> float:
        """The multiply-adds that the group's next step removes. 0 if it has none."""
        after = {a: self.widths[a] - group.step * n for a, n in group.counts.items()}
        if group.removed + group.step > len(group.members) or min(after.values()) <= 0:
            return 0
        return sum(
            unit * math.prod(self.widths[a] for a in factors)
            - unit * math.prod(after.get(a, self.widths[a]) for a in factors)
            for unit, factors in (self.costs[i] for i in group.costs)
        )

    def move(self, group: _Group, steps: int) -> None:
        group.removed += steps * group.step
        for array, count in group.counts.items():
            self.widths[array] -= steps * group.step * count

    def remove(self, wanted: float) -> None:
        """Take the steps with the least loss for each multiply-add, until `wanted` are gone."""
        # A step only gets dearer as others are taken, so an old price is a lower bound.
        queue = [(0.0, 0, i) for i in range(len(self.groups))]
        while queue and wanted > 0:
            old, _, i = heapq.heappop(queue)
            group = self.groups[i]
            if not (saving := self.saving(group)):
                continue
            price = group.next_loss / saving
            if price <= old:
                if saving >= wanted:  # What the last step saves beyond the target is worth nothing.
                    enough = [other for other in self.groups if self.saving(other) >= wanted]
                    group = min(enough, key=lambda other: (other.next_loss, self.saving(other)))
                wanted -= self.saving(group)
                self.move(group, 1)
            heapq.heappush(queue, (price, group.removed, i))
        self._put_back(-wanted)

    def _put_back(self, surplus: float) -> None:
        """Undo the steps that a large last one has made needless, the dearest first."""
        for group in sorted(self.groups, key=lambda group: -group.last_loss):
            while group.removed:
                self.move(group, -1)
                if self.saving(group) > surplus:
                    self.move(group, 1)
                    break
                surplus -= self.saving(group)


def select(
    registry: Registry, roots: np.ndarray, scores: np.ndarray, amount: float, multiple_of: int
) -> np.ndarray:
    """A mask of the channels to keep. If `amount` is out of reach, as few as can be."""
    roots = _balance(registry, roots, scores) if registry.balanced else roots
    selection = _Selection(registry, roots, scores, multiple_of)
    selection.remove(amount * multiply_adds(registry, np.ones(registry.size, bool)))
    gone = [root for group in selection.groups for root in group.members[: group.removed]]
    return ~np.isin(roots, gone)

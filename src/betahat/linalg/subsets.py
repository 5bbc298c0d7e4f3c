"""The best subsets of each size, from a factor: the search of `branch`, shared among threads.

The tree is searched in rounds. In each, a fixed number of lanes do a fixed amount of work. They
pool their best subsets, and idle lanes take work from busy ones. Threads only decide how many lanes
run at once, so neither the answer nor the count of nodes depends on them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from betahat.arrays import Array, Indices
from betahat.linalg import branch
from betahat.linalg.branch import COLUMNS, NEXT, OWNER, RANK, STRIDE, UNOPENED

MOST_TERMS = 64
_LANES = 16
# Flops for each lane in a round. Rounds start short, since early bounds improve fast.
_FIRST_BUDGET, _LAST_BUDGET = 2**22, 2**24
_MOST_CELLS = 2**25


class Subset(NamedTuple):
    """Some terms, by their places; the rank of their columns; and the RSS that they leave."""

    terms: tuple[int, ...]
    size: int
    rss: float


class Effort(NamedTuple):
    """The nodes that a search opened, and about how many floating-point operations it took."""

    nodes: int
    flops: int


class _Best(NamedTuple):
    """The best subsets so far: a row for each size, best first."""

    keys: Array
    rss: Array
    masks: Indices

    def copy(self) -> _Best:
        return _Best(self.keys.copy(), self.rss.copy(), self.masks.copy())

    def news(self, old: _Best) -> list[tuple[int, float, int]]:
        """The size, RSS and mask in each place that has changed since `old`."""
        changed = (self.keys != old.keys) | (self.masks != old.masks)
        columns = (changed.nonzero()[0], self.rss[changed], self.masks[changed])
        return list(zip(*(column.tolist() for column in columns), strict=True))


class _Lane:
    """A stack of nodes, each a child of the one before, and room to work on them."""

    def __init__(self, terms: int, columns: int, sizes: int) -> None:
        self.depth = -1
        self.factors = np.empty((terms + 1, columns + 1, columns + 1))
        self.bounds = np.empty((terms + 1, terms + 1, sizes))
        self.layouts = np.empty((terms + 1, 3, columns + 1), np.int64)
        self.states = np.empty((terms + 1, 6), np.int64)
        self.room: tuple[Array, Array, Indices] = (
            np.empty((2, columns + 1, columns + 1)),
            np.empty((3, columns + 1)),
            np.empty((4, columns + 1), np.int64),
        )

    @property
    def stack(self) -> tuple[Array, Array, Indices, Indices]:
        return self.factors, self.bounds, self.layouts, self.states

    def share(self) -> tuple[int, int]:
        """The columns and depth of the widest node that has children to spare; (0, 0) if none."""
        for depth, state in enumerate(self.states[: self.depth + 1].tolist()):
            if (0 if depth < self.depth else state[STRIDE]) <= state[NEXT] < UNOPENED:
                return state[COLUMNS], depth
        return 0, 0

    def take_from(self, other: _Lane, depth: int) -> None:
        """Take every second child that one of the other's nodes has left."""
        for mine, theirs in zip(self.stack, other.stack, strict=True):
            mine[0] = theirs[depth]
        self.depth = 0
        other.states[depth, NEXT] -= other.states[depth, STRIDE]
        self.states[0, STRIDE] = other.states[depth, STRIDE] = 2 * self.states[0, STRIDE]


def best_of_each_size(
    r: Array,
    widths: Sequence[int],
    needs: Sequence[Iterable[int]],
    *,
    max_size: int,
    nbest: int,
    least: float,
    floor: float,
    mapper: Callable[[Any, Any], Iterable[Any]] = map,
    advance: Callable[[float], None] = lambda nodes: None,
) -> tuple[list[Subset], Effort]:
    """The `nbest` subsets of each size up to `max_size`, by size and then by RSS.

    Args:
        r: The factor of [X y], with a row of zeros for each aliased column. The columns of X had
            unit length before anything was projected out of them.
        widths: The number of columns in each term.
        needs: For each term, all the earlier terms without which it may not appear.
        least: The length below which an aliased column's residual is rounding error.
        floor: The RSS below which a fit is perfect. It is then given as zero.
        mapper: A `map`, which may use threads.
        advance: Told how many nodes each round opened.
    """
    independent = np.append(r.diagonal()[:-1] != 0, True)
    sizes = min(max_size, int(independent.sum()) - 1) + 1
    shape = (len(widths), len(r) - 1, sizes)
    unfilled = np.full((sizes, nbest), np.inf)
    best = _Best(unfilled, unfilled.copy(), np.zeros((sizes, nbest), np.int64))
    total = float(r[:, -1] @ r[:, -1])
    branch.offer(*best, 0, total if total > floor else 0.0, 0)

    dependents = np.zeros(len(widths), np.uint64)
    for term, needed in enumerate(needs):
        dependents[list(needed)] |= np.uint64(1 << term)
    root = _Lane(*shape)
    root.depth = 0
    root.factors[0, : independent.sum()] = r[independent]
    root.bounds[0, -1] = 0
    root.layouts[0, OWNER, :-1] = np.repeat(np.arange(len(widths)), widths)
    root.layouts[0, RANK] = independent.cumsum() - independent
    root.states[0] = len(r) - 1, len(widths), 0, 0, UNOPENED, 1

    def run(lane: _Lane) -> tuple[_Best, int, int]:
        own = best.copy()
        needed = dependents.view(np.int64)
        lane.depth, nodes, flops = branch.explore(
            *lane.stack, lane.depth, *own, needed, least, floor, budget, *lane.room
        )
        return own, nodes, flops

    lanes, effort, budget = [root], Effort(0, 0), _FIRST_BUDGET
    most_lanes = min(max(_MOST_CELLS // root.factors.size, 2), _LANES)
    while busy := [lane for lane in lanes if lane.depth >= 0]:
        found, nodes, flops = zip(*(mapper if len(busy) > 1 else map)(run, busy), strict=True)
        for entry in [entry for own in found for entry in own.news(best)]:
            branch.offer(*best, *entry)
        effort = Effort(effort.nodes + sum(nodes), effort.flops + sum(flops))
        advance(sum(nodes))
        if any(lane.depth >= 0 for lane in lanes):
            lanes += [_Lane(*shape) for _ in range(min(len(lanes), most_lanes - len(lanes)))]
            _rebalance(lanes)
        if len(lanes) == most_lanes:
            budget = min(2 * budget, _LAST_BUDGET)
    return _subsets(best, len(widths)), effort


def _rebalance(lanes: list[_Lane]) -> None:
    for idle in [lane for lane in lanes if lane.depth < 0]:
        giver = max(lanes, key=lambda lane: lane.share()[0])
        columns, depth = giver.share()
        if columns:
            idle.take_from(giver, depth)


def _subsets(best: _Best, terms: int) -> list[Subset]:
    return [
        Subset(tuple(term for term in range(terms) if mask >> term & 1), size, rss)
        for size, row in enumerate(zip(best.rss.tolist(), best.masks.tolist(), strict=True))
        for rss, mask in zip(*row, strict=True)
        if rss < np.inf
    ]

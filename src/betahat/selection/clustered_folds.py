"""Folds and splits that keep clusters whole, including two sets of clusters that cross."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from betahat.arrays import Array, Indices, Mask
from betahat.data.parallel import add
from betahat.design.batch import Batch
from betahat.design.folds import (
    Folds,
    all_but_each,
    make_folds,
    make_split,
    pooled_error,
    with_levels,
)
from betahat.design.rows import Rows
from betahat.errors import BetahatError
from betahat.notes import option

T = TypeVar("T")

_MOST_CROSSED = 2_500


@dataclass(frozen=True, eq=False, kw_only=True)
class CrossedFolds(Folds):
    """A fold for each pair of a fold of the `first` clusters and a fold of the `second`.

    A fold is predicted from the rows that share neither of the two. Of a split's four folds, the
    first is fitted and the last is held out.
    """

    first: Folds
    second: Folds

    @property
    def leaves_one_out(self) -> bool:
        return False

    @property
    def held_out(self) -> range:
        return range(0 if self.train is None else self.count - 1, self.count)

    def of(self, batch: Batch) -> Indices:
        return self.first.of(batch) * self.second.count + self.second.of(batch)

    def trains(self, dealt: Indices, fold: int) -> Mask:
        width = self.second.count
        return np.asarray((dealt // width != fold // width) & (dealt % width != fold % width))

    def training_totals(self, parts: list[T], merge: Callable[[T, T], T] = add) -> Iterator[T]:
        width = self.second.count
        across = [all_but_each(parts[k : k + width], merge) for k in range(0, self.count, width)]
        down = [all_but_each(list(column), merge) for column in zip(*across, strict=True)]
        return itertools.chain.from_iterable(zip(*down, strict=True))

    def std_error(self, squares: Array, weight: Array) -> Array:
        """The variances by the two sets of folds, added. It errs on the large side."""
        shape = (self.repeats, self.first.count, self.second.count, -1)
        sums = [[part.reshape(shape).sum(axis) for part in (squares, weight)] for axis in (1, 2)]
        return np.hypot(*(pooled_error(*each)[1] for each in sums))


def clustered_folds(
    rows: Rows,
    folds: int | str,
    clusters: tuple[str, ...],
    *,
    repeats: int = 1,
    seed: int,
    n: int | None,
    capped: bool = False,
) -> Folds:
    """`make_folds`, such that no training row shares any of its `clusters` with a held-out row.

    If `capped`, and always where two columns cross, there are no more folds than groups.
    """
    rows, clusters = _coarsest(rows, clusters)
    if not clusters:
        return make_folds(rows, folds, repeats=repeats, seed=seed, n=n)

    def by(name: str, seed: int) -> Folds:
        count = folds
        if isinstance(folds, int) and (capped or len(clusters) > 1):
            count = min(folds, max(len(rows.groups[name]), 2))
        return make_folds(rows, count, group=name, repeats=repeats, seed=seed)

    first = by(clusters[0], seed)
    if len(clusters) == 1:
        return first
    second = by(clusters[1], first.seed + 1)
    if (count := first.count * second.count) > _MOST_CROSSED:
        raise BetahatError(
            f"Crossing the folds of `{clusters[0]}` and `{clusters[1]}` makes {count:,}, and the "
            f"limit is {_MOST_CROSSED:,}. Use fewer, such as " + option("folds", 10) + "."
        )
    description = (
        f"{first.count} folds of {clusters[0]} crossed with {second.count} of {clusters[1]}"
    )
    return _crossed(first, second, description)


def clustered_split(
    rows: Rows, train: float, clusters: tuple[str, ...], seed: int, n: int | None = None
) -> Folds:
    """`make_split`, such that the two sides share none of the `clusters`."""
    rows, clusters = _coarsest(rows, clusters)
    first = make_split(rows, train, group=next(iter(clusters), None), seed=seed, n=n)
    if len(clusters) < 2:
        return first
    second = make_split(rows, train, group=clusters[1], seed=first.seed + 1)
    return _crossed(first, second, f"{first.description} and of {clusters[1]}")


def _crossed(first: Folds, second: Folds, description: str) -> CrossedFolds:
    count = first.count * second.count
    shared = first.rows, first.n, count, first.repeats, first.seed, description
    folds = CrossedFolds(*shared, train=first.train, first=first, second=second)
    sizes = folds.rows.reduce(
        lambda batch: np.array([np.bincount(dealt, minlength=count) for dealt in folds.of(batch)])
    )
    fitted = np.array(list(folds.training_totals(list(sizes.T))))
    if not (fitted[folds.held_out].all() and sizes[:, folds.held_out].any()):
        raise BetahatError(
            f"Too few rows differ in both `{first.column}` and `{second.column}` to be fitted and "
            "held out apart. To keep only one of the two whole, name it as " + option("group") + "."
        )
    return folds


def _coarsest(rows: Rows, clusters: tuple[str, ...]) -> tuple[Rows, tuple[str, ...]]:
    """The rows with the clusters' levels, and the clusters less any that lie within the other."""
    rows = functools.reduce(with_levels, clusters, rows)
    for inner, outer in itertools.permutations(clusters, 2):
        if stays_whole(rows, inner, functools.partial(rows.group_codes, name=outer)):
            return rows, (outer,)
    return rows, clusters


def stays_whole(rows: Rows, column: str, labels: Callable[[Batch], Indices]) -> bool:
    """Whether all the rows of each group of a column have the same `labels`. It takes a pass."""
    rows = with_levels(rows, column)

    def extremes(batch: Batch) -> Array:
        values, codes = np.atleast_2d(labels(batch)).astype(float), rows.group_codes(batch, column)
        largest = np.full((2 * len(values), len(rows.groups[column])), -np.inf)
        for found, signed in zip(largest, [*values, *-values], strict=True):
            np.maximum.at(found, codes, signed)
        return largest

    high, negated_low = np.split(rows.reduce(extremes, lambda a, b: np.maximum(a, b)), 2)
    return bool((high <= -negated_low).all())

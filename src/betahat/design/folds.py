"""Which fold each row falls in, and each fold's cross-products.

A row's fold depends on the seed and on its place among the used rows, or on its group. It does not
depend on blocks or threads, and nothing is stored for each row, so a stream gets a table's folds.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np

from betahat.arrays import Array, Indices, Mask
from betahat.data.block import is_missing
from betahat.data.levels import Levels, Tally
from betahat.data.parallel import add
from betahat.design.batch import Batch
from betahat.design.frame import RowCounts
from betahat.design.rows import Rows
from betahat.errors import BetahatError, check_count, check_fraction
from betahat.linalg.groups import group_order
from betahat.linalg.matrix import CrossProducts, Matrix
from betahat.notes import option
from betahat.wording import counted

T = TypeVar("T")
# A repeat, and the fold that is held out.
Turn = tuple[int, int]
_Parts = tuple[dict[Turn, T], RowCounts]

# Rows are shuffled in runs of this many, so a block needs only the runs that it overlaps.
_RUN = 2**13
_MOST_CELLS = 2**28


@dataclass(frozen=True, eq=False)
class Folds:
    """One or more partitions of a model's rows.

    Attributes:
        rows: The rows to pass over. They read any column that the folds need.
        n: The number of rows used.
        count: The folds in each partition.
        repeats: The number of partitions.
        description: The folds in words, such as "10 random folds".
        column: The column whose levels are dealt to the folds; None if single rows are.
        by_level: With a `column`, each level's fold: `repeats` × levels.
        labels: The folds' own names, if each is one level of the column.
        train: For a single split, the share in fold 0. Fold 1 is held out.
        before: For each block's start, the used rows before it; None if every row is used.
    """

    rows: Rows
    n: int
    count: int
    repeats: int
    seed: int
    description: str
    column: str | None = None
    by_level: Indices | None = None
    labels: tuple[str, ...] | None = None
    train: float | None = None
    before: Mapping[int, int] | None = None

    @property
    def leaves_one_out(self) -> bool:
        """Whether each row is its own fold."""
        return self.column is None and self.train is None and self.count == self.n

    @property
    def held_out(self) -> range:
        """The folds that are held out in turn. Fold 0 of a single split never is."""
        return range(int(self.train is not None), self.count)

    @property
    def turns(self) -> list[Turn]:
        return list(itertools.product(range(self.repeats), self.held_out))

    def of(self, batch: Batch) -> Indices:
        """The fold, from 0, of each row of a batch of `rows`: `repeats` × n."""
        if self.column is not None and self.by_level is not None:
            return self.by_level[:, self.rows.group_codes(batch, self.column)]
        if not batch.n:
            return np.empty((self.repeats, 0), np.intp)
        if self.before is None:
            places = batch.positions()
        else:
            places = self.before[batch.block.start] + np.arange(batch.n)
        if self.leaves_one_out:
            return places[None]
        runs = range(int(places.min()) // _RUN, int(places.max()) // _RUN + 1)
        dealt = [np.concatenate([self._run(r, run) for run in runs]) for r in range(self.repeats)]
        return np.array(dealt)[:, places - runs.start * _RUN]

    def _run(self, repeat: int, run: int) -> Indices:
        places = np.arange(run * _RUN, min((run + 1) * _RUN, self.n))
        folds = places % self.count if self.train is None else _sides(places, self.train)
        return np.random.default_rng([self.seed, repeat, run]).permutation(folds)

    def trains(self, dealt: Indices, fold: int) -> Mask:
        """Which of the rows in the folds `dealt` are fitted while `fold` is held out."""
        return np.asarray(dealt != fold)

    def training_marks(self, repeat: int, fold: int) -> Mask:
        """`trains`, for every row of the input. It takes a pass, and a byte a row."""
        return np.asarray(
            self.rows.gather(lambda b: b.spread(self.trains(self.of(b)[repeat], fold)))
        )

    def training_totals(self, parts: list[T], merge: Callable[[T, T], T] = add) -> Iterator[T]:
        """For each fold in turn, the `parts` of the folds that train for it, merged."""
        return all_but_each(parts, merge)

    def std_error(self, squares: Array, weight: Array) -> Array:
        """The standard error of each model's mean squared error: see `pooled_error`."""
        return pooled_error(squares, weight)[1]


def by_fold(folds: Indices) -> tuple[Indices, list[tuple[int, slice]]]:
    """The order that sorts rows by their `folds`, and the stretch of it that each fold fills."""
    order, sizes = group_order(folds), np.bincount(folds)
    ends = sizes.cumsum()
    return order, [(int(k), slice(ends[k] - sizes[k], ends[k])) for k in np.flatnonzero(sizes)]


def _sides(places: Indices, train: float) -> Indices:
    """Zeros and ones, such that the first m places hold round(m·train) zeros."""
    return (np.floor((places + 1) * train + 0.5) == np.floor(places * train + 0.5)).astype(np.intp)


def fold_columns(folds: int | str | None, group: str | None = None) -> list[str]:
    """The columns that these options name. Give them to `prepare` as `groups`."""
    named = [folds] if isinstance(folds, str) and folds != "loo" else []
    return named if group is None else list(dict.fromkeys([*named, group]))


def make_folds(
    rows: Rows,
    folds: int | str = 10,
    *,
    group: str | None = None,
    repeats: int = 1,
    seed: int = 0,
    n: int | None = None,
) -> Folds:
    """Deal rows to folds whose numbers of rows, or of groups, differ by at most one.

    Args:
        rows: The model's rows.
        folds: A count, "loo" to leave out each row or group in turn, or a column of folds.
        group: A column whose groups stay whole.
        repeats: How many times to deal.
        seed: The seed of the shuffles.
        n: The number of rows used, if it is known. That can save a pass.
    """
    repeats, seed = check_count("repeats", repeats), check_count("seed", seed, 0)
    if np.ndim(folds):
        raise BetahatError(
            "Put each row's fold in a column of the data, and give `folds` its name."
        )
    if not isinstance(folds, str):
        folds = check_count("folds", folds, 2)
    elif repeats > 1:
        raise BetahatError(
            option("folds", folds) + " gives the same folds every time, so there is nothing to "
            "repeat. Give a number of folds, or leave out " + option("repeats") + "."
        )
    elif folds != "loo":
        if group is not None:
            raise BetahatError(
                f"`{folds}` already sets each row's fold, so leave out " + option("group") + "."
            )
        group = folds
    if group is not None:
        return _grouped(with_levels(rows, group), group, folds, repeats, seed)
    n, before = _count_rows(rows, n)
    count = n if isinstance(folds, str) else folds
    if not 2 <= count <= n:
        raise BetahatError(
            f"{counted(n, 'row')} cannot fill {max(count, 2):,} folds. "
            "Use fewer folds, or " + option("folds", "loo") + " to leave out one row at a time."
        )
    if count == n:
        return Folds(rows, n, n, 1, seed, "leaving out one row at a time", before=before)
    description = f"{count:,} random folds{_times(repeats)}"
    return Folds(rows, n, count, repeats, seed, description, before=before)


def _times(repeats: int) -> str:
    return f", repeated {repeats:,} times" if repeats > 1 else ""


def _grouped(rows: Rows, column: str, folds: int | str, repeats: int, seed: int) -> Folds:
    levels = rows.groups[column]
    n, groups = int(levels.counts.sum()), len(levels)
    if groups < 2:
        raise BetahatError(
            f"`{column}` has one value in the rows used, and folds need two or more."
        )
    if isinstance(folds, str):
        description = f"leaving out each of the {groups:,} values of {column}"
        own = np.arange(groups)[None]
        return Folds(rows, n, groups, 1, seed, description, column, own, levels.labels)
    if folds > groups:
        raise BetahatError(
            f"The {groups:,} groups of `{column}` cannot fill {folds:,} folds. "
            "Use fewer folds, or " + option("folds", "loo") + " to leave out one group at a time."
        )
    by_level = np.array([_deal(levels, folds, [seed, repeat]) for repeat in range(repeats)])
    description = f"{folds:,} random folds of whole groups of {column}{_times(repeats)}"
    return Folds(rows, n, folds, repeats, seed, description, column, by_level)


def _deal(levels: Levels, count: int, seed: list[int]) -> Indices:
    """Largest groups first, one to each fold in every round, which roughly evens out the rows."""
    random = np.random.default_rng(seed)
    order = np.lexsort([random.random(len(levels)), -levels.counts.astype(np.int64)])
    rounds = random.permuted(np.tile(np.arange(count), (len(levels) // count + 1, 1)), axis=1)
    folds = np.empty(len(levels), np.intp)
    folds[order] = rounds.ravel()[: len(levels)]
    return folds


def make_split(
    rows: Rows, train: float, *, group: str | None = None, seed: int = 0, n: int | None = None
) -> Folds:
    """A random share `train` of the rows or groups as fold 0, and the others as fold 1."""
    train, seed = check_fraction("train", train, 0.7), check_count("seed", seed, 0)
    if group is None:
        n, before = _count_rows(rows, n)
        units, noun = n, "row"
        split = Folds(rows, n, 2, 1, seed, "a random split", train=train, before=before)
    else:
        rows = with_levels(rows, group)
        levels = rows.groups[group]
        units, noun = len(levels), "group"
        sides = np.random.default_rng(seed).permutation(_sides(np.arange(units), train))
        description = f"a random split of whole groups of {group}"
        n = int(levels.counts.sum())
        split = Folds(rows, n, 2, 1, seed, description, group, sides[None], train=train)
    if not 0.5 <= units * train < units - 0.5:
        raise BetahatError(
            f"A share of {train:g} of {counted(units, noun)} leaves one side of the split empty. "
            "Choose a share nearer a half."
        )
    return split


def _count_rows(rows: Rows, n: int | None) -> tuple[int, dict[int, int] | None]:
    """The used rows in all and, unless that is every row, before each block."""
    if n is not None and n == rows.source.height:
        return n, None
    blocks = rows.without_x().map(lambda b: (b.block.start, b.block.size, b.frame.row_counts))
    starts, sizes, counts = zip(*blocks, strict=True)
    functools.reduce(add, counts).check_some_used()
    *before, used = itertools.accumulate((row_counts.used for row_counts in counts), initial=0)
    return used, None if used == sum(sizes) else dict(zip(starts, before, strict=True))


def with_levels(rows: Rows, column: str) -> Rows:
    """The same rows, with a column among their `groups`. Every used row must have a value."""
    rows.source.resolve(column)
    if column in rows.groups:
        return rows
    unread = column not in rows.source.kinds
    rows = rows.reading([column])
    if unread and rows.source.twinned([column]):
        source = rows.source.with_labels({column: ()})
        rows = replace(rows, source=source.select(list(rows.source.kinds)))

    def tally(batch: Batch) -> Tally:
        values = batch.column(column)
        if (missing := is_missing(values)).any():
            raise BetahatError(
                f"`{column}` is missing in row {batch.positions()[missing.argmax()] + 1}, so that "
                "row has no fold. Fill it in, or fit with "
                + option("subset", f"!is.na({column})")
                + "."
            )
        return Tally.of(values)

    found = rows.without_x().reduce(tally)
    levels = found.levels(column, rows.source.kinds[column])
    return replace(rows, groups={**rows.groups, column: levels})


def per_fold(
    folds: Folds, measure: Callable[[Matrix], T], merge: Callable[[T, T], T] = add
) -> tuple[list[list[T]], RowCounts]:
    """A measure of each fold's whitened rows, by repeat and then by fold, in one pass."""

    def each(batch: Batch) -> _Parts[T]:
        matrix, parts = batch.whitened(), dict[Turn, T]()
        for repeat, dealt in enumerate(folds.of(batch)):
            order, stretches = by_fold(dealt)
            ordered = matrix.take(order)
            parts |= {(repeat, fold): measure(ordered.take(own)) for fold, own in stretches}
        return parts, batch.frame.row_counts

    def merged(left: _Parts[T], right: _Parts[T]) -> _Parts[T]:
        parts = left[0]
        for key, part in right[0].items():
            parts[key] = merge(parts[key], part) if key in parts else part
        return parts, left[1] + right[1]

    parts, row_counts = folds.rows.reduce(each, merged)
    if empty := set(itertools.product(range(folds.repeats), range(folds.count))) - set(parts):
        parts |= dict.fromkeys(empty, measure(folds.rows.first().matrix.take(slice(0))))
    by_repeat = [[parts[r, fold] for fold in range(folds.count)] for r in range(folds.repeats)]
    return by_repeat, row_counts


class FoldProducts(NamedTuple):
    """The cross-products of the shifted, whitened [X y] within each fold.

    Attributes:
        products: By repeat and then by fold. They add, and `toarray` gives the matrix.
        sizes: The rows in each: `repeats` × `count`.
    """

    products: list[list[CrossProducts]]
    sizes: Indices
    row_counts: RowCounts


def fold_products(folds: Folds) -> FoldProducts:
    """Every fold's cross-products, in one pass."""
    width = folds.rows.design.dense_width
    if folds.repeats * folds.count * width**2 > _MOST_CELLS:
        raise BetahatError(
            f"{folds.repeats * folds.count:,} folds of {width - 1:,} columns would need more than "
            f"{_MOST_CELLS * 8 // 2**30} GB. Use fewer folds or repeats."
        )
    parts, row_counts = per_fold(folds, lambda rows: (rows.cross(), rows.n))
    sizes = np.array([[size for _, size in repeat] for repeat in parts])
    return FoldProducts([[cross for cross, _ in repeat] for repeat in parts], sizes, row_counts)


def all_but_each(parts: list[T], merge: Callable[[T, T], T] = add) -> Iterator[T]:
    """For each part in turn, the others merged. Subtracting it from the total could cancel."""
    after = list(itertools.accumulate(reversed(parts[1:]), merge))
    yield after.pop()
    for before in itertools.accumulate(parts[:-1], merge):
        yield merge(before, after.pop()) if after else before


@np.errstate(invalid="ignore")  # a deviance can be infinite
def pooled_error(squares: Array, weight: Array) -> tuple[Array, Array]:
    """Each model's mean squared error and its standard error, which is glmnet's `cvsd`.

    The arguments are Σwe² and Σw, by repeat, fold and model. Repeats reuse the same rows, so their
    variances are averaged rather than divided.
    """
    total = weight.sum(1, keepdims=True)
    means = squares.sum(1, keepdims=True) / total
    spread = (weight / total * (squares / weight - means) ** 2).sum(1).mean(0)
    return means.mean((0, 1)), np.sqrt(spread / (squares.shape[1] - 1))

"""The data of a penalised fit: standardised afresh for each fold, and scored on the rest."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import NamedTuple, TypeVar

import numpy as np

from betahat.arrays import Array, Indices
from betahat.data.parallel import add
from betahat.design.batch import Batch
from betahat.design.folds import Folds, all_but_each, fold_products, per_fold
from betahat.design.frame import RowCounts
from betahat.design.rows import Rows
from betahat.errors import BetahatError
from betahat.formula.design import MOST_COLUMNS
from betahat.linalg.factor import refactor
from betahat.linalg.groups import GroupSums
from betahat.linalg.matrix import CrossProducts, Matrix, stack, with_entries
from betahat.linalg.reduced import stacked
from betahat.linalg.screening import SharedColumns
from betahat.linalg.standardized import CrossProblem, Problem, RowProblem, Scaling

_MOST_CELLS = 2**29
_FEW_CELLS = 2**24
_MOST_SQUARES = 1e200

# What stands for some rows: their cross-products, or their triangular factor.
S = TypeVar("S")


class LeftOutFold(NamedTuple):
    """One fold's turn to be left out.

    Attributes:
        train: Makes the problem of the other folds.
        errors: For rows θ, the weighted sums of squared errors on the fold.
    """

    train: Callable[[], tuple[Problem, Scaling]]
    errors: Callable[[Array], Array]


class TrainingProblems(NamedTuple):
    """All the rows as one problem, and the splits.

    Attributes:
        weights: The total weight in each fold.
    """

    problem: Problem
    scaling: Scaling
    splits: Iterator[LeftOutFold]
    weights: Array
    row_counts: RowCounts


@np.errstate(over="ignore", invalid="ignore")  # `_scaling` reports it by column
def training(rows: Rows, folds: Folds | None, free: Indices) -> TrainingProblems:
    """Keep each fold's cross-products, unless the rows themselves are the smaller."""
    source, width = rows.source, len(rows.design.names) + 1
    n = folds.n if folds else source.height
    if width > MOST_COLUMNS + 1:
        source.require_memory(f"A penalised fit of over {MOST_COLUMNS:,} columns")
    elif n is None or not source.in_memory:
        return _from_products(rows, folds, free)
    elif n >= width:
        cells = (folds.count if folds else 1) * rows.design.dense_width * width
        if cells <= max(n * width, _FEW_CELLS):
            return _from_products(rows, folds, free)
    check_memory(n or 0, width)
    return _from_rows(rows, folds, free)


def check_memory(n: int, width: int) -> None:
    if n * width > _MOST_CELLS:
        raise BetahatError(
            f"{n:,} rows of {width - 1:,} columns would need over {_MOST_CELLS * 8 // 2**30} GB "
            "in this form. Use fewer columns, levels or folds, or a sample of the rows."
        )


def fold_numbers(batch: Batch, folds: Folds | None) -> Indices:
    return folds.of(batch)[0] if folds else np.zeros(batch.n, np.intp)


def _origin(rows: Rows) -> Array:
    """What to take from each column before finding its variance, which would otherwise cancel.

    With an intercept the rows are already shifted. Without one they cannot be.
    """
    origin = np.zeros(len(rows.shift.by))
    if not rows.design.formula.intercept and (first := rows.first().matrix).n:
        origin[first.at] = np.median(first.dense, axis=1)
    return origin


def _scaling(rows: Rows, free: Indices, origin: Array, means: Array, squares: Array) -> Scaling:
    """From the columns' means and mean squares about the `origin`."""
    if not (fine := squares + origin**2 < _MOST_SQUARES).all():
        name = (*rows.design.names, rows.design.response)[fine.argmin()]
        raise BetahatError(
            f"The values of `{name}` are too large to compute with. Rescale them to below 1e100."
        )
    scaling = Scaling.of(means, squares, rows.shift.by + origin, rows.design.formula.intercept)
    return scaling._replace(free=free)


class FoldMoments(NamedTuple):
    """What the scaling of any training set needs.

    Attributes:
        sums: For each fold, the columns' weighted sums and sums of squares about the `origin`.
        weights: The total weight in each fold.
    """

    rows: Rows
    free: Indices
    origin: Array
    sums: Array
    weights: Array

    @classmethod
    @np.errstate(over="ignore", invalid="ignore")  # `_scaling` reports it by column
    def of(cls, rows: Rows, folds: Folds | None, free: Indices) -> FoldMoments:
        """By a pass over the rows."""
        count, origin = folds.count if folds else 1, _origin(rows)

        def measure(batch: Batch) -> tuple[GroupSums, GroupSums, Array]:
            numbers, weights = fold_numbers(batch, folds), batch.weights
            dense, at, sparse = batch.matrix
            moved = Matrix(dense - origin[at, None], at, sparse)
            squared = Matrix(
                moved.dense**2, at, None if sparse is None else with_entries(sparse, sparse.data**2)
            )
            sums, squares = (GroupSums(each, weights, numbers, count) for each in (moved, squared))
            return sums, squares, np.bincount(numbers, weights, count).astype(float)

        *totals, weights = rows.reduce(measure)
        sums = np.stack([each.matrix().toarray().T for each in totals], axis=1)
        return cls(rows, free, origin, sums, weights)

    def scaling(self, sums: Array, weight: float) -> Scaling:
        """That of the folds whose totals these are."""
        return _scaling(self.rows, self.free, self.origin, *(sums / weight))

    def without(self, fold: int) -> tuple[Scaling, float]:
        """The scaling and the weight of the rows outside a fold, or of all for −1."""
        others = np.arange(len(self.weights)) != fold
        weight = float(self.weights[others].sum())
        return self.scaling(self.sums[others].sum(axis=0), weight), weight


def _from_products(rows: Rows, folds: Folds | None, free: Indices) -> TrainingProblems:
    if folds is None:
        whole, row_counts = rows.reduce(
            lambda batch: (batch.whitened().cross(), batch.frame.row_counts)
        )
        row_counts.check_some_used()
        products = [whole]
    else:
        (products,), _, row_counts = fold_products(folds)
    if rows.design.formula.intercept:
        sums = np.array([_sums_in(cross) for cross in products])
        moments = FoldMoments(rows, free, _origin(rows), sums, sums[:, 0, 0])
    else:
        moments = FoldMoments.of(rows, folds, free)

    def problem(cross: CrossProducts, scaling: Scaling, weight: float) -> Problem:
        return CrossProblem.of(cross.toarray() / weight, scaling)

    def errors(cross: CrossProducts, thetas: Array) -> Array:
        return np.maximum(np.einsum("ij,ij->i", thetas @ cross.toarray(), thetas), 0)

    return _from_summaries(products, add, problem, errors, moments, row_counts)


def _from_summaries(
    summaries: list[S],
    merge: Callable[[S, S], S],
    problem: Callable[[S, Scaling, float], Problem],
    errors: Callable[[S, Array], Array],
    moments: FoldMoments,
    row_counts: RowCounts,
) -> TrainingProblems:
    """From a summary of each fold, or just one of all the rows, and how to use one."""

    def train(summary: S, totals: tuple[Array, float]) -> tuple[Problem, Scaling]:
        scaling = moments.scaling(*totals)
        return problem(summary, scaling, totals[1]), scaling

    totals = list(zip(moments.sums, moments.weights, strict=True))
    turns = zip(summaries, all_but_each(summaries, merge), all_but_each(totals), strict=True)
    splits = (
        LeftOutFold(partial(train, others, sums), partial(errors, own))
        for own, others, sums in (turns if len(summaries) > 1 else ())
    )
    whole = train(reduce(merge, summaries), reduce(add, totals))
    return TrainingProblems(*whole, splits, moments.weights, row_counts)


def _sums_in(cross: CrossProducts) -> Array:
    """The weighted sums of the columns (the intercept's products) and of their squares."""
    dense = np.array([cross.dense[0], cross.dense.diagonal()])
    if cross.sparse is None:
        return dense
    sums = np.array([cross.mixed[:, 0], cross.sparse.diagonal()])
    sums[:, cross.at] = dense
    return sums


def from_factors(
    rows: Rows, folds: Folds | None, free: Indices, row_counts: RowCounts
) -> TrainingProblems:
    """Each fold's triangular factor stands for its rows, with the digits that products lose."""

    def factor(part: Matrix) -> Array:
        return stacked(part.toarray().T)

    if folds is None:
        factors = [rows.reduce(lambda batch: factor(batch.whitened()), stacked)]
    else:
        width = len(rows.design.names) + 1
        check_memory(min(folds.n, folds.count * width), width)
        (factors,), _ = per_fold(folds, factor, stacked)

    def problem(r: Array, scaling: Scaling, weight: float) -> Problem:
        r = refactor(r, rows.shift).r / weight**0.5  # a column is aliased here if it is in `lm`
        centred = r[int(scaling.intercept) :]  # only the intercept's row holds the means
        no_center = scaling._replace(center=np.zeros(len(r)))
        return RowProblem(SharedColumns(centred.T), np.ones(len(centred)), no_center)

    def errors(r: Array, thetas: Array) -> Array:
        return np.asarray(np.square(thetas @ r.T).sum(axis=1))

    moments = FoldMoments.of(rows, folds, free)
    return _from_summaries(factors, stacked, problem, errors, moments, row_counts)


def _from_rows(rows: Rows, folds: Folds | None, free: Indices) -> TrainingProblems:
    parts = rows.map(lambda b: (b.matrix, b.weights, fold_numbers(b, folds), b.frame.row_counts))
    matrices, block_weights, block_numbers, counts = zip(*parts, strict=True)
    row_counts = reduce(add, counts)
    row_counts.check_some_used()
    xy = stack(list(matrices)).toarray()
    columns, origin = SharedColumns(xy), _origin(rows)
    moved = xy - origin[:, None] if origin.any() else xy
    weights, numbers = np.concatenate(block_weights), np.concatenate(block_numbers)

    def problem(left_out: int) -> tuple[Problem, Scaling]:
        shares = weights * (numbers != left_out)
        shares /= shares.sum()
        scaling = _scaling(
            rows, free, origin, moved @ shares, np.einsum("ij,ij,j->i", moved, moved, shares)
        )
        return RowProblem(columns, shares, scaling), scaling

    def errors(fold: int, thetas: Array) -> Array:
        held, used = np.flatnonzero(numbers == fold), np.flatnonzero(thetas.any(axis=0))
        return (thetas[:, used] @ xy[np.ix_(used, held)]) ** 2 @ weights[held]

    count = folds.count if folds else 0
    splits = (LeftOutFold(partial(problem, fold), partial(errors, fold)) for fold in range(count))
    totals = np.asarray(np.bincount(numbers, weights), float)
    return TrainingProblems(*problem(-1), splits, totals, row_counts)

"""Refits without each fold, from the folds' cross-products."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import TypeVar

import numpy as np

from betahat.arrays import Array
from betahat.design.batch import Batch
from betahat.design.folds import Folds, Turn, fold_products, per_fold
from betahat.design.frame import RowCounts
from betahat.design.least_squares import least_squares
from betahat.design.rows import Rows
from betahat.errors import BetahatError
from betahat.formula.design import MOST_COLUMNS
from betahat.linalg.factor import factorize
from betahat.linalg.matrix import Matrix
from betahat.linalg.reduced import CompressedRows, stacked
from betahat.progress import progress

T = TypeVar("T")


def _is_wide(rows: Rows) -> bool:
    """Whether the rows take less memory than their factor would."""
    source, width = rows.source, len(rows.design.names)
    if source.in_memory and source.height is not None and source.height < width:
        return True
    if width > MOST_COLUMNS:
        raise BetahatError(
            f"The model has {width:,} columns. The limit is {MOST_COLUMNS:,}, unless the rows are "
            "fewer still and in memory. Use fewer terms."
        )
    return False


def _all_rows(rows: Rows) -> Array:
    return np.asarray(rows.gather(lambda batch: batch.whitened()).toarray().T)


def reduce_rows(rows: Rows) -> tuple[CompressedRows, RowCounts]:
    """All that least squares needs of the rows."""
    if _is_wide(rows):
        row_counts = rows.reduce(lambda batch: batch.frame.row_counts)
        row_counts.check_some_used()
        return CompressedRows(_all_rows(rows), rows.shift, row_counts.used), row_counts
    solution, row_counts = least_squares(rows)
    return CompressedRows.of(solution.factor, rows.shift, row_counts.used, rows.blocks), row_counts


def each_turn(folds: Folds, fit: Callable[[Turn], T]) -> dict[Turn, T]:
    """A function of each turn, in order."""
    results = {}
    with progress("Validating", len(folds.turns)) as advance:
        for turn in folds.turns:
            results[turn] = fit(turn)
            advance(1)
    return results


def each_factor(folds: Folds, fit: Callable[[CompressedRows], T]) -> dict[Turn, T]:
    """A function of the factor of each turn's training rows."""
    training = _training_sets(folds)
    return each_turn(folds, lambda _: fit(next(training)))


def _training_sets(folds: Folds) -> Iterator[CompressedRows]:
    """In the turns' order. One pass serves, unless a training set is ill conditioned or aliased.

    Then one more takes every fold's factor by QR, and those stand in for the rows. QR would fill
    in a wide categorical term, so with one of those the careful route reads the rows themselves.
    """
    rows = folds.rows
    if _is_wide(rows):
        whole, dealt = _all_rows(rows), rows.gather(folds.of)
        for repeat, fold in folds.turns:
            others = whole[folds.trains(dealt[repeat], fold)]
            yield CompressedRows(others, rows.shift, len(others))
        return

    @cache
    def factors() -> list[list[Array]]:
        parts, _ = per_fold(folds, lambda part: stacked(part.dense.T), stacked)
        return [list(folds.training_totals(repeat, stacked)) for repeat in parts]

    def blocks(repeat: int, fold: int, measure: Callable[[Matrix], T]) -> T:
        if isinstance(rows.design.dense_at, slice):
            return measure(Matrix(factors()[repeat][fold].T))

        def others(batch: Batch) -> T:
            fitted = folds.trains(folds.of(batch)[repeat], fold)
            return measure(batch.whitened().take(np.flatnonzero(fitted)))

        return rows.reduce(others)

    products, sizes, _ = fold_products(folds)
    for repeat, parts in enumerate(products):
        counted = list(zip(parts, sizes[repeat].tolist(), strict=True))
        for fold, (cross, n) in enumerate(folds.training_totals(counted)):
            if fold in folds.held_out:
                training = partial(blocks, repeat, fold)
                factor, _ = factorize(cross.toarray(), training, rows.shift)
                yield CompressedRows.of(factor, rows.shift, n, training)

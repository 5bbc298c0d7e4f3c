"""Refits without each fold, from the folds' cross-products, and their errors on that fold."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from betahat.arrays import Array
from betahat.errors import BetahatError
from betahat.formula.design import MOST_COLUMNS
from betahat.linalg.factor import factorize
from betahat.linalg.matrix import Matrix
from betahat.linalg.reduced import Reduced, stacked
from betahat.model.frame import Census
from betahat.model.lm import least_squares
from betahat.model.response import ResponseScale
from betahat.model.rows import Batch, Rows
from betahat.progress import progress
from betahat.selection.folds import Folds, all_but_each, by_fold, fold_products, per_fold

T = TypeVar("T")

# A repeat and a fold.
Turn = tuple[int, int]


def _is_wide(rows: Rows) -> bool:
    """Whether the rows take less room than their factor would."""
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


def reduce_rows(rows: Rows) -> tuple[Reduced, Census]:
    """All that least squares needs of the rows."""
    if _is_wide(rows):
        census = rows.reduce(lambda batch: batch.frame.census)
        census.check_some_used()
        return Reduced(_all_rows(rows), rows.shift, census.used), census
    solution, census = least_squares(rows)
    return Reduced.of(solution.factor, rows.shift, census.used, rows.blocks), census


def turns(folds: Folds) -> list[Turn]:
    """The folds that are held out in turn. Fold 0 of a single split never is."""
    first = int(folds.train is not None)
    return [(repeat, fold) for repeat in range(folds.repeats) for fold in range(first, folds.count)]


def in_each_turn(folds: Folds, fit: Callable[[Reduced], T]) -> dict[Turn, T]:
    """A function of the rows outside each fold."""
    results = {}
    with progress("Validating", len(turns(folds))) as advance:
        for turn, training in _training_sets(folds):
            results[turn] = fit(training)
            advance(1)
    return results


def _training_sets(folds: Folds) -> Iterator[tuple[Turn, Reduced]]:
    """One pass serves, unless some training set is ill conditioned or aliased.

    Then one more takes every fold's factor by QR, and those stand in for the rows. QR would fill
    in a wide categorical term, so with one of those the careful route reads the rows themselves.
    """
    rows = folds.rows
    if _is_wide(rows):
        whole, dealt = _all_rows(rows), rows.gather(folds.of)
        for repeat, fold in turns(folds):
            others = whole[dealt[repeat] != fold]
            yield (repeat, fold), Reduced(others, rows.shift, len(others))
        return

    @cache
    def factors() -> list[list[Array]]:
        parts, _ = per_fold(folds, lambda part: stacked(part.dense.T), stacked)
        return [list(all_but_each(repeat, stacked)) for repeat in parts]

    def blocks(repeat: int, fold: int, measure: Callable[[Matrix], T]) -> T:
        if isinstance(rows.design.dense_at, slice):
            return measure(Matrix(factors()[repeat][fold].T))

        def others(batch: Batch) -> T:
            return measure(batch.whitened().take(np.flatnonzero(folds.of(batch)[repeat] != fold)))

        return rows.reduce(others)

    products, sizes, _ = fold_products(folds)
    wanted = set(turns(folds))
    for repeat, parts in enumerate(products):
        for fold, cross in enumerate(all_but_each(parts)):
            if (repeat, fold) in wanted:
                training = partial(blocks, repeat, fold)
                factor, _ = factorize(cross.toarray(), training, rows.shift)
                n = folds.n - int(sizes[repeat, fold])
                yield (repeat, fold), Reduced.of(factor, rows.shift, n, training)


class Losses(NamedTuple):
    """Sums over each fold's held-out rows: repeats × folds × models.

    Attributes:
        n, weight: The rows, and Σw.
        squares, absolute, fourth: Σwe², Σw|e| and Σwe⁴.
    """

    n: Array
    weight: Array
    squares: Array
    absolute: Array
    fourth: Array


def loss_terms(errors: Array, weights: Array | None) -> Array:
    """The quantities of `Losses`, for each row."""
    ones = np.ones_like(errors)
    w = ones if weights is None else ones * weights
    return np.array([ones, w, w * errors**2, w * np.abs(errors), w * np.square(errors**2)])


def on_response_scale(back: ResponseScale, y: Array, errors: Array, smearing: Any) -> Array:
    """The errors in the response itself, from those in its transformation `y`."""
    return np.asarray(back.inverse(y) - back.mean(y - errors, smearing))


def held_out_losses(
    folds: Folds, thetas: Mapping[Turn, Array], back: ResponseScale | None, weighted: bool = True
) -> Losses:
    """The errors of each turn's models, the columns of its θ, on the rows that they did not see."""
    smearing = _smearing(folds, thetas, back) if back else {}
    models = next(iter(thetas.values())).shape[1]

    def measure(batch: Batch) -> Array:
        sums = np.zeros((len(Losses._fields), folds.repeats, folds.count, models))
        weights = batch.frame.weights if weighted else None
        for repeat, dealt in enumerate(folds.of(batch)):
            order, parts = by_fold(dealt, folds.count)
            for fold, part in parts:
                if (repeat, fold) in thetas:
                    rows = order[part]
                    errors = -batch.matrix.take(rows).dot(thetas[repeat, fold])
                    if back:
                        y = folds.rows.response(batch)[rows]
                        errors = on_response_scale(back, y, errors, smearing[repeat, fold])
                    terms = loss_terms(errors, None if weights is None else weights[rows])
                    sums[:, repeat, fold] = terms.sum(axis=-1)
        return sums

    return Losses(*folds.rows.reduce(measure))


def _smearing(folds: Folds, thetas: Mapping[Turn, Array], back: ResponseScale) -> dict[Turn, Any]:
    """Each turn's smearing terms, from its training residuals alone."""
    if back.link == "linear":
        return dict.fromkeys(thetas, ())

    def measure(batch: Batch) -> list[tuple[Array, int]]:
        dealt, sums = folds.of(batch), []
        for (repeat, fold), theta in thetas.items():
            residuals = -batch.matrix.dot(theta)[:, dealt[repeat] != fold]
            sums.append((back.residual_terms(residuals).sum(-1, keepdims=True), residuals.shape[1]))
        return sums

    sums = folds.rows.reduce(measure)
    return {turn: total / n for turn, (total, n) in zip(thetas, sums, strict=True)}

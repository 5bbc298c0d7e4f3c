"""The work of validation: each fold's refit, the shortcut for single rows, and their tables."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress

import numpy as np
import polars as pl

from betahat.arrays import Array, Indices
from betahat.design.batch import Batch
from betahat.design.demeaning import absorbed_leverage, demeaning_of
from betahat.design.folds import Folds, Turn
from betahat.errors import BetahatError
from betahat.fit.capabilities import require
from betahat.fit.fit import Fit
from betahat.linalg.lengths import RowLengths
from betahat.linalg.solution import Solution
from betahat.notes import option
from betahat.selection.candidates import Terms
from betahat.selection.losses import ErrorMeasure, FoldFits, Losses, held_out_losses
from betahat.selection.parts import training_rows
from betahat.selection.refitting import each_factor, each_turn
from betahat.selection.search import Search
from betahat.selection.space import ModelSpace
from betahat.wording import counted

# Nearer to a leverage of 1 than this, e/(1 − h) has lost too many digits.
_NEAREST_ONE = 1e-6
_MOST_REFITS = 2_500


def refits(fit: Fit, folds: Folds, lost: Counter[str]) -> FoldFits:
    """Each turn's fit of the same columns. `lost` counts those that a turn cannot estimate."""

    def theta(solution: Solution) -> Array:
        lost.update(compress(fit.design.names, fit.solution.kept & ~solution.kept))
        return solution.theta[None]

    if fit.least_squares and not fit.least_squares.demeaned:
        columns = range(len(fit.design.names))
        return FoldFits(folds, each_factor(folds, lambda rows: theta(rows.regress(columns))))
    if len(folds.turns) > _MOST_REFITS:
        raise BetahatError(
            f"This would fit the model {len(folds.turns):,} times, and the limit is "
            f"{_MOST_REFITS:,}. Use fewer folds, such as " + option("folds", 10) + "."
        )
    refit, effects = require(fit.refit, "Validation"), {}

    def by_own_solver(turn: Turn) -> Array:
        marks = folds.training_marks(*turn)
        try:
            solution, added = refit.estimates(lambda batch: marks[batch.positions()].astype(float))
        except BetahatError as error:
            raise BetahatError("One of the training sets cannot be fitted. " + str(error)) from None
        if added:
            effects[turn] = added
        return theta(solution)

    thetas = each_turn(folds, by_own_solver)
    limits = partial(fit.linear_predictor, fit.require_rows("Validation")) if fit.infinite else None
    return FoldFits(folds, thetas, effects, limits)


def searches(search: Search, folds: Folds, lost: Counter[str]) -> FoldFits:
    """As `refits`, for the terms that the search picks on each turn's training rows."""

    def theta(training: ModelSpace, terms: Terms) -> Array:
        found, kept = training.estimates(terms)
        columns = compress(search.scope.columns(terms), ~kept)
        lost.update(folds.rows.design.names[column] for column in columns)
        return found[None]

    def dividing_again(turn: Turn) -> Array:
        outcome = search.run(training_rows(folds, *turn, "training"))
        return theta(search.space(outcome.estimation)[0], outcome.models[outcome.winner].terms)

    def searching(training: ModelSpace) -> Array:
        models = search.strategy.models(training, search.criterion)
        return theta(training, models[search.winner(models, training)].terms)

    if search.criterion == "cv" or search.split is not None:
        return FoldFits(folds, each_turn(folds, dividing_again))
    return FoldFits(folds, search.each_space(folds, searching))


def _table(folds: Sequence[int | str] | Indices, losses: Losses) -> pl.DataFrame:
    n, mse, mae = losses.n.ravel().astype(np.int64), losses.mse.ravel(), losses.mae.ravel()
    return pl.DataFrame({"fold": folds, "n": n, "mse": mse, "rmse": np.sqrt(mse), "mae": mae})


def fold_table(losses: Losses, folds: Folds, *, deviance: bool) -> pl.DataFrame:
    count = len(folds.held_out)
    with np.errstate(invalid="ignore"):  # crossed clusters can leave a fold empty
        table = _table([*(folds.labels or range(1, count + 1))] * folds.repeats, losses)
        if deviance:
            table.insert_column(2, pl.Series("deviance", losses.mean_loss.ravel()))
    if folds.repeats > 1:
        table.insert_column(0, pl.Series("repeat", np.arange(table.height) // count + 1))
    return table.filter(pl.col("n") > 0)


@dataclass(frozen=True, eq=False)
class _SingleRows(Folds):
    """A fold for each of the rows at some `positions`. The others, in fold 0, are not held out."""

    positions: Indices | None = None

    def of(self, batch: Batch) -> Indices:
        positions, own = np.asarray(self.positions), batch.positions()
        return np.where(np.isin(own, positions), np.searchsorted(positions, own) + 1, 0)[None]


def leave_one_out(
    fit: Fit, folds: Folds, measure: ErrorMeasure, lost: Counter[str]
) -> tuple[pl.DataFrame, Losses]:
    """By eᵢ/(1 − hᵢ), and by a refit for each row whose leverage is all but 1."""
    if not fit.df_resid:
        raise BetahatError(
            f"With {counted(fit.n, 'row')} and as many coefficients, no row can be held out. "
            "Use fewer terms."
        )
    rows, theta = folds.rows, fit.solution.theta
    if demeaning := demeaning_of(rows):
        demeaning.require_exact("Leaving out one row", "Use " + option("folds", 10) + ".")
    leverage = RowLengths(fit.solution.basis, fit.design.dense_at)
    link, weighted, _, smearing = measure
    listed = rows.source.in_memory  # a stream's rows are too many to list

    def of_rows(batch: Batch) -> tuple[Array, Indices]:
        whitened = batch.whitened()
        remainder = 1 - leverage(whitened) - absorbed_leverage(rows, batch, whitened)
        alone = remainder < _NEAREST_ONE
        residuals = -batch.matrix.dot(theta) - fit.added_effects(batch)
        errors = residuals / np.where(alone, 1, remainder)
        if link:
            y, own = rows.response(batch), smearing.at(batch.matrix) if smearing else ()
            errors = link.observed(y) - link.mean(y - errors, own)
        terms = np.array(Losses.of(errors, batch.frame.weights if weighted else None)) * ~alone
        return terms if listed else terms.sum(axis=1, keepdims=True), batch.positions()[alone]

    terms, alone = (np.concatenate(part, axis=-1) for part in zip(*rows.map(of_rows), strict=True))
    if alone.size:
        singled = _SingleRows(rows, fit.n, len(alone) + 1, 1, 0, "", train=1.0, positions=alone)
        refitted = np.array(held_out_losses(refits(fit, singled, lost), measure))[:, 0, :, 0]
        if listed:
            terms[:, terms[0] == 0] = refitted
        else:
            terms = np.hstack([terms, refitted])
    losses = Losses(*terms)
    table = _table(np.arange(1, fit.n + 1), losses) if listed else _table(["all"], losses.total())
    return table, losses

"""Means and slopes averaged over a fit's own rows, as marginaleffects' `avg_predictions`.

Every row is given each combination of some predictors' values in turn, and keeps its own values of
the others. The rows are taken as given, so the errors are those of the estimates alone.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from betahat.arrays import Array
from betahat.data.block import Block
from betahat.design.batch import Batch
from betahat.fit.fit import Fit
from betahat.fit.means import MeanScale
from betahat.fit.predict import Predictor
from betahat.inference.marginal.axes import Axis
from betahat.inference.marginal.cells import crossed
from betahat.inference.marginal.points import (
    observed_columns,
    rates,
    repeated,
    rows_at,
    with_columns,
)
from betahat.inference.marginal.quantities import Quantities
from betahat.linalg.matrix import Matrix

# For a block, its rows of [X y], their η and their weights: the sums of a `Quantities`' parts.
_Sums = Callable[[Block, Matrix, Array, Array], tuple[Array, Array, Array]]
_Move = Callable[[Block], Block] | None


def observed_means(
    fit: Fit, axes: Sequence[Axis], on: MeanScale, move: _Move = None, *, finite: bool = False
) -> Quantities:
    """The average of the rows' means, at each combination of the axes' values, after any `move`.

    With `finite`, the rows that a generalised linear model predicts perfectly are left out.
    """

    def sums(block: Block, rows: Matrix, eta: Array, weights: Array) -> tuple[Array, Array, Array]:
        value, slope, smeared = on.expand(eta, rows)
        return rows.transposed_dot(slope * weights), value @ weights, smeared @ weights

    return _averaged(fit, axes, on, sums, move, finite)


def observed_slopes(fit: Fit, axes: Sequence[Axis], on: MeanScale, name: str) -> Quantities:
    """The average of the rows' slopes in a predictor, at each combination of the axes' values."""

    def sums(block: Block, rows: Matrix, eta: Array, weights: Array) -> tuple[Array, Array, Array]:
        first, second, smeared = on.expand(eta, rows, 1)
        of_rows = rates(fit, block, name)
        rate = of_rows.dot(fit.solution.theta) * weights
        gradient = of_rows.transposed_dot(first * weights) + rows.transposed_dot(second * rate)
        return gradient, first @ rate, smeared @ rate

    return _averaged(fit, axes, on, sums)


def _averaged(
    fit: Fit,
    axes: Sequence[Axis],
    on: MeanScale,
    sums: _Sums,
    move: _Move = None,
    finite: bool = False,
) -> Quantities:
    """One pass. Through a curved link, a single row without a prediction leaves no average.

    A separated row counts at its limit. No other row may be moved to one, as that has no error.
    """
    own = fit.require_rows("An average over the observed rows")
    points = crossed([axis.size for axis in axes]).T
    predictor = Predictor(fit) if (fit.aliased or fit.infinite) and not on.link.linear else None

    def measure(batch: Batch) -> tuple[float, Array, Array, Array]:
        block = Block(0, batch.n, observed_columns(fit.design, batch))
        weights, effects, parts = fit.averaging_weights(batch), fit.held_effects(batch), []
        observed = fit.linear_predictor(own, batch) if fit.infinite else np.zeros(batch.n)
        if finite:
            weights = weights * np.isfinite(observed)
        for point in points:
            moved = with_columns(block, repeated(axes, point, batch.n))
            rows = rows_at(fit, move(moved) if move else moved)
            eta = rows.dot(fit.solution.theta) + effects
            if predictor:
                estimable = predictor.estimable(rows, predictor.leverage(rows))
                eta = predictor.or_limit(eta, rows, estimable)
                eta[np.isinf(eta) & (eta != observed)] = np.nan
                eta[weights == 0] = 0
            parts.append(sums(moved, rows, eta, weights))
        gradients, values, smeared = map(np.array, zip(*parts, strict=True))
        return float(weights.sum()), gradients, values, smeared

    total, gradients, values, smeared = own.counted().reduce(measure)
    return Quantities(np.nan_to_num(gradients) / total, values / total, smeared / total)

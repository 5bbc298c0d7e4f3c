"""A generalised linear model's rows, summed in the order of their fitted means."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from betahat.arrays import Array, Indices
from betahat.data.summaries import Moments
from betahat.design.batch import Batch
from betahat.fit.capabilities import require
from betahat.fit.fit import Fit

_CELLS = 2**14
# The cells are even in asinh of the standardised η, out to this many units on each side.
_REACH = 5.0


class PredictorSpread(NamedTuple):
    """The mean and the standard deviation of the finite linear predictors."""

    centre: float
    spread: float

    def standardized(self, eta: Array) -> Array:
        return (eta - self.centre) / self.spread

    def cells(self, eta: Array) -> Indices:
        places = (np.arcsinh(self.standardized(eta)) / _REACH + 1) * (_CELLS / 2) + 0.5
        return np.clip(places, 0, _CELLS - 1).astype(np.intp)


def even_groups(sizes: Array, count: int) -> Indices:
    """For cells in order, runs of about the same total size."""
    middles = (np.cumsum(sizes) - sizes / 2) / (sizes.sum() or 1)
    return np.minimum(middles * count, count - 1).astype(np.intp)


class FittedCells(NamedTuple):
    """Weighted sums in narrow cells of η. They depend neither on the blocks nor on their order.

    Attributes:
        observed, expected, variance: The sums of y, of μ and of V(μ).
        binary: Whether every response is 0 or 1.
    """

    scale: PredictorSpread
    weight: Array
    observed: Array
    expected: Array
    variance: Array
    binary: bool

    @classmethod
    def of(cls, fit: Fit, purpose: str) -> FittedCells:
        """Sum the cells in two passes: one for their `scale`, and one for the sums."""
        variance, rows = require(fit.distribution, purpose).variance, fit.require_rows(purpose)

        def moments(batch: Batch) -> Moments:
            eta = fit.linear_predictor(rows, batch)
            return Moments(eta[np.isfinite(eta)])

        found = rows.reduce(moments)
        scale = PredictorSpread(found.mean, found.sd if found.sd > 1e-9 * abs(found.mean) else 1.0)

        def sums(batch: Batch) -> tuple[Array, int]:
            eta, y = fit.linear_predictor(rows, batch), rows.response(batch)
            cells, mean = scale.cells(eta), fit.link.mean(eta)
            parts = (batch.weights * each for each in (1, y, mean, variance(mean)))
            totals = np.array([np.bincount(cells, each, _CELLS) for each in parts], float)
            return totals, int(np.count_nonzero((y != 0) & (y != 1)))

        (weight, observed, expected, spread), others = rows.reduce(sums)
        return cls(scale, weight, observed, expected, spread, not others)

    def groups(self, most: int, least: float = 5.0) -> Indices:
        """Each cell's group. Groups have about the same variance in all, and at `least` so much.

        Groups of equal size would leave the lowest almost no events when events are rare.
        """
        return even_groups(self.variance, int(np.clip(self.variance.sum() / least, 1, most)))

    def roc(self) -> tuple[Array, Array, float]:
        """The false and true positive rates as the threshold falls, and the area under them."""
        used = np.flatnonzero(self.weight)[::-1]
        false, true = (
            np.append(0, np.cumsum(each[used])) / each.sum()
            for each in (self.weight - self.observed, self.observed)
        )
        return false, true, float(np.diff(false) @ (true[1:] + true[:-1]) / 2)

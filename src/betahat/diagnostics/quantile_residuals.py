"""Randomised quantile residuals (Dunn and Smyth 1996), which are normal if a model is right."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from betahat.arrays import EPSILON, Array
from betahat.data.sampling import row_uniforms
from betahat.design.batch import Batch
from betahat.design.rows import Rows
from betahat.fit.fit import Fit


class QuantileResiduals(NamedTuple):
    """The normal quantile of each response's place in its fitted distribution.

    Attributes:
        steps: Whether the responses are counts, whose place is drawn within its step.
        weighted: Whether a row's weight is part of its distribution, and not a number of copies.
    """

    rows: Rows
    cumulative: Callable[[Array, Array, Array], Array]
    steps: bool
    weighted: bool
    seed: int

    @classmethod
    def of(cls, fit: Fit, seed: int) -> QuantileResiduals | None:
        """None for a fit that assumes no distribution."""
        distribution, rows = fit.distribution, fit.require_rows("This plot")
        if not (distribution and distribution.cumulative and fit.likelihood):
            return None
        weighted = not distribution.counts
        if distribution.chance and fit.weights:
            weighted = bool(rows.reduce(lambda batch: np.count_nonzero(rows.response(batch) % 1)))
        steps = distribution.chance or distribution.counts
        return cls(rows, distribution.cumulative, steps, weighted, seed)

    def __call__(self, batch: Batch, mean: Array) -> Array:
        y, weights = self.rows.response(batch), batch.weights if self.weighted else np.ones(batch.n)
        place = self.cumulative(y, mean, weights)
        if self.steps:
            below = np.where(y > 0, self.cumulative(np.fmax(y - 1 / weights, 0), mean, weights), 0)
            place = below + row_uniforms(batch.positions(), self.seed) * (place - below)
        return np.asarray(special.ndtri(np.clip(place, EPSILON, 1 - EPSILON)))

"""What leaving out one row would do, without refitting (Belsley, Kuh and Welsch 1980).

For a generalised linear model these are one-step approximations (Pregibon 1981; Williams 1987).
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from betahat.arrays import Array
from betahat.covariance.meat import LEVERAGE_ONE
from betahat.design.batch import Batch
from betahat.design.demeaning import absorbed_leverage
from betahat.fit.capabilities import Residuals
from betahat.fit.fit import Fit
from betahat.linalg.lengths import RowLengths
from betahat.linalg.matrix import Matrix

# A Cook's distance of 1 moves the estimates to about the edge of their 50% confidence region.
LARGE_COOKS_D = 1.0


class InfluenceMeasures(NamedTuple):
    """For leverage h, k coefficients and s₍ᵢ₎ the residual standard deviation without the row.

    Under least squares, the deviance residual d and Pearson's residual e are the same.

    Attributes:
        std_resid: d/(s√(1 − h)).
        student_resid: ±√(d² + e²h/(1 − h))/s₍ᵢ₎, where s₍ᵢ₎ is 1 if the dispersion is known.
        cooks_d: e²h/(ks²(1 − h)²).
        dffits: d√h/(s₍ᵢ₎(1 − h)).
    """

    leverage: Array
    std_resid: Array
    student_resid: Array
    cooks_d: Array
    dffits: Array


class Deletion:
    """The `InfluenceMeasures` of any block of a fit's rows."""

    def __init__(self, fit: Fit) -> None:
        self._fit, self._leverage = fit, RowLengths(fit.solution.basis, fit.design.dense_at)
        self._rows, self._rank = fit.require_rows("This"), fit.rank + fit.absorbed_rank
        self._df, self._known_dispersion = fit.df_resid, False
        if deviance := fit.deviance_tests:
            self._total, dispersion = deviance.value, deviance.dispersion
            self._known_dispersion = math.isinf(deviance.df)
        else:
            self._total = math.nan if fit.perfect else fit.solution.rss
            dispersion = self._total / (fit.df_resid or math.nan)
        self._sigma = math.sqrt(dispersion) or math.nan

    def __call__(
        self, batch: Batch, whitened: Matrix, known: Residuals | None = None
    ) -> InfluenceMeasures:
        """The batch's measures. Its `weighted_residuals` may be `known` already."""
        leverage = self._leverage(whitened)
        leverage += absorbed_leverage(self._rows, batch, whitened)
        remainder = 1 - leverage
        pinned = leverage > LEVERAGE_ONE
        leverage[pinned], remainder[pinned] = 1, np.nan
        deviance, pearson = known or self._fit.weighted_residuals(batch, whitened)
        odds, standard = np.abs(leverage / remainder), deviance / np.sqrt(remainder)
        squares = standard**2
        student, pull = standard, squares * odds
        if pearson is not deviance:  # otherwise the general formulas reduce to those above
            pull = pearson**2 * odds
            student = np.copysign(np.sqrt(deviance**2 + pull), deviance)
            pull /= remainder
        with np.errstate(divide="ignore", invalid="ignore"):  # without a row, it may be perfect
            inverse = np.sqrt((self._df - 1 or math.nan) / np.maximum(self._total - squares, 0))
            student = student if self._known_dispersion else student * inverse
            dffits = standard * inverse * np.sqrt(odds)
        cooks_d = pull * (1 / (self._sigma**2 * (self._rank or math.nan)))
        return InfluenceMeasures(leverage, standard * (1 / self._sigma), student, cooks_d, dffits)

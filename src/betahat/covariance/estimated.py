"""Model-based covariances that allow for having estimated the errors' variances and correlations.

In the orthonormal basis the covariance is σ²I at the estimates. Write their sampling error as
independent parts of variance 2. Part i moves the covariance by σ²Sᵢ, and these *sensitivities* Sᵢ
are all that the degrees of freedom need. With σ alone, S = I/√(n − k), and the tests are exact.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from betahat.arrays import Array
from betahat.covariance.covariance import Covariance, widening_df
from betahat.linalg.factor import skipping_cholesky
from betahat.linalg.solution import Solution

_LEAST_PIVOT = 1e-6
_NEGLIGIBLE = 1e-5


@dataclass(frozen=True, eq=False)
class Satterthwaite(Covariance):
    """Satterthwaite's (1946) degrees of freedom, as lmerTest. `df` is their bound, n − k.

    Attributes:
        sensitivities: The Sᵢ, stacked.
        solution: The fit's, which says how the basis relates to the coefficients.
        shortfall: The share by which estimated weights leave the covariance too small (Kackar and
            Harville 1984), if the degrees of freedom make up for it. They then fall until a 95%
            interval is as wide as it would be with that added.
    """

    df_varies: ClassVar[bool] = True

    sensitivities: Array = field(kw_only=True)
    solution: Solution = field(kw_only=True)
    shortfall: Array | None = field(default=None, kw_only=True)

    def df_each(self, loadings: Array) -> Array:
        """2v²/Var(v) for each function's estimated variance v, which is (aᵀa)²/Σ(aᵀSᵢa)²."""
        squares = np.vecdot(loadings, loadings)
        moves = sum(np.vecdot(loadings @ each, loadings) ** 2 for each in self.sensitivities)
        df = np.divide(squares**2, moves, np.full(len(loadings), float(self.df)), where=moves > 0)
        df = np.maximum(df, 1)  # as for any sum of squares; the formula fails near a boundary
        if self.shortfall is not None:
            share = np.vecdot(loadings @ self.shortfall, loadings) / np.maximum(squares, 1e-300)
            short = share > _NEGLIGIBLE
            df[short] = widening_df(df[short], np.sqrt(1 + share[short]))
        return np.asarray(df)

    def wald(self, directions: Array, gaps: Array) -> tuple[float, float]:
        """The F whose mean is that of independent squared t statistics (Fai and Cornelius 1996)."""
        statistic = super().wald(directions, gaps)[0]
        each = self.df_each(self._principal_axes(directions))
        if each.min() <= 2:  # F has no mean to match
            return statistic, float(each.min())
        return statistic, float(2 + len(each) / (1 / (each - 2)).sum())

    def _principal_axes(self, directions: Array) -> Array:
        """The principal axes of the hypothesis, written with each row led by one coefficient."""
        coordinates = self.solution.coordinates
        rows = directions @ self.solution.shift.unshifted(coordinates)[:, :-1]
        scaled = rows / np.maximum(np.linalg.norm(coordinates[:, :-1], axis=0), 1e-300)
        cross = scaled.T @ scaled
        least = _LEAST_PIVOT * np.sqrt(np.maximum(cross.diagonal(), 1))
        leading = np.flatnonzero(skipping_cholesky(cross, least).diagonal())[: len(rows)]
        return np.asarray(np.linalg.svd(rows[:, leading])[0].T @ directions)

    def to_saved(self, coefficients: Array, constant: Array | None) -> dict[str, Any]:
        saved = super().to_saved(coefficients, constant)
        del saved["solution"]
        return saved | {"sensitivities": self.sensitivities.reshape(len(self.sensitivities), -1)}


@dataclass(frozen=True, eq=False)
class KenwardRoger(Satterthwaite):
    """Kenward and Roger's (1997) tests, as pbkrtest. `root` holds their inflated covariance."""

    def wald(self, directions: Array, gaps: Array) -> tuple[float, float]:
        """F, rescaled so that its approximate mean and variance are an F distribution's."""
        statistic, q = Covariance.wald(self, directions, gaps)[0], len(gaps)
        within = directions @ self.sensitivities @ directions.T
        a1, a2 = 2 * (np.trace(within, axis1=1, axis2=2) ** 2).sum(), 2 * (within**2).sum()
        if a1 >= q * a2 * (1 - 1e-6):  # one stratum, where the test is exact
            return statistic, float(2 * q / a2)
        b = (a1 + 6 * a2) / (2 * q)
        g = ((q + 1) * a1 - (q + 4) * a2) / ((q + 2) * a2)
        c1, c2, c3 = np.array([g, q - g, q + 2 - g]) / (3 * q + 2 * (1 - g))
        rho = (1 - a2 / q) ** 2 * (1 + c1 * b) / (q * (1 - c2 * b) ** 2 * (1 - c3 * b))
        df = float(4 + (q + 2) / (q * rho - 1))
        scale = (1 - a2 / q) * df / (df - 2)
        return (float(statistic * scale), df) if df > 0 and scale > 0 else (math.nan, self.df)

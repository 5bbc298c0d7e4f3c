"""The joint covariance of estimates from several models, whose equations are stacked."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import numpy as np

from betahat.arrays import Array
from betahat.covariance.covariance import SINGULAR, UNSEEN, Covariance, hotelling

# The name of the kind that is corrected for leverage and has Satterthwaite's degrees of freedom.
CORRECTED = "corrected"


@dataclass(frozen=True, eq=False)
class Stacked(Covariance):
    """Its `root` has a row for each estimate, and loadings are weights on the estimates.

    `df` is n − k, or the clusters less one, which no function exceeds.

    Attributes:
        own_df: Each estimate's degrees of freedom; NaN for one that has no standard error.
    """

    df_varies: ClassVar[bool] = True

    own_df: Array = field(kw_only=True)

    @cached_property
    def variances(self) -> Array:
        """Those of the estimates."""
        assert self.root is not None
        return np.asarray(np.vecdot(self.root, self.root))

    @cached_property
    def _noise(self) -> float:
        return 0.0  # the estimates have their own units, so `spread` judges each by its parts

    def spread(self, loadings: Array) -> Array:
        """Zero for a difference of estimates that are the same but for rounding."""
        spread = super().spread(loadings)
        spread[np.vecdot(spread, spread) < UNSEEN * (loadings**2 @ self.variances)] = 0
        return spread

    def df_each(self, loadings: Array) -> Array:
        """Satterthwaite's for a sum of independent estimates, and otherwise the least of theirs."""
        df = np.where(loadings != 0, self.own_df, np.inf).min(axis=1)
        if self.name != CORRECTED or (np.count_nonzero(loadings, axis=1) < 2).all():
            return np.asarray(df)
        parts = loadings**2 * self.variances
        total = parts.sum(axis=1)
        covariances = self.std_error(loadings) ** 2 - total
        independent = (total > 0) & (np.abs(covariances) <= SINGULAR * total) & ~np.isnan(df)
        shares = parts[independent] / total[independent, None]
        pooled = 1 / np.nansum(shares**2 / self.own_df, axis=1)
        df[independent] = np.clip(pooled, df[independent], self.df)
        return np.asarray(df)

    def wald(self, directions: Array, gaps: Array) -> tuple[float, float]:
        statistic, q, df = self.wald_of_free(directions, gaps)
        return (statistic, df) if q == len(gaps) else (np.nan, self.df)

    def wald_of_free(self, loadings: Array, gaps: Array) -> tuple[float, int, float]:
        """F and both its degrees of freedom, for the q combinations of these that vary freely.

        Under Satterthwaite's degrees of freedom it is Hotelling's T², on the η of a Wishart matrix
        that varies as much as q independent variances would.
        """
        # Measure each against the estimates' own errors, beside which rounding is negligible.
        scale = np.sqrt(np.abs(loadings) @ self.variances)
        variances, axes = np.linalg.eigh(self.matrix(loadings / scale[:, None]))
        free = axes[:, variances > SINGULAR].T / scale
        if not (q := len(free)) or len(gaps) > self.df:
            return np.nan, len(gaps), self.df
        statistic, df = super().wald(free @ loadings, free @ gaps)
        if self.name == CORRECTED:
            eta = (q + 1) / 2 / float(np.mean(1 / self.df_each(loadings)))
            statistic, df = hotelling(statistic, q, min(eta, self.df), self.df)
        return statistic, q, df

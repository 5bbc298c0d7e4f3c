"""Tables and tests for estimates from several models, which share one covariance."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from betahat.arrays import Array
from betahat.covariance.stacked import Stacked
from betahat.results import Test, estimate_table, f_test


class JointEstimates(NamedTuple):
    """The estimates of several models (a row each), and the covariance of them all."""

    estimates: Array
    covariance: Stacked

    def _combined(self, mix: ArrayLike) -> tuple[Array, Array, Array]:
        """Each contrast's loadings, value and df under each row of `mix`, which weights models."""
        blocks = np.atleast_2d(mix)[:, None, :, None] * np.eye(self.estimates.shape[1])[:, None]
        k, flat = blocks.reshape(-1, self.estimates.size), self.estimates.ravel()
        values = np.where(np.abs(k) @ np.isnan(flat), np.nan, k @ np.nan_to_num(flat))
        return k, values, self.covariance.df_each(k)

    @property
    def std_errors(self) -> Array:
        """Those of the `estimates`."""
        variances = self.covariance.variances.reshape(self.estimates.shape)
        return np.where(np.isnan(self.estimates), np.nan, np.sqrt(variances))

    def with_errors(self, std_errors: Array, df: Array) -> JointEstimates:
        """The same estimates and correlations, under other standard errors."""
        scale = np.nan_to_num(std_errors / np.where(self.std_errors > 0, self.std_errors, np.inf))
        root = self.covariance.spread(np.diag(scale.ravel()))
        df = np.where(np.isnan(std_errors), np.nan, df).ravel()
        return self._replace(covariance=replace(self.covariance, root=root, own_df=df))

    def table(
        self, terms: Sequence[str], mix: ArrayLike, names: list[str], level: float
    ) -> pl.DataFrame:
        """An estimate table. With several contrasts' `names`, each term has a row for each."""
        loadings, values, df = self._combined(mix)
        errors = np.where(np.isnan(values + df), np.nan, self.covariance.std_error(loadings))
        table = estimate_table([term for term in terms for _ in names], values, errors, df, level)
        contrast = pl.Series("contrast", names * len(terms))
        return table.insert_column(1, contrast) if names[1:] else table

    def test(self, title: str, mix: ArrayLike) -> Test:
        """The Wald test that the combinations are all zero, of those that have standard errors."""
        covariance, (loadings, values, df) = self.covariance, self._combined(mix)
        known = ~np.isnan(values + df) & (np.abs(loadings) @ covariance.variances > 0)
        statistic, q, df_denom = covariance.wald_of_free(loadings[known], values[known])
        return f_test(title, statistic, q, df_denom)

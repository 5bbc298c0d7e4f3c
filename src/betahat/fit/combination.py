"""Linear functions of a fit's coefficients, from which tests, means and effects are made."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from betahat.arrays import Array, Mask
from betahat.covariance.covariance import Covariance
from betahat.linalg.solution import Solution
from betahat.results import estimate_table


def is_estimable(rows: Array, solution: Solution, loadings: Array | None = None) -> Mask:
    """Whether each row's value is the same whichever aliased column is dropped."""
    loadings = rows @ solution.basis if loadings is None else loadings
    null, slack = solution.null_space()
    allowed = np.outer(np.linalg.norm(loadings, axis=1), slack)
    return np.asarray((np.abs(rows @ null) <= allowed).all(axis=1))


class Combinations(NamedTuple):
    """Some linear functions of β.

    Attributes:
        estimate: Their values, with NaN where the data cannot estimate one.
        loadings: A row for each, in the orthonormal basis.
        estimable: Whether each is the same for every least-squares solution.
    """

    estimate: Array
    loadings: Array
    estimable: Mask
    covariance: Covariance

    @classmethod
    def of(cls, rows: Array, solution: Solution, covariance: Covariance) -> Combinations:
        loadings = rows @ solution.basis
        estimable = is_estimable(rows, solution, loadings)
        estimate = np.where(estimable, rows @ solution.theta, np.nan)
        return cls(estimate, loadings, estimable, covariance)

    @property
    def std_error(self) -> Array:
        return np.where(self.estimable, self.covariance.std_error(self.loadings), np.nan)

    @property
    def vcov(self) -> Array:
        both = np.outer(self.estimable, self.estimable)
        return np.where(both, self.covariance.matrix(self.loadings), np.nan)

    @property
    def df(self) -> float | Array:
        return self.covariance.df_each(self.loadings)

    def table(self, terms: Sequence[str], level: float = 0.95) -> pl.DataFrame:
        """The estimate table, under the fit's covariance and degrees of freedom."""
        return estimate_table(terms, self.estimate, self.std_error, self.df, level)

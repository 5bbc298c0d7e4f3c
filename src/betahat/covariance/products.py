"""The sandwich of any estimator, from each row's part in its estimates.

A fit's own covariance is made here, and so is that of several estimators stacked together:

    def measure(batch):
        return ScoreProducts(influences(batch), clusters=cluster_codes(rows, batch, cluster))

    covariance = rows.reduce(measure).matrix("CR1", DegreesOfFreedom(n, rank))
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from betahat.arrays import Array, Indices
from betahat.covariance.degrees import DegreesOfFreedom
from betahat.covariance.meat import LEVERAGE_ONE
from betahat.covariance.serial import default_lags, window_sums
from betahat.design.batch import Batch
from betahat.design.rows import Rows
from betahat.linalg.groups import GroupSums
from betahat.linalg.matrix import Matrix

# The power of 1 − h that divides each residual.
LEVERAGE_POWERS = {"HC2": 0.5, "HC3": 1.0}


class ClusterCodes(NamedTuple):
    """Each row's cluster, among the `total` that all the blocks have."""

    codes: Indices
    total: int


def cluster_codes(rows: Rows, batch: Batch, name: str | None) -> ClusterCodes | None:
    """The clusters of a batch's rows; None without a `name`."""
    if name is None:
        return None
    return ClusterCodes(rows.group_codes(batch, name), len(rows.groups[name]))


def leverage_factors(kind: str, leverage: Array) -> Array:
    """What each residual is multiplied by: (1 − h)^(−1/2) under HC2, and 1/(1 − h) under HC3.

    A row of leverage 1 has no residual, and its factor is 0.
    """
    power = LEVERAGE_POWERS.get(kind, 0.0)
    return np.where(leverage > LEVERAGE_ONE, 0.0, np.maximum(1 - leverage, 1e-16) ** -power)


class ScoreProducts:
    """Σssᵀ, for the scores s of rows or their sums within clusters. They add over blocks.

    Args:
        columns: A column for each estimate. An array has the rows last.
        residuals: What each row is multiplied by, unless the `columns` are the scores themselves.
        clusters: The rows' clusters, unless they are independent.
    """

    def __init__(
        self,
        columns: Matrix | Array,
        residuals: Array | None = None,
        clusters: ClusterCodes | None = None,
    ) -> None:
        x = columns if isinstance(columns, Matrix) else Matrix(np.atleast_2d(columns))
        self.clusters = clusters.total if clusters else None
        self._sums: Any
        if clusters:
            self._sums = GroupSums(x, np.ones(x.n) if residuals is None else residuals, *clusters)
        else:
            self._sums = (x if residuals is None else x.scaled(residuals)).cross()

    def __add__(self, other: ScoreProducts) -> ScoreProducts:
        self._sums += other._sums
        return self

    def sums(self) -> Matrix:
        """A row of summed scores for each cluster."""
        sums: Matrix = self._sums.matrix()
        return sums

    def total(self, through: Callable[[Matrix], Matrix] | None = None) -> Array:
        """Σssᵀ. The clusters' sums may first be taken `through` a change of columns."""
        if self.clusters is None:
            return np.asarray(self._sums.toarray())
        return (through(self.sums()) if through else self.sums()).cross().toarray()

    def matrix(self, kind: str, degrees: DegreesOfFreedom) -> Array:
        """The covariance of estimates whose influences these are, with the factor of `kind`."""
        return self.total() * degrees.factor(kind, self.clusters)


def replicated_variances(
    kind: str,
    degrees: DegreesOfFreedom,
    reach: Array,
    residuals: Array,
    clusters: ClusterCodes | None = None,
) -> Array:
    """The sandwich's diagonal for many responses at once: replicates × estimates.

    Estimate j errs by Σᵢ reach[j, i]·εᵢ, and a row of `residuals` stands for one replicate's ε.
    """
    factor, (_, n) = degrees.factor(kind, clusters.total if clusters else None), reach.shape
    if clusters:
        sums = (ScoreProducts(residuals, row, clusters).sums().dense for row in reach)
    elif kind == "HAC":
        lags = default_lags(n)
        factor /= lags + 1
        scores = (Matrix(residuals * row) for row in reach)
        sums = (window_sums(each, np.arange(n + lags), lags).dense for each in scores)
    else:
        return factor * residuals**2 @ reach.T**2
    return factor * np.column_stack([np.vecdot(each, each) for each in sums])

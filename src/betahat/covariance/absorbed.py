"""What the sandwiches need of absorbed effects, to equal those of the model with indicators."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from betahat.arrays import Array
from betahat.covariance.covariance import Covariance
from betahat.design.batch import Batch
from betahat.design.demeaning import MOST_EXACT, Demeaning, demeaning_of, effect_values
from betahat.design.rows import Rows
from betahat.linalg.matrix import Matrix
from betahat.linalg.solution import Solution

_MOST_CELLS = 10**8


def nested_parameters(rows: Rows, clusters: Sequence[str]) -> int:
    """The absorbed parameters that CR1's k leaves out, because they lie within clusters.

    As in fixest, those are intercepts only: varying slopes still count.
    """
    if not (clusters and (found := demeaning_of(rows))):
        return 0
    nested = np.any([found.nested_in(rows, name) for name in clusters], axis=0)
    left_out = np.where(nested, [len(each.levels) for each in found.effects], 1)
    return max(found.parameters - int((found.system.ranks() - left_out).sum()), 0)


def absorbs_clusters(rows: Rows, cluster: str | None) -> bool:
    """Whether the effects fit each cluster's mean, so that the intercept has no variance."""
    return bool(cluster and (found := demeaning_of(rows)) and any(found.nested_in(rows, cluster)))


def with_level_error(
    covariance: Covariance, rows: Rows, solution: Solution, clusters: Sequence[str]
) -> Covariance:
    """The covariance, with an error for the overall level if the effects fit each cluster's mean.

    The residuals then sum to zero in every cluster. But the level is the mean of the effects over
    a sample of clusters, so its variance is that of a mean: Σs²/(1 − w/W) over W², for a cluster of
    weight w whose effects sum to s about the mean. That includes each effect's own error.
    """
    found, undefined = demeaning_of(rows), covariance.undefined
    if found is None or undefined is None or not solution.rank:
        return covariance
    values, squares = effect_values(found.coefficients, solution.theta), 0.0
    for name in clusters:
        for f, codes in enumerate(found.clusters_of_levels(rows, name)):
            if codes is not None:
                weights = np.bincount(codes, found.system.own[f][:, 0, 0])
                sums = np.bincount(codes, found.system.level_totals(f, values))
                squares += sums @ (sums / np.maximum(weights.sum() - weights, 1e-300))
                break
    if not squares:
        return covariance
    others = undefined[:, undefined[1:].any(axis=0)]
    return replace(covariance, undefined=others if others.size else None, between=squares**0.5)


def weights_only(rows: Rows) -> bool:
    """Whether nothing but the rows' own weights rescales or decorrelates them."""
    return all(isinstance(each, Demeaning) for each in rows.transforms)


class WithEffects:
    """Orthonormal columns for X and the effects together. It stands in for a `Rotation`.

    Without weights, an effect that is nested in the clusters changes nothing in CR2 and can be left
    out (Pustejovsky and Tipton 2018, theorem 2). Given a `cluster`, that is done for the largest,
    whose levels are then unlimited.

    Attributes:
        indicators: How many of the largest effect's columns are kept.
        columns_to_a_level: That effect's indicator and slopes.
    """

    def __init__(
        self, rows: Rows, found: Demeaning, solution: Solution, cluster: str | None
    ) -> None:
        self._found, self._basis, system = found, solution.basis, found.system
        plain = rows.frame_spec.weights is None or not weights_only(rows)
        omitted = plain and cluster and found.nested_in(rows, cluster)[system.first]
        self.indicators = 0 if omitted else system.own[system.first][..., 0].size
        self.columns_to_a_level = system.own[system.first].shape[1]
        self._clusters, self._n = len(rows.groups[cluster]) if cluster else 1, found.counts.used

    @property
    def levels(self) -> int:
        """The effects' columns that are spelled out."""
        return self.indicators + self._found.system.size

    @property
    def affordable(self) -> bool:
        width = self.levels + self._basis.shape[1]
        dense = width - self.indicators
        return (
            self.levels <= MOST_EXACT
            and min(self._n, self._clusters * width) * dense <= _MOST_CELLS
        )

    @property
    def dense_width(self) -> int:
        return int(self._basis.shape[1] - bool(self.indicators) + self._found.system.root.shape[1])

    @property
    def axes(self) -> Array:
        """Takes the fit's loadings to loadings on these columns."""
        rank = self._basis.shape[1]
        axes = np.eye(rank, self.dense_width + self.indicators, -bool(self.indicators))
        if self.indicators:  # they span the intercept, which has no column of its own
            axes[0, self.dense_width :] = self._found.system.constant()
        return axes

    def __call__(self, batch: Batch, x: Matrix) -> Matrix:
        from scipy.sparse import csr_array, hstack

        codes, values = zip(*(each.rows(batch) for each in self._found.effects), strict=True)
        head, rest = self._found.system.orthonormal(codes, [v * x.dense[0] for v in values])
        dense = np.vstack([x.dot(self._basis[:, bool(self.indicators) :]), rest.T])
        if not self.indicators:
            return Matrix(dense)
        sparse = hstack([csr_array(dense.shape[::-1]), head], format="csr")
        return Matrix(dense, np.arange(len(dense)), sparse)

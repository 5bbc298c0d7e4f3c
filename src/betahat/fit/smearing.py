"""Duan's (1983) smearing estimate: what a mean of a transformed response needs of the residuals.

The estimate is a mean over the residuals, so it has an error of its own, and it holds only where
they have the same spread. `spread` measures both.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from betahat.arrays import Array
from betahat.covariance.covariance import Covariance
from betahat.data.saved import Saved, check_field
from betahat.fit.links import Link
from betahat.linalg.matrix import Matrix
from betahat.linalg.solution import Solution
from betahat.results import t_quantile

MOST_GROUPS = 50
# A sample that misses the long tail understates the skewness. This multiple was chosen by
# simulation, so that intervals cover with lognormal errors from 20 rows up.
_SKEWNESS_MULTIPLE = 2.5


class Smearing(NamedTuple):
    """The means of a link's residual terms, in one group of rows or several.

    Attributes:
        means: Groups × terms.
        errors: For each group, rows that are independent standard errors of its `means`.
        skewness: That of each mean's sampling distribution.
        shortfall: By how many standard errors each mean is low, as fitting shrinks the residuals.
        df: Each group's degrees of freedom.
        centres: Each group's mean row, as loadings. An error in β̂ moves the group's residuals by
            as much as its mean fitted value, and the two cancel in a smeared mean.
        correlation: That of the first term with the residuals themselves.
        membership: A shifted row of [X y 1] times this gives its share in each group.
        by: The term whose levels are the groups; empty if there is one group.
        contradiction: Why no smearing holds for these residuals; empty if it does.
    """

    means: Array
    errors: Array
    skewness: Array
    shortfall: Array
    df: Array
    centres: Array
    correlation: float
    membership: Array
    by: str = ""
    contradiction: str = ""

    @classmethod
    def without_errors(
        cls, means: Array, membership: Array, by: str, contradiction: str
    ) -> Smearing:
        """For a model that has no standard errors."""
        none = np.empty((len(means), 0))
        return cls(means, none, none, none, none, none, math.nan, membership, by, contradiction)

    def shares(self, rows: Matrix) -> Array:
        """Groups × rows. A row that averages over groups has a share in each."""
        return group_shares(self.membership, rows)

    def at(self, rows: Matrix) -> Array:
        """The `means` of each row's group: terms × rows."""
        return self.means.T @ self.shares(rows)

    def centred(
        self, loadings: Array, slopes: Array, covariance: Covariance
    ) -> tuple[Array, Array]:
        """Some quantities' loadings about the centres, and what their first error gains from them.

        `slopes` has each one's derivative in η, by group. Under clusters or a robust covariance,
        the slopes' errors can be correlated with that of the mean residual. That part of them is
        moved to the smearing's first error, so that the two parts are independent.
        """
        if covariance.rests_on_undefined(self.centres).any():
            # The level has no standard error, so nor does what depends on it. A ratio still has.
            return loadings, np.zeros(len(loadings))
        loadings = loadings - np.nan_to_num(slopes) @ self.centres
        spread = covariance.spread(self.centres[:1])[0]
        if self.by or not (size := np.linalg.norm(spread)) > 0:
            return loadings, np.zeros(len(loadings))
        shared = covariance.spread(loadings) @ spread / size
        removed = shared * (1 - math.sqrt(1 - self.correlation**2)) / size
        return loadings - np.outer(removed, self.centres[0]), shared * self.correlation

    def multiples(self, level: float) -> tuple[Array, Array]:
        """How many of each of the `errors` an interval reaches below and above an estimate.

        A sample that misses the long tail has a low mean and a low standard error too. The first
        term of the Cornish–Fisher expansion of t (Johnson 1978) lengthens that side, and so does
        the `shortfall`.
        """
        t = t_quantile(level, self.df)[:, None]
        extra = _SKEWNESS_MULTIPLE * self.skewness * (2 * t**2 + 1) / 6 + self.shortfall
        return (t + np.maximum(-extra, 0)).ravel(), (t + np.maximum(extra, 0)).ravel()


def group_shares(membership: Array, rows: Matrix) -> Array:
    """See `Smearing.shares`."""
    return np.asarray(rows.dot(membership[:-1]) + membership[-1, :, None])


def sampling_errors(first: Array, second: Array, third: Array) -> tuple[Array, Array]:
    """From raw moments by group: a triangular root of the terms' covariance, and their skewness."""
    with np.errstate(all="ignore"):
        rest = second - first[:, :, None] * first[:, None]
        variance, root = rest.diagonal(axis1=1, axis2=2).copy(), np.zeros_like(rest)
        skewness = (third - 3 * first * variance - first**3) / variance**1.5
        # Cholesky's steps, which here must pass over a term that does not vary.
        for k in range(first.shape[1]):
            varies = ~(rest[:, k, k, None] <= 1e-12 * variance[:, k, None])
            root[:, k] = np.where(varies, rest[:, k] / np.sqrt(rest[:, k, k, None]), 0)
            rest = rest - root[:, k, :, None] * root[:, k, None]
    return root, np.where(variance > 0, skewness, 0)


def normal_smearing(link: Link, means: tuple[float, ...], solution: Solution, n: int) -> Smearing:
    """For a fit that kept only the `means`: their errors if the residuals are normal.

    The part of each term that is linear in the residuals is then already in β̂'s covariance.
    """
    df = max(n - solution.rank, 1)
    nodes, weights = special.roots_hermitenorm(20)
    weights = weights / weights.sum()
    terms = link.residual_terms(nodes * math.sqrt(solution.rss / df))
    terms = terms - np.outer(terms @ (weights * nodes), nodes)
    terms = terms - (terms @ weights)[:, None]
    moments = (terms @ weights, (terms * weights) @ terms.T, terms**3 @ weights)
    errors, skewness = sampling_errors(*(moment[None] for moment in moments))
    whole = np.append(np.zeros(len(solution.theta)), 1.0)[:, None]
    errors, skewness = errors / math.sqrt(df), skewness / math.sqrt(n) / _SKEWNESS_MULTIPLE
    centres = np.zeros((1, solution.rank))
    return Smearing(
        np.array([means]),
        errors,
        skewness.clip(-0.4, 0.4),
        0 * skewness,
        np.array([df], float),
        centres,
        0.0,
        whole,
    )


def smearing_from_saved(saved: Saved, terms: int, solution: Solution) -> Smearing:
    """The inverse of `Smearing._asdict`."""
    means = saved.array("means", None, terms, finite=False)
    check_field(0 < (count := len(means)) <= MOST_GROUPS, "smearing")
    check_field(abs(correlation := saved.number("correlation")) <= 1, "correlation")
    return Smearing(
        means,
        saved.array("errors", count, terms, terms, finite=False),
        saved.array("skewness", count, terms, finite=False),
        saved.array("shortfall", count, terms, finite=False),
        saved.array("df", count),
        saved.array("centres", count, solution.rank),
        correlation,
        saved.array("membership", len(solution.theta) + 1, count),
        saved.get("by", str),
        saved.get("contradiction", str),
    )

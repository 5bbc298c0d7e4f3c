"""Sandwich covariances. In the orthonormal basis the bread is the identity, leaving the meat."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from betahat.arrays import Array, Indices
from betahat.data.source import as_names
from betahat.errors import BetahatError, check_choice
from betahat.linalg.groups import GroupSums
from betahat.linalg.lengths import RowLengths
from betahat.linalg.matrix import Matrix
from betahat.linalg.solution import Solution
from betahat.model.covariance import Covariance
from betahat.model.rows import Batch, Rows

KINDS = ("classical", "HC0", "HC1", "HC2", "HC3", "CR1")
LEVERAGE_ONE = 1 - 1e-9

# A batch's regressors, in the columns of the solution's basis, and its residuals; both whitened.
Scores = Callable[[Batch], tuple[Matrix, Array]]


class Errors(NamedTuple):
    """The covariance that was asked for."""

    kind: str
    clusters: tuple[str, ...]
    lags: int | None
    time: str | None

    @classmethod
    def of(
        cls,
        cov: str | None,
        cluster: str | list[str] | None,
        lags: int | None = None,
        time: str | None = None,
    ) -> Errors:
        """Check the options against one another."""
        clusters = as_names(cluster)
        default = "CR1" if clusters else "classical"
        kind = default if cov is None else check_choice("cov", cov, KINDS)
        if kind.startswith("CR") != bool(clusters):
            raise BetahatError('`cluster` goes with cov="CR1" or "CR2", and they need it.')
        return cls(kind, clusters, lags, time)

    @property
    def extra(self) -> tuple[str, ...]:
        """The columns besides the clusters that a row needs."""
        return as_names(self.time)


def least_squares_scores(solution: Solution) -> Scores:
    def scores(batch: Batch) -> tuple[Matrix, Array]:
        whitened = batch.whitened()
        return whitened, -whitened.dot(solution.theta)

    return scores


def estimate_covariance(
    errors: Errors, rows: Rows, solution: Solution, n: int, scores: Scores | None = None
) -> tuple[Covariance, list[str]]:
    """The covariance of a solution, and notes on it. `scores` defaults to least squares'."""
    df = n - solution.rank
    if errors.kind == "classical" or not df:
        sigma = (solution.rss / df) ** 0.5 if df else np.nan
        return Covariance("classical", "classical", df, sigma), []
    scores = scores or least_squares_scores(solution)
    if errors.clusters:
        return _clustered(errors.clusters[0], rows, solution, n, scores), []
    return _heteroskedastic(errors.kind, rows, solution, n, scores), []


def _root(meat: Array) -> Array:
    variances, axes = np.linalg.eigh(meat)
    return np.asarray(axes * np.sqrt(np.maximum(variances, 0)))


def _meat(scores: Matrix, basis: Array) -> Array:
    in_basis = scores.dot(basis)
    return in_basis @ in_basis.T


def _heteroskedastic(
    kind: str, rows: Rows, solution: Solution, n: int, scores: Scores
) -> Covariance:
    basis, df = solution.basis, n - solution.rank
    leverage = RowLengths(basis, rows.design.dense_at)

    def measure(batch: Batch) -> Array:
        x, residuals = scores(batch)
        if kind in ("HC2", "HC3"):
            residuals = residuals / (1 - leverage(x)) ** (0.5 if kind == "HC2" else 1)
        return _meat(x.scaled(residuals), basis)

    meat = rows.reduce(measure) * (n / df if kind == "HC1" else 1)
    return Covariance(kind, f"heteroskedasticity-robust ({kind})", df, root=_root(meat))


def _clustered(name: str, rows: Rows, solution: Solution, n: int, scores: Scores) -> Covariance:
    count = len(rows.groups[name])

    def measure(batch: Batch) -> GroupSums:
        codes: Indices = rows.group_codes(batch, name)
        return GroupSums(*scores(batch), codes, count)

    meat = _meat(rows.reduce(measure).matrix(), solution.basis)
    meat *= count / (count - 1) * (n - 1) / (n - solution.rank)
    return Covariance("CR1", f"clustered by {name} (CR1)", count - 1, root=_root(meat))

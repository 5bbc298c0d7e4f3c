"""The directions in which a sandwich cannot measure the estimates' variance.

If a combination of the columns is zero outside one row or one cluster, the fit passes through
that unit, whose residuals then say nothing of its errors. The meat is singular along such a
direction, so the rows are searched only if the formula does not explain that.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from betahat.arrays import Array, Indices
from betahat.covariance.absorbed import absorbs_clusters
from betahat.covariance.meat import LEVERAGE_ONE, Meat
from betahat.design.batch import Batch
from betahat.design.demeaning import demeaning_of
from betahat.linalg.factor import Factor, skipping_cholesky
from betahat.linalg.lengths import RowLengths, unit_columns
from betahat.linalg.matrix import CrossProducts

_SINGULAR = 1e-8
_CONSTANT = 1e-10
_LEAST_PIVOT = 1e-4


def unmeasured(meat: Meat, root: Array, cluster: str | None = None) -> Array:
    """Unit columns for those directions, given a square root of the meat."""
    variances = np.linalg.eigvalsh(root.T @ root)
    singular = len(root) - np.count_nonzero(variances > _SINGULAR * variances.max(initial=1))
    found = [_own_effects(meat, cluster)]
    if singular != found[0].shape[1]:
        found.append(_searched(meat, cluster))
    if demeaning_of(meat.rows):
        found.append(_before_demeaning(meat, cluster))
    return np.hstack(found)


def _own_effects(meat: Meat, cluster: str | None) -> Array:
    """The directions that fit each cluster's own mean, as far as the formula shows them.

    They are the usual cause of a singular meat, and a search for them takes longer than the fit.
    """
    rows, solution, design = meat.rows, meat.solution, meat.rows.design
    if cluster and design.formula.intercept and not (rows.transforms or rows.derived):
        for term in design.terms:
            own = [0, *term.columns]
            of_clusters = [v.columns() for v in term.variables] == [[cluster]]
            if of_clusters and solution.kept[own].sum() == len(own) == len(rows.groups[cluster]):
                return unit_columns(solution.coordinates[:, own])
    return np.eye(solution.rank, int(absorbs_clusters(rows, cluster)))


def _before_demeaning(meat: Meat, cluster: str | None) -> Array:
    """Demeaning spreads a column such as the only treated cluster's over others, and hides it."""
    rows, solution = meat.rows.untransformed(), meat.solution
    kept, first = np.flatnonzero(solution.kept), rows.first()
    if first.matrix.width != len(solution.theta):  # the scores have columns of their own
        return np.empty((len(kept), 0))

    def products(batch: Batch) -> Array:
        x = batch.matrix.dense[kept]
        numbers = _arbitrary(rows.group_codes(batch, cluster) if cluster else batch.positions())
        squares = numbers**2 + (0 if cluster else 1 - 1 / batch.copies)  # copies are other rows
        return np.array([x @ x.T, *((x * each) @ x.T for each in (*numbers, *squares))])

    def confined(plain: Array, *weighted: Array) -> tuple[Array, bool]:
        factor = Factor.of(skipping_cholesky(plain, _LEAST_PIVOT * plain.diagonal() ** 0.5))
        root = factor.inverse[:, factor.independent]
        found = root @ _eigenvectors(*(root.T @ each @ root for each in weighted))
        return found, bool(factor.independent.all())

    # What lies within one cluster does so, or is zero, in the first rows too.
    combinations, complete = confined(*products(first))
    if combinations.size or not complete:
        combinations, _ = confined(*rows.reduce(products))
    directions = solution.coordinates[:, kept] @ combinations
    return unit_columns(directions)


def _arbitrary(codes: Indices) -> Array:
    """Two numbers in [0, 1) for each code, which follow no pattern."""
    return np.asarray(np.sin(codes + np.array([[0.3], [0.8]])) * 43758.5453 % 1)


def _searched(meat: Meat, cluster: str | None) -> Array:
    rows, basis = meat.rows, meat.solution.basis
    if cluster is None:
        leverage = RowLengths(basis, rows.design.dense_at)

        def pinned(batch: Batch) -> Array:
            x = meat.scores(batch)[0]
            return x.take(np.flatnonzero(leverage(x) / batch.copies > LEVERAGE_ONE)).dot(basis)

        return np.asarray(rows.gather(pinned))

    def weighted_products(weights: Array) -> list[Array]:
        def measure(batch: Batch) -> list[CrossProducts]:
            x, codes = meat.steady(meat.scores(batch)[0]), rows.group_codes(batch, cluster)
            return [x.scaled(roots[codes]).cross() for roots in np.sqrt(weights)]

        return [meat.in_basis(each.toarray()) for each in rows.reduce(measure)]

    return within_one_cluster(len(rows.groups[cluster]), weighted_products)


def within_one_cluster(count: int, weighted_products: Callable[[Array], list[Array]]) -> Array:
    """An orthonormal basis for the directions v whose Qv is zero outside one cluster.

    Give each cluster an arbitrary number, and let the diagonal R hold each row's. Qv lies in one
    cluster just when it is an eigenvector of R. Two such sets of numbers rule out a coincidence.

    Args:
        count: The number of clusters.
        weighted_products: QᵀWQ for each row of an array of the clusters' weights.
    """
    numbers = np.random.default_rng(0).random((2, count))
    return _eigenvectors(*weighted_products(np.vstack([numbers, numbers**2])))


def _eigenvectors(first: Array, second: Array, *squares: Array) -> Array:
    """From QᵀRQ for each set of numbers, and then QᵀR²Q."""
    square = squares[0] + squares[1]
    # First the directions whose RQv stays in the span of Q, then the eigenvectors among them.
    outside, axes = np.linalg.eigh(square - first @ first - second @ second)
    axes = axes[:, outside < _CONSTANT]
    means, turn = np.linalg.eigh(axes.T @ first @ axes)
    axes = axes @ turn
    spread = (axes * (square @ axes)).sum(axis=0) - means**2
    spread -= (axes * (second @ axes)).sum(axis=0) ** 2
    return np.asarray(axes[:, spread < _CONSTANT])

"""A covariance matrix V that the user gave."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import solve_triangular

from betahat.arrays import Array, Indices, frozen
from betahat.data.summaries import Gathered
from betahat.design.batch import Batch
from betahat.errors import BetahatError
from betahat.estimators.gls.correlation import Correlation, Pass
from betahat.linalg.coded import coded
from betahat.linalg.factor import skipping_cholesky
from betahat.linalg.matrix import Matrix, stack
from betahat.notes import option

_SYMMETRY = 1e-8
_EQUAL = 1e-10
_LEAST_PIVOT = 1e-13


class KnownCovariance(Correlation):
    """V on the rows used, which lie at `positions`. W is the inverse of its Cholesky factor."""

    def __init__(self, v: Array, positions: Indices) -> None:
        if not np.isfinite(v).all():
            row, column = positions[np.argwhere(~np.isfinite(v))[0]] + 1
            raise BetahatError(f"`V` has no finite value in row {row}, column {column}. Give one.")
        self.variances = v.diagonal().copy()
        scales = np.sqrt(np.abs(self.variances))
        if (uneven := np.abs(v - v.T) > _SYMMETRY * np.outer(scales, scales)).any():
            row, column = positions[np.argwhere(uneven)[0]] + 1
            raise BetahatError(
                f"`V` is not symmetric: row {row}, column {column} differs from row {column}, "
                f"column {row}. Give the whole covariance matrix, not a triangle or a factor."
            )
        self.root = skipping_cholesky(v, _LEAST_PIVOT**0.5 * scales).T
        if not self.root.diagonal().all():
            row = positions[self.root.diagonal().argmin()] + 1
            raise BetahatError(
                f"`V` is not positive definite: given the rows before it, row {row} has no "
                "positive variance left. Check its variance and its covariances."
            )
        first = float(self.variances[0])
        self.diagonal = first if np.ptp(self.variances) <= _EQUAL * first else None

    def share(self, total: Pass) -> Matrix:
        """All of WM, which is small beside V."""
        matrix = stack(total(lambda block, _: Gathered([block])))
        full = solve_triangular(self.root, matrix.toarray().T, lower=True, check_finite=False)
        if matrix.sparse is None:
            return Matrix(np.ascontiguousarray(full.T))
        places = np.delete(np.arange(matrix.width), matrix.at)
        sparse = coded(full[:, places], np.tile(places, (matrix.n, 1)), matrix.width)
        return Matrix(np.ascontiguousarray(full.T[matrix.at]), matrix.at, sparse)

    def whiten(self, matrix: Matrix, span: slice, shared: Matrix | None, u: float) -> Matrix:
        assert shared is not None
        return shared.take(np.arange(span.start, span.stop))

    def log_det(self, u: float) -> float:
        return 2 * float(np.log(self.root.diagonal()).sum())

    def crosses(self, clusters: Indices) -> bool:
        return bool(self.root[clusters[:, None] != clusters].any())


def as_square(given: ArrayLike) -> Array:
    """A read-only copy of the option `V`."""
    try:
        v = np.array(given, float)
    except (TypeError, ValueError):
        raise BetahatError("`V` must be a square matrix of numbers, such as an array.") from None
    if v.ndim != 2 or v.shape[0] != v.shape[1]:
        raise BetahatError(
            f"`V` must be a square matrix, and its shape is {v.shape}. For variances alone, give "
            "their inverses as " + option("weights") + "."
        )
    return frozen(v)


def known(v: Array, batch: Batch) -> KnownCovariance:
    """The part of V for the rows used. It may cover every row of the data, or just those."""
    positions, height = batch.positions(), batch.block.size
    if len(v) == batch.n:
        return KnownCovariance(v, np.arange(batch.n))
    if len(v) != height:
        raise BetahatError(
            f"`V` is {len(v):,} × {len(v):,}, and the data have {height:,} rows. "
            "Give it a row and a column for each."
        )
    return KnownCovariance(v[np.ix_(positions, positions)], positions)

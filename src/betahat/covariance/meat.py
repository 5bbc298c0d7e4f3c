"""What the sandwiches share: scores, and the columns in which their products are summed."""

from __future__ import annotations

from itertools import compress

import numpy as np

from betahat.arrays import Array, Mask
from betahat.covariance.absorbed import WithEffects
from betahat.covariance.covariance import Covariance
from betahat.covariance.scores import Scores
from betahat.design.batch import Batch
from betahat.design.demeaning import demeaning_of
from betahat.linalg.factor import FAST_AMPLIFICATION
from betahat.linalg.matrix import Matrix
from betahat.linalg.roots import scaled_square_root
from betahat.linalg.rotation import Rotation
from betahat.wording import listing

LEVERAGE_ONE = 1 - 1e-9
# Staying sparse saves so much that it is worth three more digits, which leaves nine.
_SPARSE_AMPLIFICATION = 30 * FAST_AMPLIFICATION
# Scores whose squares are this small beside their column's are rounding error.
_VANISHING = 1e-22


class Meat:
    """A fit's scores, for summing their products.

    Cross-products of the shifted columns, transformed once, lose about ε·a² for the factor's
    amplification a. Where that matters, each row is made orthonormal first.

    Attributes:
        unit: The residuals are given in this unit, so that their products cannot overflow.
    """

    def __init__(self, scores: Scores) -> None:
        rows, solution = scores.rows, scores.solution
        self.rows, self.solution, self.n, self.degrees = rows, solution, scores.n, scores.degrees
        self.unit, self._scores = (solution.rss / scores.n) ** 0.5 or 1.0, scores.of
        dense = isinstance(rows.design.dense_at, slice)
        limit = FAST_AMPLIFICATION if dense else _SPARSE_AMPLIFICATION
        careful = solution.factor.amplification[:-1].max() > limit
        self._rotation = self.rotation() if careful else None
        self._basis = self._rotation.axes.T if self._rotation else solution.basis
        self._measured: dict[Covariance, Mask] = {}

    def rotation(self) -> Rotation:
        """Orthonormal columns, with the widest factor left sparse."""
        design, coded = self.rows.design, {}
        if not isinstance(design.dense_at, slice):
            coordinates = self.solution.coordinates
            terms = (term.columns for term in design.terms)
            coded = {term: coordinates[:, term] for term in terms if term[0] not in design.dense_at}
        return Rotation(self.solution.basis, coded)

    def with_effects(self, cluster: str | None) -> WithEffects | None:
        """Orthonormal columns that span any absorbed effects too."""
        found = demeaning_of(self.rows)
        return WithEffects(self.rows, found, self.solution, cluster) if found else None

    def scores(self, batch: Batch) -> tuple[Matrix, Array]:
        x, residuals = self._scores(batch)
        return x, residuals / self.unit

    def steady(self, x: Matrix) -> Matrix:
        """The same rows, in columns whose cross-products are accurate."""
        return self._rotation(x) if self._rotation else x

    def in_basis(self, cross: Array) -> Array:
        """Cross-products of `steady` columns, in the orthonormal basis."""
        return self._basis.T @ cross @ self._basis

    def root_in_basis(self, cross: Array) -> Array:
        """A square root of `in_basis(cross)`, with no column for scores that vanish.

        Those of the clusters' own indicators do, which leaves little to factor.
        """
        squares = 1.0 if self._rotation else (self.solution.factor.r**2).sum(axis=0)
        used = (cross.diagonal() > _VANISHING * squares) & self._basis.any(axis=1)
        return self._basis[used].T @ scaled_square_root(cross[np.ix_(used, used)])

    def covariance(
        self, kind: str, description: str, root: Array, df: float, undefined: Array | None
    ) -> Covariance:
        """The covariance whose meat, with any small-sample factor, has this square `root`."""
        undefined = undefined if undefined is not None and undefined.size else None
        return Covariance(kind, description, df, 1.0, self.unit * root, undefined)

    def named(self, which: Mask, quote: str = "`", most: int = 6) -> str:
        """Some columns of X, for a note."""
        return listing(compress(self.rows.design.names, which), quote=quote, most=most)

    def measured(self, covariance: Covariance) -> Mask:
        """Whether each column of X has a coefficient with a standard error."""
        if covariance not in self._measured:
            lost = covariance.rests_on_undefined(self.solution.loadings)
            self._measured[covariance] = self.solution.kept & ~lost
        return self._measured[covariance]

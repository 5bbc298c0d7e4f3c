"""A quantile regression's covariance, from the densities at the fitted quantile."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from betahat.arrays import Array
from betahat.covariance.covariance import Covariance
from betahat.covariance.sandwich import estimate_covariance
from betahat.covariance.scores import Scores
from betahat.covariance.spec import CovarianceSpec
from betahat.covariance.widened import widened
from betahat.design.batch import Batch, Weighting
from betahat.design.least_squares import least_squares
from betahat.design.rows import Rows
from betahat.estimators.quantile.density import Density
from betahat.linalg.lengths import RowLengths
from betahat.linalg.matrix import CrossProducts, Matrix
from betahat.linalg.roots import square_root
from betahat.linalg.solution import Solution
from betahat.notes import Note

NID = "from each row's density at the quantile (nid)"
_STEADIED = "from each row's density at the quantile, kept from extremes"
_NO_DENSITY = 1e-10
# With more rows than this between the neighbouring fits for each coefficient, the densities hold.
_AMPLE = 200


class QuantileErrors(NamedTuple):
    """The covariances of one quantile's fit.

    Attributes:
        rows: The n `loss_rows`.
        plain: Their least-squares solution.
    """

    rows: Rows
    plain: Solution
    n: int
    density: Density

    def sandwich(self, spec: CovarianceSpec) -> tuple[Scores, Covariance, list[Note]]:
        """The scores, the robust covariance that was asked for, and its notes."""
        scores = self._scores(self.density.steadied)
        covariance, notes = estimate_covariance(spec, scores)
        if covariance.name != "CR2":
            covariance = replace(covariance, df=min(covariance.df, self._df))
        return scores, self._with_steps(covariance, scores), notes

    def nid(self, *, customary: bool, crossed: bool) -> tuple[Scores, Covariance]:
        """The scores, and Hendricks and Koenker's covariance.

        The `customary` intervals are quantreg's. The others allow for error in the densities,
        which is large if few rows lie between the neighbouring fits or if those have `crossed`.
        """
        density, k = self.density, self.plain.rank
        scores = self._scores(density.relative)
        lost = scores.solution.rank < k or self._least_density(scores) < _NO_DENSITY
        if lost:
            scores = self._scores(density.steadied)
        df, solution = self.n - k if customary else self._df, scores.solution
        usual = Covariance("nid", _STEADIED if lost else NID, df, 1.0, self._root(scores))
        if customary:
            return scores, usual
        if density.step:
            return scores, self._with_steps(usual, scores)
        if lost or (self._between > _AMPLE * k and not crossed):
            return scores, usual
        steadied = self._scores(density.steadied)
        root = self._root(steadied)
        safer = solution.coordinates @ steadied.solution.basis @ root
        if both := widened(usual, safer, solution.loadings):
            return scores, both
        return steadied, replace(usual, description=_STEADIED, root=root)

    @property
    def _between(self) -> float:
        """The number of rows between the neighbouring fits."""
        return 2 * self.density.neighbours.h * self.n

    @property
    def _df(self) -> float:
        """A spread that is measured across m rows is as steady as a variance on m/2 df."""
        return max(min(self._between / 2, self.n - self.plain.rank), 1)

    def _scores(self, relative: Callable[[Matrix], Array]) -> Scores:
        """The scores ψᵢxᵢ, whose bread is the inverse of Σfᵢxᵢxᵢᵀ for the densities f."""
        n, density, neighbours = self.n, self.density, self.density.neighbours

        def scaled(batch: Batch) -> Matrix:
            weights = batch.frame.weights
            return batch.matrix if weights is None else batch.matrix.scaled(weights)

        def of(batch: Batch) -> tuple[Matrix, Array]:
            block = scaled(batch)
            roots = np.sqrt(relative(block))
            return block.scaled(roots), density.sparsity * neighbours.signs(block) / roots

        rows = self.rows.transformed(Weighting(lambda batch: relative(scaled(batch))))
        variance = neighbours.tau * (1 - neighbours.tau) * density.sparsity**2
        solution = least_squares(rows)[0].at(neighbours.thetas[:, 1], n * variance)
        return Scores(rows, solution, n, of)

    def _root(self, scores: Scores) -> Array:
        """A root of τ(1 − τ)·H⁻¹XᵀXH⁻¹ for H = Σfᵢxᵢxᵢᵀ, in the basis of the scores."""
        solution = scores.solution
        return math.sqrt(solution.rss / scores.n) * (self.plain.coordinates @ solution.basis).T

    def _least_density(self, scores: Scores) -> float:
        """The least relative density that any combination of the coefficients rests on."""
        return float(np.linalg.norm(self.plain.coordinates @ scores.solution.basis, 2) ** -2)

    def _with_steps(self, covariance: Covariance, scores: Scores) -> Covariance:
        """Add that a tied quantile could be a step away, where the neighbouring fits differ."""
        density = self.density
        if not density.step or covariance.root is None:
            return covariance
        basis = self.plain.basis
        leverage = RowLengths(basis, self.rows.design.dense_at)

        def measure(block: Matrix) -> CrossProducts:
            jumps = np.minimum(density.neighbours.gaps(block), density.step) / 1.96
            return block.scaled(jumps / np.sqrt(leverage(block) + 1e-300)).cross()

        jumps = basis.T @ self.rows.blocks(measure).toarray() @ basis
        added = scores.solution.coordinates @ basis @ square_root(jumps)
        root = square_root(covariance.root @ covariance.root.T + added @ added.T)
        description = f"{covariance.description}, allowing for ties"
        return replace(covariance, root=root, description=description)

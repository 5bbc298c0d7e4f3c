"""The pairs bootstrap of least squares, as one matrix product for a batch of replicates."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.random import Generator

from betahat.arrays import Array
from betahat.inference.resampling.schemes import (
    MOST_CELLS,
    LinearScheme,
    Replicates,
    batch_size,
    movement,
)
from betahat.inference.resampling.units import Counts, ResampledUnits, draw_counts, pieces
from betahat.linalg.groups import GroupSums
from betahat.linalg.matrix import Matrix
from betahat.linalg.solution import solve

_MOST_COUNTS = 2**26
# With more columns, the outer products cost more to form than they save.
_MOST_MULTIPLIED = 40
# A replicate whose A⁻¹ is this large may have lost a direction, which the solver decides.
_DOUBTFUL = 1e4
_RIDGE = 1e-14


class _OuterProducts:
    """The upper triangle of [q e]ᵀ[q e] for each unit, without its corner: its part of A and b.

    They are kept as a `table` if that is small, and otherwise formed again for each batch.
    """

    def __init__(self, units: ResampledUnits) -> None:
        self.units, self.basis = units, units.solution.basis
        self.upper = tuple(places[:-1] for places in np.triu_indices(units.solution.rank + 1))
        small = units.size * len(self.upper[0]) <= 2 * MOST_CELLS
        self.table = self._products_by_unit() if small else None

    def _products(self, rows: slice) -> Array:
        q = self.units.matrix.take(rows).dot(self.basis)
        columns = np.vstack([q, self.units.residuals[rows]])
        products, start = np.empty((len(self.upper[0]), q.shape[1])), 0
        for place, column in enumerate(q):
            stop = start + len(columns) - place
            np.multiply(columns[place:], column, out=products[start:stop])
            start = stop
        return products

    def _products_by_unit(self) -> Array:
        codes, count = self.units.codes, self.units.size
        if codes is None:
            return self._products(slice(None))
        parts = (
            GroupSums(Matrix(self._products(rows)), np.ones(len(codes[rows])), codes[rows], count)
            for rows in pieces(len(codes))
        )
        return sum(parts, next(parts)).matrix().dense

    def _sums(self, counts: Counts) -> Array:
        """Each replicate's counts times the units' outer products."""
        codes, sums = self.units.codes, np.zeros((len(counts), len(self.upper[0])))
        if self.table is not None:
            for some in pieces(self.units.size):
                sums += counts[:, some].astype(float) @ self.table[:, some].T
            return sums
        for rows in pieces(self.units.matrix.n):
            weights = counts[:, rows] if codes is None else counts.take(codes[rows], axis=1)
            sums += weights.astype(float) @ self._products(rows).T
        return sums

    def solve(self, counts: Counts) -> tuple[Array, Array]:
        """δ and A⁻¹ for each replicate."""
        rank, (i, j) = self.units.solution.rank, self.upper
        cross = np.empty((len(counts), rank + 1, rank + 1))
        cross[:, i, j] = cross[:, j, i] = self._sums(counts)
        inverses: Any = np.linalg.inv(cross[:, :rank, :rank] + _RIDGE * np.eye(rank))
        return np.einsum("rij,rj->ri", inverses, cross[:, :rank, rank]), inverses


class Pairs(LinearScheme):
    """Units drawn with replacement, predictors and response together."""

    def __init__(self, units: ResampledUnits) -> None:
        super().__init__(units)
        rank = units.solution.rank
        self.products = _OuterProducts(units) if rank <= _MOST_MULTIPLIED else None
        if self.products:
            self.batch = batch_size(_MOST_COUNTS, units.size)
        else:
            self.batch = batch_size(MOST_CELLS, max(units.matrix.n, rank**2) * rank)

    def _refit(self, counts: Counts) -> tuple[Array, Array, Array]:
        """One replicate by the ordinary solver: δ, its own basis, and β* − β̂."""
        units, original = self.units, self.units.solution
        weights = units.by_row(counts)
        drawn = np.flatnonzero(weights)
        rows = units.matrix.take(drawn).scaled(np.sqrt(weights[drawn], dtype=float))
        solution = solve(rows.cross().toarray(), rows.n, lambda use: use(rows), original.shift)
        step = original.coordinates @ (solution.theta - original.theta)
        return step, solution.basis, movement(original, solution)

    def __call__(self, rng: Generator, size: int, studentize: bool) -> Replicates:
        units = self.units
        counts = draw_counts(rng, size, units.size)
        moves, doubtful = np.empty((size, len(units.loadings))), np.ones(size, bool)
        if self.products:
            steps, inverses = self.products.solve(counts)
            moves, doubtful = steps @ units.loadings.T, np.abs(inverses).max((1, 2)) > _DOUBTFUL
        std_errors = np.empty_like(moves)
        for place in range(size) if studentize else np.flatnonzero(doubtful).tolist():
            if doubtful[place]:
                step, basis, moves[place] = self._refit(counts[place])
                if not studentize:
                    continue
                bread = basis @ units.solution.shift.coefficients(basis)[:-1].T
            else:
                step, bread = steps[place], self.basis @ inverses[place] @ units.loadings.T
            residuals = units.residuals - units.matrix.dot(self.basis @ step)
            std_errors[place] = np.sqrt(units.power_sums(residuals, bread, 2, counts[place]))
        return self._replicates(moves, std_errors if studentize else None)

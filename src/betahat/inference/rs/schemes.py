"""Bootstrap replicates of a least-squares solution, many at a time.

In the orthonormal basis a replicate moves the effects by δ = A⁻¹b, where A = Σ wᵢqᵢqᵢᵀ and
b = Σ wᵢqᵢeᵢ for its counts w and errors e. Both sums are linear in what was drawn, so a batch of
replicates is one matrix product, and A is near the identity whatever the columns' units.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from betahat.arrays import Array, Indices
from betahat.design.batch import Batch
from betahat.errors import BetahatError
from betahat.fit.capabilities import require
from betahat.fit.fit import Fit
from betahat.linalg.groups import GroupSums
from betahat.linalg.matrix import Matrix
from betahat.linalg.solution import Solution, solve

Counts = NDArray[np.uint8]

# With fewer units, random signs give too few distinct samples (Webb 2023).
_FEW_UNITS = 12
_WEBB = np.sqrt([0.5, 1.0, 1.5]).repeat(2) * np.tile([-1, 1], 3)

_LARGEST_BATCH = 128
_PIECE = 4096
_SEGMENT = 2**14
_MOST_CELLS = 2**22
_MOST_COUNTS = 2**26
# With more columns, the outer products cost more to form than they save.
_MOST_MULTIPLIED = 40
# A replicate whose A⁻¹ is this large may have lost a direction, which the solver decides.
_DOUBTFUL = 1e4
_RIDGE = 1e-14
_ORTHOGONAL = 1e-7


class ResampledUnits(NamedTuple):
    """What is resampled: whitened rows, in `size` units that are clusters or else single rows.

    Attributes:
        codes: Each row's cluster; None if the rows are the units.
        loadings: The coefficients in the orthonormal basis, a row each.
    """

    matrix: Matrix
    residuals: Array
    codes: Indices | None
    size: int
    solution: Solution
    loadings: Array

    def by_row(self, values: NDArray[Any]) -> NDArray[Any]:
        """Give each row the value of its unit (last axis)."""
        return values if self.codes is None else values.take(self.codes, axis=-1)

    def scores(self, errors: Array) -> tuple[Matrix, Array]:
        """Σ eᵢmᵢ for each unit, as a row times a number so that single rows need no copy."""
        if self.codes is None:
            return self.matrix, errors
        return GroupSums(self.matrix, errors, self.codes, self.size).matrix(), np.ones(self.size)

    def totals(self, errors: Array) -> Matrix:
        """Σ eᵢmᵢ for each unit."""
        rows, scales = self.scores(errors)
        return rows.scaled(scales)

    @property
    def bread(self) -> Array:
        """What takes a score to its influence on each coefficient."""
        return self.solution.basis @ self.loadings.T

    def effective_counts(self) -> Array:
        """How many units carry each coefficient (Carter, Schnepel and Steigerwald 2017).

        That is (Σγ)²/Σγ², for each unit's part γ of the variance under independent, equal errors.
        """
        bread = self.bread
        first, second = np.zeros((2, len(self.loadings)))
        clusters = np.zeros((len(first), 0 if self.codes is None else self.size))
        for piece in _pieces(self.matrix.n):
            parts = self.matrix.take(piece).dot(bread) ** 2
            first += parts.sum(axis=1)
            if self.codes is None:
                second += np.vecdot(parts, parts)
            else:
                np.add.at(clusters.T, self.codes[piece], parts.T)
        with np.errstate(invalid="ignore"):  # an aliased column has no variance
            return np.asarray(first**2 / (second + np.vecdot(clusters, clusters)))

    def power_sums(
        self, errors: Array, bread: Array, power: Literal[2, 3], counts: Counts | None = None
    ) -> Array:
        """Σ wU² or Σ wU³ over the units, for each coefficient's influence U = score × `bread`."""
        (rows, scales), total = self.scores(errors), np.zeros(bread.shape[1])
        for piece in _pieces(self.size):
            influence = rows.take(piece).dot(bread) * scales[piece]
            influence *= influence if power == 2 else influence**2
            total += influence.sum(axis=1) if counts is None else np.dot(influence, counts[piece])
        return total


class Replicates(NamedTuple):
    """A row for each replicate, with NaN where it cannot estimate a coefficient.

    Attributes:
        moves: β* − β̂.
        std_errors: The replicate's own standard errors, if they were asked for.
    """

    moves: Array
    std_errors: Array | None


def _pieces(count: int, size: int = _PIECE) -> Iterator[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def draw_counts(rng: Generator, size: int, units: int) -> Counts:
    """How often each unit is drawn in each of `size` samples with replacement.

    The draws are first shared among segments of the units and then placed within each. That is
    the same multinomial, from 16-bit numbers and with tallies that stay in cache.
    """
    segments = list(_pieces(units, _SEGMENT))
    lengths = [segment.stop - segment.start for segment in segments]
    shares = rng.multinomial(units, np.divide(lengths, units), size).T
    counts = np.empty((size, units), np.uint8)  # a count of 256 has a chance below 1e-500
    for segment, length, share in zip(segments, lengths, shares, strict=True):
        picks = rng.integers(length, size=share.sum(), dtype=np.uint16)
        ends = share.cumsum().tolist()
        for row, start, end in zip(counts, [0, *ends[:-1]], ends, strict=True):
            row[segment] = np.bincount(picks[start:end], minlength=length)
    return counts


class Scheme(ABC):
    """A way to resample.

    Attributes:
        batch: How many replicates are drawn together. It depends on the problem alone.
        bread: What takes a score to its influence on each coefficient.
    """

    batch: int

    def __init__(self, units: ResampledUnits) -> None:
        self.units, self.basis = units, units.solution.basis
        self.bread = units.bread

    @abstractmethod
    def __call__(self, rng: Generator, size: int, studentize: bool) -> Replicates:
        """A batch of `size` replicates, with their standard errors if they are to `studentize`."""

    def std_error(self, residuals: Array) -> Array:
        """The standard errors that studentize: HC0 or CR0, whose scale cancels in the interval."""
        return np.sqrt(self.units.power_sums(residuals, self.bread, 2))

    def _on_fixed_design(self, sums: Array, errors: Iterator[Array] | None) -> Replicates:
        """Replicates that keep X, from each one's Mᵀe (columns) and, to studentize, its e."""
        steps = sums.T @ self.basis
        moves = steps @ self.units.loadings.T
        if errors is None:
            return Replicates(moves, None)
        pairs = zip(errors, steps @ self.basis.T, strict=True)
        residuals = (e - self.units.matrix.dot(step) for e, step in pairs)
        return Replicates(moves, np.array([self.std_error(each) for each in residuals]))


def _batch_size(cells: int, each: int, least: int = 1) -> int:
    return min(max(cells // each, least), _LARGEST_BATCH)


class Wild(Scheme):
    """Each unit's residuals times a random sign, or one of Webb's six weights if units are few."""

    def __init__(self, units: ResampledUnits) -> None:
        super().__init__(units)
        self.rows, self.scales = units.scores(units.residuals)
        self.batch = _batch_size(_MOST_CELLS, units.size, 4)

    def multipliers(self, rng: Generator, size: int) -> NDArray[Any]:
        """A row for each replicate, and a column for each unit."""
        cells = size * self.units.size
        if self.units.size < _FEW_UNITS:
            return rng.choice(_WEBB, cells).reshape(size, -1)
        bits = np.unpackbits(np.frombuffer(rng.bytes(cells // 8 + 1), np.uint8), count=cells)
        return (2 * bits.view(np.int8) - 1).reshape(size, -1)

    def __call__(self, rng: Generator, size: int, studentize: bool) -> Replicates:
        units, multipliers = self.units, self.multipliers(rng, size)
        errors = (units.by_row(row) * units.residuals for row in multipliers)
        sums = self.rows.transposed_dot(multipliers * self.scales)
        return self._on_fixed_design(sums, errors if studentize else None)


class Residual(Scheme):
    """Centred residuals drawn with replacement; for equal clusters, a cluster's at a time."""

    def __init__(self, units: ResampledUnits) -> None:
        super().__init__(units)
        self.batch = _batch_size(_MOST_CELLS // 4, units.matrix.n, 4)
        self.places: Indices | slice = slice(None)
        pool = units.residuals
        if units.codes is not None:
            order = np.argsort(units.codes, kind="stable")
            pool, self.places = pool[order], np.argsort(order)
        pool = pool.reshape(units.size, -1)
        self.pool = pool - pool.mean(axis=0)

    def __call__(self, rng: Generator, size: int, studentize: bool) -> Replicates:
        picks = rng.integers(len(self.pool), size=(size, len(self.pool)))
        errors = self.pool.take(picks, axis=0).reshape(size, -1)[:, self.places]
        sums = self.units.matrix.transposed_dot(errors)
        return self._on_fixed_design(sums, iter(errors) if studentize else None)

    def std_error(self, residuals: Array) -> Array:
        if self.units.codes is not None:
            return super().std_error(residuals)
        return np.linalg.norm(self.units.loadings, axis=1) * np.sqrt(np.mean(residuals**2))


class _OuterProducts:
    """The upper triangle of [q e]ᵀ[q e] for each unit, without its corner: its part of A and b.

    They are kept as a `table` if that is small, and otherwise formed again for each batch.
    """

    def __init__(self, units: ResampledUnits) -> None:
        self.units, self.basis = units, units.solution.basis
        self.upper = tuple(places[:-1] for places in np.triu_indices(units.solution.rank + 1))
        small = units.size * len(self.upper[0]) <= 2 * _MOST_CELLS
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
            for rows in _pieces(len(codes))
        )
        return sum(parts, next(parts)).matrix().dense

    def _sums(self, counts: Counts) -> Array:
        """Each replicate's counts times the units' outer products."""
        codes, sums = self.units.codes, np.zeros((len(counts), len(self.upper[0])))
        if self.table is not None:
            for some in _pieces(self.units.size):
                sums += counts[:, some].astype(float) @ self.table[:, some].T
            return sums
        for rows in _pieces(self.units.matrix.n):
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


def _movement(original: Solution, replicate: Solution) -> Array:
    """β* − β̂, with NaN for a coefficient that the replicate cannot estimate."""
    coordinates, loadings = original.coordinates, original.loadings
    move = loadings @ (coordinates @ (replicate.theta - original.theta))
    if (lost := np.flatnonzero(original.kept & ~replicate.kept)).size:
        null = np.linalg.qr(coordinates @ replicate.factor.inverse[:, lost])[0]
        along = np.linalg.norm(loadings @ null, axis=1)
        move[along > _ORTHOGONAL * np.linalg.norm(loadings, axis=1)] = np.nan
    return move


class Pairs(Scheme):
    """Units drawn with replacement, predictors and response together."""

    def __init__(self, units: ResampledUnits) -> None:
        super().__init__(units)
        rank = units.solution.rank
        self.products = _OuterProducts(units) if rank <= _MOST_MULTIPLIED else None
        if self.products:
            self.batch = _batch_size(_MOST_COUNTS, units.size)
        else:
            self.batch = _batch_size(_MOST_CELLS, max(units.matrix.n, rank**2) * rank)

    def _refit(self, counts: Counts) -> tuple[Array, Array, Array]:
        """One replicate by the ordinary solver: δ, its own basis, and β* − β̂."""
        units, original = self.units, self.units.solution
        weights = units.by_row(counts)
        drawn = np.flatnonzero(weights)
        rows = units.matrix.take(drawn).scaled(np.sqrt(weights[drawn], dtype=float))
        solution = solve(rows.cross().toarray(), rows.n, lambda use: use(rows), original.shift)
        step = original.coordinates @ (solution.theta - original.theta)
        return step, solution.basis, _movement(original, solution)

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
        return Replicates(moves, std_errors if studentize else None)


class Refitting:
    """Units drawn with replacement and fitted afresh, for a fit that is not by least squares."""

    batch = 8

    def __init__(self, fit: Fit, codes: Indices | None, count: int) -> None:
        self._solve, self._solution = require(fit.refit, "`bootstrap`").solve, fit.solution
        positions = fit.require_rows("`bootstrap`").gather(Batch.positions)
        self._count, self._unit_at = count, np.zeros(positions[-1] + 1, np.intp)
        self._unit_at[positions] = np.arange(count) if codes is None else codes

    def __call__(self, rng: Generator, size: int, studentize: bool) -> Replicates:
        counts = draw_counts(rng, size, self._count).astype(float)
        return Replicates(np.array([self._move(each) for each in counts]), None)

    def _move(self, counts: Array) -> Array:
        try:
            replicate = self._solve(lambda batch: counts[self._unit_at[batch.positions()]])
        except BetahatError:  # as when it does not converge; the result counts these
            return np.full(len(self._solution.beta), np.nan)
        return _movement(self._solution, replicate)


class Parametric:
    """Responses drawn from a fitted mixed model, each fitted afresh with its own variances."""

    batch = 8

    def __init__(self, fit: Fit) -> None:
        self._replicate = require(fit.multilevel, "A parametric bootstrap").replicate
        self._solution, self.std_errors = (
            fit.solution,
            self._std_errors(fit.solution, fit.covariance.scale),
        )

    @staticmethod
    def _std_errors(solution: Solution, sigma: float) -> Array:
        return np.asarray(sigma * np.linalg.norm(solution.loadings, axis=1))

    def __call__(self, rng: Generator, size: int, studentize: bool) -> Replicates:
        moves, std_errors = np.full((2, size, len(self.std_errors)), np.nan)
        for place in range(size):
            with suppress(BetahatError):  # the result counts those that do not converge
                solution, sigma = self._replicate(rng)
                moves[place] = _movement(self._solution, solution)
                std_errors[place] = self._std_errors(solution, sigma)
        return Replicates(moves, std_errors if studentize else None)


SCHEMES: dict[str, type[Scheme]] = {"pairs": Pairs, "residual": Residual, "wild": Wild}

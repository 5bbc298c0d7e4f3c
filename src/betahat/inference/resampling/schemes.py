"""The ways to draw bootstrap replicates, many at a time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from betahat.arrays import Array, Indices
from betahat.data.parallel import thread_map
from betahat.design.batch import Batch
from betahat.errors import BetahatError
from betahat.fit.capabilities import require
from betahat.fit.fit import Fit
from betahat.inference.resampling.units import ResampledUnits, draw_counts
from betahat.linalg.solution import Solution
from betahat.progress import progress

T = TypeVar("T")

# With fewer units, random signs give too few distinct samples (Webb 2023).
_FEW_UNITS = 12
_WEBB = np.sqrt([0.5, 1.0, 1.5]).repeat(2) * np.tile([-1, 1], 3)

_LARGEST_BATCH = 128
MOST_CELLS = 2**22
_ORTHOGONAL = 1e-7


class Replicates(NamedTuple):
    """A row for each replicate, with NaN where it cannot estimate a coefficient.

    Attributes:
        moves: β* − β̂.
        spreads: The replicate's standard errors over the data's, if they were asked for.
    """

    moves: Array
    spreads: Array | None


class Scheme(ABC):
    """A way to resample.

    Attributes:
        batch: How many replicates are drawn together. It depends on the problem alone.
    """

    batch = 8

    @abstractmethod
    def __call__(self, rng: Generator, size: int, studentize: bool) -> Replicates:
        """A batch of `size` replicates, with their `spreads` if they are to `studentize`."""

    def in_batches(self, draw: Callable[[Generator, int], T], reps: int, seed: int) -> Iterator[T]:
        """Each batch has its own stream of random numbers, whichever thread takes it."""

        def run(start: int) -> T:
            return draw(np.random.default_rng([seed, start]), min(self.batch, reps - start))

        return thread_map(run, range(0, reps, self.batch))

    def replicate(self, reps: int, seed: int, studentize: bool) -> Replicates:
        batches = []
        with progress("Resampling", reps, "replicates") as advance:
            for batch in self.in_batches(lambda rng, size: self(rng, size, studentize), reps, seed):
                batches.append(batch)
                advance(len(batch.moves))
        moves, spreads = zip(*batches, strict=True)
        return Replicates(np.concatenate(moves), np.concatenate(spreads) if studentize else None)


class LinearScheme(Scheme):
    """A way to resample least squares without refitting it.

    In the orthonormal basis a replicate moves the effects by δ = A⁻¹b, where A = Σ wᵢqᵢqᵢᵀ and
    b = Σ wᵢqᵢeᵢ for its counts w and errors e. Both sums are linear in what was drawn, so a batch
    of replicates is one matrix product, and A is near the identity whatever the columns' units.
    """

    def __init__(self, units: ResampledUnits) -> None:
        self.units, self.basis, self.bread = units, units.solution.basis, units.bread

    def _std_error(self, residuals: Array) -> Array:
        """The standard errors that studentize: HC0 or CR0, whose scale cancels in the interval."""
        return np.sqrt(self.units.power_sums(residuals, self.bread, 2))

    @cached_property
    def _own_std_error(self) -> Array:
        return self._std_error(self.units.residuals)

    def _replicates(self, moves: Array, std_errors: Array | None) -> Replicates:
        with np.errstate(divide="ignore", invalid="ignore"):
            spreads = None if std_errors is None else std_errors / self._own_std_error
        return Replicates(moves, spreads)

    def _on_fixed_design(self, sums: Array, errors: Iterable[Array] | None) -> Replicates:
        """Replicates that keep X, from each one's Mᵀe (columns) and, to studentize, its e."""
        steps = sums.T @ self.basis
        moves = steps @ self.units.loadings.T
        if errors is None:
            return Replicates(moves, None)
        pairs = zip(errors, steps @ self.basis.T, strict=True)
        residuals = (e - self.units.matrix.dot(step) for e, step in pairs)
        return self._replicates(moves, np.array([self._std_error(each) for each in residuals]))


def batch_size(cells: int, each: int, least: int = 1) -> int:
    return min(max(cells // each, least), _LARGEST_BATCH)


def movement(original: Solution, replicate: Solution) -> Array:
    """β* − β̂, with NaN for a coefficient that the replicate cannot estimate."""
    coordinates, loadings = original.coordinates, original.loadings
    move = loadings @ (coordinates @ (replicate.theta - original.theta))
    if (lost := np.flatnonzero(original.kept & ~replicate.kept)).size:
        null = np.linalg.qr(coordinates @ replicate.factor.inverse[:, lost])[0]
        along = np.linalg.norm(loadings @ null, axis=1)
        move[along > _ORTHOGONAL * np.linalg.norm(loadings, axis=1)] = np.nan
    return move


class Wild(LinearScheme):
    """Each unit's residuals times a random sign, or one of Webb's six weights if units are few."""

    def __init__(self, units: ResampledUnits) -> None:
        super().__init__(units)
        self.rows, self.scales = units.scores(units.residuals)
        self.batch = batch_size(MOST_CELLS, units.size, 4)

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


class Residual(LinearScheme):
    """Centred residuals drawn with replacement; for equal clusters, a cluster's at a time."""

    def __init__(self, units: ResampledUnits) -> None:
        super().__init__(units)
        self.batch = batch_size(MOST_CELLS // 4, units.matrix.n, 4)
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
        return self._on_fixed_design(sums, errors if studentize else None)

    def _std_error(self, residuals: Array) -> Array:
        if self.units.codes is not None:
            return super()._std_error(residuals)
        return np.linalg.norm(self.units.loadings, axis=1) * np.sqrt(np.mean(residuals**2))


class Refitting(Scheme):
    """Units drawn with replacement and fitted afresh, for a fit that is not by least squares."""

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
        return movement(self._solution, replicate)


class Parametric(Scheme):
    """Responses drawn from a fitted mixed model, each fitted afresh with its own variances."""

    def __init__(self, fit: Fit) -> None:
        self._replicate = require(fit.multilevel, "A parametric bootstrap").replicate
        self._solution, self._sigma = fit.solution, fit.covariance.scale

    def __call__(self, rng: Generator, size: int, studentize: bool) -> Replicates:
        moves, spreads = np.full((2, size, len(self._solution.beta)), np.nan)
        own = self._sigma * np.linalg.norm(self._solution.loadings, axis=1)
        for place in range(size):
            with suppress(BetahatError):  # the result counts those that do not converge
                solution, sigma = self._replicate(rng)
                moves[place] = movement(self._solution, solution)
                std_errors = sigma * np.linalg.norm(solution.loadings, axis=1)
                np.divide(std_errors, own, out=spreads[place], where=own > 0)
        return Replicates(moves, spreads if studentize else None)

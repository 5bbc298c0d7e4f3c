"""What the bootstrap resamples: whitened rows, alone or in clusters."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from betahat.arrays import Array, Indices
from betahat.covariance.scores import Scores
from betahat.data.source import as_names
from betahat.linalg.groups import GroupSums
from betahat.linalg.matrix import Matrix, stack
from betahat.linalg.solution import Solution

Counts = NDArray[np.uint8]

_PIECE = 4096
_SEGMENT = 2**14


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

    @classmethod
    def of(
        cls, scores: Scores, cluster: str | None, codes: Indices | None, size: int
    ) -> ResampledUnits:
        """Absorbed effects are not estimated again, so the residuals get back what those took."""
        blocks, parts = zip(*scores.rows.map(scores.of), strict=True)
        matrix, residuals, solution = stack(list(blocks)), np.concatenate(parts), scores.solution
        degrees = scores._replace(clusters=as_names(cluster)).degrees
        if lost := degrees.rank - degrees.nested - solution.rank:
            extra = residuals * ((1 + lost / (degrees.residual + degrees.nested)) ** 0.5 - 1)
            matrix, residuals = matrix.with_response(matrix.dense[-1] + extra), residuals + extra
        return cls(matrix, residuals, codes, size, solution, solution.loadings)

    def by_row(self, values: NDArray[Any]) -> NDArray[Any]:
        """Give each row the value of its unit (last axis)."""
        return values if self.codes is None else values.take(self.codes, axis=-1)

    def scores(self, errors: Array) -> tuple[Matrix, Array]:
        """Σ eᵢmᵢ for each unit, as a row times a number so that single rows need no copy."""
        if self.codes is None:
            return self.matrix, errors
        return GroupSums(self.matrix, errors, self.codes, self.size).matrix(), np.ones(self.size)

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
        for piece in pieces(self.matrix.n):
            parts = self.matrix.take(piece).dot(bread) ** 2
            first += parts.sum(axis=1)
            if self.codes is None:
                second += np.vecdot(parts, parts)
            else:
                np.add.at(clusters.T, self.codes[piece], parts.T)
        with np.errstate(invalid="ignore"):  # an aliased column has no variance
            return np.asarray(first**2 / (second + np.vecdot(clusters, clusters)))

    def acceleration(self) -> Array:
        """BCa's a = ΣU³/6(ΣU²)^1.5, from the units' influence U on each coefficient."""
        second, third = (self.power_sums(self.residuals, self.bread, p) for p in (2, 3))
        return np.asarray(np.nan_to_num(third / second**1.5 / 6))

    def power_sums(
        self, errors: Array, bread: Array, power: Literal[2, 3], counts: Counts | None = None
    ) -> Array:
        """Σ wU² or Σ wU³ over the units, for each coefficient's influence U = score × `bread`."""
        (rows, scales), total = self.scores(errors), np.zeros(bread.shape[1])
        for piece in pieces(self.size):
            influence = rows.take(piece).dot(bread) * scales[piece]
            influence *= influence if power == 2 else influence**2
            total += influence.sum(axis=1) if counts is None else np.dot(influence, counts[piece])
        return total


def pieces(count: int, size: int = _PIECE) -> Iterator[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def draw_counts(rng: Generator, size: int, units: int) -> Counts:
    """How often each unit is drawn in each of `size` samples with replacement.

    The draws are first shared among segments of the units and then placed within each. That is
    the same multinomial, from 16-bit numbers and with tallies that stay in cache.
    """
    segments = list(pieces(units, _SEGMENT))
    lengths = [segment.stop - segment.start for segment in segments]
    shares = rng.multinomial(units, np.divide(lengths, units), size).T
    counts = np.empty((size, units), np.uint8)  # a count of 256 has a chance below 1e-500
    for segment, length, share in zip(segments, lengths, shares, strict=True):
        picks = rng.integers(length, size=share.sum(), dtype=np.uint16)
        ends = share.cumsum().tolist()
        for row, start, end in zip(counts, [0, *ends[:-1]], ends, strict=True):
            row[segment] = np.bincount(picks[start:end], minlength=length)
    return counts

"""The errors' correlation matrix C: how to whiten rows by it, and its determinant.

Whitening is M ↦ WM with WᵀW = C⁻¹, and leaves each row in its place. A structure's parameter is
searched on an unbounded scale, and is called u there.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import lapack, solve_triangular

from betahat.arrays import Array, Indices
from betahat.errors import BetahatError
from betahat.linalg.groups import GroupSums
from betahat.linalg.matrix import Matrix, Sparse

# (WAM)ᵀWAM as a function of u and of the multiplier A of each level's rows.
Cross = Callable[[float, Array], Array]

_MOST_MOMENT_CELLS = 2**25
_MOST_ENTRIES = 2**28
_ROWS_TO_A_CLASS = 8
_SYMMETRY = 1e-8
_LEAST_PIVOT = 1e-13


class Range(NamedTuple):
    """The values of u to try first, and those beyond which it has run away."""

    grid: Array
    low: float
    high: float


class Correlation:
    """No correlation, and the interface of the other structures.

    Attributes:
        range: Where to search; None if there is nothing to estimate.
    """

    range: Range | None = None

    @property
    def independent(self) -> bool:
        return type(self) is Correlation

    def rho(self, u: float) -> float | None:
        return None

    def whiten(self, matrix: Matrix, u: float) -> Matrix:
        return matrix

    def log_det(self, u: float) -> float:
        return 0.0

    def sufficient(self, matrix: Matrix, levels: Indices, count: int) -> Cross | None:
        """The whitened cross-products at a cost free of n, or None if that would not pay."""
        return None


class Known(Correlation):
    """A matrix V that the user gave, whitened by its Cholesky factor."""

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
        self.root, failed = lapack.dpotrf(v, lower=True)
        slight = self.root.diagonal() ** 2 <= _LEAST_PIVOT * self.variances
        if failed or slight.any():
            row = positions[failed - 1 if failed else slight.argmax()] + 1
            raise BetahatError(
                f"`V` is not positive definite: given the rows before it, row {row} has no "
                "positive variance left. Check its variance and its covariances."
            )

    def whiten(self, matrix: Matrix, u: float) -> Matrix:
        full = solve_triangular(self.root, matrix.toarray().T, lower=True, check_finite=False)
        if matrix.sparse is None:
            return Matrix(np.ascontiguousarray(full.T))
        coded = np.setdiff1d(np.arange(matrix.width), np.arange(matrix.width)[matrix.at])
        sparse = _csr(matrix.sparse, full[:, coded], np.tile(coded, (matrix.n, 1)))
        return Matrix(np.ascontiguousarray(full.T[matrix.at]), matrix.at, sparse)

    def log_det(self, u: float) -> float:
        return 2 * float(np.log(self.root.diagonal()).sum())

    def crosses(self, clusters: Indices) -> bool:
        """Whether it links rows of different clusters."""
        return bool(self.root[clusters[:, None] != clusters].any())


class Autoregressive(Correlation):
    """Corr = ρ^|t − s| within a group.

    A row is whitened to (mᵢ − φm₋)/√(1 − φ²), where m₋ is the row before it and φ = ρ^gap. That
    is exact for any gaps, because the process is Markov. A group's first row has an endless gap.

    Attributes:
        signed: Whether ρ may be negative: the gaps are whole numbers, and some are odd.
        usual_gap: The median gap between neighbours.
    """

    def __init__(self, previous: Indices, gaps: Array) -> None:
        self._previous = previous
        self._gaps, self._gap_of = np.unique(gaps, return_inverse=True)
        self._counts = np.bincount(self._gap_of)
        finite, counts = self._gaps[:-1], self._counts[:-1]
        self.usual_gap = float(finite[np.searchsorted(counts.cumsum(), counts.sum() / 2)])
        self._odd = np.append(finite % 2 == 1, False)
        self.signed = bool((finite % 1 == 0).all() and self._odd.any())
        if self.signed:  # ρ = tanh u
            reach = math.log(self.usual_gap) / 2
            half = np.arange(0.1, reach + 3, 0.5)
            self.range = Range(np.concatenate([-half[::-1], half]), -reach - 11, reach + 11)
        else:  # ρ^(usual gap) = exp(−exp(−u))
            self.range = Range(np.arange(-2.0, 6), -math.inf, 21)

    def _log_rho(self, u: float) -> float:
        """log|ρ|, with all its digits when ρ is nearly 1."""
        if not self.signed:
            return -math.exp(min(-u, 500)) / self.usual_gap
        return -2 * math.atanh(near) if (near := math.exp(-2 * abs(u))) < 1 else -math.inf

    def rho(self, u: float) -> float:
        return math.tanh(u) if self.signed else math.exp(self._log_rho(u))

    def rho_at_usual_gap(self, u: float) -> float:
        return float(self._steps(u)[0][np.searchsorted(self._gaps, self.usual_gap)])

    def held_at_zero(self, u: float) -> bool:
        """Whether ρ might have been negative, had the times allowed it."""
        return not self.signed and bool(self._steps(u)[0][0] < 1e-4)

    def _steps(self, u: float) -> tuple[Array, Array]:
        """φ and 1 − φ² for each gap."""
        logs = self._log_rho(u) * self._gaps
        signs = np.where(self._odd & (self.signed and u < 0), -1, 1)
        return signs * np.exp(logs), -np.expm1(2 * logs)

    def whiten(self, matrix: Matrix, u: float) -> Matrix:
        phi, innovation = self._steps(u)
        own = innovation**-0.5
        before = matrix.take(self._previous)
        return _mixed(matrix, own[self._gap_of], before, (-phi * own)[self._gap_of])

    def log_det(self, u: float) -> float:
        return float(self._counts @ np.log(self._steps(u)[1]))

    def sufficient(self, matrix: Matrix, levels: Indices, count: int) -> Cross | None:
        """From sums of mmᵀ, m₋m₋ᵀ and ddᵀ, with d = m − m₋, by gap and pair of levels.

        Using d in place of the lagged products keeps the digits when ρ is nearly 1.
        """
        (gap, level, earlier), classes = _classes(
            (self._gap_of, levels, levels[self._previous]), (len(self._gaps), count, count)
        )
        if not pays(3 * len(gap), matrix.n, matrix.width):
            return None
        before = matrix.take(self._previous)
        parts = matrix, before, _mixed(matrix, 1.0, before, -1.0)
        moments = np.concatenate([by_class(part, classes, len(gap)) for part in parts])

        def cross(u: float, by: Array) -> Array:
            phi, innovation = self._steps(u)
            a, b = by[level], by[earlier] * phi[gap]
            weights = np.array([a * (a - b), b * (b - a), a * b]) / innovation[gap]
            return np.tensordot(weights.ravel(), moments, 1)

        return cross


class Exchangeable(Correlation):
    """Corr = ρ for any two rows of a group.

    In a group of g rows, the mean has the eigenvalue 1 + (g − 1)ρ and the deviations from it have
    1 − ρ. Whitening divides each by its root. u is the log of their ratio in the largest group.
    """

    def __init__(self, groups: Indices, sizes: Indices) -> None:
        self._groups, self._sizes = groups, sizes
        self._distinct, self._size_of, self._counts = np.unique(
            sizes, return_inverse=True, return_counts=True
        )
        self.largest = int(self._distinct[-1])
        reach = math.log(self.largest)
        self.range = Range(np.arange(-1.0, reach + 5), -13, reach + 21)

    def rho(self, u: float) -> float:
        return math.expm1(u) / (math.exp(u) + self.largest - 1)

    def _eigenvalues(self, u: float) -> tuple[float, Array]:
        """That of the deviations, and that of the mean for each size."""
        within = self.largest / (math.exp(u) + self.largest - 1)
        share = self._distinct / self.largest
        return within, within * (1 - share + share * math.exp(u))

    def _means(self, matrix: Matrix) -> Matrix:
        shares = 1 / self._sizes[self._groups]
        means = GroupSums(matrix, shares, self._groups, len(self._sizes)).matrix()
        return means if means.sparse is None else means._replace(sparse=_even(means, matrix.n))

    def whiten(self, matrix: Matrix, u: float) -> Matrix:
        within, between = self._eigenvalues(u)
        extra = (between**-0.5 - within**-0.5)[self._size_of][self._groups]
        return _mixed(matrix, within**-0.5, self._means(matrix).take(self._groups), extra)

    def log_det(self, u: float) -> float:
        within, between = self._eigenvalues(u)
        return float(self._counts @ ((self._distinct - 1) * math.log(within) + np.log(between)))

    def sufficient(self, matrix: Matrix, levels: Indices, count: int) -> Cross | None:
        """From the deviations' products by level, and the means' by level and size of group."""
        level_of = np.zeros(len(self._sizes), np.intp)
        level_of[self._groups] = levels
        if (level_of[self._groups] != levels).any():
            return self._sufficient_across(matrix, levels, count)
        (size, level), classes = _classes((self._size_of, level_of), (len(self._distinct), count))
        if not pays(count + len(size), matrix.n, matrix.width):
            return None
        means = self._means(matrix)
        deviations = _mixed(matrix, 1.0, means.take(self._groups), -1.0)
        parts = by_class(deviations, levels, count), by_class(means, classes, len(size))
        moments = np.concatenate(parts)

        def cross(u: float, by: Array) -> Array:
            within, between = self._eigenvalues(u)
            weights = by**2 / within, by[level] ** 2 * (self._distinct / between)[size]
            return np.tensordot(np.concatenate(weights), moments, 1)

        return cross

    def _sufficient_across(self, matrix: Matrix, levels: Indices, count: int) -> Cross | None:
        """Where levels vary within a group, its sums by level stand side by side in one row."""
        groups, sizes, width = len(self._sizes), len(self._distinct), matrix.width
        if (
            not pays(sizes * count**2, matrix.n, matrix.width)
            or groups * count * width > _MOST_MOMENT_CELLS
        ):
            return None
        cells = GroupSums(matrix, np.ones(matrix.n), levels * groups + self._groups, count * groups)
        sums = Matrix(cells.matrix().toarray().reshape(width * count, groups))
        pairs = by_class(sums, self._size_of, sizes).reshape(sizes, width, count, width, count)
        totals = by_class(matrix, levels, count)

        def cross(u: float, by: Array) -> Array:
            within, between = self._eigenvalues(u)
            of_sums = np.tensordot((1 / between - 1 / within) / self._distinct, pairs, 1)
            return np.tensordot(by**2 / within, totals, 1) + by @ (of_sums @ by)

        return cross


def pays(classes: int, n: int, width: int) -> bool:
    """Whether so many cross-product matrices are less work than the rows, and fit in memory."""
    few = classes <= max(n // _ROWS_TO_A_CLASS, 32)
    return few and classes * width**2 <= _MOST_MOMENT_CELLS


def _classes(
    codes: tuple[Indices, ...], counts: tuple[int, ...]
) -> tuple[tuple[Indices, ...], Indices]:
    """The combinations of codes that occur, and each row's place among them."""
    joint = np.ravel_multi_index(codes, counts)
    if math.prod(counts) > len(joint):
        present, places = np.unique(joint, return_inverse=True)
    else:
        occurs = np.bincount(joint) > 0
        present, places = np.flatnonzero(occurs), (occurs.cumsum() - 1)[joint]
    return np.unravel_index(present, counts), places


def by_class(matrix: Matrix, classes: Indices, count: int) -> Array:
    """MᵀM over the rows of each class."""
    if count == 1:
        return matrix.cross().toarray()[None]
    order = np.argsort(classes.astype(np.min_scalar_type(count)), kind="stable")
    members = np.split(order, np.bincount(classes, minlength=count).cumsum()[:-1])
    return np.array([matrix.take(rows).cross().toarray() for rows in members])


def _mixed(matrix: Matrix, own: Array | float, other: Matrix, times: Array | float) -> Matrix:
    """Each row times `own`, plus the same row of `other` `times` over."""
    dense = other.dense * times
    for mixed, column in zip(dense, matrix.dense, strict=True):  # no second array of full size
        mixed += column * own
    if matrix.sparse is None:
        return Matrix(dense)
    parts = [
        (part.sparse.data.reshape(part.n, -1) * np.reshape(by, (-1, 1)), part.sparse.indices)
        for part, by in ((matrix, own), (other, times))
    ]
    return Matrix(dense, matrix.at, side_by_side(matrix.sparse, parts, matrix.width))


def side_by_side(like: Sparse, parts: list[tuple[Array, Indices]], width: int) -> Sparse:
    """The sum of coded parts, each given as entries and places with as many in every row."""
    rows = like.shape[0]
    entries, places = (
        np.hstack([each.reshape(rows, each.size // max(rows, 1)) for each in side])
        for side in zip(*parts, strict=True)
    )
    return _csr(like, entries, places, width)


def _csr(like: Sparse, entries: Array, places: Any, width: int | None = None) -> Sparse:
    """A CSR array with as many entries in every row, which leverages rely on."""
    starts = np.arange(len(entries) + 1) * entries.shape[1]
    shape = len(entries), width or like.shape[1]
    return type(like)((entries.ravel(), places.ravel(), starts), shape=shape)


def _even(means: Matrix, rows: int) -> Sparse:
    """The groups' coded means, padded with zeros to as many entries in every row."""
    sparse = means.sparse
    lengths = np.diff(sparse.indptr)
    if (longest := max(int(lengths.max()), 1)) * rows > _MOST_ENTRIES:
        raise BetahatError(
            f"A group spans {longest:,} levels of a categorical term, which is too many to "
            "decorrelate on so many rows. Merge levels, or use `lm` with `cluster`."
        )
    filled = np.arange(longest) < lengths[:, None]
    entries, places = np.zeros(filled.shape), np.zeros(filled.shape, sparse.indices.dtype)
    entries[filled], places[filled] = sparse.data, sparse.indices
    return _csr(sparse, entries, places)

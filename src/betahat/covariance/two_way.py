"""Errors clustered by two columns that cross."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import polars as pl

from betahat.arrays import Array, Indices
from betahat.covariance.absorbed import absorbs_clusters
from betahat.covariance.clustered import carried_by_few, few_clusters, in_words
from betahat.covariance.concentration import ENOUGH_DF, Concentration
from betahat.covariance.covariance import Covariance
from betahat.covariance.jackknife import cluster_jackknife
from betahat.covariance.meat import Meat
from betahat.covariance.unmeasured import unmeasured
from betahat.covariance.widened import widened_to
from betahat.data.levels import UNSEEN, Levels
from betahat.design.batch import Batch
from betahat.linalg.groups import GroupSums
from betahat.linalg.matrix import CrossProducts, Matrix
from betahat.linalg.roots import square_root
from betahat.notes import Note, option

_CLIPPED = Note(
    "clipped_covariance",
    "The two-way clustered covariance had negative eigenvalues, which were set to zero. That "
    "happens with few clusters, or with fixed effects for them, and makes joint tests unreliable.",
)
_VERY_FEW_DF = 12
_NEGATIVE = 1e-11
_MOST_UNSETTLED = 2**20


def two_way(meat: Meat, names: tuple[str, ...], adaptive: bool) -> tuple[Covariance, list[Note]]:
    """CR1. If it is only the default and the clusters are few, its intervals are widened."""
    (first, second, both), sums = _meats(meat, names)
    total, solution, notes = first + second - both, meat.solution, []
    # An intercept that has no variance must not pass for a negative eigenvalue.
    first_free = int(any(absorbs_clusters(meat.rows, name) for name in names))
    total[:first_free], total[:, :first_free], free = 0, 0, np.s_[first_free:, first_free:]
    loadings = solution.loadings[solution.kept][free]
    if len(loadings) and (clipped := _without_negative_part(total[free], loadings)) is not None:
        total[free], notes = clipped, [_CLIPPED]
    pairs = zip((first, second), names, strict=True)
    undefined = np.hstack([unmeasured(meat, square_root(each), name) for each, name in pairs])
    fewest = min(len(meat.rows.groups[name]) for name in names)
    description, df = in_words(meat.rows, names, "CR1"), meat.degrees.of_tests(fewest)
    covariance = meat.covariance("CR1", description, square_root(total), df, undefined)
    for name, each in zip(names, sums, strict=True):
        few = Concentration.of(meat, each).fewer_than(_VERY_FEW_DF) & meat.measured(covariance)
        if each.n > ENOUGH_DF and few.any():
            remedy = "Compare them with those of " + option("cluster", name) + " alone."
            notes.append(carried_by_few(meat, few, remedy))
    if not adaptive or fewest > ENOUGH_DF:
        return covariance, [*notes, *few_clusters(fewest - 1)]
    # The two-way jackknife of MacKinnon, Nielsen and Webb (2024).
    total = cluster_jackknife(meat, names[0]) + cluster_jackknife(meat, names[1]) - both
    words = "the two-way jackknife, as the clusters are few"
    return widened_to(meat, replace(covariance, df=fewest - 1), total, fewest - 1, words), notes


class _OccupiedCells:
    """The cells that rows fall in: enough to tell one row from several. They add over blocks."""

    def __init__(self, cells: Indices) -> None:
        self._parts = [cells]

    def __add__(self, other: _OccupiedCells) -> _OccupiedCells:
        self._parts += other._parts
        if sum(map(len, self._parts)) > 2 * len(self._parts[0]) + _MOST_UNSETTLED:
            self._parts = [self.settled()]
        return self

    def settled(self) -> Indices:
        """In order, and each at most twice."""
        cells = np.sort(np.concatenate(self._parts))
        return np.concatenate([cells[:2], cells[2:][cells[2:] != cells[:-2]]])


def _meats(meat: Meat, names: tuple[str, ...]) -> tuple[list[Array], list[Matrix]]:
    """Each clustering's meat and that of their cells (Cameron, Gelbach and Miller 2011).

    Beside them are each clustering's summed scores. Cells can be as many as rows, so sums are
    kept only for those with more than one.
    """
    rows = meat.rows
    counts = [len(rows.groups[name]) for name in names]

    def codes(batch: Batch) -> list[Indices]:
        first, second = (rows.group_codes(batch, name) for name in names)
        return [first, second, first.astype(np.int64) * counts[1] + second]

    cells = rows.reduce(lambda batch: _OccupiedCells(codes(batch)[2])).settled()
    repeated = cells[1:][cells[1:] == cells[:-1]]
    shared = Levels(pl.Series(repeated), np.full(len(repeated), 2), "number")
    counts.append(len(shared))

    def measure(batch: Batch) -> tuple[list[GroupSums], CrossProducts]:
        (x, residuals), (first, second, cell) = meat.scores(batch), codes(batch)
        cell = shared.codes(cell) if len(shared) else np.full(batch.n, UNSEEN)
        several = np.flatnonzero(cell != UNSEEN)
        sums = [
            GroupSums(x, residuals, first, counts[0]),
            GroupSums(x, residuals, second, counts[1]),
            GroupSums(x.take(several), residuals[several], cell[several], counts[2]),
        ]
        return sums, meat.steady(x).scaled(residuals * (cell == UNSEEN)).cross()

    groups, singles = rows.reduce(measure)
    sums = [each.matrix() for each in groups]
    totals = [meat.steady(each).cross().toarray() for each in sums]
    totals[2] = totals[2] + singles.toarray()
    counts[2] = len(cells) - len(shared)
    pairs = zip(totals, counts, strict=True)
    meats = [meat.in_basis(total) * meat.degrees.factor("CR1", count) for total, count in pairs]
    return meats, sums[:2]


def _without_negative_part(meat: Array, loadings: Array) -> Array | None:
    """The meat once the negative eigenvalues of the coefficients' covariance are zero.

    That is sandwich's `fix = TRUE`; None if there are none. Projecting their eigenvectors out
    gives the same matrix without leaving the well-conditioned basis. Where the columns' units
    differ so much that rounding hides those vectors, the meat's own stand in.
    """
    variances, axes = np.linalg.eigh(meat)
    least = _NEGATIVE * np.abs(variances).max()
    if not (count := np.count_nonzero(variances < -least)):
        return None
    # Small eigenvalues keep their accuracy when the largest entries come first.
    loadings = loadings[np.argsort(-np.linalg.norm(loadings, axis=1))]
    vectors = np.linalg.eigh(loadings @ meat @ loadings.T)[1][:, :count]
    negative = np.linalg.qr(loadings.T @ vectors)[0]
    if np.linalg.eigvalsh(negative.T @ meat @ negative)[-1] >= -least:
        negative = axes[:, :count]
    image = meat @ negative
    return meat - image @ np.linalg.solve(negative.T @ image, image.T)

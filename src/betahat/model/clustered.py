"""The meat of CR1, for one clustering or two."""

from __future__ import annotations

import numpy as np

from betahat.arrays import Array, Indices
from betahat.data.levels import UNSEEN, Levels, Tally
from betahat.linalg.groups import GroupSums
from betahat.linalg.matrix import CrossProducts
from betahat.model.meat import Meat
from betahat.model.rows import Batch

_NEGATIVE = 1e-11


def one_way(meat: Meat, name: str) -> Array:
    """G/(G − 1)·Σssᵀ over the clusters' summed scores s."""
    count = len(meat.rows.groups[name])

    def measure(batch: Batch) -> GroupSums:
        return GroupSums(*meat.scores(batch), meat.rows.group_codes(batch, name), count)

    return meat.in_basis(_products(meat, meat.rows.reduce(measure))) * count / (count - 1)


def _products(meat: Meat, sums: GroupSums) -> Array:
    return meat.steady(sums.matrix()).cross().toarray()


def two_way(meat: Meat, names: tuple[str, ...]) -> Array:
    """Each clustering's meat, less that of their cells (Cameron, Gelbach and Miller 2011).

    Cells can be as many as rows, so sums are kept only for those with more than one.
    """
    rows = meat.rows
    counts = [len(rows.groups[name]) for name in names]

    def codes(batch: Batch) -> list[Indices]:
        first, second = (rows.group_codes(batch, name) for name in names)
        return [first, second, first.astype(np.int64) * counts[1] + second]

    cells = rows.reduce(lambda batch: Tally.of(codes(batch)[2])).levels("cells", "number")
    repeated = cells.counts > 1
    shared = Levels(cells.values.filter(repeated), cells.counts[repeated], "number")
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

    sums, singles = rows.reduce(measure)
    first, second, both = (_products(meat, each) for each in sums)
    factors = [count / (count - 1) for count in (*counts[:2], len(cells))]
    both = both + singles.toarray()
    return meat.in_basis(factors[0] * first + factors[1] * second - factors[2] * both)


def without_negative_part(meat: Array, loadings: Array | None) -> Array | None:
    """The meat once the negative eigenvalues of the coefficients' covariance are zero.

    That is sandwich's `fix = TRUE`; None if there are none. Projecting their eigenvectors out
    gives the same matrix without leaving the well-conditioned basis. Where the columns' units
    differ so much that rounding hides those vectors, the meat's own stand in.
    """
    variances, axes = np.linalg.eigh(meat)
    least = _NEGATIVE * np.abs(variances).max()
    if not (count := np.count_nonzero(variances < -least)):
        return None
    loadings = np.eye(len(meat)) if loadings is None else loadings
    # Small eigenvalues keep their accuracy when the largest entries come first.
    loadings = loadings[np.argsort(-np.linalg.norm(loadings, axis=1))]
    vectors = np.linalg.eigh(loadings @ meat @ loadings.T)[1][:, :count]
    negative = np.linalg.qr(loadings.T @ vectors)[0]
    if np.linalg.eigvalsh(negative.T @ meat @ negative)[-1] >= -least:
        negative = axes[:, :count]
    image = meat @ negative
    return meat - image @ np.linalg.solve(negative.T @ image, image.T)

"""A block's rows by group, and their sums, which add over blocks."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from betahat.arrays import Array, Indices
from betahat.linalg.matrix import Matrix

_PENDING = 3
# From this size on, a sparse product repays the making of its matrix.
_MANY_COLUMNS, _MANY_CELLS = 6, 2**19


def group_order(codes: Indices) -> Indices:
    """The stable order of the codes. NumPy sorts in linear time those that fit in 16 bits."""
    return np.argsort(codes.astype(np.min_scalar_type(codes.max(initial=0))), kind="stable")


def by_group(block: Matrix, codes: Indices, count: int) -> Iterator[Matrix]:
    """The rows of each of a few groups."""
    ordered, ends = block.take(group_order(codes)), np.bincount(codes, minlength=count).cumsum()
    return (ordered.take(slice(*edges)) for edges in pairwise([0, *ends.tolist()]))


def _weighted_sums(columns: Array, weights: Array, codes: Indices, count: int) -> Array:
    """Each column's weighted sum in each group."""
    if len(columns) < _MANY_COLUMNS or columns.size < _MANY_CELLS:
        return np.array([np.bincount(codes, x * weights, count) for x in columns], float)
    from scipy.sparse import csc_array

    # This weights and sums in one loop, and checks the codes once for all the columns.
    members = csc_array((weights, codes, np.arange(len(codes) + 1)), (count, len(codes)))
    return np.array([members @ x for x in columns], float)


class GroupSums:
    """Σ wᵢmᵢ over the rows of each of `count` groups.

    With sorted rows, or more groups than rows, a block holds only its own parts of the sums.
    Adding reuses the left side's storage, so that a pass does not cost groups × blocks.
    """

    def __init__(self, block: Matrix, weights: Array, codes: Indices, count: int) -> None:
        self._count, self._at, self._sparse = count, block.at, []
        self._totals: Array | None = None
        self._pending: list[tuple[Indices, Array]] = []
        codes = codes.astype(np.intp, copy=False)
        if block.sparse is not None:
            entries = block.sparse.tocoo()
            values, places = entries.data * weights[entries.row], (codes[entries.row], entries.col)
            self._sparse = [type(block.sparse)((values, places), (count, block.width))]
        if count == 1:
            self._totals = np.dot(block.dense, weights)[:, None]
        elif block.n and (codes[1:] >= codes[:-1]).all():
            starts = np.flatnonzero(np.diff(codes, prepend=-1))
            sums = np.add.reduceat(block.dense * weights, starts, axis=1)
            self._pending.append((codes[starts], sums))
        elif count > block.n:
            self._pending.append((codes, block.dense * weights))
        else:
            self._totals = _weighted_sums(block.dense, weights, codes, count)

    def _complete(self) -> Array:
        if self._totals is None:
            self._totals = np.zeros((len(self._pending[0][1]), self._count))
        for column, total in enumerate(self._totals):
            for codes, parts in self._pending:
                np.add.at(total, codes, parts[column])
        self._pending = []
        return self._totals

    def __add__(self, other: GroupSums) -> GroupSums:
        if other._totals is not None:
            self._complete()[:] += other._totals
        self._pending += other._pending
        # Taking several blocks a column at a time keeps that column's totals in cache.
        if sum(len(codes) for codes, _ in self._pending) > _PENDING * self._count:
            self._complete()
        # Joining only parts of like size keeps the cost of the sparse sums nearly linear.
        for part in other._sparse:
            while self._sparse and self._sparse[-1].nnz <= 2 * part.nnz:
                part = self._sparse.pop() + part
            self._sparse.append(part)
        return self

    def matrix(self) -> Matrix:
        """A row for each group."""
        sparse = sum(self._sparse[1:], self._sparse[0]) if self._sparse else None
        return Matrix(self._complete(), self._at, sparse)

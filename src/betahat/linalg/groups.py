"""Sums of rows by group, which add over blocks."""

from __future__ import annotations

import numpy as np

from betahat.arrays import Array, Indices
from betahat.linalg.matrix import Matrix


class GroupSums:
    """Σ wᵢmᵢ over the rows of each of `count` groups.

    With sorted rows, or more groups than rows, a block holds only its own parts of the sums.
    Adding reuses the left side's storage, so that a pass does not cost groups × blocks.
    """

    def __init__(self, block: Matrix, weights: Array, codes: Indices, count: int) -> None:
        self._count, self._at, self._sparse = count, block.at, []
        self._codes: Indices | None = None
        codes = codes.astype(np.intp, copy=False)
        if block.sparse is not None:
            entries = block.sparse.tocoo()
            values, places = entries.data * weights[entries.row], (codes[entries.row], entries.col)
            self._sparse = [type(block.sparse)((values, places), (count, block.width))]
        if block.n and (codes[1:] >= codes[:-1]).all():
            starts = np.flatnonzero(np.diff(codes, prepend=-1))
            self._codes = codes[starts]
            self._sums = np.add.reduceat(block.dense * weights, starts, axis=1)
        elif count > block.n:
            self._codes, self._sums = codes, block.dense * weights
        else:
            self._sums = np.empty((len(block.dense), count))
            for sums, column in zip(self._sums, block.dense, strict=True):
                sums[:] = np.bincount(codes, column * weights, count)

    def _add_to(self, totals: Array) -> Array:
        if self._codes is None:
            totals += self._sums
        else:
            for total, parts in zip(totals, self._sums, strict=True):
                np.add.at(total, self._codes, parts)
        return totals

    def _complete(self) -> Array:
        if self._codes is not None:
            self._sums, self._codes = self._add_to(np.zeros((len(self._sums), self._count))), None
        return self._sums

    def __add__(self, other: GroupSums) -> GroupSums:
        other._add_to(self._complete())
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

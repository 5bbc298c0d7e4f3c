"""Sums of rows by group, which add over blocks."""

from __future__ import annotations

import numpy as np

from betahat.arrays import Array, Indices
from betahat.linalg.matrix import Matrix

# Up to this many groups for each row, a sum for every group is cheaper than finding those present.
_MOST_IDLE = 4


class GroupSums:
    """Σ wᵢmᵢ over the rows of each of `count` groups.

    With sorted rows or far more groups than rows, a block holds only the groups that it saw.
    Adding reuses the left side's storage, so a pass does not cost groups × blocks.
    """

    def __init__(self, block: Matrix, weights: Array, codes: Indices, count: int) -> None:
        self._count, self._at, self._sparse = count, block.at, None
        self._seen: Indices | slice = slice(None)
        if block.sparse is not None:
            from scipy.sparse import csr_array

            rows = np.arange(block.n)
            self._sparse = csr_array((weights, (codes, rows)), (count, block.n)) @ block.sparse
        codes = codes.astype(np.intp, copy=False)
        if block.n and (codes[1:] >= codes[:-1]).all():
            starts = np.flatnonzero(np.diff(codes, prepend=-1))
            self._seen = codes[starts]
            self._sums = np.add.reduceat(block.dense * weights, starts, axis=1)
            return
        if count > _MOST_IDLE * block.n:
            self._seen, codes = np.unique(codes, return_inverse=True)
            count = len(self._seen)
        self._sums = np.empty((len(block.dense), count))
        for sums, column in zip(self._sums, block.dense, strict=True):
            sums[:] = np.bincount(codes, column * weights, count)

    def _complete(self) -> Array:
        if not isinstance(self._seen, slice):
            sums = np.zeros((len(self._sums), self._count))
            sums[:, self._seen] = self._sums
            self._sums, self._seen = sums, slice(None)
        return self._sums

    def __add__(self, other: GroupSums) -> GroupSums:
        for total, sums in zip(self._complete(), other._sums, strict=True):
            total[other._seen] += sums
        if self._sparse is not None:
            self._sparse = self._sparse + other._sparse
        return self

    def matrix(self) -> Matrix:
        """A row for each group."""
        return Matrix(self._complete(), self._at, self._sparse)

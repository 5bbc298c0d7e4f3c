"""Orthonormal columns for X in which a wide factor stays sparse."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from betahat.arrays import Array
from betahat.linalg.matrix import Matrix

_ORTHOGONAL = 1e-11


class Rotation:
    """Takes a block of [X y] to QO, for the orthonormal Q = [X y]·basis and an orthogonal O.

    A factor's indicators are already at right angles, so they are only scaled. The other columns
    come first, made orthonormal to them and to one another.

    Attributes:
        axes: O. Loadings times O are loadings on the new columns.
        dense_width: How many of the new columns are dense.
    """

    def __init__(self, basis: Array, coded: Mapping[range, Array]) -> None:
        """Of the `coded` terms, given with their coordinates, the widest orthogonal one is kept."""
        self._to_dense, self._to_sparse = basis, None
        self.axes: Array = np.eye(basis.shape[1])
        for term in sorted(coded, key=len, reverse=True):
            lengths = np.linalg.norm(coded[term], axis=0)
            present = lengths > 0
            places, lengths = np.array(term)[present], lengths[present]
            units = coded[term][:, present] / lengths
            if len(places) and np.abs(units.T @ units - np.eye(len(places))).max() < _ORTHOGONAL:
                from scipy.sparse import csr_array

                rest = np.linalg.qr(units, mode="complete")[0][:, len(places) :]
                self.axes, self._to_dense = np.hstack([rest, units]), basis @ rest
                new = np.arange(rest.shape[1], len(rest))
                self._to_sparse = csr_array((1 / lengths, (places, new)), basis.shape)
                break
        self.dense_width = self._to_dense.shape[1]

    def __call__(self, block: Matrix) -> Matrix:
        dense = block.dot(self._to_dense)
        if self._to_sparse is None:
            return Matrix(dense)
        sparse = type(self._to_sparse)(block.dense.T) if block.sparse is None else block.sparse
        return Matrix(dense, np.arange(self.dense_width), sparse @ self._to_sparse)

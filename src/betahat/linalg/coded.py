"""Building and mixing a `Matrix`'s coded part.

Every row keeps the same number of entries, zeros and repeats included, which leverages rely on.
"""

from __future__ import annotations

import numpy as np

from betahat.arrays import Array, Indices
from betahat.linalg.matrix import Matrix, Sparse


def coded(entries: Array, places: Indices, width: int) -> Sparse:
    """The CSR array whose row i has `entries[i]` in the columns `places[i]`."""
    from scipy.sparse import csr_array

    starts = np.arange(len(entries) + 1) * entries.shape[1]
    return csr_array((entries.ravel(), places.ravel(), starts), shape=(len(entries), width))


def by_row(sparse: Sparse) -> tuple[Array, Indices]:
    """The entries and places that `coded` takes."""
    rows = sparse.shape[0]
    shape = rows, len(sparse.data) // max(rows, 1)
    return sparse.data.reshape(shape), sparse.indices.reshape(shape)


def summed(parts: list[tuple[Array, Indices]], width: int) -> Sparse:
    """The sum of coded parts, each given `by_row`."""
    entries, places = zip(*parts, strict=True)
    return coded(np.hstack(entries), np.hstack(places), width)


def padded(sparse: Sparse) -> Sparse:
    """Any CSR array, with zeros added to make every row as long as the longest."""
    lengths = np.diff(sparse.indptr)
    filled = np.arange(lengths.max(initial=1)) < lengths[:, None]
    entries, places = np.zeros(filled.shape), np.zeros(filled.shape, sparse.indices.dtype)
    entries[filled], places[filled] = sparse.data, sparse.indices
    return coded(entries, places, sparse.shape[1])


def mixed(matrix: Matrix, own: Array | float, other: Matrix, times: Array | float) -> Matrix:
    """Each row times `own`, plus the same row of `other` `times` over."""
    dense = other.dense * times
    for total, column in zip(dense, matrix.dense, strict=True):  # no second array of full size
        total += column * own
    if matrix.sparse is None:
        return Matrix(dense)
    parts = [
        (entries * np.reshape(by, (-1, 1)), places)
        for (entries, places), by in ((by_row(matrix.sparse), own), (by_row(other.sparse), times))
    ]
    return Matrix(dense, matrix.at, summed(parts, matrix.width))

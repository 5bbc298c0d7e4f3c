"""Cross-products by class of row, which are sufficient statistics for the errors' structure.

Rows of one class, such as one gap in time and one level, are whitened alike. So a weighted sum of
the classes' cross-products stands in for the rows at each step of a search. Going back to the rows
instead takes 4 to 14 times as long on 100,000 of them.
"""

from __future__ import annotations

import math

import numpy as np

from betahat.arrays import Array, Indices
from betahat.linalg.groups import group_order
from betahat.linalg.matrix import CrossProducts, Matrix

MOST_CELLS = 2**25
_ROWS_TO_A_CLASS = 8


def worthwhile(classes: int, rows: int, width: int) -> bool:
    """Whether so many cross-product matrices are less work than the rows, and fit in memory."""
    few = classes <= max(rows // _ROWS_TO_A_CLASS, 32)
    return few and classes * width**2 <= MOST_CELLS


def classify(
    codes: tuple[Indices, ...], counts: tuple[int, ...]
) -> tuple[tuple[Indices, ...], Indices]:
    """The combinations of codes that occur, and each row's place among them."""
    joint = np.ravel_multi_index(codes, counts)
    if math.prod(counts) > len(joint):
        present, places = np.unique(joint, return_inverse=True)
    else:  # counting is quicker than sorting
        occurs = np.bincount(joint) > 0
        present, places = np.flatnonzero(occurs), (occurs.cumsum() - 1)[joint]
    return np.unravel_index(present, counts), places


def members(classes: Indices, count: int) -> list[Indices]:
    """The rows of each class."""
    return np.split(group_order(classes), np.bincount(classes, minlength=count).cumsum()[:-1])


def by_class(matrix: Matrix, classes: Indices, count: int) -> list[CrossProducts]:
    """MᵀM over the rows of each class."""
    if count == 1:
        return [matrix.cross()]
    return [matrix.take(rows).cross() for rows in members(classes, count)]


def stacked(products: list[CrossProducts]) -> Array:
    """With the classes along the middle axis, so that `weights @ stacked` is their weighted sum."""
    return np.stack([each.toarray() for each in products], axis=1)

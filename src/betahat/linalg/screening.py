"""Finding the columns that should enter a wide path, without reading most of them.

A column's pull is |zᵀr|, for the residual r. If r moves to ar + e, the pull is at most |a| times
the old one plus ‖z‖‖e‖, and a column is read again only once that bound passes the threshold. It is
then read from a copy in 16 bits. The copy's error is bounded too, so there can be a false alarm,
but no column is missed.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from betahat.arrays import Array, Indices, Mask
from betahat.linalg.compiled import compiled

_LEVELS = 2**15 - 1
_SINGLE_EPSILON = 2.0**-23
# The share of a sum of squares that is added to cover its rounding error.
_MARGIN = 1e-9


class SharedColumns:
    """[X y]ᵀ, which all folds share.

    Attributes:
        rough: X again, cut to whole numbers of each column's own `units`.
    """

    @np.errstate(over="ignore", invalid="ignore")  # values that large are refused, by name, later
    def __init__(self, xy: Array) -> None:
        self.xy, x = xy, xy[:-1]
        self.units = np.maximum(x.max(axis=1), -x.min(axis=1)) / _LEVELS
        self.rough = np.empty(x.shape, np.int16)
        np.divide(x, np.where(self.units, self.units, 1)[:, None], self.rough, casting="unsafe")
        self._sums, self._squares = x.sum(axis=1), np.vecdot(x, x) * (1 + _MARGIN)

    def dot(self, b: Array) -> Array:
        """Xb, for a b that may be mostly zeros."""
        used = np.flatnonzero(b)
        return np.asarray(b[used] @ self.xy[used] if 4 * len(used) < len(b) else b @ self.xy[:-1])

    def lengths(self, center: Array) -> Array:
        """The length of each column less its `center`, or a little more."""
        squares = self._squares - center * (2 * self._sums - self.xy.shape[1] * center)
        return np.sqrt(np.maximum(squares, 0))


class Screen:
    """Upper bounds on the pulls of the columns z = (x − center)·factor, as the residual moves."""

    def __init__(self, columns: SharedColumns, center: Array, factor: Array) -> None:
        lengths = columns.lengths(center)
        self._columns = columns.rough, columns.units * factor, center * factor, lengths * factor
        self._bounds, self._last = np.zeros(len(factor)), np.zeros(columns.xy.shape[1])

    def above(self, residual: Array, threshold: float, chosen: Mask) -> tuple[Indices, Array]:
        """The columns not yet `chosen` whose pull may pass the threshold, and those pulls."""
        read = _tighten(*self._columns, self._bounds, self._last, residual, threshold, chosen)
        self._last, found = residual, read[self._bounds[read] > threshold]
        return found, self._bounds[found]


@compiled(fastmath={"reassoc", "contract"})
def _tighten(
    rough: Any,
    units: Array,
    centers: Array,
    lengths: Array,
    bounds: Array,
    last: Array,
    residual: Array,
    threshold: float,
    chosen: Mask,
) -> Indices:
    """Move the `bounds` from the `last` residual to this one, and give the columns read."""
    n, before, shared, size, total, moved = len(residual), 0.0, 0.0, 0.0, 0.0, 0.0
    for i in range(n):
        before += last[i] * last[i]
        shared += last[i] * residual[i]
        size += abs(residual[i])
        total += residual[i]
    kept, single = shared / before if before else 0.0, np.empty(n, np.float32)
    for i in range(n):
        moved += (residual[i] - kept * last[i]) ** 2
        single[i] = residual[i] / size if size else 0.0
    moved = math.sqrt(moved)
    # One unit for the copy, and the rest for a sum in single precision (Higham 2002, section 3.1).
    error = (1 + (n + 2) * _SINGLE_EPSILON * _LEVELS) * size
    for j in range(len(bounds)):
        bounds[j] = abs(kept) * bounds[j] + moved * lengths[j]
    high, count = np.empty(len(bounds), np.intp), 0
    for j in range(len(bounds)):  # without a branch, which could not be predicted
        high[count] = j
        count += (bounds[j] > threshold) & (not chosen[j])
    for j in high[:count]:
        column, product = rough[j], np.float32(0)
        for i in range(n):
            product += np.float32(column[i]) * single[i]
        bounds[j] = abs(product * size * units[j] - centers[j] * total) + error * units[j]
    return high[:count]

"""Which linear functions of the coefficients are sure to be infinite under separation.

Each separated row's η runs to a known infinity, and so does any sum of positive multiples of such
rows, whatever finite part is added. Those sums form a cone. Outside it and its negative, the limit
depends on the way in which the likelihood's supremum is approached.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import qr

from betahat.arrays import Array, Mask
from betahat.data.summaries import Gathered
from betahat.estimators.glm.model import Observations, Pass
from betahat.estimators.glm.separation import Separation, separating_moves
from betahat.linalg.matrix import Matrix
from betahat.linalg.solution import Solution

_ZERO = 1e-7
_ROWS_AT_ONCE = 2048


class Cone(NamedTuple):
    """The cone of as many separated rows as there are infinite parameters.

    For empty levels and cells that is the whole cone. Otherwise it may be only a part.

    Attributes:
        edges: Those shifted rows, each turned so that it runs to +∞.
        duals: A column for each, which gives the multiple of it that a row holds.
        aliased, slack: The directions that no row determines, and how far a row may go along each.
    """

    edges: Array
    duals: Array
    aliased: Array
    slack: Array

    @classmethod
    def of(cls, edges: Array, solution: Solution, infinite: Mask) -> Cone:
        """`infinite` marks the columns that the `solution` lost with the separated rows."""
        (null, slack), own = solution.null_space(), infinite[~solution.kept]
        free, others = null[:, own], null[:, ~own]
        free = free / _sizes(edges @ free, axis=0)
        duals = free @ np.linalg.pinv(edges @ free)
        rounding = _ZERO * (np.abs(edges) @ np.abs(others)).max(axis=0, initial=0)
        return cls(edges, duals, others - duals @ (edges @ others), slack[~own] + rounding)

    def limits(self, rows: Matrix) -> Array:
        """For rows that have no finite value: ±∞, or NaN where the data leave it open."""
        parts = [np.empty(0)]
        for part in rows.slices(_ROWS_AT_ONCE):
            multiples = part.dot(self.duals)
            least = _ZERO * np.abs(multiples).max(axis=0)
            up, down = (multiples > least).any(axis=0), (multiples < -least).any(axis=0)
            known = (np.abs(part.dot(self.aliased)) <= self.slack[:, None]).all(axis=0)
            parts.append(np.where(known & (up != down), np.where(up, np.inf, -np.inf), np.nan))
        return np.concatenate(parts)


def find_cone(passes: Pass, separations: Sequence[Separation], limit: Solution) -> Cone:
    """One pass. The `limit` is the solution without the separated rows."""
    infinite = separations[0].before.kept & ~limit.kept
    null = limit.factor.inverse[:, np.flatnonzero(infinite)]
    mixture = null @ np.random.default_rng(0).random(null.shape[1])

    def outermost(rows: Array) -> Array:
        """Among rows that lie in one plane, pivoting picks corners (Araújo et al. 2001)."""
        places = (rows @ null).T
        return rows[qr(places / _sizes(places, axis=1), mode="r", pivoting=True)[1][: len(places)]]

    def measure(rows: Observations) -> Gathered[Array]:
        matrix = rows.matrix.with_response(0)
        moves = separating_moves(separations, matrix)
        moved = np.flatnonzero(moves)
        matrix, found = matrix.take(moved).scaled(1 / moves[moved]), np.empty((0, matrix.width))
        distinct = np.unique(matrix.dot(mixture).astype(np.float32), return_index=True)[1]
        for part in matrix.take(distinct).slices(_ROWS_AT_ONCE) if moved.size else ():
            found = outermost(np.vstack([found, part.toarray().T]))
        return Gathered([found])

    edges = outermost(np.vstack(passes(measure)))
    return Cone.of(edges / _sizes(edges, axis=1), limit, infinite)


def _sizes(values: Array, axis: int) -> Array:
    largest = np.abs(values).max(axis=axis, keepdims=True)
    return np.where(largest > 0, largest, 1.0)

"""Proof that a likelihood has no maximum (Albert and Anderson 1984).

It has none if some direction d of the coefficients leaves every other row's η alone, while it moves
a set of rows at an edge of the response's range (no event, or all events) toward that edge. Those
rows are *separated*. In the limit they are fitted exactly, and the rest give the finite estimates.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from betahat.arrays import Array, Mask
from betahat.data.summaries import Gathered
from betahat.estimators.glm.model import GLMSpec, Observations
from betahat.estimators.glm.newton import GLMProblem, LikelihoodAt
from betahat.linalg.factor import factorize
from betahat.linalg.matrix import Matrix
from betahat.linalg.solution import Solution

# A separated row's residual is below the squared length of Newton's step. This leaves room.
_SUSPECT = 100.0
_ZERO = 1e-7
_MOST_CELLS = 2**23
# A programme with more cells than this waits for so short a step, which leaves fewer suspects.
_QUICK_CELLS, _SHORT = 2**16, 1e-8


class Separation(NamedTuple):
    """A direction that separates some rows.

    Attributes:
        direction: d, in the shifted columns.
        least: The rows that it moves by more than this are the separated ones.
        before: A factor of X with those rows still in it.
    """

    direction: Array
    least: float
    before: Solution

    def rows(self, matrix: Matrix) -> Mask:
        return np.abs(matrix.dot(self.direction)) > self.least

    def without(self, problem: GLMProblem) -> GLMProblem:
        """The same problem, without those rows."""

        def passes(measure: Callable[[Observations], Any]) -> Any:
            return problem.passes(lambda rows: measure(rows.take(self.others(rows))))

        return replace(problem, passes=passes)

    def others(self, rows: Observations) -> Any:
        return np.flatnonzero(~self.rows(rows.matrix))


def separated(separations: Iterable[Separation], matrix: Matrix) -> Mask:
    found = np.zeros(matrix.n, bool)
    for separation in separations:
        found |= separation.rows(matrix)
    return found


def separating_moves(separations: Sequence[Separation], matrix: Matrix) -> Array:
    """How far the first direction that separates each row moves its η; 0 if none does."""
    moves = np.zeros(matrix.n)
    for separation in reversed(separations):
        moves = np.where(separation.rows(matrix), matrix.dot(separation.direction), moves)
    return moves


def at_limits(eta: Array | float, separations: Sequence[Separation], matrix: Matrix) -> Array:
    """η, with ±∞ in the separated rows."""
    moves = separating_moves(separations, matrix)
    return np.where(moves != 0, np.copysign(np.inf, moves), eta)


def find_separation(problem: GLMProblem, point: LikelihoodAt, length: float) -> Separation | None:
    """From a point at which the deviance has all but settled. The suspects are the rows at an edge
    that it fits almost exactly, and d must lie in the null space of the others.
    """
    model = problem.model

    def toward(rows: Observations) -> Array:
        """The way in which each suspect's η would have to run; 0 for the other rows."""
        mean = model.link.moments(rows.eta(point.theta))
        close = np.abs(rows.weights * model.family.residual(rows.y, mean)) < _SUSPECT * length
        return open_edges(model, rows.y) * close

    def blocks(measure: Callable[[Matrix], Any]) -> Any:
        def others(rows: Observations) -> Any:
            counted = toward(rows) == 0
            return measure(rows.matrix.with_response(0).scaled(counted.astype(float)))

        return problem.passes(others)

    factor, _ = factorize(blocks(Matrix.cross).toarray(), blocks, problem.shift)
    free = np.flatnonzero(point.step.kept & ~Solution.of(factor, problem.shift).kept)
    if not free.size:
        return None
    null = factor.inverse[:, free]

    def margins(rows: Observations, directions: Array) -> Array:
        sides = toward(rows)
        suspects = np.flatnonzero(sides)
        return rows.matrix.take(suspects).dot(directions) * sides[suspects]

    def extremes(rows: Observations) -> Gathered[Array]:
        found = margins(rows, guess)
        return Gathered([np.array([found.min(), found.max(), found.size])] if found.size else [])

    guess = null @ point.theta[free]  # where Newton's method has been heading
    lows, highs, counts = np.array(problem.passes(extremes)).T
    if lows.min() > _ZERO * highs.max() > 0:
        return Separation(guess, float(lows.min()) / 2, point.step)
    if counts.sum() * free.size > _QUICK_CELLS and length > _SHORT * problem.unit(point):
        return None

    def distinct(rows: Observations) -> Gathered[Array]:
        return Gathered([np.unique(margins(rows, null), axis=1)])

    found = _by_programme(np.unique(np.hstack(problem.passes(distinct)), axis=1).T)
    return None if found is None else Separation(null @ found, 0.5, point.step)


def open_edges(model: GLMSpec, y: Array) -> Array:
    """The response's edges, where the link reaches them only at an infinite η."""
    edges = model.family.edge(y)
    reached = np.isfinite(model.link(np.array([0.0, 1.0])))
    return edges * ~reached[(edges > 0).astype(np.intp)]


def _by_programme(margins: Array) -> Array | None:
    """The c that maximises Σtᵢ for 0 ≤ tᵢ ≤ min(1, mᵢc). Each separable row has t = 1."""
    from scipy import sparse
    from scipy.optimize import linprog

    scales = np.abs(margins).max(axis=0)
    scales[scales == 0] = 1
    margins = margins / scales
    margins[np.abs(margins) < _ZERO**1.5] = 0
    count, width = margins.shape
    if np.count_nonzero(margins) > _MOST_CELLS:
        return None
    found = linprog(
        np.append(np.zeros(width), -np.ones(count)),
        sparse.hstack([sparse.csr_array(-margins), sparse.eye_array(count)]),
        np.zeros(count),
        bounds=[(None, None)] * width + [(0, 1)] * count,
    )
    if not found.success or -found.fun < 0.5:
        return None
    return found.x[:width] / scales

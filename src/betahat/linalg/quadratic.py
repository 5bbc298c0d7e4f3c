"""The elastic net on a quadratic approximation to a likelihood: one step of proximal Newton.

The curvature is fixed and the gradient changes, so factors and decompositions serve many steps.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from betahat.arrays import Array
from betahat.linalg.elastic import ConvergenceError, WarmSolver
from betahat.linalg.screening import SharedColumns
from betahat.linalg.standardized import CrossProblem, Problem, RowProblem, Scaling

_LEAST_EIGENVALUE = 1e-13


class Quadratic:
    """½δᵀZᵀWZδ − δᵀZᵀs for a step δ, with working weights W and scores s.

    Attributes:
        total: ΣW. The `problem` is divided by it, so that its scale is that of least squares.
    """

    def __init__(self, problem: Problem, total: float) -> None:
        self.problem, self.total = problem, total
        self._solver: WarmSolver | None = None
        self._spectrum: tuple[Array, Array] | None = None

    def square(self, step: Array) -> float:
        """δᵀZᵀWZδ."""
        raise NotImplementedError

    def expand(self, beta: Array, slope: Array) -> None:
        """Take the steps from these coefficients, where the scores are `slope`."""
        raise NotImplementedError

    def minimum(
        self, start: Array, penalty: float, l1_ratio: float, pause: Callable[[], None]
    ) -> Array:
        """The coefficients that minimise it plus the elastic net's penalty."""
        penalty /= self.total
        if not l1_ratio:
            return self.problem.completed(self._ridge(penalty))
        self._solver = self._solver or WarmSolver(self.problem, lambda _: pause(), start)
        self._solver.recompute_state()
        if not self._solver.solve(penalty * l1_ratio, penalty * (1 - l1_ratio)):
            raise ConvergenceError(penalty)
        return self.problem.completed(self._solver.beta.copy())

    def _ridge(self, penalty: float) -> Array:
        problem, m = self.problem, self.problem.matrix
        if self._spectrum is None:
            problem.load(np.arange(len(m)))
            values, vectors = np.linalg.eigh(m if problem.crossed else m.T @ m)
            kept = values > _LEAST_EIGENVALUE * values[-1]
            self._spectrum = values[kept], vectors[:, kept]
        values, vectors = self._spectrum
        found = vectors @ (problem.target @ vectors / (values + penalty))
        return np.asarray(found * (problem.diagonal > 0) if problem.crossed else m @ found)


class CrossQuadratic(Quadratic):
    """From XᵀWX. Its `slope` is Xᵀs."""

    def __init__(self, information: Array, total: float, scaling: Scaling) -> None:
        self._factor = scaling.factor
        self._information = information * np.outer(self._factor, self._factor)
        matrix, target = self._information / total, np.zeros(len(information))
        super().__init__(CrossProblem(matrix, target, scaling.response, scaling.free), total)

    def square(self, step: Array) -> float:
        return abs(float(step @ self._information @ step))

    def expand(self, beta: Array, slope: Array) -> None:
        self.problem.set_response((self._information @ beta + slope * self._factor) / self.total)


class RowQuadratic(Quadratic):
    """From each row's W, for more columns than rows. Its `slope` is each row's s."""

    def __init__(self, columns: SharedColumns, weights: Array, scaling: Scaling) -> None:
        total = float(weights.sum())
        self._columns, self._factor, self._rows = columns, scaling.factor, np.flatnonzero(weights)
        self._roots = np.sqrt(weights[self._rows] / total)
        super().__init__(RowProblem(columns, weights / total, scaling), total)

    def _fitted(self, beta: Array) -> Array:
        return np.asarray(self._columns.dot(beta * self._factor)[self._rows] * self._roots)

    def square(self, step: Array) -> float:
        return float(np.square(self._fitted(step)).sum() * self.total)

    def expand(self, beta: Array, slope: Array) -> None:
        self.problem.set_response(
            self._fitted(beta) + slope[self._rows] / (self.total * self._roots)
        )

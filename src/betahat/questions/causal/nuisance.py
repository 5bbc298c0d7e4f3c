"""The models behind a treatment effect, and what estimating them adds to its variance.

Stacking a model's estimating equations Σ xᵢeᵢ = 0 under an estimator's own (Lunceford and Davidian
2004) adds one term to each row's influence: eᵢ·xᵢᵀI⁻¹Σⱼxⱼdⱼ, where I is the model's information
and dⱼ is the estimator's derivative in row j's linear predictor.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from betahat.arrays import Array, Indices, Mask
from betahat.data.source import in_blocks
from betahat.estimators.glm.auxiliary import FamilyModel, family_model
from betahat.linalg.matrix import Matrix
from betahat.linalg.shift import Shift
from betahat.linalg.solution import Solution, solve

T = TypeVar("T")

# Beyond this a probability would round to one.
_MOST_LOG_ODDS = 35.0


class Nuisance(NamedTuple):
    """A fitted model.

    Attributes:
        fitted: The mean of every row, less any shift; for the propensity, its log-odds.
        residuals: Observed less fitted, and zero for a row that the model was not fitted to.
        slope, variance: ∂μ/∂η and V(μ), for an outcome's generalised linear model.
    """

    matrix: Matrix
    solution: Solution
    fitted: Array
    residuals: Array
    slope: Any = 1.0
    variance: Any = 1.0

    def reach(self, derivative: Array) -> Array:
        """How far each row's response moves an estimator with this derivative in `fitted`."""
        basis = self.solution.basis
        step = basis @ (self.matrix.transposed_dot(derivative * self.slope) @ basis)
        return np.asarray(self.matrix.dot(step) * (self.slope / self.variance))

    def over(self, unit: float) -> Nuisance:
        """The same model of the response divided by `unit`."""
        return self._replace(
            fitted=self.fitted / unit,
            residuals=self.residuals / unit,
            slope=self.slope / unit,
            variance=self.variance / unit**2,
        )


def regression(matrix: Matrix, shift: Shift, rows: Indices) -> Nuisance:
    """Least squares on some `rows` of [X y], with predictions for all."""

    def blocks(measure: Callable[[Matrix], T]) -> T:
        return in_blocks(lambda at: measure(matrix.take(rows[at])), len(rows), len(matrix.dense))

    solution = solve(blocks(Matrix.cross).toarray(), len(rows), blocks, shift)
    misses, residuals = matrix.dot(solution.theta), np.zeros(matrix.n)
    residuals[rows] = -misses[rows]
    return Nuisance(matrix, solution, matrix.dense[-1] + misses, residuals)


def generalized(
    model: FamilyModel, matrix: Matrix, shift: Shift, y: Array, offset: Array, arm: Mask
) -> Nuisance:
    """A generalised linear model of one `arm`, with predictions for all the rows."""
    own = np.flatnonzero(arm)
    fit = model.fit_matrix(matrix.take(own), shift, y[own], offset[own])
    _, mean, slope, variance, _ = fit.predict(matrix, offset)
    return Nuisance(matrix, fit.solution, mean, np.where(arm, y - mean, 0), slope, variance)


def logistic(matrix: Matrix, shift: Shift, treated: Mask) -> tuple[Nuisance, Array]:
    """The propensity model, and each row's propensity: all but 0 or 1 for one that is separated."""
    model = family_model("binomial", "logit")
    assert model
    fit = model.fit_matrix(matrix, shift, treated.astype(float))
    log_odds = np.clip(fit.eta(matrix, fit.limits(matrix)), -_MOST_LOG_ODDS, _MOST_LOG_ODDS)
    propensity = 1 / (1 + np.exp(-log_odds))
    return Nuisance(matrix, fit.solution, log_odds, treated - propensity), propensity

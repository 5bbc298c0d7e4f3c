"""The models behind a treatment effect, and what estimating them adds to its variance.

Stacking a model's estimating equations Σ xᵢeᵢ = 0 under an estimator's own (Lunceford and Davidian
2004) adds one term to each row's influence: eᵢ·xᵢᵀI⁻¹Σⱼxⱼdⱼ, where I is the model's information
and dⱼ is the estimator's derivative in row j's linear predictor.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np
from scipy import special

from betahat.arrays import Array, Indices, Mask
from betahat.data.parallel import add, thread_map
from betahat.data.source import block_size
from betahat.errors import BetahatError
from betahat.linalg.matrix import Matrix
from betahat.linalg.shift import Shift
from betahat.linalg.solution import Solution, solve

T = TypeVar("T")

_MOST_STEPS = 100
# Newton's method leaves an error of about the square of its last step in the log-odds. Separated
# rows never stop moving, so a step that gains nothing in the deviance is also the last.
_LEAST_STEP = 1e-5
_LEAST_GAIN = 1e-10
# Beyond this a probability would round to one.
_MOST_LOG_ODDS = 35.0


class Nuisance(NamedTuple):
    """A fitted model.

    Attributes:
        predictor: The linear predictor xᵢᵀβ̂ of every row; for an outcome, less its shift.
        residuals: Observed less fitted, and zero for a row that the model was not fitted to.
    """

    matrix: Matrix
    solution: Solution
    predictor: Array
    residuals: Array

    def reach(self, derivative: Array) -> Array:
        """xᵢᵀI⁻¹Σⱼxⱼdⱼ: how far each row's response moves the estimator through this model."""
        basis = self.solution.basis
        return self.matrix.dot(basis @ (self.matrix.transposed_dot(derivative) @ basis))

    def influence(self, derivative: Array) -> Array:
        return self.residuals * self.reach(derivative)


def _least_squares(n: int, block: Callable[[slice], Matrix], size: int, shift: Shift) -> Solution:
    """The solution for n rows that are made a block at a time."""

    def blocks(measure: Callable[[Matrix], T]) -> T:
        if n <= size:
            return measure(block(slice(None)))
        parts = thread_map(lambda at: measure(block(slice(at, at + size))), range(0, n, size))
        return functools.reduce(add, parts)

    return solve(blocks(Matrix.cross).toarray(), n, blocks, shift)


def regression(matrix: Matrix, shift: Shift, rows: Indices) -> Nuisance:
    """Least squares on some `rows` of [X y], with predictions for all."""
    size = block_size(len(matrix.dense))
    solution = _least_squares(len(rows), lambda part: matrix.take(rows[part]), size, shift)
    misses, residuals = matrix.dot(solution.theta), np.zeros(matrix.n)
    residuals[rows] = -misses[rows]
    return Nuisance(matrix, solution, matrix.dense[-1] + misses, residuals)


def _deviance(log_odds: Array, sign: Array) -> float:
    against = -sign * log_odds
    return 2 * float(np.maximum(against, 0).sum() + np.log1p(np.exp(-np.abs(against))).sum())


def logistic(matrix: Matrix, shift: Shift, treated: Mask) -> Nuisance | None:
    """Logistic regression by iteratively reweighted least squares, on an X with an intercept.

    It gives None if the columns separate the two arms completely. If they separate only some rows,
    those rows' probabilities go to 0 or 1 and the others converge.
    """
    shift = shift._replace(by=np.append(shift.by[:-1], 0))
    sign, size = np.where(treated, 1.0, -1.0), block_size(len(matrix.dense))
    log_odds = np.full(matrix.n, special.logit(treated.mean()))
    deviance = _deviance(log_odds, sign)
    for _ in range(_MOST_STEPS):
        block = functools.partial(_working_rows, matrix, log_odds, sign)
        solution = _least_squares(matrix.n, block, size, shift)
        step, effects = matrix.dot(np.append(solution.theta[:-1], 0)), solution.coordinates[:, -1]
        if (gain := effects @ effects) < _LEAST_GAIN or np.abs(step).max() < _LEAST_STEP:
            log_odds = np.clip(log_odds + step, -_MOST_LOG_ODDS, _MOST_LOG_ODDS)
            return Nuisance(matrix, solution, log_odds, treated - special.expit(log_odds))
        # A long step can overshoot. A short one cannot, and rounding would hide its gain.
        while gain > 1 and (reached := _deviance(log_odds + step, sign)) > deviance:
            step, gain = step / 2, gain / 2
        log_odds, deviance = log_odds + step, reached if gain > 1 else deviance
        if (sign * log_odds).min() > 0:
            return None
    raise BetahatError(
        f"The propensity model did not converge in {_MOST_STEPS} steps. "
        "Give `propensity` a formula with fewer terms."
    )


def _working_rows(matrix: Matrix, log_odds: Array, sign: Array, rows: slice) -> Matrix:
    """√w·x beside (A − e)/√w, for w = e(1 − e): their regression is the Newton step."""
    sign = sign[rows]
    root = np.exp(np.clip(sign * log_odds[rows], -_MOST_LOG_ODDS, 2 * _MOST_LOG_ODDS) / -2)
    block = matrix.take(rows).scaled(root / (1 + root * root))
    block.dense[-1] = sign * root
    return block

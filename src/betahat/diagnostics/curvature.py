"""Ramsey's (1969) RESET: a test for curvature, by adding powers of the fitted values."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from betahat.arrays import Array
from betahat.covariance.sandwich import estimate_covariance
from betahat.covariance.scores import Scores, least_squares_scores
from betahat.covariance.spec import CovarianceSpec
from betahat.design.batch import Batch
from betahat.design.least_squares import least_squares
from betahat.design.rows import Rows
from betahat.errors import without_warnings
from betahat.fit.fit import Fit
from betahat.linalg.coded import by_row, coded
from betahat.linalg.matrix import Matrix
from betahat.linalg.shift import Shift
from betahat.linalg.solution import solve
from betahat.results import Test, f_test

_POWERS = ("fitted²", "fitted³")
# A curve that would explain less than this share of the residual variance does not matter.
CURVED_SHARE = 0.005


def square_and_cube(fitted: Array) -> Array:
    """The two columns that RESET and the test of a link add."""
    square = fitted * fitted
    return np.array([square, square * fitted])


class Powers(NamedTuple):
    """The square and cube of M·`slopes` − `centre`: the fitted values, less any offset, rescaled.

    With a constant among the columns, their origin and unit change only the rounding error.
    """

    slopes: Array
    centre: float

    @classmethod
    def of(cls, fit: Fit, rows: Rows) -> Powers:
        solution, slopes = fit.solution, np.append(fit.solution.theta[:-1], 0)
        if fit.design.anchor:  # then the factor holds the fitted values' mean and spread
            ones = solution.coordinates @ solution.shift.anchor
            centre = float(ones @ solution.coordinates[:, -1] / (ones @ ones))
            unit = float(np.linalg.norm(fit.explained) / np.linalg.norm(ones))
        else:

            def sums(batch: Batch) -> Array:
                fitted = batch.matrix.dot(slopes)
                return np.array([fitted.sum(), np.abs(fitted).sum()])

            mean, unit = rows.reduce(sums) / fit.n
            centre = 0.0 if fit.constant is None else mean
        unit = unit or math.sqrt(fit.solution.rss / fit.n)
        return cls(slopes / unit, centre / unit)

    def columns(self, matrix: Matrix) -> Array:
        return square_and_cube(matrix.dot(self.slopes) - self.centre)

    def added_to(self, rows: Rows) -> Rows:
        """The same rows, with the powers before y."""
        last, dense_at = len(rows.design.names), rows.design.dense_at
        if not isinstance(dense_at, slice):
            dense_at = np.append(dense_at, [last + 1, last + 2])
        shift = Shift(*(np.insert(part, last, [0, 0]) for part in rows.shift))

        def widened(batch: Batch) -> Batch:
            dense, _, sparse = batch.matrix
            if sparse is not None:
                sparse = coded(*by_row(sparse), len(shift.by))
            dense = np.vstack([dense[:-1], self.columns(batch.matrix), dense[-1]])
            return batch.with_matrix(Matrix(dense, dense_at, sparse))

        design = rows.design.relaid((*rows.design.names, *_POWERS), dense_at)
        return rows.seen_as(design, shift, widened)


def _cross_with_powers(r: Array, products: Array) -> Array:
    """The cross-products of [X P y], from the factor of [X y] and the `products` [X y P]ᵀP."""
    last = len(r) - 1
    cross = np.block([[r.T @ r, products[: last + 1]], [products.T]])
    order = np.r_[:last, last + 1, last + 2, last]
    return cross[np.ix_(order, order)]


class Reset:
    """The fit with its `Powers` added, from their summed `products` or else by another pass.

    Attributes:
        added: How many of the two are new to it. A model of group means already holds both.
        share: The share of the residual sum of squares that they explain.
    """

    def __init__(self, fit: Fit, rows: Rows, powers: Powers, products: Array | None) -> None:
        self._n, self.added, self.share = fit.n, 0, 0.0
        if fit.df_model and not fit.solution.is_noise(fit.explained @ fit.explained):
            self._rows = powers.added_to(rows)
            if products is None:
                self._solution = least_squares(self._rows)[0]
            else:
                cross = _cross_with_powers(fit.solution.factor.r, products)
                self._solution = solve(cross, fit.n, self._rows.blocks, self._rows.shift)
            self.added = int(self._solution.kept[-len(_POWERS) :].sum())
            self.share = 1 - self._solution.rss / fit.solution.rss

    def test(self, errors: CovarianceSpec) -> Test:
        """The Wald test of the added columns under that covariance."""
        if not self.added or self._n <= self._solution.rank:
            return f_test("RESET", math.nan, self.added, math.nan)
        solution = self._solution
        with without_warnings():
            covariance, _ = estimate_covariance(
                errors, Scores(self._rows, solution, self._n, least_squares_scores(solution))
            )
        last = slice(-self.added, None)
        statistic, df = covariance.wald(np.eye(solution.rank)[last], solution.coordinates[last, -1])
        return f_test("RESET", statistic, self.added, df)

"""Ramsey's (1969) RESET, and a guess at the term that is missing."""

from __future__ import annotations

import math
import warnings
from itertools import combinations_with_replacement

import numpy as np

from betahat.arrays import Array
from betahat.diagnostics.residuals import Sample
from betahat.errors import BetahatWarning
from betahat.linalg.matrix import Matrix
from betahat.linalg.shift import Shift
from betahat.model.covariances.sandwich import Errors, estimate_covariance
from betahat.model.fit import Fit
from betahat.model.lm import least_squares
from betahat.model.rows import Batch, Rows
from betahat.results import Test, f_test

_POWERS = ("fitted²", "fitted³")
_MOST_PAIRED, _MOST_SQUARED = 20, 200
_CLEAR_T = 3.5


def _with_powers(rows: Rows, slopes: Array, centre: float) -> Rows:
    """The same rows, with the square and cube of M·`slopes` − `centre` before y."""
    last, dense_at = len(rows.design.names), rows.design.dense_at
    if not isinstance(dense_at, slice):
        dense_at = np.append(dense_at, [last + 1, last + 2])
    shift = Shift(*(np.insert(part, last, [0, 0]) for part in rows.shift))

    def widened(batch: Batch) -> Batch:
        dense, _, sparse = batch.matrix
        fitted = batch.matrix.dot(slopes) - centre
        square = fitted * fitted
        if sparse is not None:
            shape = batch.n, len(shift.by)
            sparse = type(sparse)((sparse.data, sparse.indices, sparse.indptr), shape)
        dense = np.vstack([dense[:-1], square, square * fitted, dense[-1]])
        return batch.with_matrix(Matrix(dense, dense_at, sparse))

    design = rows.design.relaid((*rows.design.names, *_POWERS), dense_at)
    return rows.seen_as(design, shift, widened)


class Reset:
    """The fit with the square and cube of its fitted values, less any offset, added.

    Attributes:
        added: How many of the two are new to it. A model of group means already holds both.
        share: The share of the residual sum of squares that they explain.
    """

    def __init__(self, fit: Fit, rows: Rows, sample: Sample) -> None:
        theta = np.append(fit.solution.theta[:-1], 0)
        values = sample.plain.dot(theta)
        # With a constant among the columns, moving the origin changes only the rounding error.
        centre = float(values.mean()) if fit.constant is not None else 0.0
        unit = float(np.abs(values - centre).max()) or math.sqrt(fit.rss / fit.n)
        self._n, self.added, self.share = fit.n, 0, 0.0
        if fit.df_model and not fit.solution.is_noise(fit.explained @ fit.explained):
            self._rows = _with_powers(rows, theta / unit, centre / unit)
            self._solution, _ = least_squares(self._rows)
            self.added = int(self._solution.kept[-len(_POWERS) :].sum())
            self.share = 1 - self._solution.rss / fit.rss

    def test(self, errors: Errors) -> Test:
        """The Wald test of the added columns under that covariance."""
        if not self.added or self._n <= self._solution.rank:
            return f_test("RESET", math.nan, self.added, math.nan)
        solution = self._solution
        with warnings.catch_warnings(action="ignore", category=BetahatWarning):  # the fit gave them
            covariance, _ = estimate_covariance(errors, self._rows, solution, self._n)
        last = slice(-self.added, None)
        statistic, df = covariance.wald(np.eye(solution.rank)[last], solution.coordinates[last, -1])
        return f_test("RESET", statistic, self.added, df)


def missing_term(fit: Fit, sample: Sample) -> str | None:
    """The square or product of numeric terms that best explains the residuals, if any does."""
    if fit.model != "lm":
        return None
    design, dense = fit.design, sample.whitened.dense
    places = np.arange(len(design.names) + 1)[design.dense_at].tolist()
    numeric = {
        variable.code: sample.plain.dense[places.index(term.columns[0])]
        for term in design.terms
        for variable in term.variables
        if term.widths == (1,) and variable.code not in design.levels
    }
    pairs = list(combinations_with_replacement(list(numeric)[:_MOST_PAIRED], 2))
    pairs += [(name, name) for name in list(numeric)[_MOST_PAIRED:_MOST_SQUARED]]
    if not pairs:
        return None
    # Whitening scales each row, and by how much shows in any column that is not zero there.
    with np.errstate(invalid="ignore"):
        scales = np.nan_to_num(np.abs(dense).max(axis=0) / np.abs(sample.plain.dense).max(axis=0))
    units = {name: values / (np.abs(values).max() or 1) for name, values in numeric.items()}
    products = np.array([units[a] * units[b] for a, b in pairs]) * scales
    q = np.linalg.qr(dense[:-1].T)[0]
    fresh = products - products @ q @ q.T
    residuals, lengths = sample.whitened.dot(fit.solution.theta), np.linalg.norm(fresh, axis=1)
    lengths[lengths <= 1e-8 * np.linalg.norm(products, axis=1)] = np.inf
    t = np.abs(fresh @ residuals) / lengths / math.sqrt(fit.rss / fit.df_resid)
    a, b = pairs[t.argmax()]
    return None if t.max() < _CLEAR_T else f"I({a}^2)" if a == b else f"{a}:{b}"

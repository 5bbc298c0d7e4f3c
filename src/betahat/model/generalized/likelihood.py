"""Estimating the errors' structure, by the likelihood with β and σ profiled out.

For Var(ε) = σ²V, and m = n under ML or n − k under REML (Pinheiro and Bates 2000, chapter 5),

    −2 log L = m·log RSS + log|V| + log|XᵀV⁻¹X| + constant,

where ML omits the last determinant. All but log|V| is read off the factor of the whitened [X y].
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
from scipy.linalg import lapack, solve_triangular

from betahat.arrays import Array, Indices
from betahat.errors import BetahatError
from betahat.linalg.matrix import Matrix
from betahat.linalg.solution import Solution
from betahat.model.generalized.correlation import Correlation, Cross, Exchangeable, by_class, pays
from betahat.model.generalized.minimize import minimize
from betahat.model.rows import Batch, Rows

T = TypeVar("T")
_Deviance = Callable[[float, Array], float]

_TOLERANCE = 1e-13  # for each row
_FLAT = 1e-9
_COLLAPSE = 12.0
_HIGHEST_POWER = 30.0
_MOST_REWEIGHTINGS = 100
_SETTLED = 1e-7


class Estimates(NamedTuple):
    """The structure at the likelihood's maximum.

    Attributes:
        u: The correlation's parameter.
        scales: The standard deviation over σ, of each level or under a power of each row.
        means: Under a power, the fitted means.
    """

    u: float = 0.0
    scales: Array | None = None
    power: float | None = None
    means: Array | None = None


class Profile:
    """−2 log L for some rows, given their `ordinary` least-squares solution.

    Under a correlation or a power, the rows must come as one batch.
    """

    def __init__(
        self, rows: Rows, ordinary: Solution, n: int, correlation: Correlation, *, reml: bool
    ) -> None:
        self._rows, self._n, self._correlation, self._reml = rows, n, correlation, reml
        self._change = _conditioning(ordinary, rows.design.dense_at)
        self._kept = np.flatnonzero(ordinary.factor.independent)
        self._size = n - reml * ordinary.rank

    def _conditioned(self, batch: Batch) -> Matrix:
        matrix = batch.whitened()
        return matrix._replace(dense=matrix.dot(self._change))

    @cached_property
    def _matrix(self) -> Matrix:
        return self._conditioned(self._rows.first())

    def _factor(self, cross: Array) -> Array | None:
        if len(self._kept) < len(cross):
            cross = cross[np.ix_(self._kept, self._kept)]
        r, failed = lapack.dpotrf(cross)
        return None if failed or not np.isfinite(r[-1, -1]) else np.asarray(r)

    def _deviance(self, cross: Array, u: float, log_scales: float) -> float:
        if (r := self._factor(cross)) is None:
            return math.inf
        logs = np.log(r.diagonal())
        half = self._size * logs[-1] + self._reml * logs[:-1].sum() + log_scales
        return float(2 * half + self._correlation.log_det(u))

    def _cross(self, u: float, by: Array) -> Array:
        """The cross-products from the rows themselves, each times its own number."""
        return self._correlation.whiten(self._matrix.scaled(by), u).cross().toarray()

    def _by_level(self, levels: Indices, count: int) -> Cross:
        sufficient = self._correlation.sufficient(self._matrix, levels, count)
        return sufficient or (lambda u, by: self._cross(u, by[levels]))

    def _by_column(self, name: str) -> tuple[Cross, Array]:
        """The cross-products under a variance for each level, and the levels' ordinary RSS."""
        rows, count = self._rows, len(self._rows.groups[name])

        def total(measure: Callable[[Matrix, Indices], T]) -> T:
            return rows.reduce(lambda b: measure(self._conditioned(b), rows.group_codes(b, name)))

        if self._correlation.independent and pays(count, self._n, len(self._change)):
            moments = total(lambda matrix, levels: by_class(matrix, levels, count))
            return lambda u, by: np.tensordot(by**2, moments, 1), moments[:, -1, -1]
        squares: Any = total(lambda matrix, at: np.bincount(at, matrix.dense[-1] ** 2, count))
        if not self._correlation.independent:
            return self._by_level(rows.group_codes(rows.first(), name), count), squares

        def cross(u: float, by: Array) -> Array:
            return total(lambda matrix, levels: matrix.scaled(by[levels]).cross()).toarray()

        return cross, squares

    def _first_u(self, cross: Cross, by: Array) -> float:
        """The best of a grid, since with uneven gaps or sizes there may be several maxima."""
        if (where := self._correlation.range) is None:
            return 0.0
        values = [self._deviance(cross(u, by), u, 0) for u in where.grid]
        if np.ptp(values) < _FLAT * self._n:
            raise BetahatError(
                "The correlation cannot be estimated: every value fits equally well, because the "
                "formula already gives each group its own mean. Remove that term, or use `lm`."
            )
        return float(where.grid[np.argmin(values)])

    def _search(self, deviance: _Deviance, u: float, rest: Array, reach: float) -> _Found:
        """Minimise over u, if it is free, and the `rest`, which may stray by `reach`."""
        where = self._correlation.range
        start, low, high = rest, rest - reach, rest + reach
        if where:
            start, low = np.append(rest, u), np.append(low, where.low)
            high = np.append(high, where.high)

        def objective(point: Array) -> float:
            return deviance(point[-1] if where else u, point[: len(rest)])

        with np.errstate(all="ignore"):
            point, settled = minimize(objective, start, low, high, _TOLERANCE * self._n)
        if where and not where.low <= (u := float(point[-1])) <= where.high:
            raise _runaway(self._correlation, u)
        return _Found(u, point[: len(rest)], settled)

    def equal_variances(self) -> Estimates:
        cross, one = self._by_level(np.zeros(self._n, np.intp), 1), np.ones(1)
        found = self._search(
            lambda u, _: self._deviance(cross(u, one), u, 0), self._first_u(cross, one), one[:0], 0
        )
        if not found.settled:
            raise _unsettled("the correlation")
        return Estimates(found.u)

    def variance_by_level(self, name: str) -> Estimates:
        """Every level's log scale is searched. One is redundant, but so they barely interact."""
        labels, counts = self._rows.groups[name].labels, self._rows.groups[name].counts
        cross, squares = self._by_column(name)
        squares = squares / counts
        if squares.min() <= 1e-24 * squares.max():
            raise _collapsed(name, labels[squares.argmin()])
        start = np.log(squares / squares.mean()) / 2
        u, logs, settled = self._search(
            lambda u, logs: self._deviance(cross(u, np.exp(-logs)), u, float(counts @ logs)),
            self._first_u(cross, np.exp(-start)),
            start,
            _COLLAPSE,
        )
        moved = logs - start
        if np.ptp(moved) > (_COLLAPSE if settled else _COLLAPSE / 2):
            raise _collapsed(name, labels[moved.argmin()])
        if not settled:
            raise _unsettled("the variances")
        return Estimates(u, np.exp(logs - logs[0]))

    def variance_by_power(self) -> Estimates:
        """Alternate between the power, with the means held fixed, and the means, as nlme does."""
        batch = self._rows.first()
        response, weights = self._rows.response(batch), batch.frame.weights
        roots = 1.0 if weights is None else np.sqrt(weights)
        means = response - self._matrix.dense[-1] / roots
        u = self._first_u(self._by_level(np.zeros(len(means), np.intp), 1), np.ones(1))
        power, last, damping = np.zeros(1), np.zeros(len(means)), 1.0
        for _ in range(_MOST_REWEIGHTINGS):
            logs = _log_sizes(means)

            def deviance(u: float, power: Array, logs: Array = logs) -> float:
                return self._deviance(self._cross(u, np.exp(-power * logs)), u, 0)

            u, power, settled = self._search(deviance, u, power, _HIGHEST_POWER)
            r = self._factor(self._cross(u, np.exp(-power * logs)))
            if not settled or r is None or abs(power[0]) > _HIGHEST_POWER:
                break
            theta = np.zeros(self._matrix.width)
            theta[self._kept] = np.append(-solve_triangular(r[:-1, :-1], r[:-1, -1]), 1)
            change = response - self._matrix.dot(theta) / roots - means
            if np.abs(change / means).max() < _SETTLED:
                return Estimates(u, np.abs(means) ** power, float(power[0]), means)
            if change @ last < -0.5 * (last @ last):  # it overshoots
                damping = max(damping / 2, 1 / 16)
            means, last = means + damping * change, change
        cause = " Some fitted means are near zero or below it." if means.min() <= 0 else ""
        raise BetahatError(
            f"The fit did not converge: the power of the mean does not settle.{cause} Transform "
            'the response, or use `lm` with cov="HC3".'
        )


class _Found(NamedTuple):
    u: float
    rest: Array
    settled: bool


def _conditioning(ordinary: Solution, dense_at: Indices | slice) -> Array:
    """New dense columns, with the same likelihood and cross-products that lose no digits.

    Those of X give way to an orthonormal basis for them, and y to its residuals.
    """
    dense = np.arange(len(ordinary.theta))[dense_at]
    kept = np.flatnonzero(ordinary.kept[dense[:-1]])
    change = np.zeros((len(ordinary.theta), len(dense)))
    if kept.size:
        r = np.linalg.qr(ordinary.factor.r[:, dense[kept]], mode="r")
        change[np.ix_(dense[kept], kept)] = lapack.dtrtri(r)[0]
    change[:, -1] = -ordinary.theta
    return change


def _log_sizes(means: Array) -> Array:
    """log|μ| about its mean, so that the scales' product is 1 whatever the power."""
    if not means.all() or np.ptp(logs := np.log(np.abs(means))) < 1e-8:
        cause = "is the same in every row" if means.all() else "is zero in some rows"
        raise BetahatError(
            f"The variance cannot be a power of the fitted mean, which {cause}. "
            "Change the formula, or leave `variance` out."
        )
    return np.asarray(logs - logs.mean())


def _runaway(correlation: Correlation, u: float) -> BetahatError:
    if isinstance(correlation, Exchangeable) and u < 0:
        return BetahatError(
            "The fit did not converge: the correlation falls to the least that a group of "
            f"{correlation.largest:,} rows allows, so the groups' means vary less than chance "
            "would make them. Remove any term that fits each group's mean, or use `lm`."
        )
    return BetahatError(
        f"The fit did not converge: the correlation runs to {'1' if u > 0 else '−1'}, so one "
        "residual in a group determines the others. Check for repeated rows, or model the "
        "changes or the groups' means instead."
    )


def _collapsed(name: str, label: str) -> BetahatError:
    return BetahatError(
        f"The fit did not converge: the variance where `{name}` is {label} falls to zero, because "
        "the model can fit those rows exactly. Merge that level with another, or leave it out."
    )


def _unsettled(what: str) -> BetahatError:
    return BetahatError(
        f"The fit did not converge: the data do not settle {what}. Try a simpler structure."
    )

"""The search for the errors' structure that maximises the likelihood, and its curvature there."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from betahat.arrays import Array
from betahat.design.least_squares import least_squares
from betahat.design.rows import Rows
from betahat.errors import BetahatError
from betahat.estimators.gls.products import CrossAt, WhitenedProducts
from betahat.estimators.gls.whitening import Decorrelation, ScaleByLevel, ScaleByRow
from betahat.estimators.profiled import Curvature, ProfiledLikelihood, error_axes, shortfall
from betahat.linalg.solution import Solution
from betahat.notes import command

# MᵀV⁻¹M and log|V|, as a function of some parameters.
CrossProductsAt = Callable[[Array], tuple[Array, float]]

_DIFFERENCE = 1e-3
_FLAT = 1e-9  # a change in the deviance, for each row
NO_WORSE = 1e-5  # a change in the deviance
_UNFIT = 1e30  # stands in for an infinite deviance, from which a line search cannot step back
_ARRIVED = 1e-2  # the greatest slope of the deviance, in standard errors, at a minimum
_TOWARD_LIMIT = 0.1  # a step in u
# More levels than this have nearly independent estimates, and too many pairs to measure.
_MOST_PAIRED = 30
_MOST_SENSITIVITIES = 2**25


class StructureEstimate(NamedTuple):
    """The structure at the likelihood's maximum.

    Attributes:
        u: The correlation's parameter.
        scaling: What undoes the unequal variances, if there are any.
        means: Under a power, the fitted means.
        curvature: Works out what the degrees of freedom need, if that is possible.
    """

    u: float = 0.0
    scaling: ScaleByLevel | ScaleByRow | None = None
    power: float | None = None
    means: Array | None = None
    curvature: Callable[[], Curvature | None] = lambda: None


class StructureSearch:
    """The likelihood of some rows, in columns that are conditioned by a `pilot` solution."""

    def __init__(
        self, rows: Rows, pilot: Solution, likelihood: ProfiledLikelihood, start: Decorrelation
    ) -> None:
        self.products = WhitenedProducts(rows, pilot, likelihood.n, start)
        self.likelihood, self.correlation, self.spans = likelihood, start.correlation, start.spans
        self.width, self._rows, self._start = len(pilot.theta), rows, start
        # Added to a deviance, this makes it comparable with that of a search in other columns.
        self.offset = -2 * likelihood.reml * self.products.log_det_change

    def suited_to(self, scaling: ScaleByLevel | ScaleByRow) -> StructureSearch:
        """The same search, in columns that are well conditioned under these variances."""
        weighted = least_squares(self._rows.transformed(scaling))[0]
        if not np.array_equal(np.flatnonzero(weighted.factor.independent), self.likelihood.kept):
            return self
        return StructureSearch(self._rows, weighted, self.likelihood, self._start)

    def theta(self, r: Array) -> Array:
        """The combination of the columns that gives the residuals."""
        theta = np.zeros(self.width)
        theta[self.likelihood.kept] = np.append(-solve_triangular(r[:-1, :-1], r[:-1, -1]), 1)
        return theta

    def deviance(self, cross: Array, log_det: float) -> float:
        return self.likelihood.deviance(self.likelihood.factor(cross), log_det)

    def in_u(self, cross_at: CrossAt) -> CrossProductsAt:
        """The model whose only parameter is u."""
        return lambda point: (cross_at(point[0]), self.correlation.log_det(point[0]))

    def first_u(self, cross_at: CrossAt) -> float:
        """The best of a grid, since with uneven gaps or sizes there may be several maxima."""
        if (where := self.correlation.range) is None:
            return 0.0
        factors = [
            (self.likelihood.factor(cross_at(u)), self.correlation.log_det(u)) for u in where.grid
        ]
        restricted = self.likelihood._replace(reml=True)  # under ML it would rise without limit
        if np.ptp([restricted.deviance(*each) for each in factors]) < _FLAT * self.likelihood.n:
            raise BetahatError(
                "The correlation cannot be estimated: every value fits equally well, because the "
                "formula already gives each group its own mean. Remove that term, or use "
                + command("lm")
                + "."
            )
        return float(where.grid[np.argmin([self.likelihood.deviance(*each) for each in factors])])

    def minimize(
        self, model: CrossProductsAt, start: Array, low: Array, high: Array
    ) -> Array | None:
        """The least deviance within bounds, by L-BFGS-B; None if the search does not arrive."""
        from scipy.optimize import Bounds, minimize

        def deviance(point: Array) -> float:
            return min(self.deviance(*model(point)), _UNFIT)

        with np.errstate(all="ignore"):
            first, steps = deviance(start), _DIFFERENCE * np.eye(len(start))
            bends = np.array([deviance(start + h) + deviance(start - h) - 2 * first for h in steps])
            if not np.abs(np.append(bends, first)).max() < _UNFIT / 2:
                return None
            units = np.maximum(bends / _DIFFERENCE**2, 1) ** -0.5  # about one standard error
            found = minimize(
                lambda moved: deviance(start + units * moved) - first,
                np.zeros(len(start)),
                method="L-BFGS-B",
                jac=lambda moved: units * _slopes(deviance, start + units * moved),
                bounds=Bounds((low - start) / units, (high - start) / units),
                options={"ftol": 1e-15, "gtol": 1e-6, "maxls": 12},
            )
        point = start + units * found.x
        free = (point > low + _DIFFERENCE) & (point < high - _DIFFERENCE)
        return point if (np.abs(found.jac[free]) < _ARRIVED).all() else None

    def check_u(self, model: CrossProductsAt, point: Array) -> None:
        """Refuse a correlation, the last parameter, whose likelihood rises on to a limit.

        A local maximum stands: under ML, an exchangeable one is unbounded at its lower limit.
        """
        if (where := self.correlation.range) is None:
            return
        u, here = point[-1], self.deviance(*model(point))
        limit = where.high if u > 0 else where.low
        beyond = limit, u + np.clip(limit - u, -_TOWARD_LIMIT, _TOWARD_LIMIT)
        with np.errstate(all="ignore"):
            deviances = (self.deviance(*model(np.append(point[:-1], each))) for each in beyond)
            if math.isfinite(limit) and all(each < here + NO_WORSE for each in deviances):
                raise self.correlation.limit_error(limit, len(self.likelihood.kept) - 1)

    def best_u(self, cross_at: CrossAt, start: float) -> float | None:
        """Minimise over u alone."""
        if (where := self.correlation.range) is None:
            return start
        model = self.in_u(cross_at)
        point = self.minimize(model, *np.array([[start], [where.low], [where.high]]))
        if point is None:
            return None
        self.check_u(model, point)
        return float(point[0])

    def curvature(self, model: CrossProductsAt, point: Array) -> Curvature | None:
        """At the maximum, `point`, by central differences; None if X is too wide."""
        likelihood, steps = self.likelihood, _DIFFERENCE * np.eye(len(point))
        if len(point) * self.width**2 > _MOST_SENSITIVITIES:
            return None
        cross, log_det = model(point)
        here, r = self.deviance(cross, log_det), likelihood.factor(cross)
        assert r is not None

        def across(step: Array) -> tuple[Array, float]:
            up, down = model(point + step), model(point - step)
            return up[0] - down[0], self.deviance(*up) + self.deviance(*down) - 2 * here

        changes, bends = map(np.array, zip(*map(across, steps), strict=True))
        hessian = np.diag(bends)
        for i, j in combinations(range(len(point)), 2):
            if len(point) <= _MOST_PAIRED or j == len(point) - 1:
                both = across(steps[i] + steps[j])[1]
                hessian[i, j] = hessian[j, i] = (both - bends[i] - bends[j]) / 2
        changes = likelihood.in_basis(r, changes / (2 * _DIFFERENCE))
        found = Curvature(likelihood, changes, hessian / _DIFFERENCE**2)
        if not self.correlation.independent or not len(axes := error_axes(found.hessian)):
            return found
        # For independent rows and log standard deviations, Q is the second derivative.
        lengths = _DIFFERENCE / np.abs(axes).max(axis=1)
        second = [
            (model(point + h * axis)[0] + model(point - h * axis)[0] - 2 * cross) / h**2
            for h, axis in zip(lengths, axes, strict=True)
        ]
        p = np.asarray(np.tensordot(axes, changes, 1), float)
        q = likelihood.in_basis(r, np.array(second))
        return found._replace(shortfall=shortfall(p[:, :-1, :-1], q[:, :-1, :-1]))


def _slopes(deviance: Callable[[Array], float], point: Array) -> Array:
    """Central differences, on a step that is long enough to outweigh rounding in many rows."""
    steps = _DIFFERENCE / 10 * np.eye(len(point))
    return np.array([(deviance(point + h) - deviance(point - h)) / (2 * h.sum()) for h in steps])


def equal_variances(search: StructureSearch) -> StructureEstimate:
    """The correlation alone."""
    cross_at = search.products.unscaled()
    if (u := search.best_u(cross_at, search.first_u(cross_at))) is None:
        raise undetermined("the correlation")
    curvature = partial(search.curvature, search.in_u(cross_at), np.array([u]))
    return StructureEstimate(u, curvature=curvature)


def undetermined(what: str) -> BetahatError:
    return BetahatError(
        f"The fit did not converge: the data do not determine {what}. Try a simpler structure."
    )

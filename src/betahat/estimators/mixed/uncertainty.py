"""What the error in the estimate of Ψ means: degrees of freedom, and profile intervals."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from scipy.optimize import minimize
from scipy.special import chdtri

from betahat.arrays import Array
from betahat.covariance.covariance import Covariance
from betahat.covariance.estimated import KenwardRoger
from betahat.estimators.mixed.search import MixedOptimum
from betahat.estimators.profiled import Curvature, error_axes, shortfall
from betahat.linalg.solution import Solution

_DIFFERENCE = 1e-6
_OFF_BOUNDARY = 0.3
_FEASIBLE = 1e-3


def satterthwaite(optimum: MixedOptimum, solution: Solution, sigma: float) -> Covariance:
    """From the observed information. As in lmerTest, a variance of zero counts as known."""
    coordinates, point, here, _ = optimum
    likelihood = optimum.deviance.likelihood
    in_entries = likelihood.in_basis(here.r, here.of_cross)
    changes = np.asarray(np.tensordot(coordinates.jacobian(point), in_entries, 1), float)
    return Curvature(likelihood, changes, coordinates.hessian(point)).satterthwaite(solution, sigma)


def kenward_roger(optimum: MixedOptimum, solution: Solution, sigma: float) -> Covariance:
    """From the expected information of the restricted likelihood, in parameters linear in V.

    The first parameter scales all of V. The others add to Ψ along directions that keep it a
    covariance, so one-sided differences are safe on the boundary. For a change Vᵢ in V,
    P = −XᵀV⁻¹VᵢV⁻¹X is the cross-products' derivative, and Q is half their second derivative.
    """
    deviance, here = optimum.deviance, optimum.evaluation
    likelihood, (rows, columns) = deviance.likelihood, deviance.entries
    df = likelihood.n - solution.rank
    axes = np.linalg.cholesky(deviance.scale(here)).T
    vectors = axes[rows] + axes[columns] * (rows != columns)[:, None]
    directions = vectors[:, :, None] * vectors[:, None]
    entries = directions[:, rows, columns]

    def in_x(of_cross: Array) -> Array:
        return likelihood.in_basis(here.r, np.tensordot(entries, of_cross, 1))[:, :-1, :-1]

    p, q, bends = in_x(here.of_cross), [], []
    for direction in directions:
        moved = deviance.at(here.psi + _DIFFERENCE * direction)
        assert moved is not None
        q.append(in_x(moved.of_cross - here.of_cross) / (2 * _DIFFERENCE))
        bends.append(entries @ (moved.of_log_det - here.of_log_det) / _DIFFERENCE)
    # Twice the information.
    inner = np.einsum("iab,jab->ij", p, p) - 2 * np.einsum("ijaa->ij", q) - bends
    edge = entries @ here.of_log_det + np.einsum("iaa->i", p)
    root = error_axes(np.block([[df, edge], [edge[:, None], (inner + inner.T) / 2]]))
    slopes = np.asarray(np.tensordot(root[:, 1:], p, 1), float)
    identity = np.eye(solution.rank)
    added = shortfall(slopes, np.einsum("ai,aj,ijxy->axy", root[:, 1:], root[:, 1:], q))
    return KenwardRoger(
        "Kenward-Roger",
        "Kenward–Roger, with their df",
        df,
        sigma,
        np.asarray(np.linalg.cholesky(identity + (added + added.T) / 2), float),
        sensitivities=root[:, :1, None] * identity - slopes,
        solution=solution,
    )


def profile_interval(
    optimum: MixedOptimum, quantity: Callable[[Array, float], float], level: float
) -> tuple[float, float]:
    """The least and greatest values of a function of Ψ and σ²/σ̂² that the likelihood allows.

    They are its extremes over the region where the deviance is within χ² of its minimum, which
    are the ends of the profile interval. An end that is not found is NaN.
    """
    coordinates, point, best, _ = optimum
    likelihood = coordinates.deviance.likelihood
    m, allowed = likelihood.observations, best.deviance + chdtri(1, 1 - level)

    # The last coordinate, times √(2/m), is log σ² less its best value for this Ψ.
    def ratio(x: Array) -> float:
        found = coordinates.at(x[:-1])
        rss = (found.r[-1, -1] / best.r[-1, -1]) ** 2 if found else 1.0
        return float(rss * math.exp(x[-1] * (2 / m) ** 0.5))

    def slack(x: Array) -> float:
        t = x[-1] * (2 / m) ** 0.5
        deviance = coordinates.value_and_gradient(x[:-1])[0] + m * (t + math.expm1(-t))
        return float(max(allowed - deviance, -1e6))

    def slack_gradient(x: Array) -> Array:
        in_sigma = -((2 * m) ** 0.5) * math.expm1(-x[-1] * (2 / m) ** 0.5)
        return -np.append(coordinates.value_and_gradient(x[:-1])[1], in_sigma)

    def value(x: Array) -> float:
        return quantity(coordinates.psi(x[:-1]), ratio(x))

    # At a variance of zero nothing has a slope, so the search starts a little away from it.
    start = np.append(np.where(point == 0, _OFF_BOUNDARY, point), 0.0)
    centre = value(start)
    unit = np.linalg.norm([value(start + step) - centre for step in np.eye(len(start))]) or 1.0

    def end(sign: int) -> float:
        found = minimize(
            lambda x: -sign * (value(x) - centre) / unit,
            start,
            method="SLSQP",
            jac="3-point",
            bounds=[*[(None, None)] * len(point), (-20, 20)],
            constraints={"type": "ineq", "fun": slack, "jac": slack_gradient},
            options={"ftol": 1e-9, "maxiter": 300},
        )
        return value(found.x) if slack(found.x) > -_FEASIBLE else math.nan

    return end(-1), end(1)

"""Ways to fit a model, each applied to many responses at once: a row of `y` is one replicate."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from betahat.arrays import Array
from betahat.covariance.covariance import Covariance
from betahat.covariance.degrees import DegreesOfFreedom
from betahat.covariance.meat import LEVERAGE_ONE
from betahat.covariance.products import leverage_factors, replicated_variances
from betahat.covariance.unmeasured import within_one_cluster
from betahat.errors import BetahatError
from betahat.notes import option
from betahat.theory import exact
from betahat.theory.world import FixedDesign, World

COVARIANCES = ("classical", "HC0", "HC1", "HC2", "HC3", "CR1", "HAC")


class FittingMethod(NamedTuple):
    """An estimator of one model.

    Attributes:
        fit: From responses to the coordinates of their fitted values in the model's basis.
        linear: The same as a matrix, if it is linear.
        std_error: From residuals to standard errors, on `df` degrees of freedom.
        noncentrality: That of the residual sum of squares, if under normal errors it is
            chi-squared, independent of the estimates, and the source of `std_error`.
    """

    name: str
    model: FixedDesign
    fit: Callable[[Array], Array]
    linear: exact.LinearEstimator | None = None
    std_error: Callable[[Array], Array] | None = None
    df: float = 0
    noncentrality: float | None = None


def _method(name: str, linear: exact.LinearEstimator) -> FittingMethod:
    """A linear estimator, as yet without standard errors."""
    k, n = linear.a.shape
    return FittingMethod(name, linear.model, lambda y: y @ linear.a.T, linear, df=n - k)


def squares(values: Array) -> Array:
    """Each row's sum of squares."""
    return np.einsum("ij,ij->i", values, values)


def ols(world: World, model: FixedDesign, cov: str) -> FittingMethod:
    """Least squares, with standard errors as `lm` gives them."""
    linear = exact.ols(world, model)
    method = _method("OLS" if cov == "classical" else f"OLS, {cov}", linear)
    if cov != "classical":
        return _sandwich(method, world, cov)
    unit = np.linalg.norm(model.to_coefficients, axis=1) / math.sqrt(method.df)
    misfit = linear.squared_bias * len(linear.mean) / world.noise.mean_variance
    return method._replace(
        std_error=lambda residuals: np.outer(np.sqrt(squares(residuals)), unit),
        noncentrality=misfit if world.noise.spherical else None,
    )


def _sandwich(method: FittingMethod, world: World, cov: str) -> FittingMethod:
    """β̂ⱼ − βⱼ = Σ aᵢⱼεᵢ, so each robust variance is a quadratic form in the scores aᵢⱼeᵢ."""
    model, groups, q = method.model, world.groups, method.model.q
    degrees, leverage, clusters = DegreesOfFreedom(*q.shape[::-1]), squares(q.T), None
    undefined = q[:, leverage > LEVERAGE_ONE]
    if cov == "CR1":
        if groups is None or groups.total < 2:
            need = option("group") + ", a column with at least two clusters."
            raise BetahatError(option("cov", "CR1") + " needs " + need)
        clusters = groups
        undefined = within_one_cluster(
            clusters.total, lambda weights: [q * each[groups.codes] @ q.T for each in weights]
        )
    df = degrees.of_tests(clusters.total if clusters else None)
    lost = Covariance(cov, cov, df, undefined=undefined).rests_on_undefined(model.to_coefficients)
    reach = model.to_coefficients @ q * leverage_factors(cov, leverage)

    def std_error(residuals: Array) -> Array:
        variances = replicated_variances(cov, degrees, reach, residuals, clusters)
        return np.where(lost, np.nan, np.sqrt(variances))

    return method._replace(std_error=std_error, df=df)


def gls(world: World, model: FixedDesign) -> FittingMethod:
    """Generalised least squares with V known, and σ estimated."""
    linear, whiten = exact.gls(world, model), world.noise.whiten
    method = _method("GLS", linear)
    unit = linear.sd / math.sqrt(method.df)
    misfit = whiten(linear.mean - linear.a @ linear.mean @ model.q)
    return method._replace(
        std_error=lambda residuals: np.outer(np.sqrt(squares(whiten(residuals))), unit),
        noncentrality=float(misfit @ misfit),
    )


def _scaled_columns(model: FixedDesign) -> tuple[slice, Array]:
    """The penalised coordinates, and in them the columns as a penalised fit scales them."""
    solution, first = model.solution, int(model.formula.intercept)
    columns = solution.shift.unshifted(solution.coordinates)[first:, first:-1]
    scales = model.x[first:].std(axis=1)
    if not (scales.size and scales.all()):
        raise BetahatError(
            f"Shrinkage needs predictors that vary, which `{model.formula.right_side}` lacks."
        )
    return slice(first, None), columns / scales


def ridge(world: World, model: FixedDesign, penalty: float) -> FittingMethod:
    """As `ridge`: along a principal axis of length d, the fit shrinks by d²/(d² + nλ)."""
    penalized, columns = _scaled_columns(model)
    axes, lengths, _ = np.linalg.svd(columns)
    kept = lengths**2 / (lengths**2 + len(world.mean) * penalty)
    a = model.q.copy()
    a[penalized] = axes * kept @ axes.T @ a[penalized]
    return _method(f"ridge, λ = {penalty:g}", exact.LinearEstimator(world, model, a))


def lasso(world: World, model: FixedDesign, penalty: float) -> FittingMethod:
    """As `lasso`. It is not linear in y, so nothing exact stands beside it."""
    from betahat.linalg.elastic import elastic_path
    from betahat.linalg.standardized import CrossProblem

    (penalized, columns), n = _scaled_columns(model), len(world.mean)
    gram = columns.T @ columns / n

    def fit(y: Array) -> Array:
        effects = y @ model.q.T
        for row in effects[:, penalized]:
            problem = CrossProblem(gram, row @ columns / n, float(row @ row) / n)
            row[:] = columns @ elastic_path(problem, np.array([penalty]), 1.0)[0]
        return effects

    return FittingMethod(f"lasso, λ = {penalty:g}", model, fit)

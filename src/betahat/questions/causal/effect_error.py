"""The standard error of a treatment effect, from its equations stacked with its models'."""

from __future__ import annotations

import math

import numpy as np

from betahat.arrays import Array, Indices, Mask
from betahat.covariance.degrees import DegreesOfFreedom
from betahat.covariance.influences import df_sums, least_df, moments, ratio, skew_allowance
from betahat.covariance.products import ClusterCodes, ScoreProducts, leverage_factors
from betahat.linalg.groups import GroupSums
from betahat.linalg.lengths import RowLengths
from betahat.questions.causal.estimators import Estimate, Study
from betahat.questions.causal.nuisance import Nuisance

# With this many effective units to a coefficient, leverage moves the error by about 0.1%.
_AMPLE = 500
_NEGLIGIBLE = 1e-6
# At these degrees of freedom, half of weighting's squared bias counts.
_HALF_BIAS_DF = 20


def among(n: int, kept: Indices | slice, values: Array) -> Array:
    """The kept rows' values among all n, with zero for the others."""
    if len(values) == n:
        return values
    every = np.zeros(n)
    every[kept] = values
    return every


class IndependentUnits:
    """The independent units of n rows, which are clusters or the rows themselves.

    The propensity is fitted to all the rows, and everything else to those that are `kept`.
    """

    def __init__(self, n: int, kept: Indices | slice, codes: Indices | None) -> None:
        self.n, self.kept = n, kept
        self.clusters = None if codes is None else ClusterCodes(codes, int(codes.max()) + 1)

    def _codes(self, count: int) -> Indices:
        assert self.clusters
        return self.clusters.codes if count == self.n else self.clusters.codes[self.kept]

    def sum(self, values: Array) -> Array:
        """Each unit's total of values on all the rows, or on the kept ones."""
        if not self.clusters:
            return among(self.n, self.kept, values)
        return np.asarray(np.bincount(self._codes(len(values)), values, self.clusters.total), float)

    def leverage(self, model: Nuisance | None, a: Array) -> Array:
        """Each unit's leverage along `a`, aᵀHa/aᵀa; without a model, its share of the weights."""
        if model is None:
            return np.asarray(self.sum(a) / a.sum())
        matrix, basis = model.matrix, model.solution.basis
        if not self.clusters:
            weights = (a != 0) * (model.slope**2 / model.variance)
            return self.sum(weights * RowLengths(basis, matrix.at)(matrix))
        sums = GroupSums(matrix, a * model.slope, self._codes(matrix.n), self.clusters.total)
        return ratio((sums.matrix().dot(basis) ** 2).sum(axis=0), self.sum(a**2 * model.variance))


def large_sample_error(
    estimate: Estimate, model: Nuisance, units: IndependentUnits
) -> tuple[float, float]:
    """The plain sandwich's standard error, and its degrees of freedom."""
    influence = model.residuals * model.reach(among(units.n, units.kept, estimate.derivative))
    influence[units.kept] += estimate.influence
    variance, df = ScoreProducts(influence, clusters=units.clusters).total().item(), math.inf
    if units.clusters:
        count = int(np.count_nonzero(units.sum(np.ones(len(estimate.weights)))))
        degrees = DegreesOfFreedom(units.n, 1, counts_rank=False)
        variance, df = variance * degrees.factor("CR1", count), degrees.of_tests(count)
    return math.sqrt(variance * _rescaling(estimate, units)), df


def small_sample_error(
    study: Study, estimate: Estimate, model: Nuisance, units: IndependentUnits, method: str
) -> tuple[float, float]:
    """The standard error, corrected as in `covariance.influences`, and its degrees of freedom.

    Weighting and strata also allow for the bias that imbalance leaves. That of weighting comes from
    a sample's lack of the rare rows of great weight, which its sandwich cannot show.
    """
    a, residuals = estimate.coefficients, estimate.residuals
    mass, parts = units.sum(a**2), a * residuals
    reach = model.reach(among(units.n, units.kept, estimate.derivative))
    influence = units.sum(model.residuals * reach)
    influence += units.sum(estimate.heterogeneity)
    df = mass.sum() ** 2 / (mass @ mass)
    # An estimator's own variance takes independent rows' noise from others, and needs no leverage.
    unbiased = estimate.variance is not None and not units.clusters
    if unbiased or df >= _AMPLE * max(fit.solution.rank if fit else 1 for fit in estimate.models):
        influence += units.sum(parts)
    else:
        arms = np.array(study.arms)
        leverage = np.array([*map(units.leverage, estimate.models, a * arms)])
        for arm, factors in zip(arms, leverage_factors("HC2", leverage), strict=True):
            influence += units.sum(parts * arm) * factors
        df = float(least_df(df_sums(mass, leverage.max(axis=0))))
    rescaling = _rescaling(estimate, units)
    variance = ScoreProducts(influence).total().item() * rescaling
    if not units.clusters:
        used = _used(a)
        sums = moments(residuals * used, np.count_nonzero(used))
        variance *= float(skew_allowance(parts @ parts * rescaling, mass.sum(), sums, df))
    if share := {"stratify": 0.5, "ipw": _HALF_BIAS_DF / (_HALF_BIAS_DF + df)}.get(method):
        variance += share * remaining_bias(study, a) ** 2
    return math.nan if math.isnan(df) else math.sqrt(variance), df


def _used(coefficients: Array) -> Mask:
    return np.abs(coefficients) > _NEGLIGIBLE / len(coefficients)


def remaining_bias(study: Study, coefficients: Array) -> float:
    """The gap in log-odds that the weights leave, times each arm's slope of the outcome on them."""
    log_odds, bias = study.log_odds - study.log_odds[study.target].mean(), 0.0
    for arm in _used(coefficients) & study.arms:
        own = log_odds[arm]
        if np.ptp(own) > _NEGLIGIBLE:
            centred = own - own.mean()
            bias += (coefficients[arm] @ own) * (centred @ study.outcome[arm]) / (centred @ centred)
    return bias


def _rescaling(estimate: Estimate, units: IndependentUnits) -> float:
    """The estimator's own variance over that of its influences, where it has one.

    The influences then give only the ratio that the fitted propensity and the clusters make. What
    they miss would dilute the clusters' part, so that is never shrunk.
    """
    if estimate.variance is None or not (plain := float(np.linalg.norm(estimate.influence)) ** 2):
        return 1.0
    return max(estimate.variance / plain, 1.0 if units.clusters else 0.0)

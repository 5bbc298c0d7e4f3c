"""The exact moments of an estimator that is linear in y, for fixed X."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special
from scipy.linalg import solve_triangular

from betahat.arrays import Array
from betahat.theory.world import FixedDesign, World

# On one or two degrees of freedom, t has heavy tails and the integrand is steep.
_NODES, _HEAVY_TAIL_NODES = 41, 301
# Beyond this, the quantiles of a noncentral chi-squared are slow to find.
_MOST_NONCENTRALITY = 1e6


@dataclass(frozen=True, eq=False)
class LinearEstimator:
    """The estimator whose fitted values are QAy: its mean is Aμ and its covariance AΣAᵀ."""

    world: World
    model: FixedDesign
    a: Array

    @cached_property
    def mean(self) -> Array:
        """The true mean of the response, less the model's offset."""
        return self.world.mean - self.model.offset

    @cached_property
    def targets(self) -> Array:
        return self.world.targets(self.model)

    @cached_property
    def expected(self) -> Array:
        """E β̂."""
        found = self.model.to_coefficients @ (self.a @ self.mean)
        unbiased = np.abs(found - self.targets) <= self.world.rounding(self.model)
        return np.where(unbiased, self.targets, found)

    @cached_property
    def _spread(self) -> Array:
        return self.world.noise.times_root(self.a)

    @cached_property
    def vcov(self) -> Array:
        """Cov β̂."""
        spread = self.model.to_coefficients @ self._spread
        return spread @ spread.T

    @property
    def sd(self) -> Array:
        return np.sqrt(self.vcov.diagonal())

    @cached_property
    def squared_bias(self) -> float:
        """The mean over the rows of (E ŷ − μ)²."""
        squares = float(np.mean((self.a @ self.mean @ self.model.q - self.mean) ** 2))
        return squares if squares > 1e-26 * np.mean(self.mean**2) else 0.0

    @property
    def variance(self) -> float:
        """The mean over the rows of Var ŷ."""
        return float(np.vdot(self._spread, self._spread) / len(self.mean))

    @property
    def test_mse(self) -> float:
        """The expected squared error on new responses at the same X: noise + bias² + variance."""
        return self.world.noise.mean_variance + self.squared_bias + self.variance

    @property
    def training_mse(self) -> float:
        """E RSS/n, which falls short of `test_mse` by 2·Σ Cov(ŷᵢ, yᵢ)/n (Efron 1986)."""
        covariance = np.vdot(self._spread, self.world.noise.times_root(self.model.q))
        return self.test_mse - 2 * float(covariance) / len(self.mean)


def ols(world: World, model: FixedDesign) -> LinearEstimator:
    """A = Qᵀ."""
    return LinearEstimator(world, model, model.q)


def gls(world: World, model: FixedDesign) -> LinearEstimator:
    """A = (QᵀΣ⁻¹Q)⁻¹QᵀΣ⁻¹, with the true Σ."""
    if world.noise.spherical:
        return ols(world, model)
    white, r = np.linalg.qr(world.noise.whiten(model.q).T)
    return LinearEstimator(
        world, model, world.noise.times_inverse_root(solve_triangular(r, white.T))
    )


def chance_within(gaps: Array, critical: float, df: float, noncentrality: float) -> Array | None:
    """P(|Z + gap| ≤ critical·S), where df·S² is an independent noncentral chi-squared.

    That is the law of a t statistic when omitted terms bias both the estimate and s². It is found
    by Gauss–Hermite quadrature over the normal scores of S; None if that would be too slow.
    """
    if noncentrality > _MOST_NONCENTRALITY:
        return None
    scores, weights = np.polynomial.hermite_e.hermegauss(_NODES if df > 2 else _HEAVY_TAIL_NODES)
    shares = np.clip(special.ndtr(scores), 1e-12, 1 - 1e-12)
    if noncentrality > 1e-9:
        squares = special.chndtrix(shares, df, noncentrality)
    else:
        squares = special.chdtri(df, 1 - shares)
    margins, gaps = critical * np.sqrt(squares / df), np.abs(gaps)[..., None]
    return (special.ndtr(margins - gaps) - special.ndtr(-margins - gaps)) @ weights / weights.sum()

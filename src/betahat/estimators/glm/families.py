"""Distributions of the response: variance, deviance and likelihood (McCullagh and Nelder 1989)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy import special

from betahat.arrays import EPSILON, Array, Mask
from betahat.errors import BetahatError, check_choice
from betahat.fit.likelihood import normal_loglik
from betahat.fit.links import LINKS, Mean
from betahat.notes import option

_TINY = 1e-300
_WHOLE = 1e-6


@dataclass(frozen=True)
class Family:
    """The normal distribution, and what each other family overrides.

    Attributes:
        quasi: Whether only the variance is assumed, up to a dispersion that is estimated.
    """

    distribution: ClassVar[str] = "gaussian"
    # The links that it takes, with R's default first.
    links: ClassVar[tuple[str, ...]] = ("identity", "log", "inverse")
    # The link under which the observed information is the expected one.
    canonical: ClassVar[str | None] = "identity"
    # Whether it is of counts, and so has a dispersion of 1.
    discrete: ClassVar[bool] = False
    # What the response must be, and what to do if it is not.
    domain: ClassVar[str] = ""

    quasi: bool = False

    @property
    def name(self) -> str:
        return "quasi" * self.quasi + self.distribution

    @property
    def known_dispersion(self) -> bool:
        return self.discrete and not self.quasi

    @property
    def extra_parameters(self) -> int:
        """What the information criteria count besides the coefficients."""
        return int(not self.discrete)

    @property
    def without_likelihood(self) -> str:
        """What has no likelihood, where `loglik` is NaN."""
        return f"the {self.name} family" if self.quasi else "a count that is not whole"

    def outside(self, y: Array) -> Mask:
        """The values that the response cannot take."""
        return np.zeros(len(y), bool)

    def allows(self, mean: Mean) -> bool:
        """Whether these are possible means."""
        return True

    def edge(self, y: Array) -> Array:
        """−1 and 1 for the least and the greatest possible response, and otherwise 0."""
        return np.zeros(len(y))

    def start(self, y: Array, weights: Any) -> Array:
        """Means near the response that every link can take."""
        return y

    def residual(self, y: Array, mean: Mean) -> Array:
        return y - mean.value

    def variance(self, mean: Mean) -> Any:
        """V(μ), which the dispersion multiplies."""
        return 1.0

    def variance_slope(self, mean: Mean) -> Any:
        """V′(μ)."""
        return 0.0

    def deviance(self, y: Array, mean: Mean) -> Array:
        """Each row's deviance, for a weight of 1."""
        return (y - mean.value) ** 2

    def cumulative(self, dispersion: float, y: Array, mean: Array, weights: Array) -> Any:
        """P(Y ≤ y)."""
        return special.ndtr((y - mean) * np.sqrt(weights / dispersion))

    def saturated(self, y: Array, weights: Any, trials: Any) -> float:
        """The part of the log-likelihood that does not depend on the means. NaN if it has none.

        `trials` are the weights of single rows, without any frequencies that `weights` include.
        """
        return float(np.sum(np.log(trials)))

    def loglik(self, deviance: float, saturated: float, n: int, weight: float) -> float:
        """From the sum of `saturated`, and that of the weights. As R's `logLik`."""
        if self.discrete:
            return math.nan if self.quasi else saturated - deviance / 2
        return normal_loglik(deviance, n, saturated)


def _x_log_ratio(x: Array, y: Array) -> Array:
    """x·log(x/y), which is 0 where x is."""
    return x * np.log(np.maximum(x, _TINY) / np.maximum(y, _TINY))


def _log_gamma(counts: Array, offset: float) -> Array:
    """log Γ(counts + offset), or NaN where a count is not whole. Small counts share a table."""
    whole = np.rint(counts)
    if (np.abs(counts - whole) > _WHOLE).any():
        return np.full(len(counts), np.nan)
    if whole.max(initial=0) >= len(counts):
        return np.asarray(special.gammaln(whole + offset))
    return np.asarray(special.gammaln(np.arange(whole.max() + 1) + offset)[whole.astype(np.intp)])


@dataclass(frozen=True)
class Binomial(Family):
    """The response is a proportion, and the weights count its trials."""

    distribution, canonical, discrete = "binomial", "logit", True
    links = ("logit", "probit", "cloglog", "log", "identity")
    domain = (
        "lie from 0 to 1. Give 0 and 1, a condition such as I(y == 2), cbind(events, others) with "
        "no more events than trials, or a proportion with its trials as weights"
    )

    def outside(self, y: Array) -> Mask:
        return (y < 0) | (y > 1)

    def allows(self, mean: Mean) -> bool:
        return bool(mean.value.min(initial=0) >= 0 and mean.complement.min(initial=0) >= 0)

    def edge(self, y: Array) -> Array:
        return (y == 1) - (y == 0).astype(float)

    def start(self, y: Array, weights: Any) -> Array:
        return (weights * y + 0.5) / (weights + 1)

    def residual(self, y: Array, mean: Mean) -> Array:
        return y * mean.complement - (1 - y) * mean.value

    def variance(self, mean: Mean) -> Array:
        return mean.value * mean.complement

    def variance_slope(self, mean: Mean) -> Array:
        return mean.complement - mean.value

    def deviance(self, y: Array, mean: Mean) -> Array:
        half = _x_log_ratio(y, mean.value) + _x_log_ratio(1 - y, mean.complement)
        if np.ndim(mean.beyond):  # there the log-likelihood goes on along its tangent
            wrong = np.where(mean.beyond > 0, 1 - y, y)
            half += wrong * np.abs(mean.beyond) * (mean.slope / self.variance(mean))
        return 2 * half

    def cumulative(self, dispersion: float, y: Array, mean: Array, weights: Array) -> Any:
        events = np.rint(y * weights)
        return np.where(y < 1, special.betaincc(events + 1, weights - events, mean), 1)

    def saturated(self, y: Array, weights: Any, trials: Any) -> float:
        if not (between := (y > 0) & (y < 1)).any():
            return 0.0
        y, weights, trials = (np.broadcast_to(x, y.shape)[between] for x in (y, weights, trials))
        ways = _log_gamma(trials, 1) - _log_gamma(trials * y, 1) - _log_gamma(trials * (1 - y), 1)
        return float(weights @ (ways / trials + y * np.log(y) + (1 - y) * np.log1p(-y)))


@dataclass(frozen=True)
class Poisson(Family):
    distribution, discrete = "poisson", True
    canonical: ClassVar[str | None] = "log"
    links = ("log", "identity")
    domain = "be 0 or more. Correct it, or make it missing if it is a code"

    def outside(self, y: Array) -> Mask:
        return y < 0

    def allows(self, mean: Mean) -> bool:
        return bool(mean.value.min(initial=0) >= 0)

    def edge(self, y: Array) -> Array:
        return -(y == 0).astype(float)

    def start(self, y: Array, weights: Any) -> Array:
        return y + 0.1

    def variance(self, mean: Mean) -> Array:
        return mean.value

    def variance_slope(self, mean: Mean) -> Any:
        return 1.0

    def deviance(self, y: Array, mean: Mean) -> Array:
        # For a large count the two terms nearly cancel, and log(y/μ) would lose their difference.
        gap = y - mean.value
        ratio = np.maximum(gap / np.maximum(mean.value, _TINY), EPSILON - 1)
        return 2 * (y * np.log1p(ratio) - gap)

    def cumulative(self, dispersion: float, y: Array, mean: Array, weights: Array) -> Any:
        return special.pdtr(y, mean)

    def saturated(self, y: Array, weights: Any, trials: Any) -> float:
        return float((weights * (_x_log_ratio(y, np.ones(1)) - y - _log_gamma(y, 1))).sum())


@dataclass(frozen=True)
class NegativeBinomial(Poisson):
    """Counts with the variance μ + μ²/θ. With an infinite θ they are Poisson."""

    distribution, canonical = "negbin", None

    theta: float = math.inf

    @property
    def extra_parameters(self) -> int:
        return 1

    def variance(self, mean: Mean) -> Array:
        return mean.value * (1 + mean.value / self.theta)

    def variance_slope(self, mean: Mean) -> Array:
        return 1 + 2 * mean.value / self.theta

    def deviance(self, y: Array, mean: Mean) -> Array:
        if math.isinf(self.theta):
            return super().deviance(y, mean)
        excess = np.log1p((y - mean.value) / (mean.value + self.theta))
        return 2 * (_x_log_ratio(y, mean.value) - (y + self.theta) * excess)

    def cumulative(self, dispersion: float, y: Array, mean: Array, weights: Array) -> Any:
        if math.isinf(self.theta):
            return super().cumulative(dispersion, y, mean, weights)
        return special.betainc(self.theta, y + 1, self.theta / (self.theta + mean))

    def saturated(self, y: Array, weights: Any, trials: Any) -> float:
        if math.isinf(theta := self.theta):
            return super().saturated(y, weights, trials)
        ways = _log_gamma(y, theta) - math.lgamma(theta) - _log_gamma(y, 1)
        return float(
            (weights * (ways + _x_log_ratio(y, y + theta) - theta * np.log1p(y / theta))).sum()
        )


@dataclass(frozen=True)
class Gamma(Family):
    distribution, canonical = "gamma", "inverse"
    links = ("inverse", "log", "identity")
    domain = (
        "be above 0. For amounts that can be zero, use " + option("family", "quasipoisson") + ", "
        "or model the positive ones separately"
    )

    def outside(self, y: Array) -> Mask:
        return y <= 0

    def allows(self, mean: Mean) -> bool:
        return bool(mean.value.min(initial=1) > 0)

    def variance(self, mean: Mean) -> Array:
        return mean.value**2

    def variance_slope(self, mean: Mean) -> Array:
        return 2 * mean.value

    def deviance(self, y: Array, mean: Mean) -> Array:
        ratio = y / mean.value
        return 2 * (ratio - 1 - np.log(ratio))

    def cumulative(self, dispersion: float, y: Array, mean: Array, weights: Array) -> Any:
        return special.gammainc(weights / dispersion, weights / dispersion * y / mean)

    def saturated(self, y: Array, weights: Any, trials: Any) -> float:
        return -float((weights * np.log(y)).sum())

    def loglik(self, deviance: float, saturated: float, n: int, weight: float) -> float:
        if deviance <= 0:
            return math.inf
        shape = weight / deviance
        return saturated + weight * (shape * math.log(shape) - math.lgamma(shape) - shape - 0.5)


_FAMILIES = (Binomial(), Poisson(), NegativeBinomial(), Gamma(), Family())
FAMILIES = {each.name: each for each in (*_FAMILIES, Binomial(quasi=True), Poisson(quasi=True))}


def family_and_link(family: str, link: str | None) -> tuple[Family, str]:
    """The family of that name, and the name of its link."""
    found = FAMILIES[check_choice("family", family, FAMILIES)]
    link = found.links[0] if link is None else check_choice("link", link, LINKS)
    if link not in found.links:
        raise BetahatError(
            f"The {found.name} family has no {link} link. Use "
            + option("link", found.links[0])
            + f", or {' or '.join(map(repr, found.links[1:]))}."
        )
    return found, link

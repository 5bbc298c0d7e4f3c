"""A family and a link on a model's rows: what each row contributes at given coefficients."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from betahat.arrays import Array
from betahat.data.saved import Saved, check_field
from betahat.design.batch import Batch
from betahat.design.rows import Rows
from betahat.errors import BetahatError
from betahat.estimators.glm.families import FAMILIES, Family
from betahat.fit.distribution import Distribution
from betahat.fit.links import Link, Mean, generalized_link
from betahat.formula.terms import Formula
from betahat.linalg.matrix import Matrix

_TINY = 1e-300
# Where a row's observed information is below this share of the expected, that is used instead.
_LEAST_CURVATURE = 0.01


class Observations(NamedTuple):
    """Some rows: X beside a last column that is ignored, and what else the likelihood needs.

    Attributes:
        offset, weights: A value for each row, or one for all.
        copies: Likewise, how many rows each stands for. The `weights` include these.
    """

    matrix: Matrix
    y: Array
    offset: Any
    weights: Any
    copies: Any = 1.0

    @property
    def n(self) -> int:
        return int(self.copies.sum()) if np.ndim(self.copies) else len(self.y)

    @property
    def total_weight(self) -> float:
        return float(self.weights.sum() if np.ndim(self.weights) else self.weights * len(self.y))

    def eta(self, theta: Array) -> Array:
        """The linear predictor. The last entry of `theta` is ignored."""
        return self.matrix.dot(np.append(theta[:-1], 0)) + self.offset

    def take(self, rows: Any) -> Observations:
        rest = (each[rows] if np.ndim(each) else each for each in self[2:])
        return Observations(self.matrix.take(rows), self.y[rows], *rest)


# A pass over the rows: the sum of a measure over their blocks. Tuples add item by item.
Pass = Callable[[Callable[[Observations], Any]], Any]


def observations(formula: Formula, batch: Batch) -> Observations:
    values, weights = batch.frame.values, batch.frame.weights
    offset = batch.frame.offset(formula.offsets)
    y = values[formula.response.code] if formula.response else np.zeros(batch.n)
    return Observations(batch.matrix, y, offset, 1.0 if weights is None else weights, batch.copies)


def check_response(family: Family, rows: Rows, batch: Batch) -> None:
    if (outside := family.outside(y := rows.response(batch))).any():
        value, row = y[outside][0], batch.positions()[outside][0] + 1
        raise BetahatError(
            f"`{rows.design.response}` is {value:g} in row {row}, and under the {family.name} "
            "family it must " + family.domain + "."
        )


def passes_over(rows: Rows, multiples: Callable[[Batch], Array] | None = None) -> Pass:
    """Passes over a model's rows, whose weights are multiplied by any `multiples`."""
    formula = rows.design.formula

    def of(batch: Batch) -> Observations:
        found = observations(formula, batch)
        if multiples is None:
            return found
        weights = found.weights * multiples(batch)
        return found._replace(weights=weights).take(np.flatnonzero(weights))

    return lambda measure: rows.reduce(lambda batch: measure(of(batch)))


class GLMSpec(NamedTuple):
    """E(y) = μ = g⁻¹(η), and Var(y) = φ·V(μ)/w."""

    family: Family
    link: Link

    @property
    def mean_name(self) -> str:
        """What μ is called."""
        names = {"binomial": "risk", "poisson": "rate", "negbin": "rate"}
        return names.get(self.family.distribution, "mean")

    def distribution(self, dispersion: float = math.nan) -> Distribution:
        """What is known of a row's response, given its mean and the `dispersion`."""
        family = self.family
        chance = family.distribution == "binomial"
        return Distribution(
            family.name,
            chance,
            counts=family.discrete and not chance,
            fixed_spread=family.known_dispersion and not family.extra_parameters,
            links=family.links,
            variance=lambda mean: family.variance(Mean(mean, 1 - mean, mean)) + np.zeros(len(mean)),
            cumulative=None if family.quasi else partial(family.cumulative, dispersion),
            deviance=self.unit_deviance,
            check=partial(check_response, family),
        )

    def scale(self, mean: Mean) -> Any:
        """μ′/V, which takes a residual to the derivative of the log-likelihood in η."""
        if self.family.discrete and self.link.function == self.family.canonical:
            return 1.0
        return mean.slope / np.maximum(self.family.variance(mean), _TINY)

    def score(self, rows: Observations, mean: Mean) -> Array:
        """Each row's derivative of its log-likelihood in η, times the dispersion."""
        return rows.weights * self.family.residual(rows.y, mean) * self.scale(mean)

    def information(self, rows: Observations, mean: Mean) -> Array:
        """The working weights, wμ′²/V."""
        return rows.weights * mean.slope * self.scale(mean)

    def weight_slope(self, eta: Array, mean: Mean) -> tuple[Array, Array]:
        """The derivatives in η of log|μ′| and of log V."""
        flat = np.abs(mean.slope) < _TINY
        curvature = self.link.mean(eta, derivative=2) / np.where(flat, 1, mean.slope)
        return curvature, self.family.variance_slope(mean) * self.scale(mean)

    def observed_information(self, rows: Observations, eta: Array, mean: Mean) -> Array:
        """Minus the derivative of `score`, kept positive. Newton's method needs it to be quick."""
        expected = self.information(rows, mean)
        if self.link.function == self.family.canonical:
            return expected
        of_slope, of_variance = self.weight_slope(eta, mean)
        observed = expected - self.score(rows, mean) * (of_slope - of_variance)
        if np.ndim(mean.beyond):
            observed[mean.beyond != 0] = 0
        return np.maximum(observed, _LEAST_CURVATURE * expected)

    def newton_rows(self, rows: Observations, eta: Array, expected: bool) -> tuple[Matrix, float]:
        """The `working` rows at η, under the expected information or the observed; the deviance."""
        mean = self.link.moments(eta)
        if expected:
            information = self.information(rows, mean)
        else:
            information = self.observed_information(rows, eta, mean)
        return working(rows, information, self.score(rows, mean)), self.deviance(rows, mean)

    def first_rows(self, rows: Observations, guess: Array) -> Matrix:
        """The `working` rows whose step leads from zero to a first estimate, from a guess at μ."""
        eta = self.link(self.family.start(guess, rows.weights / rows.copies))
        information = self.information(rows, mean := self.link.moments(eta))
        score = self.score(rows, mean) + information * (eta - rows.offset)
        usable = np.isfinite(eta) & np.isfinite(information)  # the link may not take every guess
        return working(rows, np.where(usable, information, 0), np.where(usable, score, 0))

    def unit_deviance(self, y: Array, eta: Array) -> Array:
        """Each row's deviance, for a weight of 1.

        A new row's mean can be impossible, such as a risk above 1. One that passes the edge where
        the response lies counts as on it, and a deviance that cannot be found is infinite.
        """
        with np.errstate(all="ignore"):
            each = self.family.deviance(y, mean := self.link.moments(eta))
            if not self.family.allows(mean):
                each = np.where(self.family.edge(y) * (mean.value - y) > 0, 0, each)
        return np.where(np.isnan(each), np.inf, each)

    def deviance(self, rows: Observations, mean: Mean) -> float:
        """Infinite if some mean is impossible."""
        if not self.family.allows(mean):
            return np.inf
        total = float((rows.weights * self.family.deviance(rows.y, mean)).sum())
        return total if np.isfinite(total) else np.inf


def model_from_saved(saved: Saved, response: str) -> GLMSpec:
    name, link = saved.get("family", str), saved.get("link", str)
    check_field(name in FAMILIES and link in FAMILIES[name].links, "family")
    return GLMSpec(FAMILIES[name], generalized_link(link, response))


def working(rows: Observations, information: Array, score: Array) -> Matrix:
    """√w·X beside score/√w: regressing the last column on the others gives Newton's step."""
    root = np.sqrt(information)
    matrix = rows.matrix.scaled(root)
    np.divide(score, np.maximum(root, _TINY**0.5), out=matrix.dense[-1])
    return matrix

"""From a likelihood to its maximum: quickly on many rows, and in the limit where it has none."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple, TypeVar

import numpy as np
from scipy import special

from betahat.arrays import Array
from betahat.data.parallel import add, thread_map
from betahat.data.source import block_size
from betahat.errors import BetahatError, CompletelySeparated
from betahat.estimators.glm.families import NegativeBinomial
from betahat.estimators.glm.model import GLMSpec, Observations
from betahat.estimators.glm.newton import (
    MOST_STEPS,
    Diverging,
    GLMProblem,
    LikelihoodAt,
    not_converged,
)
from betahat.estimators.glm.separation import Separation, find_separation, open_edges
from betahat.linalg.solution import Solution
from betahat.notes import option

M = TypeVar("M")

# The sample's information serves for as long as each step is this much shorter than the last.
_CONTRACTION = 0.15
# Where the linear predictor is right to this, so is the information. One more step follows.
_NEAR = 1e-6
_AT_A_BOUND = 1e-7
_GREATEST_THETA = 1e7
# A mean that the last step would take below this share of itself is on its way to 0.
_STILL_FALLING = 0.9
_NOTHING_FINITE = (
    "The predictors separate the outcomes perfectly, or the response never varies, so no "
    "coefficient has a finite estimate. Use " + option("method", "firth") + ", or fewer terms."
)


class Maximum(NamedTuple):
    """The estimates.

    Attributes:
        model: With the negative binomial's θ, if it has one.
        point: At the estimates, with the expected information.
        separations: Each takes some rows out, in turn. The `point` is that of the rest.
    """

    model: GLMSpec
    point: LikelihoodAt
    separations: tuple[Separation, ...] = ()

    @property
    def solution(self) -> Solution:
        point = self.point
        # Under a known dispersion, tests stand even where the residuals are zero.
        floor = 1e-8 * point.weight if self.model.family.known_dispersion else 0.0
        aliased = np.flatnonzero(~point.step.kept)
        theta = point.theta - point.step.factor.inverse[:, aliased] @ point.theta[aliased]
        return point.step.at(theta, max(point.pearson, floor))


def solve(
    problem: GLMProblem, start: Array | None = None, sample: Observations | None = None
) -> Maximum:
    """The maximum, found from `start` if that is known, or else with the help of a `sample`."""
    if isinstance(problem.model.family, NegativeBinomial):
        return _negative_binomial(problem, start, sample)
    return _given_family(problem, start, sample)


def _given_family(problem: GLMProblem, start: Array | None, sample: Observations | None) -> Maximum:
    if sample is not None and not problem.firth:
        start, near = _from_sample(problem, sample)
        if near and (point := problem.at(start, expected=True)):
            return Maximum(problem.model, _stepped(point))
    searched = problem.model.family.discrete and not problem.firth
    try:
        point = problem.maximise(start, partial(find_separation, problem) if searched else None)
    except Diverging as proof:
        rest = proof.evidence.without(problem)
        if not rest.passes(lambda rows: len(rows.y)):
            raise CompletelySeparated(_NOTHING_FINITE) from None
        limit = _given_family(rest, None, None)
        return limit._replace(separations=(proof.evidence, *limit.separations))
    if problem.firth or problem.model.link.function != problem.model.family.canonical:
        _check_interior(problem, point)
        _check_settled(problem, point)
        theta = point.theta + point.step.basis @ point.effects
        if (final := problem.at(theta, expected=True)) is None:
            raise not_converged(problem.model)
        return Maximum(problem.model, final)
    return Maximum(problem.model, _stepped(point))


def _check_interior(problem: GLMProblem, point: LikelihoodAt) -> None:
    """At a bound that the link can reach, the information is infinite and Wald's errors fail."""
    model = problem.model

    def at_a_bound(rows: Observations) -> int:
        reachable = (model.family.edge(rows.y) != 0) & (open_edges(model, rows.y) == 0)
        residuals = model.family.residual(rows.y, model.link.moments(rows.eta(point.theta)))
        return int(np.count_nonzero(reachable & (np.abs(residuals) < _AT_A_BOUND)))

    bounded = model.link.function == "identity" or model.family.distribution == "binomial"
    if bounded and model.family.discrete and problem.passes(at_a_bound):
        raise not_converged(model)


def _check_settled(problem: GLMProblem, point: LikelihoodAt) -> None:
    """A normal response may be 0 or less, which a log or inverse link nears but never reaches."""
    (family, link), step = problem.model, point.step.basis @ point.effects
    if family.distribution != "gaussian":
        return

    def marching(rows: Observations) -> int:
        eta = rows.eta(point.theta)
        before, after = link.mean(eta), link.mean(eta + rows.matrix.dot(step))
        return int(np.count_nonzero(after < _STILL_FALLING * before))

    if problem.passes(marching):
        raise BetahatError(
            f"The {link.function} link needs means above 0, and the best fit takes some to 0, so a "
            "coefficient is infinite. Look for a group whose response is 0 or less on average, or "
            "use " + option("link", "identity") + "."
        )


def _stepped(point: LikelihoodAt) -> LikelihoodAt:
    """The point after its own step, which is too short to change the information."""
    effects = point.effects
    theta, fall = point.theta + point.step.basis @ effects, float(effects @ effects)
    return point._replace(theta=theta, deviance=max(point.deviance - fall, 0.0))


def _from_sample(problem: GLMProblem, sample: Observations) -> tuple[Array | None, bool]:
    """Newton's method on the sample, and then steps by its information and the whole gradient.

    Such a pass costs k times less than one for the information. Gives the last coefficients that
    were an improvement, and whether they are near the maximum.
    """
    model, size = problem.model, block_size(sample.matrix.width)
    parts = [sample.take(slice(at, at + size)) for at in range(0, len(sample.y), size)]
    small = replace(problem, passes=lambda measure: reduce(add, thread_map(measure, parts)))
    try:  # its estimates are some standard errors from the whole table's in any case
        point = small.maximise(None, lambda *_: True, enough=1.0)
    except (BetahatError, Diverging):  # as when it has too few events
        return None, False
    if not point.step.kept.all():
        return None, False
    basis, theta, best, before = point.step.basis, point.theta, None, math.inf

    def gradient(rows: Observations) -> tuple[Array, float]:
        with np.errstate(all="ignore"):
            mean = model.link.moments(rows.eta(theta))
            score = model.score(rows, mean) if model.family.allows(mean) else rows.y * np.nan
            return rows.matrix.transposed_dot(score), rows.total_weight

    for _ in range(MOST_STEPS):
        total, weight = problem.passes(gradient)
        # In the sample's basis, and in units in which the whole information is near I.
        effects = total[:-1] @ basis[:-1] * point.weight / weight
        length = float(np.linalg.norm(effects))
        if not length < _CONTRACTION * before:
            return best, False
        best, theta = theta, theta + basis @ effects
        expected = length**2 / before if before < math.inf else length
        if expected < _NEAR * math.sqrt(point.n * problem.unit(point)):
            return theta, True
        before = length
    return best, False


def _negative_binomial(
    problem: GLMProblem, start: Array | None, sample: Observations | None
) -> Maximum:
    def given(theta: float, last: Maximum | None) -> Maximum:
        own = replace(problem, model=problem.model._replace(family=NegativeBinomial(theta=theta)))
        if last is None:
            return _given_family(own, start, sample)
        return _given_family(own, None if last.separations else last.point.theta, None)

    def passes(found: Maximum, measure: Callable[[Observations, Array], Any]) -> Any:
        rest = problem
        for separation in found.separations:
            rest = separation.without(rest)
        return rest.passes(lambda rows: measure(rows, rows.eta(found.point.theta)))

    return negative_binomial(problem.model, given, passes)


def negative_binomial(
    model: GLMSpec,
    given: Callable[[float, M | None], M],
    passes: Callable[[M, Callable[[Observations, Array], Any]], Any],
) -> M:
    """The coefficients for a given θ and θ for given means, in turn, as `MASS::glm.nb`.

    The two are orthogonal, so that converges in a few rounds.

    Args:
        model: Its link is used.
        given: The maximum for a θ, starting from the last one.
        passes: Sums a measure of the rows and their η at a maximum.
    """

    def total(found: M, measure: Callable[[Array, Array], Any]) -> Any:
        def weighted(rows: Observations, eta: Array) -> Array:
            return (np.array(measure(rows.y, model.link.mean(eta))) * rows.weights).sum(axis=1)

        return passes(found, weighted)

    found = poisson = given(math.inf, None)
    excess, squares = total(poisson, lambda y, mean: ((y - mean) ** 2 - y, mean**2))
    if excess <= squares / _GREATEST_THETA:  # the likelihood falls as soon as θ is finite
        return poisson
    theta = float(np.clip(squares / excess, 1e-3, 1e3))
    for _ in range(MOST_STEPS):
        found = given(theta, found)
        slope, curvature = total(found, partial(_derivatives_in_log, theta))
        step = (
            float(np.clip(slope / curvature, -2, 2)) if curvature > 0 else math.copysign(1, slope)
        )
        if abs(step) < 1e-9 or abs(step * slope) < 1e-16:
            return found
        if (theta := theta * math.exp(step)) > _GREATEST_THETA:
            return poisson
    raise not_converged(model)


def _derivatives_in_log(theta: float, y: Array, mean: Array) -> tuple[Array, Array]:
    """Each row's derivative of the log-likelihood in log θ, and minus its second."""
    counts, places = np.unique(y, return_inverse=True)
    first = (special.psi(counts + theta) - special.psi(theta))[places]
    second = (special.zeta(2, theta) - special.zeta(2, counts + theta))[places]
    total = theta + mean
    slope = theta * (first - np.log1p(mean / theta) + (mean - y) / total)
    return slope, theta**2 * (second - (mean**2 / theta + y) / total**2) - slope

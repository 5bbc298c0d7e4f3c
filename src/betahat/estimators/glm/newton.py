"""Newton's method for a generalised linear model. Each step is a least-squares problem."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from betahat.arrays import EPSILON, Array
from betahat.errors import BetahatError
from betahat.estimators.glm.model import GLMSpec, Observations, Pass, working
from betahat.linalg.factor import factorize
from betahat.linalg.lengths import RowLengths
from betahat.linalg.matrix import Matrix
from betahat.linalg.shift import Shift
from betahat.linalg.solution import Solution
from betahat.notes import command, option

MOST_STEPS = 200
_MOST_HALVINGS = 40
# The squared length of a step in standard errors: one this short ends the search.
_CONVERGED = 1e-15
# One this short that no longer shrinks fast is rounding error, or a march toward infinity.
_SLOW, _SHRINKING, _ROUNDING = 1e-4, 0.2, 1e-9
# The deviance may rise by this share of itself through rounding alone.
_SLACK = 1e-11


class LikelihoodAt(NamedTuple):
    """The log-likelihood's value and derivatives at some coefficients.

    Attributes:
        theta: The coefficients of the shifted columns, and then −1.
        objective: The deviance, less the log-determinant of the information under Firth's penalty.
        step: The regression of the working residuals on X. Its factor is the information's.
        pearson: The sum of their squares, which under the expected information is Pearson's χ².
        weight: The sum of the prior weights.
    """

    theta: Array
    deviance: float
    objective: float
    step: Solution
    pearson: float
    n: int
    weight: float

    @property
    def effects(self) -> Array:
        """Newton's step in the orthonormal basis, where a unit is a standard error if φ = 1."""
        return self.step.coordinates[:, -1]

    def move(self, constraints: Array | None) -> Array:
        """Newton's step in the orthonormal basis, to the best point that meets the constraints."""
        if constraints is None:
            return self.effects
        loadings = constraints @ self.step.basis
        gaps = loadings @ self.effects + constraints @ self.theta
        lengths = np.maximum(np.linalg.norm(loadings, axis=1), 1e-300)
        return self.effects - np.linalg.lstsq(loadings / lengths[:, None], gaps / lengths)[0]


class Diverging(Exception):
    """The likelihood has stopped rising, and the coefficients have not stopped growing."""

    def __init__(self, point: LikelihoodAt, evidence: Any) -> None:
        self.point, self.evidence = point, evidence


@dataclass(frozen=True)
class GLMProblem:
    """A likelihood to maximise.

    Attributes:
        firth: Whether it is penalised by Jeffreys' prior (Firth 1993).
        constraints: Rows m of shifted [X y] for which mθ must be zero.
    """

    model: GLMSpec
    passes: Pass
    shift: Shift
    firth: bool = False
    constraints: Array | None = None

    def at(self, theta: Array | None, *, expected: bool = False) -> LikelihoodAt | None:
        """One pass, or None if some mean is impossible there. Without `theta`, the response itself
        stands for the means, and the step leads from zero to a first estimate.
        """

        def derivatives(rows: Observations) -> tuple[Matrix, float]:
            if theta is None:
                return self.model.first_rows(rows, rows.y), 0.0
            return self.model.newton_rows(rows, rows.eta(theta), expected or self.firth)

        def measure(rows: Observations) -> tuple[Any, ...]:
            matrix, deviance = derivatives(rows)
            return matrix.cross(), deviance, rows.n, rows.total_weight

        products, deviance, n, weight = self._quiet(measure)
        cross = products.toarray()
        if not (math.isfinite(deviance) and np.isfinite(cross).all()):
            return None
        step = self._regress(cross, lambda rows: derivatives(rows)[0])
        origin = -np.eye(len(cross))[-1] if theta is None else theta
        point = LikelihoodAt(origin, deviance, deviance, step, float(cross[-1, -1]), n, weight)
        return (
            self._penalised(point) if self.firth and theta is not None and not expected else point
        )

    def _quiet(self, measure: Callable[[Observations], Any]) -> Any:
        """A pass in which overflow shows as an infinite deviance, on whichever thread."""

        def quietly(rows: Observations) -> Any:
            with np.errstate(all="ignore"):
                return measure(rows)

        return self.passes(quietly)

    def _regress(self, cross: Array, matrix: Callable[[Observations], Matrix]) -> Solution:
        """The last column need not be accurate: the next step mends what this one gets wrong."""
        cross = cross.copy()
        cross[-1, -1] = 2 * cross[-1, -1] + 1

        def blocks(measure: Callable[[Matrix], Any]) -> Any:
            return self._quiet(lambda rows: measure(matrix(rows)))

        return Solution.of(factorize(cross, blocks, self.shift)[0], self.shift)

    def _penalised(self, point: LikelihoodAt) -> LikelihoodAt:
        """Each score gains h/2 times the derivative of its log weight, for the leverage h."""
        model, basis = self.model, point.step.basis

        def matrix(rows: Observations) -> Matrix:
            mean = model.link.moments(eta := rows.eta(point.theta))
            information = model.information(rows, mean)
            leverage = information * RowLengths(basis, rows.matrix.at)(rows.matrix)
            of_slope, of_variance = model.weight_slope(eta, mean)
            score = model.score(rows, mean) + leverage * (of_slope - of_variance / 2)
            # The penalty acts as h more trials would, and so adds that much curvature.
            more = np.divide(leverage, rows.weights, out=0 * leverage, where=leverage > 0)
            return working(rows, information * (1 + more), score)

        cross = self._quiet(lambda rows: matrix(rows).cross()).toarray()
        pivots = point.step.factor.r.diagonal()[:-1][point.step.kept]
        objective = point.deviance - 2 * float(np.log(pivots).sum())
        return point._replace(objective=objective, step=self._regress(cross, matrix))

    def _first(self, theta: Array | None) -> LikelihoodAt:
        """The first possible point among `theta`, a step from the response, and a constant mean."""
        point = None if theta is None else self.at(theta)
        if point and (self.constraints is None or (point := self._after(point))):
            return point
        if (point := self.at(None)) and (point := self._after(point)):
            return point
        if self.constraints is None and (point := self.at(self.constant_mean())):
            return point
        raise not_converged(self.model)

    def _after(self, point: LikelihoodAt) -> LikelihoodAt | None:
        return self.at(point.theta + point.step.basis @ point.move(self.constraints))

    def constant_mean(self) -> Array:
        """The θ that gives every row the mean response, if the offsets are equal."""

        def sums(rows: Observations) -> Array:
            weights = np.broadcast_to(rows.weights, rows.y.shape)
            return np.array([weights.sum(), weights @ rows.y, (weights * rows.offset).sum()])

        weight, y, offset = self.passes(sums)
        theta = self.shift.anchor * (self.model.link(np.array([y / weight])) - offset / weight)
        return np.append(theta[:-1], -1)

    def maximise(
        self,
        theta: Array | None = None,
        diverges: Callable[[LikelihoodAt, float], Any] | None = None,
        enough: float = _CONVERGED,
    ) -> LikelihoodAt:
        """The point at the maximum. Its `step` is too short to matter.

        Args:
            theta: Where to start, if anything is known.
            diverges: Given a point and its step's squared length, looks for proof that no maximum
                exists, which is raised as `Diverging`. Without it, only the deviance must settle.
            enough: The squared length of a step that ends the search.
        """
        point, before, looked_at = self._first(theta), math.inf, math.inf
        for _ in range(MOST_STEPS):
            move = point.move(self.constraints)
            length = float(move @ move) / self.unit(point)
            if length < enough:
                return point
            if _SHRINKING * before < length < _SLOW:
                if diverges and length < looked_at / 100:
                    looked_at = length
                    if (evidence := diverges(point, float(move @ move))) is not None:
                        raise Diverging(point, evidence)
                if length < _ROUNDING and (length >= before or not (diverges or self.firth)):
                    return point
            point, before = self._descend(point, point.step.basis @ move), length
        raise not_converged(self.model)

    def unit(self, point: LikelihoodAt) -> float:
        """The dispersion, roughly, so that convergence does not depend on the data's units."""
        if self.model.family.discrete:
            return max(point.deviance / point.n, min(point.weight / point.n, 1))
        return max(point.deviance / point.n, _noise(point))

    def _descend(self, point: LikelihoodAt, step: Array) -> LikelihoodAt:
        """The step, halved until the means are possible and the deviance does not rise."""
        most = point.objective + _SLACK * (abs(point.objective) + point.n * self.unit(point))
        for _ in range(_MOST_HALVINGS):
            if (found := self.at(point.theta + step)) and found.objective <= most:
                return found
            step = step / 2
        raise not_converged(self.model)


def _noise(point: LikelihoodAt) -> float:
    """A dispersion beside which the rounding error of the linear predictor is a short step."""
    sizes = np.linalg.norm(point.step.factor.r[:, :-1], axis=0) @ np.abs(point.theta[:-1])
    return max(float(100 * EPSILON * sizes) ** 2 / _CONVERGED, 1e-300)


def not_converged(model: GLMSpec) -> BetahatError:
    family, link = model.family, model.link.function
    if link in ("logit", "probit", "cloglog") or (link == "log" and "logit" not in family.links):
        return BetahatError(
            "The fit did not converge. Look for extreme values of the response, the predictors or "
            "the offset, or use fewer terms."
        )
    safe = "logit" if "logit" in family.links else "log"
    return BetahatError(
        f"The fit did not converge: under the {link} link, the best fit pushes some means to or "
        "past the edge of what is possible. Use "
        + option("link", safe)
        + "; "
        + command("what_if")
        + " then gives differences and ratios of the means."
    )

"""A fitted generalised linear model."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import compress
from typing import Any, ClassVar

import numpy as np
import polars as pl

from betahat.arrays import Array
from betahat.covariance.scores import Scores
from betahat.data.saved import Saved, check_field
from betahat.design.batch import Batch, Transform
from betahat.design.binomial import event_label
from betahat.design.demeaning import Demeaning
from betahat.design.rows import Rows
from betahat.design.weights import PRECISION, SAMPLING
from betahat.display import Section
from betahat.estimators.glm.absorbed import AbsorbedProblem, Coefficients, Iterate
from betahat.estimators.glm.cone import Cone
from betahat.estimators.glm.families import NegativeBinomial
from betahat.estimators.glm.incidental import SHORT, corrected
from betahat.estimators.glm.model import GLMSpec, model_from_saved, observations, passes_over
from betahat.estimators.glm.newton import GLMProblem
from betahat.estimators.glm.separation import Separation, at_limits, separated
from betahat.estimators.glm.solve import Maximum, solve
from betahat.fit.absorbed import Absorbed
from betahat.fit.capabilities import (
    NO_LEAST_SQUARES,
    NO_LIKELIHOOD,
    NO_REFIT,
    NO_ROWS,
    NO_SURVEY_LIKELIHOOD,
    Deviance,
    Multiples,
    Refit,
    Residuals,
    Unavailable,
)
from betahat.fit.combination import Combinations
from betahat.fit.distribution import Distribution
from betahat.fit.fit import Fit
from betahat.fit.likelihood import Likelihood
from betahat.fit.links import Link
from betahat.fit.storage import fit_fields
from betahat.formula.terms import Formula
from betahat.linalg.matrix import Matrix
from betahat.linalg.solution import Solution
from betahat.notes import Advice, command, option
from betahat.results import Test, f_test
from betahat.wording import number

_BIASED = Unavailable(
    "the likelihood",
    "that has the bias which this fit is corrected for",
    "Use the fit's own tests and intervals.",
)
_NUMBERS = ("deviance", "null_deviance", "pearson", "maximum")


@dataclass(frozen=True, eq=False)
class WorkingWeights(Transform):
    """Scales each row by μ′/√V at the estimates, so that XᵀX becomes the information.

    Attributes:
        demeaning: Gives any absorbed effects.
        chances: In a conditional logit, what each row's residual is measured from, by position.
    """

    model: GLMSpec
    formula: Formula
    theta: Array
    separations: tuple[Separation, ...]
    demeaning: Demeaning | None = None
    chances: Array | None = None

    def scales_and_residuals(self, batch: Batch) -> tuple[Array, Array]:
        """The second are Pearson's, √w(y − μ)/√V. Both are 0 in a separated row."""
        rows, (family, link) = observations(self.formula, batch), self.model
        with np.errstate(all="ignore"):
            effects = -self.theta @ self.demeaning.fitted(batch) if self.demeaning else 0.0
            mean = link.moments(rows.eta(self.theta) + effects)
            precision = np.maximum(family.variance(mean), 1e-300) ** -0.5
            residuals = family.residual(rows.y, mean)
            if self.chances is not None:
                residuals = rows.y - self.chances[batch.positions()]
            found = mean.slope * precision, rows.weights**0.5 * residuals * precision
        if self.separations:
            for each in found:
                each[separated(self.separations, batch.matrix)] = 0
        return found

    def __call__(self, batch: Batch, matrix: Matrix) -> Matrix:
        return matrix.scaled(self.scales_and_residuals(batch)[0])


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GLMFit(Fit):
    """A generalised linear model. `solution` holds the factor of its expected information.

    Attributes:
        model: The family and the link.
        firth: Whether the likelihood was penalised by Jeffreys' prior.
        deviance: Twice the log-likelihood that is lost beside a perfect fit, if φ = 1.
        null_deviance: That of the model with only the intercept, if there is one, and any offset.
        pearson: Σw(y − μ)²/V(μ).
        maximum: The log-likelihood; NaN if there is none.
        limits: For each coefficient, 0 if it is finite, and otherwise ±∞ or NaN.
        cone: If some are not finite, which linear functions of them are sure to be infinite.
        separations: The proofs of that; none for a fit that was loaded.
        overdispersed: Whether the spread so exceeds the family's that the errors are robust ones.
        corrected: Whether the estimates were corrected for the bias that absorbed effects cause.
    """

    saved_as: ClassVar[str] = "glm"

    model: GLMSpec
    firth: bool
    deviance: float
    null_deviance: float
    pearson: float
    maximum: float
    limits: Array
    cone: Cone | None = None
    separations: tuple[Separation, ...] = ()
    overdispersed: bool = False
    corrected: bool = False

    @property
    def family(self) -> str:
        """The family's name."""
        return self.model.family.name

    @property
    def link(self) -> Link:
        return self.model.link

    @property
    def theta(self) -> float | None:
        """The negative binomial's θ, in Var(y) = μ + μ²/θ; None for any other family."""
        return getattr(self.model.family, "theta", None)

    @property
    def infinite_rank(self) -> int:
        """How many of the estimated parameters are infinite."""
        return len(self.cone.edges) if self.cone else 0

    @property
    def infinite(self) -> tuple[str, ...]:
        return tuple(compress(self.design.names, self.limits != 0))

    def limits_at(self, rows: Matrix) -> Array:
        if self.cone is None:
            return super().limits_at(rows)
        eta = self.cone.limits(rows)
        return np.where(np.isfinite(self.link.mean(eta)), eta, np.nan)

    @property
    def df_resid(self) -> int:
        return super().df_resid - self.infinite_rank

    @property
    def dispersion(self) -> float:
        """φ: 1 for counts, and otherwise Pearson's χ² over n − k."""
        if self.model.family.known_dispersion:
            return 1.0
        return self.pearson / self.df_resid if self.df_resid else math.nan

    @property
    def abbreviation(self) -> str:
        how = ", Firth" * self.firth + ", corrected" * self.corrected
        return f"{self.family}, {self.link.function}{how}"

    @property
    def reported(self) -> Combinations:
        found, finite = super().reported, self.limits == 0
        estimate = np.where(finite, found.estimate, self.limits)
        return found._replace(estimate=estimate, estimable=found.estimable & finite)

    @property
    def coef(self) -> dict[str, float]:
        pairs = zip(self.design.names, self.limits.tolist(), strict=True)
        return super().coef | {name: limit for name, limit in pairs if limit != 0}

    @cached_property
    def vcov(self) -> Array:
        finite = self.limits == 0
        whole = np.where(np.outer(finite, finite), self.coefficients.vcov, np.nan)
        return whole[self.listed, self.listed]

    @property
    def aliased(self) -> tuple[str, ...]:
        return tuple(compress(self.design.names, ~self.solution.kept & (self.limits == 0)))

    def linear_predictor(self, rows: Rows, batch: Batch) -> Array:
        """Infinite in the fit's own separated rows. The response is left out, as it may be huge."""
        formula = self.design.formula._replace(response=None)
        eta = observations(formula, batch).eta(self.solution.theta) + self.added_effects(batch)
        if self.separations and rows is self.rows:
            return at_limits(eta, self.separations, batch.matrix)
        return eta

    def weighted_residuals(self, batch: Batch, whitened: Matrix) -> Residuals:
        rows = self.require_rows("This")
        pearson = working_weights(rows).scales_and_residuals(batch)[1]
        each = self.model.unit_deviance(rows.response(batch), self.linear_predictor(rows, batch))
        return Residuals(np.copysign(np.sqrt(np.fmax(batch.weights * each, 0)), pearson), pearson)

    @property
    def scores(self) -> Scores | Unavailable:
        if self.rows is None:
            return NO_ROWS
        family = self.model.family
        # A sandwich that stands in for the dispersion has the t distribution of an estimated one.
        dispersion = 1.0 if family.known_dispersion and not self.overdispersed else None
        scores = partial(_scores, working_weights(self.rows))
        n = self.n - self.infinite_rank
        return Scores(self.rows, self.solution, n, scores, dispersion, counts_rank=False)

    @property
    def likelihood(self) -> Likelihood | Unavailable:
        family = self.model.family
        if self.weight_type is SAMPLING:
            return NO_SURVEY_LIKELIHOOD
        if math.isnan(self.maximum):
            return NO_LIKELIHOOD.because(
                f"{family.without_likelihood} has none",
                "Compare models with `compare`, `anova` or `cv`.",
            )
        parameters = self.rank + self.absorbed_rank + self.infinite_rank + family.extra_parameters
        of: tuple[Any, ...] = self.design.response, self.n, "mass" if family.discrete else "density"
        if family.discrete and self.weights and self.weight_type is PRECISION:
            of += (self.weights.code,)  # these multiply each row's log-likelihood
        return Likelihood(
            self.maximum,
            parameters,
            self.n,
            of,
            subset=self.subset,
            family=f"{family.distribution}, {self.link.function}",
            maximised=not (self.firth or self.corrected),
        )

    @property
    def deviance_tests(self) -> Deviance | Unavailable:
        df = math.inf if self.model.family.known_dispersion else self.df_resid
        free = self.solution.kept | (self.limits != 0)
        rise = NO_ROWS if self.rows is None else self._rise
        if self.corrected:
            rise = _BIASED
        kind = f"{self.family}, {self.link.function}"
        return Deviance(self.deviance, self.dispersion, df, kind, free, rise)

    @property
    def distribution(self) -> Distribution:
        return self.model.distribution(self.dispersion)

    @property
    def least_squares(self) -> Unavailable:
        return NO_LEAST_SQUARES.because(
            "a generalised linear model maximises a likelihood",
            Advice("Use `anova`, `intervals` or ", "Use `anova` or ")
            + command("what_if")
            + " on this fit, or `bootstrap` it.",
        )

    def _problem(self, multiples: Multiples | None = None) -> GLMProblem:
        rows = self.require_rows("This").untransformed()
        return GLMProblem(self.model, passes_over(rows, multiples), rows.shift, self.firth)

    @property
    def _start(self) -> Array | None:
        return None if self.infinite_rank else self.solution.theta

    @cached_property
    def _objective(self) -> float:
        return self._problem().maximise(self._start).objective if self.firth else self.deviance

    def _absorbing(
        self,
        absorbed: Absorbed,
        constraints: Array | None = None,
        multiples: Multiples | None = None,
    ) -> Iterate:
        """The maximum over the effects too, with other constraints or weights."""
        rows, theta = self.require_rows("This").untransformed(), self.solution.theta
        problem = AbsorbedProblem(self.model, rows, absorbed.effects, constraints)
        problem = problem.reweighted(multiples) if multiples else problem
        start = Coefficients(theta, absorbed.values(theta))
        found = problem.solve(start) if multiples else problem.maximise(start)
        return corrected(problem, found).found if self.corrected else found

    def _rise(self, constraints: Array) -> float:
        if self.absorbed:
            held = self._absorbing(self.absorbed, constraints=self.solution.shift.rows(constraints))
            return max(held.point.deviance - self.deviance, 0.0)
        problem = replace(self._problem(), constraints=self.solution.shift.rows(constraints))
        return max(problem.maximise(self._start).objective - self._objective, 0.0)

    @property
    def refit(self) -> Refit | Unavailable:
        if self.rows is None:
            return NO_ROWS
        if not self.absorbed:
            return Refit(self._reweighted, self.model.unit_deviance)
        refit = Refit.with_effects(
            partial(self._with_effects, self.absorbed), self.model.unit_deviance
        )
        # Repeating some of a short level's rows would bias the estimates.
        largest = self.absorbed.largest
        if self.n > len(largest.levels) * max(len(largest.levels), SHORT):
            return refit
        column = largest.effect.columns[np.argmax([len(each) for each in largest.parts])]
        found = working_weights(self.rows).demeaning
        place = self.design.formula.absorbed.index(largest.effect)
        for name in self.dependence.units[:1]:
            if found and not found.nested_in(self.rows, name)[place]:
                return NO_REFIT.because(
                    f"the groups of `{name}` would divide the levels of `{largest.effect.group}`",
                    "To keep those whole, fit with " + option("cluster", column) + ".",
                )
        return refit._replace(whole=column)

    def _with_effects(self, absorbed: Absorbed, multiples: Multiples) -> tuple[Solution, Demeaning]:
        found = self._absorbing(absorbed, multiples=multiples)
        return Maximum(found.model, found.point).solution, found.absorbed()

    def _reweighted(self, multiples: Multiples) -> Solution:
        return solve(self._problem(multiples), self._start).solution

    @cached_property
    def f_test(self) -> Test:
        """The overall test: by the deviance, or Wald's under a sandwich or Firth's penalty."""
        df = self.df_model + self.infinite_rank
        nested = self.constant is None or bool(self.design.anchor)
        nested &= not math.isnan(self.null_deviance)
        if self.firth or self.absorbed or not (self.covariance.classical and df and nested):
            untested = f_test("Overall test", math.nan, df, self.covariance.df)
            return untested if self.cone else super().f_test
        with np.errstate(all="ignore"):
            statistic = np.divide(max(self.null_deviance - self.deviance, 0), df * self.dispersion)
        return f_test("Overall test", statistic, df, self.covariance.df)

    @property
    def statistics(self) -> Mapping[str, Any]:
        names = ("deviance", "null_deviance", "dispersion", *["theta"] * (self.theta is not None))
        return {name: getattr(self, name) for name in names} | dict(super().statistics)

    @property
    def ratio_name(self) -> str | None:
        if self.link.function == "log":
            return f"{self.model.mean_name} ratio"
        return {"logit": "odds ratio", "cloglog": "hazard ratio"}.get(self.link.function)

    def details(self) -> Iterator[Section]:
        slopes = self.table.slice(self.design.formula.intercept - self.listed.start)
        if self.ratio_name and slopes.height:
            ratio = pl.col("estimate").exp().alias(self.ratio_name.replace(" ", "_"))
            yield slopes.select("term", ratio, pl.col("conf_low", "conf_high").exp())
        yield "\n".join(self._quality())

    def _quality(self) -> Iterator[str]:
        if (event := event_label(self.design)) is not None:
            yield f"The event is {self.design.response} = {event}"
        df_null = self.n - bool(self.design.anchor)
        yield (
            f"Deviance {number(self.deviance)} on {self.df_resid:,} df "
            f"(null {number(self.null_deviance)} on {df_null:,})"
            + (f", AIC {self.aic:.2f}" if self.likelihood else "")
        )
        if self.theta is not None:
            yield f"Variance μ + μ²/θ, with θ = {number(self.theta)}"
        elif not self.model.family.known_dispersion:
            yield f"Dispersion {number(self.dispersion)}"
        yield from self._overall()

    def _own_values(self) -> dict[str, Any]:
        return {"family": self.family, "link": self.link.function, "firth": self.firth}

    def _values(self) -> dict[str, Any]:
        return super()._values() | self._own_values()

    def to_saved(self) -> dict[str, Any]:
        names = (*_NUMBERS, "limits", "overdispersed", "corrected")
        own = {name: getattr(self, name) for name in names} | {"negbin_theta": self.theta}
        own["cone"] = self.cone.edges if self.cone else None
        return super().to_saved() | self._own_values() | own


def working_weights(rows: Rows) -> WorkingWeights:
    return next(each for each in rows.transforms if isinstance(each, WorkingWeights))


def _scores(weights: WorkingWeights, batch: Batch) -> tuple[Matrix, Array]:
    return batch.whitened(), weights.scales_and_residuals(batch)[1]


def from_saved(saved: Saved) -> GLMFit:
    fields = fit_fields(saved)
    model = model_from_saved(saved, fields["design"].response)
    if isinstance(model.family, NegativeBinomial):
        check_field((theta := saved.number("negbin_theta", finite=False)) > 0, "negbin_theta")
        model = model._replace(family=NegativeBinomial(theta=theta))
    limits = saved.array("limits", len(fields["design"].names), finite=False)
    check_field(not limits[np.isfinite(limits)].any(), "limits")
    solution, cone = fields["solution"], None
    if limits.any():
        check_field((infinite := (limits != 0) & ~solution.kept).any(), "limits")
        edges = saved.array("cone", int(infinite.sum()), len(solution.theta))
        cone = Cone.of(edges, solution, infinite)
    fields |= {name: saved.number(name, finite=False) for name in _NUMBERS}
    check_field(fields["deviance"] >= 0 and fields["pearson"] >= 0, "deviance")
    return GLMFit(
        **fields,
        model=model,
        firth=saved.get("firth", bool),
        limits=limits,
        cone=cone,
        overdispersed=saved.get("overdispersed", bool),
        corrected=saved.get("corrected", bool),
    )

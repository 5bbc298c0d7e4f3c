"""Generalised linear models (Nelder and Wedderburn 1972)."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from betahat.data.changes import in_one_call
from betahat.data.opening import Data
from betahat.design.batch import Batch
from betahat.design.binomial import trials
from betahat.design.demeaning import Demeaning
from betahat.design.rows import Rows
from betahat.design.weights import refuse_sampling
from betahat.errors import BetahatError, CompletelySeparated, check_choice
from betahat.estimators.assembly import assemble
from betahat.estimators.glm.absorbed import solve_absorbed
from betahat.estimators.glm.families import family_and_link
from betahat.estimators.glm.fit import GLMFit, WorkingWeights
from betahat.estimators.glm.incidental import BiasCorrected, corrected
from betahat.estimators.glm.limits import infinite_estimates, nothing_finite
from betahat.estimators.glm.model import GLMSpec, Observations, observations, passes_over
from betahat.estimators.glm.newton import GLMProblem
from betahat.estimators.glm.response import ResponseSummary, saturated_loglik, scan_response
from betahat.estimators.glm.solve import Maximum, solve
from betahat.fit.links import generalized_link
from betahat.fit.request import Request
from betahat.formula.terms import Formula
from betahat.linalg.matrix import Matrix
from betahat.linalg.shift import Shift
from betahat.notes import Note, option
from betahat.wording import number

# Counts are overdispersed if Pearson's χ² is this many times its df, and chance this unlikely.
_OVERDISPERSED, _UNLIKELY = 1.1, 0.05
_WARNED = ("separation", "bias_remains")
_METHODS = {
    ("binomial", "logit"): "logistic regression",
    ("binomial", "probit"): "probit regression",
    ("poisson", "log"): "Poisson regression",
    ("negbin", "log"): "negative binomial regression",
}


@in_one_call
def glm(
    formula: str | Formula,
    data: Data,
    *,
    family: str = "gaussian",
    link: str | None = None,
    method: str | None = None,
    weights: str | None = None,
    weight_type: str = "precision",
    subset: str | None = None,
    cov: str | None = None,
    cluster: str | list[str] | None = None,
    lags: int | None = None,
    group: str | None = None,
    time: str | None = None,
    level: float = 0.95,
) -> GLMFit:
    """Fit a model in which g(E y) = xᵀβ and Var y = φ·V(E y)/w, as R's `glm` and `MASS::glm.nb`.

    Args:
        formula: Such as "attack ~ depressed + age", or "claims ~ age + offset(log(years))". A
            binomial response is 0 and 1, true and false, two labels (the second is the event),
            `cbind(events, others)`, or a proportion with its trials as `weights`.
            Fixed effects after a bar are absorbed, as in `lm`.
        data: A file, a table, or a dict of columns. A row with a missing value is dropped.
        family: "binomial", "poisson", "negbin", "gamma", "gaussian", "quasibinomial" or
            "quasipoisson".
        link: "logit", "probit", "cloglog", "log", "identity" or "inverse"; by default R's.
        method: "ML", or "firth" to penalise the likelihood by Jeffreys' prior, which keeps the
            estimates finite under separation. By default a binomial fit with absorbed effects is
            corrected for their bias, and any other is by "ML".
        weights: A column or an expression: the w above.
        weight_type: "precision", "frequency" or "sampling", as in `lm`.
        subset: A condition such as "age >= 18".
        cov: The covariance, as in `lm`. By default it is "classical", but "HC3" for binomial or
            Poisson counts whose spread clearly exceeds the family's.
        cluster: One or two columns within whose groups the rows may be correlated.
        lags: For "HAC" or "DK", how many lags.
        group: The column that names each series of a panel, as in `lm`.
        time: The column of times, for lags and for HAC or DK errors.
        level: The confidence level of the table's intervals.
    """
    request = Request.of(glm, locals())
    distribution, link = family_and_link(family, link)
    firth = check_choice("method", method or "ML", ("ML", "firth")) == "firth"
    if firth and distribution.name not in ("binomial", "poisson"):
        raise BetahatError(
            f"Firth's penalty is for the binomial and poisson families, not {distribution.name}. "
            "Use one of those, or leave out " + option("method") + "."
        )
    if firth:
        refuse_sampling(
            request.weight_type, "Firth's penalty", "Leave out " + option("method") + "."
        )
    if request.errors.kind == "classical":
        refuse_sampling(request.weight_type, option("cov", "classical"), "Leave it out.")
    rows = request.rows(formula, data, distribution=distribution.distribution, absorbs=True)
    model = GLMSpec(distribution, generalized_link(link, rows.design.response))
    with rows.between_passes():
        if not rows.design.formula.absorbed:
            solved = _solved(model, rows.counted(), firth)
        elif firth:
            raise BetahatError(
                "Firth's penalty cannot absorb effects. Leave out " + option("method") + ", which "
                "corrects their bias in another way, or add them as factors."
            )
        else:
            solved = _absorbing(model, rows, not method and distribution.distribution == "binomial")
        rows, seen, found, demeaning, correction, on_rows = solved
        null_deviance, loglik = _null_deviance_and_loglik(rows, found, seen)
    solution, n = found.solution, seen.counts.used
    limits, cone, warnings = infinite_estimates(rows, found, n)
    df = found.point.n - found.point.step.rank - (demeaning.parameters if demeaning else 0)
    chosen = cov or request.errors.kind != "classical"
    notes = [] if chosen else list(_overdispersion(rows, found, loglik, df))
    if notes:
        request = request._replace(errors=request.errors._replace(kind="HC3", adaptive=True))
    chances, terms = correction and correction.chances, rows.design.formula
    working = WorkingWeights(
        found.model, terms, solution.theta, found.separations, demeaning, chances
    )
    name = _METHODS.get((distribution.name, link), f"{distribution.name} regression ({link} link)")
    if correction:
        name = ("bias-corrected " if chances is None else "conditional ") + name
    return assemble(
        GLMFit,
        request,
        replace(rows, transforms=(working, demeaning) if demeaning else (working,)),
        solution,
        seen.counts,
        method=name + " with Firth's penalty" * firth,
        model=found.model,
        firth=firth,
        corrected=bool(correction),
        deviance=found.point.deviance,
        null_deviance=null_deviance,
        pearson=found.point.pearson,
        maximum=loglik,
        limits=limits,
        cone=cone,
        separations=found.separations,
        overdispersed=bool(notes),
        notes=[*(n for n in on_rows if n.code not in _WARNED), *notes, *_no_overdispersion(found)],
        warnings=[*warnings, *(note for note in on_rows if note.code in _WARNED)],
    )


class _Solved(NamedTuple):
    """The rows that were used, and the estimates from them."""

    rows: Rows
    seen: ResponseSummary
    found: Maximum
    demeaning: Demeaning | None = None
    correction: BiasCorrected | None = None
    notes: Sequence[Note] = ()


def _solved(model: GLMSpec, rows: Rows, firth: bool) -> _Solved:
    seen, problem = (
        scan_response(rows, model.family),
        GLMProblem(model, passes_over(rows), rows.shift, firth),
    )
    try:
        return _Solved(rows, seen, solve(problem, sample=seen.sample))
    except CompletelySeparated:
        raise nothing_finite(rows, model) from None


def _absorbing(model: GLMSpec, rows: Rows, correct: bool) -> _Solved:
    rows = rows if correct else rows.counted()  # conditioning keeps a chance for each repeated row
    seen = scan_response(rows, model.family)
    problem, last, notes = solve_absorbed(model, rows)
    seen = scan_response(problem.rows, model.family) if notes else seen
    if correction := corrected(problem, last) if correct else None:
        last, notes = correction.found, [*notes, correction.note]
    found = Maximum(last.model, last.point)
    return _Solved(problem.rows, seen, found, last.absorbed(), correction, notes)


def _null_deviance_and_loglik(
    rows: Rows, found: Maximum, seen: ResponseSummary
) -> tuple[float, float]:
    model, design = found.model, rows.design
    eta = model.link(np.array([seen.mean])) if design.anchor else np.zeros(1)

    def measure(batch: Batch) -> tuple[float, float]:
        each = observations(design.formula, batch)
        with np.errstate(all="ignore"):
            null = model.deviance(each, model.link.moments(eta + each.offset))
        return null, saturated_loglik(rows, model.family, batch)

    null_deviance, saturated = rows.without_x().reduce(measure)
    if design.anchor and design.formula.offsets:
        null_deviance = _intercept_only(rows, model)
    elif not (design.anchor or design.formula.offsets):
        with np.errstate(all="ignore"):
            mean = model.link.moments(eta)
            if not np.all(np.isfinite(mean.value) & (model.family.variance(mean) > 0)):
                null_deviance = math.nan  # under this link, η = 0 is at the edge of the possible
    n, deviance = seen.counts.used, found.point.deviance
    return null_deviance, model.family.loglik(deviance, saturated, n, seen.weight)


def _intercept_only(rows: Rows, model: GLMSpec) -> float:
    """The least deviance with an intercept and the offsets; NaN if there is no least."""

    def passes(measure: Callable[[Observations], Any]) -> Any:
        return passes_over(rows.without_x())(
            lambda each: measure(each._replace(matrix=Matrix(np.ones((2, len(each.y))))))
        )

    try:
        return GLMProblem(model, passes, Shift.of(np.zeros(2), range(1))).maximise().deviance
    except BetahatError:
        return math.nan


def _overdispersion(rows: Rows, found: Maximum, loglik: float, df: int) -> Iterator[Note]:
    """A note if the family's own standard errors would be too small."""
    family, point = found.model.family, found.point
    of_counts = family.name == "poisson" or (family.name == "binomial" and point.weight != point.n)
    robust = "The standard errors are therefore robust ones (HC3)."
    quasi = option("family", f"quasi{family.name}")
    if family.known_dispersion and math.isnan(loglik):
        yield Note(
            "not_counts",
            f"`{rows.design.response}` is not made of whole counts, so the {family.name} family's "
            f"variance may not hold. {robust}",
            "If it is a proportion, give its trials as " + option("weights") + "."
            if family.name == "binomial"
            else "If it is a rate, model the count, with an offset() for the log of its exposure.",
        )
    elif family.name == "negbin" and rows.design.formula.absorbed:
        text = f"Absorbed effects take up some of the spread, which makes θ too large. {robust}"
        yield Note("overdispersion", text)
    elif of_counts and df:
        ratio = point.pearson / df
        if ratio > _OVERDISPERSED and special.chdtrc(df, point.pearson) < _UNLIKELY:
            other = option("family", "negbin") if family.name == "poisson" else quasi
            if loglik == -point.deviance / 2 and not trials(rows.design.formula.response):
                yield _weighted_outcomes(robust)  # only 0s and 1s have no saturated likelihood
                return
            yield Note(
                "overdispersion",
                f"The counts vary {number(ratio, 3)} times as much as the {family.name} family "
                f"allows. {robust}",
                "To model the extra spread, use "
                + other
                + "; "
                + option("cov", "classical")
                + " ignores it.",
            )


def _weighted_outcomes(robust: str) -> Note:
    return Note(
        "overdispersion",
        f"Each row is taken as one yes-or-no outcome, whatever its weight. {robust} They are far "
        "too large if the weights count identical rows.",
        "For such counts, use "
        + option("weight_type", "frequency")
        + "; for survey weights, "
        + option("weight_type", "sampling")
        + ".",
    )


def _no_overdispersion(found: Maximum) -> Iterator[Note]:
    if getattr(found.model.family, "theta", None) == math.inf:
        yield Note(
            "no_overdispersion",
            "The counts vary no more than Poisson counts do, so θ is infinite.",
            "The same fit with one parameter fewer is " + option("family", "poisson") + ".",
        )

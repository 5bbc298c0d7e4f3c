"""Linear mixed models, with lme4's formulas."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from betahat.covariance.spec import Dependence
from betahat.data.changes import in_one_call
from betahat.data.opening import Data, as_source
from betahat.data.source import Source
from betahat.design.rows import Rows
from betahat.design.weights import refuse_sampling
from betahat.errors import BetahatError, check_choice
from betahat.estimators.assembly import assemble
from betahat.estimators.mixed.columns import GroupingFactor, grouping_factors, with_formula
from betahat.estimators.mixed.components import boundary_notes, profile_intervals
from betahat.estimators.mixed.deviance import MixedDeviance
from betahat.estimators.mixed.effects import random_effects
from betahat.estimators.mixed.fit import MixedFit
from betahat.estimators.mixed.identification import check_counts, check_identified
from betahat.estimators.mixed.joint_errors import joint_errors
from betahat.estimators.mixed.refitting import Refitter
from betahat.estimators.mixed.search import maximize
from betahat.estimators.mixed.sums import MixedSums, mixed_sums
from betahat.estimators.mixed.uncertainty import kenward_roger, satterthwaite
from betahat.estimators.profiled import METHODS
from betahat.fit.request import Request
from betahat.formula.random import grouping_columns, random_terms
from betahat.formula.terms import Formula
from betahat.linalg.solution import Solution
from betahat.notes import Note, command, option

_COVARIANCES = {"satterthwaite": satterthwaite, "kenward-roger": kenward_roger}


@in_one_call
def lmm(
    formula: str | Formula,
    data: Data,
    *,
    method: str = "REML",
    df: str = "satterthwaite",
    profile: bool = False,
    weights: str | None = None,
    weight_type: str = "precision",
    subset: str | None = None,
    level: float = 0.95,
) -> MixedFit:
    """Fit a linear model in which some coefficients vary at random between groups.

    The model is y = Xβ + Zb + ε, with normal effects b and errors ε, as lme4's `lmer`.

    Args:
        formula: Such as "score ~ arm * visit + (1 + visit | patient) + (1 | site)". `||` makes a
            group's effects independent, `a:b` groups by combinations, and `a/b` nests b in a.
        data: A file, a table, or a dict of columns. A row with a missing value is dropped.
        method: "REML" or "ML".
        df: "satterthwaite", or under REML "kenward-roger", which adjusts the covariance too.
        profile: Whether to find profile intervals for the variance components.
        weights: Known inverse variances of the errors, as in `lm`.
        weight_type: "precision" for those, or "frequency" for counts of identical rows.
        subset: A condition such as "age >= 18".
        level: The confidence level of the intervals.
    """
    request = Request.of(lmm, locals())
    refuse_sampling(
        request.weight_type, "`lmm`", "Use " + command("lm") + " with " + option("cluster") + "."
    )
    method, df = check_choice("method", method, METHODS), check_choice("df", df, _COVARIANCES)
    if df == "kenward-roger" and method == "ML":
        raise BetahatError("Kenward and Roger's method needs " + option("method", "REML") + ".")
    rows, written = _prepare(request, formula, as_source(data))
    factors = sorted(written, key=lambda each: -len(each.groups) * len(each.names))
    places = [factors.index(factor) for factor in written]
    for factor in written:
        check_counts(factor, int(factor.groups.levels[0].counts.sum()))
    sums, reml = mixed_sums(rows, factors), method == "REML"
    deviance = MixedDeviance.of(sums, factors, reml=reml)
    with deviance.elimination.threads():
        check_identified(factors, deviance)
        optimum = maximize(deviance)
        solution = sums.solution(optimum.evaluation.r)
        sigma = deviance.likelihood.sigma(solution)
        covariance = _COVARIANCES[df](optimum, solution, sigma)
        found = list(random_effects(factors, optimum, sigma))
        effects = tuple(found[place] for place in places)
        ends = (
            profile_intervals(effects, places, optimum, sigma, request.level) if profile else None
        )
    return assemble(
        MixedFit,
        request,
        rows,
        solution,
        sums.counts,
        method=f"linear mixed model ({method})",
        covariance=covariance,
        log_weights=sums.counts.log_weights - optimum.evaluation.eliminated.log_det,
        dependence=_dependence(factors, sums),
        effects=effects,
        joint=tuple(joint_errors(optimum, places, sigma)),
        reml=reml,
        variances=_variances(sums, solution, sigma),
        profiled=ends,
        refitter=Refitter(rows, factors, optimum.evaluation.psi, reml),
        notes=[
            *boundary_notes(factors, optimum, taken_as_known=df == "satterthwaite"),
            *_merged_intercepts(rows.design.formula, written),
        ],
    )


def _prepare(
    request: Request, formula: str | Formula, source: Source
) -> tuple[Rows, list[GroupingFactor]]:
    """The rows in the columns of X, having learned the variables of Z too; and the factors."""
    if not isinstance(formula, Formula):
        formula = request.expanded(formula, source, grouping_columns(formula))
    if not (terms := random_terms(formula)):
        raise BetahatError(
            "The formula has no random term. Name the groups, as in y ~ x + (1 | g), or use "
            + command("lm")
            + "."
        )
    varying = [term for each in terms for term in each.effects.terms]
    every = formula._replace(terms=tuple(dict.fromkeys([*formula.terms, *varying])), random=())
    rows = request.rows(every, source, [name for term in terms for name in term.grouping])
    return rows.under(with_formula(rows.design, formula)), grouping_factors(terms, rows)


def _dependence(factors: Sequence[GroupingFactor], sums: MixedSums) -> Dependence:
    """The outermost groups are independent. Where several cross, the two largest are clusters."""
    nested = {
        i if len(overlap.first) == sums.factors[i].groups else j
        for (i, j), overlap in sums.overlaps.items()
        if len(overlap.first) in (sums.factors[i].groups, sums.factors[j].groups)
    }
    outer = (each.groups for place, each in enumerate(factors) if place not in nested)
    columns = tuple(dict.fromkeys(each.finest_column for each in outer))
    if len(columns) == 1:
        return Dependence(group=columns[0], modelled=True)
    return Dependence(clusters=columns[:2], modelled=True)


def _merged_intercepts(formula: Formula, factors: Sequence[GroupingFactor]) -> Iterator[Note]:
    """A note where a factor's levels stand in for a random intercept that was asked for."""
    asked = {frozenset(each.grouping) for each in random_terms(formula) if each.effects.intercept}
    for factor in factors:
        name, lacks = factor.groups.name, not any(t.formula.intercept for t in factor.terms)
        if lacks and frozenset(factor.groups.columns) in asked:
            levels = next(term.terms[0].name for term in factor.terms if term.anchor)
            yield Note(
                "levels_correlated",
                f"The effects of `{name}` on the levels of `{levels}` may be correlated, and "
                "together they include its intercept.",
                f"For independent ones with one variance, write (1 | {name}/{levels}).",
            )


def _variances(sums: MixedSums, solution: Solution, sigma: float) -> tuple[float, float]:
    """The response's variance from the fixed terms and from the errors, over the weighted rows."""
    n, slopes = sums.counts.used, np.append(solution.theta[:-1], 0)
    fitted, total = sums.ordinary.factor.r @ slopes, sums.totals @ slopes
    fixed = max(float(fitted @ fitted - total**2 / sums.weight), 0.0) / sums.weight * n / (n - 1)
    return fixed, sigma**2 * n / sums.weight

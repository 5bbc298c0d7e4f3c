"""Instrumental variables, by two-stage least squares."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from betahat.arrays import Array
from betahat.data.opening import Data, as_source
from betahat.data.source import as_names
from betahat.errors import check_fraction
from betahat.formula.design import Design
from betahat.formula.terms import Formula, term_name
from betahat.linalg.factor import refactor
from betahat.linalg.solution import Solution
from betahat.model.covariances.sandwich import Errors
from betahat.model.fit import Recipe
from betahat.model.instrumental.diagnostics import diagnose
from betahat.model.instrumental.fit import IVFit
from betahat.model.instrumental.joint import Joint
from betahat.model.instrumental.notes import remarks, weakness
from betahat.model.instrumental.stages import Stages, second_covariance, second_stage
from betahat.model.instrumental.terms import columns_in, listed_terms, overlooked, sort_terms
from betahat.model.least_squares import constant_direction, least_squares
from betahat.model.lm import with_caveats
from betahat.model.notes import with_warnings
from betahat.model.prepare import expand_on, prepare


def iv(
    formula: str | Formula,
    data: Data,
    *,
    endogenous: str | Sequence[str],
    instruments: str | Sequence[str],
    weights: str | None = None,
    subset: str | None = None,
    cov: str | None = None,
    cluster: str | list[str] | None = None,
    lags: int | None = None,
    time: str | None = None,
    level: float = 0.95,
) -> IVFit:
    """Fit a linear model some of whose terms are correlated with its errors, as AER's `ivreg`.

    With Z the instruments and the other terms, and X̂ the projection of X on Z, β̂ = (X̂ᵀX̂)⁻¹X̂ᵀy.

    Args:
        formula: The model itself, such as "log(packs) ~ log(price) + log(income)".
        data: A file, a table, or a dict of columns. A row with a missing value is dropped.
        endogenous: The terms of the formula that need instruments, interactions included.
        instruments: Terms outside the formula that move those, and reach y in no other way.
        weights: A column or an expression. Weights are inverse variances.
        subset: A condition such as "age >= 18".
        cov: The covariance, as in `lm`. The first-stage and Wu–Hausman tests use it too.
        cluster: One or two columns within whose groups the errors may be correlated.
        lags: For "HAC", how many lags.
        time: For "HAC", the column that orders the rows.
        level: The confidence level of the table's intervals and of the Anderson–Rubin set.
    """
    options: dict[str, Any] = {"endogenous": as_names(endogenous), "weights": weights}
    options |= {"instruments": as_names(instruments), "subset": subset, "cov": cov}
    recipe = Recipe(iv, options | {"cluster": cluster, "lags": lags, "time": time, "level": level})
    errors, level = Errors.of(cov, cluster, lags, time), check_fraction("level", level)
    source = as_source(data)
    errors.check_source(source)
    inner = listed_terms("endogenous", endogenous, source)
    outer = listed_terms("instruments", instruments, source)
    if not isinstance(formula, Formula):
        aside = [name for term in outer for name in columns_in(term)]
        aside += filter(source.find, [*errors.clusters, *as_names(weights)])
        formula = expand_on(formula, source, aside)
    roles = sort_terms(formula, inner, outer)
    every = formula._replace(terms=(*formula.terms, *roles.excluded))
    rows = prepare(
        every, source, weights=weights, subset=subset, groups=errors.clusters, extra=errors.extra
    )
    x = _design(formula, rows.design)
    z = _design(formula._replace(terms=tuple(sorted(roles.of_z, key=len))), rows.design)
    joint = Joint(rows, x, z)
    whole, census = least_squares(joint.whole())
    ordinary = refactor(whole.factor.r[:, joint.of_x], joint.rows.shift)
    stages = Stages(joint, whole.factor, census.used, errors, ordinary.independent[:-1])
    solution, residual = second_stage(stages, ordinary)
    covariance, notes = second_covariance(stages, solution)
    constant, tss = _constant_and_tss(stages, solution)
    fit = IVFit(
        x,
        solution,
        covariance,
        census.used,
        constant,
        "two-stage least squares",
        rows.framing.weights,
        census.log_weights,
        level,
        rows=joint.rows,
        recipe=recipe,
        subset=subset,
        endogenous=tuple(map(term_name, roles.endogenous)),
        instruments=tuple(map(term_name, roles.excluded)),
        diagnostics=diagnose(stages, residual),
        tss=tss,
        stages=stages,
    )
    fit = with_caveats(fit, [*census.notes(), *notes, *remarks(fit, stages)])
    return with_warnings(fit, [*weakness(fit, stages), *overlooked(roles)])


def _design(formula: Formula, whole: Design) -> Design:
    """That of some of the terms, with what the `whole` has learned."""
    codes = {variable.code for variable in formula.variables}
    levels = {code: levels for code, levels in whole.levels.items() if code in codes}
    return Design(formula, whole.kinds, whole.learned, levels)


def _constant_and_tss(stages: Stages, solution: Solution) -> tuple[Array | None, float]:
    """The constant's direction in the basis, and y's sum of squares beside it."""
    y, constant = stages.factor.r[:, -1], constant_direction(stages.joint.rows, solution)
    if constant is not None:
        ones = stages.x @ (solution.basis @ constant)[:-1]
        y = y - ones * (ones @ y) / (ones @ ones)
    return constant, float(y @ y)

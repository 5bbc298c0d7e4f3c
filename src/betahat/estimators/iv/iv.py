"""Instrumental variables, by two-stage least squares."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

from betahat.arrays import Array
from betahat.data.changes import in_one_call
from betahat.data.opening import Data, as_source
from betahat.data.source import Source, as_names
from betahat.design.demeaning import within_least_squares
from betahat.design.least_squares import constant_direction
from betahat.design.prepare import expand_on
from betahat.design.singletons import informative
from betahat.estimators.assembly import assemble
from betahat.estimators.iv.columns import JointColumns
from betahat.estimators.iv.diagnostics import diagnose
from betahat.estimators.iv.fit import IVFit
from betahat.estimators.iv.stages import Stages, second_covariance, second_stage
from betahat.estimators.iv.terms import Roles, columns_in, listed_terms, overlooked, sort_terms
from betahat.fit.request import Request
from betahat.formula.design import Design
from betahat.formula.lags import lags_in
from betahat.formula.terms import Formula, term_name
from betahat.linalg.factor import refactor
from betahat.linalg.solution import Solution


@in_one_call
def iv(
    formula: str | Formula,
    data: Data,
    *,
    endogenous: str | Sequence[str],
    instruments: str | Sequence[str],
    weights: str | None = None,
    weight_type: str = "precision",
    subset: str | None = None,
    cov: str | None = None,
    cluster: str | list[str] | None = None,
    lags: int | None = None,
    group: str | None = None,
    time: str | None = None,
    level: float = 0.95,
) -> IVFit:
    """Fit a linear model some of whose terms are correlated with its errors, as AER's `ivreg`.

    With Z the instruments and the other terms, and X̂ the projection of X on Z, β̂ = (X̂ᵀX̂)⁻¹X̂ᵀy.

    Args:
        formula: The model itself, such as "log(packs) ~ log(price) + log(income)". Fixed
            effects after a bar are absorbed, as in `lm`.
        data: A file, a table, or a dict of columns. A row with a missing value is dropped.
        endogenous: The terms of the formula that need instruments, interactions included.
        instruments: Terms outside the formula that move those, and reach y in no other way.
        weights: A column or an expression.
        weight_type: "precision", "frequency" or "sampling", as in `lm`.
        subset: A condition such as "age >= 18".
        cov: The covariance, as in `lm`. The first-stage and Wu–Hausman tests use it too.
        cluster: One or two columns within whose groups the errors may be correlated.
        lags: For "HAC" or "DK", how many lags.
        group: The column that names each series of a panel, as in `lm`.
        time: The column of times, for lags and for HAC or DK errors.
        level: The confidence level of the table's intervals and of the Anderson–Rubin set.
    """
    endogenous, instruments = as_names(endogenous), as_names(instruments)
    request = Request.of(iv, locals())
    errors = request.errors
    source = as_source(data)
    errors.check_source(source)
    inner = listed_terms("endogenous", endogenous, source)
    outer = listed_terms("instruments", instruments, source)
    if not isinstance(formula, Formula):
        aside = [name for term in outer for name in columns_in(term)]
        aside += filter(source.find, [*errors.groups, *as_names(weights)])
        formula = expand_on(formula, source, aside)
        if not lags_in([*filter(None, [formula.response]), *formula.variables, *chain(*outer)]):
            errors.check_time_is_used()
    return _fit(request, formula, source, sort_terms(formula, inner, outer))


def _fit(request: Request, formula: Formula, source: Source, roles: Roles) -> IVFit:
    every = formula._replace(terms=(*formula.terms, *roles.excluded))
    rows, effects, dropped = informative(request.rows(every, source, absorbs=True).counted())
    x = _design(formula, rows.design)
    z = _design(formula._replace(terms=tuple(sorted(roles.of_z, key=len))), rows.design)
    joint = JointColumns(rows, x, z)
    whole, row_counts = within_least_squares(joint.absorbing(effects))
    ordinary = refactor(whole.factor.r[:, joint.of_x], joint.rows.shift)
    kept = ordinary.independent[:-1]
    stages = Stages(joint, whole.factor, row_counts.used, request.errors, kept)
    solution, residual = second_stage(stages, ordinary)
    covariance, notes = second_covariance(stages, solution)
    stages = stages.under(covariance)
    constant, tss = _constant_and_tss(stages, solution)
    return assemble(
        IVFit,
        request,
        joint.rows,
        solution,
        row_counts,
        method="two-stage least squares",
        covariance=covariance,
        constant=constant,
        endogenous=tuple(map(term_name, roles.endogenous)),
        instruments=tuple(map(term_name, roles.excluded)),
        diagnostics=diagnose(stages, residual),
        tss=tss,
        stages=stages,
        notes=[*dropped, *notes],
        warnings=overlooked(roles),
    )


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

"""What a fit's reader should be told. A clean fit has no notes."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from betahat.errors import warn
from betahat.formula import functions
from betahat.formula.syntax import Node
from betahat.linalg.collinearity import variance_inflation
from betahat.wording import counted, listing, number

if TYPE_CHECKING:
    from betahat.model.fit import Fit

F = TypeVar("F", bound="Fit")

SEARCHED = (
    "A search chose these terms on these same rows, so the p-values overstate the evidence and "
    "the intervals are too narrow. For ones that hold, search with split=0.5."
)

_MOST_EXPLAINED = 3
_MOST_TESTED = 12
_HIGH_INFLATION = 5.0


def with_warnings(fit: F, warnings: list[str]) -> F:
    """Give a new fit's further warnings, and put them first among its notes."""
    for warning in warnings:
        warn(warning)
    return replace(fit, caveats=(*warnings, *fit.caveats)) if warnings else fit


def degeneracies(fit: Fit) -> list[str]:
    """What changes the meaning of the estimates. These are warnings as well as notes."""
    notes = []
    if fit.rank < len(fit.design.names):
        notes.append(_aliasing(fit))
    if not fit.df_resid:
        notes.append(
            f"With {counted(fit.n, 'row')} and as many coefficients, nothing is left to estimate "
            "the error from: there are no tests or intervals. Use more rows or fewer terms."
        )
    elif fit.constant_response:
        notes.append(f"`{fit.design.response}` never varies, so there is nothing to explain.")
    elif fit.solution.perfect:
        notes.append(
            "The fit is perfect, so the standard errors and p-values reflect only rounding. "
            f"Check whether `{fit.design.response}` was computed from the predictors."
        )
    return notes


def _aliasing(fit: Fit) -> str:
    names, solution, aliased = fit.design.names, fit.solution, fit.aliased
    if len(aliased) > _MOST_EXPLAINED:
        return (
            f"{len(aliased):,} columns have no estimate, because they are empty or follow from "
            f"earlier columns: {listing(aliased, most=6)}."
        )
    sizes = np.linalg.norm(solution.shift.unshifted(solution.factor.r), axis=0)
    parts = np.abs(solution.shift.coefficients(solution.null_space()[0])) * sizes[:, None]
    reasons = []
    for name, part in zip(aliased, parts.T, strict=True):
        sources = [names[k] for k in np.flatnonzero(part > 1e-8 * part.max()) if names[k] != name]
        reason = (
            "is zero in every row"
            if not sources
            else "never varies"
            if sources == ["Intercept"]
            else f"follows exactly from {listing(sources, most=5)}"
        )
        reasons.append(f"`{name}` has no estimate, because it {reason}.")
    return " ".join(reasons)


def puzzles(fit: Fit) -> Iterator[str]:
    """Explanations of what would puzzle or mislead a reader of the summary."""
    if fit.weights and fit.covariance.classical:
        yield (
            "The weights are taken as inverse variances. Survey or propensity weights need robust "
            'errors, such as cov="HC1".'
        )
    if not fit.covariance.classical and fit.df_model and math.isnan(fit.f_test.statistic):
        yield (
            "There is no overall F test, because the covariance of the coefficients is singular: "
            "there are too few clusters, or a coefficient rests on a single row."
        )
    yield from _overlap(fit)
    yield from _main_effects(fit)


def _overlap(fit: Fit) -> Iterator[str]:
    """The terms matter together, and yet none does alone."""
    alpha, terms = 1 - fit.level, fit.design.terms
    slopes = fit.table["p_value"].to_numpy()[int(fit.design.formula.intercept) :]
    if len(terms) < 2 or (slopes < alpha).any() or not fit.f_test.p_value < alpha:
        return
    inflation = variance_inflation(fit.solution, fit.constant, (term.columns for term in terms))
    each = inflation ** (1 / np.array([len(term.columns) for term in terms]))
    order = np.argsort(-each)[: max(2, np.count_nonzero(each > _HIGH_INFLATION))]
    worst = [terms[place] for place in order]
    note = (
        "The terms matter together, though no single one stands out: "
        f"{listing(term.name for term in worst)} overlap (the largest variance inflation is "
        f"{number(each.max(), 3)}), so the data cannot say which of them matters."
    )
    if len(worst) <= _MOST_TESTED and not fit.aliased:
        codes = (":".join(variable.code for variable in term.variables) for term in worst)
        constraints = ", ".join(json.dumps(f"{code} = 0", ensure_ascii=False) for code in codes)
        note += f" Test them jointly with hypothesis(fit, {constraints})."
    yield note


def _main_effects(fit: Fit) -> Iterator[str]:
    """Under an interaction, a main effect holds where its partners are at zero."""
    terms = fit.design.formula.terms
    partners: dict[Node, dict[Node, None]] = {term[0]: {} for term in terms if len(term) == 1}
    for term in terms:
        for variable in filter(partners.__contains__, term):
            partners[variable] |= dict.fromkeys(other for other in term if other != variable)
    clauses = [
        f"`{variable.label}` applies where "
        + listing((_origin(fit, other) for other in others), quote="", most=4)
        for variable, others in partners.items()
        if others
    ]
    if clauses:
        shown = "; ".join(clauses[:4]) + ("; and so on" if len(clauses) > 4 else "")
        yield (
            f"Under an interaction a main effect is not an overall effect: {shown}. "
            "For other values use `slopes` or `contrasts`."
        )


def _origin(fit: Fit, variable: Node) -> str:
    if variable.code in fit.design.levels:
        return f"`{variable.label}` is {fit.design.levels[variable.code].labels[0]}"
    if variable.is_call("center", "scale"):
        return f"`{functions.arguments(variable)['x'].label}` is at its mean"
    return f"`{variable.label}` is 0"

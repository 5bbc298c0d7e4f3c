"""What a fit's reader should be told. A clean fit has no notes."""

from __future__ import annotations

import json
import math
import shlex
from collections.abc import Iterator

import numpy as np

from betahat.design.frame import RowCounts
from betahat.design.weights import PRECISION
from betahat.fit.aliasing import aliasing_notes
from betahat.fit.estimates import Estimates
from betahat.formula import functions
from betahat.formula.syntax import Node
from betahat.linalg.collinearity import variance_inflation
from betahat.notes import Advice, Note, command, option
from betahat.wording import counted, listing, number

SEARCHED = Note(
    "searched",
    "A search chose these terms on these same rows, so the p-values overstate the evidence and "
    "the intervals are too narrow.",
    "For valid ones, search with " + option("split", 0.5) + ".",
)

_OF_PROPORTIONS = ("logit", "probit", "cloglog")
_MOST_TESTED = 12
_HIGH_INFLATION = 5.0


def degeneracies(fit: Estimates) -> Iterator[Note]:
    """What changes the meaning of the estimates. These are warnings as well as notes."""
    response = fit.design.response
    if fit.rank < len(fit.design.names) and fit.aliased:
        yield from aliasing_notes(fit.design, fit.solution, fit.aliased)
    if not fit.covariance.df:
        yield Note(
            "saturated",
            f"With {counted(fit.n, 'row')} and as many coefficients, nothing is left to estimate "
            "the error from: there are no tests or intervals.",
            "Use more rows or fewer terms.",
        )
    elif fit.constant_response:
        apart = " apart from the absorbed effects" * bool(fit.absorbed)
        text = f"`{response}` never varies{apart}, so there is nothing to explain."
        yield Note("constant_response", text)
    elif fit.perfect:
        yield Note(
            "perfect_fit",
            "The fit is perfect, so the standard errors and p-values reflect only rounding.",
            f"Check whether `{response}` was computed from the predictors.",
        )


def _has_precision_weights(fit: Estimates) -> bool:
    return bool(fit.weights) and fit.weight_type is PRECISION and not fit.distribution


def _as_sampling(fit: Estimates) -> str:
    other = "" if fit.takes_sampling_weights else command("lm") + " with "
    return other + option("weight_type", "sampling")


def weight_notes(fit: Estimates, counts: RowCounts) -> Iterator[Note]:
    """A note if weights that are taken as precisions look like counts or survey weights."""
    if not fit.weights or fit.weight_type is not PRECISION or counts.weight == counts.used:
        return
    computed = counts.fractional and fit.weights.form != "name"
    if counts.light or computed or fit.link.function in _OF_PROPORTIONS:  # the last count trials
        return
    sampling = "if they are survey weights, use " + _as_sampling(fit) + "."
    found, remedy = "all 1 or more", "Keep that if they are inverse variances; " + sampling
    if not counts.fractional:
        counting = "If they count identical rows, use " + option("weight_type", "frequency")
        found, remedy = "whole numbers", counting + "; " + sampling
    text = f"The weights `{fit.weights.label}` are {found}, and are taken as inverse variances."
    yield Note("precision_weights", text, remedy)


def reading_aids(fit: Estimates) -> Iterator[Note]:
    """Explanations of what would puzzle or mislead a reader of the summary."""
    told = any(note.code == "precision_weights" for note in fit.caveats)
    if _has_precision_weights(fit) and fit.covariance.classical and not told:
        yield Note(
            "precision_weights",
            "The weights are taken as inverse variances.",
            "For survey or propensity weights, use " + _as_sampling(fit) + ".",
        )
    robust = not (fit.covariance.classical or fit.infinite)
    if robust and fit.df_model and math.isnan(fit.f_test.statistic):
        yield Note(
            "no_overall_test",
            "There is no overall F test, because the covariance of the coefficients is singular: "
            "there are too few clusters, or a coefficient rests on a single row.",
        )
    yield from _overlap(fit)
    yield from _main_effects(fit)


def _overlap(fit: Estimates) -> Iterator[Note]:
    """The terms matter together, and yet none does alone."""
    alpha, terms = 1 - fit.level, fit.design.terms
    slopes = fit.table["p_value"].to_numpy()[fit.design.formula.intercept - fit.listed.start :]
    if (
        len(terms) < 2
        or (slopes < alpha).any()
        or np.isnan(slopes).any()
        or not fit.f_test.p_value < alpha
    ):
        return
    inflation = variance_inflation(fit.solution, fit.constant, (term.columns for term in terms))
    each = inflation ** (1 / np.array([len(term.columns) for term in terms]))
    order = np.argsort(-each)[: max(2, np.count_nonzero(each > _HIGH_INFLATION))]
    worst = [terms[place] for place in order]
    note = (
        "The terms matter together, though no single one stands out: "
        f"{listing(term.name for term in worst)} are collinear (the largest variance inflation is "
        f"{number(each.max(), 3)}), so the data cannot say which of them matters."
    )
    remedy = ""
    if len(worst) <= _MOST_TESTED and not fit.aliased:
        tested = [":".join(node.code for node in term.variables) + " = 0" for term in worst]
        call = Advice(
            f"hypothesis(fit, {json.dumps(tested, ensure_ascii=False)[1:-1]})",
            f"betahat test DATA FORMULA {shlex.join(tested)}",
        )
        remedy = "Test them jointly with " + call + "."
    yield Note("overlap", note, remedy)


def _main_effects(fit: Estimates) -> Iterator[Note]:
    """Under an interaction, a main effect holds where its partners are at zero."""
    terms = fit.design.formula.terms
    mains = [term for term in fit.design.terms if len(term.variables) == 1]
    if fit.absorbed:  # whose effects often take the place of main effects
        mains = [term for term in mains if fit.solution.kept[term.columns].any()]
    partners: dict[Node, dict[Node, None]] = {term.variables[0]: {} for term in mains}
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
        means = Advice("`slopes` or `contrasts`", "`betahat means` with --slope or --contrasts")
        yield Note(
            "main_effects",
            f"Under an interaction a main effect is not an overall effect: {shown}.",
            "For other values use " + means + ".",
        )


def _origin(fit: Estimates, variable: Node) -> str:
    if variable.code in fit.design.levels:
        return f"`{variable.label}` is {fit.design.levels[variable.code].labels[0]}"
    if variable.is_call("center", "scale"):
        return f"`{functions.arguments(variable)['x'].label}` is at its mean"
    return f"`{variable.label}` is 0"

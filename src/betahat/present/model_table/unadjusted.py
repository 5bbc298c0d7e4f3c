"""The unadjusted column of a table: each predictor in a model of its own."""

from __future__ import annotations

from collections.abc import Sequence

from betahat.errors import BetahatError, without_warnings
from betahat.fit.fit import Fit
from betahat.inference.marginal.axes import Predictors
from betahat.notes import Note
from betahat.present.model_table.coefficients import CoefficientRows, MatchedRow

UNADJUSTED = "Unadjusted"


def one_predictor_fits(fit: Fit) -> list[Fit]:
    """A fit of each predictor's own terms, with the same offsets, groups, weights and errors.

    Each uses every row that has its own variables.
    """
    fit.require_rows("An unadjusted column")
    if fit.endogenous:
        raise BetahatError("An instrumented fit has no unadjusted column. Fit each with `lm`.")
    known = Predictors(fit)
    terms = {
        ":".join(node.code for node in term): {name for node in term for name in known.of(node)}
        for term in fit.design.formula.terms
    }
    fits = []
    for own in dict.fromkeys(frozenset(names) for names in terms.values() if len(names) == 1):
        dropped = "".join(f" - {code}" for code, names in terms.items() if names != own)
        with without_warnings():
            fits.append(fit.update(f". ~ .{dropped}"))
    return fits


def merged(
    rows: Sequence[MatchedRow], singles: Sequence[Fit], level: float, exponentiate: bool
) -> list[MatchedRow]:
    """The rows, each led by its coefficient in the one of `singles` that has it."""
    alone = {
        row.name: next(filter(None, row.coefficients))
        for row in CoefficientRows(singles, level, (), None, exponentiate).rows
        if row.name != "Intercept"
    }
    return [row._replace(coefficients=[alone.get(row.name), *row.coefficients]) for row in rows]


def unadjusted_note(singles: Sequence[Fit]) -> Note:
    least, most = (f"{pick(fit.n for fit in singles):,}" for pick in (min, max))
    count = least if least == most else f"{least} to {most}"
    text = f"{UNADJUSTED}: each predictor in a model of its own, on {count} rows."
    return Note("unadjusted", text)

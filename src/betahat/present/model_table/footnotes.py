"""What a reader needs to know in order to compare the columns of a table of models."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterator, Sequence

from betahat.design.binomial import event_label
from betahat.fit.fit import Fit
from betahat.fit.likelihood import comparable
from betahat.notes import Note
from betahat.present.model_table.coefficients import CoefficientRows
from betahat.present.model_table.foot import MOST_UNLISTED
from betahat.wording import listing

# Notes on coefficients that have no finite value, which matter only if one of those is shown.
_ON_LACKING = ("aliased", "constant_within_factor", "absorbed_term", "separation")


def ratio_note(fits: Sequence[Fit]) -> Note:
    kinds = dict.fromkeys(f"{fit.ratio_name or 'exponentiated coefficient'}s" for fit in fits)
    return Note("ratios", f"The estimates are {listing(kinds, quote='', last='or')}.")


def hidden_notes(matched: CoefficientRows) -> Iterator[Note]:
    """The terms that are not shown, if they are too many for a row each."""
    if len(matched.hidden) > MOST_UNLISTED:
        hidden = listing(term.name for term in matched.hidden)
        yield Note("not_shown", f"Included in one or more of the fits, but not shown: {hidden}.")


def fit_notes(
    fits: Sequence[Fit],
    headings: Sequence[str],
    statistics: Collection[str],
    matched: CoefficientRows,
) -> Iterator[Note]:
    """Each fit's notes, given once for all the fits that share one, and what does not compare."""
    with_r2 = "r2" in statistics or "adj_r2" in statistics
    said: dict[Note, list[str]] = {}
    for place, (fit, heading) in enumerate(zip(fits, headings, strict=True)):
        shown = filter(None, (row.coefficients[place] for row in matched.rows))
        lacking = any(each.lacking for each in shown)
        for note in _remarks(fit, matched.shown_variables(place), with_r2):
            if lacking or note.code not in _ON_LACKING:
                said.setdefault(note, []).append(heading)
    for note, which in said.items():
        lead = "" if len(which) == len(fits) else f"{listing(which, quote='')} – "
        yield Note(note.code, lead + note.text, note.remedy)
    if len({fit.n for fit in fits}) > 1:
        yield Note(
            "different_rows", "The fits use different rows, which may itself move the estimates."
        )
    likelihoods = [fit.likelihood for fit in fits if fit.likelihood]
    if {"loglik", "aic", "bic"} & set(statistics) and likelihoods and not comparable(likelihoods):
        restricted = any(each.restricted_to is not None for each in likelihoods)
        across = "rows, responses or REML formulas" if restricted else "different rows or responses"
        yield Note("not_comparable", f"Likelihoods, AIC and BIC do not compare across {across}.")


def _remarks(fit: Fit, variables: Container[str], with_r2: bool) -> Iterator[Note]:
    design = fit.design
    references = {
        f"`{node.label}` = {design.levels[node.code].labels[0]}": None
        for term in design.terms
        for node, skip in zip(term.variables, term.skips, strict=True)
        if skip and node.label in variables
    }
    if (label := event_label(design)) is not None:
        yield Note("event", f"The event is `{design.response}` = {label}.")
    if references:
        yield Note("reference_levels", f"Levels are compared with {listing(references, quote='')}.")
    if not fit.covariance.classical:
        yield Note("covariance", f"Standard errors: {fit.covariance.description}.")
    if with_r2 and fit.least_squares and fit.least_squares.whitened:
        yield Note("whitened_r2", "R² is measured after allowing for the errors' structure.")
    if with_r2 and fit.multilevel:
        yield Note("marginal_r2", "R² is that of the fixed terms alone (marginal).")
    if with_r2 and "r2" in fit.statistics and fit.constant is None:
        yield Note("uncentred_r2", "R² is measured from zero, as there is no intercept.")
    reading = fit.rows.source.notes if fit.rows else ()
    yield from (caveat for caveat in fit.caveats if caveat not in reading)

"""The test of a model against a larger one that contains it."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from betahat.errors import BetahatError, without_warnings
from betahat.fit.capabilities import require
from betahat.fit.fit import Fit, check_fit
from betahat.fit.likelihood import nested_errors, same_restriction
from betahat.formula.syntax import Node
from betahat.inference import wald
from betahat.inference.deviance import by_deviance
from betahat.inference.names import Names
from betahat.inference.nesting import DifferentRowsError, embedding, on_common_rows
from betahat.notes import Note, command, option
from betahat.results import Test, f_test
from betahat.wording import counted

# How far two sums of squares may differ when they come from rounded printouts.
_PRINTED = 0.02


def compare(reduced: Fit, full: Fit, *, common_rows: bool = False) -> Test:
    """Test whether the `full` model fits better than a `reduced` one nested in it.

    F = [(RSS₀ − RSS₁)/(k₁ − k₀)] / [RSS₁/(n − k₁)], as R's `anova` of two fits. Under another
    covariance, or with instruments, it is the Wald F under the full fit's covariance. Fits that
    estimate their errors' structure get a likelihood-ratio test, by ML if their columns differ.

    Nesting is a matter of spans, not names: `y ~ I(x + z)` is nested in `y ~ x + z`.

    Args:
        reduced: The smaller model. The two may be given in either order.
        full: The larger one.
        common_rows: If the fits use different rows of a table, refit both to those they share.
    """
    check_fit(reduced, "compare")
    check_fit(full, "compare")
    if _size(reduced, full) > _size(full, reduced):
        reduced, full = full, reduced
    if bool(reduced.endogenous) != bool(full.endogenous):
        raise BetahatError(
            "Only one of the fits has instruments. Fit both with `iv`, or see the Wu-Hausman test "
            "in its `diagnostics`."
        )
    try:
        return _compare(reduced, full)
    except DifferentRowsError as error:
        if not common_rows:
            raise BetahatError(
                f"The fits use different rows: {error}. Missing values are the usual cause. Pass "
                + option("common_rows", True)
                + " to refit both to the rows they share."
            ) from None
    refitted = on_common_rows(reduced, full), on_common_rows(full, reduced)
    shared = counted(refitted[1].n, "row")
    note = Note("common_rows", f"Both models were refitted to the {shared} that they share.")
    try:
        test = _compare(*refitted)
    except DifferentRowsError as error:
        raise BetahatError(
            f"The fits come from different tables ({error}). Fit both to the same one."
        ) from None
    return replace(test, notes=(note, *test.notes))


def _size(fit: Fit, other: Fit) -> int:
    return (
        fit.likelihood.parameters if fit.likelihood and other.likelihood else fit.n - fit.df_resid
    )


def _compare(reduced: Fit, full: Fit) -> Test:
    if reduced.n != full.n:
        raise DifferentRowsError(f"{reduced.n:,} in one and {full.n:,} in the other")
    if _spans(reduced) != _spans(full):
        test = _of_effects(reduced, full)
    elif reduced.rows and full.rows:
        test = _of_columns(reduced, full)
    else:
        test = _without_rows(reduced, full)
    return replace(test, notes=(*wald.caveats(full), *test.notes))


def _of_columns(reduced: Fit, full: Fit) -> Test:
    """By the deviance or the likelihood where the fits need that, and otherwise by Wald's test."""
    columns = full.solution.coordinates @ embedding(reduced, full)
    _check_families(reduced, full)
    spanned = columns[:, :-1][:, reduced.solution.kept]
    directions = np.linalg.qr(spanned, mode="complete")[0].T[reduced.rank :]
    departure = wald.Departure(directions, directions @ columns[:, -1])
    if by_deviance(full):
        return _by_deviance(reduced, full, departure)
    if not full.deviance_tests and _needs_likelihood(reduced, full):
        return _likelihood_ratio(reduced, full)
    if extra := [name for name in full.infinite if name not in reduced.infinite]:
        raise wald.not_estimable(full, extra[0])
    _check_larger(full.rank - reduced.rank)
    return _f_test(reduced, full, *wald.wald(full.covariance, departure))


def _spans(fit: Fit) -> set[tuple[frozenset[str], Node | None]]:
    """The absorbed intercepts and slopes, each with the columns by whose levels it varies."""
    effects = fit.design.formula.absorbed
    return {(frozenset(each.columns), node) for each in effects for node in (None, *each.slopes)}


def _of_effects(reduced: Fit, full: Fit) -> Test:
    """Absorbed effects have no covariance, so they are tested by the rise in RSS or deviance."""
    for columns, slope in _spans(reduced):
        if not any(columns <= others and slope == node for others, node in _spans(full)):
            raise BetahatError(
                f"The fits are not nested: `{full.formula}` does not absorb every effect that "
                f"`{reduced.formula}` does. Add the rest to it, or compare them with "
                + command("rank")
                + "."
            )
    embedding(reduced, full)
    _check_families(reduced, full)
    _check_larger(df := reduced.df_resid - full.df_resid)
    ours, theirs = reduced.least_squares, full.least_squares
    if not (ours and theirs and full.covariance.classical and not ours.whitened):
        raise BetahatError(
            "The fits absorb different effects, which can be tested only by least squares with the "
            "classical covariance. Fit both in that way, or write the extra effects as factors."
        )
    statistic = max(ours.rss - theirs.rss, 0) / df / theirs.sigma**2
    title = _title("Nested models", reduced, full)
    return f_test(title, statistic, df, full.df_resid)


def _check_families(*fits: Fit) -> None:
    families = [fit.deviance_tests.family if fit.deviance_tests else None for fit in fits]
    if families[0] != families[1] or fits[0].link.of_left_side != fits[1].link.of_left_side:
        raise BetahatError(
            f"The fits are not nested: one is by {fits[0].method} and the other by "
            f"{fits[1].method}. Give both the same family and link, or compare them with "
            + command("rank")
            + "."
        )


def _by_deviance(reduced: Fit, full: Fit, departure: wald.Departure) -> Test:
    """As R's `anova` of two GLMs: chi-squared, or F where the dispersion is estimated."""
    ours, theirs = (require(fit.deviance_tests, "`compare`") for fit in (reduced, full))
    _check_larger(df := int(theirs.free.sum() - ours.free.sum()))
    rise = ours.value - theirs.value
    if full.likelihood and not full.likelihood.maximised:  # both must bear the larger's penalty
        constraints = departure.directions @ full.solution.coordinates
        constraints[:, -1] -= departure.gaps
        rise = require(theirs.rise, "`compare`")(full.solution.shift.unshifted(constraints))
    elif full.likelihood and reduced.likelihood and math.isinf(theirs.df):
        return _likelihood_ratio(reduced, full)  # each may have its own θ
    title = _title("Likelihood-ratio test", reduced, full)
    return f_test(title, max(rise, 0.0) / df / theirs.dispersion, df, theirs.df)


def _check_larger(df: int) -> None:
    if df <= 0:
        raise BetahatError("The two fits are the same model. Add a term to one of them.")


def _f_test(reduced: Fit, full: Fit, statistic: float, df_denom: float, *notes: Note) -> Test:
    if reduced.covariance.name != full.covariance.name:
        text = f"The test uses the larger fit's covariance, {full.covariance.name}."
        notes = (*notes, Note("covariance_used", text))
    title = _title("Nested models", reduced, full) + wald.under(full.covariance)
    return f_test(title, statistic, full.rank - reduced.rank, df_denom, notes=notes)


def _title(heading: str, reduced: Fit, full: Fit) -> str:
    lines = [f"{heading}, on {counted(full.n, 'row')}"]
    for name, fit in (("Reduced", reduced), ("Full", full)):
        structure = fit.likelihood.structure if fit.likelihood else {}
        parts = [f"{key} {value}" for key, value in structure.items()]
        lines.append(f"{name}: {fit.formula}" + (f" ({', '.join(parts)})" if parts else ""))
    return "\n".join(lines)


def _needs_likelihood(reduced: Fit, full: Fit) -> bool:
    """Check that the models of the errors are nested, and say whether an F test will not do."""
    ours, theirs = reduced.likelihood, full.likelihood
    if not (ours and theirs):
        return False
    if not nested_errors(ours, theirs):
        raise BetahatError(
            "The fits are not nested: their errors have different structures. Give the larger "
            "model every part of the smaller one's, or compare them with " + command("rank") + "."
        )
    if theirs.maximised:
        return bool(theirs.structure)
    if ours.structure != theirs.structure:
        raise BetahatError(
            "The larger model is fitted by reweighting, which has no likelihood-ratio test. "
            "Give both fits the same structure."
        )
    return False


def _likelihood_ratio(reduced: Fit, full: Fit) -> Test:
    """As nlme's `anova`. Restricted likelihoods compare only if the columns are the same."""
    ours, theirs = (require(fit.likelihood, "`compare`") for fit in (reduced, full))
    notes = []
    if not same_restriction([ours, theirs]):
        with without_warnings():
            reduced = ours.by_ml() if ours.by_ml else reduced
            full = theirs.by_ml() if theirs.by_ml else full
        ours, theirs = (require(fit.likelihood, "`compare`") for fit in (reduced, full))
        text = "Both were refitted by ML, as their REML likelihoods are not comparable."
        notes.append(Note("refitted_by_ml", text))
    _check_larger(df := theirs.parameters - ours.parameters)
    statistic = max(2 * (theirs.loglik - ours.loglik), 0.0)
    method = "ML" if theirs.restricted_to is None else "REML"
    title = _title(f"Likelihood-ratio test ({method})", reduced, full)
    added = (kind for name, kind in theirs.structure.items() if name not in ours.structure)
    if full.multilevel and "random" in added:
        text = "The p-value errs on the large side, because a variance cannot fall below zero."
        notes.append(Note("variance_on_boundary", text))
    return f_test(title, statistic / df, df, math.inf, notes=tuple(notes))


def _without_rows(reduced: Fit, full: Fit) -> Test:
    """Saved fits and printouts: nested by name, and on the same rows if their sums agree."""
    names = Names(full.design)
    shared = [names.places(name) for name in reduced.design.names if name not in reduced.aliased]
    ours, theirs = reduced.least_squares, full.least_squares
    if None in shared or not (ours and theirs) or ours.whitened or theirs.whitened:
        raise BetahatError(
            "Without the data, only least-squares fits that are nested by name can be compared. "
            "Fit both to the data again, or test the extra terms with "
            + command("hypothesis")
            + "."
        )
    if math.isnan(ours.rss + theirs.rss):
        raise BetahatError("Comparing printouts needs each one's `sigma`. Give it to from_summary.")
    _check_larger(df := full.rank - reduced.rank)
    taken = {places[0] for places in shared if places}
    extra = [j for j in np.flatnonzero(full.coefficients.estimable).tolist() if j not in taken]
    text = "Without the data, the rows are taken to be the same because the sums agree."
    notes = [Note("rows_assumed_same", text)]
    if full.factor or df == 1 or not full.covariance.classical:
        tested = full.constrain(wald.unit_rows(full, extra)[:, :-1])
        departure = wald.Departure.of(tested.loadings, tested.estimate)
        statistic, df_denom = wald.wald(full.covariance, departure)
        sums = ours.rss, theirs.rss + float(departure.gaps @ departure.gaps)
    else:
        statistic, df_denom = max(ours.rss - theirs.rss, 0) / df / theirs.sigma**2, full.df_resid
        notes.append(Note("rounded", "F rests on the difference of two rounded sums of squares."))
    if not full.factor:
        sums = ours.rss + ours.explained, theirs.rss + theirs.explained
    tolerance = 1e-6 if reduced.unrounded and full.unrounded else _PRINTED
    if not abs(sums[0] - sums[1]) <= tolerance * sums[1]:
        raise BetahatError(
            "The fits' sums of squares do not show that they share their rows, response and "
            "weights. Fit both to the same data or, for printouts, give each one's `r2`."
        )
    return _f_test(reduced, full, statistic, df_denom, *notes)

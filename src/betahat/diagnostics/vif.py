"""How much the terms' overlap widens their intervals."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from betahat.arrays import Mask
from betahat.diagnostics.calls import reformulating
from betahat.display import Section
from betahat.errors import BetahatError
from betahat.fit.capabilities import require
from betahat.fit.diagnosis import PROBLEM, UNTESTED, Check, Diagnosis
from betahat.fit.fit import Fit, check_fit
from betahat.linalg.collinearity import (
    centred_columns,
    condition_number,
    share_explained,
    variance_inflation,
)
from betahat.notes import Note, command
from betahat.results import Titled
from betahat.wording import listing, number

# A variance inflation of 10, the usual line.
HIGH_WIDENING = 10**0.5
_OVERLAP = Check("collinearity", "Can the predictors be told apart?", "Largest variance inflation")


@dataclass(frozen=True, eq=False, repr=False)
class Inflation(Titled):
    """A row for each term: `term, vif, df, widening`.

    `widening` is vif^(1/(2·df)): how many times wider the term's intervals are than they would be
    if it were unrelated to the others. It compares terms with different numbers of columns.

    Attributes:
        condition_number: That of the centred columns, scaled to one length.
    """

    condition_number: float

    def sections(self) -> Iterator[Section]:
        yield from super().sections()
        yield f"Condition number {number(self.condition_number, 3)}"


def vif(fit: Fit) -> Inflation:
    """Variance inflation factors: 1/(1 − R²) for a column on the others, as `car::vif`.

    A term of several columns gets the generalised factor (Fox and Monette 1992), which does not
    depend on its coding. The factors describe the columns as the fit weighs them, and so are the
    same under every covariance. No rows are needed.
    """
    check_fit(fit, "vif")
    require(fit.unrounded, "`vif`")
    if not fit.design.terms:
        raise BetahatError("The model has no terms that could be collinear. Add predictors.")
    table = _inflation_table(fit)
    condition = condition_number(fit.solution, fit.constant)
    return Inflation("Variance inflation", table, tuple(_notes(fit, table)), condition)


def _inflation_table(fit: Fit) -> pl.DataFrame:
    """The table of `vif`. A term with no estimate has NaN."""
    solution, terms = fit.solution, fit.design.terms
    df = np.array([solution.kept[term.columns].sum() for term in terms], int)
    df -= np.array([term.columns == fit.design.anchor for term in terms], bool)
    factors = variance_inflation(solution, fit.constant, (term.columns for term in terms))
    factors = np.where(df > 0, factors, np.nan)
    names = pl.Series([term.name for term in terms], dtype=pl.String)
    widening = factors ** (0.5 / np.maximum(df, 1))
    return pl.DataFrame({"term": names, "vif": factors, "df": df, "widening": widening})


def _built_in_overlap(fit: Fit) -> Mask:
    """Whether each term shares a column of the data with another, as x and x² or x and x:z do."""
    columns = [
        {name for variable in term.variables for name in variable.columns()}
        for term in fit.design.terms
    ]
    uses = Counter(name for names in columns for name in names)
    return np.array([any(uses[name] > 1 for name in names) for names in columns], bool)


def _redundant_terms(fit: Fit) -> list[str]:
    """Terms whose removal, the most inflated first, leaves no high inflation among the others."""
    centred, kept = centred_columns(fit.solution, fit.constant), fit.solution.kept.copy()
    if fit.design.anchor:
        kept[fit.design.anchor[0]] = False
    columns = centred[:, kept] / np.linalg.norm(centred[:, kept], axis=0)
    cross, places = columns.T @ columns, np.cumsum(kept) - 1
    root = np.linalg.inv(np.linalg.qr(columns, mode="r"))
    inverse, removed = root @ root.T, list[str]()
    free = {
        ":".join(node.code for node in term.variables): places[term.columns][kept[term.columns]]
        for term, built_in in zip(fit.design.terms, _built_in_overlap(fit), strict=True)
        if not built_in and kept[term.columns].any()
    }

    def log_widening(name: str) -> float:
        own = np.ix_(free[name], free[name])
        return round(np.linalg.slogdet(cross[own] @ inverse[own])[1] / (2 * len(free[name])), 9)

    while free:
        worst = max(reversed(free), key=log_widening)
        if removed and log_widening(worst) <= np.log(HIGH_WIDENING):
            break
        own = free.pop(worst)
        inverse = inverse - inverse[:, own] @ np.linalg.solve(
            inverse[np.ix_(own, own)], inverse[own]
        )
        removed.append(worst)
    return removed


def _overlap_note(fit: Fit, names: list[str]) -> Note:
    """What it means that these terms are inflated. It names a factor that is the cause."""
    high = [term for term in fit.design.terms if term.name in names]
    factors = [
        term
        for term in fit.design.terms
        if len(term.columns) > 1 and all(each.code in fit.design.levels for each in term.variables)
    ]
    for factor in factors:
        shares = share_explained(fit.solution, fit.constant, factor.columns)
        within = [
            term.name
            for term in high
            if term is not factor and (shares[term.columns] > 1 - HIGH_WIDENING**-2).all()
        ]
        if within:
            return Note(
                "varies_little_within",
                f"There is little variation in {listing(within, most=5)} within the levels of "
                f"`{factor.name}`. Only that variation is used, so the intervals are wide.",
            )
    test = command("hypothesis")
    return Note(
        "collinear",
        f"The other terms nearly determine {listing(names, most=5)}, which widens those intervals "
        "but does not harm predictions.",
        "Test them jointly with " + test + "." if len(names) > 1 else "",
    )


def _notes(fit: Fit, table: pl.DataFrame) -> Iterator[Note]:
    if fit.aliased:
        yield Note(
            "aliased",
            f"The inflation of {listing(fit.aliased, most=6)} is infinite. These factors are for "
            "the model without the columns that have no estimate.",
        )
    if fit.constant is None:
        text = "There is no intercept, so the columns are not centred on their means."
        yield Note("no_intercept", text)
    if fit.endogenous:
        text = "These are the factors of the second stage, whose columns the instruments predict."
        yield Note("second_stage", text)
    high, built_in = table["widening"].to_numpy() > HIGH_WIDENING, _built_in_overlap(fit)
    if (high & ~built_in).any():
        yield _overlap_note(fit, table["term"].filter(high & ~built_in).to_list())
    if (high & built_in).any():
        yield Note(
            "built_in_overlap",
            f"Powers and interactions are collinear with their own variables, as "
            f"{listing(table['term'].filter(high & built_in), most=5)} may here. That does no "
            "harm to predictions, or to a test of those terms together.",
        )


def collinearity(fit: Fit) -> Diagnosis:
    """The largest inflation for each column, among terms that do not overlap by construction."""
    table = _inflation_table(fit).filter(~_built_in_overlap(fit)).drop_nans()
    if table.is_empty():
        text = "Every term shares a variable with another, so they are collinear by design."
        return Diagnosis(_OVERLAP).ruled(
            UNTESTED, text if fit.design.terms else "There are no terms."
        )
    widening = table["widening"].to_numpy()
    found = Diagnosis(_OVERLAP, float(widening.max() ** 2))
    if widening.max() <= HIGH_WIDENING:
        return found
    note = _overlap_note(fit, table["term"].filter(widening > HIGH_WIDENING).to_list())
    smaller = reformulating(fit, ". ~ . - " + " - ".join(_redundant_terms(fit)))
    keep = "If your question needs them all, keep them. Otherwise use " + smaller + "."
    return found.ruled(PROBLEM, note.text, note.remedy + " " + keep if note.remedy else keep)

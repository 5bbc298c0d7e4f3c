"""Confidence intervals and p-values that hold for a family of coefficients at once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

from betahat.errors import BetahatError, check_choice, check_fraction
from betahat.fit.fit import Fit, check_fit
from betahat.inference import wald
from betahat.inference.multiplicity import adjusted
from betahat.inference.names import Names
from betahat.inference.profile import profiled
from betahat.inference.standardized import standardized
from betahat.notes import Note, option
from betahat.results import Titled
from betahat.wording import counted, percent

_METHODS = {"none": "", "bonferroni": "Bonferroni", "holm": "Holm", "scheffe": "Scheffé"}


@dataclass(frozen=True, eq=False, repr=False)
class Intervals(Titled):
    """An estimate table whose intervals and p-values allow for a family of `size` coefficients."""

    adjust: str
    level: float
    size: int
    exponentiated: bool


def exponentiated(table: pl.DataFrame) -> pl.DataFrame:
    """An estimate table of exp(β), whose standard errors are by the delta method."""
    ratios = pl.col("estimate", "conf_low", "conf_high").exp()
    return table.with_columns(ratios, pl.col("std_error") * pl.col("estimate").exp())


def intervals(
    fit: Fit,
    *,
    terms: str | Sequence[str] | None = None,
    level: float = 0.95,
    adjust: str = "none",
    method: str = "wald",
    exponentiate: bool = False,
    standardize: bool = False,
) -> Intervals:
    """Intervals for m coefficients, one at a time or as a family.

    Args:
        fit: Any fit.
        terms: The coefficients or whole terms; by default all but the intercept.
        level: The chance that an interval covers or, when adjusted, that all of them do.
        adjust: "none"; "bonferroni", t at the level 1 − α/m; "holm", whose p-values step down
            (Holm 1979) and whose intervals are Bonferroni's; or "scheffe", √(m·F) standard
            errors, which covers every combination of the coefficients too.
        method: "wald", or for a generalised linear model "profile", which inverts the
            likelihood-ratio test as R's `confint` does, and gives that test of zero.
        exponentiate: Give exp(β), such as an odds ratio. The test is then against a ratio of 1.
        standardize: Centre the response and the numeric predictors, and measure each in its
            standard deviations. A generalised linear model keeps its link's scale.
    """
    check_fit(fit, "intervals")
    adjust, level = check_choice("adjust", adjust, _METHODS), check_fraction("level", level)
    names = fit.design.names
    slopes = range(int(fit.design.formula.intercept), len(names)) or range(1)
    places = slopes if terms is None else Names(fit.design).select(terms)
    family = wald.subset_of(standardized(fit) if standardize else fit.reported, places)
    table = family.table([names[place] for place in places], level)
    size, notes = int(family.estimable.sum()), list(wald.caveats(fit))
    if size < len(places) and adjust != "none":
        text = "Coefficients with no finite estimate are not counted in the family."
        notes.append(Note("aliased", text))
    title = f"{percent(level)} intervals, each on its own"
    # Under least squares the two methods agree.
    if check_choice("method", method, ("wald", "profile")) == "profile" and not fit.least_squares:
        if adjust != "none" or standardize:
            raise BetahatError(
                "Profile intervals are neither adjusted for a family nor standardised. Leave out "
                + option("standardize" if standardize else "adjust")
                + "."
            )
        table, title = profiled(fit, table, places, level), f"{percent(level)} profile intervals"
    if adjust != "none" and size:
        table = adjusted(table, family.df, adjust, level)
        title = (
            f"Simultaneous {percent(level)} intervals for {counted(size, 'coefficient')} "
            f"({_METHODS[adjust]})"
        )
    if standardize:
        response = "" if fit.link.generalized else f"{fit.design.response} and "
        title += f"\nWith {response}numeric predictors in their standard deviations in these data"
    if adjust == "holm" and size > 1:
        text = "Holm's method adjusts only p-values, so the intervals are Bonferroni's."
        notes.append(Note("holm_intervals", text))
    if exponentiate:
        table = exponentiated(table)
        title += (
            f"\nEach estimate is exponentiated{f': {fit.ratio_name}s' if fit.ratio_name else ''}"
        )
    title += wald.under(fit.covariance)
    return Intervals(title, table, tuple(notes), adjust, level, size, bool(exponentiate))

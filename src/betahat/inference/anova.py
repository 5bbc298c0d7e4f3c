"""Analysis of variance, read off the factor with no pass over the rows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl

from betahat.covariance.covariance import Covariance
from betahat.display import Section
from betahat.errors import BetahatError, check_choice
from betahat.fit.capabilities import require
from betahat.fit.combination import Combinations
from betahat.fit.fit import Fit, check_fit
from betahat.formula.design import CodedTerm
from betahat.inference import wald
from betahat.inference.coding import sum_to_zero
from betahat.inference.deviance import by_deviance, term_tests
from betahat.inference.wald import Departure
from betahat.linalg.factor import refactor
from betahat.linalg.shift import Shift
from betahat.notes import Note, option
from betahat.results import Titled, f_test
from betahat.wording import listing

_TITLES = {
    1: "type 1: each term adjusted for those above it",
    2: "type 2: each term adjusted for all terms that do not contain it",
    3: "type 3: each term adjusted for all the others, with sum-to-zero coding",
    "overall": "all the terms together",
}


class _Row(NamedTuple):
    term: str
    df: int
    sum_sq: float | None = None
    mean_sq: float | None = None
    statistic: float | None = None
    p_value: float | None = None
    df_denom: float | None = None


_SCHEMA = dict.fromkeys(_Row._fields, pl.Float64) | {"term": pl.String, "df": pl.Int64}


@dataclass(frozen=True, eq=False, repr=False)
class Anova(Titled):
    """The table `term, df, sum_sq, mean_sq, statistic, p_value`.

    Where the tests are not on n − k degrees of freedom, `df_denom` follows. Least squares also has
    `partial_eta2`, SS/(SS + RSS): the term's share of what the others leave.
    """

    type: int | str

    def sections(self) -> Iterator[Section]:
        """Wald and likelihood-ratio tests have no sums of squares, nor chi-squared a second df."""
        yield self.title
        optional = self.table.select(pl.col("^(sum_sq|mean_sq|df_denom)$").cast(pl.Float64))
        table = self.table.drop(each.name for each in optional if not each.is_finite().any())
        yield table if "sum_sq" in table.columns else table.head(-1)  # less the row of residuals


def anova(fit: Fit, type: int | str = 2) -> Anova:
    """Test each term as a whole, as R's `anova` (type 1) and car's `Anova` (types 2 and 3).

    Under any covariance but the classical, and for a fit that is not by least squares, the tests
    are Wald tests and there are no sums of squares. A generalised linear model with the classical
    covariance gets likelihood-ratio tests: chi-squared, or F if its dispersion is estimated.

    Args:
        fit: Any fit.
        type: 1, each term after those before it; 2, after all that do not contain it; 3, after all
            the others, as under sum-to-zero coding; or "overall": regression, residuals and total.
    """
    check_fit(fit, "anova")
    roman = {"I": 1, "II": 2, "III": 3}.get(str(type).upper(), type)
    kind: int | str = check_choice("type", roman, _TITLES)  # type: ignore[assignment]
    # Correlated errors leave no sums of squares, but the terms can still be tested in order.
    refitted = kind != "overall" and by_deviance(fit)
    needs_squares = kind == "overall" or (kind == 1 and not (fit.dependence.modelled or refitted))
    if needs_squares and not (lacking := fit.least_squares):
        remedy = "For Wald tests use " + option("type", 2) + " or 3."
        require(lacking.because(lacking.reason, remedy), "A table of sums of squares")
    if not fit.covariance.df:
        raise BetahatError("There are no residuals to test against. Use more rows or fewer terms.")
    rows = _overall(fit) if kind == "overall" else _by_term(fit, int(kind))
    table = pl.DataFrame(rows, _SCHEMA, orient="row")
    if (table["df_denom"].drop_nulls() == fit.df_resid).all():
        table = table.drop("df_denom")
    if fit.least_squares and not math.isnan(fit.least_squares.rss):
        table = table.with_columns(partial_eta2=_effect_sizes(fit, kind, rows))
    title = f"Analysis of {'deviance' if refitted else 'variance'} of {fit.design.response}, "
    title += _TITLES[kind]
    if refitted or math.isinf(fit.covariance.df):
        statistic = "chi-squared" if math.isinf(fit.covariance.df) else "F"
        title += f"\n{'Likelihood-ratio' if refitted else 'Wald'} {statistic} tests"
    notes = (*wald.caveats(fit), *_notes(fit, table))
    return Anova(title + wald.under(fit.covariance), table, notes, kind)


def _effect_sizes(fit: Fit, kind: int | str, rows: list[_Row]) -> pl.Series:
    """Partial η². It describes the data, so it does not depend on the covariance."""
    rss, _, sigma, *_ = require(fit.least_squares, "An effect size")
    if kind != "overall" and not fit.covariance.classical and fit.unrounded:
        classical = Covariance("classical", "classical", fit.df_resid, sigma)
        rows = _by_term(replace(fit, covariance=classical), int(kind))
    sums = (None if row.statistic is None else row.sum_sq for row in rows)
    squares = pl.Series(sums, dtype=pl.Float64)
    return squares / (squares + rss)


def _overall(fit: Fit) -> list[_Row]:
    rss, explained, sigma, *_ = require(fit.least_squares, "The overall table")
    if math.isnan(explained):
        raise BetahatError("The overall table needs `sigma` and `r2`: give both to from_summary.")
    test, df = fit.f_test, fit.df_model
    mean = explained / df if df else None
    return [
        _Row("Regression", df, explained, mean, test.statistic, test.p_value, test.df_denom),
        _Row("Residuals", fit.df_resid, rss, sigma**2),
        _Row("Total", df + fit.df_resid, explained + rss),
    ]


def _by_term(fit: Fit, kind: int) -> list[_Row]:
    departures = {1: _sequential, 2: _hierarchical, 3: _marginal}[kind](fit)
    pairs = zip(fit.design.terms, departures, strict=True)
    rows = [_tested(term.name, departure, fit.covariance) for term, departure in pairs]
    for place, term in enumerate(fit.design.terms if fit.infinite else ()):
        # Wald's test would leave out the very coefficients that are furthest from zero.
        names = [fit.design.names[j] for j in term.columns]
        if not {*names}.isdisjoint(fit.infinite):
            df = len({*names} - {*fit.aliased})
            rows[place] = _Row(term.name, df, None, None, math.nan, math.nan, fit.covariance.df)
    if by_deviance(fit):
        for place, test in enumerate(term_tests(fit, kind)):
            if test:
                numbers = test.statistic, test.p_value, test.df_denom
                rows[place] = _Row(test.title, int(test.df), None, None, *numbers)
    squares = fit.least_squares
    if squares and fit.covariance.classical and not math.isnan(squares.rss):
        return [*rows, _Row("Residuals", fit.df_resid, squares.rss, squares.sigma**2)]
    rows = [row._replace(sum_sq=None, mean_sq=None) for row in rows]
    return [*rows, _Row("Residuals", fit.df_resid)]


def _tested(name: str, departure: Departure, covariance: Covariance) -> _Row:
    if not (df := len(departure.gaps)):
        return _Row(name, 0, 0.0)
    statistic, df_denom = math.nan, covariance.df
    if np.isfinite(departure.gaps).all():
        statistic, df_denom = covariance.wald(*departure)
    squares = float(departure.gaps @ departure.gaps)
    test = f_test(name, statistic, df, df_denom)
    return _Row(name, df, squares, squares / df, test.statistic, test.p_value, df_denom)


def _sequential(fit: Fit) -> Iterator[Departure]:
    """The basis is built column by column, so a term's directions are some of its axes."""
    solution = fit.solution
    effects = solution.shift.unshifted(solution.coordinates)[:, -1]
    starts = np.append(0, np.cumsum(solution.kept))
    for term in fit.design.terms:
        first, last = starts[term.columns.start], starts[term.columns.stop]
        yield Departure(np.eye(last - first, solution.rank, first), effects[first:last])


def _hierarchical(fit: Fit) -> Iterator[Departure]:
    coefficients, terms = fit.coefficients, fit.design.terms
    unique = coefficients.estimable
    if fit.aliased and fit.factor:
        unique = fit.constrain(np.eye(len(unique))).estimable
    products = [(set(term.variables), term) for term in terms if len(term.variables) > 1]
    for term in terms:
        own = set(term.variables)
        above = [
            place for variables, other in products if own < variables for place in other.columns
        ]
        if unique[[*above, *term.columns]].all() or not fit.factor:
            higher, tested = ([j for j in part if unique[j]] for part in (above, term.columns))
            both, count = _departure(fit, coefficients, [*higher, *tested]), len(higher)
        else:
            both, count = _by_comparison(fit, term, above)
        yield _apart_from(both, count, fit.covariance)


def _marginal(fit: Fit) -> Iterator[Departure]:
    if fit.aliased:
        raise BetahatError(
            f"Type 3 tests are not defined when columns are aliased or cells are empty, as here "
            f"({listing(fit.aliased, most=5)}). Use "
            + option("type", 2)
            + ", or remove the redundant terms."
        )
    k = sum_to_zero(fit.design)
    coefficients = fit.coefficients if k is None else fit.constrain(k)
    for term in fit.design.terms:
        yield _departure(fit, coefficients, list(term.columns))


def _departure(fit: Fit, functions: Combinations, places: list[int]) -> Departure:
    chosen = wald.subset_of(functions, places)
    if fit.infinite and not chosen.estimable.all():
        return Departure(chosen.loadings, np.full(len(places), np.nan))
    fit.covariance.check_joint(chosen.loadings)
    return Departure.of(chosen.loadings, chosen.estimate)


def _by_comparison(fit: Fit, term: CodedTerm, above: list[int]) -> tuple[Departure, int]:
    """What the higher terms add to all the rest, then what `term` adds to those without them.

    Leaving a term out can restore columns that it aliased, so the rank is decided afresh.
    Also gives how many of the directions belong to the higher terms.
    """
    solution, later = fit.solution, {*term.columns, *above}
    order = [*(j for j in range(len(solution.beta)) if j not in later), *term.columns]
    columns, shift = solution.coordinates, solution.shift
    if later.intersection(fit.design.anchor):  # the shift is harmless only after the constant
        columns, shift = shift.unshifted(columns), Shift.none(len(shift.by))
    factor = refactor(columns[:, order], shift.take(order))
    kept = np.compress(factor.independent, order)
    start = len(kept) - int(factor.independent[-len(term.columns) :].sum())
    q = np.linalg.qr(columns[:, kept], mode="complete")[0].T
    directions = np.concatenate([q[len(kept) :], q[start : len(kept)]])
    return Departure(directions, directions @ columns[:, -1]), len(q) - len(kept)


def _apart_from(both: Departure, count: int, covariance: Covariance) -> Departure:
    """The part of a hypothesis that is uncorrelated with its first `count` directions.

    That is car's type 2 hypothesis under any covariance. Under the classical one, orthogonal
    directions are uncorrelated already.
    """
    own = Departure(both.directions[count:], both.gaps[count:])
    if covariance.classical or not count or not len(own.gaps):
        return own
    higher = Departure(both.directions[:count], both.gaps[:count])
    # G clusters measure G − 1 directions. CR2 has one more, which is all but empty.
    exhausted = covariance.df_varies and len(both.gaps) > covariance.df
    if exhausted or math.isnan(Covariance.wald(covariance, *higher)[0]):
        return own._replace(gaps=own.gaps * np.nan)
    given, wanted = (covariance.spread(part.directions).T for part in (higher, own))
    slopes = np.linalg.lstsq(given, wanted)[0].T
    return Departure.of(
        own.directions - slopes @ higher.directions, own.gaps - slopes @ higher.gaps
    )


def _notes(fit: Fit, table: pl.DataFrame) -> Iterator[Note]:
    if fit.aliased:
        text = "Some columns are aliased, so a term's df counts only what it adds to the others."
        yield Note("aliased", text)
    untested = table.filter(pl.col("statistic").is_nan() & (pl.col("df") > 0))["term"]
    if len(untested) and not (fit.covariance.classical or fit.infinite):
        yield Note(
            "singular_covariance",
            f"No test for {listing(untested)}, where the covariance is singular: there are too few "
            "clusters, or a coefficient rests on a single row.",
        )
    if fit.least_squares and fit.least_squares.whitened and table["sum_sq"].is_not_null().any():
        yield Note("whitened", "The sums of squares are those of the decorrelated rows.")

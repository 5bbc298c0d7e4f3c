"""Ordinary and weighted least squares."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, TypeVar

from betahat.data.opening import Data, as_source
from betahat.errors import check_fraction
from betahat.formula.terms import Formula
from betahat.model.covariances.sandwich import Errors, estimate_covariance
from betahat.model.fit import Fit, Recipe
from betahat.model.least_squares import constant_direction, least_squares
from betahat.model.notes import degeneracies, with_warnings
from betahat.model.prepare import prepare, reading_notes
from betahat.model.rows import Rows

F = TypeVar("F", bound=Fit)

CLASSICAL = Errors.of(None, None)


def lm(
    formula: str | Formula,
    data: Data,
    *,
    weights: str | None = None,
    subset: str | None = None,
    cov: str | None = None,
    cluster: str | list[str] | None = None,
    lags: int | None = None,
    time: str | None = None,
    level: float = 0.95,
) -> Fit:
    """Fit a linear model by least squares, minimising Σ wᵢ(yᵢ − xᵢᵀβ)².

    Args:
        formula: Such as "sales ~ TV * radio + log(price)".
        data: A file, a table, or a dict of columns. A row with a missing value is dropped.
        weights: A column or an expression such as "1/x^2". Weights are inverse variances.
        subset: A condition such as "sex == 'Male' & !is.na(age)".
        cov: "classical" (the default), "HC0" to "HC3", "CR1" (the default with `cluster`),
            "CR2" or "HAC".
        cluster: One or two columns within whose groups the errors may be correlated.
        lags: For "HAC", how many lags; by default ⌊4(n/100)^(2/9)⌋.
        time: For "HAC", the column that orders the rows.
        level: The confidence level of the table's intervals.
    """
    options = {"weights": weights, "subset": subset, "cov": cov, "cluster": cluster}
    recipe = Recipe(lm, options | {"lags": lags, "time": time, "level": level})
    errors = Errors.of(cov, cluster, lags, time)
    level = check_fraction("level", level)
    source = as_source(data)
    errors.check_source(source)
    rows = prepare(
        formula, source, weights=weights, subset=subset, groups=errors.clusters, extra=errors.extra
    )
    return with_caveats(*fit_rows(rows, errors, level=level, recipe=recipe, subset=subset))


def fit_rows(rows: Rows, errors: Errors = CLASSICAL, **fields: Any) -> tuple[Fit, list[str]]:
    """The least-squares fit to prepared rows, and the notes for `with_caveats`."""
    solution, census = least_squares(rows)
    covariance, notes = estimate_covariance(errors, rows, solution, census.used)
    weights = rows.framing.weights
    fit = Fit(
        rows.design,
        solution,
        covariance,
        census.used,
        constant_direction(rows, solution),
        "least squares" if weights is None else "weighted least squares",
        weights,
        census.log_weights,
        rows=rows,
        **fields,
    )
    return fit, [*census.notes(), *notes]


def with_caveats(fit: F, notes: list[str]) -> F:
    """Finish a new fit: give its warnings, and put them and the `notes` first among its notes."""
    record, warnings = reading_notes(fit.rows) if fit.rows else ([], [])
    if (caveats := (*record, *notes)) != fit.caveats:
        fit = replace(fit, caveats=caveats)
    return with_warnings(fit, warnings + degeneracies(fit))

"""Several models side by side, by information criteria and by their error on the same folds."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from betahat.arrays import Array
from betahat.data.block import Labels
from betahat.data.changes import in_one_call
from betahat.data.source import as_names
from betahat.errors import BetahatError, check_choice
from betahat.fit.capabilities import require
from betahat.fit.fit import Fit
from betahat.fit.likelihood import comparable, same_restriction
from betahat.fit.scales import choose_scale
from betahat.notes import Note, option
from betahat.results import Titled
from betahat.selection.validation import (
    FitOrSearch,
    as_model,
    common_folds,
    fit_of,
    is_binomial,
    validate,
)
from betahat.wording import counted

_ORDERS = {"aic": "AIC", "bic": "BIC", "cv": "validation error"}


@dataclass(frozen=True, eq=False, repr=False)
class Ranking(Titled):
    """Models from best to worst.

    The table has `model, size, adj_r2, aic, delta_aic, bic, delta_bic, cv_mse, cv_std_error`.
    Generalised linear models of one family are validated by `cv_deviance`, which comes before its
    `cv_std_error`, and binomial ones have `cv_auc`.

    Attributes:
        order: Each row's place among the models given, from 0.
        best: The first row's fit.
    """

    by: str
    order: tuple[int, ...]
    best: Fit = field(repr=False)


@in_one_call
def rank(
    *fits: FitOrSearch | Sequence[FitOrSearch] | Mapping[str, FitOrSearch],
    by: str = "aic",
    names: Sequence[str] | None = None,
    folds: int | str | None = 10,
    repeats: int = 1,
    group: str | None = None,
    scale: str | None = None,
    seed: int = 0,
) -> Ranking:
    """Rank models of the same rows, nested or not, by AIC, BIC and validation error.

    Restricted likelihoods compare only fits with the same columns, so other REML fits are refitted
    by maximum likelihood. `repeats`, `group` and `seed` are as in `cv`.

    Args:
        fits: Fits or searches' results: one by one, in a list, or in a dict by name.
        by: The order of the table: "aic", "bic" or "cv".
        names: What to call them; by default their formulas.
        folds: As in `cv`, or None to validate nothing.
        scale: "response", with by="cv", compares differently transformed responses.
    """
    by = check_choice("by", by, _ORDERS)
    models, labels = _named(fits, names)
    fitted = [fit_of(model) for model in models]
    _check_comparable(fitted, labels, by, scale)
    if by == "cv" and folds is None:
        raise BetahatError(
            option("by", "cv") + " needs folds. Give a number of them, or rank by AIC or BIC."
        )
    columns: dict[str, Any] = {"model": labels, "size": [fit.df_model for fit in fitted]}
    title = f"Models ranked by {_ORDERS[by]}, on {counted(fitted[0].n, 'row')}"
    notes: list[Note] = []
    if by != "cv" or all(fit.likelihood for fit in fitted):
        columns |= _criteria(fitted, labels, by, notes)
    if folds is not None and by != "cv" and not all(fit.refit for fit in fitted):
        notes.append(
            Note("not_validated", "Not every model can be refitted, so none is validated.")
        )
    elif folds is not None:
        alike = len({fit.weights for fit in fitted}) == 1
        by_deviance = _deviances_compare(fitted)
        dealt = common_folds(models, folds, repeats, group, seed)
        results = [
            validate(*pair, scale, weighted=alike, by_mse=not by_deviance)
            for pair in zip(models, dealt, strict=True)
        ]
        columns["cv_mse"] = [result.mse for result in results]
        if by_deviance:
            columns["cv_deviance"] = [result.deviance for result in results]
        elif any(fit.deviance_tests for fit in fitted):
            text = "These deviances do not compare, so the validation error is the squared error."
            notes.append(Note("deviances_differ", text))
        columns["cv_std_error"] = [result.std_error for result in results]
        if all(map(is_binomial, fitted)):
            columns["cv_auc"] = [result.auc for result in results]
        title += f"\nValidated by {dealt[0].description}"
        notes += dict.fromkeys(note for result in results for note in result.notes)
        if not alike:
            text = "The models' weights differ, so every held-out row counts equally."
            notes.append(Note("unweighted", text))
    errors = columns.get("cv_deviance") or columns.get("cv_mse", ())
    order = np.argsort(errors if by == "cv" else columns[by], kind="stable").tolist()
    table = pl.DataFrame(columns)[order]
    return Ranking(title, table, tuple(notes), by, tuple(order), fitted[order[0]])


def _deviances_compare(fits: list[Fit]) -> bool:
    """They do within one family and its quasi form, unless each fit has its own θ."""
    families = [fit.distribution.family.removeprefix("quasi") for fit in fits if fit.distribution]
    return len(families) == len(fits) and len(set(families)) == 1 and "negbin" not in families


def _criteria(
    fits: list[Fit], labels: list[str], by: str, notes: list[Note]
) -> dict[str, pl.Series]:
    """Adjusted R², and AIC and BIC with their distances from the least, if they compare."""
    likelihoods = [
        require(fit.likelihood, f"Ranking `{label}` by {_ORDERS[by]}")
        for fit, label in zip(fits, labels, strict=True)
    ]
    # The rows themselves were compared, so it does not matter which condition chose them.
    if not comparable([each._replace(subset=None, restricted_to=None) for each in likelihoods]):
        text = (
            "The likelihoods are of different responses, or of counts with different weights, so "
            "AIC and BIC do not compare."
        )
        if by != "cv":
            raise BetahatError(f"{text} Use " + option("by", "cv") + ".")
        notes.append(Note("likelihoods_differ", text))
        return {}
    if not same_restriction(likelihoods):
        likelihoods = [each.by_ml().likelihood if each.by_ml else each for each in likelihoods]
        text = "AIC and BIC are from refits by ML, because these REML likelihoods do not compare."
        notes.append(Note("refitted_by_ml", text))
    squares = (fit.least_squares for fit in fits)
    adj_r2 = [each.adj_r2 if each and not each.whitened else None for each in squares]
    generalized = all(fit.deviance_tests for fit in fits)
    columns = {} if generalized else {"adj_r2": pl.Series(adj_r2, dtype=pl.Float64)}
    for name in ("aic", "bic"):
        values = [getattr(each, name) for each in likelihoods]
        least = min(values)  # −∞ for a perfect fit, which cannot be taken from itself
        gaps = [value - least if value > least else 0.0 for value in values]
        columns |= {name: pl.Series(values), f"delta_{name}": pl.Series(gaps)}
    return columns


def _named(
    given: Sequence[Any], names: Sequence[str] | None
) -> tuple[list[FitOrSearch], list[str]]:
    if len(given) == 1 and isinstance(given[0], Mapping):
        given, names = list(given[0].values()), names or list(map(str, given[0]))
    elif len(given) == 1 and isinstance(given[0], (list, tuple)):
        given = given[0]
    if not (models := [as_model(model, "`rank`") for model in given]):
        raise BetahatError("There is nothing to rank. Give some fits.")
    if names is None:
        labels = [fit_of(model).formula for model in models]
        if len(set(labels)) < len(labels):
            labels = [f"{place}: {label}" for place, label in enumerate(labels, 1)]
    elif len(labels := list(as_names(names))) != len(models):
        raise BetahatError(
            f"There are {counted(len(labels), 'name')} for {counted(len(models), 'model')}. "
            "Give one for each."
        )
    return models, labels


def _check_comparable(fits: list[Fit], labels: list[str], by: str, scale: str | None) -> None:
    def measured(fit: Fit) -> str:
        link = choose_scale(fit.design, fit.link, scale)[0] if by == "cv" else None
        return link.name if link and link.scale == "response" else fit.design.response

    first, mark = fits[0], _fingerprint(fits[0])
    for fit, label in zip(fits, labels, strict=True):
        require(fit.unrounded, "`rank`")
        if measured(fit) != measured(first):
            raise BetahatError(
                f"`{measured(first)}` and `{measured(fit)}` are on different scales, so their "
                "likelihoods and errors do not compare. For transformations of one response, use "
                + option("by", "cv")
                + " with "
                + option("scale", "response")
                + "."
            )
        own = mark if fit is first else _fingerprint(fit)
        alike = own is None or mark is None or np.allclose(own, mark, rtol=1e-10, atol=0)
        if fit.n != first.n or not alike:
            raise BetahatError(
                f"`{labels[0]}` and `{label}` were fitted to different rows ({first.n:,} and "
                f"{fit.n:,} of them), so they do not compare. Fit all to the same rows in the same "
                "order. If missing values are the cause, add a condition such as "
                + option("subset", "!is.na(x)")
                + "."
            )


def _fingerprint(fit: Fit) -> Array | None:
    """Sums of the response's own columns that change with the rows used and with their order."""
    if fit.rows is None or fit.design.formula.response is None:
        return None
    names = fit.design.formula.response.columns()

    def sums(columns: Iterable[Array | Labels], n: int) -> Array:
        y = np.zeros(n)
        for values in columns:
            y += 0 if isinstance(values, Labels) else np.abs(np.nan_to_num(values.astype(float)))
        return np.array([n, y.sum(), np.dot(y, np.arange(n))])

    def merge(a: Array, b: Array) -> Array:
        return a + b + [0, 0, a[0] * b[1]]

    source = fit.rows.source
    if fit.n == source.height:  # every row was used, so the predictors need not be read
        return source.select(names).reduce(
            lambda block: sums((block.columns[name] for name in names), block.size),
            fit.rows.size,
            merge,
        )
    return fit.rows.reduce(lambda batch: sums(map(batch.column, names), batch.n), merge)

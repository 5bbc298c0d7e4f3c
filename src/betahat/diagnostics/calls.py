"""The calls that a failed check suggests, each worded for Python and for the command line."""

from __future__ import annotations

import functools
import json
import shlex
from typing import Any

from betahat.data.source import as_names
from betahat.design.weights import SAMPLING
from betahat.fit.fit import Fit
from betahat.formula.terms import updated
from betahat.notes import Advice, option

_COMMANDS = {"rlm": "robust", "rq": "quantile", "glm": "fit", "gls": "gls"}
_LONGEST_FORMULA = 80
ADD_CURVES = "Add interactions, or curves such as ns(x, 3)."


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _typed_formula(formula: str) -> str:
    return f'"{formula}"' if not set(formula) & set('"`$\\!') else shlex.quote(formula)


def reformulating(fit: Fit, change: str) -> Advice:
    """The call that fits the model again with a change such as ". ~ . + x:z"."""
    whole = str(updated(fit.design.formula, change))
    typed = f"the formula {_typed_formula(whole)}"
    if len(whole) > _LONGEST_FORMULA:
        typed = f"the formula {_typed_formula(change)}, with your own in place of the dots"
    return Advice(f"fit.update({_quoted(change)})", typed)


def fitting_by(fit: Fit, estimator: str, **options: Any) -> Advice:
    """The call that fits the same model to the same rows by another estimator."""
    robust = not fit.covariance.classical and estimator != "rq"
    settings = (fit.recipe.shared(covariance=robust) if fit.recipe else {}) | options
    python = "".join(f", {name}={_quoted(value)}" for name, value in settings.items())
    flags = "".join(
        f" {option(name, each).typed}"
        for name, value in settings.items()
        for each in (as_names(value) if name == "cluster" else [value])
    )
    formula = _typed_formula(fit.formula) if len(fit.formula) <= _LONGEST_FORMULA else "FORMULA"
    return Advice(
        f"{estimator}(fit.formula, data{python})",
        f"betahat {_COMMANDS[estimator]} DATA {formula}{flags}",
    )


def resisting(fit: Fit, *, skewed: bool = False) -> Advice | None:
    """A resistant fit of the model, or of its median; None if the model is beyond those."""
    squares = fit.least_squares
    if not squares or squares.whitened or squares.demeaned:
        return None
    streamed = fit.rows is not None and not fit.rows.source.in_memory
    return fitting_by(fit, "rq" if skewed or streamed or fit.weight_type is SAMPLING else "rlm")


def leaving_out(fit: Fit, row: int) -> Advice:
    """The call that fits the model again without this row, counted from 1."""
    without = f"row_number() != {row}"
    subset = option("subset", f"({fit.subset}) & {without}" if fit.subset else without)
    return Advice(f"fit.update({subset})", subset.typed)


def updating(name: str, value: str) -> Advice:
    """The call that fits the model again with one option changed."""
    setting = option(name, value)
    return Advice(f"fit.update({setting})", setting.typed)


def any_of(verb: str, remedies: list[Advice]) -> str:
    """A sentence that offers each of the remedies; empty if there are none."""
    if not remedies:
        return ""
    return f"{verb} " + functools.reduce(lambda a, b: a + ", or " + b, remedies) + "."

"""The fit of the terms that a search chose, which says so even after an `update`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial, update_wrapper
from typing import Any, NamedTuple

from betahat.data.opening import Data
from betahat.data.source import Source
from betahat.design.rows import Rows
from betahat.fit.fit import Fit
from betahat.fit.notes import SEARCHED
from betahat.fit.recipe import Recipe
from betahat.formula.syntax import quote_name
from betahat.formula.terms import Formula
from betahat.notes import Note
from betahat.selection.parts import both


def same_rows(rows: Rows, formula: Formula, missing: Iterable[str]) -> str | None:
    """The `subset` that holds a smaller formula to these rows, given the `missing` variables."""
    read = {node.code for node in (formula.response, *formula.variables) if node}
    # A variable that is no column, such as a lag, is named by its code already.
    codes = (quote_name(name) if rows.source.find(name) else name for name in missing)
    return both(rows.frame_spec.subset, [f"!is.na({code})" for code in codes if code not in read])


class ChosenEstimator(NamedTuple):
    """An estimator that adds a search's note to its fits, for as long as the data are the same.

    Attributes:
        note: How far the p-values can be trusted, on the rows that `subset` picks.
        asked: The user's own `subset`, without the conditions that the search added.
    """

    estimator: Callable[..., Fit]
    note: Note
    subset: str | None
    asked: str | None

    def fit(self, formula: Formula, data: Data, **options: Any) -> Fit:
        fit = self.estimator(formula, data, **options)
        source = fit.require_rows("A search").source
        again = update_wrapper(partial(self._update, source), self.estimator)
        note = self.note if options.get("subset") == self.subset else SEARCHED
        return replace(fit, caveats=(*fit.caveats, note), recipe=Recipe(again, options))

    def _update(self, source: Source, formula: Formula, data: Data, **options: Any) -> Fit:
        if data is source:
            return self.fit(formula, data, **options)
        if options.get("subset") == self.subset:
            options["subset"] = self.asked
        return self.estimator(formula, data, **options)

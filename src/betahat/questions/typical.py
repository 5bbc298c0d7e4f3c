"""The values at which a predictor is quoted, so that sentences and plots use the same ones."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.data.block import Labels
from betahat.errors import BetahatError
from betahat.formula.design import Design
from betahat.inference.marginal.axes import Axis, Predictors, column_quantiles
from betahat.notes import Advice

PERCENTILES = (0.1, 0.5, 0.9)


class Typical:
    """Typical values of the predictors `names`, with two passes for them all."""

    def __init__(self, known: Predictors, names: Iterable[str]) -> None:
        self._known, rows = known, known.fit.rows
        numbers = [name for name in dict.fromkeys(names) if not discrete(known, name)]
        self._quantiles = column_quantiles(rows, numbers, PERCENTILES) if rows and numbers else {}

    def of(self, name: str) -> Axis:
        """Levels; or low, middle and high values: percentiles, or without rows mean ± sd."""
        known = self._known
        if discrete(known, name):
            return known.usual(name)
        if not measured(known, name):
            raise BetahatError(
                f"It takes typical values of `{name}`, which a summary lacks. Give values to "
                + Advice("`what_if` or `slopes`", "`betahat what-if` or `betahat means`")
                + "."
            )
        _, _, mean, sd = known.extent(name)
        axis = rounded(known, name, self._quantiles.get(name, mean + sd * np.array([-1.0, 0, 1])))
        return axis if axis.size > 1 else Axis.of_numbers(name, span(known, name), known.kind(name))


def measured(known: Predictors, name: str) -> bool:
    """Whether the fit knows this predictor's range, mean and standard deviation."""
    return name in known.fit.support.extents


def discrete(known: Predictors, name: str) -> bool:
    """Whether it is a factor, or a number with two values."""
    return known.is_factor(name) or (measured(known, name) and bool(known.usual(name).levels))


def span(known: Predictors, name: str) -> tuple[float, float]:
    """Its range. If that is unknown or a single point, any two values, which show a line."""
    low, high = known.extent(name)[:2] if measured(known, name) else (1.0, 2.0)
    return low, high if high > low else low + max(abs(low), 1)


def rounded(known: Predictors, name: str, values: Array) -> Axis:
    """Values as a reader would quote them: to two digits of their spacing, and in range."""
    low, high, _, sd = known.extent(name)
    kind, values = known.kind(name), np.clip(values, low, high)
    spreads = [sd or 1, *np.diff(np.unique(values)), *(values if low > 0 else ())]
    whole_days = kind == "date" and sd >= 2
    values = np.round(values, 0 if whole_days else 1 - math.floor(math.log10(min(spreads))))
    return Axis.of_numbers(name, np.unique(np.clip(values, low, high)), kind)


def as_given(design: Design, held: Iterable[Axis]) -> dict[str, Any]:
    """Predictors that are each held at one value, as `predict` takes them."""
    return {
        axis.name: axis.labels[0]
        if isinstance(axis.values, Labels) or design.kinds.get(axis.name) == "date"
        else axis.values[0].item()
        for axis in held
    }

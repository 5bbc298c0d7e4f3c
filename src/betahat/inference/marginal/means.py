"""Estimated marginal means, their comparisons, and slopes, as in R's emmeans."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from betahat.arrays import Array
from betahat.data.source import as_names
from betahat.display import Section
from betahat.errors import BetahatError, check_choice, check_fraction
from betahat.inference import wald
from betahat.inference.marginal.axes import Axis, Predictors, place_among
from betahat.inference.marginal.grid import Grid, cell_columns, cell_labels, reference_grid
from betahat.inference.marginal.pairwise import ADJUSTMENTS, Pairs, family_table
from betahat.inference.marginal.quantities import (
    Quantities,
    mean_quantities,
    scale_notes,
    slope_quantities,
)
from betahat.model.fit import Fit, check_fit
from betahat.model.response import ResponseScale
from betahat.results import Titled, estimate_table
from betahat.wording import counted, listing, percent

Names = str | Sequence[str]
_RATIO_COLUMNS = ("ratio", "ratio_low", "ratio_high")


@dataclass(frozen=True, eq=False, repr=False)
class Marginal(Titled):
    """Means, contrasts or slopes: an estimate table, led by a column for each of `by`.

    Attributes:
        kind: "means", "contrasts" or "slopes".
        weights: How other factors were averaged: "equal" or "proportional".
        adjust: The allowance made for several comparisons.
        labels: A name for each row that says which group it is in.
    """

    kind: str
    by: tuple[str, ...]
    weights: str
    scale: str
    level: float
    adjust: str
    labels: tuple[str, ...] = field(repr=False)

    def sections(self) -> Iterator[Section]:
        yield self.title
        # Whether a mean is zero is seldom the question, and its p-value reads as a comparison's.
        yield self.table.drop("statistic", "p_value") if self.kind == "means" else self.table


def means(
    fit: Fit,
    term: Names,
    *,
    by: Names | None = None,
    at: Mapping[str, Any] | None = None,
    weights: str = "equal",
    scale: str = "model",
    level: float = 0.95,
) -> Marginal:
    """The mean response at each level of a factor, with everything else alike, as `emmeans`.

    Other numbers are at their means, and other factors are averaged over their levels.

    Args:
        fit: The fit.
        term: A predictor, or several as a list or as "a:b". A number needs values in `at`.
        by: Predictors whose levels each get their own set of means.
        at: Values for any predictors. One that is given several joins `by`.
        weights: "equal" treats the other factors' levels alike; "proportional" uses the data's mix.
        scale: For a transformed response, "model" or "response".
        level: The confidence level.
    """
    check_fit(fit, "means")
    back, notes = scale_notes(fit, scale)
    layout = _Layout(fit, _term_names(fit, term), by, at, weights, level)
    grid, terms = layout.grid, layout.terms * layout.groups
    rows = grid.rows()
    table = fit.combine(rows).table(terms, level)
    if back:
        table = _back_transformed(table, fit, back)
    return layout.result("means", f"Mean {_response(fit, back)}", table, back, notes)


def contrasts(
    fit: Fit,
    term: Names,
    *,
    by: Names | None = None,
    at: Mapping[str, Any] | None = None,
    weights: str = "equal",
    adjust: str = "tukey",
    versus: Any = None,
    slope: str | None = None,
    scale: str = "model",
    level: float = 0.95,
) -> Marginal:
    """The differences between `means`, each level minus each later one, as emmeans' `pairs`.

    On the scale of a logged response, the table also has the ratios of the means.

    Args:
        fit: The fit.
        term: A predictor, or several as a list or as "a:b".
        by: Predictors whose levels each get their own family of comparisons.
        at: Values for any predictors. One that is given several joins `by`.
        weights: "equal" or "proportional", as for `means`.
        adjust: "tukey", "sidak", "bonferroni", "holm", "scheffe" or "none". Tukey's method is
            for all pairs, so with `versus` Šidák's takes its place.
        versus: A level. Each of the others is compared with it alone, as that level minus this.
        slope: A numeric predictor whose `slopes` are compared, in place of the means.
        scale: For a transformed response, "model" or "response".
        level: The confidence level of each family.
    """
    check_fit(fit, "contrasts")
    adjust = check_choice("adjust", adjust, ADJUSTMENTS)
    if versus is not None and adjust == "tukey":
        adjust = "sidak"
    back, notes = scale_notes(fit, scale)
    layout = _Layout(fit, _term_names(fit, term), by, at, weights, level, slope)
    pairs = Pairs.of(layout.terms, layout.groups, layout.place(versus))
    if slope is None:
        rows = layout.grid.rows()
        subject, quantities = f"mean {_response(fit, back)}", mean_quantities(fit, rows, back)
    else:
        subject, quantities = _slopes(layout.grid, slope, back)
    table = family_table(fit, pairs, quantities, adjust, level)
    if slope is None and back and back.link == "log" and not back.origin:
        logs = family_table(fit, pairs, Quantities(back.rate * rows), adjust, level)
        ends = logs.select("estimate", "conf_low", "conf_high")
        table = table.with_columns(map(pl.Series.alias, map(pl.Series.exp, ends), _RATIO_COLUMNS))
    if forced := int(((table["estimate"] == 0) & (table["std_error"] == 0)).sum()):
        notes.append(
            f"The model itself makes {counted(forced, 'difference')} zero, whatever the data. "
            + ("For slopes to differ, it needs an interaction." if slope else "There is no test.")
        )
    adjust = adjust if pairs.size > 1 else "none"
    return layout.result("contrasts", f"Differences in {subject}", table, back, notes, adjust)


def slopes(
    fit: Fit,
    variable: str,
    *,
    by: Names | None = None,
    at: Mapping[str, Any] | None = None,
    weights: str = "equal",
    scale: str = "model",
    level: float = 0.95,
) -> Marginal:
    """The derivative of the mean response in a predictor, through every term, as `emtrends`.

    To compare the slopes of groups, use `contrasts(fit, group, slope=variable)`.

    Args:
        fit: The fit.
        variable: A numeric predictor.
        by: Predictors whose levels each get their own slope.
        at: Values for any predictors, `variable` too. One that is given several joins `by`.
        weights: "equal" or "proportional", as for `means`.
        scale: For a transformed response, "model" or "response".
        level: The confidence level.
    """
    check_fit(fit, "slopes")
    back, notes = scale_notes(fit, scale)
    layout = _Layout(fit, (), by, at, weights, level)
    subject, quantities = _slopes(layout.grid, variable, back)
    terms = [layout.grid.predictors.resolve(variable)] * layout.groups
    table = estimate_table(terms, *quantities.estimates(fit), level)
    return layout.result("slopes", f"The {subject}", table, back, notes)


def _slopes(grid: Grid, variable: str, back: ResponseScale | None) -> tuple[str, Quantities]:
    fit, name = grid.fit, grid.predictors.resolve(variable)
    if grid.predictors.is_factor(name):
        raise BetahatError(f"`{name}` is a factor, so it has no slope. Use `contrasts`.")
    rates = grid.slopes(name)
    quantities = slope_quantities(fit, grid.rows(), rates, back) if back else Quantities(rates)
    return f"slope of {_response(fit, back)} on {name}", quantities


def _response(fit: Fit, back: ResponseScale | None) -> str:
    return back.name if back else fit.design.response


def _term_names(fit: Fit, term: Names) -> tuple[str, ...]:
    if isinstance(term, str) and term not in Predictors(fit).names:
        term = [part.strip() for part in re.split(r"[:*](?![^(]*\))", term)]
    if not (names := as_names(term)):
        raise BetahatError("Name the predictor whose levels are wanted.")
    return names


def _back_transformed(table: pl.DataFrame, fit: Fit, back: ResponseScale) -> pl.DataFrame:
    """The ends of an interval are transformed, which keeps its coverage. Zero is not tested."""
    smearing = fit.support.smearing
    eta, *ends = (table[name].to_numpy() for name in ("estimate", "conf_low", "conf_high"))
    low, high = np.sort([back.mean(end, smearing) for end in ends], axis=0)
    untested = pl.lit(None, pl.Float64)
    return table.with_columns(
        estimate=back.mean(eta, smearing),
        std_error=table["std_error"] * np.abs(back.slope(eta, smearing)),
        statistic=untested,
        p_value=untested,
        conf_low=low,
        conf_high=high,
    )


class _Layout:
    """A grid whose first axes make the `terms`, and whose others make the `groups`.

    `slope` names the predictor whose slopes are compared between the terms, if one is.
    """

    def __init__(
        self,
        fit: Fit,
        names: Sequence[str],
        by: Names | None,
        at: Mapping[str, Any] | None,
        weights: str,
        level: float,
        slope: str | None = None,
    ) -> None:
        self.level = check_fraction("level", level)
        self.grid = grid = reference_grid(fit, [*names, *as_names(by)], at=at, weights=weights)
        self.own, self.by = grid.axes[: len(names)], grid.axes[len(names) :]
        self.slope = () if slope is None else (grid.predictors.resolve(slope),)
        given = grid.predictors.keyed("at", at)
        for axis in grid.axes:
            if axis.levels is None and axis.name not in given:
                low, high = grid.predictors.extent(axis.name)[:2]
                ends = Axis.of_numbers(axis.name, (low, high), grid.predictors.kind(axis.name))
                raise BetahatError(
                    f"`{axis.name}` is a number, from {' to '.join(ends.labels)}, so it has no "
                    "levels. Choose its values with `at`, or make it a factor in the formula."
                )
        self.terms = cell_labels(self.own, named=False)
        self.groups = math.prod(axis.size for axis in self.by)

    def place(self, versus: Any) -> int | None:
        """Which of the terms `versus` is."""
        if versus is None:
            return None
        if len(self.own) == 1:
            return place_among(self.own[0], versus)
        label = ", ".join(map(str, versus)) if isinstance(versus, (list, tuple)) else versus
        name = ":".join(axis.name for axis in self.own)
        return place_among(Axis(name, np.full(len(self.terms), np.nan), tuple(self.terms)), label)

    def result(
        self,
        kind: str,
        subject: str,
        table: pl.DataFrame,
        back: ResponseScale | None,
        notes: list[str],
        adjust: str = "none",
    ) -> Marginal:
        grid, each = self.grid, table.height // self.groups
        group = np.repeat(np.arange(self.groups), each)
        leading = cell_columns(self.by, table.columns)[group] if self.by else pl.DataFrame()
        labels, groups = table["term"].to_list(), cell_labels(self.by, named=True)
        if self.by:
            labels = [f"{label} ({groups[k]})" for label, k in zip(labels, group, strict=True)]
        notes = [*self._notes(table["estimate"].to_numpy(), back), *notes, *wald.caveats(grid.fit)]
        return Marginal(
            self._title(subject, adjust),
            pl.DataFrame([*leading, *table]),
            tuple(notes),
            kind,
            tuple(leading.columns),
            grid.weights,
            "response" if back else "model",
            self.level,
            adjust,
            tuple(labels),
        )

    def _title(self, subject: str, adjust: str) -> str:
        own, by = (listing((a.name for a in axes), quote="") for axes in (self.own, self.by))
        lines = [subject + (f" by {own}" if own else "") + (f", for each {by}" if by else "")]
        if conditions := "; ".join(self.grid.conditions()):
            lines.append(conditions[0].upper() + conditions[1:])
        intervals = f"{percent(self.level)} intervals"
        if adjust != "none":
            intervals += f"; {ADJUSTMENTS[adjust]}{', within each group' if by else ''}"
        return "\n".join([*lines, intervals]) + wald.under(self.grid.fit.covariance)

    def _notes(self, estimates: Array, back: ResponseScale | None) -> Iterator[str]:
        grid = self.grid
        if unknown := int(np.isnan(estimates).sum()):
            yield (
                f"No estimate for {counted(unknown, 'row')}: the data lack a combination of "
                "values that is needed, so the answer would depend on which aliased column was "
                "dropped. Use `by` or `at` to keep to the combinations that occur."
            )
        if outside := grid.outside():
            yield f"Extrapolation: {listing(outside)} is set beyond the data's range."
        partners = {
            name for axis in self.own for name in grid.predictors.partners(axis.name, *self.slope)
        }
        given = {axis.name for axis in (*grid.axes, *grid.given)}
        if hidden := [name for name in grid.predictors.names if name in partners - given]:
            yield (
                f"The differences depend on {listing(hidden)}, through an interaction that this "
                "table does not show. Use `by` or `at` to see how."
            )
        if back and back.link != "linear" and grid.averaged:
            yield (
                f"The average over {listing(axis.name for axis in grid.averaged)} was taken on "
                "the model's scale, and then transformed back."
            )

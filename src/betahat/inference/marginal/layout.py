"""How means, contrasts and slopes are laid out: their rows, their heading and their notes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from betahat.arrays import Array
from betahat.data.source import as_names
from betahat.display import Section
from betahat.errors import BetahatError, check_fraction
from betahat.fit.fit import Fit
from betahat.fit.means import MeanScale
from betahat.inference import wald
from betahat.inference.marginal.axes import Axis, place_among
from betahat.inference.marginal.cells import cell_columns, cell_labels
from betahat.inference.marginal.grid import reference_grid
from betahat.inference.marginal.pairwise import ADJUSTMENTS
from betahat.notes import Note, option
from betahat.results import Titled
from betahat.wording import counted, listing, percent


@dataclass(frozen=True, eq=False, repr=False)
class Marginal(Titled):
    """Means, contrasts or slopes: an estimate table, led by a column for each of `by`.

    Attributes:
        kind: "means", "contrasts" or "slopes".
        weights: How other factors were averaged: "equal", "proportional" or "observed".
        adjust: The allowance made for several comparisons.
        labels: A name for each row that says which group it is in.
        axes: The predictors whose combinations are the cells. The first varies fastest.
        response: What is estimated, such as "Mean sales".
        conditions: Where the other predictors are held, if there are any.
        reading: For differences, a sentence on which way they run.
    """

    kind: str
    by: tuple[str, ...]
    weights: str
    scale: str
    level: float
    adjust: str
    labels: tuple[str, ...] = field(repr=False)
    axes: tuple[Axis, ...] = field(repr=False)
    response: str = field(repr=False)
    conditions: str = field(default="", repr=False)
    reading: str = field(default="", repr=False)

    def sections(self) -> Iterator[Section]:
        yield self.title
        # Whether a mean is zero is seldom the question, and its p-value reads as a comparison's.
        yield self.table.drop("statistic", "p_value") if self.kind == "means" else self.table
        if self.reading:
            yield self.reading


class MarginalLayout:
    """A grid whose first axes make the `terms`, and whose others make the `groups`.

    `slope` names the predictor whose slopes are compared between the terms, if one is.
    """

    def __init__(
        self,
        fit: Fit,
        names: Sequence[str],
        by: str | Sequence[str] | None,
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
                    "levels. Choose its values with "
                    + option("at")
                    + ", or make it a factor in the formula."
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
        on: MeanScale,
        notes: Sequence[Note] = (),
        adjust: str = "none",
    ) -> Marginal:
        grid, each = self.grid, table.height // self.groups
        group = np.repeat(np.arange(self.groups), each)
        leading = cell_columns(self.by, table.columns)[group] if self.by else pl.DataFrame()
        labels, groups = table["term"].to_list(), cell_labels(self.by, named=True)
        if self.by:
            labels = [f"{label} ({groups[k]})" for label, k in zip(labels, group, strict=True)]
        notes = [
            *self._notes(table["estimate"].to_numpy(), on),
            *on.notes,
            *wald.unmeasured_level(self.grid.fit, table),
            *notes,
            *wald.caveats(grid.fit),
        ]
        return Marginal(
            self._title(subject, adjust),
            pl.DataFrame([*leading, *table]),
            tuple(notes),
            kind,
            tuple(leading.columns),
            grid.weights,
            on.link.scale,
            self.level,
            adjust,
            tuple(labels),
            tuple(grid.axes),
            subject,
            self._conditions,
        )

    @cached_property
    def _conditions(self) -> str:
        text = "; ".join(self.grid.conditions())
        return text[:1].upper() + text[1:]

    def _title(self, subject: str, adjust: str) -> str:
        own, by = (listing((a.name for a in axes), quote="") for axes in (self.own, self.by))
        lines = [subject + (f" by {own}" if own else "") + (f", for each {by}" if by else "")]
        lines += filter(None, [self._conditions])
        intervals = f"{percent(self.level)} intervals"
        if adjust != "none":
            intervals += f"; {ADJUSTMENTS[adjust]}{', within each group' if by else ''}"
        return "\n".join([*lines, intervals]) + wald.under(self.grid.fit.covariance)

    def _notes(self, estimates: Array, on: MeanScale) -> Iterator[Note]:
        grid, narrow = self.grid, "Use " + option("by") + " or " + option("at")
        unknown = int(np.isnan(estimates).sum())
        if unknown and grid.fit.infinite:
            text = f"No estimate for {counted(unknown, 'row')}: an infinite coefficient is needed."
            yield Note("not_estimable", text)
        elif unknown:
            yield Note(
                "not_estimable",
                f"No estimate for {counted(unknown, 'row')}: the data lack a combination of "
                "values that is needed, so the answer would depend on which aliased column was "
                "dropped.",
                narrow + " to keep to the combinations that occur.",
            )
        if outside := grid.outside():
            text = f"Extrapolation: {listing(outside)} is set beyond the data's range."
            yield Note("extrapolation", text)
        partners = {
            name for axis in self.own for name in grid.predictors.partners(axis.name, *self.slope)
        }
        given = {axis.name for axis in (*grid.axes, *grid.given)}
        if hidden := [name for name in grid.predictors.names if name in partners - given]:
            yield Note(
                "hidden_interaction",
                f"The differences depend on {listing(hidden)}, through an interaction that this "
                "table does not show.",
                narrow + " to see how.",
            )
        averaged = [axis.name for axis in grid.averaged]
        if grid.fit.absorbed:
            averaged += [each.effect.label for each in grid.fit.absorbed.effects]
        if not on.link.linear and averaged and grid.weights != "observed":
            yield Note(
                "averaged_on_model_scale",
                f"The average over {listing(averaged)} was taken on the model's scale, and then "
                "transformed back.",
                "To average the means themselves, use "
                + option("weights", "observed", flag="--average")
                + ".",
            )

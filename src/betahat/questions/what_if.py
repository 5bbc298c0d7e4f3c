"""How much the prediction changes when some predictors do."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import polars as pl

from betahat.arrays import Array, Indices
from betahat.data.block import Block
from betahat.data.source import as_names
from betahat.design.batch import Batch
from betahat.design.weights import PRECISION
from betahat.errors import BetahatError, check_fraction
from betahat.fit.fit import Fit, check_fit
from betahat.fit.means import MeanScale
from betahat.fit.support import RANGE_UNKNOWN
from betahat.formula.lags import is_plain
from betahat.inference import wald
from betahat.inference.marginal.axes import Axis, Predictors, count_levels
from betahat.inference.marginal.cells import cell_columns, cell_labels, crossed, flat_index
from betahat.inference.marginal.points import observed_columns, repeated, with_columns
from betahat.inference.marginal.quantities import Quantities, with_ratios
from betahat.linalg.groups import GroupSums
from betahat.notes import Note, option
from betahat.questions.causes import carry_over_notes, causal_note
from betahat.questions.scenario import Scenario, ScenarioEffect, ScenarioSums, Settings
from betahat.results import Titled
from betahat.wording import counted, listing, percent

MOST_GROUPS = 10_000


@dataclass(frozen=True, eq=False, repr=False)
class WhatIf(Titled):
    """The mean change in the prediction: an estimate table, led by a column for each of `by`.

    Attributes:
        change: The change, in words.
        labels: A name for each row of the table that says which group it is for.
        rows: For each, the number of rows that were averaged; 1 at a point.
        beyond: For each, how many of those lie beyond the data, before or after the change.
        before: For each, the mean before the change, if the table has ratios.
        held: The predictors that were put at one value, and those values in words.
    """

    change: str
    by: tuple[str, ...]
    scale: str
    level: float
    labels: tuple[str, ...]
    rows: tuple[int, ...]
    beyond: tuple[int, ...]
    before: tuple[float, ...]
    scenario: Scenario = field(repr=False)
    held: Mapping[str, str] = field(repr=False)


class _Cells(NamedTuple):
    """The mean change, and for a ratio the mean before it, in each cell that has rows.

    Attributes:
        places: Their places among all the combinations.
        over: What they were taken over, in words.
        averaged: Whether that was the fit's rows, rather than one point each.
    """

    axes: list[Axis]
    places: Indices
    change: Quantities
    before: Quantities | None
    rows: Array
    beyond: Array
    over: str
    averaged: bool

    @classmethod
    def of(
        cls,
        fit: Fit,
        on: MeanScale,
        axes: list[Axis],
        parts: Sequence[ScenarioSums],
        over: str,
        *,
        averaged: bool,
    ) -> _Cells:
        def joined(sums: Sequence[GroupSums]) -> Array:
            return np.hstack([each.matrix().toarray() for each in sums])

        counts = joined([part.counts for part in parts])
        places = np.flatnonzero(counts[0])
        rows, weight, beyond, unknown = counts[:, places]

        def means(sums: Sequence[Sequence[GroupSums]]) -> Quantities:
            gradients, *curved = (joined(s)[:, places] / weight for s in zip(*sums, strict=True))
            if not curved:
                return Quantities.linear(fit, on.link.unit * gradients.T)
            (values,) = curved
            return Quantities(gradients.T, np.where(unknown, np.nan, values[0]), values[1:].T)

        change = means([part.change for part in parts])
        before = means([part.before for part in parts]) if on.link.has_ratios else None
        if fit.infinite and before:  # where every row is at its limit, no change can be measured
            measured = before.gradients.any(axis=1)
            change = change._replace(values=np.where(measured, change.values, np.nan))
        return cls(axes, places, change, before, rows, beyond, over, averaged)


def what_if(
    fit: Fit,
    change: Settings = None,
    *,
    times: Settings = None,
    start: Settings = None,
    to: Settings = None,
    at: Settings = None,
    by: str | Sequence[str] | None = None,
    scale: str | None = None,
    level: float = 0.95,
) -> WhatIf:
    """The mean of ŷ(after) − ŷ(before) over the fit's rows, through every term that is touched.

    On the model's scale this is d̄ᵀβ̂ for the mean difference d̄ of the rows of X, so its t interval
    is exact. The rows are taken as given, and count by frequency or sampling weights only.

    Args:
        fit: The fit.
        change: Amounts to add, such as {"TV": 20}.
        times: Multiples, such as {"price": 1.1}. They apply before `change` does.
        start: Values to start from, in place of those observed.
        to: Values to go to, such as {"smoke": "yes"}.
        at: Values to put predictors at first. Several for one give a row for each, and those
            that are not named stay as observed.
        by: Columns of the data, in the model or not, whose groups each get their own mean.
        scale: "model" or "response", as for `means`. On the response's scale, under a link or a
            transformation, the table also has the ratio of the mean after to the mean before.
        level: The confidence level.
    """
    check_fit(fit, "what_if")
    level = check_fraction("level", level)
    on = MeanScale.of(fit, scale)
    options = (change, times, start, to, at)
    known = Predictors(fit, [name for o in options if isinstance(o, Mapping) for name in o])
    scenario, settings = Scenario.of(known, change, times, start, to), known.settings("at", at)
    if both := [name for name in settings if name in scenario.start]:
        raise BetahatError(
            f"`{both[0]}` is in both "
            + option("at")
            + " and "
            + option("start")
            + ". Give it in just one."
        )
    given = settings | scenario.start
    comparison = ScenarioEffect(fit, scenario, given, on)
    axes, free = list(given.values()), set(known.names) - set(given)
    if by or (free and fit.rows is not None):
        cells = _over_rows(known, on, comparison, axes, as_names(by))
    else:
        _require_determined(known, scenario, free, on.link.has_ratios)
        cells = _at_points(known, on, comparison, axes, free)

    terms = [str(scenario)] * len(cells.rows)
    table = cells.change.estimates(fit, on).table(terms, level)
    if (before := cells.before) is not None:
        logs = (before + cells.change).log_ratio(before)
        table = with_ratios(table, logs.estimates(fit, on).table(terms, level, transformed=True))
    shown = [axis for axis in cells.axes if axis.size > 1 or axis.name not in given]
    leading = cell_columns(shown, table.columns)[cells.places] if shown else pl.DataFrame()
    labels = cell_labels(shown, named=True)
    title = f"Change in predicted {on.link.name}: {scenario}\n"
    told = scenario.start.keys() & scenario.changed
    held = {a.name: a.labels[0] for a in axes if a.size == 1 and a.name not in told}
    title += _subtitle(held, cells.over, level) + wald.under(fit.covariance)
    notes = [*_notes(fit, cells, table), *on.notes, *wald.caveats(fit)]
    notes += carry_over_notes(fit, scenario.changed)
    return WhatIf(
        title=title,
        table=pl.DataFrame([*leading, *table]),
        notes=(*notes, causal_note(fit, scenario.changed)),
        change=str(scenario),
        by=tuple(leading.columns),
        scale=on.link.scale,
        level=level,
        labels=tuple(labels[place] or str(scenario) for place in cells.places),
        rows=tuple(map(int, cells.rows)),
        beyond=tuple(map(int, cells.beyond)),
        before=() if before is None else tuple(before.values.tolist()),
        scenario=scenario,
        held=held,
    )


def _subtitle(held: Mapping[str, str], over: str, level: float) -> str:
    """The settings that neither the change's own words nor the table's columns show."""
    where = [f"{name} = {value}" for name, value in held.items()]
    parts = [f"at {listing(where, quote='')}" if where else "", over, f"{percent(level)} intervals"]
    line = "; ".join(filter(None, parts))
    return line[0].upper() + line[1:]


def _check_count(axes: Sequence[Axis]) -> int:
    if (count := math.prod(axis.size for axis in axes)) > MOST_GROUPS:
        raise BetahatError(
            f"{listing(axis.name for axis in axes if axis.size > 1)} would give {count:,} answers, "
            f"and the limit is {MOST_GROUPS:,}. Group by columns with fewer values."
        )
    return count


def _over_rows(
    known: Predictors,
    on: MeanScale,
    comparison: ScenarioEffect,
    axes: list[Axis],
    by: Sequence[str],
) -> _Cells:
    """One pass, after one for each column of `by` whose levels the fit does not know."""
    fit = known.fit
    rows = fit.require_rows("`by`").counted().reading(by)
    groups = [
        known.usual(name)
        if name in known.names and known.is_factor(name)
        else Axis.of_levels(name, count_levels(rows, name))
        for name in dict.fromkeys(by)
    ]
    if empty := [axis.name for axis in groups if not axis.size]:
        raise BetahatError(f"`{empty[0]}` is missing in every row used. Group by another column.")
    if both := [axis.name for axis in axes if axis.name in by and axis.size > 1]:
        raise BetahatError(
            f"`{both[0]}` has several values in "
            + option("at")
            + ", so leave it out of "
            + option("by")
            + "."
        )
    _check_count([*groups, *axes])
    count, sizes = _check_count(groups), [a.size for a in groups]
    points = crossed([axis.size for axis in axes]).T

    def measure(batch: Batch) -> list[ScenarioSums]:
        codes = [axis.codes(batch) for axis in groups]
        values = observed_columns(fit.design, batch)
        observed = None if axes else comparison.observed(batch)
        weights, effects = fit.averaging_weights(batch), fit.held_effects(batch)
        copies = np.broadcast_to(batch.copies, batch.n)
        if codes and len(grouped := np.flatnonzero(np.min(codes, axis=0) >= 0)) < batch.n:
            codes = [each[grouped] for each in codes]
            values = {name: column[grouped] for name, column in values.items()}
            weights, effects, copies = weights[grouped], effects[grouped], copies[grouped]
            observed = observed and observed.take(grouped)
        block = Block(0, len(codes[0]) if codes else batch.n, values)
        cells = flat_index(codes, sizes, block.size)
        starts = (with_columns(block, repeated(axes, point, block.size)) for point in points)
        return [
            comparison.totals(start, cells, count, weights, effects, observed, copies)
            for start in starts
        ]

    totals = rows.reduce(measure)
    over = f"averaged over {counted(int(totals[0].counts.matrix().dense[0].sum()), 'row')}"
    over += f", by {listing(by, quote='')}" if by else ""
    return _Cells.of(fit, on, [*groups, *axes], totals, over, averaged=True)


def _require_determined(
    known: Predictors, scenario: Scenario, free: set[str], curved: bool
) -> None:
    """Without rows, every predictor that the answer depends on must have been given a value."""
    needed = set(known.names) if curved else set()
    for name in scenario.changed:
        needed.update(known.partners(name))
        straight = all(is_plain(node) or node.code == name for node in known.variables(name))
        if name in scenario.to or name in scenario.times or known.is_factor(name) or not straight:
            needed.add(name)
    if lacking := [name for name in known.names if name in needed & free]:
        raise BetahatError(
            f"The answer depends on {listing(lacking)}, and this fit has only its estimates. "
            "Give values with "
            + option("at")
            + ", or fit the model to the data again to average over its rows."
        )


def _at_points(
    known: Predictors, on: MeanScale, comparison: ScenarioEffect, axes: list[Axis], free: set[str]
) -> _Cells:
    """The `free` predictors do not affect the answer, so any values will do for them."""
    count, rest = _check_count(axes), [known.stand_in(name) for name in free]
    columns = repeated(axes, list(crossed([axis.size for axis in axes])), count)
    block = Block(0, count, columns | repeated(rest, [0] * len(rest), count))
    totals = comparison.totals(block, np.arange(count), count, np.ones(count))
    return _Cells.of(
        known.fit, on, axes, [totals], "the same for every row" if free else "", averaged=False
    )


def _notes(fit: Fit, cells: _Cells, table: pl.DataFrame) -> Iterator[Note]:
    rows, beyond, averaged = int(cells.rows.sum()), int(cells.beyond.sum()), cells.averaged
    if unknown := int(table["estimate"].is_nan().sum()):
        yield Note(
            "not_estimable",
            f"No estimate in {counted(unknown, 'row')} of the table: the change needs a "
            "combination of values that the data cannot estimate, such as "
            + (
                "a level whose outcomes are all alike."
                if fit.infinite
                else "an empty cell or one of two aliased columns moving alone."
            ),
        )
    yield from wald.unmeasured_level(fit, table)
    if beyond and unknown < table.height:
        who = f" for {beyond:,} of the {rows:,} {'rows' if averaged else 'points'}" * (rows > 1)
        yield Note(
            "extrapolation",
            f"Extrapolation: the change starts or ends beyond the data{who}, where the model may "
            "not hold.",
        )
    if not fit.ranges:
        yield RANGE_UNKNOWN
    if averaged and fit.weights and fit.weight_type is PRECISION:
        yield Note(
            "unweighted_average",
            "Each row counts once in the average, whatever its weight in the fit.",
        )

"""A first look at a table."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import starmap
from typing import Any

import numpy as np
import polars as pl

from betahat.data.block import Block, Kind, is_missing
from betahat.data.levels import spell
from betahat.data.opening import Data, as_source
from betahat.data.source import ROW_NAMES
from betahat.data.summaries import Passes, drive, together
from betahat.display import Section
from betahat.errors import BetahatError, check_count
from betahat.notes import Note
from betahat.questions.exploring.anomalies import anomalies, high_correlations
from betahat.questions.exploring.correlations import Grouping, measure_associations
from betahat.questions.exploring.selection import SelectedRows, column_names
from betahat.questions.exploring.summaries import (
    MOST_DISTINCT,
    ColumnSummary,
    group_levels,
    summarize,
)
from betahat.results import Result
from betahat.wording import counted, unused

MOST_GROUPS = 100
_MOST_PRINTED = 10
_UNNAMED = "(unnamed)"


@dataclass(frozen=True, eq=False, repr=False)
class Exploration(Result):
    """`table` has a row for each column of the data.

    Attributes:
        n: The number of rows.
        complete: How many have no missing value.
        correlations: Pearson's, each pair of numeric columns on the rows that have both.
        groups: With `by`, each group's rows and means.
        sample: At most 2,000 rows of the numeric columns, and of `by`, for a pairs plot.
    """

    n: int
    complete: int
    response: str | None
    by: str | None
    correlations: pl.DataFrame
    groups: pl.DataFrame | None
    sample: pl.DataFrame = field(repr=False)
    table: pl.DataFrame
    notes: tuple[Note, ...]

    def sections(self) -> Iterator[Section]:
        yield (
            f"{counted(self.n, 'row')} and {counted(self.table.height, 'column')}; "
            f"{'all' if self.complete == self.n else f'{self.complete:,}'} rows are complete"
        )
        numeric = pl.col("kind").is_in(["number", "boolean"])
        table = self.table.with_columns(pl.col("column").replace(ROW_NAMES, _UNNAMED))
        if (numbers := table.filter(numeric)).height:
            numbers = numbers.drop("kind", "n", "distinct", "values")
            yield numbers.with_columns(pl.selectors.matches("correlation").round(3))
        if (others := table.filter(~numeric)).height:
            yield others["column", "kind", "missing", "distinct", "values"]
        if 1 < self.correlations.height <= _MOST_PRINTED:
            yield "Correlations"
            yield self.correlations.with_columns(pl.selectors.float().round(3))
        if self.groups is not None:
            yield f"Means by {self.by}"
            yield self.groups


def explore(
    data: Data,
    *,
    response: str | None = None,
    by: str | None = None,
    columns: str | Sequence[str] | None = None,
    subset: str | None = None,
    seed: int = 0,
) -> Exploration:
    """Summarise each column, the missing values and the correlations, and flag anomalies.

    Args:
        data: A file, a table, or a dict of columns.
        response: A numeric column, whose correlation with each other one goes in the table.
        by: A column within whose groups to give the means.
        columns: The columns to describe; by default all.
        subset: A condition on the rows.
        seed: The seed of the sample that is kept for plotting.
    """
    source, seed = as_source(data), check_count("seed", seed, 0)
    response, by = (None if name is None else source.resolve(name) for name in (response, by))
    required = [name for name in (response, by) if name is not None]
    rows = SelectedRows(
        source, column_names(source, columns, required, "explore"), subset, required
    )
    if response and response != by:
        rows.use_codes(response)
    kinds = rows.kinds
    if response and kinds[response] == "text":
        raise BetahatError(f"The response `{response}` holds text. Choose a numeric column.")

    jobs: list[Passes[Any]] = [_count_rows(rows.names), *starmap(summarize, kinds.items())]
    (n, complete), *found = drive(together(jobs), rows.reduce)
    if not n:
        raise BetahatError(
            "No rows meet the `subset` condition." if subset else "The table has no rows."
        )
    summaries: dict[str, ColumnSummary] = dict(zip(kinds, found, strict=True))
    means = {name: p.moments.mean for name, p in summaries.items() if p.moments and p.moments.n}
    means.pop(ROW_NAMES, None)
    groups = None if by is None else Grouping(by, group_levels(by, summaries[by], MOST_GROUPS))
    associations = measure_associations(rows.reduce, means, groups, seed)
    numeric, pairs = list(means), dict(zip(means, associations.correlations, strict=True))

    table = pl.DataFrame([_row(name, kinds[name], summaries[name], n) for name in kinds], _SCHEMA)
    if response:
        against = dict(zip(numeric, pairs[response], strict=True)) if response in pairs else {}
        correlation = pl.Series([against.get(name) for name in kinds], dtype=pl.Float64)
        table = table.with_columns(correlation=correlation)
    notes = [*rows.source.notes, *rows.unread]
    for name, kind in kinds.items():
        notes += anomalies(name, kind, summaries[name], n)
    headings = {unused("column", pairs): pl.Series(numeric, dtype=pl.String)}
    return Exploration(
        n=n,
        complete=complete,
        response=response,
        by=by,
        correlations=pl.DataFrame({**headings, **pairs}),
        groups=associations.group_means,
        sample=associations.sample,
        table=table,
        notes=(*notes, *high_correlations(numeric, associations.correlations, response)),
    )


def _count_rows(names: Sequence[str]) -> Passes[tuple[int, int]]:
    def measure(block: Block) -> tuple[int, int]:
        gaps = np.zeros(block.size, bool)
        for name in names:
            gaps |= is_missing(block.columns[name])
        return block.size, block.size - int(gaps.sum())

    return (yield measure)


_STATISTICS = ("mean", "sd", "min", "q1", "median", "q3", "max")
_SCHEMA: dict[str, Any] = (
    dict.fromkeys(("column", "kind"), pl.String)
    | dict.fromkeys(("n", "missing", "distinct"), pl.Int64)
    | dict.fromkeys(_STATISTICS, pl.Float64)
    | {"values": pl.String}
)


def _row(name: str, kind: Kind, found: ColumnSummary, n: int) -> dict[str, Any]:
    levels, moments = found.levels, found.moments
    row: dict[str, Any] = {"column": name, "kind": kind, "n": found.n, "missing": n - found.n}
    row["distinct"] = None if levels is None else len(levels)
    if moments and moments.n and kind == "date":
        row["values"] = f"{spell(moments.low, kind)} to {spell(moments.high, kind)}"
    elif moments and moments.n:
        values = (moments.mean, moments.sd, moments.low, *found.quartiles, moments.high)
        row |= zip(_STATISTICS, values, strict=True)
    elif levels is None:
        row["values"] = f"more than {MOST_DISTINCT:,}"
    elif kind == "text":
        common = np.argsort(-levels.counts, kind="stable")[:4]
        shown = [f"{levels.labels[k][:30]} ({levels.counts[k]:,})" for k in common]
        row["values"] = ", ".join([*shown, *["..."] * (len(levels) > 4)])
    return row

"""A paper's Table 1: who is in the study, overall and in each group."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations, starmap
from typing import Any

import numpy as np
import polars as pl

from betahat.arrays import Array
from betahat.data.block import Block, Kind
from betahat.data.levels import Levels, spell
from betahat.data.opening import Data, as_source
from betahat.data.source import Source, as_names
from betahat.data.summaries import drive, together
from betahat.display import Document, Section
from betahat.display.table import DisplayTable, Entry, Row
from betahat.errors import BetahatError
from betahat.notes import Note, option
from betahat.questions.exploring.selection import SelectedRows, column_names
from betahat.questions.exploring.summaries import ColumnSummary, group_levels, summarize
from betahat.questions.vocabulary import ByName, Vocabulary
from betahat.results import Result
from betahat.wording import counted, listing, number

MOST_GROUPS, MOST_LEVELS = 20, 50
OVERALL = "Overall"
# A column is skewed if its mean lies this many standard deviations from its median.
_SKEWED = 0.25
_SCHEMA: dict[str, Any] = (
    dict.fromkeys(("variable", "level", "group"), pl.String)
    | {"n": pl.Int64}
    | dict.fromkeys(("mean", "sd", "percent", "median", "q1", "q3"), pl.Float64)
    | {"missing": pl.Int64, "smd": pl.Float64}
)


@dataclass(frozen=True, eq=False, repr=False)
class Description(Result):
    """The table `variable, level, group, n, mean, sd, percent, median, q1, q3, missing, smd`.

    A number has a row for each group, in which `n` counts its values. A category has one for each
    level too, in which `n` counts that level, and `percent` is out of the rows that have any.

    Attributes:
        sizes: The rows in each group, and in all under "Overall".
    """

    by: str | None
    sizes: dict[str, int]
    table: pl.DataFrame
    notes: tuple[Note, ...]
    layout: DisplayTable = field(repr=False)
    files: tuple[str, ...] = field(repr=False)

    @property
    def input_files(self) -> Sequence[str]:
        return self.files

    def sections(self) -> Iterator[Section]:
        yield self.layout

    def document(self, most_rows: int | None = None, *, typed: bool = False) -> Document:
        """Without the notes on how the file was read, which are no part of a paper."""
        notes = super().document(typed=typed).notes
        kept = (
            text for text, note in zip(notes, self.notes, strict=True) if note.code == "left_out"
        )
        return Document([self.layout], tuple(kept))


def describe(
    data: Data,
    *,
    by: str | None = None,
    columns: str | Sequence[str] | None = None,
    subset: str | None = None,
    median: str | Sequence[str] | None = None,
    labels: ByName = None,
    units: ByName = None,
) -> Description:
    """Describe a study's rows as a paper's first table does.

    The standardised difference is |m₁ − m₂|/√((v₁ + v₂)/2) for two groups' means and variances, and
    its multivariate form for a category (Yang and Dalton 2012). With more groups it is the mean
    over their pairs.

    Args:
        data: A file, a table, or a dict of columns.
        by: A column whose groups are set side by side.
        columns: The columns to describe; by default all.
        subset: A condition on the rows.
        median: The numbers to give as median [quartiles]; by default the skewed ones.
        labels: What to call the columns, by name; by default a file's own variable labels.
        units: What they are measured in, such as {"weight": "kg"}.
    """
    source = as_source(data)
    by = None if by is None else source.resolve(by)
    names = column_names(source, columns, [by] if by else [], "describe")
    if columns is None:
        names = [name for name in names if name not in source.index or name == by]
    rows = SelectedRows(source, names, subset, [by] if by else [])
    summaries = {OVERALL: _summaries(rows, rows.reduce)}
    if not (total := rows.reduce(lambda block: block.size)):
        raise BetahatError("No rows meet the condition." if subset else "The table has no rows.")
    sizes, notes = {OVERALL: total}, [*source.notes, *rows.unread]
    if by:
        levels = group_levels(by, summaries[OVERALL][by], MOST_GROUPS)
        for place, label in enumerate(levels.labels):
            label = f"{by} = {label}" if label == OVERALL else label
            summaries[label] = _summaries(rows, _within(rows, by, levels, place))
            sizes[label] = int(levels.counts[place])
    shown = {name: kind for name, kind in rows.kinds.items() if name != by}
    if many := [n for n, kind in shown.items() if _too_many(kind, summaries[OVERALL][n])]:
        text = f"Left out {listing(many)}, with over {MOST_LEVELS} different labels."
        notes.append(Note("left_out", text))
    if not (shown := {name: kind for name, kind in shown.items() if name not in many}):
        raise BetahatError("There is nothing to describe. Name other " + option("columns") + ".")
    medians = None if median is None else set(map(source.resolve, as_names(median)))
    words = _vocabulary(source, labels, units)
    variables = [
        _Variable(name, words.heading(name), kind, {g: s[name] for g, s in summaries.items()})
        for name, kind in shown.items()
    ]
    table = pl.DataFrame([row for each in variables for row in each.records(sizes)], _SCHEMA)
    layout = _layout(variables, sizes, medians, by and words.heading(by))
    return Description(by, sizes, table, tuple(notes), layout, tuple(source.files))


def _vocabulary(source: Source, labels: ByName, units: ByName) -> Vocabulary:
    given = Vocabulary.of(None, labels, units)
    labels, units = (
        {source.resolve(name): text for name, text in each.items()}
        for each in (given.labels, given.units)
    )
    own = {name: source.metadata.variable_labels.get(name) or name for name in source.names}
    return Vocabulary(own | labels, units)


def _summaries(rows: SelectedRows, reduce: Callable[[Any], Any]) -> dict[str, ColumnSummary]:
    found = drive(together(list(starmap(summarize, rows.kinds.items()))), reduce)
    return dict(zip(rows.kinds, found, strict=True))


def _within(rows: SelectedRows, by: str, levels: Levels, place: int) -> Callable[[Any], Any]:
    """Passes over the rows of one group."""

    def part(block: Block) -> Block:
        own = np.flatnonzero(levels.codes(block.columns[by]) == place)
        return Block(block.start, len(own), {name: block.columns[name][own] for name in rows.names})

    return lambda measure: rows.reduce(lambda block: measure(part(block)))


def _too_many(kind: Kind, found: ColumnSummary) -> bool:
    return kind == "text" and (found.levels is None or len(found.levels) > MOST_LEVELS)


class _Variable:
    """One column, with its summary in each group and overall."""

    def __init__(
        self, name: str, label: str, kind: Kind, groups: Mapping[str, ColumnSummary]
    ) -> None:
        self.name, self.label, self.kind, self.groups = name, label, kind, groups
        self.overall = groups[OVERALL]
        levels = self.overall.levels
        self.levels = levels.labels if levels and kind == "text" else ()
        numbers = kind in ("number", "boolean") and levels is not None and 0 < len(levels) <= 2
        self.binary = bool(numbers and levels and {*levels.values.to_list()} <= {0, 1})
        # Two whole numbers, such as 1 and 2 for sex, are codes: a reader wants their counts.
        coded = numbers and self.overall.whole and not self.binary and len(levels or ()) == 2
        self.counted = levels.labels if levels and coded else self.levels
        moments = self.overall.moments
        self.infinite = self.overall.n - moments.n if moments else 0

    def counts(self, found: ColumnSummary) -> list[int]:
        own = (
            dict(zip(found.levels.labels, found.levels.counts, strict=True)) if found.levels else {}
        )
        return [int(own.get(level, 0)) for level in self.counted]

    def _mean_and_variance(self, found: ColumnSummary) -> tuple[Array, Array]:
        if self.levels:
            shares = np.divide(self.counts(found), found.n)
            return shares, np.diag(shares) - np.outer(shares, shares)
        mean, sd = _mean_and_sd(found)
        return np.array([mean]), np.array([[mean * (1 - mean) if self.binary else sd**2]])

    @property
    def smd(self) -> float | None:
        """The standardised difference; None without two groups."""
        groups = [found for label, found in self.groups.items() if label != OVERALL]
        if len(groups) < 2:
            return None
        if not all(found.n for found in groups):
            return math.nan
        pairs = combinations(map(self._mean_and_variance, groups), 2)
        return float(np.mean([_distance(a - b, (u + v) / 2) for (a, u), (b, v) in pairs]))

    def records(self, sizes: Mapping[str, int]) -> Iterator[dict[str, Any]]:
        smd = self.smd
        for group, found in self.groups.items():
            row = {"variable": self.name, "group": group, "smd": smd}
            row |= {"missing": sizes[group] - found.n}  # type: ignore[dict-item]
            if self.levels:
                for level, count in zip(self.levels, self.counts(found), strict=True):
                    yield row | {"level": level, "n": count, "percent": _percent(count, found.n)}
            else:
                (mean, sd), (q1, median, q3) = _mean_and_sd(found), found.quartiles.tolist()
                row |= {"n": found.n, "mean": mean, "sd": sd}
                row |= {"percent": 100 * mean if self.binary else None}
                yield row | {"median": median, "q1": q1, "q3": q3}

    def lines(self, medians: set[str] | None) -> Iterator[tuple[str, list[Entry]]]:
        """Its heading and then any levels, each with a cell for each group."""
        every = self.groups.values()
        if self.levels or (self.counted and self.name not in (medians or ())):
            yield f"{self.label}, n (%)", [Entry()] * len(every)
            counts = [self.counts(found) for found in every]
            for place, level in enumerate(self.counted):
                cells = [_count(own[place], f.n) for own, f in zip(counts, every, strict=True)]
                yield f"\u2003{level}", cells
        elif self.binary:
            events = [round(np.nan_to_num(_mean_and_sd(found)[0]) * found.n) for found in every]
            yield f"{self.label}, n (%)", list(map(_count, events, (found.n for found in every)))
        elif self._by_median(medians):
            quartiles = [found.quartiles[[1, 0, 2]].tolist() for found in every]
            yield f"{self.label}, median [quartiles]", self._cells("{} [{}, {}]", quartiles)
        else:
            yield f"{self.label}, mean (SD)", self._cells("{} ({})", list(map(_mean_and_sd, every)))

    def _by_median(self, medians: set[str] | None) -> bool:
        (mean, sd), median = _mean_and_sd(self.overall), self.overall.quartiles[1]
        skewed = abs(mean - median) > _SKEWED * sd and len(self.overall.levels or range(9)) > 5
        return self.kind == "date" or (skewed if medians is None else self.name in medians)

    def _cells(self, form: str, groups: Sequence[Sequence[float]]) -> list[Entry]:
        """To the decimal that shows two digits of the spread, and at least the first below 100."""
        q1, _, q3 = self.overall.quartiles
        spread = min(filter(None, (_mean_and_sd(self.overall)[1], q3 - q1)), default=1.0)
        size = math.floor(math.log10(spread)) if 0 < spread < math.inf else 0
        decimals = max(1 - size, int(size < 2))

        def written(value: float) -> str:
            if math.isnan(value):
                return "–"
            if self.kind == "date":
                return spell(round(value), "date")
            if not -7 < size < 10:
                return number(value, 3)
            return f"{value:z{',' * (abs(value) >= 1e4)}.{decimals}f}"

        return [
            Entry(form.format(*map(written, values)), () if self.kind == "date" else tuple(values))
            if not math.isnan(values[0])
            else Entry("–")
            for values in groups
        ]


def _mean_and_sd(found: ColumnSummary) -> tuple[float, float]:
    moments = found.moments
    return (moments.mean, moments.sd) if moments and moments.n else (math.nan, math.nan)


def _distance(gap: Array, variance: Array) -> float:
    """Mahalanobis's. It is infinite if the groups differ where neither varies."""
    if not np.isfinite(variance).all():
        return math.nan
    solved = np.linalg.lstsq(variance, gap, rcond=1e-12)[0]
    explained = np.allclose(variance @ solved, gap, rtol=0, atol=1e-9 * np.abs(gap).max())
    return math.sqrt(max(float(gap @ solved), 0)) if explained else math.inf


def _percent(count: int, n: int) -> float:
    return 100 * count / n if n else math.nan


def _count(count: int, n: int) -> Entry:
    return (
        Entry(f"{count:,} ({_percent(count, n):.1f})", (count, _percent(count, n)))
        if n
        else Entry("–")
    )


def _layout(
    variables: Sequence[_Variable],
    sizes: Mapping[str, int],
    medians: set[str] | None,
    by: str | None,
) -> DisplayTable:
    compared, body = len(sizes) > 2, list[Row]()
    for variable in variables:
        last = [] if (smd := variable.smd) is None else [Entry.of(f"{smd:.2f}", smd)]
        for label, cells in variable.lines(medians):
            body.append([Entry(label), *cells, *last])
            last = [Entry()] * compared
        if any(gaps := [sizes[group] - found.n for group, found in variable.groups.items()]):
            body.append([Entry("\u2003missing"), *(Entry(f"{n:,}", (n,)) for n in gaps), *last])
    head = [
        [Entry(by or ""), *map(Entry, sizes), *[Entry("Std. diff.")] * compared],
        [Entry("Rows"), *(Entry(f"{n:,}", (n,)) for n in sizes.values()), *[Entry()] * compared],
    ]
    footnotes = ["Percentages are of the rows that have a value."] * any(
        variable.counted or variable.binary for variable in variables
    )
    if compared:
        pairs = ", averaged over pairs of groups" * (len(sizes) > 3)
        footnotes.append(f"Std. diff. is the groups' difference in standard deviations{pairs}.")
    if any(variable.smd == math.inf for variable in variables):
        footnotes.append("It is infinite where two groups do not overlap.")
    footnotes += [
        f"The figures for {each.label} leave out {counted(each.infinite, 'infinite value')}."
        for each in variables
        if each.infinite
    ]
    if by and (ungrouped := 2 * sizes[OVERALL] - sum(sizes.values())):
        footnotes.append(f"Rows with no value of {by} ({ungrouped:,}) count only in {OVERALL}.")
    return DisplayTable.of_rows(head, body, footnotes=footnotes)

"""A first look at a table."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from betahat.arrays import Array
from betahat.data.block import Block, Kind, is_missing
from betahat.data.levels import Levels, case_twins, spell, text_to_numbers
from betahat.data.opening import Data, as_source
from betahat.data.sampling import Lottery, lots
from betahat.data.source import ROW_NAMES, Source, as_names, block_size
from betahat.data.summaries import Passes, drive, together
from betahat.display import Section
from betahat.errors import BetahatError
from betahat.formula.evaluate import evaluate_numbers
from betahat.formula.syntax import quote_name
from betahat.model.frame import condition
from betahat.model.prepare import column_or_expression, columns_of
from betahat.questions.profile import MOST_DISTINCT, Profile, correlations, numbers_of, profile
from betahat.results import Result
from betahat.wording import amount, counted, listing

MOST_COLUMNS = 1000
MOST_GROUPS = 100
SAMPLE_ROWS = 2000
_MOST_PRINTED = 10
_OVERLAP = 0.9
_MOST_CODES = 6
_SENTINELS = (-9999, -999, -99, -9, 99, 999, 9999, 99999)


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
    notes: tuple[str, ...]

    def sections(self) -> Iterator[Section]:
        yield (
            f"{counted(self.n, 'row')} and {counted(self.table.height, 'column')}; "
            f"{'all' if self.complete == self.n else f'{self.complete:,}'} rows are complete"
        )
        numeric = pl.col("kind").is_in(["number", "boolean"])
        if (numbers := self.table.filter(numeric)).height:
            numbers = numbers.drop("kind", "n", "distinct", "values")
            yield numbers.with_columns(pl.selectors.matches("correlation").round(3))
        if (others := self.table.filter(~numeric)).height:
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
    """Summarise each column, the missing values and the correlations, and point out oddities.

    Args:
        data: A file, a table, or a dict of columns.
        response: A numeric column, whose correlation with each other one goes in the table.
        by: A column within whose groups to give the means.
        columns: The columns to describe; by default all.
        subset: A condition on the rows.
        seed: The seed of the sample that is kept for plotting.
    """
    source = as_source(data)
    response, by = (None if name is None else source.resolve(name) for name in (response, by))
    asked = [*map(source.resolve, as_names(columns))] or [n for n in source.names if n != ROW_NAMES]
    names = list(dict.fromkeys([*asked, *filter(None, (response, by))]))
    if len(names) > MOST_COLUMNS:
        raise BetahatError(
            f"The table has {len(names):,} columns, and `explore` takes {MOST_COLUMNS:,}. "
            "Choose some with `columns`."
        )
    rows = _Chosen(source, names, subset, required=[*filter(None, (response, by))])
    source, names = rows.source, rows.names
    if response and source.kinds[response] == "text":
        raise BetahatError(f"The response `{response}` holds text. Choose a numeric column.")
    jobs: list[Passes[Any]] = [_count_rows(names), *(profile(name, source) for name in names)]
    (n, complete), *found = drive(together(jobs), rows.reduce)
    if not n:
        raise BetahatError(
            "No rows meet the `subset` condition." if subset else "The table has no rows."
        )
    profiles: dict[str, Profile] = dict(zip(names, found, strict=True))
    means = {name: p.moments.mean for name, p in profiles.items() if p.moments and p.moments.n}
    numeric, groups = list(means), _groups(by, profiles)
    jobs = [correlations(numeric, np.array([*means.values()])), _by_row(numeric, by, groups, seed)]
    matrix, (sample, sums) = drive(together(jobs), rows.reduce)
    table = pl.DataFrame(
        [_row(name, source.kinds[name], profiles[name], n) for name in names], _SCHEMA
    )
    if response:
        against = (
            dict(zip(numeric, matrix[numeric.index(response)], strict=True))
            if response in means
            else {}
        )
        table = table.with_columns(
            correlation=pl.Series([against.get(name) for name in names], dtype=pl.Float64)
        )
    notes = [*source.notes, *rows.unread]
    notes += [
        note for name in names for note in _oddities(name, source.kinds[name], profiles[name], n)
    ]
    drawn = pl.DataFrame(dict(zip(numeric, sample, strict=False)))
    if by and groups:
        drawn = drawn.with_columns(
            pl.Series(
                by, [(*groups.labels, None)[int(k)] for k in sample[-1]], pl.Enum(groups.labels)
            )
        )
    return Exploration(
        n,
        complete,
        response,
        by,
        _labelled("column", numeric, dict(zip(numeric, matrix, strict=True))),
        _group_table(by, groups, numeric, sums) if by and groups else None,
        drawn,
        table,
        (*notes, *_overlaps(numeric, matrix, response)),
    )


class _Chosen:
    """The rows that meet the condition. A column that cannot be read is left out, with a note."""

    def __init__(
        self, source: Source, names: list[str], subset: str | None, required: list[str]
    ) -> None:
        self._condition = None if subset is None else column_or_expression("subset", subset, source)
        needed = [*required, *columns_of(filter(None, [self._condition]), source)]
        self.names, self.unread = names, []
        try:
            self.source = source.select([*names, *needed])
        except BetahatError:
            failures = {name: error for name in names if (error := _failure(source, name))}
            self.names = [name for name in names if name not in failures]
            self.unread = [f"Left out `{name}`. {error}" for name, error in failures.items()]
            self.source = source.select([*(self.names or names), *needed])

    def reduce(self, measure: Any) -> Any:
        return self.source.reduce(
            lambda block: measure(self._within(block)), block_size(len(self.names))
        )

    def _within(self, block: Block) -> Block:
        if self._condition is None:
            return block
        kept = condition(self._condition, evaluate_numbers(self._condition, block, {}))
        return Block(
            block.start, int(kept.sum()), {name: block.columns[name][kept] for name in self.names}
        )


def _failure(source: Source, name: str) -> BetahatError | None:
    try:
        source.select([name])
    except BetahatError as error:
        return error
    return None


def _count_rows(names: Sequence[str]) -> Passes[tuple[int, int]]:
    def measure(block: Block) -> tuple[int, int]:
        gaps = np.zeros(block.size, bool)
        for name in names:
            gaps |= is_missing(block.columns[name])
        return block.size, block.size - int(gaps.sum())

    return (yield measure)


def _groups(by: str | None, profiles: Mapping[str, Profile]) -> Levels | None:
    if by is None:
        return None
    if (levels := profiles[by].levels) is None or not 0 < len(levels) <= MOST_GROUPS:
        raise BetahatError(
            f"`by` needs from 1 to {MOST_GROUPS} groups, unlike `{by}`. Choose another column."
        )
    return levels


def _by_row(
    numeric: Sequence[str], by: str | None, groups: Levels | None, seed: int
) -> Passes[tuple[Array, Array]]:
    """A sample of rows, with their group last; and each group's counts and sums."""

    def measure(block: Block) -> tuple[Lottery, Array]:
        values = numbers_of(numeric, block)
        codes = groups.codes(block.columns[by]) if by and groups else np.zeros(block.size, int)
        member = codes == np.arange(len(groups) if groups else 0)[:, None]
        sums = (
            np.array([~np.isnan(values), np.nan_to_num(values)]) @ member.T
            if groups
            else np.empty(0)
        )
        drawn = lots(block.start + np.arange(block.size), seed)
        return Lottery(drawn, np.vstack([values, codes]), SAMPLE_ROWS), sums

    lottery, sums = yield measure
    return lottery.values, sums


def _labelled(heading: str, labels: Sequence[str], columns: Mapping[str, Any]) -> pl.DataFrame:
    """A table whose first column gives way if one of the user's has its name."""
    while heading in columns:
        heading += "_"
    return pl.DataFrame({heading: pl.Series(labels, dtype=pl.String), **columns})


def _group_table(by: str, groups: Levels, numeric: Sequence[str], sums: Array) -> pl.DataFrame:
    with np.errstate(invalid="ignore"):
        means = {
            name: row for name, row in zip(numeric, sums[1] / sums[0], strict=True) if name != by
        }
    return _labelled(by, groups.labels, {"n_" if "n" in means else "n": groups.counts} | means)


_STATISTICS = ("mean", "sd", "min", "q1", "median", "q3", "max")
_SCHEMA: dict[str, Any] = (
    dict.fromkeys(("column", "kind"), pl.String)
    | dict.fromkeys(("n", "missing", "distinct"), pl.Int64)
    | dict.fromkeys(_STATISTICS, pl.Float64)
    | {"values": pl.String}
)


def _row(name: str, kind: Kind, found: Profile, n: int) -> dict[str, Any]:
    levels, moments = found.levels, found.moments
    row = {"column": name, "kind": kind, "n": found.n, "missing": n - found.n}
    row["distinct"] = None if levels is None else len(levels)  # type: ignore[assignment]
    if moments and moments.n and kind == "date":
        row["values"] = f"{spell(moments.low, kind)} to {spell(moments.high, kind)}"
    elif moments and moments.n:
        values = (moments.mean, moments.sd, moments.low, *found.quartiles, moments.high)
        row |= zip(_STATISTICS, values, strict=True)  # type: ignore[arg-type]
    elif levels is None:
        row["values"] = f"more than {MOST_DISTINCT:,}"
    elif kind == "text":
        common = np.argsort(-levels.counts, kind="stable")[:4]
        shown = [f"{levels.labels[k][:30]} ({levels.counts[k]:,})" for k in common]
        row["values"] = ", ".join([*shown, *["..."] * (len(levels) > 4)])
    return row


def _oddities(name: str, kind: Kind, found: Profile, n: int) -> Iterator[str]:
    levels, moments = found.levels, found.moments
    if found.n < n * 0.8:
        yield f"`{name}` is missing in {1 - found.n / n:.0%} of rows, which a model using it loses."
    if levels is not None and len(levels) == 1:
        yield f"`{name}` is always {levels.labels[0]}, so it can explain nothing."
    elif kind == "text" and found.n:
        yield from _text_oddities(name, found)
    elif kind == "number" and moments and moments.n:
        if moments.n < found.n:
            yield f"`{name}` is infinite in {counted(found.n - moments.n, 'row')}. Correct those."
        yield from _number_oddities(name, found, moments.low, moments.high)


def _text_oddities(name: str, found: Profile) -> Iterator[str]:
    if (levels := found.levels) is not None:
        words = np.isnan(text_to_numbers(levels.values))
        if 0 < levels.counts[words].sum() < found.n / 2:
            strays = listing(map(repr, levels.values.filter(words)), quote="", most=4)
            yield f"`{name}` is mostly numbers, but has {strays}. Correct those cells."
            return
        if twins := case_twins(levels):
            yield f"`{name}` has {listing(map(repr, twins), quote='')}, which may be one level."
    if found.unique and found.n >= 10:
        yield f"`{name}` differs in every row, like an ID. Leave it out of models."


def _number_oddities(name: str, found: Profile, low: float, high: float) -> Iterator[str]:
    levels, (q1, _, q3) = found.levels, found.quartiles
    words = name.casefold().replace(".", " ").replace("_", " ").split()
    named = (bool(words) and words[-1] in ("id", "code", "zip", "postcode")) or name.endswith("ID")
    if found.whole and found.unique and found.n >= 10 and (named or high - low < 1.2 * found.n):
        yield f"`{name}` numbers the rows, like an ID. Unless it is a time, leave it out of models."
    elif found.whole and levels and (2 < len(levels) <= min(_MOST_CODES, found.n / 5) or named):
        yield (
            f"`{name}` has {len(levels):,} whole values. If they are codes rather than amounts, "
            f"write factor({quote_name(name)})."
        )
    for extreme in (low, high):
        if extreme in _SENTINELS and max(q1 - extreme, extreme - q3) > 5 * (q3 - q1) and low < high:
            yield (
                f"`{name}` has the value {amount(extreme)}, far from the rest. If that stands for "
                "missing, say so with `read(path, missing=...)`."
            )


def _overlaps(names: Sequence[str], matrix: Array, response: str | None) -> Iterator[str]:
    pairs = [
        f"`{names[j]}` with `{names[k]}` ({matrix[j, k]:.2f})"
        for j, k in zip(*np.nonzero(np.triu(np.abs(matrix) >= _OVERLAP, 1)), strict=True)
        if response not in (names[j], names[k])
    ]
    if pairs:
        yield (
            f"Some columns move closely together: {listing(pairs, quote='', most=5)}. A model with "
            "both cannot tell their slopes well apart."
        )

"""The values that a table's columns had some steps earlier, within each group."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from betahat.arrays import Indices
from betahat.data.block import Block, Kind, Labels, Values, is_missing
from betahat.data.levels import Tally, spell
from betahat.data.source import Source, as_names
from betahat.data.wrapped import Extended
from betahat.design.batch import Batch
from betahat.design.frame import Frame, RowCounts
from betahat.design.time import Step, in_steps, is_dated, times
from betahat.errors import BetahatError
from betahat.formula.evaluate import Learned
from betahat.formula.lags import Lag
from betahat.formula.parser import parse
from betahat.formula.syntax import quote_name
from betahat.linalg.matrix import Matrix
from betahat.notes import Note, option
from betahat.wording import listing

TIME_STEP = "time_step("
# New rows may lie off the fit's steps. Times are then matched to this fraction of a step.
_PARTS = 1024


class Timeline(NamedTuple):
    """The columns that place a row in time, and the step between its neighbours, once known."""

    time: str
    group: str | None = None
    step: Step | None = None

    @property
    def columns(self) -> tuple[str, ...]:
        return self.time, *as_names(self.group)

    @classmethod
    def of(cls, learned: Learned) -> Timeline | None:
        """The one that a design has learned, if it has any lags."""
        for code, values in learned.items():
            if code.startswith(TIME_STEP):
                time, *group = (node.value for node in parse(code).children)
                return cls(time, next(iter(group), None), Step(values[0], int(values[1])))
        return None

    def as_learned(self) -> Learned:
        """In the form of a term's means or knots, with which it is kept and saved."""
        return {f"{TIME_STEP}{', '.join(map(quote_name, self.columns))})": tuple(self.step or ())}


class Lagged(Extended):
    """A source whose blocks also hold some lagged columns.

    Attributes:
        timeline: With the step that the lags count in.
        described: That step in words.
    """

    def __init__(
        self, inner: Source, columns: Mapping[str, Values], timeline: Timeline, described: str
    ) -> None:
        super().__init__(inner)
        self._columns, self.timeline, self.described = columns, timeline, described

    @property
    def original(self) -> Source:
        return self.inner.original

    def select(self, names: Sequence[str], keep: Sequence[str] = ()) -> Source:
        return Lagged(self.inner.select(names, keep), self._columns, self.timeline, self.described)

    def extend(self, block: Block) -> Block:
        rows = slice(block.start, block.start + block.size)
        lagged = {name: values[rows] for name, values in self._columns.items()}
        return block._replace(columns={**block.columns, **lagged})

    @property
    def note(self) -> Note:
        time, group, _ = self.timeline
        within = f", within each `{group}`" if group else ""
        return Note("lag_step", f"Lags count in steps of {self.described} in `{time}`{within}.")


class SteadyState(Extended):
    """Rows of chosen values in a steady state: each lag of a column equals the column itself."""

    def select(self, names: Sequence[str], keep: Sequence[str] = ()) -> Source:
        return SteadyState(self.inner.select(names, keep))

    def extend(self, block: Block) -> Block:
        return block


def check_lags(source: Source, timeline: Timeline | None) -> Timeline:
    """Refuse, before any rows are read, if lags cannot be found in this source."""
    if timeline is None:
        raise BetahatError(
            "`lag`, `lead` and `diff` need "
            + option("time")
            + ", the column that puts the rows in order, and for several series "
            + option("group")
            + ". Where there is no such option, add the lag to the table as a column."
        )
    if absent := [name for name in timeline.columns if source.find(name) is None]:
        raise BetahatError(
            f"The model has lags, which are found by {listing(absent)}, and these rows have no "
            "such column. Give it, with the earlier rows that the lags reach back to."
        )
    source.require_memory("A model with `lag`, `lead` or `diff`")
    return timeline


def with_lags(source: Source, lags: Sequence[Lag], timeline: Timeline) -> Lagged:
    """The source with its `lags`, found among all its rows. Their columns must be selected."""
    source.require_memory("A model with `lag`, `lead` or `diff`")
    placed = place_rows(source, timeline)
    (steps, positions), block = (placed.steps, placed.positions), source.head(source.height or 0)
    if not steps.regular:
        raise BetahatError(
            f"The times in `{timeline.time}` do not fall on "
            + ("the steps that the fit had" if timeline.step else "equal steps")
            + ", so a lag has no meaning. Give a column that counts the periods."
        )
    earlier = {}
    for delay in {lag.steps for lag in lags}:
        earlier[delay] = np.full(block.size, -1)
        earlier[delay][positions] = np.append(positions, -1)[placed.earlier(delay)]
    columns = {lag.name: _taken(block.columns[lag.column], earlier[lag.steps]) for lag in lags}
    return Lagged(source, columns, timeline._replace(step=steps.unit), steps.step)


class TimeIndex:
    """The rows that have a time and a group, sorted so that one can be looked up by both.

    Attributes:
        positions: Their places in the input.
        moments, dated: Their `times`, and whether those are days.
    """

    def __init__(self, batch: Batch, timeline: Timeline, kind: Kind) -> None:
        self.positions = batch.positions()
        self.groups: Indices = np.zeros(batch.n, np.intp)
        if timeline.group and batch.n:
            values = batch.column(timeline.group)
            self.groups = Tally.of(values).levels(timeline.group, "number").codes(values)
        self.moments, self.dated = times(batch, timeline.time), is_dated(batch, timeline.time, kind)
        self.steps = in_steps(self.moments, self.dated, self.groups, timeline.step)
        counts = self.steps.counts
        self._ticks = np.rint(counts * _PARTS) if self.steps.regular else counts
        self._times, ranks = np.unique(self._ticks, return_inverse=True)
        self._firsts = self.groups.astype(np.int64) * len(self._times)
        self._order = np.argsort(self._firsts + ranks, kind="stable")
        self._keys = (self._firsts + ranks)[self._order]

    def first_repeat(self) -> tuple[int, int] | None:
        """Two rows of one group that have the same time."""
        if not (repeats := np.flatnonzero(np.diff(self._keys) == 0)).size:
            return None
        return int(self._order[repeats[0]]), int(self._order[repeats[0] + 1])

    def earlier(self, delay: int) -> Indices:
        """For each row, the one of its group that is `delay` steps before it, or −1."""
        order, wanted = self._order, self._ticks[self._order] - delay * _PARTS
        ranks = np.searchsorted(self._times, wanted).clip(max=len(self._times) - 1)
        keys = self._firsts[order] + ranks
        at = np.searchsorted(self._keys, keys).clip(max=len(keys) - 1)
        found = np.empty_like(order)
        there = (self._times[ranks] == wanted) & (self._keys[at] == keys)
        found[order] = np.where(there, order[at], -1)
        return found


def place_rows(
    source: Source, timeline: Timeline, positions: Indices | None = None, repeats: bool = False
) -> TimeIndex:
    """Some rows in memory, by default all that have a time. It may recur only if `repeats`."""
    block = source.head(source.height or 0)
    if positions is None:
        missing = np.any([is_missing(block.columns[name]) for name in timeline.columns], axis=0)
        positions = np.flatnonzero(~missing)
    frame = Frame(positions, {}, None, RowCounts(len(positions)))
    batch = Batch(Matrix(np.empty((0, len(positions)))), frame, block)
    placed = TimeIndex(batch, timeline, source.kinds[timeline.time])
    if not repeats and (pair := placed.first_repeat()):
        raise _repeated_time(source, batch, timeline, *pair)
    return placed


def _taken(values: Values, rows: Indices) -> Values:
    """The values in some rows, and a missing one for the row −1."""
    if isinstance(values, Labels):
        codes = np.append(values.codes, -1)[rows]
        return Labels(codes, values.levels, values.declared, values.numbers)
    return np.append(values, np.float32(np.nan))[rows]


def _repeated_time(source: Source, batch: Batch, timeline: Timeline, *pair: int) -> BetahatError:
    """The error for two of a batch's rows that have the same group and time."""

    def value(name: str) -> str:
        values, row = batch.column(name), pair[0]
        if isinstance(values, Labels):
            return repr(values.label(row))
        return spell(values[row].item(), source.kinds[name])

    first, second = batch.positions()[list(pair)] + 1
    found = f"`{timeline.time}` is {value(timeline.time)} in both row {first} and row {second}"
    if timeline.group is None:
        remedy = "For several series, name their column with " + option("group") + "."
        return BetahatError(f"{found}, and a series has one row for each time. " + remedy)
    return BetahatError(
        f"{found}, where `{timeline.group}` is {value(timeline.group)}. A group has one row for "
        "each time: remove or combine the repeats."
    )

"""Summary statistics of each column of a table, in two passes."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from betahat.arrays import Array, Indices
from betahat.data.block import Block, Kind, Labels, Values, is_missing
from betahat.data.levels import Levels, Tally
from betahat.data.summaries import Moments, Passes, moments, quantiles, together
from betahat.errors import BetahatError
from betahat.notes import option

# Past this many distinct values, a column's are no longer counted.
MOST_DISTINCT = 10_000
# This many of a column's smallest values are watched for a repeat in another block.
_WATCHED = 100
# This many distinct values at each end of a column are counted, however many lie between.
_EXTREMES = 8


@dataclass(frozen=True)
class Extremes:
    """A column's smallest and largest few numbers, in order, with the rows of each."""

    rows: dict[float, int]

    @classmethod
    def of(cls, ascending: Array, counts: Indices) -> Extremes:
        ends = [*range(len(ascending))[:_EXTREMES], *range(len(ascending))[-_EXTREMES:]]
        return cls({float(ascending[k]): int(counts[k]) for k in ends})

    def __add__(self, other: Extremes) -> Extremes:
        both = sorted((Counter(self.rows) + Counter(other.rows)).items())
        return Extremes(dict(both[:_EXTREMES] + both[-_EXTREMES:]))


class ColumnSummary(NamedTuple):
    """The counts and statistics of one column.

    Attributes:
        n: The rows with a value.
        levels: Its distinct values; None if there are too many.
        whole: Whether every value is text or a whole number.
        like_id: Whether they are whole, and none was seen twice.
        moments: Of its finite numbers; None for text.
        extremes: Its smallest and largest few distinct numbers, with their counts.
    """

    n: int
    levels: Levels | None
    whole: bool
    like_id: bool
    moments: Moments | None
    quartiles: Array
    extremes: Extremes


@dataclass(frozen=True, eq=False)
class _Counts:
    """Counts of a column's values, in bounded memory. They add over blocks.

    Attributes:
        tally: None once it has grown too large.
        smallest: The smallest few; None once a repeat or a fraction shows that this is no ID.
    """

    n: int
    tally: Tally | None
    whole: bool
    smallest: pl.DataFrame | None
    extremes: Extremes

    @classmethod
    def of(cls, values: Values) -> _Counts:
        if (missing := is_missing(values)).any():
            values = values[~missing]
        tally, smallest = Tally.of(values).occurring(), None
        whole = isinstance(values, Labels) or bool((values == np.rint(values)).all())
        if whole and len(tally) == len(values):
            column = (
                values.levels[values.codes] if isinstance(values, Labels) else pl.Series(values)
            )
            smallest = column.bottom_k(_WATCHED).to_frame("value")
        extremes = Extremes({}) if isinstance(values, Labels) else Extremes.of(*tally.arrays())
        return cls(len(values), _if_small(tally), whole, smallest, extremes)

    def __add__(self, other: _Counts) -> _Counts:
        tally = smallest = None
        extremes = self.extremes + other.extremes
        if self.tally is not None and other.tally is not None:
            tally = _if_small(self.tally + other.tally)
        if self.smallest is not None and other.smallest is not None:
            both = pl.concat([self.smallest, other.smallest], how="vertical_relaxed")["value"]
            smallest = None if both.is_duplicated().any() else both.bottom_k(_WATCHED).to_frame()
        return _Counts(self.n + other.n, tally, self.whole and other.whole, smallest, extremes)


def _if_small(tally: Tally) -> Tally | None:
    return tally if len(tally) <= MOST_DISTINCT else None


def _count(name: str) -> Passes[_Counts]:
    return (yield lambda block: _Counts.of(block.columns[name]))


def _finite(name: str, block: Block) -> Array:
    values = np.asarray(block.columns[name], float)
    kept = np.isfinite(values)
    return values if kept.all() else values[kept]


def summarize(name: str, kind: Kind) -> Passes[ColumnSummary]:
    """One pass for text, and two for numbers."""
    if kind == "text":
        counts, summary, quartiles = (yield from _count(name)), None, np.full(3, np.nan)
    else:
        numbers = partial(_finite, name)
        jobs: list[Passes[Any]] = [
            _count(name),
            moments(numbers),
            quantiles(numbers, (0.25, 0.5, 0.75)),
        ]
        counts, summary, quartiles = yield from together(jobs)
    levels = None if counts.tally is None else counts.tally.levels(None, kind)
    like_id = counts.smallest is not None and (levels is None or len(levels) == counts.n)
    return ColumnSummary(
        counts.n, levels, counts.whole, like_id, summary, quartiles, counts.extremes
    )


def group_levels(by: str, found: ColumnSummary, most: int) -> Levels:
    """The groups of the column `by`, or an error if it has none or too many."""
    if found.levels is None or not 0 < len(found.levels) <= most:
        raise BetahatError(
            option("by") + f" needs from 1 to {most} groups, unlike `{by}`. Choose another column."
        )
    return found.levels

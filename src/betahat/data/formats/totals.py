"""Rows of totals, subtotals and other summaries, told from data by their numbers.

The rows pass once, in order. The few that could be summaries are compared with the rows above them,
and the rest are added to the running sums. A row is left out if its match could hardly be chance,
and is an error if it looks like a summary and the numbers do not settle it.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from betahat.arrays import Array, Indices
from betahat.data.formats.matching import (
    ABOUT,
    CERTAIN,
    LIKELY,
    RECORD,
    STRONG,
    SUMS,
    ColumnSums,
    chance_of_leading_means,
    compare,
    running_sums,
    running_totals,
)
from betahat.data.formats.options import Options
from betahat.errors import BetahatError
from betahat.notes import option

_WORDS = {
    "subtotal": r"sub[- ]?totals?|(?:grand|overall) totals?|zwischensumme|sous-total",
    "total": r"totals?|totale|totaal|totalt|sums?|summe|suma|somme|(?:ins)?gesamt|итого|合计|合計",
    "all": r"all|overall",
    "mean": r"means?|averages?|avg|mittelwert|durchschnitt|moyenne|promedio",
    "median": r"median",
    "error": r"sem?|std\.? ?err(?:or)?|standard error",
    "deviation": r"s\.?d|std?\.? ?dev(?:iation)?|std|standard deviation",
    "variance": r"var|variance",
    "count": r"n|count",
    "minimum": r"min|minimum",
    "maximum": r"max|maximum",
}
_LABEL = rf"(?i)(?:^|[ (])(?:{'|'.join(_WORDS.values())})(?:$|[ :.()])"
_KIND = re.compile(
    r"(?:^|[ (])(?:{})(?=$|[ :.()])".format("|".join(f"(?P<{k}>{w})" for k, w in _WORDS.items())),
    re.IGNORECASE,
)
_FOOT = 12  # the last rows, each of which is compared whatever its label
_FAR = 2.5  # times the largest value above, which a doubling series does not reach
_TOP = 4096  # the first rows, among which means above their groups are sought
_TOP_CELLS = 2**22  # which are fewer in a table of thousands of columns
_ENOUGH_MISSES = 50  # after which a label is known to be an ordinary one


class NumericRows(NamedTuple):
    """Rows of a table: their lines and numbers, labels that name a statistic, and blank labels."""

    lines: Indices
    values: Array
    labels: pl.Series
    unnamed: NDArray[np.bool_]

    def at(self, rows: slice | Indices) -> NumericRows:
        return NumericRows(
            self.lines[rows], self.values[:, rows], self.labels[rows], self.unnamed[rows]
        )

    def followed_by(self, other: NumericRows) -> NumericRows:
        return NumericRows(
            np.append(self.lines, other.lines),
            np.hstack([self.values, other.values]),
            pl.concat([self.labels, other.labels]),
            np.append(self.unnamed, other.unnamed),
        )


@dataclass
class NamedSummaryRows:
    """The rows whose labels name one statistic, either alone ("Total") or among other words.

    Attributes:
        moments: Those of the rows that do not match.
        hits: The chance of each row that matches, by its line.
        misses: The lines of the others.
        central: Whether the first of those lies among the data, as a weighted mean would.
    """

    kind: str
    alone: bool
    moments: ColumnSums
    hits: dict[int, float] = field(default_factory=dict)
    misses: list[int] = field(default_factory=list)
    central: bool = False

    def is_large(self, data: ColumnSums) -> bool:
        """Whether the rows that do not match are bigger than the other data, as totals are."""
        own = self.moments
        others = (data.squares - own.squares) / (data.n - own.n)
        large = (own.squares / own.n > 2.25 * others)[own.n > 0]
        return bool(self.kind in SUMS and large.any() and (self.alone or large.mean() >= 0.5))


class SummaryRowFinder:
    """Takes a table's rows in order, and then says which are summaries.

    Attributes:
        columns: The names of the numeric columns that it compares.
        alerted: Whether any row so far could prove a summary if more columns, or rows that
            it was not given, were compared.
    """

    def __init__(self, columns: Sequence[str], options: Options, file: str, unit: str) -> None:
        self.columns, self.alerted = columns, False
        self._options, self._file, self._unit = options, file, unit
        self._none = self._data = ColumnSums.of(np.empty((len(columns), 0)))
        self._groups: dict[tuple[str, int], ColumnSums] = {}  # the data since each kind of summary
        self._families: dict[tuple[str, bool], NamedSummaryRows] = {}
        self._ordinary: set[str] = set()
        self._depth, self._previous, self._blanks = 0, "", 0
        self._waiting: NumericRows | None = None
        self._first: tuple[int, Array] | None = None
        self._top: NumericRows | None = None
        self._heading, self._heading_gap = 0, np.inf  # how many rows the first one sums
        self._proved: set[int] = set()
        self._doubtful: set[int] = set()
        self._unmarked: list[int] = []  # subtotals with no label, whose like cannot be found

    def add(self, lines: pl.Series, numbers: list[pl.Series], labels: list[pl.Series]) -> None:
        """The next rows: their numeric columns, and the columns that could label them."""
        values = pl.DataFrame(numbers).to_numpy(order="fortran").T.astype(float, copy=False)
        if infinite := np.isinf(values).any():  # it would seem to be the sum of anything
            values = np.where(np.isinf(values), np.nan, values)
        unnamed, names = np.isnan(values[0]), pl.Series(dtype=pl.String).clear(len(lines))
        for cells in labels[::-1]:
            if (found := cells.str.contains(_LABEL)).any():
                found &= (cells.str.len_bytes() < 80) & ~cells.is_in(self._ordinary)
                names = cells.zip_with(found.fill_null(False), names)
        if labels:
            unnamed = ~labels[0].str.contains(r"\S").fill_null(False).to_numpy()
        # The first row with no label, far down a table, may hold sums in other columns.
        self.alerted |= bool(self._top and not self._blanks and unnamed.any())
        rows = NumericRows(lines.to_numpy(), values, names, unnamed)
        if infinite or all(column.has_nulls() for column in numbers):
            rows = rows.at(np.flatnonzero(~np.isnan(values).all(axis=0)))
        if room := min(_TOP, _TOP_CELLS // len(values)) - (
            len(self._top.lines) if self._top else 0
        ):
            top = rows.at(np.arange(min(room, len(rows.lines))))
            self._top = self._top.followed_by(top) if self._top else top
        # The last rows wait, since they may prove to be the foot.
        if self._waiting and len(rows.lines) < _FOOT:
            rows = self._waiting.followed_by(rows)
        elif self._waiting:
            self._take(self._waiting, foot=False)
        self._take(rows.at(slice(-_FOOT)), foot=False)
        self._waiting = rows.at(slice(-_FOOT, None))

    @np.errstate(all="ignore")
    def _take(self, rows: NumericRows, foot: bool) -> None:
        lines, values, labels, unnamed = rows
        if not len(lines):
            return
        self._first = self._first or (int(lines[0]), values[:, 0].copy())
        moments, far = ColumnSums.of(values), np.zeros(len(lines), bool)
        for j in np.flatnonzero(moments.peak > RECORD * self._data.peak):
            far[running_totals(values[j], self._data.total[j], self._data.peak[j])] = True
        self._check_heading(values)
        named = labels.is_not_null().to_numpy()
        self.alerted |= bool(named.any())
        if not len(suspects := np.flatnonzero(far | foot | named)):
            self._count(moments)
            self._blanks += int(unnamed.sum())
            return
        done = 0
        for at, name in zip(suspects.tolist(), labels.gather(suspects).to_list(), strict=True):
            label = "" if name in self._ordinary else (name or "").strip()
            if not (label or far[at] or foot):
                continue
            if at > done:
                self._count(ColumnSums.of(values[:, done:at]))
            line, row, done = int(lines[at]), values[:, at], at + 1
            if label and self._labelled(line, row, label):
                self._depth += 1
            elif not self._unlabelled(line, row, self._stands_out(unnamed, at), foot):
                self._count(ColumnSums.of(values[:, at : at + 1]))
            self._previous = label
        if done < len(lines):
            self._count(ColumnSums.of(values[:, done:]))
        self._blanks += int(unnamed.sum())

    def _check_heading(self, values: Array) -> None:
        """Whether the first row sums the next few, as a pivot table's first subtotal does."""
        assert self._first is not None
        row = self._first[1]
        lead = np.flatnonzero(~np.isnan(row))[-1]
        gaps = np.abs(running_sums(values[lead]) + (self._data.total[lead] - 2 * row[lead]))
        if gaps[end := gaps.argmin()] <= ABOUT * abs(row[lead]) and self._heading_gap > gaps[end]:
            self._heading_gap = gaps[end]
            group = self._data.plus(ColumnSums.of(values[:, : end + 1])).without(row)
            hits, misses, chance = compare(row, group, "total")
            self.alerted |= hits > 1 and chance < LIKELY
            if group.n.max() > 2 and hits > 1 and chance < (CERTAIN if misses else STRONG / 10):
                self._heading = int(group.n.max())

    def _stands_out(self, unnamed: NDArray[np.bool_], at: int) -> bool:
        """Whether a row has no label, though nearly all the data above it have one."""
        if not unnamed[at]:
            return False
        blanks = self._blanks + unnamed[:at].sum() - len(self._proved)
        return bool(blanks <= self._data.n.max() / 200)

    def _count(self, data: ColumnSums) -> None:
        self._data, self._depth, self._previous = self._data.plus(data), 0, ""
        self._groups = {key: moments.plus(data) for key, moments in self._groups.items()}

    def _labelled(self, line: int, row: Array, label: str) -> bool:
        """Whether the row is what its label says, of all the data above or of its own group."""
        if not (found := _KIND.search(label)):
            return False
        kind, alone = str(found.lastgroup), found[0] == label.rstrip(":.")
        alone &= len(found[0]) > 3 or kind in ("total", "all", "mean")  # SD may be a state
        family = self._families.setdefault((kind, alone), NamedSummaryRows(kind, alone, self._none))
        key = ("total" if kind in SUMS else kind, self._depth)
        chances = []
        for above in (self._groups.get(key, self._data), self._data):
            hits, misses, chance = compare(row, above, kind)
            if kind in SUMS and hits and (not misses or chance < STRONG * 10):
                chances.append(min(chance, LIKELY))
            elif hits > misses and label != self._previous:  # one group has one mean
                chances.append(chance)
            elif kind in SUMS and not (means := compare(row, above, "mean")).misses:
                chances += [means.chance] if means.chance < STRONG else []
        if chances or kind not in SUMS:
            self._groups[key] = self._none
        if chances:
            family.hits[line] = min(chances)
            return True
        family.misses.append(line)
        if kind == "mean" and len(family.misses) == 1:
            family.central = not compare(row, self._data, "median").misses
        family.moments = family.moments.plus(ColumnSums.of(row[:, None]))
        many = len(family.misses) > _ENOUGH_MISSES + 3 * len(family.hits)
        if many and not (kind in SUMS and self._options.totals == "drop"):
            self._ordinary.add(label)
        return False

    def _unlabelled(self, line: int, row: Array, unnamed: bool, foot: bool) -> bool:
        """Whether the row's numbers alone show it to be a summary of all the data above."""
        above = self._data
        if above.n.max() < 2:
            return False
        times = np.where((above.n > 1) & (above.peak > 0), np.abs(row) / above.peak, np.nan)
        far = (times >= _FAR) & (above.n > 2)
        hits, misses, chance = compare(row, above, "total")
        far_hits = compare(np.where(far, row, np.nan), above, "total").hits if hits else 0
        proved = (
            (chance < LIKELY and unnamed and not misses)
            or (chance < STRONG and far_hits > misses)
            or (chance < CERTAIN and hits > 1)
        )
        # The third term of h, 2h, 3h is 1.5 times the second.
        doubtful: Any = chance < STRONG / 10 and hits > 1 and not misses and (times > 1.51).any()
        self.alerted |= unnamed or chance < (LIKELY if far_hits or hits > 1 else STRONG)
        if not foot:
            if doubtful or (proved and (far_hits or (unnamed and not misses))):
                self._unmarked.append(line)
            return False
        supported = unnamed or far_hits > 1 or (hits > 1 and not misses)
        doubtful |= far_hits > 0 and chance < (LIKELY if supported else STRONG)
        # A total may be out of date, or of rows that have since been removed.
        about = np.abs(row - above.total) <= ABOUT * np.abs(row)
        doubtful |= (about & (times > 2 * _FAR)).any() or (about & far).sum() > max(misses / 2, 1)
        doubtful |= unnamed and above.n.max() > 4 and far[np.isfinite(row)].all()
        hits, misses, chance = compare(row, above, "mean")
        if not (proved or misses):
            proved = unnamed and chance < STRONG
            doubtful |= chance < (LIKELY if unnamed else STRONG / 10 if hits > 1 else CERTAIN)
        self.alerted |= bool(doubtful or not misses or far.any())
        if proved or doubtful:
            (self._proved if proved else self._doubtful).add(line)
        return bool(proved)

    @np.errstate(all="ignore")
    def close(self) -> None:
        """Take the last rows as the foot."""
        if self._waiting is not None:
            self._take(self._waiting, foot=True)
        if self._first and self._top:
            label = _KIND.search(self._top.labels[0] or "")
            most = STRONG if label and label.lastgroup == "mean" else CERTAIN
            chance = chance_of_leading_means(self._top.values)
            if chance < most:
                self._unmarked.insert(0, self._first[0])
            sizes = np.nan_to_num(np.abs(self._top.values))
            far = sizes[:, 0] > _FAR * sizes[:, 1:].max(axis=1, initial=0)
            self.alerted |= chance < LIKELY or bool(far.any())
            self.alerted |= _sums_the_rest(self._first[1], self._data) or bool(self._heading)

    @np.errstate(all="ignore")
    def summaries(self) -> list[int]:
        """The lines to leave out. A row still in doubt is an error, unless `totals` settles it."""
        if self._waiting is None or not len(self._waiting.lines):
            return []
        last = self._waiting.lines.tolist()
        # The foot is the run of last rows that are, or may be, summaries.
        suspects = self._proved | self._doubtful
        for family in self._families.values():
            suspects.update(family.hits, family.misses[-_FOOT:])
        foot = set(
            last[max((at + 1 for at, n in enumerate(last) if n not in suspects), default=1) :]
        )
        for family in self._families.values():
            self._judge(family, foot, last[0])
        for family in self._families.values():
            if not family.misses:  # a weak match is enough in a block of summaries
                beside = {
                    n for n in family.hits if not self._proved.isdisjoint(range(n - 3, n + 4))
                }
                self._proved |= beside
        self._check_ends(last)
        if self._options.footer is not None:
            self._proved, self._doubtful = self._proved - foot, self._doubtful - foot
        doubtful = self._doubtful - self._proved
        if self._unmarked and not self._proved.issuperset(self._unmarked):
            raise self._error(
                self._unmarked[0],
                "holds the sums or means of the rows next to it, as subtotals do",
                "Remove them, or put each below its rows and label it Subtotal.",
            )
        if doubtful and self._options.totals is None:
            options = option("totals", "drop")
            if doubtful <= set(last):
                options += f", or as `footer` the number of filled {self._unit}s below the data"
            raise self._error(
                min(doubtful),
                "may be a total or another summary, but its numbers do not prove it",
                "To leave out such rows, give " + options + ".",
            )
        return sorted(self._proved | doubtful)

    @np.errstate(all="ignore")
    def check_last_row(self, earlier: Sequence[SummaryRowFinder]) -> None:
        """Refuse a last row that sums this part of a table together with the earlier parts."""
        if self._waiting is None or not len(self._waiting.lines):
            return
        line, row = int(self._waiting.lines[-1]), self._waiting.values[:, -1]
        parts = [self, *earlier]
        shared = [name for name in self.columns if all(name in each.columns for each in parts)]
        if shared and line not in self._proved | self._doubtful:
            sums = (each._data.at(list(map(each.columns.index, shared))) for each in parts)
            if _sums_the_rest(row[np.isin(self.columns, shared)], reduce(ColumnSums.plus, sums)):
                raise self._error(line, "holds the totals of all the parts", "Remove it.")

    def _judge(self, family: NamedSummaryRows, foot: set[int], near_end: int) -> None:
        hits, lines = family.hits, [*family.hits, *family.misses]
        sums, single, at_foot = family.kind in SUMS, len(lines) == 1, foot.issuperset(lines)
        long = self._data.n.max() > 2 * _FOOT
        expected = not single or at_foot or (sums and family.alone)
        if not family.misses and min(hits.values()) <= (LIKELY if expected else CERTAIN):
            self._proved.update(hits)
            return
        for line, chance in hits.items():
            if chance < (STRONG if sums or (single and line >= near_end) else CERTAIN):
                self._proved.add(line)
            elif single and (chance < STRONG or (long and family.alone and line >= near_end)):
                self._doubtful.add(line)
        assert self._first is not None
        at_end = single and (at_foot or (sums and lines[0] == self._first[0]))
        if (
            (2 * len(hits) > len(lines) and (expected or sums))
            or (at_end and family.alone and family.kind != "all")
            or (at_end and family.central)
            or family.kind == "subtotal"
            or family.is_large(self._data)
        ):
            self._doubtful.update(lines)

    def _check_ends(self, last: list[int]) -> None:
        """Doubt a first row that sums the rest, and rows below the only summary of the table."""
        assert self._first is not None
        line, row = self._first
        if _sums_the_rest(row, self._data):
            self._doubtful.add(line)
        elif self._heading:
            self._unmarked.insert(0, line)
        if self._proved and self._proved <= set(last):
            below = [n for n in last if n > min(self._proved) and n not in self._proved]
            grouped = any(
                len(each.hits) > 1 or (each.kind in SUMS and max(each.hits) > below[0])
                for each in self._families.values()
                if each.hits and below
            )
            self._doubtful.update(() if grouped else below)

    def _error(self, line: int, fault: str, remedy: str) -> BetahatError:
        return BetahatError(
            f"In {self._file}, {self._unit} {line} {fault}. "
            + remedy
            + " If every row is data, give "
            + option("totals", "keep")
            + "."
        )


def _sums_the_rest(row: Array, data: ColumnSums) -> bool:
    """Whether one of the rows of `data` is the total of the others."""
    hits, misses, chance = compare(row, data.without(row), "total")
    return data.n.max() > 3 and hits > misses and chance < (STRONG if hits > 1 else CERTAIN * 10)

"""The levels of a categorical variable: counted by blocks, ordered once, then applied."""

from __future__ import annotations

import datetime
from collections.abc import Sequence
from functools import cached_property, reduce
from operator import add
from typing import Any, cast, get_args

import numpy as np
import polars as pl
from numpy.typing import NDArray

from betahat.arrays import Array, Indices
from betahat.data.block import Kind, Labels, Values
from betahat.data.columns import as_doubles, enum_codes, remembered
from betahat.data.saved import Saved, check_field
from betahat.errors import BetahatError

UNSEEN = -1
_LARGEST_LOOKUP = 2**22
_EPOCH = datetime.datetime(1970, 1, 1)


def spell(value: float, kind: Kind = "number") -> str:
    """A value as the user would write it."""
    if kind == "boolean":
        return "TRUE" if value else "FALSE"
    if kind == "date":
        # NumPy's calendar goes on past the year 9999, into which a last instant rounds.
        moment = np.datetime64(round(float(value) * 86_400_000), "ms")
        return str(moment).replace("T", " ").removesuffix(".000").removesuffix(" 00:00:00")
    return str(value) if isinstance(value, int) else f"{value + 0.0:.15g}"


def text_to_numbers(text: pl.Series, kind: Kind = "number") -> Array:
    """What each text stands for: a number, true or false, or an ISO date. NaN for any other."""
    if kind == "date":
        return np.array([_days(item) for item in text], float)
    if kind == "boolean":
        text = text.str.to_lowercase().replace({"true": "1", "false": "0"})
    return text.cast(pl.Float64, strict=False).to_numpy()


def level_numbers(labels: Labels) -> Array:
    """The number that each level stands for: its code, or else the number that it spells."""
    return text_to_numbers(labels.levels) if labels.numbers is None else labels.numbers


def _days(text: str) -> float:
    try:
        moment = datetime.datetime.fromisoformat(text)
    except ValueError:
        return np.nan
    since = moment.replace(tzinfo=None) - (moment.utcoffset() or datetime.timedelta()) - _EPOCH
    return since / datetime.timedelta(days=1)


class Levels:
    """The distinct values of a variable, in order. The first is a factor's reference.

    Attributes:
        values: The values: text, or the numbers that `labels` spells.
        counts: How many rows have each.
    """

    def __init__(self, values: pl.Series, counts: Indices, kind: Kind) -> None:
        self.values, self.counts, self.kind = values, counts, kind
        self._last: tuple[pl.Series | None, Indices] = (None, counts)

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def labels(self) -> tuple[str, ...]:
        if self.kind == "text":
            return tuple(self.values)
        labels = tuple(spell(value, self.kind) for value in self.values)
        return labels if len(set(labels)) == len(labels) else tuple(map(repr, self.values))

    def reordered(self, order: Sequence[int] | Indices) -> Levels:
        places = np.asarray(order)
        return Levels(self.values[places], self.counts[places], self.kind)

    def codes(self, values: Values) -> Indices:
        """Each row's place among the levels, or `UNSEEN`."""
        if not isinstance(values, Labels):
            if self.kind != "text":
                return self._number_codes(values)
            distinct, codes = np.unique(values, return_inverse=True)
            numbers = as_doubles(pl.Series(distinct))
            spelled = [self._spellings.get(number) or spell(number) for number in numbers]
            values = Labels(codes, pl.Series(spelled, dtype=pl.String))
        known, places = self._last  # the blocks of a table share their labels
        if known is not values.levels:
            places = np.append(self._places(values.levels), UNSEEN)
            self._last = values.levels, places
        return places.take(values.codes)

    def _places(self, text: pl.Series) -> Indices:
        if self.kind != "text":
            return self._number_codes(text_to_numbers(text, self.kind))
        return enum_codes(text.cast(self._enum, strict=False))

    @cached_property
    def _spellings(self) -> dict[float, str]:
        """Each number or truth that just one level stands for: a file of "1.0" reads as numbers."""
        numbers = pl.Series(text_to_numbers(self.values, "boolean"))
        alone = numbers.is_unique() & (numbers.abs() < 2**53)
        return dict(zip(numbers.filter(alone), self.values.filter(alone), strict=True))

    @cached_property
    def _enum(self) -> pl.Enum:
        return pl.Enum(self.values)

    @cached_property
    def _sorted(self) -> tuple[NDArray[Any], Indices, Indices | None]:
        """The numbers in order, their places, and for compact whole numbers a direct lookup."""
        numbers = self.values.to_numpy()
        order = np.argsort(numbers)
        low, high = numbers[order[[0, -1]]].tolist()
        compact = high - low < max(_LARGEST_LOOKUP, 4 * len(numbers))
        lookup = None
        if compact and max(-low, high) < 2**53 and (numbers % 1 == 0).all():
            lookup = np.full(int(high - low) + 3, UNSEEN)  # with one unseen value at either end
            lookup[numbers.astype(np.intp) - int(low) + 1] = np.arange(len(numbers))
        return numbers[order], order, lookup

    def _number_codes(self, values: NDArray[Any]) -> Indices:
        numbers, order, lookup = self._sorted
        if lookup is None:
            if values.dtype == np.float32:  # the level 0.08 as it is stored
                numbers = numbers.astype(np.float32)
            nearest = np.searchsorted(numbers, values).clip(max=len(numbers) - 1)
            return np.where(numbers.take(nearest) == values, order.take(nearest), UNSEEN)
        with np.errstate(invalid="ignore"):
            whole = values.astype(np.intp, copy=False)
        codes = lookup.take(whole - (int(numbers[0]) - 1), mode="clip")
        return codes if values.dtype.kind == "i" else np.where(whole == values, codes, UNSEEN)


class Tally:
    """How many rows have each value of a variable. Tallies add over blocks."""

    def __init__(self, distinct: pl.Series, counts: Indices, declared: bool = False) -> None:
        self.declared, self._parts = declared, [(distinct, counts)]

    @classmethod
    def of(cls, values: Values, copies: Array | None = None) -> Tally:
        """The tally of some rows, each of which may stand for several `copies`."""
        if isinstance(values, Labels):
            rows = np.bincount(values.codes, copies, len(values.levels)).astype(np.intp, copy=False)
            return cls(values.levels, rows, values.declared)
        numbers, counts = _count(values, copies)
        if numbers.dtype == np.float32:
            numbers = as_doubles(pl.Series(numbers)).to_numpy()
        wide = {"f": np.float64, "u": np.uint64}.get(numbers.dtype.kind, np.int64)
        return cls(pl.Series(numbers.astype(wide) + 0), counts)  # adding zero turns -0.0 into 0.0

    def __add__(self, other: Tally) -> Tally:
        self.declared |= other.declared
        for distinct, counts in other._parts:
            if distinct is self._parts[-1][0]:
                counts = counts + self._parts.pop()[1]
            self._parts.append((distinct, counts))
        # Waiting until the parts outgrow the total keeps the cost of merging linear.
        if sum(len(counts) for _, counts in self._parts) > 2 * len(self._parts[0][1]) + 2**18:
            self._merge()
        return self

    def _merge(self) -> tuple[pl.Series, Indices]:
        if len(self._parts) > 1:
            # An empty part may be of another type, which would round long whole numbers.
            parts = [part for part in self._parts if len(part[1])] or self._parts
            frames = [pl.DataFrame({"value": values, "rows": rows}) for values, rows in parts]
            merged = pl.concat(frames, how="vertical_relaxed")
            if merged["value"].dtype == pl.Int64 and not self.declared:
                numbers, counts = _count(*(column.to_numpy() for column in merged))
                self._parts = [(pl.Series(numbers), counts)]
            else:
                merged = merged.group_by("value", maintain_order=True).sum()
                self._parts = [(merged["value"], merged["rows"].to_numpy())]
        return self._parts[0]

    def __len__(self) -> int:
        return len(self._merge()[0])

    def occurring(self) -> Tally:
        """The tally without the values that no row has."""
        values, counts = self._merge()
        return (
            self
            if counts.all()
            else Tally(values.filter(counts > 0), counts[counts > 0], self.declared)
        )

    def arrays(self) -> tuple[NDArray[Any], Indices]:
        """The distinct values and their counts."""
        values, counts = self._merge()
        return values.to_numpy(), counts

    def levels(self, name: str | None, kind: Kind) -> Levels:
        """The values that occur: as declared, or else sorted.

        With a `name`, numbers that may have been rounded together are refused.
        """
        values, counts = self.occurring()._merge()
        if name is not None and values.dtype.is_float() and (values.abs() > 2**53).any():
            raise BetahatError(
                f"The numbers in `{name}` are too long to be told apart. Store them as text."
            )
        levels = Levels(values, counts, "text" if values.dtype == pl.String else kind)
        return levels if self.declared else levels.reordered(_order(values))


def _count(values: NDArray[Any], rows: NDArray[Any] | None = None) -> tuple[NDArray[Any], Indices]:
    """The distinct numbers and their rows. Whole numbers in a compact range need no sort."""
    if values.dtype.kind == "i" and len(values):
        low = int(values.min())
        if int(values.max()) - low < 8 * len(values):
            counts = np.bincount(np.subtract(values, low, dtype=np.intp), rows)
            seen = np.flatnonzero(counts > 0)
            return seen + low, counts[seen].astype(np.intp)
    if rows is None:
        return np.unique(values, return_counts=True)
    distinct, places = np.unique(values, return_inverse=True)
    return distinct, np.bincount(places, rows).astype(np.intp)


def _order(values: pl.Series) -> Indices:
    """Numbers by value, and text ignoring case, with lower case first in a tie."""
    return _text_order(values) if values.dtype == pl.String else np.argsort(values.to_numpy())


@remembered
def _text_order(values: pl.Series) -> Indices:
    keys = pl.DataFrame({"lower": values.str.to_lowercase(), "text": values})
    return keys.select(pl.arg_sort_by("lower", "text", descending=[False, True])).to_numpy()[:, 0]


def united(each: Sequence[Levels], moved: bool) -> Levels:
    """The levels of several sets of rows: sorted if each was, and otherwise as they first come.

    `moved` says that a reference level was put first, which is no sign of a declared order.
    """
    tally = reduce(add, (Tally(levels.values, levels.counts) for levels in each))
    levels = Levels(*tally._merge(), each[0].kind)
    orders = (_order(part.values[int(moved) :]).astype(int) for part in each)
    in_order = all((np.diff(order) > 0).all() for order in orders)
    return levels.reordered(_order(levels.values)) if in_order else levels


def case_twins(levels: Levels) -> tuple[str, ...]:
    """The first levels that differ only in letter case, width or a final stop, if any do."""
    return _twins(levels.values) if levels.kind == "text" else ()


@remembered
def _twins(labels: pl.Series) -> tuple[str, ...]:
    lower = labels.str.normalize("NFKC").str.to_lowercase().str.strip_chars_end(".,;")
    repeated = lower.filter(lower.is_duplicated())
    return tuple(labels.filter(lower == repeated[0])) if len(repeated) else ()


def levels_to_saved(levels: Levels) -> dict[str, Any]:
    return {"kind": levels.kind, "values": levels.values.to_list(), "counts": levels.counts}


def kind_from_saved(saved: Saved, name: str) -> Kind:
    check_field((kind := saved.get(name, str)) in get_args(Kind), name)
    return cast(Kind, kind)


def levels_from_saved(saved: Saved, least: int = 2) -> Levels:
    kind, items = kind_from_saved(saved, "kind"), saved.get("values", list)
    if kind == "text":
        values = pl.Series(saved.texts("values"), dtype=pl.String)
    else:
        numbers = saved.array("values", None)
        whole = all(type(item) is int for item in items)  # long IDs must not be rounded
        values = pl.Series(
            np.array(items, np.uint64 if numbers.max(initial=0) >= 2**63 else np.int64)
            if whole
            else numbers
        )
    check_field(values.n_unique() == len(values) >= least, "levels")
    return Levels(values, saved.array("counts", len(values)).astype(np.int64), kind)

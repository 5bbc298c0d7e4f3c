"""A table in memory as a source."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import polars as pl

from betahat.data.block import Block, Kind, Labels, Values
from betahat.data.categories import arrow_enum, declared_columns, in_declared_order
from betahat.data.changes import Borrowed, Snapshot, current_call
from betahat.data.columns import to_column, to_series
from betahat.data.file import Labelling
from betahat.data.metadata import NO_METADATA, Metadata, metadata_of, stored_index
from betahat.data.parallel import check_not_forked, single_threaded_blas, thread_count, thread_map
from betahat.data.source import Source
from betahat.errors import BetahatError

T = TypeVar("T")

# Up to this many cells (32 MB) are copied, so that later edits to the user's table do not matter.
_MOST_COPIED = 2**22
_FEW_ROWS, _FEW_COLUMNS = 2000, 12
_FLOATS = {np.dtype(float)}


class Table(Source):
    """Named columns of equal length, each converted when it is first selected."""

    height: int

    def __init__(
        self,
        names: Sequence[str],
        fetch: Callable[[str], Any],
        height: int,
        metadata: Metadata = NO_METADATA,
    ) -> None:
        check_not_forked()
        self.names, self.height, self.kinds, self.metadata = names, height, {}, metadata
        self._fetch = fetch
        self._converted: dict[str, tuple[Any, Kind]] = {}
        self._snapshot: Snapshot | None = None
        self._columns: dict[str, Any] = {}
        self._kept: pl.DataFrame | None = None

    @classmethod
    def from_polars(cls, frame: pl.DataFrame) -> Table:
        return cls(frame.columns, frame.clone().get_column, frame.height, metadata_of(frame))

    @classmethod
    def from_arrow(cls, table: Any) -> Table:
        metadata = Metadata(index=stored_index(table.schema.pandas_metadata or {}))
        fetch = partial(_arrow_column, table, declared_columns(table.schema))
        return cls(table.column_names, fetch, table.num_rows, metadata)

    @classmethod
    def from_pandas(cls, frame: Any) -> Table:
        names, height = [str(name) for name in frame.columns.tolist()], len(frame)
        if len(set(names)) < len(names):
            twice = Counter(names).most_common(1)[0][0]
            raise BetahatError(f"More than one column is called `{twice}`. Rename them.")
        tiny = height <= _FEW_ROWS and len(names) <= _FEW_COLUMNS
        if tiny and {*frame.dtypes.values} == _FLOATS:
            # Making a Series of each column would take a third as long as a small fit.
            columns = dict(zip(names, frame.to_numpy(copy=True).T, strict=True))
            return cls(names, columns.__getitem__, height)
        frame = frame.copy(deep=False)
        frame.columns = range(len(names))  # pandas finds a column by number several times faster
        places = {name: place for place, name in enumerate(names)}
        return cls(names, partial(_numbered, frame, places), height)

    @classmethod
    def from_mapping(cls, mapping: Mapping[Any, Any]) -> Table:
        """A single value stands for a whole column."""
        columns = {str(name): values for name, values in mapping.items()}
        lengths = {name: _length(name, values) for name, values in columns.items()}
        sized = {length: name for name, length in lengths.items() if length is not None}
        if len(sized) > 1:
            (one, first), (other, second), *_ = sized.items()
            raise BetahatError(
                f"The columns differ in length: `{first}` has {one} values and `{second}` has "
                f"{other}. Give each a value for every row."
            )
        _check_aligned(columns)
        columns = {name: in_declared_order(name, _own(values)) for name, values in columns.items()}
        height = next(iter(sized), 1 if columns else 0)
        columns |= {name: [columns[name]] * height for name in lengths if lengths[name] is None}
        return cls(list(columns), columns.__getitem__, height)

    @classmethod
    def from_records(cls, records: Sequence[Any]) -> Table:
        """A row for each record. A name that a record lacks is a missing value."""
        rows = [r._asdict() if hasattr(r, "_asdict") else r for r in records]
        names = dict.fromkeys(name for row in rows for name in row.keys())  # noqa: SIM118
        return cls.from_mapping({name: [row.get(name) for row in rows] for name in names})

    @classmethod
    def from_row(cls, row: Any) -> Table:
        """One row of a pandas DataFrame, which is a Series indexed by the columns' names."""
        if not (row.index.is_unique and any(isinstance(name, str) for name in row.index)):
            raise BetahatError(
                "A pandas Series is read as one row, so its index must name each column once. "
                "If it is a column, pass `series.to_frame()`."
            )
        return cls.from_records([row])

    def select(self, names: Sequence[str], keep: Sequence[str] = (), copy: bool = True) -> Table:
        """`copy=False` says that nobody else can change the columns."""
        actual = {name: self.resolve(name) for name in names}
        unread = [name for name in dict.fromkeys(actual.values()) if name not in self._converted]
        if self._snapshot and (unread or keep):
            self._snapshot.check([*unread, *map(self.resolve, keep)])
        codes = self.metadata.codes
        new = {name: to_column(name, self._fetch(name), codes.get(name)) for name in unread}
        converted: dict[str, tuple[Any, Kind]] = {**self._converted, **new}
        small = self.height * len(names) <= _MOST_COPIED
        if copy:
            numbers = {name: v for name, (v, _) in new.items() if not isinstance(v, Labels)}
            if self._snapshot is None:
                others = [name for name in self.names if name not in numbers]
                self._snapshot = Snapshot(self._fetch, others, self.height)
            protected = self._snapshot.copy if small else Borrowed
            converted |= {name: (protected(name, v), new[name].kind) for name, v in numbers.items()}
        kept = [to_series(name, self._fetch(self.resolve(name))) for name in dict.fromkeys(keep)]
        table = object.__new__(type(self))
        table.__dict__ = self.__dict__ | {
            "_converted": converted,
            "_columns": {name: converted[column][0] for name, column in actual.items()},
            "_kept": pl.DataFrame(kept) if kept else None,
            "kinds": {name: converted[column][1] for name, column in actual.items()},
            "borrowed": self.borrowed or (copy and not small),
        }
        return table

    def twinned(self, names: Iterable[str]) -> list[str]:
        if not (spellings := self.metadata.spellings):
            return super().twinned(names)
        return [name for name in names if spellings.has_twins(self._fetch(self.resolve(name)))]

    def with_labels(self, labels: Labelling) -> Source:
        if not (labels and (spellings := self.metadata.spellings)):
            return super().with_labels(labels)
        columns = {name: self._fetch(name) for name in self.names}
        for each, known in labels.items():
            if name := self.find(each):
                columns[name] = spellings.as_written(columns[name], known)
        return Table(self.names, columns.__getitem__, self.height, self.metadata)

    def block(self, start: int, size: int, call: object = None) -> Block:
        """At most `size` rows from `start`, checked unless they have been in this `call`."""
        stop = min(start + size, self.height)
        columns: dict[str, Values] = {}
        finite: list[Any] = []
        with single_threaded_blas() if self.borrowed else nullcontext():
            for name, column in self._columns.items():
                if not isinstance(column, Borrowed):
                    columns[name] = column[start:stop]
                    continue
                columns[name], is_finite = column.read(start, stop, call)
                if is_finite:
                    finite.append(columns[name])
        kept = None if self._kept is None else self._kept[start:stop]
        return Block(start, stop - start, columns, kept, tuple(finite))

    def head(self, size: int) -> Block:
        self._expect(size)
        return self.block(0, size, current_call())

    def _expect(self, block_size: int) -> None:
        if not self.borrowed:
            return
        call, threads = current_call(), thread_count()
        columns = [each for each in self._columns.values() if isinstance(each, Borrowed)]
        due = [each for each in columns if not each.is_ready(block_size, call)]

        def check(first: int) -> None:
            for column in due[first::threads]:
                column.expect(block_size, call)

        list(thread_map(check, range(min(threads, len(due)))))

    def map(self, function: Callable[[Block], T], size: int) -> Iterator[T]:
        check_not_forked()
        self._expect(size)
        if self.height <= size:
            return iter([function(self.block(0, size))])
        starts, call = range(0, self.height, size), current_call()
        return thread_map(lambda start: function(self.block(start, size, call)), starts)


def is_record(item: Any) -> bool:
    """Whether the item is a dict, a named tuple or a row of a pandas DataFrame."""
    row = hasattr(item, "iloc") and item.ndim == 1
    return row or isinstance(item, Mapping) or hasattr(item, "_asdict")


def _own(values: Any) -> Any:
    """A list or Series that the user's later calls, such as a sort in place, do not reach."""
    if isinstance(values, pl.Series):
        return values.clone()
    if hasattr(values, "iloc"):
        return values.copy(deep=False)
    return values.copy() if isinstance(values, list) else values


def _arrow_column(table: Any, declared: Sequence[str], name: str) -> Any:
    column = table.column(name)
    return arrow_enum(name, column) if name in declared else column


def _numbered(frame: Any, places: Mapping[str, int], name: str) -> Any:
    return in_declared_order(name, frame[places[name]])


def _length(name: str, values: Any) -> int | None:
    """A column's length, or None for a single value."""
    if isinstance(values, (str, bytes)) or not hasattr(values, "__len__"):
        return None
    if np.ndim(values) != 1 if hasattr(values, "ndim") else isinstance(values, (Mapping, set)):
        raise BetahatError(f"The column `{name}` must be a flat list or array of values.")
    return len(values)


def _check_aligned(columns: Mapping[str, Any]) -> None:
    """pandas pairs the rows of Series by their index, and here they are paired by place."""
    indexes = [(name, v.index) for name, v in columns.items() if hasattr(v, "iloc")]
    for (first, one), (second, other) in pairwise(indexes):
        if not one.equals(other) and one.isin(other).all():
            raise BetahatError(
                f"`{first}` and `{second}` have their rows in different orders, going by their "
                "indexes. Pass a DataFrame to pair rows by index, or arrays to pair them by place."
            )

"""Rows that a function can be mapped over. Tables, streams and clusters differ only in how."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from betahat.data.block import Block, Kind
from betahat.data.file import DataFile, Labelling, has_twins
from betahat.data.metadata import NO_METADATA, UNNAMED_INDEX, Metadata
from betahat.data.parallel import add, thread_map
from betahat.errors import BetahatError, suggestion
from betahat.notes import Note

T = TypeVar("T")

# A first column with no name, such as R's row names. It is never part of `.` in a formula.
ROW_NAMES = ""
# How many rows are looked at to choose a shift.
PILOT_ROWS = 1024
# Columns that lie a power of two apart compete for the same lines of the cache.
FEWEST_ROWS, MOST_ROWS = 2**12, 2**15 - 56


def block_size(columns: int) -> int:
    """Rows in a block: enough to hide Python's overhead, and few enough to stay in cache."""
    return min(max(2**20 // max(columns, 1), FEWEST_ROWS), MOST_ROWS)


def in_blocks(measure: Callable[[slice], T], n: int, width: int) -> T:
    """The sum of a measure over n rows of so many dense columns, a block at a time on threads."""
    if n <= (size := block_size(width)):
        return measure(slice(None))
    parts = thread_map(lambda at: measure(slice(at, at + size)), range(0, n, size))
    return functools.reduce(add, parts)


def _loosely(name: str) -> str:
    import unicodedata

    return " ".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").split())


class Source(ABC):
    """A table of any size. Select its columns, then map or reduce over blocks of its rows.

    Attributes:
        names: All the columns, selected or not.
        kinds: What each selected column holds, under the name it was asked for by.
        height: The number of rows, if it is known without a pass.
        in_memory: Whether the rows are at hand, rather than streamed or on a cluster.
        borrowed: Whether the numbers lie in the user's arrays, which may change.
        repeated: Whether each row of the user's table occurs as often as its weight says.
        read_from: The files that the rows come from.
        metadata: What the table declares about its columns, such as their variable labels.
    """

    names: Sequence[str]
    kinds: Mapping[str, Kind]
    height: int | None = None
    in_memory = True
    borrowed = False
    repeated = False
    read_from: Sequence[DataFile] = ()
    metadata: Metadata = NO_METADATA

    @property
    def original(self) -> Source:
        """The rows as the user gave them, without what a model has repeated or lagged."""
        return self

    @property
    def index(self) -> set[str]:
        """The columns that name the rows, and so are no part of `.` in a formula."""
        return {ROW_NAMES, *self.metadata.index, *filter(UNNAMED_INDEX.fullmatch, self.names)}

    @property
    def files(self) -> list[str]:
        """The paths that the rows come from, which no output may replace."""
        return [file.location for file in self.read_from if file.location]

    @property
    def notes(self) -> tuple[Note, ...]:
        """What was decided in reading."""
        found = dict.fromkeys(note for file in self.read_from for note in file.notes)
        return tuple(text if isinstance(text, Note) else Note("reading", text) for text in found)

    @abstractmethod
    def select(self, names: Sequence[str], keep: Sequence[str] = ()) -> Source:
        """The same rows, with `names` in each block's `columns` and `keep` in its `kept`."""

    @abstractmethod
    def head(self, size: int) -> Block:
        """The first rows, at most `size` of them."""

    @abstractmethod
    def map(self, function: Callable[[Block], T], size: int) -> Iterator[T]:
        """The function of each block, in order. There is always a block, though it may be empty."""

    def reduce(
        self, function: Callable[[Block], T], size: int, merge: Callable[[T, T], T] = add
    ) -> T:
        """The function of each block, merged in order. `merge` must be associative."""
        return functools.reduce(merge, self.map(function, size))

    def with_labels(self, labels: Labelling) -> Source:
        """The same rows, to be selected from, with these columns of a text file as written."""
        if not self.read_from:
            return self
        found = {name: known for each, known in labels.items() if (name := self.find(each))}
        files = [file.with_labels(found) for file in self.read_from]
        return self if files == list(self.read_from) else self._over(files)

    def _over(self, files: list[DataFile]) -> Source:
        """A source of the same sort on other readings of its files."""
        return self

    def twinned(self, names: Iterable[str]) -> list[str]:
        """Those of these selected columns in which the files spell a number in several ways."""
        if not self.read_from:
            return []
        return [name for name in names if has_twins(self.read_from, self.resolve(name))]

    def require_memory(self, purpose: str) -> None:
        """Refuse, before it starts, work that needs all the rows at once."""
        if not self.in_memory:
            raise BetahatError(
                f"{purpose} needs all the rows in memory, and these are streamed. Load them first "
                "with `read` (--in-memory at the command line), or use a sample."
            )

    @functools.cached_property
    def _exact(self) -> frozenset[str]:
        return frozenset(self.names)

    def find(self, name: str) -> str | None:
        """The column called `name`, or the only one that differs from it just in case or spaces."""
        if name in self._exact:
            return name
        alike = self._alike.get(_loosely(name), [])
        return alike[0] if len(alike) == 1 else None

    @functools.cached_property
    def _alike(self) -> dict[str, list[str]]:
        alike: dict[str, list[str]] = {}
        for name in self.names:
            alike.setdefault(_loosely(name), []).append(name)
        return alike

    def resolve(self, name: Any) -> str:
        """As `find`, with an error that suggests the nearest name."""
        if not isinstance(name, str):
            raise BetahatError(f"A column is chosen by its name, not by a {type(name).__name__}.")
        if (found := self.find(name)) is None:
            raise BetahatError(self.no_column(name))
        return found

    def columns_for(self, names: Sequence[str]) -> list[str]:
        """The columns to read for these names: at least one, which counts the rows."""
        return list(dict.fromkeys(map(self.resolve, names))) or [self.names[0]]

    def no_column(self, name: str) -> str:
        hints = [suggestion(name, filter(None, self.names))]
        hints += [file.elsewhere for file in self.read_from[:1]]
        return " ".join(filter(None, [f"There is no column `{name}`.", *hints]))


def as_names(names: str | Sequence[str] | None) -> tuple[str, ...]:
    """An option that takes a name or several, as a tuple."""
    if names is None or isinstance(names, str):
        return () if names is None else (names,)
    if not isinstance(names, (list, tuple)) or not all(isinstance(name, str) for name in names):
        raise BetahatError(
            f"Give a name or a list of names, not a {type(names).__name__} of values."
        )
    return tuple(names)

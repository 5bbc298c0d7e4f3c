"""Files as a source: loaded if they are small, and otherwise streamed."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import polars as pl

from betahat.data.block import Block, Kind
from betahat.data.columns import as_doubles
from betahat.data.file import DataFile, Hold, Labelling
from betahat.data.folders import PartFile, list_parts
from betahat.data.formats.options import Options
from betahat.data.metadata import Metadata, with_metadata
from betahat.data.ordering import check_levels, in_order
from betahat.data.parallel import thread_map
from betahat.data.pieces import Piece, blocks_of, disagreement, first_rows, is_blank, preview
from betahat.data.readers import open_file
from betahat.data.source import Source
from betahat.data.spool import Spool, keep_in_memory
from betahat.data.table import Table
from betahat.errors import BetahatError
from betahat.progress import progress
from betahat.wording import listing

T = TypeVar("T")

# Files that would take more than this in memory are streamed.
MOST_LOADED = 2**28


class UnchangedFile(DataFile):
    """A file that is refused once it has changed, so that every pass reads the same rows.

    The keys of the `key=value` folders that it lies in are further columns.

    Attributes:
        levels: For each column that is to be a factor, the order of its levels.
    """

    levels: Mapping[str, Sequence[str]] = {}

    def __init__(self, part: PartFile, **options: Any) -> None:
        self.path = path = part.path
        self.location = os.path.abspath(path) if os.path.isfile(path) else None
        self._stamp = self._now()
        self._file = open_file(self.location or path, **options)
        self.size, self.elsewhere = self._file.size, self._file.elsewhere
        self._keys = {key.name: key for key in part.partition if key.name not in self._file.names}
        self.names = [*self._file.names, *self._keys]

    @classmethod
    def unite(cls, parts: Sequence[UnchangedFile]) -> None:
        for reader in {type(part._file) for part in parts}:
            reader.unite([part._file for part in parts if type(part._file) is reader])

    @property
    def metadata(self) -> Metadata:  # type: ignore[override]
        return self._file.metadata

    @property
    def notes(self) -> tuple[str, ...]:  # type: ignore[override]
        return self._file.notes

    @classmethod
    def settle(cls, parts: Sequence[DataFile], columns: Sequence[str]) -> None:
        watched = [part for part in parts if isinstance(part, UnchangedFile)]
        for reader in {type(part._file) for part in watched}:
            reader.settle([part._file for part in watched], watched[0]._stored(columns))

    def survey(self, columns: Sequence[str], hold: Hold | None = None) -> None:
        self._check()
        self._file.survey(self._stored(columns), hold)

    def is_respelled(self, name: str) -> bool:
        return self._file.is_respelled(name)

    def spellings(self, name: str) -> Iterator[pl.DataFrame]:
        self._check()
        return self._file.spellings(name)

    def with_labels(self, labels: Labelling) -> DataFile:
        if (file := self._file.with_labels(labels)) is self._file:
            return self
        twin = copy.copy(self)
        twin._file = file
        return twin

    def _now(self) -> tuple[int, int] | None:
        if self.location is None or not os.path.exists(self.location):
            return None
        status = os.stat(self.location)
        return status.st_size, status.st_mtime_ns

    def _check(self) -> None:
        if self._now() != self._stamp:
            raise BetahatError(
                f"`{self.path}` has changed or gone since it was first read. "
                "Fit again, once nothing is writing to it."
            )

    def whole(self, columns: Sequence[str]) -> pl.DataFrame:
        self._check()
        frame = self._file.whole(self._stored(columns))
        self._check()
        return self._ordered(self._with_keys(frame, columns))

    def parts(self, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        self._check()
        for part in self._file.parts(self._stored(columns)):
            self._check()
            yield self._ordered(self._with_keys(part, columns))

    def _stored(self, columns: Sequence[str]) -> Sequence[str]:
        """The columns to read from the file itself: at least one, which counts the rows."""
        return [name for name in columns if name not in self._keys] or self.names[:1]

    def _ordered(self, frame: pl.DataFrame) -> pl.DataFrame:
        stated = [name for name in self.levels if name in frame]
        factors = [in_order(frame[name], self.levels[name]) for name in stated]
        return frame.with_columns(factors) if factors else frame

    def _with_keys(self, frame: pl.DataFrame, columns: Sequence[str]) -> pl.DataFrame:
        if not self._keys:
            return frame
        keys = {name: key.new_from_index(0, frame.height) for name, key in self._keys.items()}
        return pl.DataFrame([keys[name] if name in keys else frame[name] for name in columns])


def open_files(path: str | os.PathLike[str], levels: Any = None, **options: Any) -> list[DataFile]:
    """The files at `path`, which must have the same columns. `options` are those of `read`."""
    files = [UnchangedFile(part, **options) for part in list_parts(path, Options.of(**options))]
    for file in files[1:]:
        if odd := set(file.names) ^ set(files[0].names):
            raise BetahatError(
                f"`{file.path}` and `{files[0].path}` do not have the same columns: only one of "
                f"them has {listing(sorted(odd))}. Give every part the same columns."
            )
    if len(files) > 1:
        UnchangedFile.unite(files)
    if levels is not None:
        stated = {Stored(files).resolve(name): each for name, each in check_levels(levels).items()}
        for file in files:
            file.levels = stated
    return list(files)


def settle_types(files: Sequence[DataFile], columns: Sequence[str], hold: Hold) -> None:
    """Have text files and sheets judge these columns as one file would, and `hold` them."""
    for file in files:
        file.survey(columns, hold)
    type(files[0]).settle(files, columns)
    for file in files:  # a column that proved to be labels is read again, for its spelling
        file.survey(columns, hold)


def load(files: Sequence[DataFile], columns: Sequence[str]) -> pl.DataFrame:
    """Every row of these columns, from each file in turn."""
    settle_types(files, columns, keep_in_memory)
    frames = [file.whole(columns) for file in files]
    frame = frames[0] if len(frames) == 1 else _stacked(files, frames)
    return with_metadata(frame, files[0].metadata)


def _stacked(files: Sequence[DataFile], frames: list[pl.DataFrame]) -> pl.DataFrame:
    columns = frames[0].columns
    mixed = [name for name in columns if len({frame[name].dtype for frame in frames}) > 1]
    kinds: dict[str, Kind] = {}
    for place, (file, frame) in enumerate(zip(files, frames, strict=True)):
        table = Table.from_polars(frame).select(columns, copy=False)
        blank = [name for name in columns if is_blank(table, name)]
        for name, kind in table.kinds.items():
            if name not in blank and kinds.setdefault(name, kind) != kind:
                raise disagreement(name, kind, f"`{file.path}`", kinds[name])
        frame = frame.with_columns(as_doubles(frame[name]) for name in mixed)
        frames[place] = frame.with_columns(pl.lit(None).alias(n) for n in blank if n in mixed)
    return pl.concat(frames, how="vertical_relaxed")


def pieces_of(files: Sequence[DataFile], columns: Sequence[str]) -> Iterator[Piece]:
    for file in files:
        for part in file.parts(columns):
            yield Piece(f"`{file.path}`", Table.from_polars(with_metadata(part, file.metadata)))


class Stored(Source):
    """Files with the same columns, of which only those selected are ever read.

    Selecting gives a `Table` if the files are small or `in_memory` is asked for. Otherwise each
    pass reads the files again, a piece at a time.
    """

    _head: Block

    def __init__(self, files: Sequence[DataFile], in_memory: bool = False) -> None:
        self.read_from, self.names, self.kinds = files, files[0].names, {}
        self.metadata = files[0].metadata
        self.in_memory = in_memory or sum(file.size for file in files) <= MOST_LOADED
        self._keep: Sequence[str] = ()
        self._columns: list[str] = []
        self._counted: list[int] = []  # the number of rows, once any pass has reached the end

    def select(self, names: Sequence[str], keep: Sequence[str] = ()) -> Source:
        columns = self.columns_for([*names, *keep])
        if self.in_memory:
            return _Loaded(self.read_from, load(self.read_from, columns)).select(names, keep)
        settle_types(self.read_from, columns, Spool().hold)
        stream = copy.copy(self)
        stream.in_memory, stream._keep, stream._columns = False, keep, columns
        stream._head, stream.kinds = preview(pieces_of(self.read_from, columns), names, keep)
        return stream

    def _over(self, files: list[DataFile]) -> Source:
        return Stored(files, self.in_memory)

    def head(self, size: int) -> Block:
        return first_rows(self._head, size)

    def map(self, function: Callable[[Block], T], size: int) -> Iterator[T]:
        return thread_map(function, self._blocks(size))

    def _blocks(self, size: int) -> Iterator[Block]:
        start = 0
        with progress("Reading", next(iter(self._counted), None), "rows") as advance:
            for piece in pieces_of(self.read_from, self._columns):
                yield from blocks_of(piece, self.kinds, self._keep, start, size)
                start += piece.table.height
                advance(piece.table.height)
        self._counted[:] = [start]


class _Loaded(Table):
    """Some columns of files, in memory. Others are read if they come to be selected."""

    def __init__(self, files: Sequence[DataFile], frame: pl.DataFrame) -> None:
        self.read_from, self._read = files, {column.name: column for column in frame}
        super().__init__(files[0].names, self._read.__getitem__, frame.height, files[0].metadata)

    def select(self, names: Sequence[str], keep: Sequence[str] = (), copy: bool = False) -> Table:
        wanted = dict.fromkeys(map(self.resolve, [*names, *keep]))
        if unread := [name for name in wanted if name not in self._read]:
            self._read |= {column.name: column for column in load(self.read_from, unread)}
        return super().select(names, keep, copy=False)

    def _over(self, files: list[DataFile]) -> Source:
        return Stored(files, in_memory=True)

"""Files as a source: loaded if they are small, and otherwise streamed."""

from __future__ import annotations

import copy
import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import polars as pl

from betahat.data.block import Block, Kind
from betahat.data.file import DataFile
from betahat.data.parallel import thread_map
from betahat.data.pieces import Piece, blocks_of, disagreement, first_rows, is_blank, preview
from betahat.data.source import Source
from betahat.data.table import Table
from betahat.errors import BetahatError
from betahat.progress import progress
from betahat.wording import listing

T = TypeVar("T")

# Files that would take more than this in memory are streamed.
MOST_LOADED = 2**28
_PART = re.compile(r"\.(csv|tsv|parquet|pq|arrow|feather|ipc)(\.(gz|bz2|xz|zip))?$", re.IGNORECASE)


def list_files(path: str | os.PathLike[str]) -> list[str]:
    """A file, the matches of a glob, or the parts in a folder, with part 2 before part 10."""
    name = os.path.expanduser(os.fspath(path))
    if os.path.isdir(name):
        found = glob.glob(os.path.join(glob.escape(name), "**", "[!_]*"), recursive=True)
        found = [file for file in found if _PART.search(file)]
        if len(formats := {_PART.findall(file)[0][0].lower() for file in found}) > 1:
            raise BetahatError(
                f"The folder `{name}` has files of several formats ({listing(sorted(formats))}). "
                f"Choose among them with a pattern such as `{os.path.join(name, '*.csv')}`."
            )
    elif not os.path.exists(name) and re.search(r"\s~|^\w+~[^/\\]*$", name):
        raise BetahatError(f"`{name}` is a formula, where the data should be. Swap them.")
    elif not os.path.exists(name) and re.search(r"[*?[]", name):
        found = glob.glob(name, recursive=True)
    else:
        return [name]
    if not (found := [file for file in found if os.path.isfile(file)]):
        raise BetahatError(f"There are no data files at `{name}`. Check the name and the folder.")
    return sorted(found, key=lambda file: re.sub(r"\d+", lambda run: run[0].zfill(20), file))


class Watched(DataFile):
    """A file that is refused once it has changed, so that every pass reads the same rows."""

    def __init__(self, path: str, **options: Any) -> None:
        from betahat.data.read import open_file

        self.path = path
        self.location = os.path.abspath(path) if os.path.isfile(path) else None
        self._stamp = self._now()
        self._file = open_file(self.location or path, **options)
        self.names, self.size, self.decimal = self._file.names, self._file.size, self._file.decimal

    @property
    def notes(self) -> tuple[str, ...]:  # type: ignore[override]
        return self._file.notes

    @property
    def cautions(self) -> tuple[str, ...]:  # type: ignore[override]
        return self._file.cautions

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
        frame = self._file.whole(columns)
        self._check()
        return frame

    def parts(self, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        self._check()
        for part in self._file.parts(columns):
            self._check()
            yield part


def open_files(path: str | os.PathLike[str], **options: Any) -> list[DataFile]:
    """The files at `path`, which must have the same columns. `options` are those of `read`."""
    files: list[DataFile] = [Watched(name, **options) for name in list_files(path)]
    if any(file.decimal == "," for file in files):  # then 1.200 is in thousands in every part
        options["decimal"] = ","
        files = [file if file.decimal else Watched(file.path, **options) for file in files]
    for file in files[1:]:
        if odd := set(file.names) ^ set(files[0].names):
            raise BetahatError(
                f"`{file.path}` and `{files[0].path}` do not have the same columns: only one of "
                f"them has {listing(sorted(odd))}. Give every part the same columns."
            )
    return files


def load(files: Sequence[DataFile], columns: Sequence[str]) -> pl.DataFrame:
    """Every row of these columns, from each file in turn."""
    frames = [file.whole(columns) for file in files]
    if len(frames) == 1:
        return frames[0]
    kinds: dict[str, Kind] = {}
    for place, (file, frame) in enumerate(zip(files, frames, strict=True)):
        table = Table.from_polars(frame).select(columns, copy=False)
        blank = [name for name in columns if is_blank(table, name)]
        for name, kind in table.kinds.items():
            if name not in blank and kinds.setdefault(name, kind) != kind:
                raise disagreement(name, kind, f"`{file.path}`", kinds[name])
        frames[place] = frame.with_columns(pl.lit(None).alias(name) for name in blank)
    return pl.concat(frames, how="vertical_relaxed")


def pieces_of(files: Sequence[DataFile], columns: Sequence[str]) -> Iterator[Piece]:
    for file in files:
        for part in file.parts(columns):
            yield Piece(f"`{file.path}`", Table.from_polars(part))


class Stored(Source):
    """Files with the same columns, of which only those selected are ever read.

    Selecting gives a `Table` if the files are small or `in_memory` is asked for. Otherwise each
    pass reads the files again, a piece at a time.
    """

    _head: Block

    def __init__(self, files: Sequence[DataFile], in_memory: bool = False) -> None:
        self.read_from, self.names, self.kinds = files, files[0].names, {}
        self.in_memory = in_memory or sum(file.size for file in files) <= MOST_LOADED
        self._keep: Sequence[str] = ()
        self._columns: list[str] = []
        self._counted: list[int] = []  # the number of rows, once any pass has reached the end

    def select(self, names: Sequence[str], keep: Sequence[str] = ()) -> Source:
        columns = self.columns_for([*names, *keep])
        if self.in_memory and (frame := self._load(columns)) is not None:
            return _Loaded(self.read_from, frame).select(names, keep)
        stream = copy.copy(self)
        stream.in_memory, stream._keep, stream._columns = False, keep, columns
        stream._head, stream.kinds = preview(pieces_of(self.read_from, columns), names, keep)
        return stream

    def _load(self, columns: Sequence[str]) -> pl.DataFrame | None:
        """The columns, or None if they prove too long to hold."""
        return load(self.read_from, columns)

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
        super().__init__(files[0].names, self._read.__getitem__, frame.height)

    def select(self, names: Sequence[str], keep: Sequence[str] = (), copy: bool = False) -> Table:
        wanted = dict.fromkeys(map(self.resolve, [*names, *keep]))
        if unread := [name for name in wanted if name not in self._read]:
            self._read |= {column.name: column for column in load(self.read_from, unread)}
        return super().select(names, keep, copy=False)

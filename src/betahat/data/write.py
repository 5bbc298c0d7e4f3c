"""Writing files whole or not at all."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import polars as pl

from betahat.data.formats.apostrophes import with_apostrophes
from betahat.data.scratch import scratch, scratch_folder
from betahat.errors import BetahatError
from betahat.notes import Note

PathLike = str | os.PathLike[str]

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".arrow")
_PREVIEW_ROWS = 10


def as_path(path: object) -> Path:
    """The path of a file to write, with `~` expanded."""
    if not isinstance(path, (str, os.PathLike)):
        raise BetahatError(f"Name the file to write by its path, not by a {type(path).__name__}.")
    return Path(os.path.expanduser(path))


@contextmanager
def atomic(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is complete."""
    target = Path(os.path.realpath(as_path(path)))
    partial = target.with_name(f".{target.name[:100]}.{os.urandom(4).hex()}.part")
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            with open(path, "wb") as device:  # a pipe or a device cannot be replaced
                yield device
            return
        with scratch(partial):
            with open(partial, "xb") as file:
                if target.exists():
                    shutil.copymode(target, partial)
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, target)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise BetahatError(
            f"`{os.fspath(path)}` could not be written: {error.strerror or error}. "
            "Check the folder and its free space."
        ) from None


def write_text(path: PathLike, text: str | bytes) -> None:
    with atomic(path) as file:
        file.write(text.encode() if isinstance(text, str) else text)


def check_not_input(output: PathLike, inputs: Iterable[PathLike]) -> None:
    """Refuse to write over a file that is being read, under any of its names."""
    output = as_path(output)
    for name in inputs if os.path.isfile(output) else ():
        if os.path.exists(name) and os.path.samefile(name, output):
            raise BetahatError(f"`{output}` is also an input. Choose another name for the output.")


def write_table(path: PathLike, parts: Iterable[pl.DataFrame]) -> None:
    """Write a table a part at a time, in the format that the file's suffix names."""
    suffix = as_path(path).suffix.lower()
    if suffix not in TABLE_SUFFIXES:
        raise BetahatError(f"Name the table's file with one of {', '.join(TABLE_SUFFIXES)}.")
    with atomic(path) as file:
        if suffix in (".csv", ".tsv"):
            separator = "\t" if suffix == ".tsv" else ","
            for place, part in enumerate(parts):
                _without_formulas(part).write_csv(
                    file, include_header=not place, separator=separator
                )
            return
        # Polars cannot append to these formats, but it can stream many files into one.
        with scratch_folder() as folder:
            files = []
            for place, part in enumerate(parts):
                files.append(folder / f"{place}.arrow")
                part.write_ipc(files[-1])
            whole = pl.concat(map(pl.scan_ipc, files), how="vertical_relaxed", parallel=False)
            try:
                (whole.sink_parquet if suffix == ".parquet" else whole.sink_ipc)(file)
            except pl.exceptions.ComputeError as error:  # how Parquet's writer reports a full disk
                raise OSError(str(error).rpartition("IO error: ")[2]) from None


def _without_formulas(table: pl.DataFrame) -> pl.DataFrame:
    """The table with no cell that a spreadsheet would run as a formula."""
    columns = [
        column.cast(pl.List(pl.String)).list.join(", ") if column.dtype == pl.List else column
        for column in table
    ]
    texts = (pl.String, pl.Categorical, pl.Enum)
    escaped = pl.DataFrame(
        [
            with_apostrophes(column.cast(pl.String)) if column.dtype in texts else column
            for column in columns
        ]
    )
    escaped.columns = with_apostrophes(pl.Series(table.columns)).to_list()
    return escaped


def collect(parts: Iterable[pl.DataFrame], output: PathLike | None) -> pl.DataFrame:
    """A table with a row for each row of the data: whole, or its first rows once it is written."""
    if output is None:
        return pl.concat(parts, how="vertical_relaxed")
    first: list[pl.DataFrame] = []

    def keeping_first() -> Iterator[pl.DataFrame]:
        for part in parts:
            if sum(map(len, first)) < _PREVIEW_ROWS:
                first.append(part.head(_PREVIEW_ROWS))
            yield part

    write_table(output, keeping_first())
    return pl.concat(first, how="vertical_relaxed").head(_PREVIEW_ROWS)


def written_note(output: PathLike | None) -> list[Note]:
    """The note that goes with a table that `collect` wrote."""
    if output is None:
        return []
    text = f"Every row is in `{os.fspath(output)}`. The table here has only the first few."
    return [Note("written", text)]

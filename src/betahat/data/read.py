"""Files as tables."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import polars as pl

from betahat.data.file import DataFile
from betahat.errors import BetahatError


class _Plain(DataFile):
    def __init__(self, path: str) -> None:
        suffix = os.path.splitext(path)[1].lower()
        try:
            if suffix == ".parquet":
                self._frame = pl.read_parquet(path, glob=False)
            elif suffix in (".arrow", ".feather", ".ipc"):
                self._frame = pl.read_ipc(path)
            else:
                separator = "\t" if suffix == ".tsv" else ","
                self._frame = pl.read_csv(
                    path, separator=separator, null_values="NA", infer_schema_length=None
                )
        except (pl.exceptions.PolarsError, OSError) as error:
            raise BetahatError(f"`{path}` cannot be read: {error}") from None
        self.path, self.names = path, self._frame.columns

    def whole(self, columns: Sequence[str]) -> pl.DataFrame:
        return self._frame[list(columns)]


def open_file(path: str | os.PathLike[str], **options: Any) -> DataFile:
    """The reader for one file."""
    if not os.path.isfile(path):
        raise BetahatError(f"There is no file `{path}`. Check the name and the folder.")
    return _Plain(os.fspath(path))


def read(path: str | os.PathLike[str]) -> pl.DataFrame:
    """Read a CSV, TSV, Parquet or Arrow file."""
    file = open_file(path)
    return file.whole(file.names)

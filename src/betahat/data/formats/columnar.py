"""Parquet and Arrow files."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal

import polars as pl

from betahat.data.file import DataFile
from betahat.data.formats.options import Options
from betahat.data.formats.streams import reading

PIECE_BYTES = 2**25


class Columnar(DataFile):
    """A file that stores its columns apart, with their types."""

    def __init__(
        self,
        path: str,
        location: str,
        kind: Literal["parquet", "arrow", "arrow stream"],
        options: Options,
    ) -> None:
        self.path, self._location, self._kind, self._options = path, location, kind, options
        with reading(path):
            scan = self._scan()
            schema = scan.collect_schema()
            self._height: int = scan.select(pl.len()).collect().item()
        self._bytes = {name: 32 if dtype == pl.String else 8 for name, dtype in schema.items()}
        # pandas stores an unnamed index as a column, which is no variable.
        self.names = [name for name in schema if not name.startswith("__index_level_")]
        self.size = self._height * sum(self._bytes.values())

    def _scan(self) -> pl.LazyFrame:
        if self._kind == "arrow stream":
            return pl.read_ipc_stream(self._location).lazy()
        scan = pl.scan_parquet if self._kind == "parquet" else pl.scan_ipc
        return scan(self._location, glob=False, hive_partitioning=False)

    def _read(self, columns: Sequence[str], start: int, rows: int | None) -> pl.DataFrame:
        if not columns:
            return pl.DataFrame(height=min(self._height - start, rows or self._height))
        with reading(self.path):
            frame = self._scan().select(pl.selectors.by_name(columns)).slice(start, rows).collect()
        if self._options.missing:
            return frame.with_columns(map(self._options.without_codes, frame))
        return frame

    def whole(self, columns: Sequence[str]) -> pl.DataFrame:
        return self._read(columns, 0, None)

    def parts(self, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        if self._kind == "arrow stream":  # it has no index to seek by
            yield self.whole(columns)
            return
        # A scan for each piece lets go of the pages that the last one mapped.
        rows = max(PIECE_BYTES // max(sum(self._bytes[name] for name in columns), 8), 1)
        for start in range(0, max(self._height, 1), rows):
            yield self._read(columns, start, rows)

"""Parsed pieces of a long text file, kept on disk so that later passes need not parse it again."""

from __future__ import annotations

import os
import tempfile
import threading
import weakref
from collections.abc import Callable
from functools import cached_property, partial
from typing import IO

import polars as pl


class Spool:
    """Pieces in a temporary file that has no name, and so is gone however the process ends."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def hold(self, piece: pl.DataFrame) -> Callable[[], pl.DataFrame] | None:
        """Put a piece away, and give the means to fetch it. None if the disk has no room."""
        try:
            with self._lock:
                start = self._file.seek(0, os.SEEK_END)
                piece.rechunk().write_ipc_stream(self._file)  # `write_ipc` starts a whole query
                return partial(self._fetch, start, self._file.seek(0, os.SEEK_END) - start)
        except (OSError, pl.exceptions.ComputeError):
            return None

    def _fetch(self, start: int, size: int) -> pl.DataFrame:
        with self._lock:
            self._file.seek(start)
            content = self._file.read(size)
        return pl.read_ipc_stream(content)


def keep_in_memory(piece: pl.DataFrame) -> Callable[[], pl.DataFrame]:
    """As `Spool.hold`, for a file that is to be loaded."""
    return piece.clone

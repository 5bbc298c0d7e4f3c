"""Parsed pieces of a long text file, kept so that later passes need not parse it again."""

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
    """Pieces in memory while they fit in `room` bytes, and then in a temporary file.

    The file has no name, and so is gone however the process ends.
    """

    def __init__(self, room: float = 0) -> None:
        self._room, self._lock = room, threading.Lock()

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def hold(self, piece: pl.DataFrame) -> Callable[[], pl.DataFrame] | None:
        """Put a piece away, and give the means to fetch it. None if the disk has no room."""
        # Each cell of text takes 16 bytes that Polars leaves out of its estimate.
        self._room -= piece.estimated_size() + 16 * piece.height * piece.dtypes.count(pl.String)
        if self._room > 0:
            return piece.clone
        try:
            with self._lock:
                start = self._file.seek(0, os.SEEK_END)
                piece.write_ipc(self._file)
                return partial(self._fetch, start, self._file.seek(0, os.SEEK_END) - start)
        except (OSError, pl.exceptions.ComputeError):
            return None

    def _fetch(self, start: int, size: int) -> pl.DataFrame:
        with self._lock:
            self._file.seek(start)
            content = self._file.read(size)
        return pl.read_ipc(content)


def keep_in_memory(piece: pl.DataFrame) -> Callable[[], pl.DataFrame]:
    """As `Spool.hold`, for a file that is to be loaded."""
    return piece.clone

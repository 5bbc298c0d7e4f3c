"""A Polars LazyFrame as a source."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import polars as pl

from betahat.data import stored
from betahat.data.file import DataFile
from betahat.errors import BetahatError

_PIECE_CELLS = 2**21


@contextmanager
def _running() -> Iterator[None]:
    try:
        yield
    except (pl.exceptions.PolarsError, OSError) as error:
        cause = str(error).partition("\n")[0]
        raise BetahatError(f"The LazyFrame cannot be run: {cause}") from error


class _Query(DataFile):
    path = "the LazyFrame"

    def __init__(self, frame: pl.LazyFrame) -> None:
        self.frame = frame
        with _running():
            self.names = frame.collect_schema().names()
        self._digests: dict[tuple[str, ...], int] = {}

    def first(self, columns: Sequence[str], rows: int | None) -> pl.DataFrame:
        with _running():
            return self.frame.select(pl.selectors.by_name(columns)).slice(0, rows).collect()

    def whole(self, columns: Sequence[str]) -> pl.DataFrame:
        return self.first(columns, None)

    def parts(self, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        """A query has no size or time to watch, so each pass must hash as the first did."""
        selected, digest = self.frame.select(pl.selectors.by_name(columns)), 0
        with _running():
            for part in selected.collect_batches(chunk_size=_PIECE_CELLS // len(columns) + 1):
                digest += int(part.hash_rows().to_numpy().sum())
                yield part
        if self._digests.setdefault(tuple(columns), digest % 2**64) != digest % 2**64:
            raise BetahatError(
                "The LazyFrame gave other rows than on its first pass. Fit again once its files "
                "have stopped changing, and seed any sampling in it."
            )


class Lazy(stored.Stored):
    """A query's size is unknown until it is run, so a first run stops at the limit for loading."""

    def __init__(self, frame: pl.LazyFrame) -> None:
        self._query = _Query(frame)
        super().__init__([self._query])

    def require_memory(self, purpose: str) -> None:
        if self.in_memory and self._load(self.names[:1]) is None:
            self.in_memory = False
        super().require_memory(purpose)

    def _load(self, columns: Sequence[str]) -> pl.DataFrame | None:
        most = stored.MOST_LOADED // (32 * len(columns))
        frame = self._query.first(columns, most + 1)
        return frame if frame.height <= most else None

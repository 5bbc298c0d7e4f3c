"""A text file as lines of UTF-8, whatever its encoding, line ends and compression."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from mmap import ACCESS_READ, mmap
from typing import IO, Any

import numpy as np

from betahat.data.formats.dialect import find_encoding, not_text
from betahat.data.formats.streams import reading, shown, unpacked

LONGEST_CELL = 2**20
_HEAD_BYTES = 2**18
_LONGEST_HEAD = 2**24


class TextFile:
    """A file that is opened afresh for each reading. `first_lines` must come first.

    Attributes:
        location: Where the bytes are.
        encoding: As given, or else as the first lines show.
    """

    def __init__(self, path: str, location: str, packing: str | None, encoding: str | None) -> None:
        self._path, self.location, self._packing = path, location, packing
        self.encoding, self._recoded = encoding or "", True

    @property
    def verbatim(self) -> bool:
        """Whether a parser can read the stored bytes as they are."""
        return not (self._recoded or self._packing)

    def first_lines(self, wanted: int) -> tuple[list[str], bool]:
        """Learn the encoding, and give `wanted` lines or more, and whether they are all."""
        with reading(self._path), unpacked(self.location, self._packing) as file:
            start = b""
            while (more := file.read(max(len(start), _HEAD_BYTES))) and len(start) < _LONGEST_HEAD:
                start += more
                if max(start.count(b"\n"), start.count(b"\r")) > wanted:
                    more = file.read(1)
                    break
        complete = not more
        if not complete and b"\0" not in start:  # end on a whole character
            start = start[: max(start.rfind(b"\n"), start.rfind(b"\r")) + 1] or start
        encoding = self.encoding or find_encoding(start, shown(self._path))
        self.encoding = "utf-8" if encoding in ("ascii", "utf-8-sig") else encoding
        self._recoded = self.encoding != "utf-8" or start.count(b"\r") != start.count(b"\r\n")
        text = start.decode(self.encoding, "replace").removeprefix("\ufeff")
        if "\0" in text[:4]:  # binary data, or UTF-16 without its byte-order mark
            raise not_text(shown(self._path), self.encoding, "utf-16-le")
        lines = io.StringIO(text, newline=None).readlines()
        return (lines if complete else lines[:-1] or lines), complete

    def tail(self) -> bytes:
        """The last lines of a `verbatim` file."""
        with reading(self._path), open(self.location, "rb") as file:
            file.seek(max(os.path.getsize(self.location) - _HEAD_BYTES, 0))
            return file.read().partition(b"\n")[2]

    def has_point(self, start: int) -> bool:
        """Whether a `verbatim` file has a full stop in line `start` or after it."""
        with (
            self._from(start) as file,
            mmap(file.fileno(), 0, access=ACCESS_READ) as view,
        ):
            return view.find(b".", file.tell()) >= 0

    def lines(self, start: int, stop: int) -> bytes:
        """Lines from `start` up to `stop`, counted from 1."""
        with self._from(start) as file:
            return b"".join(map(_utf8, islice(file, stop - start)))

    def chunks(self, start: int, size: int) -> Iterator[tuple[bytes, bool]]:
        """Whole rows from line `start`, about `size` bytes at a time, and whether they end it."""
        with self._from(start) as file:
            chunk = _next_rows(file, size)
            while len(following := _next_rows(file, size)) >= size:
                yield chunk, False
                chunk = following
            yield chunk + following, True

    @contextmanager
    def _from(self, line: int) -> Iterator[IO[Any]]:
        with reading(self._path), unpacked(self.location, self._packing) as raw:
            try:
                file: IO[Any] = io.TextIOWrapper(raw, self.encoding) if self._recoded else raw
                for _ in islice(file, line - 1):
                    pass
                yield file
            except UnicodeError:
                raise not_text(shown(self._path), self.encoding) from None


def count_lines(chunk: bytes) -> int:
    """As `chunk.count(b"\\n")`, which takes several times as long."""
    return int(np.count_nonzero(np.frombuffer(chunk, np.uint8) == ord("\n")))


def _utf8(text: str | bytes) -> bytes:
    return text.encode() if isinstance(text, str) else text


def _next_rows(file: IO[Any], size: int) -> bytes:
    """About `size` bytes of lines, ending outside quotes unless one is never closed."""
    chunk = _utf8(file.read(size))
    rest = [_utf8(file.readline())]
    quotes, extra = (chunk.count(b'"') if b'"' in chunk else 0) + rest[0].count(b'"'), 0
    while quotes % 2 and extra < LONGEST_CELL and rest[-1]:
        rest.append(_utf8(file.readline()))
        quotes, extra = quotes + rest[-1].count(b'"'), extra + len(rest[-1])
    return b"".join([chunk, *rest])

"""A text file as rows of UTF-8, whatever its encoding, line ends and compression."""

from __future__ import annotations

import codecs
import io
import math
import re
from collections.abc import Generator
from itertools import islice
from typing import IO, Any

import numpy as np

from betahat.data.formats.streams import reading, shown, unpacked
from betahat.errors import BetahatError
from betahat.notes import option

LONGEST_CELL = 2**20
_HEAD_BYTES = 2**16
_ENCODINGS = ["utf_8", "cp1252"]
_FILLED = re.compile(rb"[^\s,;|]")


class TextFile:
    """A file that is opened afresh for each reading.

    Attributes:
        encoding: As given, or else as the first line that is not ASCII shows, once it is met.
    """

    def __init__(self, path: str, location: str, packing: str | None, encoding: str | None) -> None:
        self._path, self._location, self._packing = path, location, packing
        with reading(path), unpacked(location, packing) as file:
            start = file.read(_HEAD_BYTES)
        marked = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        self.encoding = "utf-8" if encoding == "utf-8-sig" else encoding
        self.encoding = self.encoding or ("utf-16" if marked else None)
        if b"\0" in start[:4] and not self.encoding:
            raise self._not_text("UTF-8", "utf-16-le")
        # Most files can be split into lines as bytes. Latin-1 gives the others' bytes back intact.
        wide = self.encoding and "\n".encode(self.encoding) != b"\n"
        self._split_as = self.encoding if wide else "latin-1" if b"\n" not in start else None

    def first_lines(self, wanted: int) -> list[str]:
        """At least `wanted` lines, if there are so many."""
        lines: list[str] = []
        for chunk, _ in self.chunks(1, _HEAD_BYTES):
            lines += io.StringIO(chunk.decode())
            if len(lines) >= wanted:
                break
        return lines

    def chunks(self, start: int, size: int) -> Generator[tuple[bytes, bool], None, None]:
        """Whole rows from line `start`, about `size` bytes at a time, and whether they end it.

        There is at least one chunk, and the last is long enough to hold the table's foot.
        """
        with reading(self._path), unpacked(self._location, self._packing) as raw:
            try:
                file: IO[Any] = io.TextIOWrapper(raw, self._split_as) if self._split_as else raw
                for _ in islice(file, start - 1):
                    pass
                chunk = self._next_rows(file, size).removeprefix(codecs.BOM_UTF8)
                while following := self._next_rows(file, size):
                    if 16 * len(following) >= size and _FILLED.search(following):
                        yield chunk, False
                        chunk = following
                    else:
                        chunk += following
                yield chunk, True
            except UnicodeError:
                likely = "cp1252" if self.encoding == "utf-8" else "utf-8"
                raise self._not_text(str(self.encoding), likely) from None

    def _next_rows(self, file: IO[Any], size: int) -> bytes:
        """About `size` bytes of lines, ending outside quotes unless one is never closed."""
        lines = [self._utf8(self._lines(file, size))]
        quotes, extra = lines[0].count(b'"') if b'"' in lines[0] else 0, 0
        while quotes % 2 and extra < LONGEST_CELL and lines[-1]:
            lines.append(self._utf8(file.readline()))
            quotes, extra = quotes + lines[-1].count(b'"'), extra + len(lines[-1])
        return b"".join(lines)

    def _lines(self, file: IO[Any], size: int) -> str | bytes:
        if self._packing or self._split_as:
            return file.read(size) + file.readline()
        # Finding the end first spares a copy of the bytes.
        start = file.tell()
        file.seek(start + size)
        size += len(file.readline())
        file.seek(start)
        return file.read(size)

    def _utf8(self, lines: str | bytes) -> bytes:
        if isinstance(lines, str):
            if self._split_as != "latin-1":
                return lines.encode()
            lines = lines.encode("latin-1")
        if b"\r" in lines:
            lines = _with_newlines(lines)
        if lines.isascii():
            return lines
        self.encoding = self.encoding or self._encoding_of(lines)
        text = lines.decode(self.encoding)
        return lines if self.encoding == "utf-8" else text.encode()

    def _encoding_of(self, lines: bytes) -> str:
        from charset_normalizer import from_bytes

        line = next(line for line in io.BytesIO(lines) if not line.isascii())
        # A table is not prose, so no measure of how odd its text looks may rule an encoding out.
        found = from_bytes(
            line, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
        )
        possible = {name for match in found for name in match.could_be_from_charset}
        if (name := next((name for name in _ENCODINGS if name in possible), None)) is None:
            raise self._not_text("UTF-8, UTF-16 or Windows-1252", "cp1251")
        return codecs.lookup(name).name

    def _not_text(self, encoding: str, likely: str) -> BetahatError:
        return BetahatError(
            f"Cannot read {shown(self._path)} as text in {encoding}. If it is a text file, name "
            f"its encoding, such as " + option("encoding", likely) + "."
        )


def _with_newlines(lines: bytes) -> bytes:
    """The lines, each ending in a line feed alone."""
    codes = np.frombuffer(lines, np.uint8)
    unpaired = (codes[:-1] == ord("\r")) & (codes[1:] != ord("\n"))
    if not (unpaired.any() or lines.endswith(b"\r")):
        return lines.replace(b"\r", b"")  # several times faster than the search for a pair
    return lines.replace(b"\r\n", b"\n").replace(b"\r", b"\n")

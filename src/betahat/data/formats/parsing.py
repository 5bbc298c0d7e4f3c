"""Rows of delimited text as columns.

Polars parses a chunk whose quotes and rows are regular, which quick looks at its bytes confirm.
Python's `csv` parses any other, since it copes with loose quotes and can name a faulty line.
"""

from __future__ import annotations

import io
import re
from collections.abc import Collection, Iterator, Mapping
from itertools import islice, pairwise
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from betahat.arrays import Indices, Mask
from betahat.data.formats.dialect import split_rows
from betahat.data.formats.grid import LINE, ColumnRequest
from betahat.data.formats.layout import Layout, Row
from betahat.data.formats.numerals import is_number
from betahat.errors import BetahatError
from betahat.notes import option

_ROWS_AT_ONCE = 2**14
_CACHED_BYTES = 2**18
_SAMPLES, _SAMPLE_BYTES = 64, 2**11  # the stretches of a chunk whose lines are counted


class Parser:
    """Parses the chunks of one pass over a file, several at a time if need be.

    What it learns from one chunk only spares the later ones a failed attempt.
    """

    def __init__(self, file: str, layout: Layout, sep: str, wanted: ColumnRequest) -> None:
        self._file, self._layout, self._sep, self._wanted = file, layout, sep, wanted
        self._last, self._beyond = str(layout.width - 1), str(layout.width)
        self._not_plain = frozenset(wanted.as_text)
        self._may_skip = bool(wanted.only)

    def by_polars(
        self, chunk: bytes, marks: Mapping[str, str | None], at_end: bool
    ) -> tuple[pl.DataFrame, Indices] | None:
        """The cells, and the line from 0 of each row and of the next. None unless it is regular.

        `marks` has the decimal mark, or None for integers, of the columns that may be plain.
        """
        quoted = b'"' in chunk
        if (quoted and not _has_regular_quotes(chunk, self._sep)) or _has_runs(chunk, self._sep):
            return None
        only = {*self._wanted.only, *(self._wanted.at_ends if at_end else ())}
        cells = self._cells(chunk, quoted, marks, only if self._may_skip else set())
        if cells is None or cells[self._beyond].count() or self._may_have_slipped(cells):
            return None
        lines = _row_lines(chunk, cells.height) if quoted else np.arange(cells.height + 1)
        cells.drop_in_place(self._beyond)
        return cells, lines

    def _cells(
        self, chunk: bytes, quoted: bool, marks: Mapping[str, str | None], only: set[str]
    ) -> pl.DataFrame | None:
        """The columns, or `only` some, and one beyond the last. None if a row is too long."""
        plain = set(only or marks).intersection(marks) - self._not_plain
        # With a decimal comma Polars would still take the point of 1.234 for a decimal one.
        mark = "." if self._sep == "," or b"." in chunk else ","
        types: dict[str, Any] = {at: pl.Float64 for at in plain if marks[at] == mark}
        types |= {at: pl.Int64 for at in plain if marks[at] is None}
        spelled = [at for at in self._wanted.kept if types.get(at) == pl.Int64]
        if spelled and _has_padded_integers(chunk, self._sep):
            types = {at: dtype for at, dtype in types.items() if at not in spelled}
        spaced = self._sep in " \t"
        chosen = {*only, self._beyond, *[self._last] * spaced} if only and types else ()
        dialect = {"decimal_comma": mark == ",", "quote_char": '"' if quoted else None}
        cells = self._scan(chunk, types, chosen, **dialect)
        if strays := cells is None:
            cells = self._scan(chunk, types, chosen, **dialect, ignore_errors=True)
        if cells is None:
            return None
        gaps = {column.name: column.null_count() for column in cells}
        gapped = {at for at in types if gaps[at]}
        # Only a column of numbers with no gap shows that no row is empty, ruled or a header.
        if gapped and (strays or len(gapped) == len(types)):
            self._not_plain |= gapped
            return self._cells(chunk, quoted, marks, only)
        # Polars notices a row that is too long only if it parses every column. In a count of the
        # separators, short rows could hide one.
        if cells.width <= self._layout.width and (
            _count(chunk, self._sep) != cells.height * (self._layout.width - 1)
            or (spaced and cells[self._last].has_nulls())
        ):
            self._may_skip = False
            return self._cells(chunk, quoted, marks, set())
        blank = [at for at in gapped if gaps[at] == cells.height]
        return cells.cast(dict.fromkeys(blank, pl.String)) if blank else cells

    def _scan(
        self, chunk: bytes, types: dict[str, Any], chosen: Collection[str], **options: Any
    ) -> pl.DataFrame | None:
        """The `chosen` columns, or all. None if Polars finds a row too long or a cell unfit."""
        schema = {str(at): pl.String for at in range(self._layout.width + 1)} | types
        guarded = chunk.startswith(b"x")  # Polars would unpack bytes that start as zlib's do
        try:
            cells = pl.scan_csv(
                b"\n" + chunk if guarded else chunk,
                skip_lines=int(guarded),
                has_header=False,
                separator=self._sep,
                schema=schema,
                infer_schema=False,
                null_values=dict.fromkeys(types, "NA") if types and b"N" in chunk else None,
                truncate_ragged_lines=False,
                missing_columns="insert",
                **options,
            )
            return (
                cells.select(at for at in schema if at in chosen) if chosen else cells
            ).collect()
        except (pl.exceptions.ComputeError, pl.exceptions.SchemaError):
            return None

    def _may_have_slipped(self, cells: pl.DataFrame) -> bool:
        """Whether a row may be short because of its spaces, and not for a missing last value."""
        if self._sep not in " \t" or not cells[self._last].has_nulls():
            return False
        short = cells.filter(cells[self._last].is_null())
        texts = (column for column in short if column.dtype == pl.String)
        return self._sep == " " or any(text.str.contains(r"\S +[-.\d]+$").any() for text in texts)

    def by_python(self, chunk: bytes, line: int) -> pl.DataFrame:
        """The cells, as text, of rows from `line`. A row of the wrong length is an error."""
        split = split_rows(io.StringIO(chunk.decode()), self._sep, line, self._file)
        rows, places = (row for row in split if any(row.cells)), range(self._layout.width)
        schema = pl.Schema([*((str(at), pl.String) for at in places), (LINE, pl.Int64)])
        frames = [pl.DataFrame(schema=schema)]
        while batch := [self._checked(row) for row in islice(rows, _ROWS_AT_ONCE)]:
            cells = {str(at): [row.at(at) or None for row in batch] for at in places}
            frames.append(pl.DataFrame(cells | {LINE: [row.line for row in batch]}, schema))
        return pl.concat(frames)

    def _checked(self, row: Row) -> Row:
        width, cells = self._layout.width, row.cells
        if any(cells[width:]) or (self._sep == " " and len(cells) < width):
            raise BetahatError(
                f"In {self._file}, line {row.line} ({row.quoted}) has {len(cells)} cells, "
                f"but the header has {width}. Write NA for a missing value and quote a cell that "
                f"holds the separator, {self._sep!r}; or name another with `sep`."
            )
        if self._sep == "\t" and len(cells) < width == len(words := " ".join(cells).split()):
            spaced = (cell for cell in cells if " " in cell)
            if any(is_number(cell.split()[-1]) for cell in spaced) and all(
                is_number(words[at]) for at in self._layout.numeric if at < width
            ):
                raise BetahatError(
                    f"In {self._file}, line {row.line} ({row.quoted}) has spaces where other "
                    f"lines have tabs. If both separate cells, give " + option("sep", "space") + "."
                )
        return row


def _has_runs(chunk: bytes, sep: str) -> bool:
    """Whether spaces separate the cells, and not always one at a time."""
    runs = (b"  ", b"\t", b"\n ", b" \n")
    return sep == " " and (chunk.startswith(b" ") or any(run in chunk for run in runs))


def _has_regular_quotes(chunk: bytes, sep: str) -> bool:
    """Whether quotes only surround cells, as RFC 4180 asks."""
    codes = np.frombuffer(b"\n%b\n" % chunk, np.uint8)
    quotes = np.flatnonzero(codes == ord('"'))
    outside = np.concatenate([codes[quotes[::2] - 1], codes[quotes[1::2] + 1]])
    return len(quotes) % 2 == 0 and not outside.tobytes().translate(None, f'\n"{sep}'.encode())


def _has_padded_integers(chunk: bytes, sep: str) -> bool:
    """Whether a cell may be an integer with a leading zero or a plus sign."""
    if b"+" in chunk or re.match(rb"0[0-9]", chunk):
        return True
    for codes in _slices(chunk, overlap=2):
        # Line ends, tabs, spaces and quotes all have codes up to that of a quote.
        opening = (codes[:-2] == ord(sep)) | (codes[:-2] <= ord('"'))
        if (opening & (codes[1:-1] == ord("0")) & (codes[2:] - ord("0") < 10)).any():
            return True
    return False


def _count(chunk: bytes, mark: str) -> int:
    """As `bytes.count`, several times faster."""
    return sum(int(np.count_nonzero(codes == ord(mark))) for codes in _slices(chunk))


def _slices(chunk: bytes, overlap: int = 0) -> Iterator[NDArray[np.uint8]]:
    """The bytes, in slices that stay in the processor's cache."""
    codes = np.frombuffer(chunk, np.uint8)
    return (codes[at : at + _CACHED_BYTES + overlap] for at in range(0, len(codes), _CACHED_BYTES))


def _row_lines(chunk: bytes, rows: int) -> Indices:
    """The line, from 0, on which each row starts and then the next, where a cell may span lines."""
    if _count(chunk, "\n") - chunk.endswith(b"\n") == rows - 1:
        return np.arange(rows + 1)
    ends, outside = _line_ends(chunk)
    return np.concatenate([[0], np.flatnonzero(outside) + 1, [len(ends) + 1]])[: rows + 1]


def _line_ends(chunk: bytes) -> tuple[Indices, Mask]:
    """Where each line ends, and whether that is outside quotes."""
    codes = np.frombuffer(chunk, np.uint8)
    quotes, ends = (np.flatnonzero(codes == ord(mark)) for mark in '"\n')
    return ends, np.searchsorted(quotes, ends) % 2 == 0


def divided(chunk: bytes, rows: int) -> list[bytes]:
    """The chunk in parts of at least so many rows, if it seems to have over twice as many."""
    step = max(len(chunk) // _SAMPLES, _SAMPLE_BYTES)
    seen = sum(chunk.count(b"\n", at, at + _SAMPLE_BYTES) for at in range(0, len(chunk), step))
    if seen * step / _SAMPLE_BYTES <= 2 * rows:
        return [chunk]
    ends, outside = _line_ends(chunk)
    cuts = (ends[outside][rows - 1 : -rows : rows] + 1).tolist()
    return [chunk[start:stop] for start, stop in pairwise([0, *cuts, len(chunk)])]

"""CSV and other delimited text.

Polars parses the columns asked for, with types from a sample. A piece that it refuses is parsed
as text, and failing that by Python's `csv`, which copes with loose quotes and can name a bad line.
"""

from __future__ import annotations

import io
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import IO, Any

import polars as pl

from betahat.data.formats.cells import GAPS, Survey, decide
from betahat.data.formats.dates import date_format, parse_dates
from betahat.data.formats.dialect import find_encoding, find_separator, not_text, split_rows
from betahat.data.formats.grid import LINE, Grid
from betahat.data.formats.layout import FOOT_ROWS, SAMPLE_ROWS, Aside, Row, find_foot, find_layout
from betahat.data.formats.numerals import INTEGER, is_number
from betahat.data.formats.options import Options, spelled
from betahat.data.formats.streams import reading, shown, unpacked
from betahat.errors import BetahatError

PIECE_BYTES = 2**24
_HEAD_BYTES = 2**18
_LONGEST_CELL = 2**20
_COMPRESSION_RATIO = 5
_TEXT_CELL_BYTES = 32  # with the copies that are made on the way to codes
_USUAL_GROWTH = 2  # bytes in memory for a byte of text
_ROWS_AT_ONCE = 2**14
_BEYOND = " beyond"  # a cell after the last column, which shows that a row's cells have slipped


class Delimited(Grid):
    """A text file, which may be compressed. It holds no rows, and reads them again in each pass."""

    def __init__(self, path: str, location: str, packing: str | None, options: Options) -> None:
        self.path, self._location, self._packing = path, location, packing
        lines, complete = self._first_lines(options)
        if declared := re.match(r'"?sep=(.)"?[,;\t]*$', lines[0] if lines else ""):
            lines[0] = "\n"
        above = options.skip + max((options.header or 0) - 1, 0)
        sample = [line.rstrip("\n") for line in lines[above : above + SAMPLE_ROWS]]
        self._sep = options.sep or (declared[1] if declared else find_separator(sample))
        rows = list(split_rows(lines[options.skip :], self._sep, options.skip + 1))
        first = rows[: above + SAMPLE_ROWS]
        layout = find_layout(first, options, shown(path), "line", spaced=self._sep == " ")
        self._layout, self._options = layout, options
        body = [row for row in rows if row.line >= layout.start]
        # The line after the data, if it is known, and whether the data run to the file's end.
        self._stop: int | None = None
        self._footless = False
        asides: list[Aside] = []
        if complete:
            kept, asides = find_foot(body, layout, options, complete=True)
            self._stop = body[kept].line if kept < len(body) else len(lines) + 1
            self._footless = kept == len(body)
            body = body[:kept]
            if body and self._footless:
                self._check_ending(lines[-1], body[-1])
        super().__init__(path, options, layout, body, self._sep)
        self._set_aside(asides)
        if self._encoding == "cp1252" and not options.encoding:
            self.notes += ("The file is not UTF-8, so it was read as Windows-1252.",)
        if not complete and self._as_is and not packing:
            tail = self._tail()
            self._footless = len(self._without_foot(tail)) == len(tail)
        text = "".join(lines[layout.start - 1 :][:SAMPLE_ROWS])
        # Polars takes neither runs of spaces as one separator nor a quote after a space.
        self._loose = bool(
            re.search(r"(?m)^ | $|  |\t", text) if self._sep == " " else f'{self._sep} "' in text
        )
        stored = os.path.getsize(location) * (_COMPRESSION_RATIO if packing else 1)
        row_bytes = 8 * len(self._plain) + _TEXT_CELL_BYTES * (layout.width - len(self._plain))
        per_byte = row_bytes * min(len(body), SAMPLE_ROWS) / max(len(text), 1)
        self.size = int(stored * max(per_byte, 1))
        # Short cells take many times their text in memory, so fewer of them make a piece.
        self._piece_bytes = int(PIECE_BYTES / max(per_byte / _USUAL_GROWTH, 1))

    def whole(self, columns: Sequence[str]) -> pl.DataFrame:
        pieces = self._at_once(columns)
        plain = len(self._plain)
        self._settle(columns, pieces)
        if len(self._plain) < plain:  # labels after all, whose spelling the parser has lost
            pieces = self._at_once(columns)
        return pl.concat([self._converted(piece, columns) for piece in pieces])

    def parts(self, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        assumed = self._assumed([name for name in columns if name not in self._rules])
        open_ = [name for name in columns if name not in self._rules and name not in assumed]
        self._settle(open_, self._pieces(open_))
        for piece in self._pieces(columns):
            settled = self._converted(piece, [name for name in columns if name not in assumed])
            found = {
                name: self._as_assumed(piece[name], piece[LINE], assumed[name])
                if name in assumed
                else settled[name]
                for name in columns
            }
            yield pl.DataFrame(found) if found else settled

    def _assumed(self, columns: Sequence[str]) -> dict[str, Survey]:
        """The columns whose kind needs no pass in advance, each with what is known of it.

        Among decimals or dates a word is a mistake. Integers may be codes that go on to take
        letters, so they must be integers at the file's end too.
        """
        if self._stop is not None:  # a small file
            return {}
        integers = [name for name in columns if self._plain.get(name) is pl.Int64]
        if integers and self._as_is and not (self._packing or self._loose):
            tail = self._by_polars(self._without_foot(self._tail()), integers, 0, 0, typed=False)
            ends = (
                [] if tail is None else [tail[name].replace(list(GAPS), None) for name in integers]
            )
            integers = [end.name for end in ends if end.str.contains(f"^{INTEGER}$").all()]
        else:
            integers = []
        surveys = {}
        for name in columns:
            if name in self._year_first:
                example = pl.Series([self._year_first[name]])
            elif name in integers or self._plain.get(name) is pl.Float64:
                example = pl.Series([1], dtype=self._plain[name])
            else:
                continue
            surveys[name] = Survey(self._mark)
            surveys[name].add(example, pl.Series([self._layout.start]), self._options)
        return surveys

    def _as_assumed(self, column: pl.Series, lines: pl.Series, survey: Survey) -> pl.Series:
        """A piece of a column, which must hold numbers or dates as the pieces before it did."""
        place, dated = self._place(column.name), column.name in self._year_first
        if dated and not self._options.missing:
            dates = parse_dates(column, survey.date_formats(), "dmy")
            # %Y would take the 24 of 24/01/31 for a year.
            if dates.null_count() == column.null_count() and (dates.dt.year() > 999).all():
                return dates
        survey.add(column, lines, self._options)
        rule = decide(survey, place, self._notation, self._options)
        if not (rule.kind == "date" if dated else rule.numeric):
            cells = [cell for cell, *_ in survey.shapes.values() if cell.text not in GAPS]
            fits = date_format if dated else is_number
            cell = next((cell for cell in cells if not fits(cell.text)), cells[-1])
            fault = f"which is not a {'date' if dated else 'number'} like those before it"
            raise place.error(cell, fault, "Correct that cell, or leave it empty if it is missing.")
        self._set_aside(map(Aside, rule.notes))
        return rule.convert(column, self._options)

    # The file as pieces of UTF-8

    def _first_lines(self, options: Options) -> tuple[list[str], bool]:
        """Learn the encoding, and give the first lines and whether they are all the lines."""
        wanted = options.skip + (options.header or 0) + FOOT_ROWS
        with reading(self.path), unpacked(self._location, self._packing) as file:
            start = b""
            while (more := file.read(max(len(start), _HEAD_BYTES))) and len(start) < PIECE_BYTES:
                start += more
                if max(start.count(b"\n"), start.count(b"\r")) > wanted:
                    more = file.read(1)
                    break
        complete = not more
        if not complete and b"\0" not in start:  # end on a whole character
            start = start[: max(start.rfind(b"\n"), start.rfind(b"\r")) + 1] or start
        encoding = options.encoding or find_encoding(start, shown(self.path))
        self._encoding = "utf-8" if encoding in ("ascii", "utf-8-sig") else encoding
        self._as_is = self._encoding == "utf-8" and start.count(b"\r") == start.count(b"\r\n")
        text = start.decode(self._encoding, "replace").removeprefix("\ufeff")
        if "\0" in text[:4]:  # binary data, or UTF-16 without its byte-order mark
            raise not_text(shown(self.path), self._encoding, "utf-16-le")
        lines = io.StringIO(text, newline=None).readlines()
        return (lines if complete else lines[:-1] or lines), complete

    def _tail(self) -> bytes:
        with reading(self.path), open(self._location, "rb") as file:
            file.seek(max(os.path.getsize(self._location) - _HEAD_BYTES, 0))
            return file.read().partition(b"\n")[2]

    @contextmanager
    def _opened(self) -> Iterator[IO[Any]]:
        with reading(self.path), unpacked(self._location, self._packing) as file:
            try:
                yield file if self._as_is else io.TextIOWrapper(file, self._encoding)
            except UnicodeError:
                raise not_text(shown(self.path), self._encoding) from None

    def _chunks(self) -> Iterator[bytes]:
        """The data in whole rows. There is at least one chunk."""
        with self._opened() as file:
            start = self._layout.start
            for _ in islice(file, start - 1):
                pass
            if self._stop is not None:
                yield b"".join(map(_utf8, islice(file, self._stop - start)))
                return
            chunk = _next_rows(file, self._piece_bytes)
            while len(following := _next_rows(file, self._piece_bytes)) >= self._piece_bytes:
                yield chunk
                chunk = following
            yield self._without_foot(chunk + following)

    def _without_foot(self, chunk: bytes) -> bytes:
        """The file's last rows, less totals and footnotes."""
        most = FOOT_ROWS + (self._options.footer or 0)
        lines = chunk[-_LONGEST_CELL:].splitlines(keepends=True)[-most:]
        # A line with an odd quote ends a cell of several lines, and is certainly data.
        odd = max((at for at, line in enumerate(lines) if line.count(b'"') % 2), default=-1)
        text = [line.decode(errors="replace") for line in lines[odd + 1 :]]
        rows = [Row(0, ["data"]), *split_rows(text, self._sep)]
        kept, asides = find_foot(rows, self._layout, self._options, complete=False)
        self._set_aside(asides)
        if kept < len(rows):
            return chunk[: -sum(map(len, lines[odd + rows[max(kept, 1)].line :]))]
        if text:
            self._check_ending(text[-1], rows[-1])
        return chunk

    def _check_ending(self, line: str, row: Row) -> None:
        if not line.endswith("\n") and len(row.cells) <= max(self._layout.columns.values()):
            raise BetahatError(
                f"Cannot read {shown(self.path)}, which is cut short: its last line "
                f"({row.quoted}) stops after {len(row.cells)} of {self._layout.width} cells. "
                f"Copy it again, or leave that line out with {spelled('footer', 1)}."
            )

    # Pieces as columns

    def _at_once(self, columns: Sequence[str]) -> list[pl.DataFrame]:
        """Every row, by one call of Polars on the file itself if it is clean."""
        clean = self._as_is and self._footless and self._mark == "."
        if clean and not (self._packing or self._loose):
            with reading(self.path):
                start = self._layout.start
                frame = self._by_polars(self._location, columns, start, start - 1, typed=True)
            if frame is not None:
                return [frame]
        return list(self._pieces(columns))

    def _pieces(self, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        line = self._layout.start
        for chunk in self._chunks():
            frame = None
            for typed in () if self._loose else (True, False):
                if (frame := self._by_polars(chunk, columns, line, 0, typed)) is not None:
                    break
            if frame is None:
                frame = self._by_python(chunk, columns, line)
            text = [each for each in frame if each.dtype == pl.String and each.name in self._plain]
            yield frame.with_columns(map(self._narrowed, text)) if text else frame
            line += chunk.count(b"\n")

    def _by_polars(
        self, source: str | bytes, columns: Sequence[str], line: int, skip: int, typed: bool
    ) -> pl.DataFrame | None:
        """The columns and each row's line, without empty rows. None if Polars cannot parse them."""
        width, at = self._layout.width, self._layout.columns
        numbers = {f"c{at[name]}": self._plain[name] for name in columns if name in self._plain}
        comma = self._mark == ","
        if comma and (self._sep == "," or isinstance(source, str) or b"." in source):
            typed = False  # Polars would take a thousands point for a decimal one
        cells = {f"c{position}": pl.String for position in range(width)}

        def scan(types: dict[str, Any], **more: Any) -> pl.LazyFrame:
            return pl.scan_csv(
                source,
                has_header=False,
                separator=self._sep,
                skip_lines=skip,
                schema=cells | types | {_BEYOND: pl.String},
                missing_columns="insert",
                raise_if_empty=False,
                glob=False,
                **more,
            )

        wanted = [pl.col(f"c{at[name]}").alias(name) for name in columns]
        # A missing value in the last column may be a row that is short, which spaces make unsafe.
        last = [pl.col(f"c{width - 1}").alias(" last")] if self._sep == " " else []
        try:
            nulls = dict.fromkeys(numbers, "NA") or None
            lazy = scan(numbers if typed else {}, null_values=nulls, decimal_comma=comma and typed)
            frame = lazy.select(*wanted, *last, _BEYOND).collect()
            if frame[_BEYOND].null_count() < frame.height:
                return None
            if last and frame[" last"].has_nulls():
                return None
            frame = frame.with_row_index(LINE, line).drop(_BEYOND)
            if _may_have_empty_rows(frame, columns):
                filled = pl.any_horizontal(pl.all().str.contains(r"\S").fill_null(False))
                frame = frame.filter(scan({}).select(filled).collect().to_series())
        except pl.exceptions.PolarsError:
            return None
        return frame

    def _by_python(self, chunk: bytes, columns: Sequence[str], line: int) -> pl.DataFrame:
        file, width = shown(self.path), self._layout.width
        lines = io.TextIOWrapper(io.BytesIO(chunk), "utf-8-sig")
        rows = (row for row in split_rows(lines, self._sep, line, file) if any(row.cells))
        schema = {LINE: pl.Int64} | dict.fromkeys(columns, pl.String)
        frames = [pl.DataFrame(schema=schema)]
        try:
            while batch := list(islice(rows, _ROWS_AT_ONCE)):
                for row in batch:
                    if any(row.cells[width:]) or (self._sep == " " and len(row.cells) < width):
                        raise BetahatError(
                            f"In {file}, line {row.line} ({row.quoted}) has {len(row.cells)} "
                            f"cells, but the header has {width}. Write NA for a missing value and "
                            f"quote a cell that holds the separator, {self._sep!r}; or name "
                            "another with `sep`."
                        )
                at = self._layout.columns
                cells = {name: [row.at(at[name]) or None for row in batch] for name in columns}
                frames.append(pl.DataFrame({LINE: [row.line for row in batch]} | cells, schema))
        except UnicodeError:
            raise not_text(file, "UTF-8") from None
        return pl.concat(frames)


def _may_have_empty_rows(frame: pl.DataFrame, columns: Sequence[str]) -> bool:
    """Whether some row has nothing in these columns."""
    series = [frame[name] for name in columns]
    if any(each.dtype != pl.String and not each.has_nulls() for each in series):
        return False
    empty = pl.repeat(True, frame.height, eager=True)
    for each in series:
        blank = each.str.strip_chars().replace("", None) if each.dtype == pl.String else each
        empty &= blank.is_null()
    return empty.any()


def _utf8(text: str | bytes) -> bytes:
    return text.encode() if isinstance(text, str) else text


def _next_rows(file: IO[Any], size: int) -> bytes:
    """About `size` bytes of lines, ending outside quotes unless one is never closed."""
    chunk = _utf8(file.read(size))
    rest = [_utf8(file.readline())]
    quotes, extra = (chunk.count(b'"') if b'"' in chunk else 0) + rest[0].count(b'"'), 0
    while quotes % 2 and extra < _LONGEST_CELL and rest[-1]:
        rest.append(_utf8(file.readline()))
        quotes, extra = quotes + rest[-1].count(b'"'), extra + len(rest[-1])
    return b"".join([chunk, *rest])

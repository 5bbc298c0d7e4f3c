"""CSV and other delimited text: where its table lies, and its columns whole or in pieces."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, islice

import polars as pl

from betahat.data.formats.cells import GAPS, Survey, decide
from betahat.data.formats.dates import date_format, parse_dates
from betahat.data.formats.dialect import find_separator, split_rows
from betahat.data.formats.grid import LINE, Grid
from betahat.data.formats.layout import FOOT_ROWS, SAMPLE_ROWS, Aside, Row, find_foot, find_layout
from betahat.data.formats.numerals import INTEGER, is_number
from betahat.data.formats.options import Options, spelled
from betahat.data.formats.parsers import Parser, Types
from betahat.data.formats.streams import reading, shown
from betahat.data.formats.text_file import LONGEST_CELL, TextFile, count_lines
from betahat.errors import BetahatError

PIECE_BYTES = 2**24
_COMPRESSION_RATIO = 5
_TEXT_CELL_BYTES = 32  # with the copies that are made on the way to codes
_USUAL_GROWTH = 2  # bytes in memory for a byte of text


class Delimited(Grid):
    """A text file, which may be compressed. It holds no rows, and reads them again in each pass."""

    def __init__(self, path: str, location: str, packing: str | None, options: Options) -> None:
        wanted = options.skip + (options.header or 0) + FOOT_ROWS
        self._text = TextFile(path, location, packing, options.encoding)
        lines, complete = self._text.first_lines(wanted)
        if declared := re.match(r'"?sep=(.)"?[,;\t]*$', lines[0] if lines else ""):
            lines[0] = "\n"
        above = options.skip + max((options.header or 0) - 1, 0)
        sniffed = [line.rstrip("\n") for line in lines[above : above + SAMPLE_ROWS]]
        self._sep = options.sep or (declared[1] if declared else find_separator(sniffed))
        split = split_rows(lines[options.skip :], self._sep, options.skip + 1)
        rows = list(islice(split, above + SAMPLE_ROWS))
        layout = find_layout(rows, options, shown(path), "line", spaced=self._sep == " ")
        self.path, self._layout, self._options = path, layout, options
        later = (row for row in chain(rows, split) if row.line >= layout.start)
        body = list(islice(later, None if complete else SAMPLE_ROWS))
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
        if self._text.encoding == "cp1252" and not options.encoding:
            self.notes += ("The file is not UTF-8, so it was read as Windows-1252.",)
        if not complete and self._text.verbatim:
            tail = self._text.tail()
            self._footless = len(self._without_foot(tail)) == len(tail)
        sample = "".join(lines[layout.start - 1 :][:SAMPLE_ROWS])
        self._parser = Parser.of(shown(path), layout, self._sep, self._mark, sample)
        stored = os.path.getsize(location) * (_COMPRESSION_RATIO if packing else 1)
        row_bytes = 8 * len(self._plain) + _TEXT_CELL_BYTES * (layout.width - len(self._plain))
        per_byte = row_bytes * min(len(body), SAMPLE_ROWS) / max(len(sample), 1)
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
        if integers and self._text.verbatim and not self._parser.loose:
            last = self._without_foot(self._text.tail())
            tail = self._parser.by_polars(last, self._types(integers, typed=False), 0)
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

    def _at_once(self, columns: Sequence[str]) -> list[pl.DataFrame]:
        """Every row, by one call of Polars on the file itself if it is clean."""
        start, clean = self._layout.start, self._footless and not self._parser.loose
        if clean and self._text.verbatim and self._typed(lambda: self._text.has_point(start)):
            with reading(self.path):
                types = self._types(columns)
                frame = self._parser.by_polars(self._text.location, types, start, skip=start - 1)
            if frame is not None:
                return [frame]
        return list(self._pieces(columns))

    def _pieces(self, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        line = self._layout.start
        for chunk in self._chunks():
            typed = self._typed(partial(chunk.__contains__, b"."))
            frame = self._parser.parse(chunk, self._types(columns, typed), line)
            text = [each for each in frame if each.dtype == pl.String and each.name in self._plain]
            yield frame.with_columns(map(self._narrowed, text)) if text else frame
            line += count_lines(chunk)

    def _typed(self, has_point: Callable[[], bool]) -> bool:
        """Whether Polars may parse the numbers: it would take a thousands point for a decimal."""
        return self._mark == "." or not (self._sep == "," or has_point())

    def _types(self, columns: Sequence[str], typed: bool = True) -> Types:
        return {name: self._plain.get(name, pl.String) if typed else pl.String for name in columns}

    def _chunks(self) -> Iterator[bytes]:
        """The data in whole rows. There is at least one chunk."""
        if self._stop is not None:
            yield self._text.lines(self._layout.start, self._stop)
            return
        for chunk, last in self._text.chunks(self._layout.start, self._piece_bytes):
            yield self._without_foot(chunk) if last else chunk

    def _without_foot(self, chunk: bytes) -> bytes:
        """The file's last rows, less totals and footnotes."""
        most = FOOT_ROWS + (self._options.footer or 0)
        lines = chunk[-LONGEST_CELL:].splitlines(keepends=True)[-most:]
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

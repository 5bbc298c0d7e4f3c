"""CSV and other delimited text: where its table lies, and its cells a piece at a time."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import closing
from itertools import islice

import polars as pl

from betahat.arrays import Indices
from betahat.data.formats.dialect import find_separator, split_rows
from betahat.data.formats.grid import LINE, ColumnRequest, Grid
from betahat.data.formats.layout import FOOT_ROWS, SAMPLE_ROWS, Row, find_footnotes, find_layout
from betahat.data.formats.options import Options
from betahat.data.formats.parsing import Parser, divided
from betahat.data.formats.streams import reading, shown, unpacked_size
from betahat.data.formats.text_file import LONGEST_CELL, TextFile
from betahat.data.parallel import ahead
from betahat.errors import BetahatError
from betahat.notes import option

PIECE_BYTES = 2**23
_LONG_BYTES = 2**24  # a shorter file has all its columns parsed
_TEXT_CELL_BYTES = 32  # with the copies that are made on the way to codes
_GUESSED_ROWS = 20


class Delimited(Grid):
    """A text file, which may be compressed."""

    def __init__(self, path: str, location: str, packing: str | None, options: Options) -> None:
        above = options.skip + max((options.header or 0) - 1, 0)
        self._text = TextFile(path, location, packing, options.encoding)
        lines = self._text.first_lines(above + FOOT_ROWS)
        if declared := re.match(r'"?sep=(.)"?[,;\t]*$', lines[0] if lines else ""):
            lines[0] = "\n"
        sniffed = [line.rstrip("\n") for line in lines[above : above + SAMPLE_ROWS]]
        sep = options.sep or (declared[1] if declared else find_separator(sniffed))
        split = split_rows(lines[options.skip :], sep, options.skip + 1)
        rows = list(islice(split, above + SAMPLE_ROWS))
        layout = find_layout(rows, options, shown(path), "line", spaced=sep == " ")
        super().__init__(path, options, layout, sep)
        body = [row for row in rows if row.line >= layout.start and any(row.cells)]
        body = body[: -(options.footer or 1)][:_GUESSED_ROWS]
        # Polars may parse the columns that begin with plain numbers. That only saves time.
        self._guessed: list[str] = []
        for name in self._numeric:
            cells = [row.at(layout.columns[name]) for row in body]
            if re.fullmatch(r"[-\d.,eE]+", "".join(cell for cell in cells if cell != "NA")):
                self._plain.learn(self._at[name], cells, (row.line for row in body))
                self._guessed.append(self._at[name])
        sample = lines[layout.start - 1 :][:SAMPLE_ROWS]
        row_bytes = 8 * len(layout.numeric) + _TEXT_CELL_BYTES * (
            layout.width - len(layout.numeric)
        )
        per_byte = row_bytes * len(sample) / max(sum(map(len, sample)), 1)
        with reading(path):
            stored = unpacked_size(location, packing)
        self._skips_columns = stored > _LONG_BYTES
        self.size = int(stored * max(per_byte, 1))
        # Short cells take many times their text in memory, so their pieces are shorter.
        self._piece_bytes = int(PIECE_BYTES / max(per_byte, 1))
        self._piece_rows = max(PIECE_BYTES // max(row_bytes, 1), FOOT_ROWS)
        if spare := layout.width - len(layout.columns):
            # Most such files only end every line with separators, which is quick to confirm.
            ending, chunks = (sep * spare + "\n").encode(), self._text.chunks(1, PIECE_BYTES)
            if any(c.count(ending) < c.count(b"\n") or c[-1:] != b"\n" for c, _ in chunks):
                self._name_late_columns()

    def _cells(self, wanted: ColumnRequest) -> Iterator[pl.DataFrame]:
        parser, line = Parser(shown(self.path), self._layout, self._sep, wanted), self._layout.start
        footnotes: list[int] = []

        def divide(chunks: Iterator[tuple[bytes, bool]]) -> Iterator[tuple[bytes, bool]]:
            for chunk, last in chunks:
                if last:
                    chunk, footnotes[:] = self._without_footnotes(chunk)
                # Rows that are shorter than the first ones take just as much memory.
                *parts, rest = divided(chunk, self._piece_rows)
                yield from ((part, False) for part in parts)
                yield rest, last

        def parse(
            numbered: tuple[int, tuple[bytes, bool]],
        ) -> tuple[bytes, tuple[pl.DataFrame, Indices] | None]:
            place, (chunk, last) = numbered
            marks = {at: self._plain.mark(at) for at in self._guessed}
            return chunk, parser.by_polars(chunk, marks, at_end=last or not place)

        # A traceback that is kept, as in a notebook, must not keep the file open.
        with closing(self._text.chunks(line, self._piece_bytes)) as chunks:
            for chunk, parsed in ahead(parse, enumerate(divide(chunks))):
                if parsed is None:
                    yield parser.by_python(chunk, line)
                    line += chunk.count(b"\n")
                else:
                    cells, lines = parsed
                    yield _without_empty_rows(cells, pl.Series(LINE, line + lines[:-1]))
                    line += int(lines[-1])
        self._note_footnotes([line + below for below in footnotes])
        if self._text.encoding == "cp1252" and not self._options.encoding:
            self._note("The file is not UTF-8, so it was read as Windows-1252.")

    def _without_footnotes(self, chunk: bytes) -> tuple[bytes, list[int]]:
        """The file's last rows of data, and how many lines after them each footnote starts."""
        end = chunk.find(b"\n", len(chunk.rstrip(b" \t\n" + self._sep.encode()))) + 1 or len(chunk)
        most = FOOT_ROWS + (self._options.footer or 0)
        lines = chunk[max(end - LONGEST_CELL, 0) : end].splitlines(keepends=True)[-most:]
        # A line with an odd quote ends a cell of several lines, and is certainly data.
        odd = max((at for at, each in enumerate(lines) if each.count(b'"') % 2), default=-1)
        text = [each.decode(errors="replace") for each in lines[odd + 1 :]]
        rows = [Row(0, ["data"])] * (odd >= 0) + list(split_rows(text, self._sep))
        notes = [row for row in find_footnotes(rows, self._layout, self._options) if row.line]
        if notes:
            data = chunk[: end - sum(map(len, lines[odd + notes[0].line :]))]
            return data, [row.line - notes[0].line for row in notes]
        cut = rows and not chunk.endswith(b"\n", 0, end) and rows[-1].line
        if (
            cut
            and any(rows[-1].cells)
            and len(rows[-1].cells) <= max(self._layout.columns.values())
        ):
            raise BetahatError(
                f"Cannot read {shown(self.path)}, which is cut short: its last line "
                f"({rows[-1].quoted}) stops after {len(rows[-1].cells)} of {self._layout.width} "
                f"cells. Copy it again, or leave that line out with " + option("footer", 1) + "."
            )
        return chunk[:end], []


def _without_empty_rows(cells: pl.DataFrame, lines: pl.Series) -> pl.DataFrame:
    """The filled rows with their `lines`. The parser gives no numbers beside an empty row."""
    piece = cells.hstack([lines])
    if set(cells.dtypes) == {pl.String} and cells["0"].str.contains(r"\S").sum() < cells.height:
        return piece.filter(pl.any_horizontal(pl.exclude(LINE).str.contains(r"\S")))
    return piece

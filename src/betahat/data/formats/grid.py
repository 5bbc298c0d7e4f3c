"""What text files and sheets share: a grid of cells whose columns must be given types."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

import polars as pl

from betahat.data.file import DataFile
from betahat.data.formats.cells import BOOLEANS, GAPS, Place, Rule, Survey, decide, text_rule
from betahat.data.formats.dates import date_format
from betahat.data.formats.layout import SAMPLE_ROWS, Aside, Layout, Row
from betahat.data.formats.numerals import INTEGER, PLAIN, Notation, choose_notation, numeral
from betahat.data.formats.options import Options
from betahat.data.formats.streams import shown
from betahat.errors import BetahatError, suggestion

# The column of each row's line in the file. No header can have this name, as names are trimmed.
LINE = " line"
_ENOUGH_LABELS = 20
_MARK_ROWS = 100


class Grid(DataFile):
    """A table of cells, whose types are guessed from a sample and then checked on every row."""

    unit = "line"

    def __init__(
        self, path: str, options: Options, layout: Layout, rows: Sequence[Row], sep: str
    ) -> None:
        self.path, self.names = path, list(layout.columns)
        self._options, self._layout = options, layout
        self._set_aside(layout.asides)
        body = [row for row in rows if row.line >= layout.start][:SAMPLE_ROWS]
        self._rules: dict[str, Rule] = {}
        self._plain: dict[str, type[pl.DataType]] = {}
        self._year_first: dict[str, str] = {}  # a cell of each column of dates like 2024-01-31
        for name in options.text:
            if name not in layout.columns:
                hint = suggestion(name, self.names)
                raise BetahatError(f"`text` names `{name}`, which is not a column. {hint}")
            self._rules[name] = Rule("text", frozenset())
        sample = {
            name: [row.at(at) for row in body]
            for name, at in layout.columns.items()
            if name not in self._rules
        }
        numbers = (sample[n][:_MARK_ROWS] for n in sample if layout.columns[n] in layout.numeric)
        self._notation = (
            Notation(options.decimal) if options.decimal else choose_notation(numbers, sep)
        )
        self.decimal = self._notation.mark
        self._mark = self.decimal or "."
        self._decided = self._notation.plain or self._mark == ","
        for name, cells in sample.items():
            self._guess(name, set(cells), sum(cell not in GAPS for cell in cells))

    def _guess(self, name: str, cells: set[str], count: int) -> None:
        """Mark a column of plain numbers for Polars to parse, and settle one of labels."""
        filled = cells.difference(GAPS, self._options.missing)
        if not filled:
            return
        if all(map(re.compile(INTEGER).fullmatch, filled)):
            self._plain[name] = pl.Int64
        elif all(map(re.compile(PLAIN.replace(r"\.", f"[{self._mark}]")).fullmatch, filled)):
            if self._decided and not all(cell.lstrip("-+").isdigit() for cell in filled):
                self._plain[name] = pl.Float64
        elif all((date_format(cell) or "").startswith("%Y") for cell in filled):
            self._year_first[name] = min(filled)
        elif count >= _ENOUGH_LABELS and not any(
            numeral(cell) or date_format(cell) or cell.lower() in BOOLEANS for cell in filled
        ):
            self._rules[name] = text_rule(name, cells, self._options)

    def _set_aside(self, asides: Iterable[Aside]) -> None:
        for note, doubtful in asides:
            if note not in self.notes:
                self.notes += (note,)
                self.cautions += (note,) if doubtful else ()

    def _narrowed(self, cells: pl.Series) -> pl.Series:
        """A column that began with plain numbers, as numbers if these cells are plain too."""
        if (dtype := self._plain.get(cells.name)) is None:
            return cells
        if (numbers := cells.cast(dtype, strict=False)).null_count() == cells.null_count() and (
            dtype is pl.Int64 or self._mark == "."
        ):
            return numbers
        plain = cells
        if self._mark == ",":
            if cells.str.contains(".", literal=True).any():
                return cells
            plain = cells.str.replace(",", ".", literal=True)
        numbers = plain.cast(pl.Float64, strict=False)
        overflowed = dtype is pl.Int64 and (numbers.abs() >= 2**53).any()
        parsed = self._decided and numbers.null_count() == cells.null_count()
        return numbers if parsed and not overflowed else cells

    def _settle(self, columns: Sequence[str], pieces: Iterable[pl.DataFrame]) -> None:
        """Decide how to read the columns, from all their cells."""
        surveys = {name: Survey(self._mark) for name in columns if name not in self._rules}
        for piece in pieces if surveys else ():
            for name, survey in surveys.items():
                survey.add(piece[name], piece[LINE], self._options)
        for name, survey in surveys.items():
            self._rules[name] = decide(survey, self._place(name), self._notation, self._options)
            if not self._rules[name].numeric:
                self._plain.pop(name, None)

    def _place(self, name: str) -> Place:
        return Place(shown(self.path), name, self.unit)

    def _converted(self, piece: pl.DataFrame, columns: Sequence[str]) -> pl.DataFrame:
        if not columns:
            return piece.drop(piece.columns)
        self._set_aside(Aside(note) for name in columns for note in self._rules[name].notes)
        return pl.DataFrame({n: self._rules[n].convert(piece[n], self._options) for n in columns})

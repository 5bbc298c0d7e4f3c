"""Excel and OpenDocument workbooks."""

from __future__ import annotations

import datetime
import zipfile
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple
from xml.etree import ElementTree

import polars as pl
from python_calamine import (
    CalamineError,
    CalamineWorkbook,
    PasswordError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from betahat.data.formats.grid import LINE, ColumnRequest, Grid
from betahat.data.formats.layout import FOOT_ROWS, SAMPLE_ROWS, Row, find_footnotes, find_layout
from betahat.data.formats.options import Options
from betahat.data.formats.streams import archived, reading, shown
from betahat.errors import BetahatError, suggestion
from betahat.notes import Note
from betahat.wording import listing

# The first and last cell of a merged range, each as a row and a column from 0.
Range = tuple[tuple[int, int], tuple[int, int]]

_DAY = datetime.timedelta(days=1)
_SPANS = {datetime.timedelta, datetime.time}
_ROWS_AT_ONCE = 2**12
_ODS = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


class Sheet(Grid):
    """One sheet of a workbook, which is loaded whole."""

    unit = "row"

    def __init__(self, path: str, location: str, options: Options) -> None:
        with reading(path, CalamineError, ElementTree.ParseError), open(location, "rb") as file:
            try:
                book = CalamineWorkbook.from_filelike(file)  # given a path, it trusts the extension
            except PasswordError:
                raise BetahatError(f"{shown(path)} has a password. Save it without one.") from None
            name, cells, spans = _choose(book, location, options, shown(path))
        others = listing(other for other in book.sheet_names if other != name)
        hint = f"`sheet` (--sheet) chooses another: {others}." if others else ""
        first = _rows(cells.head(options.skip + (options.header or 0) + SAMPLE_ROWS))
        try:
            layout = find_layout(first, options, f"the sheet `{name}` of {shown(path)}", self.unit)
        except BetahatError as error:
            raise BetahatError(f"{error} {hint}".strip()) from None
        super().__init__(path, options, layout, sep=",")
        body = cells.filter(pl.col(LINE) >= layout.start)
        if others and not body.height:
            raise BetahatError(f"There is no table in the sheet `{name}` of {shown(path)}. {hint}")
        notes = find_footnotes(_rows(body.tail(FOOT_ROWS + (options.footer or 0))), layout, options)
        self._note_footnotes([row.line for row in notes])
        if options.sheet is None and others:
            self._note(Note("reading", f"Read the sheet `{name}`.", hint))
            self.elsewhere = f"That is the sheet `{name}`; {hint}"
        for column in (column for column, at in layout.columns.items() if at in spans):
            self._remarks[column] = f"`{column}` holds times or durations, in days."
        self._table = body.head(body.height - len(notes))
        self.size = int(self._table.estimated_size())
        self._name_late_columns()

    def _cells(self, wanted: ColumnRequest) -> Iterator[pl.DataFrame]:
        yield self._table


class SheetCells(NamedTuple):
    """A sheet's filled rows as text, and the positions of the columns with times or durations."""

    name: str
    cells: pl.DataFrame
    spans: set[int]


def _choose(book: CalamineWorkbook, location: str, options: Options, file: str) -> SheetCells:
    """The sheet asked for by its name or number, or else the first visible one with a table.

    A sheet of one row or one column, such as a cover, is taken only if there is no other.
    """
    if (sheet := options.sheet) is None:
        usable = (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
        names = [each.name for each in book.sheets_metadata if (each.typ, each.visible) == usable]
    else:
        known = {str(number): name for number, name in enumerate(book.sheet_names, 1)}
        if isinstance(sheet, str):
            known |= {name.strip().casefold(): name for name in book.sheet_names}
        if (found := known.get(str(sheet).strip().casefold())) is None:
            hint = suggestion(str(sheet), book.sheet_names)
            raise BetahatError(f"There is no sheet `{sheet}` in {file}. {hint}")
        names = [found]
    others = []
    for name in names or book.sheet_names:
        contents = _contents(name, _values(book, location, name), options.decimal or ".")
        filled = pl.sum_horizontal(pl.all().is_not_null()) > 2  # two cells, and the row's number
        if contents.cells.select(filled.sum()).item() > 1:
            return contents
        others.append(contents)
    return next((each for each in others if each.cells.height), others[0])


def _contents(name: str, values: Iterator[list[Any]], mark: str) -> SheetCells:
    rows = ((line, row) for line, row in enumerate(values, 1) if row.count("") < len(row))
    frames, spans = [pl.DataFrame(schema={LINE: pl.Int64})], set()
    while batch := list(islice(rows, _ROWS_AT_ONCE)):
        lines, filled = zip(*batch, strict=True)
        cells = {}
        for at, column in enumerate(zip(*filled, strict=True)):
            texts = [_spelled(value, mark) or None for value in column]
            cells[str(at)] = pl.Series(texts, dtype=pl.String)
            if not _SPANS.isdisjoint(map(type, column)):
                spans.add(at)
        frame = pl.DataFrame({LINE: lines} | cells)
        frames.append(frame.filter(pl.any_horizontal(pl.exclude(LINE).is_not_null())))
    return SheetCells(name, pl.concat(frames, how="diagonal"), spans)


def _rows(cells: pl.DataFrame) -> list[Row]:
    return [Row(line, [cell or "" for cell in row]) for line, *row in cells.iter_rows()]


def _values(book: CalamineWorkbook, location: str, name: str) -> Iterator[list[Any]]:
    """A sheet's rows from A1, with the value of a merged cell in each row that it covers."""
    open_document = zipfile.is_zipfile(location) and "content.xml" in archived(location)
    sheet = book.get_sheet_by_name(name, load_merged_cells=not open_document)
    merged = _ods_ranges(location, name) if open_document else sheet.merged_cell_ranges
    coming, covering = sorted(merged, reverse=True), []
    margin = [""] * (sheet.start[1] if sheet.start else 0)
    for at, cells in enumerate(sheet.iter_rows()):
        row = [*margin, *cells]
        while coming and coming[-1][0][0] <= at:
            (_, left), (bottom, right) = coming.pop()
            if left < len(row):
                # Text across columns is a title or a note, which would look like a row of names.
                last = left if isinstance(row[left], str) else min(right, len(row) - 1)
                covering.append((bottom, left, [row[left]] * (last + 1 - left)))
        covering = [each for each in covering if each[0] >= at]
        for _, left, copies in covering:
            row[left : left + len(copies)] = copies
        yield row


def _ods_ranges(location: str, name: str) -> Iterator[Range]:
    """The merged ranges of an OpenDocument sheet, which the library does not give."""
    with zipfile.ZipFile(location) as archive:
        content = archive.read("content.xml")
    if b"-spanned" not in content:
        return

    def count(element: ElementTree.Element, what: str) -> int:
        return int(element.get(f"{_ODS}number-{what}", 1))

    tables = ElementTree.fromstring(content).iter(f"{_ODS}table")
    top = 0
    for row in next(each for each in tables if each.get(f"{_ODS}name") == name).iter(
        f"{_ODS}table-row"
    ):
        left = 0
        for cell in row:
            down, across = count(cell, "rows-spanned"), count(cell, "columns-spanned")
            if down * across > 1:
                yield (top, left), (top + down - 1, left + across - 1)
            left += count(cell, "columns-repeated")
        top += count(row, "rows-repeated")


def _spelled(value: Any, mark: str) -> str:
    """A cell as text: a number with every digit, and a time or a duration in days."""
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date.min, value) - datetime.datetime.min
    if isinstance(value, datetime.timedelta):
        value /= _DAY
    if isinstance(value, float):
        return repr(value).removesuffix(".0").replace(".", mark)
    return str(value).lower().removesuffix(" 00:00:00")

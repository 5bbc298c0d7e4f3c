"""Excel and OpenDocument workbooks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import fastexcel
import polars as pl

from betahat.data.formats.grid import LINE, Grid
from betahat.data.formats.layout import FOOT_ROWS, SAMPLE_ROWS, Row, find_foot, find_layout
from betahat.data.formats.options import Options
from betahat.data.formats.streams import reading, shown
from betahat.errors import BetahatError, suggestion
from betahat.wording import listing

_MOST_SUMMED = 2**18  # cells, up to which an unlabelled row of totals is looked for


class Sheet(Grid):
    """One sheet of a workbook, which is loaded whole."""

    unit = "row"

    def __init__(self, path: str, location: str, options: Options) -> None:
        with reading(path, fastexcel.FastExcelError), open(location, "rb") as file:
            book = fastexcel.read_excel(file.read())  # given a path, it trusts the extension
            name, cells = _choose(book, options, shown(path))
        first = _rows(cells.head(options.skip + (options.header or 0) + SAMPLE_ROWS))
        layout = find_layout(first, options, f"the sheet `{name}` of {shown(path)}", self.unit)
        body = cells.slice(layout.start - 1)
        body = body.filter(pl.any_horizontal(pl.exclude(LINE).is_not_null()))
        complete = body.height * body.width <= _MOST_SUMMED
        last = _rows(body if complete else body.tail(FOOT_ROWS + (options.footer or 0)))
        kept, asides = find_foot(last, layout, options, complete)
        body = body.head(body.height - len(last) + kept)
        super().__init__(path, options, layout, _rows(body.head(SAMPLE_ROWS)), sep=",")
        self._set_aside(asides)
        if options.sheet is None and len(book.sheet_names) > 1:
            others = listing(other for other in book.sheet_names if other != name)
            self.notes += (f"Read the sheet `{name}`. `sheet` chooses another: {others}.",)
        self._cells = body.select(LINE, *(pl.nth(i).alias(n) for n, i in layout.columns.items()))
        self.size = int(self._cells.estimated_size())

    def whole(self, columns: Sequence[str]) -> pl.DataFrame:
        def cells() -> pl.DataFrame:
            return self._cells.with_columns(self._narrowed(self._cells[name]) for name in columns)

        self._settle(columns, [cells()])
        return self._converted(cells(), columns)


def _choose(book: fastexcel.ExcelReader, options: Options, file: str) -> tuple[str, pl.DataFrame]:
    """The sheet asked for by its name or number, or else the first visible one with a table.

    A sheet of one row or one column, such as a cover, is taken only if there is no other.
    """
    names, sheet = book.sheet_names, options.sheet
    if sheet is not None:
        known = {str(number): name for number, name in enumerate(names, 1)}
        if isinstance(sheet, str):
            known |= {name.strip().casefold(): name for name in names}
        if (found := known.get(str(sheet).strip().casefold())) is None:
            raise BetahatError(
                f"There is no sheet `{sheet}` in {file}. {suggestion(str(sheet), names)}"
            )
        names = [found]
    chosen = None
    for name in names:
        text = book.load_sheet(name, header_row=None, skip_rows=0, dtypes="string")
        if text.width and (sheet is not None or text.visible == "visible"):
            cells = text.to_polars()
            full_rows = cells.select(pl.sum_horizontal(pl.all().is_not_null()) > 1).to_series()
            if full_rows.sum() > 1:
                chosen = name, cells
                break
            chosen = chosen or (name, cells)
    if chosen is None:
        raise BetahatError(f"There is no table in {file}: {listing(names)} is empty.")
    cells = _exactly(book, *chosen, options.decimal)
    return chosen[0], cells.with_columns(pl.int_range(1, pl.len() + 1).alias(LINE))


def _exactly(
    book: fastexcel.ExcelReader, name: str, cells: pl.DataFrame, decimal: str | None
) -> pl.DataFrame:
    """The sheet's cells as text, with its numbers in full and with the given decimal mark."""

    def load(dtype: Literal["float", "datetime"]) -> pl.DataFrame:
        return book.load_sheet(name, header_row=None, skip_rows=0, dtypes=dtype).to_polars()

    # Only a cell that is stored as a number, not as text, can be taken for a time.
    times = load("datetime") if decimal == "," else None
    columns = []
    for text, numbers in zip(cells, load("float"), strict=True):
        lost = text.cast(pl.Float64, strict=False) != numbers  # fastexcel rounds to 9 decimals
        text = text.zip_with(~lost.fill_null(False), numbers.cast(pl.String))
        if times is not None:
            stored = times[text.name].is_not_null() | (numbers.abs() >= 1000).fill_null(False)
            text = text.zip_with(~stored, text.str.replace(".", ",", literal=True))
        columns.append(text.str.strip_chars().str.replace("[ T]00:00:00$", "").replace("", None))
    return pl.DataFrame(columns)


def _rows(cells: pl.DataFrame) -> list[Row]:
    return [Row(line, [cell or "" for cell in row]) for *row, line in cells.iter_rows()]

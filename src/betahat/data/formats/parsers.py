"""Lines of delimited text as columns.

Polars parses the columns asked for, with types from a sample. A piece that it refuses is parsed
as text, and failing that by Python's `csv`, which copes with loose quotes and can name a bad line.
"""

from __future__ import annotations

import io
import re
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import NamedTuple

import polars as pl

from betahat.data.formats.dialect import not_text, split_rows
from betahat.data.formats.grid import LINE
from betahat.data.formats.layout import Layout, Row
from betahat.errors import BetahatError

# The columns to parse, each with its type.
Types = Mapping[str, type[pl.DataType]]

_ROWS_AT_ONCE = 2**14
_BEYOND = " beyond"  # a cell after the last column, which shows that a row's cells have slipped
_LAST = " last"


class Parser(NamedTuple):
    """Each result has the columns asked for and each row's `LINE`, and no empty rows.

    Attributes:
        file: The file, as errors name it.
        mark: The decimal mark.
        loose: Whether the cells are spaced in a way that Polars cannot read.
    """

    file: str
    layout: Layout
    sep: str
    mark: str
    loose: bool

    @classmethod
    def of(cls, file: str, layout: Layout, sep: str, mark: str, sample: str) -> Parser:
        # Polars takes neither runs of spaces as one separator nor a quote after a space.
        loose = re.search(r"(?m)^ | $|  |\t", sample) if sep == " " else f'{sep} "' in sample
        return cls(file, layout, sep, mark, bool(loose))

    def parse(self, chunk: bytes, types: Types, line: int) -> pl.DataFrame:
        """Rows that start at `line`. Where the `types` do not fit, the columns are text."""
        text = dict.fromkeys(types, pl.String)
        for attempt in () if self.loose else (text,) if types == text else (types, text):
            if (frame := self.by_polars(chunk, attempt, line)) is not None:
                return frame
        return self._by_python(chunk, text, line)

    def by_polars(
        self, source: str | bytes, types: Types, line: int, skip: int = 0
    ) -> pl.DataFrame | None:
        """Rows that start at `line`, after `skip` lines. None if Polars cannot parse them."""
        at = self.layout.columns
        numbers = {f"c{at[name]}": dtype for name, dtype in types.items() if dtype != pl.String}
        wanted = [pl.col(f"c{at[name]}").alias(name) for name in types]
        # A missing value in the last column may be a row that is short, which spaces make unsafe.
        last = [pl.col(f"c{self.layout.width - 1}").alias(_LAST)] if self.sep == " " else []
        try:
            frame = self._scan(source, skip, numbers).select(*wanted, *last, _BEYOND).collect()
            if frame[_BEYOND].null_count() < frame.height or (last and frame[_LAST].has_nulls()):
                return None
            frame = frame.with_row_index(LINE, line).drop(_BEYOND)
            if _may_have_empty_rows(frame, types):
                filled = pl.any_horizontal(pl.all().str.contains(r"\S").fill_null(False))
                frame = frame.filter(self._scan(source, skip, {}).select(filled).collect()[:, 0])
        except pl.exceptions.PolarsError:
            return None
        return frame

    def _scan(self, source: str | bytes, skip: int, numbers: Types) -> pl.LazyFrame:
        cells = {f"c{position}": pl.String for position in range(self.layout.width)}
        return pl.scan_csv(
            source,
            has_header=False,
            separator=self.sep,
            skip_lines=skip,
            schema={**cells, **numbers, _BEYOND: pl.String},
            null_values=dict.fromkeys(numbers, "NA") or None,
            decimal_comma=bool(numbers) and self.mark == ",",
            missing_columns="insert",
            raise_if_empty=False,
            glob=False,
        )

    def _by_python(self, chunk: bytes, text: Types, line: int) -> pl.DataFrame:
        lines = io.TextIOWrapper(io.BytesIO(chunk), "utf-8-sig")
        rows = (row for row in split_rows(lines, self.sep, line, self.file) if any(row.cells))
        schema, at = pl.Schema([(LINE, pl.Int64), *text.items()]), self.layout.columns
        frames = [pl.DataFrame(schema=schema)]
        try:
            while batch := [self._checked(row) for row in islice(rows, _ROWS_AT_ONCE)]:
                cells = {name: [row.at(at[name]) or None for row in batch] for name in text}
                frames.append(pl.DataFrame({LINE: [row.line for row in batch]} | cells, schema))
        except UnicodeError:
            raise not_text(self.file, "UTF-8") from None
        return pl.concat(frames)

    def _checked(self, row: Row) -> Row:
        width = self.layout.width
        if any(row.cells[width:]) or (self.sep == " " and len(row.cells) < width):
            raise BetahatError(
                f"In {self.file}, line {row.line} ({row.quoted}) has {len(row.cells)} cells, but "
                f"the header has {width}. Write NA for a missing value and quote a cell that "
                f"holds the separator, {self.sep!r}; or name another with `sep`."
            )
        return row


def _may_have_empty_rows(frame: pl.DataFrame, columns: Iterable[str]) -> bool:
    """Whether some row has nothing in these columns."""
    series = [frame[name] for name in columns]
    if any(each.dtype != pl.String and not each.has_nulls() for each in series):
        return False
    empty = pl.repeat(True, frame.height, eager=True)
    for each in series:
        blank = each.str.strip_chars().replace("", None) if each.dtype == pl.String else each
        empty &= blank.is_null()
    return empty.any()

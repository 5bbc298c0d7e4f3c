"""A document for Excel, whose numbers are real and unrounded, through XlsxWriter."""

from __future__ import annotations

import io
import math
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import xlsxwriter

from betahat.display.document import Document, spans
from betahat.display.table import DisplayTable, Entry
from betahat.errors import BetahatError
from betahat.wording import printable

MOST_ROWS, MOST_COLUMNS = 2**20, 2**14
_WIDEST, _LONGEST_LINE = 60, 110
_NUMBER = re.compile(r"(?P<whole>\d[\d,]*?\d|\d)(?!,?\d)(?P<decimals>\.\d+)?(?P<power>e[-+]?\d+)?")
_ILLEGAL_IN_NAME = str.maketrans(dict.fromkeys("[]:*?/\\'", " "))


def write(document: Document) -> bytes:
    return workbook({"Result": document})


def workbook(sheets: Mapping[str, Document]) -> bytes:
    """A sheet for each document, by name."""
    with xlsxwriter.Workbook(buffer := io.BytesIO(), {"in_memory": True}) as book:
        style = cache(lambda **look: book.add_format(look))
        for name, document in sheets.items():
            sheet = _Sheet(book.add_worksheet(name.translate(_ILLEGAL_IN_NAME)[:31]), style)
            for block in document.blocks:
                if isinstance(block, str):
                    sheet.lines(block.split("\n"))
                else:
                    sheet.table(block)
            sheet.lines(document.notes)
    return buffer.getvalue()


class _Sheet:
    """Text is always written as text, so that no label can become a formula or a link."""

    def __init__(self, sheet: Any, style: Any) -> None:
        self._sheet, self._style, self._row = sheet, style, 0
        self._widths: dict[int, int] = {}
        sheet.fit_to_pages(1, 0)

    def lines(self, lines: Sequence[str]) -> None:
        """A long line goes on in the next row, since a cell would run off the screen."""
        for line in lines:
            text = "".join(piece for piece, _ in spans(line))
            for part in textwrap.wrap(text, _LONGEST_LINE, break_long_words=False) or [""]:
                self._sheet.write_string(self._row, 0, part)
                self._row += 1
        self._row += 1

    def table(self, table: DisplayTable) -> None:
        """A cell with several numbers, such as an interval, takes a column for each."""
        rows = table.rows
        spread = [
            max(max(len(cell.numbers) for cell in column), 1) for column in zip(*rows, strict=True)
        ]
        if self._row + len(rows) > MOST_ROWS or sum(spread) > MOST_COLUMNS:
            raise BetahatError(
                f"A sheet holds {MOST_ROWS:,} rows and {MOST_COLUMNS:,} columns, and this table "
                "has more. Write it as .csv or .parquet."
            )
        for place, group in enumerate(table.groups):
            for number, entries in enumerate(group):
                look = {"bold": not place and bool(table.head), "top": int(not number)}
                look["bottom"], column = int(number == len(group) - 1), 0
                for entry, count, side in zip(entries, spread, table.alignments, strict=True):
                    aligned = look | {"align": "left" if side == "left" else "right"}
                    if count > 1 and entry.text and not entry.numbers:
                        self._across(column, count, entry, self._style(**look, align="center"))
                    else:
                        for at, (value, form, width) in enumerate(_parts(entry, count), column):
                            self._put(at, value, width, self._style(**aligned, num_format=form))
                    column += count
                self._row += 1
        self.lines(table.footnotes)

    def _across(self, column: int, count: int, entry: Entry, style: Any) -> None:
        """Words, such as a heading, over all the columns of an interval."""
        self._sheet.merge_range(self._row, column, self._row, column + count - 1, "", style)
        for place in range(count):
            text = "" if place else printable(entry.text)
            self._put(column + place, text, len(entry.text) // count, style)

    def _put(self, column: int, value: str | float, width: int, style: Any) -> None:
        if isinstance(value, str):
            self._sheet.write_string(self._row, column, value, style)
        else:
            self._sheet.write_number(self._row, column, value, style)
        if (width := min(width + 2, _WIDEST)) > self._widths.get(column, 0):
            self._widths[column] = width
            self._sheet.set_column(column, column, width)


def _parts(entry: Entry, count: int) -> Iterator[tuple[str | float, str, int]]:
    """Each of `count` cells: its value, a format that shows it as the text does, and its width."""
    spelled = list(_NUMBER.finditer(entry.text))
    for place in range(count):
        if not entry.numbers or place >= len(entry.numbers):
            text = "" if place else printable(entry.text)
            yield text, "General", len(text)
        elif not math.isfinite(value := entry.numbers[place]):
            yield "" if math.isnan(value) else f"{'-' * (value < 0)}inf", "General", 4
        elif isinstance(value, int) and abs(value) > 10**15:  # Excel would round a long ID
            yield str(value), "General", len(str(value))
        elif len(spelled) != len(entry.numbers) or entry.text.startswith("<"):
            yield value, "0.0E+00" if 0 < abs(value) < 1e-4 else "General", 10
        else:
            whole, decimals, power = spelled[place].group("whole", "decimals", "power")
            form = ("#,##0" if "," in whole else "0") + re.sub(r"\d", "0", decimals or "")
            form += "E+00" * bool(power)
            before, after = _around(entry, spelled, place)
            if before or after:
                lead, tail = (f'"{text}"' if text else "" for text in (before, after))
                form = f"{lead}{form}{tail};{lead}-{form}{tail}" if before else form + tail
            yield value, form, len(before + spelled[place][0] + after) + 2


def _around(entry: Entry, spelled: Sequence[re.Match[str]], place: int) -> tuple[str, str]:
    """The brackets, words and stars before and after a cell's number, without its sign."""
    start = spelled[place - 1].end() if place else 0
    before = entry.text[start : spelled[place].start()].strip(" ,-−")
    after = entry.text[spelled[place].end() :] if place == len(spelled) - 1 else ""
    before += " " * before[-1:].isalpha()
    return before.replace('"', ""), after.replace('"', "") + "*" * entry.stars * (not place)

"""Finding the table in a text file or a sheet: its header, and the rows that are not data."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import NamedTuple

from betahat.data.formats.cells import DASHES, GAPS
from betahat.data.formats.numerals import is_number
from betahat.data.formats.options import Options, spelled
from betahat.data.source import ROW_NAMES
from betahat.errors import BetahatError
from betahat.wording import counted

SAMPLE_ROWS = 500
FOOT_ROWS = 50
_TYPICAL_ROWS = 40

_TOTALS = re.compile(
    r"(?:(?:grand|sub|overall)[- ]?)?(?:totals?|totale|totaal|totalt|sum|summe|suma|gesamt|"
    r"insgesamt|итого|合计|合計)(?:$|[ :(].*)|(?:mean|average|median|std\.? ?dev\.?):?",
    re.IGNORECASE,
)
_SUBTOTAL = re.compile(r"(?:sub-?)?total\b", re.IGNORECASE)
_TRIMMINGS = {mark: re.compile(rf"[$€£¥%{other}'’\s]") for mark, other in (".,", ",.")}
_REMARK = re.compile(r"(?:sources?|notes?)\s*:|[#*†] |```|\(\d+ rows?\b", re.IGNORECASE)


class Row(NamedTuple):
    """A row's trimmed cells, and the line of the file or the row of the sheet where it starts."""

    line: int
    cells: Sequence[str]

    def at(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    @property
    def quoted(self) -> str:
        text = ", ".join(self.filled)
        return repr(text if len(text) <= 40 else text[:37] + "...")


class Aside(NamedTuple):
    """A note on rows left out, and whether they might be data."""

    note: str
    doubtful: bool = False


@dataclass(frozen=True)
class Layout:
    """Where the table is.

    Attributes:
        columns: The position of each named column.
        width: The cells in a row.
        start: The line at which the data begin.
        numeric: The positions of the columns that hold mostly numbers.
        repeated: Labels like "Average" that recur in the data, and so mark no totals row.
        asides: What was left out above the data.
    """

    columns: dict[str, int]
    width: int
    start: int
    numeric: tuple[int, ...]
    repeated: frozenset[str]
    asides: tuple[Aside, ...]


def find_layout(
    rows: Sequence[Row], options: Options, file: str, unit: str, spaced: bool = False
) -> Layout:
    """The layout of a table from its first rows. `spaced` rows have no empty cells."""
    rows = [row for row in rows if row.line > options.skip and any(row.cells)]
    if not rows:
        after = f" after the {counted(options.skip, unit)} skipped" if options.skip else ""
        raise BetahatError(f"There is no table in {file}: it is empty{after}.")
    at = _find_header(rows, options, file, unit, spaced)
    body = rows[at + 1 :]
    numeric = _numeric_columns(body)
    asides = []
    if at > 0 and options.header is None:
        note = f"The names are in {unit} {rows[at].line}; what is above it was left out."
        doubtful = any(sum(map(is_number, row.cells)) > 1 for row in rows[:at])
        asides.append(Aside(note, doubtful))
    header = list(rows[at].cells) if at >= 0 else []
    if header and _has_row_names(header, body):
        header.insert(0, "")
    units = options.units
    if units is None:
        most = min(2, len(body) - 1) if header else 0
        units = next((i for i in range(most) if not _is_units(body[i], numeric)), max(most, 0))
        for row in body[:units]:
            note = f"{unit.title()} {row.line} ({row.quoted}) was left out as a row of units."
            labelled = any(cell for i, cell in enumerate(row.cells) if i not in numeric)
            asides.append(Aside(f"{note} To keep it, give {spelled('units', 0)}.", labelled))
    body = body[units:]
    width = len(header) or max((len(row.cells) for row in body), default=0)
    columns, renamed = _name_columns(header, width, body)
    labels = Counter(row.at(at) for at in set(range(width)).difference(numeric) for row in body)
    repeated = frozenset(text for text, n in labels.items() if n > 1 and _TOTALS.fullmatch(text))
    start = body[0].line if body else rows[-1].line + 1
    return Layout(columns, width, start, numeric, repeated, (*asides, *renamed))


def _find_header(rows: list[Row], options: Options, file: str, unit: str, spaced: bool) -> int:
    """The place in `rows` of the first with the usual number of filled cells, or -1 for none."""
    if options.header == 0:
        return -1
    if options.header:
        line = options.skip + options.header
        if (at := next((i for i, row in enumerate(rows) if row.line == line), None)) is None:
            raise BetahatError(f"There are no names in {unit} {line} of {file}. Check `header`.")
        return at
    counts = Counter(len(row.filled) for row in rows)
    # Weighting by the cells keeps a long preamble from outvoting a short table.
    usual = max(counts, key=lambda count: counts[count] * count)
    fits = (
        i
        for i, row in enumerate(rows)
        if (len(row.cells) == usual if spaced else len(row.filled) >= usual)
        and not (_REMARK.match(" ".join(row.cells)) and _all_words(rows[i + 1 : i + 2]))
    )
    at = next(fits, 0)
    numeric = _numeric_columns(rows[at + 1 :])
    numbers = [cell for column in numeric if is_number(cell := rows[at].at(column))]
    if 2 * len(numbers) <= len(numeric):
        return at
    years = all(re.fullmatch(r"(1[89]|20)\d\d", cell) for cell in numbers)
    if years and len(numbers) > 1:
        return at
    # That row is data, so the header lacks a name or two, as it does above R's row names.
    for above in reversed(range(at)):
        if _all_words([rows[above]]) and 2 * len(rows[above].filled) >= usual:
            return above
    if len(rows[at].filled) > len(numbers) and years:
        return at
    raise BetahatError(
        f"The table in {file} has no row of names: {unit} {rows[at].line} is {rows[at].quoted}. "
        "Give header=False (--no-header) to call the columns V1, V2 and so on, or "
        f"{spelled('header', rows[at].line - options.skip)} if those are the names."
    )


def _all_words(rows: Sequence[Row]) -> bool:
    return not any(is_number(cell) for row in rows for cell in row.cells)


def _numeric_columns(body: Sequence[Row]) -> tuple[int, ...]:
    def mostly_numbers(column: int) -> bool:
        filled = (cell for row in body if (cell := row.at(column)) not in GAPS)
        cells = list(islice(filled, 9))
        return 2 * sum(map(is_number, cells)) > len(cells)

    width = max((len(row.cells) for row in body[:_TYPICAL_ROWS]), default=0)
    return tuple(filter(mostly_numbers, range(width)))


def _has_row_names(header: Sequence[str], body: Sequence[Row]) -> bool:
    """Whether each row has a distinct first cell and one more than the header, as R writes it."""
    rows = body[:_TYPICAL_ROWS]
    longer = all(len(row.cells) == len(header) + 1 for row in rows)
    distinct = len({row.at(0) for row in rows}) == len(rows)
    # One name above cells like 1,5 is a column with decimal commas, which `sep` must settle.
    if len(header) == 1 and all(cell.isdigit() for row in rows for cell in row.cells[1:]):
        return False
    return longer and distinct and any(row.cells[-1] for row in rows)


def _is_units(row: Row, numeric: Sequence[int]) -> bool:
    cells = [row.at(column) for column in numeric]
    if any(is_number(cell) or cell[:1].isdigit() for cell in cells):
        return False
    if DASHES.issuperset(row.filled):
        return True
    # One word in an otherwise ordinary row is a stray word, and an error if its column is used.
    words = [cell for cell in cells if cell not in GAPS]
    alone = len(row.filled) == sum(map(bool, cells))
    return len(words) > 1 or (len(words) == 1 and (alone or words[0][0] in "([$€£%"))


def _name_columns(
    header: Sequence[str], width: int, body: Sequence[Row]
) -> tuple[dict[str, int], list[Aside]]:
    columns: dict[str, int] = {}
    asides, taken = [], set(header)
    for at in range(width):
        name = " ".join(header[at].split()) if header else ""
        if not name:
            if not any(row.at(at) for row in body):
                continue
            name = ROW_NAMES if header and not columns else f"V{at + 1}"
        if name in columns:
            others = (f"{name}_{count}" for count in range(2, 2 * width + 2))
            other = next(each for each in others if each not in columns and each not in taken)
            asides.append(Aside(f"Column {at + 1} is also called `{name}`; it is now `{other}`."))
            name = other
        columns[name] = at
    return columns, asides


def find_foot(
    rows: Sequence[Row], layout: Layout, options: Options, complete: bool
) -> tuple[int, list[Aside]]:
    """How many of the last rows are data, and notes on the rest.

    `complete` says that `rows` are all the rows, so that their sums are known.
    """
    filled = [at for at, row in enumerate(rows) if any(row.cells)]
    if options.footer is not None:
        kept = filled[: max(len(filled) - options.footer, 0)]
        return (kept[-1] + 1 if kept else 0), []
    asides: list[Aside] = []
    while len(filled) > 1:
        row = rows[filled[-1]]
        summed = complete and _is_sum(row, rows[: filled[-1]], layout)
        if summed or _is_labelled_total(row, layout):
            what, doubtful = "a row of totals", not summed
        elif _is_footnote(row, layout):
            # What follows a line such as "Notes:" is surely no more data than that line is.
            above = (rows[at] for at in reversed(filled[-FOOT_ROWS:]))
            remarks = takewhile(lambda each: _is_footnote(each, layout), above)
            what = "a footnote"
            doubtful = not any(_REMARK.match(" ".join(each.filled)) for each in remarks)
        else:
            break
        note = f"{row.quoted}, at the foot of the table, was left out as {what}."
        remedy = f" To keep it, give {spelled('footer', len(asides))}." if doubtful else ""
        asides.append(Aside(note + remedy, doubtful))
        filled.pop()
    for row in (rows[at] for at in filled if complete):
        if any(map(_SUBTOTAL.match, row.cells[:3])):
            note = f"The row {row.quoted} may hold totals, but is read as data."
            asides.append(Aside(f"{note} If it does, remove such rows or use `subset`.", True))
            break
    return (filled[-1] + 1 if filled else 0), asides[::-1]


def _is_labelled_total(row: Row, layout: Layout) -> bool:
    label = next((cell for cell in row.filled if not is_number(cell) and cell not in GAPS), "")
    return bool(layout.numeric and _TOTALS.fullmatch(label)) and label not in layout.repeated


def _is_sum(row: Row, above: Sequence[Row], layout: Layout) -> bool:
    """Whether the row's numbers are the sums of their columns, whatever its label."""
    matches = 0
    for column in layout.numeric if len(above) > 3 else ():
        readings = ([_value(each.at(column), mark) for each in (row, *above)] for mark in ".,")
        if not (_value(row.at(column), ".") or _value(row.at(column), ",")):
            continue
        sums = (v[1:] for v in readings if v[0] and math.isclose(v[0], sum(v[1:]), rel_tol=1e-6))
        if (values := next(sums, None)) is None:
            return False
        matches += sum(map(bool, values)) > 3
    # One column may match by chance, so it needs a label to confirm it.
    return matches > 1 or (matches == 1 and _is_labelled_total(row, layout))


def _value(cell: str, mark: str) -> float:
    """The cell's number under this decimal mark, less currency and grouping. Otherwise zero."""
    try:
        value = float(_TRIMMINGS[mark].sub("", cell).replace(",", "."))
    except ValueError:
        return 0.0
    return value if math.isfinite(value) else 0.0


def _is_footnote(row: Row, layout: Layout) -> bool:
    first, *others = row.filled
    full = len(row.filled) >= len(layout.columns)
    numbers = sum(is_number(row.at(column)) for column in layout.numeric)
    if _REMARK.match(" ".join(row.filled)):
        return not full or 2 * numbers < len(layout.numeric)
    unclosed = any("\n" in cell for cell in row.cells)  # a stray quote swallows the rows below
    if numbers or full or unclosed or not GAPS.isdisjoint(row.filled):
        return False
    return len(first.split()) > 2 or (not others and row.cells.index(first) in layout.numeric)

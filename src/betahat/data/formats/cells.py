"""From a column of cells to numbers, dates, booleans or labels.

A `Survey` lists the shapes that a column's cells take, and adds over the pieces of a file.
`decide` turns it into a `Rule`, which converts any piece. So a column is read in the same way
whole and in pieces.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import polars as pl

from betahat.data.formats.dates import ORDERS, date_format, parse_dates
from betahat.data.formats.numerals import Notation, Numeral, numeral, respell
from betahat.data.formats.options import Options, spelled
from betahat.errors import BetahatError

_ERROR_CELLS = ["#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!"]
MISSING = frozenset(
    ["", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "<NA>", "\\N", ".", *_ERROR_CELLS]
)
DASHES = frozenset(["-", "--", "–", "—"])
# These can be labels, so they are missing only among numbers, dates and booleans.
GAPS = MISSING | DASHES | {"?", "..", "na", "n.a.", "N.A.", "null", "NaT", "missing", "Missing"}
BOOLEANS = frozenset(["true", "false"])

_REGIONS = {"EU", "EMEA", "APAC", "LATAM"}  # beside these, NA is North America
_SERIAL_DAYS = range(25_569, 55_000)  # 1970 to 2050, as a spreadsheet numbers them
_DATE_NAME = r"(?i)(?<![a-z])(date|day|datum|fecha)(?![a-z])"
_MOST_DOSES = 12  # so few values like "5 mg" are labels
_EXACT_FLOATS, _EXACT_INTEGERS = 2**53, 2**63 - 2**10


class Cell(NamedTuple):
    line: int
    text: str


class Shape(NamedTuple):
    """The cells that differ only in their digits: the first, how many, and how many distinct."""

    first: Cell
    cells: int
    distinct: int = 1


@dataclass
class Survey:
    """What a column's filled cells look like.

    Attributes:
        mark: The decimal mark of any cells that arrive already parsed.
        shapes: By the cell with its digits masked, and whether its first digit is zero.
        misfits: For each order of day and month, the first cell that is no date in it.
        largest: The size of the largest integer, where it is long enough to matter.
        gaps: Whether any cell is missing.
    """

    mark: str = "."
    shapes: dict[tuple[str, bool], Shape] = field(default_factory=dict)
    misfits: dict[str, Cell] = field(default_factory=dict)
    largest: int = 0
    gaps: bool = False

    def add(self, column: pl.Series, lines: pl.Series, options: Options) -> None:
        """Take in the next piece of the column, as text or already parsed as plain numbers."""
        if column.dtype == pl.String:
            column = _blanked(column, frozenset(options.missing))
        self.gaps |= column.has_nulls()
        if column.dtype == pl.String:
            self._add_text(column, lines)
            self.gaps |= any(shape.first.text in GAPS for shape in self.shapes.values())
            return
        if count := len(column) - column.null_count():
            like = "1" if column.dtype.is_integer() else f"1{self.mark}5"
            self._count((like, False), Shape(Cell(0, like), count))
            if column.dtype.is_integer():
                self._measure(column.min(), column.max())

    def _add_text(self, cells: pl.Series, lines: pl.Series) -> None:
        frame, text = pl.DataFrame({"line": lines, "text": cells}).drop_nulls(), pl.col("text")
        masked = text.str.replace_many(list("023456789"), ["1"] * 9).alias("masked")
        groups = frame.group_by(masked, zero=text.str.contains("^[^0-9]*0"), maintain_order=True)
        found = groups.agg(pl.col("line", "text").first(), pl.len(), distinct=text.n_unique())
        for mask, zero, line, first, count, distinct in found.iter_rows():
            self._count((mask, zero), Shape(Cell(line, first), count, distinct))
        if any(re.fullmatch(r"[-+]?1{16,}", mask) for mask in found["masked"]):
            long = frame.filter(text.str.contains(r"^[-+]?[0-9]{16,400}$"))["text"]
            self._measure(*long.gather(long.cast(pl.Float64).abs().arg_sort().tail(1)))
        formats = self.date_formats()
        for order in ORDERS if formats else ():
            unread = parse_dates(frame["text"], formats, order).is_null()
            if (rest := frame.filter(unread, ~text.is_in(GAPS))).height:
                self.misfits.setdefault(order, Cell(*rest.row(0)))

    def _count(self, key: tuple[str, bool], shape: Shape) -> None:
        if old := self.shapes.get(key):
            shape = Shape(old.first, old.cells + shape.cells, max(old.distinct, shape.distinct))
        self.shapes[key] = shape

    def _measure(self, *integers: Any) -> None:
        self.largest = max([self.largest, *(abs(int(integer)) for integer in integers)])

    def date_formats(self) -> tuple[str, ...]:
        formats = (date_format(shape.first.text) for shape in self.shapes.values())
        return tuple(sorted(set(filter(None, formats))))


@dataclass(frozen=True)
class Rule:
    """How to convert a column. "mixed" is text whose numbers are respelled: it has stray words."""

    kind: Literal["integer", "number", "mixed", "date", "boolean", "text"]
    missing: frozenset[str] = GAPS
    mark: str = "."
    affix: str = ""
    formats: tuple[str, ...] = ()
    order: str = "dmy"
    notes: tuple[str, ...] = ()

    @property
    def numeric(self) -> bool:
        return self.kind in ("integer", "number")

    def convert(self, column: pl.Series, options: Options) -> pl.Series:
        if column.dtype == pl.String:
            column = self._parse(_blanked(column, self.missing.union(options.missing)))
        if not self.numeric:
            return column
        column = column.cast(pl.Int64 if self.kind == "integer" else pl.Float64)
        if self.kind == "number" and math.isnan(column.sum()):
            column = column.fill_nan(None)
        return options.without_codes(column)

    def _parse(self, cells: pl.Series) -> pl.Series:
        match self.kind:
            case "number":
                return respell(cells, self.mark, self.affix)
            case "mixed":
                return respell(cells, self.mark, self.affix).fill_null(cells)
            case "date":
                return parse_dates(cells, self.formats, self.order)
            case "boolean":
                return cells.str.to_lowercase() == "true"
        return cells


def _blanked(column: pl.Series, missing: frozenset[str]) -> pl.Series:
    text = pl.first().str.strip_chars_end("\0").str.strip_chars()  # some exports pad with NUL
    return column.to_frame().select(pl.when(~text.is_in(["", *missing])).then(text)).to_series()


def text_rule(name: str, labels: set[str], options: Options) -> Rule:
    """The rule for a column of labels, of which these are some."""
    notes: tuple[str, ...] = ()
    regions = not labels.isdisjoint(_REGIONS)
    if "NA" in labels and "NA" not in options.missing:
        if regions:
            remedy = f"If it means missing, give {spelled('missing', 'NA')}."
            notes = (f"In `{name}`, NA is read as a region. {remedy}",)
        elif all(re.fullmatch("[A-Z]{2}", label) for label in labels - MISSING):
            remedy = f"If it is a code like the others, give {spelled('text', name)}."
            notes = (f"In `{name}`, NA is read as missing. {remedy}",)
    return Rule("text", MISSING - {"NA"} if regions else MISSING, notes=notes)


class Place(NamedTuple):
    """A column, as errors name it. `unit` is "line" or "row"."""

    file: str
    name: str
    unit: str

    def error(self, cell: Cell, fault: str, remedy: str) -> BetahatError:
        return BetahatError(
            f"In {self.file}, `{self.name}` has {cell.text!r} in {self.unit} {cell.line}, {fault}. "
            f"{remedy} To keep the column as labels, give {spelled('text', self.name)}."
        )


def decide(survey: Survey, place: Place, notation: Notation, options: Options) -> Rule:
    """A column holds what most of its cells hold. Where that has two readings, it is an error."""
    shapes = [shape for shape in survey.shapes.values() if shape.first.text not in GAPS]
    if not shapes:
        return Rule("number")
    if all(shape.first.text.lower() in BOOLEANS for shape in shapes):
        return Rule("boolean")
    half = sum(shape.cells for shape in shapes) / 2
    if sum(shape.cells for shape in shapes if date_format(shape.first.text)) > half:
        return _date_rule(survey, shapes, place, options)
    numerals = {shape: found for shape in shapes if (found := numeral(shape.first.text))}
    affixes: Counter[str] = Counter()
    for shape, found in numerals.items():
        affixes[found.affix] += shape.cells
    measured = [shape for shape, found in numerals.items() if found.has_unit]
    if sum(shape.distinct for shape in measured) <= _MOST_DOSES or not any(
        affix and count > half for affix, count in affixes.items()
    ):
        numerals = {shape: found for shape, found in numerals.items() if not found.has_unit}
    if sum(shape.cells for shape in numerals) <= half:
        return text_rule(place.name, {s.first.text for s in survey.shapes.values()}, options)
    if all(found.whole for found in numerals.values()) and len(numerals) == len(shapes):
        return _integer_rule(survey, place.name)
    return _number_rule(numerals, len(numerals) < len(shapes), place, notation)


def _integer_rule(survey: Survey, name: str) -> Rule:
    firsts = (shape.first.text for shape in survey.shapes.values())
    code = next((text for text in firsts if re.match("0[0-9]", text)), None)
    # A model holds integers with gaps as floats, in which long codes would run together.
    if survey.largest >= (_EXACT_FLOATS if survey.gaps else _EXACT_INTEGERS):
        code = str(survey.largest)
    if code is None:
        if survey.largest in _SERIAL_DAYS and re.search(_DATE_NAME, name):
            note = f"If `{name}` holds a spreadsheet's dates, it counts days from 1899, not 1970."
            return Rule("integer", notes=(note,))
        return Rule("integer")
    note = f"`{name}` holds codes such as {code}, so it is read as labels, except in arithmetic."
    return Rule("text", notes=(note,))


def _number_rule(
    numerals: dict[Shape, Numeral], strays: bool, place: Place, notation: Notation
) -> Rule:
    shown = (notation.shown_by(shape.first.text) for shape in numerals)
    mark = notation.mark or next(filter(None, shown), None)
    affix = next((found.affix for found in numerals.values() if found.affix), "")
    either = f"Give {spelled('decimal', '.')} or {spelled('decimal', ',')}."
    for shape, found in numerals.items():
        if mark is None and found.doubtful:
            raise place.error(shape.first, "whose mark may be for decimals or thousands", either)
        if mark and mark not in found.marks:
            fault = f"but other numbers have the decimal mark {mark!r}"
            remedy = f"Write them alike, or give {spelled('decimal', found.marks)}."
            raise place.error(shape.first, fault, remedy)
        # A bare number among amounts of money is money, but among percentages 5 may be 5% or 500%.
        if found.affix != affix and (found.affix or (affix == "%" and not _all_zero(shape))):
            raise place.error(shape.first, f"but other cells are in {affix}", "Use one unit.")
    notes = []
    if affix == "%":
        notes.append(f"`{place.name}` holds percentages, which are read as fractions: 5% is 0.05.")
    elif any(found.has_unit for found in numerals.values()):
        notes.append(f"`{place.name}` is read as numbers, in {affix}.")
    if mark == "," and notation.mark is None:
        notes.append(f"`{place.name}` is read as numbers with a decimal comma.")
    return Rule("mixed" if strays else "number", GAPS, mark or ".", affix, notes=tuple(notes))


def _all_zero(shape: Shape) -> bool:
    return shape.distinct == 1 and not shape.first.text.strip("0.,")


def _date_rule(survey: Survey, shapes: list[Shape], place: Place, options: Options) -> Rule:
    formats = survey.date_formats()
    allowed = [options.dates] if options.dates else list(ORDERS)
    orders = [order for order in allowed if order not in survey.misfits]
    words = [shape.first for shape in shapes if not date_format(shape.first.text)]
    if words or not orders:
        cell = words[0] if words else max(survey.misfits[order] for order in allowed)
        remedy = "Correct that cell, or leave it empty if it is missing."
        raise place.error(cell, "which is not a date like the others", remedy)
    if len(orders) > 1 and any("{a}" in form for form in formats):
        cell = next(s.first for s in shapes if "{a}" in (date_format(s.first.text) or ""))
        remedy = f"Give {spelled('dates', 'dmy')} or {spelled('dates', 'mdy')}."
        raise place.error(cell, "and no date shows whether the day or the month is first", remedy)
    short = any("%y" in form for form in formats)
    notes = (f"The two-digit years of `{place.name}` are read as 1970 to 2069.",) if short else ()
    return Rule("date", formats=formats, order=orders[0], notes=notes)

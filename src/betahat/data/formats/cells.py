"""From a column of cells to numbers, dates, booleans or labels.

A `CellSurvey` lists the shapes that a column's cells take, over all the pieces of a file. `decide`
turns the surveys of a table's files into a `Rule` for each, which converts any piece. So a column
is read in the same way whole, in pieces and in several files.
"""

from __future__ import annotations

import datetime
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import product
from typing import Literal, NamedTuple

import polars as pl

from betahat.data.formats.apostrophes import without_apostrophes
from betahat.data.formats.dates import DASHED, MONTH, ORDERS, date_format, parse_dates
from betahat.data.formats.numerals import Notation, Numeral, is_number, mark_shown, numeral, respell
from betahat.data.formats.options import Options
from betahat.errors import BetahatError
from betahat.notes import Note, option

_ERROR_CELLS = ["#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!"]
_ERROR_CELLS += ["#CALC!", "#FIELD!", "#BLOCKED!", "#CONNECT!", "#BUSY!", "#UNKNOWN!", "#PYTHON!"]
MISSING = frozenset(
    ["", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "<NA>", "\\N", ".", *_ERROR_CELLS]
)
DASHES = frozenset(["-", "--", "–", "—"])
# These can be labels, so they are missing only among numbers, dates and booleans.
GAPS = MISSING | DASHES | {"?", "..", "na", "n.a.", "N.A.", "null", "NaT", "missing", "Missing"}
GAPS |= set(map("".join, product(["", *"+-"], "nN", "aA", "nN")))  # all that Polars takes for NaN
BOOLEANS = frozenset(["true", "false"])

_REGIONS = {"EU", "EMEA", "APAC", "LATAM"}  # beside these, NA is North America
_SERIAL_DAYS = range(25_569, 55_000)  # 1970 to 2050, as a spreadsheet numbers them
_DATE_NAME = r"(?i)(?<![a-z])(date|day|datum|fecha)(?![a-z])"
_BIRTH_NAME = r"(?i)birth|geburt|naissance|nacimiento|(?<![a-z])(dob|born)(?![a-z])"
_LONGEST_GAP = 30  # years
_MOST_DOSES = 12  # so few values like "5 mg" are labels
_MOST_LABELS = 10**6
_EXACT_FLOATS, _EXACT_INTEGERS = 2**53, 2**63 - 2**10
# Only cells like these can be numbers or dates, or bear on what NA means. The rest are words.
_TELLING = (
    rf"^(?:\PL|[eETZ]|[AP]M|UTC|{MONTH}|[A-Z]{{1,2}}\$|USD|EUR|GBP|CHF|JPY|CAD|AUD)*\d"
    rf"(?:\PL|[eETZ]|[AP]M|UTC|{MONTH})*(?:\pL{{1,8}}(?:/\pL{{1,4}})?)?$"
    r"|^(?:[A-Z]{2}|(?i:true|false|[-+]?inf|[-+]?infinity))$"
    rf"|^(?:{'|'.join(map(pl.escape_regex, sorted(GAPS | _REGIONS)))})$"
)


class Cell(NamedTuple):
    """A cell, and where it is: a line of a text file or a row of a sheet."""

    text: str
    line: int
    unit: str
    file: str

    def error(self, name: str, fault: str, remedy: str) -> BetahatError:
        return BetahatError(
            f"In {self.file}, `{name}` has {self.text!r} in {self.unit} {self.line}, {fault}. "
            + remedy
            + " To keep the column as labels, give "
            + option("text", name)
            + "."
        )


class Shape(NamedTuple):
    """The cells that differ only in their digits: the first, how many, and a few distinct ones."""

    first: Cell
    cells: int
    some: frozenset[str]


@dataclass
class CellSurvey:
    """What a column's filled cells look like in one file.

    Attributes:
        shapes: By the cell with its digits masked, and whether its first digit is zero.
        misfits: For each order of day and month, the first cell that is no date in it.
        short_years: The first date with each two-digit year, taken to be from 1970 to 2069.
        largest: The size of the largest integer, where it is long enough to matter.
        gaps: Whether any cell is missing.
        parsed: Whether any piece came as numbers, and so without its spelling.
        only_words: Whether every cell is a word that is read just as it is written.
    """

    file: str
    unit: str
    shapes: dict[tuple[str, bool], Shape] = field(default_factory=dict)
    misfits: dict[str, Cell] = field(default_factory=dict)
    short_years: dict[int, Cell] = field(default_factory=dict)
    largest: int = 0
    gaps: bool = False
    parsed: bool = False
    only_words: bool = True

    @property
    def mark(self) -> str | None:
        """The decimal mark that the column shows first."""
        return next(filter(None, (mark_shown(s.first.text) for s in self.shapes.values())), None)

    @property
    def lacks_mark(self) -> bool:
        """Whether the column has numbers like 1,234, and only other columns can show their mark."""
        numerals = (numeral(shape.first.text) for shape in self.shapes.values())
        return not self.mark and any(found and found.doubtful for found in numerals)

    def add_numbers(self, numbers: pl.Series, example: str, line: int) -> None:
        """Take in a piece of plain numbers, of which `example` is the largest or shows the mark."""
        self.gaps, self.parsed, self.only_words = self.gaps | numbers.has_nulls(), True, False
        if numbers.dtype.is_integer():
            self.largest = max(self.largest, abs(int(example)))
        key = (f"plain {mark_shown(example)}", example == "0")
        self._count(key, example, line, numbers.count(), [example])

    def add_text(self, cells: pl.Series, lines: pl.Series, options: Options) -> None:
        """Take in a piece as it is written."""
        missing = frozenset(options.missing)
        if self.only_words and not cells.str.contains(f"^'|{_untidy(missing)}|{_TELLING}").any():
            telling = pl.repeat(False, len(cells), eager=True)
        else:
            self.only_words, cells = False, _blanked(cells, missing)
            telling = cells.str.contains(_TELLING)
        text, frame = pl.col("text"), pl.DataFrame({"text": cells, "line": lines})
        words = ~telling & cells.is_not_null()
        if count := words.sum():
            word, line = frame.row(words.arg_max() or 0)
            self._count(("", False), word, line, int(count), ())
        if not telling.any():
            self.gaps |= cells.has_nulls()
            return
        distinct = frame.filter(telling).group_by(text, maintain_order=True)
        frame = distinct.agg(pl.col("line").first(), pl.len())
        self.gaps |= cells.has_nulls() or frame["text"].is_in(GAPS).any()
        mask = text.str.replace_many(list("023456789"), ["1"] * 9)
        groups = frame.group_by(mask=mask, zero=text.str.contains("^[^0-9]*0"), maintain_order=True)
        found = groups.agg(
            pl.col("text", "line").first(), pl.col("len").sum(), some=text.head(_MOST_DOSES + 1)
        )
        for key, starts_with_zero, *shape in found.iter_rows():
            self._count((key, starts_with_zero), *shape)
        if any(re.fullmatch(r"[-+]?1{16,}", key) for key in found["mask"]):
            long = frame.filter(text.str.contains(r"^[-+]?[0-9]{16,400}$"))["text"]
            self.largest = max(self.largest, abs(int(long[long.cast(float).abs().arg_max() or 0])))
        if formats := _date_formats(list(self.shapes.values())):
            self._add_dates(frame.filter(~text.is_in(GAPS)).select("text", "line"), formats)

    def _add_dates(self, frame: pl.DataFrame, formats: Sequence[str]) -> None:
        short = [form for form in formats if "%y" in form]
        for order in ORDERS:
            if (rest := frame.filter(parse_dates(frame["text"], formats, order).is_null())).height:
                self.misfits.setdefault(order, self._cell(*rest.row(0)))
            if short:
                dated = frame.with_columns(year=parse_dates(frame["text"], short, order).dt.year())
                for text, line, year in dated.drop_nulls().unique("year", keep="first").iter_rows():
                    self.short_years.setdefault(year, self._cell(text, line))

    def refuse_strays(self, name: str) -> None:
        shapes = [shape for shape in self.shapes.values() if shape.first.text not in GAPS]
        decimals = sum(shape.cells for shape in shapes if mark_shown(shape.first.text))
        stray = next((shape.first for shape in shapes if not is_number(shape.first.text)), None)
        if stray and decimals > _MOST_LABELS:
            remedy = "Correct that cell, or leave it empty if it is missing."
            raise stray.error(name, "which is not a number like the others", remedy)

    def _cell(self, text: str, line: int) -> Cell:
        return Cell(text, line, self.unit, self.file)

    def _count(
        self, key: tuple[str, bool], text: str, line: int, cells: int, some: Sequence[str]
    ) -> None:
        old = self.shapes.get(key, Shape(self._cell(text, line), 0, frozenset()))
        known = old.some if len(old.some) > _MOST_DOSES else old.some.union(some)
        self.shapes[key] = Shape(old.first, old.cells + cells, known)


def _date_formats(shapes: Sequence[Shape]) -> tuple[str, ...]:
    return tuple(sorted(set(filter(None, (date_format(shape.first.text) for shape in shapes)))))


@dataclass(frozen=True)
class Rule:
    """How to convert a column. "mixed" is text whose numbers are respelled: it has stray words.

    A `verbatim` column needs no converting.
    """

    kind: Literal["integer", "number", "mixed", "date", "boolean", "text"]
    missing: frozenset[str] = GAPS
    mark: str = "."
    affix: str = ""
    formats: tuple[str, ...] = ()
    order: str = "dmy"
    notes: tuple[str, ...] = ()
    verbatim: bool = False

    @property
    def numeric(self) -> bool:
        return self.kind in ("integer", "number")

    def convert(self, column: pl.Series, options: Options) -> pl.Series:
        if column.dtype == pl.String and not self.verbatim:
            column = self._parse(_blanked(column, self.missing.union(options.missing)), options)
        if not self.numeric:
            return column
        if column.dtype != (dtype := pl.Int64 if self.kind == "integer" else pl.Float64):
            column = column.cast(dtype)
        if self.kind == "number" and math.isnan(column.sum()):
            column = column.fill_nan(None)
        return options.without_codes(column)

    def _parse(self, cells: pl.Series, options: Options) -> pl.Series:
        match self.kind:
            case "number":
                return respell(cells, self.mark, self.affix)
            case "mixed":
                return respell(cells, self.mark, self.affix).fill_null(cells)
            case "date":
                return parse_dates(cells, self.formats, self.order, options.century)
            case "boolean":
                return cells.str.to_lowercase() == "true"
        return without_apostrophes(cells)


def _blanked(column: pl.Series, missing: frozenset[str]) -> pl.Series:
    """The cells trimmed, and null if they are blank or `missing`."""
    if not column.str.contains(_untidy(missing)).any():
        return column
    text = column.str.strip_chars_end("\0").str.strip_chars()  # some exports pad with NUL
    return text.set(text.is_in(["", *missing]), None)


@cache
def _untidy(missing: frozenset[str]) -> str:
    """A pattern for the cells that `_blanked` changes. Looking is faster than trimming."""
    return rf"^(?:\s|(?:{'|'.join(map(pl.escape_regex, missing))})?$|(?s:.*)[\s\x00]$)"


def _text_rule(name: str, labels: set[str], options: Options) -> Rule:
    """The rule for a column of labels, of which these are some."""
    notes: tuple[str, ...] = ()
    regions = not labels.isdisjoint(_REGIONS)
    if "NA" in labels and "NA" not in options.missing:
        if regions:
            remedy = "If it means missing, give " + option("missing", "NA") + "."
            notes = (Note("reading", f"In `{name}`, NA is read as a region.", remedy),)
        elif all(re.fullmatch("[A-Z]{2}", label) for label in labels - MISSING):
            remedy = "If it is a code like the others, give " + option("text", name) + "."
            notes = (Note("reading", f"In `{name}`, NA is read as missing.", remedy),)
    return Rule("text", MISSING - {"NA"} if regions else MISSING, notes=notes)


def decide(
    name: str, surveys: Sequence[CellSurvey], notations: Sequence[Notation], options: Options
) -> list[Rule]:
    """A column holds what most of its cells hold. Where that has two readings, it is an error.

    There is a rule for each file. They differ at most in the decimal mark.
    """
    every = [shape for survey in surveys for shape in survey.shapes.values()]
    shapes = [shape for shape in every if shape.first.text not in GAPS]
    half, numerals = sum(shape.cells for shape in shapes) / 2, _numerals(shapes)
    if not shapes:
        rule = Rule("number")
    elif all(survey.only_words for survey in surveys):
        rule = Rule("text", verbatim=True)
    elif all(shape.first.text.lower() in BOOLEANS for shape in shapes):
        rule = Rule("boolean")
    elif sum(shape.cells for shape in shapes if date_format(shape.first.text)) > half:
        rule = _date_rule(name, surveys, shapes, options)
    elif sum(shape.cells for shape in numerals) <= half:
        rule = _text_rule(name, {shape.first.text for shape in every}, options)
    elif all(found.whole for found in numerals.values()) and len(numerals) == len(shapes):
        rule = _integer_rule(name, surveys, shapes)
    else:
        rule = _number_rule(name, numerals, strays=len(numerals) < len(shapes))
        shown = next(filter(None, (survey.mark for survey in surveys)), None)
        return [
            _with_mark(
                rule, name, [s for s in survey.shapes.values() if s in numerals], each, shown
            )
            for survey, each in zip(surveys, notations, strict=True)
        ]
    return [rule] * len(surveys)


def _numerals(shapes: Sequence[Shape]) -> dict[Shape, Numeral]:
    """The shapes that are numbers. Those with a unit count only if they are many, in few units."""
    numerals = {shape: found for shape in shapes if (found := numeral(shape.first.text))}
    units: Counter[str] = Counter()
    measured: set[str] = set()
    for shape, found in numerals.items():
        if found.has_unit:
            units[found.affix] += shape.cells
            measured |= shape.some
    # Codes such as 12A and 14C end in many single letters, and measurements in a few units.
    common = [n for at, (unit, n) in enumerate(units.most_common(3)) if not at or len(unit) > 1]
    if len(measured) > _MOST_DOSES and 2 * sum(common) > sum(s.cells for s in shapes):
        return numerals
    return {shape: found for shape, found in numerals.items() if not found.has_unit}


def _integer_rule(name: str, surveys: Sequence[CellSurvey], shapes: Sequence[Shape]) -> Rule:
    largest = max(survey.largest for survey in surveys)
    if any(re.match("0[0-9]", shape.first.text) for shape in shapes):
        codes = "codes with leading zeros"
    # A model holds integers with gaps as floats, in which long codes would run together.
    elif largest >= (_EXACT_FLOATS if any(each.gaps for each in surveys) else _EXACT_INTEGERS):
        codes = "long codes"
    elif largest in _SERIAL_DAYS and re.search(_DATE_NAME, name):
        note = f"If `{name}` holds a spreadsheet's dates, it counts days from 1899, not 1970."
        return Rule("integer", notes=(note,))
    else:
        return Rule("integer")
    note = f"`{name}` holds {codes}, so it is read as labels, except in arithmetic."
    return Rule("text", notes=(note,))


def _number_rule(name: str, numerals: dict[Shape, Numeral], strays: bool) -> Rule:
    affixed = ((shape.first, found.affix) for shape, found in numerals.items() if found.affix)
    first, affix = next(affixed, (None, ""))
    for shape, found in numerals.items():
        # A bare number among amounts of money is money, but among percentages 5 may be 5% or 500%.
        unclear = affix == "%" and any(text.strip("0.,") for text in shape.some)
        if first and found.affix != affix and (found.affix or unclear):
            where = "" if first.file == shape.first.file else f" of {first.file}"
            fault = f"but {first.unit} {first.line}{where} is in {affix}"
            raise shape.first.error(name, fault, "Use one currency or unit.")
    notes: tuple[str, ...] = ()
    if affix == "%":
        notes = (f"`{name}` holds percentages, which are read as fractions: 5% is 0.05.",)
    elif any(found.has_unit for found in numerals.values()):
        notes = (f"`{name}` is read as numbers, in {affix}.",)
    return Rule("mixed" if strays else "number", affix=affix, notes=notes)


def _with_mark(
    rule: Rule, name: str, shapes: Sequence[Shape], notation: Notation, elsewhere: str | None
) -> Rule:
    """The rule with one file's decimal mark. `elsewhere` is the column's mark in any file."""
    cells = [shape.first for shape in shapes]
    marks = [notation.mark, *(mark_shown(cell.text) for cell in cells), elsewhere]
    mark = next(filter(None, [*marks, *(notation.shown_by(cell.text) for cell in cells)]), None)
    for cell in cells:
        found = numeral(cell.text)
        assert found is not None
        if mark is None and found.doubtful:
            either = "Give " + option("decimal", ".") + " or " + option("decimal", ",") + "."
            raise cell.error(name, "whose mark may be for decimals or thousands", either)
        if mark and mark not in found.marks:
            remedy = "Write them alike, or give " + option("decimal", found.marks) + "."
            raise cell.error(name, f"but other numbers have the decimal mark {mark!r}", remedy)
    note = f"`{name}` is read as numbers with a decimal comma."
    noted = mark == "," and notation.mark is None
    return replace(rule, mark=mark or ".", notes=(*rule.notes, note) if noted else rule.notes)


def _of_either_century(name: str, years: Collection[int]) -> list[int]:
    """The years from 2000 that may well be a century earlier.

    They are in the future, or years of birth, or long after the column's years before 2000.
    """
    recent = [year for year in years if year >= 2000]
    gap = min(recent, default=0) - max(set(years).difference(recent), default=math.inf)
    if gap > _LONGEST_GAP or re.search(_BIRTH_NAME, name):
        return recent
    return [year for year in recent if year > datetime.date.today().year]


def _date_rule(
    name: str, surveys: Sequence[CellSurvey], shapes: Sequence[Shape], options: Options
) -> Rule:
    formats = _date_formats(shapes)
    misfits = {order: cell for each in surveys[::-1] for order, cell in each.misfits.items()}
    allowed = [options.dates] if options.dates else list(ORDERS)
    orders = [order for order in allowed if order not in misfits]
    words = [shape.first for shape in shapes if not date_format(shape.first.text)]
    dashed = [s.first for s in shapes if (date_format(s.first.text) or "").startswith(DASHED)]
    if dashed and not options.dates:
        if not orders and formats == (DASHED,):  # such as a bank's sort codes
            return _text_rule(name, set(), options)
        remedy: str = (
            "If it is last, give " + option("dates", "dmy") + " or " + option("dates", "mdy") + ". "
            "If it is first, write it with four digits."
        )
        raise dashed[0].error(name, "whose year may be first or last", remedy)
    if words or not orders:
        cell = words[0] if words else max(map(misfits.__getitem__, allowed), key=lambda c: c.line)
        remedy = "Correct that cell, or leave it empty if it is missing."
        raise cell.error(name, "which is not a date like the others", remedy)
    if len(orders) > 1 and any("{a}" in form for form in formats):
        cell = next(s.first for s in shapes if "{a}" in (date_format(s.first.text) or ""))
        remedy = "Give " + option("dates", "dmy") + " or " + option("dates", "mdy") + "."
        raise cell.error(name, "and no date shows whether the day or the month is first", remedy)
    rule = Rule("date", formats=formats, order=orders[0])
    if options.century or not any("%y" in form for form in formats):
        return rule
    years = {year: cell for each in surveys[::-1] for year, cell in each.short_years.items()}
    if doubtful := [years[year] for year in _of_either_century(name, years)]:
        remedy = (
            "Give the first of the hundred years in which the dates fall, such as "
            + option("century", 1930)
            + "."
        )
        cell = min(doubtful, key=lambda cell: cell.line)
        raise cell.error(name, "whose two-digit year could be in either century", remedy)
    remedy = "If they are earlier, give " + option("century", 1900) + "."
    note = Note("reading", f"The two-digit years of `{name}` are read as 1970 or later.", remedy)
    return replace(rule, notes=(note,))

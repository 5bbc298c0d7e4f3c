"""Dates as people write them, as formats for Polars to parse."""

from __future__ import annotations

import re
from collections.abc import Iterable

import polars as pl

ORDERS = {"dmy": ("%d", "%m"), "mdy": ("%m", "%d")}

MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_TIME = r"(?:([T ])\d\d?:\d\d(:\d\d(?:\.\d+)?)?( ?[AP]M)?(Z| UTC| ?[-+]\d\d(?::?\d\d)?)?)?"
DASHED = "{a}-{b}-%y"  # which codes share, and dates with the year first
# {0} and {1} are the pattern's groups; {a} and {b} are the day and month, in either order.
_DATES = {
    r"\d{4}([-/.])\d\d?([-/.])\d\d?": "%Y{0}%m{1}%d",
    r"\d\d?(\.)\d\d?(\.)\d{4}": "%d.%m.%Y",
    r"\d\d(\.)\d\d(\.)\d\d": "%d.%m.%y",
    r"\d\d?([-/])\d\d?([-/])\d{4}": "{a}{0}{b}{1}%Y",
    r"\d\d?(/)\d\d?(/)\d\d": "{a}/{b}/%y",
    r"\d\d(-)\d\d(-)\d\d": DASHED,
    rf"\d\d?([- ]?){MONTH}([- ]?)\d{{4}}": "%d{0}%B{1}%Y",
    rf"\d\d?([- ]){MONTH}([- ])\d\d": "%d{0}%B{1}%y",
    rf"{MONTH}( )\d\d?(,? )\d{{4}}": "%B{0}%d{1}%Y",
}


def date_format(cell: str) -> str | None:
    """The format of a cell that looks like a date, with the order of day and month left open."""
    decimal = cell.removeprefix("-").replace(".", "", 1).isdecimal()
    if len(cell) < 6 or decimal or not re.search(r"\d[-/., ]|\d{4}$", cell):
        return None
    for pattern, form in _DATES.items():
        if found := re.fullmatch(pattern + _TIME, cell):
            first, second, gap, seconds, noon, zone = found.groups()
            form = form.format(first, second, a="{a}", b="{b}")
            if gap:
                form += gap + ("%I:%M" if noon else "%H:%M") + (":%S%.f" if seconds else "")
                form += f"{noon[:-2]}%p" if noon else ""
                form += (zone or "") if zone in (None, "Z", " UTC") else "%#z"
            return form
    return None


def parse_dates(
    cells: pl.Series, formats: Iterable[str], order: str, century: int | None = None
) -> pl.Series:
    """Dates, or times in UTC if any format has a time. A cell that fits no format is null.

    Two-digit years fall in the hundred years from `century`, by default 1970.
    """
    a, b = ORDERS[order]
    # Two-digit years go first, since %Y would take 24 for the year 24.
    forms = sorted({form.format(a=a, b=b) for form in formats}, key=lambda f: ("%y" not in f, f))
    timed = any("%M" in form for form in forms)

    def parsed(form: str) -> pl.Expr:
        if timed:
            dates = pl.first().str.to_datetime(form, time_unit="us", strict=False)
            dates = dates.dt.replace_time_zone(None)
        else:
            dates = pl.first().str.to_date(form, strict=False)
        if century is None or "%y" not in form:
            return dates
        year = dates.dt.year()
        return dates.dt.offset_by(pl.format("{}y", century + (year - century) % 100 - year))

    return cells.to_frame().select(pl.coalesce(map(parsed, forms))).to_series()

"""Numbers and lists as they appear in sentences."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Container, Iterable

# Control characters and the marks that reorder text: either lets a name redraw a terminal.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# A backtick inside a word, as in O`Brien, belongs to the data and marks no name.
_MARK = r"(?!(?<=\w)`\w)`"
_NAME = re.compile(rf"{_MARK}((?:(?!{_MARK}).)+){_MARK}", re.DOTALL)


def printable(text: str) -> str:
    """`text` on one line, with its control characters spelled out."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def text_width(text: str) -> int:
    """The number of terminal cells that `text` fills."""
    if text.isascii():
        return len(text)
    wide = sum(unicodedata.east_asian_width(character) in "WF" for character in text)
    return len(text) + wide - sum(bool(unicodedata.combining(character)) for character in text)


def listing(items: Iterable[str], *, last: str = "and", quote: str = "`", most: int = 12) -> str:
    """The items as "`a`, `b` and `c`", cut short after `most`."""
    shown = [printable(f"{quote}{item}{quote}") for item in items]
    if len(shown) > most:
        shown = [*shown[: most - 1], f"{len(shown) - most + 1:,} more"]
    return f"{', '.join(shown[:-1])} {last} {shown[-1]}" if len(shown) > 1 else "".join(shown)


def split_names(text: str) -> list[str]:
    """The text cut at its backticks: every second piece is a name."""
    return _NAME.split(text)


def counted(count: int, noun: str) -> str:
    """The count with its noun: "1 row", "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def number(value: float, digits: int = 4) -> str:
    """`value` to so many significant digits, and never fewer than its whole part has."""
    if value == 0 or not math.isfinite(value):
        return "NaN" if math.isnan(value) else f"{abs(value) if value == 0 else value:g}"
    if not 1e-4 <= abs(value) < 1e10:
        return f"{value:.{digits - 1}e}"
    decimals = digits - 1 - math.floor(math.log10(abs(value)))
    return f"{value:.{max(decimals, 0)}f}"


def amount(value: float, digits: int = 4) -> str:
    """As `number`, without trailing zeros: for an amount that may well be round."""
    text = number(value, digits)
    return text.rstrip("0").rstrip(".") if "." in text and "e" not in text else text


def typeset(text: str) -> str:
    """A spelled number for a printed sentence: with a true minus sign, or a dash for NaN."""
    return "–" if text == "NaN" else re.sub("^-", "−", text)


def p_value(p: float) -> str:
    """A p-value to two digits. Below 1e-16 only its smallness means anything."""
    if p < 1e-16:
        return "<1e-16"
    return f"{p:.1e}".replace("e-0", "e-") if p < 1e-3 else number(p, 2)


def p_clause(p: float) -> str:
    """A p-value in a sentence: "p = 0.031" or "p < 1e-16"."""
    text = p_value(p)
    return f"p < {text[1:]}" if text.startswith("<") else f"p = {text}"


def percent(level: float) -> str:
    """A confidence level: "95%"."""
    return f"{100 * level:.6g}%"


def quantile_name(tau: float) -> str:
    """Such as "median" or "90th percentile"."""
    if tau == 0.5:
        return "median"
    digits = f"{100 * tau:.10g}"
    ending = {"1": "st", "2": "nd", "3": "rd"}.get(digits[-1], "th")
    return f"{digits}{'th' if digits[-2:-1] == '1' else ending} percentile"


def unused(heading: str, taken: Container[str]) -> str:
    """The heading, with underscores added until it differs from those `taken`."""
    while heading in taken:
        heading += "_"
    return heading

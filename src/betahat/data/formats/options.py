"""What may be said outright about a file."""

from __future__ import annotations

import codecs
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import polars as pl

from betahat.data.columns import as_doubles
from betahat.errors import BetahatError, check_choice, check_count
from betahat.notes import Advice

_SEPARATORS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}

NO_HEADER = Advice("header=False", "--no-header")


@dataclass(frozen=True)
class Options:
    """The options of `read`, checked. None leaves a matter to be worked out from the file."""

    sep: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    sheet: str | int | None = None
    header: int | None = None  # 0 if there is none
    skip: int = 0
    units: int | None = None
    footer: int | None = None
    totals: str | None = None
    missing: tuple[str, ...] = ()
    dates: str | None = None
    century: int | None = None
    text: tuple[str, ...] = ()

    @classmethod
    def of(cls, **given: Any) -> Options:
        stated = {name: value for name, value in given.items() if value is not None}
        return cls(**{name: _check(name, value) for name, value in stated.items()})

    def without_codes(self, column: pl.Series) -> pl.Series:
        """The column with the `missing` codes blanked, so that -99 stands for -99.0 too."""
        if not self.missing:
            return column
        codes = pl.Series(self.missing)
        if column.dtype.is_numeric():
            numbers = codes.str.replace(",", ".").cast(pl.Float64, strict=False).drop_nulls()
            found = as_doubles(column).cast(pl.Float64).is_in(numbers.to_list())
        elif column.dtype in (pl.String, pl.Categorical, pl.Enum):
            found = column.cast(pl.String).str.strip_chars().is_in(self.missing)
        else:
            return column
        return pl.select(pl.when(~found).then(column)).to_series().alias(column.name)


def _check(name: str, value: Any) -> Any:
    match name:
        case "sep":
            sep = _SEPARATORS.get(str(value).lower(), str(value))
            if len(sep) != 1 or not sep.isascii() or sep in '"\r\n':
                raise BetahatError(f'`sep` must be one character, "tab" or "space", not {value!r}.')
            return sep
        case "decimal":
            return check_choice(name, value, (".", ","))
        case "dates":
            return check_choice(name, value, ("dmy", "mdy"))
        case "totals":
            return check_choice(name, value, ("keep", "drop"))
        case "century":
            if not 1000 <= check_count(name, value) <= 9000:
                raise BetahatError(
                    "`century` is the first of the hundred years in which two-digit years fall, "
                    f"such as 1900, 1950 or 2000, not {value}."
                )
            return int(value)
        case "encoding":
            try:
                "".encode(value)
            except (LookupError, TypeError):
                raise BetahatError(
                    f'{value!r} is not an encoding. Common ones are "utf-8", "cp1252" and "utf-16".'
                ) from None
            return codecs.lookup(value).name
        case "sheet":
            return value if isinstance(value, str) else check_count(name, value)
        case "header":
            if value == 0 and value is not False:
                raise BetahatError(
                    "`header` counts rows from 1. If the file has no row of names, give "
                    + NO_HEADER
                    + "."
                )
            return int(value) if isinstance(value, bool) else check_count(name, value)
        case "missing" | "text":
            several = isinstance(value, Iterable) and not isinstance(value, str)
            return tuple(str(item).strip() for item in (value if several else [value]))
    return check_count(name, value, least=0)

"""The options that say how to read a command's data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Literal

from cyclopts import Group, Parameter

from betahat.cli.opening import open_data
from betahat.data.source import Source
from betahat.errors import BetahatError


@Parameter(name="*", group=Group("Reading the data", sort_key=3), negative=())
@dataclass(frozen=True)
class Reading:
    """The options of `read`, and where the rows are held."""

    sep: str | None = None
    """The separator: a character, `tab` or `space`."""
    decimal: str | None = None
    """The decimal mark: `.` or `,`."""
    encoding: str | None = None
    """The encoding, such as `cp1251`."""
    sheet: str | None = None
    """A workbook's sheet, by name or by number from 1."""
    header: int | None = None
    """The row of names, counted from 1."""
    no_header: bool = False
    """There is no row of names: call the columns V1, V2 and so on."""
    skip: int | None = None
    """The number of rows to ignore at the top."""
    units: int | None = None
    """The number of rows between the names and the data."""
    footer: int | None = None
    """The number of rows at the foot that are not data."""
    missing: Annotated[list[str] | None, Parameter(allow_leading_hyphen=True)] = None
    """A code for a missing value, such as -99. Give it again for another."""
    dates: Literal["dmy", "mdy"] | None = None
    """Whether dates like 01/02/2024 have the day or the month first."""
    text: list[str] | None = None
    """A column to keep as labels, as they are written."""
    in_memory: bool = False
    """Load a large file whole rather than streaming it."""
    scheduler: str | None = None
    """The address of a Dask scheduler, whose workers read the files."""

    def open(self, data: str) -> Source:
        options = dict(vars(self))
        if options.pop("no_header"):
            if self.header is not None:
                raise BetahatError("Give either --header or --no-header.")
            options["header"] = False
        return open_data(data, **options)

"""The options that say how to read a command's data."""

from __future__ import annotations

from dataclasses import dataclass

from cyclopts import Group, Parameter

from betahat.cli.opening import open_data
from betahat.data.source import Source


@Parameter(name="*", group=Group("Reading the data", sort_key=3))
@dataclass(frozen=True)
class Reading:
    """The options of `read`, and where the rows are held."""

    in_memory: bool = False
    """Load a large file whole rather than streaming it."""
    scheduler: str | None = None
    """The address of a Dask scheduler, whose workers read the files."""

    def open(self, data: str) -> Source:
        return open_data(data, **vars(self))

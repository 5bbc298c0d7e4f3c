"""The options that say how to read a command's data."""

from __future__ import annotations

from dataclasses import dataclass

from cyclopts import Group, Parameter

import betahat as bh
from betahat.data.opening import as_source
from betahat.data.source import Source

# The files that this run has read, which none of its outputs may replace.
inputs: list[str] = []


@Parameter(name="*", group=Group("Reading the data", sort_key=3))
@dataclass(frozen=True)
class Reading:
    """The options of `read`."""

    sep: str | None = None
    """The separator."""

    def open(self, data: str) -> Source:
        path = bh.example(data.removeprefix("example:")) if data.startswith("example:") else data
        source = as_source(path)
        inputs.extend(source.files)
        return source

"""A command's DATA argument as a source."""

from __future__ import annotations

from typing import Any

import betahat as bh
from betahat.data.opening import as_source
from betahat.data.source import Source

# The files that this run has read, which none of its outputs may replace.
inputs: list[str] = []


def open_data(
    data: str, in_memory: bool = False, scheduler: str | None = None, **options: Any
) -> Source:
    """`options` are those of `read`."""
    path = bh.example(data.removeprefix("example:")) if data.startswith("example:") else data
    source = as_source(path)
    inputs.extend(source.files)
    return source

"""A command's DATA argument as a source."""

from __future__ import annotations

from typing import Any

import betahat as bh
from betahat.cli import connections
from betahat.data.source import Source
from betahat.data.stored import Stored, open_files
from betahat.errors import BetahatError

# The files that this run has read, which none of its outputs may replace.
inputs: list[str] = []


def open_data(
    data: str, in_memory: bool = False, scheduler: str | None = None, **options: Any
) -> Source:
    """`options` are those of `read`."""
    path = bh.example(data.removeprefix("example:")) if data.startswith("example:") else data
    files = open_files(path, **options)
    source = Stored(files, in_memory)
    inputs.extend(["/dev/stdin"] if data == "-" else source.files)
    if scheduler is None:
        return source
    if in_memory or data == "-":
        raise BetahatError("--scheduler needs files that the workers read, without --in-memory.")
    try:
        from betahat.data.cluster import Cluster, connect

        connections.callback(connect(scheduler).close)
    except ImportError:
        raise BetahatError("--scheduler needs Dask. Install betahat's `dask` extra.") from None
    return Cluster(files)

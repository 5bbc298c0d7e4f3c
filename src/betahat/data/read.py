"""Files as tables."""

from __future__ import annotations

import os
from pathlib import Path

import polars as pl

from betahat.errors import BetahatError


def read(path: str | os.PathLike[str]) -> pl.DataFrame:
    """Read a CSV, TSV, Parquet or Arrow file."""
    file = Path(path)
    if not file.is_file():
        raise BetahatError(f"There is no file `{file}`. Check the name and the folder.")
    suffix = file.suffix.lower()
    try:
        if suffix == ".parquet":
            return pl.read_parquet(file, glob=False)
        if suffix in (".arrow", ".feather", ".ipc"):
            return pl.read_ipc(file)
        separator = "\t" if suffix == ".tsv" else ","
        return pl.read_csv(
            file, separator=separator, null_values="NA", infer_schema_length=None, glob=False
        )
    except (pl.exceptions.PolarsError, OSError) as error:
        raise BetahatError(f"`{file}` cannot be read: {error}") from None

"""The parts of a table that is stored as several files, and the columns in their folders' names."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import polars as pl

from betahat.data.formats.options import Options
from betahat.data.parallel import check_not_forked
from betahat.errors import BetahatError
from betahat.wording import listing

_PART = re.compile(r"\.(csv|tsv|parquet|pq|arrow|feather|ipc)(\.(gz|bz2|xz|zip))?$", re.IGNORECASE)
_LABELLED_PART = re.compile(r"\.(dta|sav|zsav|por|sas7bdat|xpt)$", re.IGNORECASE)
_WILDCARD = re.compile(r"[*?[]")
_NULL_PARTITIONS = ("__HIVE_DEFAULT_PARTITION__", "")
# The tables whose log says which of their files are current: how each is known, and read.
_LOGGED_TABLES = {
    "a Delta Lake": ("_delta_log", "Pass `polars.scan_delta(path)` as the data"),
    "an Iceberg": ("metadata/*.metadata.json*", "Pass `polars.scan_iceberg(...)` as the data"),
    "a Hudi": (".hoodie", "Load it with Hudi"),
}


class PartFile(NamedTuple):
    """One file of a table.

    Attributes:
        partition: One row, with a column for each `key=value` folder that the file lies in.
    """

    path: str
    partition: pl.DataFrame


def list_parts(path: str | os.PathLike[str], options: Options) -> list[PartFile]:
    """A file, the matches of a glob, or the files in a folder, with part 2 before part 10."""
    check_not_forked()
    name = os.path.expanduser(os.fspath(path))
    if os.path.isdir(name):
        root, files = name, _in_folder(name)
    elif not os.path.exists(name) and re.search(r"\s~|^\w+~[^/\\]*$", name):
        raise BetahatError(f"`{name}` is a formula, where the data should be. Swap them.")
    elif not os.path.exists(name) and _WILDCARD.search(name):
        root = os.path.dirname(_WILDCARD.split(name)[0])
        files = _matches(name, root)
    else:
        return [PartFile(name, pl.DataFrame())]
    if not files:
        raise BetahatError(f"There are no data files at `{name}`. Check the name and the folder.")
    _refuse_logged_tables(files)
    files.sort(key=lambda file: re.sub(r"\d+", lambda run: run[0].zfill(20), file))
    partitions = _partitions(files, root, options)
    return [PartFile(file, partitions.slice(row, 1)) for row, file in enumerate(files)]


def _in_folder(folder: str) -> list[str]:
    files = _matches(os.path.join(glob.escape(folder), "**", "*"), folder)
    found = {file: suffix for file in files if (suffix := _PART.search(file))}
    found = found or {file: suffix for file in files if (suffix := _LABELLED_PART.search(file))}
    if len(formats := sorted({suffix[1].lower() for suffix in found.values()})) > 1:
        raise BetahatError(
            f"The folder `{folder}` has files of several formats ({listing(formats)}). "
            f"Choose among them with a pattern such as `{os.path.join(folder, '*.' + formats[0])}`."
        )
    return list(found)


def _matches(pattern: str, root: str) -> list[str]:
    """The files that match, but for those hidden below `root`, unless the pattern asks for them.

    Spark, Hive and Dask begin the names of unfinished and auxiliary files with `_` or `.`.
    """
    asked = [step for step in Path(pattern).parts[len(Path(root).parts) :] if step[0] in "_."]

    def hidden(step: str) -> bool:
        return step[0] in "_." and "=" not in step and not any(fnmatch(step, a) for a in asked)

    found = dict.fromkeys(glob.glob(pattern, recursive=True))
    return [f for f in found if os.path.isfile(f) and not any(map(hidden, _steps(f, root)))]


def _steps(file: str, root: str) -> tuple[str, ...]:
    """The folders from `root` down to the file, and its name."""
    return Path(file).relative_to(root).parts


def _refuse_logged_tables(files: Sequence[str]) -> None:
    folders = {Path(file).absolute().parent for file in files if file.endswith(".parquet")}
    for folder in sorted(folders.union(*(folder.parents for folder in folders))):
        for table, (log, remedy) in _LOGGED_TABLES.items():
            if glob.glob(log, root_dir=folder):
                raise BetahatError(
                    f"`{folder}` is {table} table, whose files may hold rows that have since been "
                    f"changed or deleted. {remedy}, or export it to Parquet."
                )


def _partitions(files: Sequence[str], root: str, options: Options) -> pl.DataFrame:
    """A row for each file, with the values of its `key=value` folders, as Hive writes them."""
    rows = []
    for file in files:
        pairs = (step.partition("=") for step in _steps(file, root)[:-1])
        rows.append({unquote(key): unquote(text) for key, equals, text in pairs if key and equals})
        if odd := rows[-1].keys() ^ rows[0].keys():
            raise BetahatError(
                f"Only one of `{file}` and `{files[0]}` lies in a folder named `{min(odd)}=...`. "
                "Partition every part alike, or choose among them with a pattern."
            )
    columns = []
    for key in rows[0]:
        text = pl.Series(key, [None if row[key] in _NULL_PARTITIONS else row[key] for row in rows])
        text = options.without_codes(text.cast(pl.String))
        columns.append(text if key in options.text else options.without_codes(_typed(text)))
    return pl.DataFrame(columns)


def _typed(text: pl.Series) -> pl.Series:
    """Numbers, truth values or dates if every value is one, and no two become equal."""
    if text.str.contains(r"^-?0\d").any():  # a leading zero makes a label, as it does in a file
        return text
    readings = (
        text.cast(pl.Int64, strict=False),
        text.cast(pl.Float64, strict=False),
        text.str.to_lowercase().replace_strict({"true": True, "false": False}, default=None),
        text.str.to_date("%Y-%m-%d", strict=False),
        text.str.replace("T", " ").str.to_datetime("%Y-%m-%d %H:%M:%S%.f", strict=False),
    )
    for values in readings:
        if (values.null_count(), values.n_unique()) == (text.null_count(), text.n_unique()):
            return values
    return text

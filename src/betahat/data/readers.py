"""Which reader a file needs."""

from __future__ import annotations

import os
from typing import Any

from betahat.data.file import DataFile
from betahat.data.formats import streams
from betahat.data.formats.options import Options
from betahat.errors import BetahatError

# A file's first bytes say more than its name, which standard input does not have.
_SIGNATURES = {
    b"PAR1\x15": "parquet",
    b"ARROW1\0": "arrow",
    b"\xff\xff\xff\xff": "arrow stream",
    b"\xd0\xcf\x11\xe0": "workbook",
    b"<stata_dta>": "dta",
    b"$FL2": "sav",
    b"$FL3": "sav",
    b"\0" * 12 + b"\xc2\xea\x81\x60": "sas7bdat",
    b"HEADER RECORD*******LIB": "xport",
}
_SUFFIXES = {".parquet": "parquet", ".arrow": "arrow", ".feather": "arrow", ".ipc": "arrow"}
_SUFFIXES |= {".dta": "dta", ".sav": "sav", ".por": "por", ".sas7bdat": "sas7bdat"}
_UNSUPPORTED = {b"\x28\xb5\x2f\xfd": "compressed by Zstandard", b"%PDF-": "a PDF"}
_UNSUPPORTED_SUFFIXES = (".json", ".jsonl", ".html", ".xml", ".rds", ".rda", ".rdata", ".pkl")


def open_file(path: str | os.PathLike[str], **options: Any) -> DataFile:
    """The reader for one file, or for standard input if `path` is "-". See `read` for options."""
    given = Options.of(**options)
    path = os.fspath(path)
    with streams.reading(path):
        location = _locate(path)
        with open(location, "rb") as file:
            start = file.read(32)
        kind = _format(path, location, start)
    if given.sheet is not None and kind != "workbook":
        raise BetahatError(f"`sheet` is for workbooks, and {streams.shown(path)} is not one.")
    match kind:
        case "text":
            from betahat.data.formats.delimited import Delimited

            return Delimited(path, location, streams.compression(start), given)
        case "workbook":
            from betahat.data.formats.sheets import Sheet

            return Sheet(path, location, given)
        case "parquet" | "arrow" | "arrow stream":
            from betahat.data.formats.columnar import Columnar

            return Columnar(path, location, kind, given)
    from betahat.data.formats.labelled import Labelled

    return Labelled(path, location, kind, given)


def _locate(path: str) -> str:
    """Where the bytes can be read from, as often as needed."""
    if path == "-":
        return streams.standard_input()
    location = os.path.abspath(os.path.expanduser(path))
    if os.path.isfile(location):
        return location
    if not os.path.exists(location):
        raise BetahatError(f"There is no file `{path}`. Check the name and the folder.")
    with open(location, "rb") as pipe:
        return streams.spool(pipe)


def _format(path: str, location: str, start: bytes) -> str:
    suffix = os.path.splitext(path)[1].lower()
    for signature, kind in _SIGNATURES.items():
        if start.startswith(signature):
            return kind
    if streams.compression(start) == "zipfile":
        members = streams.archived(location)
        return "workbook" if {"[Content_Types].xml", "content.xml"} & set(members) else "text"
    what = next((what for magic, what in _UNSUPPORTED.items() if start.startswith(magic)), None)
    if what or suffix in _UNSUPPORTED_SUFFIXES:
        raise BetahatError(
            f"Cannot read {streams.shown(path)}, which is {what or f'a {suffix} file'}. Save the "
            "table as CSV (plain, gzip, bzip2, xz or zip), Excel or Parquet."
        )
    return _SUFFIXES.get(suffix, "text")

"""A file's bytes, whether it is compressed or arrives through a pipe."""

from __future__ import annotations

import atexit
import lzma
import os
import sys
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import import_module
from typing import IO

import polars as pl

from betahat.data.scratch import scratch_folder
from betahat.errors import BetahatError
from betahat.wording import listing

_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\xfd7zXZ\0": "lzma", b"PK\x03\x04": "zipfile"}
_COMPRESSIONS |= {b"BZh%d1AY" % level: "bz2" for level in range(1, 10)}
_SAMPLED_BYTES, _MOST_UNPACKED = 2**19, 2**28
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
_POLARS = (pl.exceptions.PolarsError, pl.exceptions.PanicException)


def compression(start: bytes) -> str | None:
    """The module that unpacks a file that starts with these bytes."""
    return next((name for magic, name in _COMPRESSIONS.items() if start.startswith(magic)), None)


@contextmanager
def unpacked(location: str, module: str | None) -> Iterator[IO[bytes]]:
    """The file, opened through the module that `compression` named."""
    with open(location, "rb") as raw, _unpacking(raw, module) as file:
        yield file


def unpacked_size(location: str, module: str | None) -> int:
    """About how many bytes the file holds, going by how tightly its start is packed."""
    size, stored = 0, os.path.getsize(location)
    if not module:
        return stored
    with open(location, "rb") as raw, _unpacking(raw, module) as file:
        while raw.tell() < _SAMPLED_BYTES and size < _MOST_UNPACKED:
            if not (more := len(file.read(_SAMPLED_BYTES))):
                return size
            size += more
        return size * stored // raw.tell() if size else stored


@contextmanager
def _unpacking(raw: IO[bytes], module: str | None) -> Iterator[IO[bytes]]:
    location = raw.name
    with ExitStack() as stack:
        if module == "zipfile":
            members = archived(location)
            if len(members) != 1:
                raise BetahatError(
                    f"The archive `{location}` must hold one file, but holds "
                    f"{listing(members) or 'none'}. Unpack it."
                )
            archive = stack.enter_context(zipfile.ZipFile(raw))
            yield stack.enter_context(archive.open(members[0]))
        else:
            yield stack.enter_context(import_module(module).open(raw)) if module else raw


def archived(location: str) -> list[str]:
    """The files in a zip archive, without those that macOS adds."""
    with zipfile.ZipFile(location) as archive:
        names = archive.namelist()
    return [n for n in names if not n.endswith(("/", ".DS_Store")) and not n.startswith("__MACOSX")]


def spool(stream: IO[bytes]) -> str:
    """A copy, kept until the process ends, of what can be read only once."""
    import shutil
    import signal

    if hasattr(signal, "siginterrupt"):  # Polars has a blocked read resume after Ctrl-C
        signal.siginterrupt(signal.SIGINT, True)
    stack = ExitStack()
    atexit.register(stack.close)
    path = stack.enter_context(scratch_folder()) / "input"
    with path.open("wb") as copy:
        shutil.copyfileobj(stream, copy)
    return str(path)


def standard_input() -> str:
    """The place of a copy of standard input."""
    if sys.stdin is None or sys.stdin.isatty():
        raise BetahatError("`-` reads standard input, but nothing is piped in. Name a file.")
    return _spool_once(sys.stdin.buffer)


_spool_once = cache(spool)


def shown(path: str) -> str:
    """The file as a message names it."""
    return "standard input" if path == "-" else f"`{path}`"


@contextmanager
def reading(path: str, *errors: type[BaseException]) -> Iterator[None]:
    """Turn a library's failure to read the file into an error that names it."""
    expected: tuple[type[BaseException], ...] = (*_DAMAGE, *_POLARS, *errors)
    try:
        yield
    except expected as error:
        if isinstance(error, OSError) and error.errno:
            raise BetahatError(f"Cannot read {shown(path)}: {error.strerror}.") from None
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise BetahatError(
            f"Cannot read {shown(path)}, which is cut short or damaged ({reason}). "
            "Save or copy it again."
        ) from None

"""A text file's encoding and separator, and its lines as rows of cells."""

from __future__ import annotations

import codecs
import csv
import math
import re
from collections.abc import Iterable, Iterator, Sequence

from betahat.data.formats.layout import Row
from betahat.data.formats.options import spelled
from betahat.errors import BetahatError

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_SEPARATORS = "\t;|, "  # a tie goes to the earlier, since commas may be decimal marks
_SNIFFED_LINES = 20


def find_encoding(start: bytes, file: str) -> str:
    """The encoding of a file that starts with these whole lines."""
    from charset_normalizer import from_bytes

    # A table is not prose, so no measure of how odd its text looks may rule an encoding out.
    found = from_bytes(
        start, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    possible = {name for match in found for name in match.could_be_from_charset}
    if (name := next((name for name in _ENCODINGS if name in possible), None)) is None:
        raise not_text(file, "UTF-8, UTF-16 or Windows-1252")
    return codecs.lookup(name).name


def not_text(file: str, encoding: str, likely: str = "cp1252") -> BetahatError:
    return BetahatError(
        f"Cannot read {file} as text in {encoding}. If it is a text file, name its encoding, "
        f"such as {spelled('encoding', likely)}."
    )


def find_separator(lines: Sequence[str]) -> str:
    """The separator, judged by lines from the middle, away from titles and footnotes."""
    # What is inside quotes, and the width of a gap, say nothing of the separator.
    masked = re.sub(r'"[^"]*"', '"q"', "\n".join(lines)).replace("'", "").split("\n")
    lines = [line.strip(" ") for line in masked if line.strip()]
    margin = max((len(lines) - _SNIFFED_LINES) // 2, len(lines) // 3)
    sample = re.sub(" +", " ", "\n".join(lines[margin : len(lines) - margin]))
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_SEPARATORS)
    try:
        return sniffer.sniff(sample, _SEPARATORS).delimiter
    except csv.Error:  # one column
        return ","


def split_rows(
    lines: Iterable[str], sep: str, first: int = 1, file: str | None = None
) -> Iterator[Row]:
    """The rows of lines that start at line `first`. Given a `file`, a broken quote is an error.

    A space as separator stands for any run of spaces and tabs.
    """
    if sep == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    reader = csv.reader(lines, delimiter=sep, skipinitialspace=True, strict=file is not None)
    line = first
    try:
        for cells in reader:
            yield Row(line, list(map(str.strip, cells)))
            line = first + reader.line_num
    except csv.Error:
        if file is not None:
            raise BetahatError(
                f"In {file}, a quote in line {line} is not closed at the end of its cell. "
                "Correct it, or copy the file again if it is cut short."
            ) from None

"""A text file's separator, and its lines as rows of cells."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Iterator, Sequence

from betahat.data.formats.layout import Row
from betahat.errors import BetahatError

_SEPARATORS = "\t;|, "  # a tie goes to the earlier, since commas may be decimal marks
_SNIFFED_LINES = 20


def find_separator(lines: Sequence[str]) -> str:
    """The separator, judged by lines from the middle, away from titles and footnotes."""
    # What is inside quotes, and the width of a gap, say nothing of the separator.
    masked = re.sub(r'"[^"]*"', '"q"', "\n".join(lines)).replace("'", "").split("\n")
    lines = [line.strip(" ") for line in masked if line.strip()]
    margin = max((len(lines) - _SNIFFED_LINES) // 2, len(lines) // 3)
    middle = lines[margin : len(lines) - margin]
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_SEPARATORS)
    try:
        sep = sniffer.sniff(re.sub(" +", " ", "\n".join(middle)), _SEPARATORS).delimiter
    except csv.Error:  # one column, or tabs and spaces mixed
        sep = ""
    if sep in ("", "\t") and middle:
        # Tabs and spaces are mixed if lines of as many words have different numbers of tabs.
        alike = [line for line in lines if len(line.split()) == len(middle[0].split())]
        tabs = {line.count("\t") for line in alike}
        even = len({line.count("\t") for line in lines[margin:]}) == 1 and len(lines) > 9
        if len(alike) >= 0.9 * len(lines) and len(tabs) > 1 and not even:
            return " "
    return sep or ","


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

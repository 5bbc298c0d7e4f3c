"""A document as Markdown, with pipe tables."""

from __future__ import annotations

import re
from collections.abc import Iterable

from betahat.display.document import Document, Part, spans
from betahat.display.table import DisplayTable, Entry
from betahat.display.text import padded

_ESCAPES = str.maketrans(
    {mark: f"\\{mark}" for mark in "\\`*_[]|$~^@"} | {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
)
_INDENT = "\u2003"
# The places before a mark that would start a heading or a list, or make an address a link.
_BEFORE_MARK = re.compile(r"^(?=[-+#=:])|(?=://)|(?<=www)(?=\.)", re.IGNORECASE)
_LIST_NUMBER = re.compile(r"^(\d+)(?=[.)](?: |$))")
_RULES = {"left": ":--", "center": ":-:", "right": "--:"}


def write(document: Document) -> str:
    """Paragraphs and tables, then the notes as a list."""
    parts = [
        "  \n".join(map(_line, block.split("\n"))) if isinstance(block, str) else _table(block)
        for block in document.blocks
    ]
    if document.notes:
        parts += ["**Notes**", "\n".join(f"- {_line(note)}" for note in document.notes)]
    return "\n\n".join(parts)


def article(parts: Iterable[Part]) -> str:
    """A whole file, with a heading for each part."""
    texts = []
    for level, heading, document in parts:
        texts += [f"{'#' * (level + 1)} {_line(heading)}", write(document)]
    return "\n\n".join(filter(None, texts)) + "\n"


def _escape(text: str) -> str:
    return _LIST_NUMBER.sub(r"\1\\", _BEFORE_MARK.sub(r"\\", text.strip().translate(_ESCAPES)))


def _line(text: str) -> str:
    """Names lose their backticks, since nothing can be escaped between those."""
    return _escape("".join(piece for piece, _ in spans(text)))


def _cell(cell: Entry) -> str:
    """An indent is spelled out, since a cell's leading spaces are dropped."""
    indent = "&emsp;" * cell.text.startswith(_INDENT)
    return indent + _escape(cell.typeset) + r"\*" * cell.stars


def _table(table: DisplayTable) -> str:
    """A pipe table has one row of headings, and no rules."""
    rows = [list(map(_cell, row)) for row in table.rows]
    rows.insert(1, [_RULES[side] for side in table.alignments])
    columns = map(padded, zip(*rows, strict=True))
    lines = "\n".join(f"| {' | '.join(row)} |" for row in zip(*columns, strict=True))
    return "\n\n".join([lines, *map(_line, table.footnotes)])

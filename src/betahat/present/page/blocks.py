"""What a report is made of, in no particular format. Names in its text are in backticks."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from betahat.display.table import DisplayTable, Entry, Row
from betahat.present.embedding import Image

# How `wording` spells a p-value below 0.001.
_TINY_P = re.compile(r"\bp [=<] \d(\.\d)?e-\d+")


class Paragraph(NamedTuple):
    """Some sentences, perhaps after a few words in bold."""

    text: str
    role: Literal["plain", "lead", "answer", "caution", "formula"] = "plain"
    opening: str = ""


class Points(NamedTuple):
    """A list. Notes are set small."""

    items: Sequence[str]
    role: Literal["points", "notes"] = "notes"


class Topics(NamedTuple):
    """Paragraphs, each beside the word or name that it is about."""

    items: Sequence[tuple[str, str]]
    role: Literal["topics", "checks"] = "topics"


class Exhibit(NamedTuple):
    """A table under its title and caption."""

    title: str
    caption: str
    table: DisplayTable

    @classmethod
    def of(
        cls,
        title: str,
        caption: str,
        headings: Sequence[str],
        rows: Sequence[Row],
        notes: Sequence[str] = (),
    ) -> Exhibit:
        """Rows of numbers, each led by its name."""
        table = DisplayTable.of_rows([list(map(Entry, headings))], rows, footnotes=notes)
        return cls(title, caption, table)


class Picture(NamedTuple):
    title: str
    caption: str
    image: Image


ReportBlock = Paragraph | Points | Topics | Exhibit | Picture


class Chapter(NamedTuple):
    """A section of the report. Those that are `closing` are for the analyst."""

    anchor: str
    heading: str
    blocks: Sequence[ReportBlock]
    closing: bool = False


class Contents(NamedTuple):
    """A whole report. `facts` are the figures under its title."""

    title: str
    subtitle: str
    facts: Sequence[tuple[str, str]]
    chapters: Sequence[Chapter]


def for_readers(block: ReportBlock, labelled: Callable[[str], str]) -> ReportBlock:
    """The block with its names `labelled`, and with no p-value in scientific notation."""

    def words(text: str) -> str:
        return _TINY_P.sub("p < 0.001", labelled(text))

    match block:
        case Paragraph(role="formula"):
            return block
        case Paragraph():
            return block._replace(text=words(block.text))
        case Points():
            return block._replace(items=list(map(words, block.items)))
        case Topics():
            return block._replace(items=[(words(a), words(b)) for a, b in block.items])
        case Exhibit():
            table = block.table._replace(footnotes=list(map(words, block.table.footnotes)))
            return Exhibit(words(block.title), words(block.caption), table)
    return block._replace(caption=words(block.caption))

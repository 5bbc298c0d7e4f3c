"""What a result shows: paragraphs and tables, and then its notes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import polars as pl

from betahat.display.table import DisplayTable
from betahat.wording import printable, split_names

Section = str | pl.DataFrame | DisplayTable


class Document(NamedTuple):
    """Paragraphs, whose line breaks are kept, and tables; and the notes that follow them."""

    blocks: Sequence[str | DisplayTable]
    notes: Sequence[str] = ()

    @classmethod
    def of(
        cls, sections: Iterable[Section], notes: Iterable[str], most_rows: int | None = None
    ) -> Document:
        """A result's sections, with its data frames as tables of at most `most_rows`."""
        blocks = [
            DisplayTable.of(s, most_rows) if isinstance(s, pl.DataFrame) else s for s in sections
        ]
        return cls(blocks, tuple(notes))


class Part(NamedTuple):
    """A document under a heading, as part of an article. Level 0 is the article's title."""

    level: int
    heading: str
    document: Document


def spans(line: str) -> list[tuple[str, bool]]:
    """A line in pieces, and whether each is a name in backticks.

    A formula stays in one piece, because its backticks are syntax.
    """
    pieces = [line] if " ~ " in line else split_names(line)
    return [(printable(piece), place % 2 == 1) for place, piece in enumerate(pieces)]

"""A table as a reader sees it, in no particular format."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import polars as pl

from betahat import wording

Alignment = Literal["left", "right", "center"]

_ON_ONE_SCALE = ("estimate", "std_error", "conf_low", "conf_high")
_MINUS = re.compile(r"-(?=\d|inf)")


class Entry(NamedTuple):
    """What one cell of a table holds.

    Attributes:
        text: What a reader sees, not yet escaped.
        numbers: The unrounded numbers that `text` spells: one, two for an interval, none for words.
        stars: How many stars of significance follow it.
    """

    text: str = ""
    numbers: tuple[float, ...] = ()
    stars: int = 0

    @classmethod
    def of(cls, text: str, *numbers: float) -> Entry:
        """The cell in which `text` spells some numbers, or a dash if the first is NaN."""
        text = text.replace("-inf", "−∞").replace("inf", "∞")
        return cls("–") if math.isnan(numbers[0]) else cls(text, numbers)

    @classmethod
    def of_p_value(cls, text: str, p: float) -> Entry:
        """As journals print one, where all that are below 0.001 look alike."""
        return cls.of("<0.001" if p < 1e-3 else text, p)

    @property
    def typeset(self) -> str:
        """The text on one line, and with true minus signs in its numbers."""
        return _MINUS.sub("−", self.text) if self.numbers else wording.printable(self.text)


Row = Sequence[Entry]


class DisplayTable(NamedTuple):
    """Rows of cells. The first cell of a row names it.

    Attributes:
        head: The rows of headings.
        body: The other rows, in groups. Rules are drawn between groups, as in a paper.
        alignments: One for each column. A centred column's numbers line up on their points.
        footnotes: Sentences to go beneath it.
    """

    head: Sequence[Row]
    body: Sequence[Sequence[Row]]
    alignments: Sequence[Alignment]
    footnotes: Sequence[str] = ()

    @classmethod
    def of(cls, frame: pl.DataFrame, most_rows: int | None = None) -> DisplayTable:
        """A data frame, with its numbers to the right. A long one loses its middle."""
        if most_rows is not None and frame.height > most_rows:
            half = min(most_rows // 2, 20)
            ends = cls.of(pl.concat([frame.head(half), frame.tail(half)]))
            rows = [*ends.body[0][:half], [Entry("...")] * frame.width, *ends.body[0][half:]]
            return ends._replace(body=[rows], footnotes=[f"({frame.height:,} rows in all)"])
        # A column carried along from the data may have one of these names and hold anything.
        together = [c.name for c in frame if c.name in _ON_ONE_SCALE and c.dtype.is_float()]
        alike = [value for name in together for value in frame[name]]
        columns = [cells(column, alike if column.name in together else None) for column in frame]
        return cls(
            [list(map(Entry, frame.columns))],
            [list(zip(*columns, strict=True))],
            ["right" if dtype.is_numeric() else "left" for dtype in frame.dtypes],
        )

    @classmethod
    def of_rows(
        cls,
        head: Sequence[Row],
        *body: Sequence[Row],
        footnotes: Sequence[str] = (),
        alignment: Alignment = "right",
    ) -> DisplayTable:
        """Groups of rows of numbers, each led by its name."""
        return cls(head, body, ["left", *[alignment] * (len(head[0]) - 1)], footnotes)

    @property
    def groups(self) -> list[Sequence[Row]]:
        """The head, and each group of the body that has any rows."""
        return [group for group in (self.head, *self.body) if group]

    @property
    def rows(self) -> list[Row]:
        """Every row, the headings first."""
        return [row for group in self.groups for row in group]

    def select(self, columns: Sequence[int]) -> DisplayTable:
        """The table of these columns, without the footnotes."""
        head, *body = (
            [[row[place] for place in columns] for row in group]
            for group in (self.head, *self.body)
        )
        return DisplayTable(head, body, [self.alignments[place] for place in columns])


def panels(widths: Sequence[float], limit: float) -> Iterator[list[int]]:
    """The places of as many columns at a time as fit within `limit`, each led by the first."""
    panel = [0]
    for place in range(1, len(widths)):
        if len(panel) > 1 and sum(widths[each] for each in (*panel, place)) > limit:
            yield panel
            panel = [0]
        panel.append(place)
    yield panel


def cells(column: pl.Series, alike: Sequence[float | None] | None = None) -> list[Entry]:
    """A column's values for a reader, to the precision of the values `alike` or else its own.

    A null is a blank: the quantity does not apply there.
    """
    numeric = column.dtype.is_numeric()
    return [
        Entry(text, (value,) if numeric and value is not None else ())
        for text, value in zip(_spelled(column, alike), column, strict=True)
    ]


def _spelled(column: pl.Series, alike: Sequence[float | None] | None) -> list[str]:
    values = column.to_list()
    if not column.dtype.is_float():
        spelled = [", ".join(map(str, v)) if isinstance(v, list) else v for v in values]
        return ["" if value is None else str(value) for value in spelled]
    if column.name.endswith("p_value"):
        return ["" if value is None else wording.p_value(value) for value in values]
    sizes = [abs(value) for value in alike or values if value and math.isfinite(value)] or [0.0]
    if all(size.is_integer() and size < 1e15 for size in sizes):
        decimals = 0
    elif column.name == "statistic":
        decimals = 2 if max(sizes) < 1e10 else -1
    else:
        decimals = _shared_decimals(sizes)
    return ["" if value is None else _fixed(value, decimals) for value in values]


def _shared_decimals(sizes: list[float]) -> int:
    """Decimals that line a column up and give its smallest value three digits; -1 if none do."""
    low, high = math.floor(math.log10(min(sizes))), math.floor(math.log10(max(sizes)))
    decimals = max(2 - low, 4 - high, 0)
    while 0 < decimals < 12 and all(round(size, decimals - 1) == size for size in sizes):
        decimals -= 1  # values that were rounded get no false zeros
    return decimals if decimals <= 7 and high + decimals < 10 else -1


def _fixed(value: float, decimals: int) -> str:
    if decimals < 0 or not math.isfinite(value):
        return wording.number(value)
    return f"{value:z.{decimals}f}"

"""Paragraphs and tables as plain text and as HTML. Users' text stays text in both."""

from __future__ import annotations

import html
import math
import shutil
import sys
import textwrap
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

import polars as pl

from betahat import wording

Section = str | pl.DataFrame
MOST_ROWS = 60
_ON_ONE_SCALE = ("estimate", "std_error", "conf_low", "conf_high")


def cells(column: pl.Series, alike: Sequence[float | None] | None = None) -> list[str]:
    """A column's values for a reader, to the precision of the values `alike` or else its own.

    A null is a blank: the quantity does not apply there.
    """
    values = column.to_list()
    if not column.dtype.is_float():
        spelled = [", ".join(map(str, v)) if isinstance(v, list) else v for v in values]
        return ["" if value is None else wording.printable(str(value)) for value in spelled]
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


def _grid(table: pl.DataFrame, most_rows: int) -> list[list[str]]:
    """The header and cells of each column. A long table loses its middle."""
    if table.height > most_rows:
        half = min(most_rows // 2, 20)
        ends = _grid(pl.concat([table.head(half), table.tail(half)]), most_rows)
        return [[*column[: half + 1], "...", *column[half + 1 :]] for column in ends]
    # A column carried along from the data may have one of these names and hold anything.
    together = [c.name for c in table if c.name in _ON_ONE_SCALE and c.dtype.is_float()]
    alike = [value for name in together for value in table[name]]
    return [
        [wording.printable(column.name), *cells(column, alike if column.name in together else None)]
        for column in table
    ]


def _omitted(table: pl.DataFrame, most_rows: int) -> list[str]:
    return [f"({table.height:,} rows in all)"] if table.height > most_rows else []


def text_width(text: str) -> int:
    """The number of terminal cells that `text` fills."""
    if text.isascii():
        return len(text)
    wide = sum(unicodedata.east_asian_width(character) in "WF" for character in text)
    return len(text) + wide - sum(bool(unicodedata.combining(character)) for character in text)


def padded(texts: Sequence[str], share_before: float = 0.0) -> list[str]:
    """The texts at one width, with this share of the spaces before each: 0.5 centres them."""
    width = max(map(text_width, texts))
    gaps = (width - text_width(text) for text in texts)
    return [
        " " * int(gap * share_before) + text + " " * (gap - int(gap * share_before))
        for gap, text in zip(gaps, texts, strict=True)
    ]


def text_table(table: pl.DataFrame, most_rows: int = MOST_ROWS) -> str:
    """A table with its numbers to the right. A last column of sentences wraps in place."""
    pairs = zip(_grid(table, most_rows), table.dtypes, strict=True)
    columns = [padded(column, 1 if dtype.is_numeric() else 0) for column, dtype in pairs]
    panels = _folded(columns) if columns and table.dtypes[-1].is_numeric() else [columns]
    return "\n".join(["\n\n".join(map(_joined, panels)), *_omitted(table, most_rows)])


def _folded(columns: list[list[str]]) -> Iterator[list[list[str]]]:
    """As many columns at a time as fit a terminal, led by the first. A pipe gets whole rows."""
    on_terminal = sys.stdout is not None and sys.stdout.isatty()
    room = shutil.get_terminal_size().columns if on_terminal else math.inf
    panel = columns[:1]
    for column in columns[1:]:
        if len(panel) > 1 and text_width("  ".join(each[0] for each in [*panel, column])) > room:
            yield panel
            panel = columns[:1]
        panel.append(column)
    yield panel


def _joined(columns: list[list[str]]) -> str:
    lines, width = [], _page_width()
    for *head, tail in zip(*columns, strict=True):
        start = "".join(f"{cell}  " for cell in head)
        room = max(width - text_width(start), 30)
        wrapped = textwrap.wrap(tail, room, break_long_words=False) if len(tail) > room else [tail]
        lines.append((start + ("\n" + " " * text_width(start)).join(wrapped)).rstrip())
    return "\n".join(lines)


def _page_width() -> int:
    return max(min(shutil.get_terminal_size((100, 24)).columns, 100), 40)


def _wrap(line: str, first: str = "") -> str:
    return textwrap.fill(
        wording.printable(line),
        _page_width(),
        initial_indent=first,
        subsequent_indent=" " * len(first),
        break_long_words=False,
        break_on_hyphens=False,
    )


def as_text(sections: Iterable[Section], notes: Sequence[str], most_rows: int = MOST_ROWS) -> str:
    """The sections with blank lines between them, then the notes."""
    parts = [
        "\n".join(map(_wrap, part.split("\n")))
        if isinstance(part, str)
        else text_table(part, most_rows)
        for part in sections
    ]
    if notes:
        parts.append("\n".join(["Notes", *(_wrap(note, "- ") for note in notes)]))
    return "\n\n".join(parts)


def html_table(table: pl.DataFrame, most_rows: int = MOST_ROWS) -> str:
    """A table with its numbers to the right and every cell escaped."""
    sides = ["right" if dtype.is_numeric() else "left" for dtype in table.dtypes]

    def row(tag: str, values: Sequence[str]) -> str:
        inner = (
            f'<{tag} style="text-align:{side}">{html.escape(value)}</{tag}>'
            for side, value in zip(sides, values, strict=True)
        )
        return f"<tr>{''.join(inner)}</tr>"

    header, *body = zip(*_grid(table, most_rows), strict=True)
    rows = "".join(row("td", values) for values in body)
    after = "".join(f"<p>{line}</p>" for line in _omitted(table, most_rows))
    return f"<table><thead>{row('th', header)}</thead><tbody>{rows}</tbody></table>{after}"


def _html_line(line: str) -> str:
    """The line escaped, with names as code. A formula keeps its backticks, which are syntax."""
    pieces = [line] if " ~ " in line else wording.split_names(line)
    escaped = enumerate(map(html.escape, pieces))
    return "".join(f"<code>{piece}</code>" if place % 2 else piece for place, piece in escaped)


def as_html(sections: Iterable[Section], notes: Sequence[str], most_rows: int = MOST_ROWS) -> str:
    """The sections and notes as a fragment of HTML."""
    parts = [
        "<p>" + "<br>".join(map(_html_line, part.split("\n"))) + "</p>"
        if isinstance(part, str)
        else html_table(part, most_rows)
        for part in sections
    ]
    if notes:
        items = "".join(f"<li>{_html_line(note)}</li>" for note in notes)
        parts.append(f"<p><b>Notes</b></p><ul>{items}</ul>")
    return html_block("".join(parts))


def html_block(inner: str) -> str:
    """Some HTML, in classes that keep a notebook from typesetting a name such as $x_1$."""
    return f'<div class="betahat tex2jax_ignore mathjax_ignore">{inner}</div>'


def html_page(fragment: str) -> str:
    """A fragment of HTML as a file that a browser opens."""
    return f'<!doctype html>\n<meta charset="utf-8">\n<title>betahat</title>\n{fragment}'

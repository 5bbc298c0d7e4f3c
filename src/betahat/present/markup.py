"""A table of text cells as plain text, Markdown, HTML or LaTeX. Users' text stays text in each."""

from __future__ import annotations

import html
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from betahat.display import html_block, padded, text_width
from betahat.wording import printable

_MARKDOWN = str.maketrans(
    {mark: f"\\{mark}" for mark in "\\`*_[]|$~^@"} | {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
)
_LATEX = str.maketrans(
    {mark: f"\\{mark}" for mark in "#$%&_{}"}
    # After the \\ that ends a row, a bare [ or * would be read as part of that command.
    | {mark: f"{{{mark}}}" for mark in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        '"': r"\texttt{\char34}",
        "²": "$^2$",
        "×": r"$\times$",
        "−": "$-$",
        "–": "--",
    }
)
# Two hyphens would be set as a dash.
_BEFORE_HYPHEN = re.compile("-(?=-)")
_SIGN = re.compile(r"-(?=\d|inf)")
_WHOLE_PART = re.compile(r"[^.e)]*")


class Cell(NamedTuple):
    """Some text. If it is a `number`, it lines up on its point and gets a true minus sign."""

    text: str = ""
    stars: int = 0
    number: bool = False

    @property
    def typeset(self) -> str:
        return _SIGN.sub("−", self.text) if self.number else printable(self.text)


Row = Sequence[Cell]


class Sheet(NamedTuple):
    """Groups of rows with a rule between them, of which the first is the head; then footnotes."""

    groups: Sequence[Sequence[Row]]
    footnotes: Sequence[str]

    @property
    def rows(self) -> list[Row]:
        return [row for group in self.groups for row in group]


def to_text(sheet: Sheet) -> str:
    """The table alone, in columns of spaces: its footnotes are for the caller to wrap."""
    labels, *others = zip(*sheet.rows, strict=True)
    columns = [padded([cell.typeset for cell in labels])]
    columns += [padded(_on_the_point(column), 0.5) for column in others]
    lines = ["   ".join(cells) for cells in zip(*columns, strict=True)]
    rule, remaining = "-" * text_width(lines[0]), iter(lines)
    parts = ("\n".join(next(remaining).rstrip() for _ in group) for group in sheet.groups)
    return f"\n{rule}\n".join(parts)


def _on_the_point(column: Sequence[Cell]) -> list[str]:
    """The cells, with the single numbers padded so that their decimal points line up."""
    texts = [printable(cell.text) + "*" * cell.stars for cell in column]
    points = {
        place: found.end()
        for place, cell in enumerate(column)
        if cell.number and ", " not in cell.text and (found := _WHOLE_PART.match(cell.text))
    }
    before = max(points.values(), default=0)
    width = max((before - point + len(texts[place]) for place, point in points.items()), default=0)
    for place, point in points.items():
        texts[place] = (" " * (before - point) + texts[place]).ljust(width)
    return texts


def _spelled(row: Row, escape: Callable[[str], str], stars: str, star: str = "*") -> list[str]:
    """Each cell's escaped text, followed by any stars in the template `stars`."""
    return [escape(c.typeset) + (stars % (star * c.stars) if c.stars else "") for c in row]


def to_markdown(sheet: Sheet) -> str:
    """A pipe table, which has a head of one row and no rules."""

    def escape(text: str) -> str:
        return text.translate(_MARKDOWN)

    cells = [_spelled(row, escape, "%s", r"\*") for row in sheet.rows]
    cells.insert(1, [":--", *[":-:"] * (len(cells[0]) - 1)])
    columns = [padded(column) for column in zip(*cells, strict=True)]
    table = "\n".join(f"| {' | '.join(row)} |" for row in zip(*columns, strict=True))
    return "\n\n".join([table, *(escape(printable(note)) for note in sheet.footnotes)])


def to_html(sheet: Sheet) -> str:
    """A fragment that needs no style sheet, so that it can be pasted anywhere."""

    def line(row: Row, head: bool) -> str:
        label, *cells = _spelled(row, html.escape, '<sup style="line-height:0">%s</sup>')
        tag, scope = ("th", ' scope="col"') if head else ("td", "")
        style = "padding:.1em .8em;text-align:"
        rest = "".join(f'<{tag}{scope} style="{style}center">{cell}</{tag}>' for cell in cells)
        return f'<tr><th scope="row" style="{style}left;font-weight:normal">{label}</th>{rest}</tr>'

    lines = ['<table style="border-collapse:collapse;border-block:2px solid">']
    for place, group in enumerate(sheet.groups):
        tag = "tbody" if place else "thead"
        rows = (line(row, head=not place) for row in group)
        lines += [f'<{tag} style="border-top:1px solid">', *rows, f"</{tag}>"]
    notes = (f"<p><small>{html.escape(printable(note))}</small></p>" for note in sheet.footnotes)
    return html_block("\n".join(["", *lines, "</table>", *notes, ""]))


def to_latex(sheet: Sheet) -> str:
    """A `tabular` for the booktabs package, with the footnotes in a paragraph below it."""

    def escape(text: str) -> str:
        return "-{}".join(piece.translate(_LATEX) for piece in _BEFORE_HYPHEN.split(text))

    def lines(group: Iterable[Row]) -> str:
        return "\n".join(
            " & ".join(_spelled(row, escape, r"\rlap{$^{%s}$}")) + r" \\" for row in group
        )

    parts = [
        rf"\begin{{tabular}}{{l{'c' * (len(sheet.rows[0]) - 1)}}}",
        r"\toprule",
        "\n\\midrule\n".join(map(lines, sheet.groups)),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    if notes := " ".join(escape(printable(note)) for note in sheet.footnotes):
        parts.append(rf"\par\smallskip{{\footnotesize {notes}\par}}")
    return "\n".join(parts)

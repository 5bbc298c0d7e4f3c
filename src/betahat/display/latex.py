"""A document as LaTeX, whole or to put inside another. Its tables need the booktabs package."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

from betahat.display.document import Document, Part, spans
from betahat.display.table import DisplayTable, Entry, Row, panels

# pdfLaTeX has these characters only as mathematics.
_SYMBOLS = {"²": "^2", "−": "-", "×": r"\times", "±": r"\pm", "√": r"\surd"}
_SYMBOLS |= {"≤": r"\le", "≥": r"\ge", "≠": r"\ne", "≈": r"\approx", "∞": r"\infty", "→": r"\to"}
_SYMBOLS |= {mark: f"_{digit}" for digit, mark in enumerate("₀₁₂₃₄₅₆₇₈₉")}
_SYMBOLS |= {mark: f"^{sign}" for mark, sign in zip("⁰⁴⁵⁶⁷⁸⁹⁺⁻", "0456789+-", strict=True)}
_GREEK = {
    letter: "\\" + (str.title if letter.isupper() else str.lower)(name.replace("LAMDA", "LAMBDA"))
    for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
    for name in unicodedata.name(letter).split()[-1:]
}
_ESCAPES = str.maketrans(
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
        "–": "--",
        "\u2003": r"\quad{}",
    }
    | {mark: f"${symbol}$" for mark, symbol in (_SYMBOLS | _GREEK).items()}
)
# Two hyphens would be set as a dash.
_BEFORE_HYPHEN = re.compile("-(?=-)")
# A column with a longer cell is set as a paragraph, so that it wraps.
_LONGEST_CELL = 60
# In a word this long, a line may break after an underscore, a full stop or a colon.
_LONG_WORD = re.compile(r"\S{30,}")
_JOINT = re.compile(r"(?<=\\_)|(?<=[.:])(?=[^\W\d])")
# The characters across a page, in the usual type and in a footnote's, and the rows down it.
_ACROSS, _ACROSS_IF_SMALL, _MOST_ROWS = 88, 110, 48
_HEADINGS = (r"{\LARGE\bfseries %s\par}\bigskip", r"\section*{%s}", r"\subsection*{%s}")


def write(document: Document) -> str:
    """Paragraphs and `tabular`s, then the notes as a list."""
    parts = [
        " \\\\\n".join(_line(each) for each in block.split("\n") if each.strip())
        if isinstance(block, str)
        else _table(block)
        for block in document.blocks
    ]
    if document.notes:
        items = (rf"\item {_line(note)}" for note in document.notes)
        parts.append("\n".join([r"\textbf{Notes}", r"\begin{itemize}", *items, r"\end{itemize}"]))
    return "\n\n\\medskip\\noindent\n".join(parts)


def article(parts: Iterable[Part]) -> str:
    """A whole file, with a heading for each part."""
    texts = [
        r"\documentclass{article}",
        r"\usepackage[T1]{fontenc}",
        r"\usepackage[margin=2.2cm]{geometry}",
        r"\usepackage{booktabs}",
        r"\setlength{\parindent}{0pt}",
        r"\begin{document}",
    ]
    for level, heading, document in parts:
        texts += [_HEADINGS[level] % _line(heading), write(document)]
    return "\n".join([*texts, r"\end{document}", ""])


def _escape(text: str) -> str:
    return "-{}".join(piece.translate(_ESCAPES) for piece in _BEFORE_HYPHEN.split(text))


def _breakable(text: str) -> str:
    escaped = _escape(text)
    return _JOINT.sub(r"\\hspace{0pt plus 1pt}", escaped) if _LONG_WORD.search(text) else escaped


def _line(text: str) -> str:
    pieces = ((_breakable(piece), is_name) for piece, is_name in spans(text))
    return "".join(rf"\texttt{{{text}}}" if is_name else text for text, is_name in pieces)


def _cell(cell: Entry) -> str:
    escape = _breakable if len(cell.text) > _LONGEST_CELL else _escape
    return escape(cell.typeset) + (rf"\rlap{{$^{{{'*' * cell.stars}}}$}}" if cell.stars else "")


def _rows(rows: Sequence[Row]) -> str:
    return "\n".join(" & ".join(map(_cell, row)) + r" \\" for row in rows)


def _table(table: DisplayTable) -> str:
    whole = "\n\n\\medskip\\noindent\n".join(map(_tabular, _pieces(table)))
    if notes := " ".join(map(_line, table.footnotes)):
        return f"{whole}\n\\par\\smallskip{{\\footnotesize {notes}\\par}}"
    return whole


def _pieces(table: DisplayTable) -> Iterator[DisplayTable]:
    """A `tabular` runs off the page unseen, so a plain table is cut into parts that fit.

    One with several groups of rows, such as a table of models, stays whole for a paper's float.
    """
    if len(table.body) != 1:
        yield table
        return
    for panel in panels(_widths(table), _ACROSS_IF_SMALL):
        part = table.select(panel)
        (rows,) = part.body
        for start in range(0, max(len(rows), 1), _MOST_ROWS):
            yield part._replace(body=[rows[start : start + _MOST_ROWS]])


def _longest(table: DisplayTable) -> list[int]:
    return [max(len(cell.text) for cell in column) for column in zip(*table.rows, strict=True)]


def _widths(table: DisplayTable) -> list[int]:
    """In characters, with the gap between columns. A paragraph takes 0.4 of the line."""
    return [2 + (length if length <= _LONGEST_CELL else 40) for length in _longest(table)]


def _tabular(table: DisplayTable) -> str:
    columns = "".join(
        r"p{0.4\linewidth}" if length > _LONGEST_CELL else side[0]
        for length, side in zip(_longest(table), table.alignments, strict=True)
    )
    rows = "\n\\midrule\n".join(map(_rows, table.groups))
    tabular = "\n".join(
        [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", rows, r"\bottomrule", r"\end{tabular}"]
    )
    if (width := sum(_widths(table))) <= _ACROSS:
        return tabular
    size = "footnotesize" if width <= _ACROSS_IF_SMALL else "scriptsize"
    return rf"{{\{size}\setlength{{\tabcolsep}}{{3pt}}{tabular}}}"

"""A report's contents as a web page, for Word or Excel, or in Markdown or LaTeX."""

from __future__ import annotations

import base64
import re
from collections.abc import Callable, Iterator

from betahat import __version__
from betahat.display import Document, latex, markdown
from betahat.display.document import Part
from betahat.display.html import grid
from betahat.display.table import DisplayTable
from betahat.present.page.blocks import (
    Chapter,
    Contents,
    Exhibit,
    Paragraph,
    Picture,
    Points,
    ReportBlock,
    Topics,
)
from betahat.wording import printable, split_names

CLOSING = "For the analyst"
_EQUATION = re.compile(r"\b([pF]) ([=<]) (?=\d)")


def as_html(contents: Contents) -> str:
    import jinja2
    from markupsafe import Markup

    def shown(value: object) -> object:
        return value if isinstance(value, Markup) else printable(str(value))

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("betahat.present"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "kind": lambda block: type(block).__name__,
        "split_names": split_names,
        "grid": lambda table: Markup(grid(table, styled=False)),
        "unbroken": lambda text: _EQUATION.sub("\\1\xa0\\2\xa0", text),
        "base64": lambda png: base64.b64encode(png).decode(),
    }
    template = environment.get_template("report.html")
    return template.render(contents._asdict(), closing=CLOSING, version=__version__)


def _front(contents: Contents) -> list[str]:
    facts = ". ".join(f"{label}: {value}" for label, value in contents.facts)
    return list(filter(None, [contents.subtitle, f"{facts}."]))


def _outline(contents: Contents) -> Iterator[tuple[int, Chapter]]:
    """Each chapter with its level. The closing ones come under a heading of their own."""
    yield from ((1, chapter) for chapter in contents.chapters if not chapter.closing)
    yield 1, Chapter("", CLOSING, [])
    yield from ((2, chapter) for chapter in contents.chapters if chapter.closing)


def _plain(block: ReportBlock) -> Iterator[str | DisplayTable]:
    """A block as paragraphs and tables, which leaves out a picture."""
    match block:
        case Paragraph(text=text, opening=opening):
            yield f"{opening}: {text}" if opening else text
        case Points():
            yield from block.items
        case Topics():
            yield from (f"{topic}: {text}" for topic, text in block.items)
        case Exhibit():
            yield from (f"{block.title}. {block.caption}", block.table)


def _document(chapter: Chapter) -> Document:
    return Document([part for block in chapter.blocks for part in _plain(block)])


def as_word(contents: Contents) -> bytes:
    from betahat.display.word import WordFile

    file = WordFile()
    file.heading(contents.title, 0)
    file.add(Document(_front(contents)))
    for level, chapter in _outline(contents):
        file.heading(chapter.heading, level)
        for block in chapter.blocks:
            match block:
                case Paragraph():
                    file.paragraph(block.text, opening=block.opening)
                case Points():
                    for item in block.items:
                        file.paragraph(item, "List Bullet", small=block.role == "notes")
                case Topics():
                    for topic, text in block.items:
                        file.paragraph(text, opening="".join(split_names(topic)))
                case Exhibit():
                    file.caption(block.title, block.caption)
                    file.table(block.table)
                case Picture(image=image):
                    file.caption(block.title, f"{block.caption} {image.caption}".strip())
                    file.pictures([(p.png, p.width, p.words) for p in image.panels], image.columns)
    return file.content()


def as_excel(contents: Contents) -> bytes:
    from betahat.display.excel import workbook

    sheets = {chapter.heading: _document(chapter) for chapter in contents.chapters}
    first = contents.chapters[0].heading
    sheets[first] = Document([contents.title, *_front(contents), *sheets[first].blocks])
    return workbook({name: sheet for name, sheet in sheets.items() if sheet.blocks})


def _parts(contents: Contents) -> list[Part]:
    """The title with what lies beneath it, and then each chapter."""
    chapters = (Part(level, each.heading, _document(each)) for level, each in _outline(contents))
    return [Part(0, contents.title, Document(_front(contents))), *chapters]


WRITERS: dict[str, Callable[[Contents], str | bytes]] = {
    ".html": as_html,
    ".htm": as_html,
    ".docx": as_word,
    ".xlsx": as_excel,
    ".md": lambda contents: markdown.article(_parts(contents)),
    ".tex": lambda contents: latex.article(_parts(contents)),
}
WITH_PICTURES = (as_html, as_word)

"""Several fits in one table, as papers print them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import polars as pl

from betahat.data.source import as_names
from betahat.data.write import PathLike
from betahat.display import Document, Section, html, latex, markdown, text
from betahat.display.table import DisplayTable, Entry
from betahat.errors import BetahatError, check_choice, check_count
from betahat.fit.fit import Fit, check_fit
from betahat.notes import Note, option
from betahat.present.export import export, write_as
from betahat.present.model_table.coefficients import CoefficientRows
from betahat.present.model_table.foot import foot_rows, measures
from betahat.present.model_table.footnotes import fit_notes, hidden_notes, ratio_note
from betahat.present.model_table.layouts import SHOWN, TableStyle
from betahat.present.model_table.unadjusted import (
    UNADJUSTED,
    merged,
    one_predictor_fits,
    unadjusted_note,
)
from betahat.questions.vocabulary import Vocabulary
from betahat.results import Result

SUFFIXES = {"text": ".txt", "markdown": ".md", "html": ".html", "latex": ".tex"}


@dataclass(frozen=True, eq=False, repr=False)
class SideBySide(Result):
    """A table of models. `table` has the numbers: `model`, then an estimate table's columns."""

    title: ClassVar[str] = "Coefficients, model by model"

    names: tuple[str, ...]
    level: float
    statistics: pl.DataFrame
    table: pl.DataFrame
    notes: tuple[Note, ...]
    layout: DisplayTable = field(repr=False)
    files: tuple[str, ...] = field(repr=False)
    exponentiated: bool = False

    @property
    def input_files(self) -> Sequence[str]:
        return self.files

    @property
    def labels(self) -> tuple[str, ...]:
        """A name for each row of `table`, which a plot of it uses."""
        return tuple(f"{term} in {model}" for term, model in self.table["term", "model"].rows())

    def sections(self) -> Iterator[Section]:
        yield self.layout

    def document(self, most_rows: int | None = None, *, typed: bool = False) -> Document:
        """The table alone, since its footnotes hold the notes."""
        return Document([self.layout])

    def to_text(self) -> str:
        """The table in columns of spaces."""
        return text.write(self.document())

    def to_markdown(self) -> str:
        """A pipe table."""
        return markdown.write(self.document())

    def to_html(self) -> str:
        """A fragment of HTML."""
        return html.fragment(self.document())

    def to_latex(self) -> str:
        """A `tabular`, which needs the booktabs package."""
        return latex.write(self.document())

    def render(self, format: str = "text") -> str:
        """The table as "text", "markdown", "html" or "latex"."""
        return str(getattr(self, f"to_{check_choice('format', format, SUFFIXES)}")())

    def save(self, path: PathLike, format: str | None = None) -> None:
        """Write the table in one of `render`'s formats, or else as `export` would."""
        if format is None:
            export(self, path)
        else:
            write_as(self, path, SUFFIXES[check_choice("format", format, SUFFIXES)])


def side_by_side(
    *fits: Fit,
    names: Sequence[str] | None = None,
    terms: str | Sequence[str] | None = None,
    labels: Mapping[str, str] | None = None,
    show: str = "se",
    stars: bool = False,
    statistics: str | Sequence[str] | None = None,
    digits: int = 3,
    level: float | None = None,
    exponentiate: bool | None = None,
    layout: str = "stacked",
    unadjusted: bool = False,
) -> SideBySide:
    """A column for each fit and a row for each coefficient, each under its fit's own covariance.

    The result prints as text, and has `to_markdown`, `to_html`, `to_latex` and `save`.

    Args:
        fits: The fits.
        names: A heading for each. By default they are numbered.
        terms: The coefficients or whole terms to show, in order. The rest are marked as included.
        labels: What to call a coefficient, a variable or a response, by its name.
        show: What goes under each estimate: "se", "ci", "t", "p" or "none".
        stars: Mark p-values below 0.05, 0.01 and 0.001.
        statistics: The rows at the foot, from "n", "r2", "adj_r2", "within_r2", "first_stage_f",
            "sigma", "deviance", "dispersion", "theta", "loglik", "aic" and "bic". By default, those
            that suit the fits.
        digits: The significant digits of a row's largest estimate.
        level: The intervals' confidence level; by default the first fit's.
        exponentiate: Show exp(β), such as odds ratios, as `intervals` does. By default, only in
            the medical layout, and if every fit's coefficients are the logs of ratios.
        layout: "stacked" puts what `show` says under each estimate. "medical" gives each fit an
            estimate (interval) and a p-value side by side, without the intercept.
        unadjusted: Lead with a column in which each of the last fit's predictors is fitted alone.
    """
    if len(fits) == 1 and isinstance(fits[0], (list, tuple)):
        fits = tuple(fits[0])
    if not fits:
        raise BetahatError("Give the fits to set side by side: side_by_side(first, second).")
    for fit in fits:
        check_fit(fit, "side_by_side")
    headings = _headings(names, len(fits))
    medical = check_choice("layout", layout, ("stacked", "medical")) == "medical"
    level = fits[0].level if level is None else level
    if exponentiate is None:
        exponentiate = medical and all(fit.ratio_name for fit in fits)
    show, stars = check_choice("show", show, SHOWN), check_choice("stars", stars, (False, True))
    digits = min(check_count("digits", digits), 17)
    style = TableStyle(medical, show, stars, digits, level, exponentiate)
    measured = measures(fits, "n" if medical and statistics is None else statistics)

    matched = CoefficientRows(fits, level, as_names(terms), labels, exponentiate)
    if medical and not terms:
        matched.rows = [line for line in matched.rows if line.name != "Intercept"] or matched.rows
    lines, columns, foot = matched.rows, headings, list(foot_rows(fits, matched, measured))
    notes = [ratio_note(fits)] if exponentiate and not medical else []
    notes += hidden_notes(matched)
    if singles := one_predictor_fits(fits[-1]) if unadjusted else []:
        if UNADJUSTED in headings:
            raise BetahatError(f"`{UNADJUSTED}` heads the first column. Name the fits otherwise.")
        lines, columns = merged(lines, singles, level, exponentiate), (UNADJUSTED, *headings)
        foot = [[label, Entry(), *cells] for label, *cells in foot]
        notes.append(unadjusted_note(singles))
    notes += fit_notes(fits, headings, measured, matched)

    sources, words = [*singles[:1], *fits], Vocabulary(matched.labels)
    responses = [matched.labels.get(fit.design.response, fit.design.response) for fit in sources]
    head = [[Entry(), *map(Entry, columns)], [Entry("Response"), *map(Entry, responses)]]
    numbers = [
        {"model": heading, **coefficient.values, "term": line.name}
        for line in lines
        for heading, coefficient in zip(columns, line.coefficients, strict=True)
        if coefficient
    ]
    return SideBySide(
        columns,
        level,
        pl.DataFrame({"model": headings} | measured),
        pl.DataFrame(numbers, {"model": pl.String, **fits[0].table.schema}),
        tuple(notes),
        style.table(sources, head, lines, foot, [words.plain(note.text) for note in notes]),
        tuple(file for fit in fits for file in fit.input_files),
        bool(exponentiate),
    )


def _headings(names: Sequence[str] | None, count: int) -> tuple[str, ...]:
    if names is None:
        return tuple(f"({place})" for place in range(1, count + 1))
    headings = as_names(names)
    if not len(set(headings)) == len(headings) == count:
        raise BetahatError(
            option("names") + f" must give one name to each fit, all different: {count} in all."
        )
    return headings

"""What a fit says, in sentences."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from betahat.data.source import as_names
from betahat.display import Section
from betahat.errors import BetahatError, check_fraction
from betahat.fit.fit import Fit, check_fit
from betahat.formula.design import CodedTerm
from betahat.inference.marginal.axes import Predictors
from betahat.notes import Note
from betahat.questions.explaining.comparisons import ComparedFinding, Comparer
from betahat.questions.explaining.conclusions import Conclusion, conclusion
from betahat.questions.explaining.differences import Statement, statements
from betahat.questions.explaining.findings import Finder
from betahat.questions.explaining.intercept import intercept_sentence
from betahat.questions.explaining.notes import reading_notes
from betahat.questions.explaining.overall import overall_sentences, overall_unclear
from betahat.questions.explaining.sentences import Sentences
from betahat.questions.outcome import Outcome
from betahat.questions.vocabulary import ByName, Vocabulary
from betahat.results import Result, estimate_table
from betahat.wording import counted


@dataclass(frozen=True, eq=False, repr=False)
class Explanation(Result):
    """A fit in words. Names are in backticks.

    Attributes:
        sentences: The overall association, each predictor in turn, and then the intercept.
        topics: For each sentence, its predictor, or "overall" or "Intercept".
        table: An estimate table of every comparison that is stated, on the model's scale.
        quantity: What those estimates are, as for the axis of a plot.
        measure: How the conclusions' sizes are told.
        conclusions: One sentence for each predictor, with the test of all its terms.
    """

    title: str
    sentences: tuple[str, ...]
    topics: tuple[str, ...]
    table: pl.DataFrame
    notes: tuple[Note, ...]
    level: float
    quantity: str = field(repr=False)
    measure: Outcome = field(repr=False)
    conclusions: tuple[Conclusion, ...] = field(repr=False)

    def sections(self) -> Iterator[Section]:
        yield self.title
        yield from self.sentences


def explain(
    fit: Fit,
    *,
    focus: str | Sequence[str] | None = None,
    level: float | None = None,
    labels: ByName = None,
    units: ByName = None,
) -> Explanation:
    """Each predictor's association with the response, in the data's units and with its interval.

    A predictor is described as a whole, through all its terms: by a slope, by a 10% increase if it
    is logged, between percentiles if it is curved, or against its reference level. Under an
    interaction this is done at each level, or at typical values, of the other predictor.
    A generalised linear model is told in chances, rates or means, and then by its own ratio.

    Args:
        fit: The fit.
        focus: The predictors to describe. By default all are, with the overall association and
            the intercept.
        level: The confidence level; by default the fit's.
        labels: What to call the variables, by name. By default, a Stata or SPSS file's labels.
        units: What they are measured in, such as {"weight": "kg"}.
    """
    check_fit(fit, "explain")
    level = fit.level if level is None else check_fraction("level", level)
    vocabulary = Vocabulary.of(fit, labels, units)
    said = explanation(fit, as_names(focus), level, vocabulary)
    sentences, notes = map(vocabulary.text, said.sentences), map(vocabulary.note, said.notes)
    return replace(said, sentences=tuple(sentences), notes=tuple(notes))


def explanation(
    fit: Fit, focus: Sequence[str], level: float, vocabulary: Vocabulary
) -> Explanation:
    """As `explain`, but the names in backticks are still those of the columns."""
    known = Predictors(fit)
    estimated = [name for node in fit.design.formula.variables for name in known.of(node)]
    names = list(dict.fromkeys(map(known.resolve, focus) if focus else estimated))
    comparer, finder = Comparer(known, level, vocabulary), Finder(known, names)
    outcome, overall = comparer.outcome, not focus or fit.constant_response
    opening = overall_sentences(fit, estimated, outcome) if overall else ()
    said = [("overall", text) for text in opening]
    stated = [each for each in statements(fit, outcome) if _columns(each.term).intersection(names)]
    described, conclusions, notes = [], [], list(fit.caveats)
    for name in () if fit.constant_response else _still_to_describe(fit, names, stated):
        try:
            compared = comparer.compared(finder.finding(name))
        except BetahatError as error:
            own = [f"`{name}` cannot be described here."]
            notes.append(Note("not_described", own[0], str(error)))
            conclusions.append(Conclusion(name, math.nan, own[0], (), own))
        else:
            own = list(Sentences(comparer, compared))
            described.append(compared)
            conclusions.append(conclusion(comparer, compared, own))
        said += [(name, text) for text in own]
    for term, (first, *rest), *_ in stated:
        said += [(term.name, text) for text in (first, *rest)]
        conclusions.insert(0, Conclusion(term.name, math.nan, first, (), rest, _columns(term)))
    if not focus and fit.design.formula.intercept and fit.reported.estimable[0]:
        said.append(("Intercept", intercept_sentence(known, level)))
    topics, sentences = zip(*said, strict=True) if said else ((), ())
    title = f"What the fit of {vocabulary.label(fit.design.response) or 'the response'} says, from "
    title += counted(fit.n, "row") + (f" where {fit.subset}" if fit.subset else "")
    unclear = overall and overall_unclear(fit, level)
    notes += reading_notes(comparer, names, described, stated, unclear=unclear)
    table = _table(described, stated, level)
    return Explanation(
        title,
        sentences,
        topics,
        table,
        tuple(notes),
        level,
        _quantity(fit),
        comparer.measure,
        tuple(conclusions),
    )


def _quantity(fit: Fit) -> str:
    if fit.link.generalized and not fit.link.linear:
        return f"Difference on the {fit.link.function} scale"
    return f"Difference in `{fit.design.response}`" if fit.design.response else "Difference"


def _table(
    described: Sequence[ComparedFinding], stated: Sequence[Statement], level: float
) -> pl.DataFrame:
    rows = [
        (compared.finding.axis.name, each.label, each.effect.estimate, each.std_error, each.df)
        for compared in described
        for each in compared.stated
    ]
    for term, _, label, found in stated:
        rows.append(
            (term.name, label, found.estimate[0], found.std_error[0], np.ravel(found.df)[0])
        )
    variables, labels, *numbers = zip(*rows, strict=True) if rows else [()] * 5
    estimate, std_error, df = np.array(numbers, float)
    table = estimate_table(labels, estimate, std_error, df, level)
    return table.with_columns(pl.Series("variable", variables, pl.String))


def _columns(term: CodedTerm) -> set[str]:
    return {name for node in term.variables for name in node.columns()}


def _still_to_describe(fit: Fit, names: Sequence[str], stated: Sequence[Statement]) -> list[str]:
    """Beside absorbed effects, a difference in differences may be all that its parts estimate."""
    if not fit.absorbed:
        return list(names)
    told = [each.term for each in stated]
    rest = [t for t in fit.design.terms if t not in told and fit.solution.kept[t.columns].any()]
    done = set[str]().union(*map(_columns, told)).difference(*map(_columns, rest))
    return [name for name in names if name not in done]

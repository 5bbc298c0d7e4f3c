"""Gathering a report's parts, and the reason for each that a fit cannot give."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from betahat.diagnostics.check import Checks, check
from betahat.diagnostics.vif import vif
from betahat.errors import BetahatError
from betahat.fit.diagnosis import MINOR, PROBLEM
from betahat.fit.fit import Fit
from betahat.formula.syntax import Node
from betahat.inference.anova import Anova, anova
from betahat.inference.differences import event_studies
from betahat.inference.marginal.axes import Predictors
from betahat.notes import Note, option
from betahat.present.embedding import embedded
from betahat.present.page import answers, closing, summary, tables
from betahat.present.page.answers import Answer
from betahat.present.page.blocks import (
    Chapter,
    Contents,
    Paragraph,
    Picture,
    Points,
    ReportBlock,
    Topics,
    for_readers,
)
from betahat.present.plots import labelled_plot
from betahat.questions.explaining.explain import Explanation, explanation
from betahat.questions.explaining.overall import overall_sentences
from betahat.questions.optimizing.optimize import Optimum
from betahat.questions.outcome import Outcome, chance_of
from betahat.questions.vocabulary import Vocabulary
from betahat.questions.what_if import WhatIf
from betahat.results import Result
from betahat.wording import counted

T = TypeVar("T")
Blocks = Iterator[ReportBlock | None]

# Past these, a report describes and draws the predictors with the strongest evidence.
_MOST_DESCRIBED, _MOST_DRAWN = 30, 6
# Notes on an answer that its own sentence, or the part on the predictors, has covered.
_SAID_ALREADY = ("association", "model_scale")


class ReportBuilder:
    """Makes a report's parts, with pictures if they are to be `drawn`.

    Attributes:
        left_out: A note on each part that the fit could not give. Its remedy is the reason in full.
    """

    def __init__(
        self, fit: Fit, focus: Sequence[str], weights: str, vocabulary: Vocabulary, *, drawn: bool
    ) -> None:
        self._fit, self._known, self._weights = fit, Predictors(fit), weights
        self._vocabulary, self._drawn = vocabulary, drawn
        self._focus = list(dict.fromkeys(map(self._known.resolve, focus)))
        self._predictors = self._predictors_of(fit.design.formula.variables)
        self._interacting = any(map(self._known.partners, self._predictors))
        self.left_out: list[Note] = []
        self._said: set[str] = {note.text for note in fit.caveats}

    def _predictors_of(self, variables: Iterable[Node]) -> list[str]:
        """The predictors that these variables of the formula are made from."""
        return list(dict.fromkeys(name for node in variables for name in self._known.of(node)))

    def _attempt(self, what: str, make: Callable[[], T]) -> T | None:
        try:
            return make()
        except BetahatError as error:
            why = "not available for this fit" + ", which has no rows" * (self._fit.rows is None)
            self.left_out.append(Note("left_out", f"{what}: {why}.", str(error)))
            return None

    def _notes(self, notes: Iterable[Note]) -> Points | None:
        """Those that the report has not yet given."""
        texts = list(dict.fromkeys(note.text for note in notes if note.text not in self._said))
        self._said.update(texts)
        return Points(texts) if texts else None

    def contents(
        self, title: str | None, subtitle: str, changes: Sequence[WhatIf], optima: Sequence[Optimum]
    ) -> Contents:
        fit, words = self._fit, self._vocabulary
        tests = self._attempt("Tests of terms", lambda: anova(fit)) if fit.design.terms else None
        described = self._focus or self._strongest(tests, _MOST_DESCRIBED, "Sentences")
        everything = not self._focus and described == self._predictors
        said = explanation(fit, () if everything else described, fit.level, words)
        checks = self._attempt("Checks", lambda: check(fit))
        moves = [answers.change(fit, each, words) for each in changes]
        choices = [answers.optimum(fit, each, words) for each in optima]
        chapters = [
            self._chapter("findings", "Findings", self._findings(said, checks, moves, choices)),
            self._chapter("details", "Each predictor", self._details(said, tests)),
            self._chapter("what-if", "What if", self._changes(moves)),
            self._chapter("optimum", "Best choice", self._optima(optima, choices)),
        ]
        last = [
            self._chapter("checks", "Checks", self._checks(checks)),
            self._chapter("tables", "Tables", self._tables(tests)),
            self._chapter("method", "Method", closing.method(fit)),
        ]
        if self.left_out:
            last.append(Chapter("left-out", "Left out", [Points([n.text for n in self.left_out])]))
        chapters += (chapter._replace(closing=True) for chapter in last)
        return Contents(
            summary.title(fit, self._focus or self._predictors, words) if title is None else title,
            subtitle,
            list(summary.facts(fit, checks.findings if checks else ())),
            [chapter for chapter in chapters if chapter.blocks],
        )

    def _chapter(self, anchor: str, heading: str, blocks: Iterable[ReportBlock | None]) -> Chapter:
        shown = [for_readers(block, self._vocabulary.text) for block in blocks if block]
        return Chapter(anchor, heading, shown)

    def _strongest(self, tests: Anova | None, most: int, what: str) -> list[str]:
        """The focus, or else every predictor; of too many, those with the best evidence."""
        names = list(self._focus or self._predictors)
        if len(names) <= most:
            return names
        chosen, how = names[:most], "the first"
        if tests and not self._focus:
            terms = {term.name: term.variables for term in self._fit.design.terms}
            table = tests.table.drop_nulls("p_value").drop_nans("p_value")
            order = table.sort("p_value", "statistic", descending=[False, True])["term"]
            ranked = self._predictors_of(node for term in order for node in terms.get(term, ()))
            best = list(dict.fromkeys([*ranked, *names]))[:most]
            chosen, how = [name for name in names if name in best], "the most clearly associated"
        text = f"{what} cover {most} of the {len(names):,} predictors: {how}."
        self.left_out.append(Note("left_out", text, option("focus") + " chooses others."))
        return chosen

    def _findings(
        self,
        said: Explanation,
        checks: Checks | None,
        changes: Sequence[Answer],
        optima: Sequence[Answer],
    ) -> Blocks:
        fit, leading = self._fit, [each for each in said.conclusions if each.covers]
        covered = {name for each in leading for name in each.covers}
        found = [each for each in said.conclusions if not (each.covers or each.name in covered)]
        others = len(self._predictors) - len(found)
        verdict = summary.verdict(fit, found, others > 0)
        if not self._focus and len(self._predictors) > _MOST_DESCRIBED:
            rest = counted(len(self._predictors) - _MOST_DESCRIBED, "predictor")
            verdict += f" That leaves {rest} with less evidence, for which see the tables."
        lead = [each.sentence for each in leading] if said.conclusions else said.sentences
        yield from (Paragraph(text, "lead") for text in (" ".join(lead), verdict.strip()) if text)
        yield Points(summary.sizes(fit, found), "points") if found else None
        yield from (Paragraph(each.sentence, "answer", "What if") for each in changes)
        yield from (Paragraph(each.sentence, "answer", "Best choice") for each in optima)
        doubts = [each.doubt for each in (*changes, *optima) if each.doubt]
        findings = checks.findings if checks else ()
        if caveat := next(
            summary.caveats(fit, said.conclusions, findings, said.notes, doubts), None
        ):
            self._said.add(caveat)
            yield Paragraph(caveat, "caution", "Read with care")

    def _details(self, said: Explanation, tests: Anova | None) -> Blocks:
        fit = self._fit
        if not said.conclusions:
            return
        outcome = Outcome.of(fit, fit.level, self._vocabulary)
        if overall := overall_sentences(fit, self._predictors, outcome, tested=False):
            yield Paragraph(" ".join(overall))
        yield from self._effects(self._strongest(tests, _MOST_DRAWN, "Plots"))
        yield tables.comparisons(said, self._vocabulary, held=len(self._predictors) > 1)
        if remarks := [(f"`{c.name}`", " ".join(c.remarks)) for c in said.conclusions if c.remarks]:
            yield Topics(remarks)
        yield from self._groups()
        yield self._notes(said.notes)

    def _picture(
        self,
        title: str,
        kind: str | None,
        caption: str = "",
        of: Result | None = None,
        **options: Any,
    ) -> Picture | None:
        def draw() -> Picture:
            figure = labelled_plot(of or self._fit, kind, self._vocabulary, options)
            return Picture(title, caption, embedded(figure))

        return self._attempt(f"The plot “{title}”", draw) if self._drawn else None

    def _effects(self, names: Sequence[str]) -> Blocks:
        """Under an interaction, only curves at several values of the partner tell the truth."""
        fit, interacting = self._fit, self._interacting
        if study := next(event_studies(fit), None):
            # Predictions along the periods would leave out the absorbed trend, and mislead.
            yield self._picture("The gap between the groups in each period", "event_study")
            drawn = self._predictors_of(study.term.variables)
            if not (names := [name for name in names if name not in drawn]):
                return
        options: dict[str, Any] = {"terms": names, "weights": self._weights}
        if interacting or fit.rows is None:
            yield self._picture("What the model predicts", "effects", **options)
        else:
            options["terms"] = None if names == self._predictors else names
            yield self._picture("The data and the fit", "fit", **options)
        if not interacting and (fit.ratio_name or not fit.ranges or fit.absorbed):
            null = 1 if fit.ratio_name else "zero"
            caption = f"An interval that crosses {null} could be an increase or a decrease."
            yield self._picture("The estimates and their uncertainty", "coefficients", caption)

    def _groups(self) -> Blocks:
        if multilevel := self._fit.multilevel:
            if multilevel.factors[0].slopes:
                yield self._picture("Each group's own line", "groups")
            caption = "Each dot is how far one group is estimated to lie from the average."
            yield self._picture("How the groups differ", "group_effects", caption)

    def _changes(self, changes: Sequence[Answer]) -> Blocks:
        for each in changes:
            yield each.exhibit
            yield self._own_notes(each)

    def _optima(self, optima: Sequence[Optimum], choices: Sequence[Answer]) -> Blocks:
        for result, each in zip(optima, choices, strict=True):
            yield each.exhibit
            yield self._own_notes(each)
            yield self._picture("Around the best choice", None, of=result)

    def _own_notes(self, answer: Answer) -> Points | None:
        caveats = self._fit.caveats
        texts = [n.text for n in answer.notes if n.code not in _SAID_ALREADY and n not in caveats]
        return Points(texts) if texts else None

    def _checks(self, checks: Checks | None) -> Blocks:
        fit = self._fit
        if checks:
            yield closing.checks(checks.findings)
            yield self._notes(checks.notes)
        if chance_of(fit):
            yield self._picture("Do the predicted chances come true?", "calibration")
        else:
            caption = "A sound model leaves no curve or funnel, and no row far from the rest."
            yield self._picture("What the model leaves unexplained", "residuals", caption)
        doubts = (
            [f.check.name for f in checks.findings if f.verdict in (MINOR, PROBLEM)]
            if checks
            else []
        )
        if "collinearity" in doubts and (found := self._attempt("Overlap", lambda: vif(fit))):
            yield tables.overlap(found, self._vocabulary)

    def _tables(self, tests: Anova | None) -> Blocks:
        fit, words = self._fit, self._vocabulary
        if not self._interacting:  # or a main effect's ratio would pass for the whole of it
            yield tables.ratios(fit, words)
        yield tables.coefficients(fit, words)
        yield tables.components(fit)
        # A term of one column has its test beside its coefficient.
        if tests and any(len(term.columns) > 1 for term in fit.design.terms):
            yield tables.tests(tests, words)
        yield tables.ranges(fit, words) if fit.ranges else None

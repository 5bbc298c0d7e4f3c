"""A finding's comparisons: what each compares, in words, and its size on each scale."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from betahat.formula.functions import unwrapped
from betahat.inference.marginal.axes import Predictors
from betahat.questions.causes import instrumented
from betahat.questions.explaining.averages import Averages, Pair
from betahat.questions.explaining.findings import MOST_LEVELS, RATIO, Finding, View
from betahat.questions.explaining.sizes import Size, Subject
from betahat.questions.outcome import Difference, Outcome
from betahat.questions.vocabulary import Vocabulary
from betahat.results import estimate_table
from betahat.wording import percent

# Only known words lose their s, which "ms" and "Celsius" must keep.
_ONE_OF_A_PLURAL = re.compile(
    r"( of 1 (?:year|month|week|day|hour|minute|second|point|degree|dollar|euro|pound|mile))s\b"
)


class Comparison(NamedTuple):
    """A difference on the model's scale.

    Attributes:
        label: Its name in the table.
        group: The place of the moderator's value at which it is made.
        vanishes: Whether it is exactly zero, by the model's form or because the fit is perfect.
    """

    subject: Subject
    label: str
    group: int
    effect: Difference
    std_error: float
    df: float
    vanishes: bool


class ComparedView(NamedTuple):
    """A view's comparisons. It has none if they are too many.

    Attributes:
        pairs: For a model that is told in `Averages`, the two means of each.
        sizes: The comparisons as they are told together; none if they cannot share a sentence.
    """

    view: View
    comparisons: Sequence[Comparison] = ()
    pairs: Sequence[Pair] = ()
    sizes: Sequence[Size] = ()


class ComparedFinding(NamedTuple):
    """All that is said of one predictor, as numbers.

    Attributes:
        unbounded: Whether separation leaves some coefficient of it without a finite value.
    """

    finding: Finding
    views: Sequence[ComparedView]
    unbounded: bool

    @property
    def stated(self) -> list[Comparison]:
        """Those that are given with an interval, unlike the two extremes of many levels."""
        few = self.finding.axis.size <= MOST_LEVELS
        return [each for view in self.views for each in view.comparisons] if few else []


class Comparer:
    """Makes the comparisons of any of a fit's findings.

    Attributes:
        outcome: The words for a difference on the model's scale.
        averages: For a generalised linear model, the means in which it is told instead.
        measure: The words for a `Size`, which is on whichever of those scales is told.
    """

    def __init__(self, known: Predictors, level: float, vocabulary: Vocabulary) -> None:
        self.known, self.fit, self.level, self.suffix = known, known.fit, level, vocabulary.suffix
        self.outcome = Outcome.of(self.fit, level, vocabulary)
        self.averages = Averages.of(known, Outcome.of_mean(self.fit, level, vocabulary))
        self.measure = self.averages.outcome if self.averages else self.outcome
        self.endogenous, self._infinite = instrumented(self.fit), set(self.fit.infinite)

    def compared(self, finding: Finding) -> ComparedFinding:
        design, own = self.fit.design, set(self.known.variables(finding.axis.name))
        terms = (term for term in design.terms if own.intersection(term.variables))
        unbounded = any(design.names[j] in self._infinite for term in terms for j in term.columns)
        return ComparedFinding(finding, [self._view(finding, v) for v in finding.views], unbounded)

    def _view(self, finding: Finding, view: View) -> ComparedView:
        if (found := view.found) is None:
            return ComparedView(view)
        effects = Difference.each(estimate_table([""] * len(found.estimate), *found, self.level))
        comparisons = []
        for place, (effect, error, df) in enumerate(zip(effects, *found[1:], strict=True)):
            group, pair = divmod(place, len(finding.ends))
            subject, label = self._subject(finding, pair)
            if view.moderator:
                label += f" ({view.moderator.name} = {view.moderator.labels[group]})"
            vanishes = effect.estimate == 0 and (self.fit.perfect or not error > 0)
            comparisons.append(Comparison(subject, label, group, effect, error, df, vanishes))
        pairs, sizes = [], [Size(each.subject, each.effect) for each in comparisons]
        if self.averages:
            pairs = self.averages.pairs(finding, view.moderator)
            sizes = [
                self.averages.size(each.subject, pair, each.effect, ratio=not view.setting())
                for each, pair in zip(comparisons, pairs, strict=True)
            ]
        together = (
            finding.axis.size <= MOST_LEVELS
            and all(abs(effect.estimate) > 0 for effect in effects)
            and all(math.isfinite(size.effect.estimate) for size in sizes)
        )
        return ComparedView(view, comparisons, pairs, sizes if together else ())

    def _subject(self, finding: Finding, pair: int) -> tuple[Subject, str]:
        """What is compared, for a sentence and for the table."""
        name, labels = finding.axis.name, finding.axis.labels
        start, end = labels[finding.starts[pair]], labels[finding.ends[pair]]
        moved = ", when the instruments bring it about," * (name in self.endogenous)
        match finding.shape:
            case "line":
                unit = "day" if self.known.kind(name) == "date" else "unit"
                step = f"{finding.step:,.0f}" if finding.step >= 1 else f"{finding.step:g}"
                rise = f"{step}-{unit} increase"
                if suffix := self.suffix(name):
                    rise = f"increase of {step}{suffix}".replace(" of 1 × ", " of ")
                    rise = _ONE_OF_A_PLURAL.sub(r"\1", rise)
                return Subject(f"each {rise} in `{name}`{moved}"), f"{name} + {step}"
            case "log":
                text = f"each {percent(RATIO - 1)} increase in `{name}`{moved}"
                return Subject(text), f"{name} × {RATIO}"
            case "curve":
                text = f"going from {start} to {end}{self.suffix(name)} in `{name}`{moved}"
                return Subject(text), f"{name} from {start} to {end}"
            case "condition":
                rule = unwrapped(self.known.variables(name)[0]).label
                return Subject(f"where `{rule}` holds", "where it does not"), rule
        baseline = f"where it is {start}"
        baseline += ", when the instruments make the difference" * bool(moved)
        return Subject(f"where `{name}` is {end}", baseline), f"{name}: {end} - {start}"

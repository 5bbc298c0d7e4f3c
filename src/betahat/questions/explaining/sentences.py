"""One predictor's sentences."""

from __future__ import annotations

import math
from collections.abc import Iterator

from betahat.fit.fit import Fit
from betahat.questions.explaining.comparisons import ComparedFinding, ComparedView, Comparer
from betahat.questions.explaining.findings import MOST_LEVELS, MOST_MODERATORS, Finding, View
from betahat.questions.explaining.sizes import Subject, varying
from betahat.questions.phrasing import MOST_NAMED, sentence
from betahat.wording import amount, listing, p_clause


class Sentences:
    """Iterates over a predictor's sentences: its overall test, and then each view in turn."""

    def __init__(self, comparer: Comparer, compared: ComparedFinding) -> None:
        self._comparer, self._fit, self._averages = comparer, comparer.fit, comparer.averages
        self._outcome, self._alpha = comparer.outcome, 1 - comparer.level
        self._finding, self._views, self._unbounded = compared
        self._name = self._finding.axis.name
        absorbed = (name for effect in self._fit.design.formula.absorbed for name in effect.columns)
        moving = {self._name, *self._finding.partners}
        others = [n for n in dict.fromkeys([*comparer.known.names, *absorbed]) if n not in moving]
        named = "the other predictors" if len(others) > MOST_NAMED else listing(others)
        self._held = f"with {named} held fixed" if others else ""

    def __iter__(self) -> Iterator[str]:
        finding = self._finding
        yield from self._overall()
        for shown in self._views:
            lead = self._interaction(shown.view)
            if not shown.comparisons:
                yield sentence(f"{lead}; the combinations are too many to list")
            elif shown.view.moderator and shown.sizes:
                yield from self._together(shown, lead)
            else:
                yield from [sentence(lead)] if lead else ()
                many = finding.axis.size > MOST_LEVELS
                yield from self._extremes(shown) if many else self._one_by_one(shown)
        if rest := list(finding.partners)[MOST_MODERATORS:]:
            yield (
                f"The model also lets the association of `{self._name}` with {self._outcome.name} "
                f"depend on {listing(rest, most=6)}."
            )
        yield from turning_point(self._fit, finding)

    def _overall(self) -> Iterator[str]:
        """The test that the response is the same at all the predictor's values."""
        finding, name, test = self._finding, self._name, self._finding.overall
        if not (test and test.p_value >= 0) or self._unbounded:
            return
        how = f"differs among the {finding.axis.size:,} levels of `{name}`"
        if finding.shape == "curve":
            yield f"`{name}` is modelled by a curve, so no single slope describes it."
            how = f"varies with `{name}`"
        mean = self._averages.subject if self._averages else self._outcome.average
        doubt = "the data do not show clearly whether " * (test.p_value >= self._alpha)
        yield sentence(self._held, f"{doubt}{mean} {how} ({test.summary})")

    def _interaction(self, view: View) -> str:
        """The clause on whether the comparisons differ with the view's moderator, if it has one."""
        if not (view.moderator and view.differs):
            return ""
        other, p_value = view.moderator.name, view.differs.p_value
        what = f"the association between `{self._name}` and {self._outcome.name}"
        if self._averages and (ratio := self._fit.ratio_name):
            what = f"the {ratio} for `{self._name}`"
        elif self._averages and not self._fit.link.linear:
            what += f" on the {self._fit.link.function} scale"
        if p_value < self._alpha:
            return f"{what} depends on `{other}` ({p_clause(p_value)})"
        doubt = f", though the data do not show clearly that it does ({p_clause(p_value)})"
        return f"the model lets {what} depend on `{other}`" + doubt * (p_value >= self._alpha)

    def _together(self, shown: ComparedView, lead: str) -> Iterator[str]:
        """A sentence for each comparison, which gives it at every value of the moderator."""
        moderator, finding, count = shown.view.moderator, self._finding, len(self._finding.ends)
        assert moderator is not None
        unit = self._comparer.suffix(moderator.name)
        first, *others = (
            varying(self._comparer.measure, finding, shown.sizes[pair::count], moderator, unit)
            for pair in range(count)
        )
        where = shown.view.setting(others=not self._averages)
        yield sentence(f"{lead}: " + ", ".join(filter(None, [self._held, where, first])))
        yield from map(sentence, others)

    def _one_by_one(self, shown: ComparedView) -> Iterator[str]:
        """A sentence for each comparison, and then one on those that have no estimate."""
        finding, name, view, unknown = self._finding, self._name, shown.view, []
        for place, (subject, label, group, effect, _, _, vanishes) in enumerate(shown.comparisons):
            if math.isnan(effect.estimate):
                unknown.append(label.removeprefix(f"{name}: "))
            elif vanishes:
                yield sentence(view.setting(group), self._exactly_zero(subject))
            elif self._averages:
                lead, pair = (view.setting(group, others=False), self._held), shown.pairs[place]
                yield self._averages.sentences(lead, subject, pair, effect, finding, view.setting())
            else:
                tell = self._outcome.change if finding.continuous else self._outcome.difference
                yield sentence(view.setting(group), self._held, tell(subject.joined(), effect))
        if unknown and self._unbounded:
            which = f" ({listing(unknown, quote='', most=MOST_NAMED + 1)})"
            yield (
                f"The estimate for `{name}`{which * (len(shown.comparisons) > 1)} is infinite, "
                "because the outcome of some rows can be predicted perfectly. The data do not say "
                "how large the association is."
            )
        elif len(unknown) == len(shown.comparisons):
            yield f"The data cannot estimate the part that `{name}` plays: {self._why_not()}."
        elif unknown:
            which = listing(unknown, quote="", last="or", most=MOST_NAMED + 1)
            yield f"The data cannot estimate {which}: they lack the combinations of values needed."

    def _exactly_zero(self, subject: Subject) -> str:
        who = "the fit" if self._fit.perfect else "the model, by its form,"
        what = "change for" if self._finding.continuous else "difference between"
        return f"{who} gives no {what} {subject.joined(' and ')}"

    def _extremes(self, shown: ComparedView) -> Iterator[str]:
        """For a factor of many levels, the gap between the two that lie furthest apart."""
        yield sentence(shown.view.setting(), self._held, self._widest(shown))
        if self._unbounded:
            yield (
                f"Some levels of `{self._name}` are left out of that: their estimates are "
                "infinite, because the outcome of their rows can be predicted perfectly."
            )

    def _widest(self, shown: ComparedView) -> str:
        """The extremes were picked from the data, so an ordinary interval would mislead."""
        finding, name, outcome = self._finding, self._name, self._comparer.measure
        low, high = (finding.axis.labels[places[0]] for places in (finding.starts, finding.ends))
        caution = "the extremes of so many tend to overstate the true gap"
        if self._averages:
            before, after, _ = shown.pairs[0]
            if not abs(after - before) > 0:
                return f"the data cannot compare all the levels of `{name}`"
            low, high = (low, high) if after > before else (high, low)
            return (
                f"{outcome.average} runs {outcome.span(*sorted([before, after]))}, between the "
                f"levels {low} and {high} of `{name}`; {caution}"
            )
        if not (gap := abs(outcome.factor * shown.comparisons[0].effect.estimate)):
            return f"the data cannot compare the levels of `{name}`: {self._why_not()}"
        low, high = (low, high) if outcome.factor > 0 else (high, low)
        size = amount(100 * math.expm1(min(gap, 700)) if outcome.logged else gap, 3)
        return (
            f"{outcome.average} is estimated to be {size}{outcome.unit} higher at the top level of "
            f"`{name}` ({high}) than at the bottom ({low}); {caution}"
        )

    def _why_not(self) -> str:
        if self._finding.partners:
            return "they lack the combinations of values needed"
        return f"`{self._name}` does not vary apart from the other predictors"


def turning_point(fit: Fit, finding: Finding) -> Iterator[str]:
    """The sentence on where a curve has its peak or its trough, if it has just one."""
    if finding.turn:
        (where, sign), link = finding.turn, fit.link
        if (link.generalized or link.linear) and not link.rising:  # these are told in y itself
            sign = -sign
        yield (
            f"The fitted curve is {'highest' if sign > 0 else 'lowest'} where "
            f"`{finding.axis.name}` is about {where}, though that place is itself an estimate."
        )

"""Each predictor's sentences for `explain`, and the notes that go with them."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from betahat.design.weights import PRECISION
from betahat.errors import BetahatError
from betahat.formula.design import CodedTerm
from betahat.formula.functions import unwrapped
from betahat.inference.marginal.axes import Predictors
from betahat.notes import Advice, Note, option
from betahat.questions.averages import Averages, Pair
from betahat.questions.causes import carry_over_notes, causal_note, instrumented
from betahat.questions.conclusions import Conclusion, Size, constant, varying
from betahat.questions.differences import PARALLEL_TRENDS, Statement
from betahat.questions.findings import MOST_LEVELS, MOST_MODERATORS, RATIO, Finding, View
from betahat.questions.phrasing import (
    MOST_NAMED,
    Difference,
    Outcome,
    is_chance,
    sentence,
)
from betahat.questions.vocabulary import Vocabulary
from betahat.results import Test, estimate_table
from betahat.wording import amount, listing, p_clause, percent

# With this many comparisons, the reader is reminded of what chance alone would show.
_MANY = 10
# Only known words lose their s, which "ms" and "Celsius" must keep.
_ONE_OF_A_PLURAL = re.compile(
    r"( of 1 (?:year|month|week|day|hour|minute|second|point|degree|dollar|euro|pound|mile))s\b"
)


class _Comparison(NamedTuple):
    """A row of the table."""

    variable: str
    term: str
    estimate: float
    std_error: float
    df: float


def columns_of(term: CodedTerm) -> set[str]:
    return {name for node in term.variables for name in node.columns()}


class SentenceWriter:
    """Writes each predictor's sentences, and keeps what the table and the notes need of them.

    Attributes:
        unclear: Whether a sentence has left its question open.
    """

    def __init__(self, known: Predictors, level: float, vocabulary: Vocabulary) -> None:
        self.known, self.fit, self.level = known, known.fit, level
        self.outcome, self._suffix = Outcome.of(known.fit, level, vocabulary), vocabulary.suffix
        self._endogenous = instrumented(known.fit)
        self._averages = averages = Averages.of(known, level, self.outcome.unit)
        # How a difference is told, and what it is a difference in.
        self.measure = (
            (averages.outcome, averages.mean) if averages else (self.outcome, self.outcome.average)
        )
        self.conclusions: list[Conclusion] = []
        self._refusals: list[Note] = []
        self._stated: list[_Comparison] = []
        self.unclear = self._quoted_typical = self._differenced = False

    def table(self) -> pl.DataFrame:
        variables, terms, *numbers = zip(*self._stated, strict=True) if self._stated else [()] * 5
        estimate, std_error, df = np.array(numbers, float)
        table = estimate_table(terms, estimate, std_error, df, self.level)
        return table.with_columns(pl.Series("variable", variables, pl.String))

    def _rejects(self, test: Test) -> bool:
        return test.p_value < 1 - self.level

    def refusal(self, name: str, error: BetahatError) -> str:
        text = f"`{name}` cannot be described here."
        self._refusals.append(Note("not_described", text, str(error)))
        self.conclusions.append(Conclusion(name, math.nan, text, (), [text]))
        return text

    def predictor(self, finding: Finding) -> list[str]:
        """Its sentences. Its conclusion is kept."""
        views, averages = [view for view in finding.views if view.found], self._averages
        pairs = [averages.pairs(finding, view.moderator) if averages else [] for view in views]
        said = list(self._sentences(finding, iter(pairs)))
        p_values = [view.differs.p_value if view.differs else 1 for view in views]
        clearest = int(np.nan_to_num(p_values, nan=1).argmin())
        self.conclusions.append(self._conclusion(finding, views[clearest], pairs[clearest], said))
        return said

    def _conclusion(
        self, finding: Finding, view: View, pairs: Sequence[Pair], said: Sequence[str]
    ) -> Conclusion:
        name, test = finding.axis.name, finding.anywhere or finding.overall
        p_values = [effect.p_value for effect in self._effects(view) if effect.estimate] or [1.0]
        p_value = test.p_value if test else min(p_values) * len(p_values)  # Bonferroni's bound
        if self._unbounded(name) or self.fit.perfect:
            p_value = math.nan
        others = view._replace(moderator=None)
        sizes = self._sizes(finding, view, pairs, ratio=not _setting(others, 0))
        if not sizes:
            return Conclusion(name, p_value, said[-1], (), said)
        brief = self._brief(finding, view, [size._replace(ratio=None) for size in sizes])
        shown = view._replace(at_mean=(), averaged=()) if self._averages else view
        for place, size in enumerate(sizes):
            where = _setting(shown, place // len(finding.ends))
            sizes[place] = size._replace(subject=sentence(size.subject.rstrip(","), where)[:-1])
        return Conclusion(name, p_value, brief, sizes, [*self._turn(finding)])

    def _effects(self, view: View) -> list[Difference]:
        assert view.found is not None
        table = estimate_table([""] * len(view.found.estimate), *view.found, self.level)
        return list(
            map(Difference._make, table["estimate", "conf_low", "conf_high", "p_value"].rows())
        )

    def _sizes(
        self, finding: Finding, view: View, pairs: Sequence[Pair], *, ratio: bool
    ) -> list[Size]:
        """A view's comparisons; none if they cannot share a sentence."""
        sizes = []
        for place, effect in enumerate(self._effects(view)):
            subject, _ = self._subject(finding, place % len(finding.ends))
            sizes.append(Size(subject, effect))
            if self._averages:
                sizes[-1] = self._averages.size(subject, pairs[place], effect, ratio=ratio)
            if not (abs(effect.estimate) > 0 and math.isfinite(sizes[-1].effect.estimate)):
                return []
        return sizes if finding.axis.size <= MOST_LEVELS else []

    def _brief(self, finding: Finding, view: View, sizes: Sequence[Size]) -> str:
        """In an interaction, the largest comparison at the two ends of the moderator's range."""
        if not sizes:
            return ""
        if not (moderator := view.moderator):
            told = sentence(constant(*self.measure, finding, sizes))
            return told + f" That varies with {listing(finding.partners, most=4)}." * bool(
                finding.partners
            )
        grid = np.reshape([size.effect.estimate for size in sizes], (moderator.size, -1))
        pair = int(np.abs(grid).sum(axis=0).argmax())
        ends = [0, moderator.size - 1]
        if moderator.levels and np.ptp(grid[:, pair]):
            ends = sorted([int(grid[:, pair].argmin()), int(grid[:, pair].argmax())])
        shown = [sizes[end * len(finding.ends) + pair] for end in ends]
        unit = self._suffix(moderator.name)
        doubt = view.differs and view.differs.p_value >= 1 - self.level
        told = varying(*self.measure, finding, shown, moderator.take(ends), unit)
        return sentence(told, "though the gap between those could be chance" if doubt else "")

    def _sentences(self, finding: Finding, pairs: Iterator[Sequence[Pair]]) -> Iterator[str]:
        name, outcome = finding.axis.name, self.outcome.name
        held, average = self._held([name, *finding.partners]), self._averages
        if (test := finding.overall) and test.p_value >= 0 and not self._unbounded(name):
            how = f"differs among the {finding.axis.size:,} levels of `{name}`"
            if finding.shape == "curve":
                yield f"`{name}` is modelled by a curve, so no single slope describes it."
                how = f"varies with `{name}`"
            claim = f"{average.subject if average else self.outcome.average} {how} ({test.summary})"
            if not self._rejects(test):
                self.unclear, claim = True, f"the data do not show clearly whether {claim}"
            yield sentence(held, claim)
        for view in finding.views:
            lead = self._interaction(name, view)
            if view.found:
                yield from self._comparisons(finding, view, next(pairs), held, lead)
            else:
                yield sentence(f"{lead}; the combinations are too many to list")
        if rest := list(finding.partners)[MOST_MODERATORS:]:
            yield (
                f"The model also lets the association of `{name}` with {outcome} depend on "
                f"{listing(rest, most=6)}."
            )
        yield from self._turn(finding)

    def _turn(self, finding: Finding) -> Iterator[str]:
        if finding.turn:
            where, sign = finding.turn
            sign *= -1 if self.fit.link.function == "inverse" else 1
            yield (
                f"The fitted curve is {'highest' if sign > 0 else 'lowest'} where "
                f"`{finding.axis.name}` is about {where}, though that place is itself an estimate."
            )

    def _unbounded(self, name: str) -> bool:
        """Whether separation leaves some coefficient of this predictor without a finite value."""
        fit, own = self.fit, set(self.known.variables(name))
        if not (deviance := fit.deviance_tests):
            return False
        lost = np.zeros_like(deviance.free)
        lost[fit.listed] = deviance.free[fit.listed] & ~np.isfinite(list(fit.coef.values()))
        return any(lost[t.columns].any() for t in fit.design.terms if own & set(t.variables))

    def statement(self, stated: Statement) -> list[str]:
        found = stated.estimate
        numbers = (float(np.ravel(each)[0]) for each in (found.estimate, found.std_error, found.df))
        self._stated.append(_Comparison(stated.term.name, stated.label, *numbers))
        self._differenced = True
        first, *rest = stated.sentences
        self.conclusions.insert(
            0, Conclusion(stated.term.name, math.nan, first, (), rest, columns_of(stated.term))
        )
        return stated.sentences

    def _held(self, moving: Sequence[str]) -> str:
        absorbed = [name for effect in self.fit.design.formula.absorbed for name in effect.columns]
        others = [n for n in dict.fromkeys([*self.known.names, *absorbed]) if n not in moving]
        if len(others) > MOST_NAMED:
            return "with the other predictors held fixed"
        return f"with {listing(others)} held fixed" if others else ""

    def _interaction(self, name: str, view: View) -> str:
        """The clause on whether the comparisons differ with the view's moderator, if it has one."""
        if not (view.moderator and (test := view.differs)):
            return ""
        other = view.moderator.name
        link = f"the association between `{name}` and {self.outcome.name}"
        if self._averages and (ratio := self.fit.ratio_name):
            link = f"the {ratio} for `{name}`"
        elif self._averages and not self.fit.link.linear:
            link += f" on the {self.fit.link.function} scale"
        if math.isnan(test.p_value):
            text = f"the model lets {link} depend on `{other}`"
        elif self._rejects(test):
            text = f"{link} depends on `{other}` ({p_clause(test.p_value)})"
        else:
            self.unclear = True
            text = (
                f"the model lets {link} depend on `{other}`, though the data do not show clearly "
                f"that it does ({p_clause(test.p_value)})"
            )
        return text

    def _comparisons(
        self, finding: Finding, view: View, pairs: Sequence[Pair], held: str, lead: str
    ) -> Iterator[str]:
        assert view.found is not None
        name, each, effects = finding.axis.name, len(finding.ends), self._effects(view)
        moderator, unknown, averages = view.moderator, [], self._averages
        rest = _setting(view._replace(moderator=None), 0)
        sizes = self._sizes(finding, view, pairs, ratio=not rest) if moderator else []
        if moderator and sizes:
            unit, where = self._suffix(moderator.name), "" if averages else rest
            first, *others = (
                varying(*self.measure, finding, sizes[pair::each], moderator, unit)
                for pair in range(each)
            )
            yield sentence(f"{lead}: " + ", ".join(filter(None, [held, where, first])))
            yield from map(sentence, others)
        elif lead:
            yield sentence(lead)
        if finding.shape == "curve" or (moderator and not moderator.levels):
            self._quoted_typical = True
        for place, effect in enumerate(effects):
            group, pair = divmod(place, each)
            setting = _setting(view, group)
            if finding.axis.size > MOST_LEVELS:
                yield sentence(setting, held, self._widest(finding, effect, pairs[place:]))
                continue
            subject, label = self._subject(finding, pair)
            if moderator:
                label += f" ({moderator.name} = {moderator.labels[group]})"
            std_error, df = view.found.std_error[place], view.found.df[place]
            self._stated.append(_Comparison(name, label, effect.estimate, std_error, df))
            if sizes:
                self.unclear |= effect.low <= 0 <= effect.high
            elif math.isnan(effect.estimate):
                unknown.append(label.removeprefix(f"{name}: "))
            elif effect.estimate == 0 and (self.fit.perfect or not std_error > 0):
                yield sentence(setting, self._exactly_zero(finding, subject))
            elif averages:
                self.unclear |= effect.low <= 0 <= effect.high
                clauses = _setting(view._replace(at_mean=(), averaged=()), group), held
                yield averages.sentences(clauses, subject, pairs[place], effect, finding, rest)
            else:
                self.unclear |= effect.low <= 0 <= effect.high
                tell = self.outcome.change if finding.continuous else self.outcome.difference
                yield sentence(setting, held, tell(subject, effect))
        if finding.axis.size > MOST_LEVELS and self._unbounded(name):
            yield (
                f"Some levels of `{name}` are left out of that: their estimates are infinite, "
                "because the outcome of their rows can be predicted perfectly."
            )
        elif unknown and self._unbounded(name):
            which = f" ({listing(unknown, quote='', most=MOST_NAMED + 1)})" * (len(effects) > 1)
            yield (
                f"The estimate for `{name}`{which} is infinite, because the outcome of some rows "
                "can be predicted perfectly. The data do not say how large the association is."
            )
        elif len(unknown) == len(effects):
            yield f"The data cannot estimate the part that `{name}` plays: {_why_not(finding)}."
        elif unknown:
            which = listing(unknown, quote="", last="or", most=MOST_NAMED + 1)
            yield f"The data cannot estimate {which}: they lack the combinations of values needed."

    def _exactly_zero(self, finding: Finding, subject: str) -> str:
        who = "the fit" if self.fit.perfect else "the model, by its form,"
        if finding.continuous:
            return f"{who} gives no change for {subject}"
        return f"{who} gives no difference between {subject.replace(' than where ', ' and where ')}"

    def _subject(self, finding: Finding, pair: int) -> tuple[str, str]:
        """What is compared, for a sentence and for the table."""
        name, labels = finding.axis.name, finding.axis.labels
        start, end = labels[finding.starts[pair]], labels[finding.ends[pair]]
        moved = ", when the instruments bring it about," * (name in self._endogenous)
        match finding.shape:
            case "line":
                unit = "day" if self.known.kind(name) == "date" else "unit"
                step = f"{finding.step:,.0f}" if finding.step >= 1 else f"{finding.step:g}"
                rise = f"{step}-{unit} increase"
                if suffix := self._suffix(name):
                    rise = f"increase of {step}{suffix}".replace(" of 1 × ", " of ")
                    rise = _ONE_OF_A_PLURAL.sub(r"\1", rise)
                return f"each {rise} in `{name}`{moved}", f"{name} + {step}"
            case "log":
                return f"each {percent(RATIO - 1)} increase in `{name}`{moved}", f"{name} × {RATIO}"
            case "curve":
                text = f"going from {start} to {end}{self._suffix(name)} in `{name}`{moved}"
                return text, f"{name} from {start} to {end}"
            case "condition":
                rule = unwrapped(self.known.variables(name)[0]).label
                return f"where `{rule}` holds than where it does not", rule
        text = f"where `{name}` is {end} than where it is {start}"
        text += ", when the instruments make the difference" * bool(moved)
        return text, f"{name}: {end} - {start}"

    def _widest(self, finding: Finding, effect: Difference, pairs: Sequence[Pair]) -> str:
        """The extremes were picked from the data, so an ordinary interval would mislead."""
        axis = finding.axis
        low, high = axis.labels[finding.starts[0]], axis.labels[finding.ends[0]]
        caution = "the extremes of so many tend to overstate the true gap"
        if self._averages and (gap := pairs[0].after - pairs[0].before) and not math.isnan(gap):
            low, high = (low, high) if gap > 0 else (high, low)
            span = self._averages.extremes(pairs[0])
            return f"{span}, between the levels {low} and {high} of `{axis.name}`; {caution}"
        if self._averages:
            return f"the data cannot compare all the levels of `{axis.name}`"
        if self.outcome.factor < 0:
            low, high = high, low
        gap = abs(self.outcome.factor * effect.estimate)
        size = amount(100 * math.expm1(min(gap, 700)) if self.outcome.logged else gap, 3)
        if not gap:
            return f"the data cannot compare the levels of `{axis.name}`: {_why_not(finding)}"
        return (
            f"{self.outcome.average} is estimated to be {size}{self.outcome.unit} higher at the "
            f"top level of `{axis.name}` ({high}) than at the bottom ({low}); {caution}"
        )

    def notes(self, names: Sequence[str]) -> Iterator[Note]:
        fit = self.fit
        yield from fit.caveats
        yield from self._refusals
        if self._averages:
            yield from self._averages.notes() if self._stated else ()
        elif self.outcome.geometric:
            yield Note(
                "geometric_mean",
                f"The response is logged, so differences are percentages of typical "
                f"{self.outcome.name}: its geometric mean.",
            )
        elif not (fit.link.linear or self.outcome.logged):
            call = Advice("`what_if`", "`betahat what-if`") + " with " + option("scale", "response")
            yield Note(
                "model_scale",
                f"Differences are in {self.outcome.name}.",
                f"For `{fit.link.name}` itself, use " + call + ".",
            )
        if self._differenced:
            yield PARALLEL_TRENDS
        if self._quoted_typical:
            values = "its 10th, 50th and 90th percentiles"
            if fit.rows is None:
                values = "its mean and a standard deviation to either side"
            text = f"The values quoted for a numeric predictor are {values}, rounded."
            yield Note("typical_values", text)
        if not fit.covariance.classical:
            text = f"Intervals and tests use these standard errors: {fit.covariance.description}."
            yield Note("covariance", text)
        elif (
            fit.weights
            and fit.weight_type is PRECISION
            and not is_chance(fit)
            and "precision_weights" not in {n.code for n in fit.caveats}
        ):
            text = "Intervals take the weights as inverse variances, which survey weights are not."
            yield Note("precision_weights", text)
        yield from carry_over_notes(fit, names)
        if self.unclear:
            yield Note(
                "unclear",
                "An unclear result is not evidence of absence: the interval shows how large an "
                "association the data allow.",
            )
        if len(self._stated) >= _MANY:
            yield Note(
                "many_intervals",
                f"Each of the {len(self._stated):,} intervals stands alone, so about "
                f"{percent(1 - self.level)} of them will miss by chance.",
                Advice("`intervals` and `contrasts`", "`betahat means --contrasts`")
                + " can allow for that.",
            )
        if endogenous := [name for name in names if name in self._endogenous]:
            yield causal_note(fit, endogenous)
        if rest := [name for name in names if name not in endogenous]:
            yield causal_note(fit, rest if len(rest) == 1 else ())


def _setting(view: View, group: int) -> str:
    """Where the predictors that this one interacts with were put."""
    shown = view.moderator
    places = [f"`{shown.name}` is {shown.labels[group]}"] if shown else []
    if view.at_mean:
        verb = "is at its mean" if len(view.at_mean) == 1 else "are at their means"
        places.append(f"{listing(view.at_mean, most=MOST_NAMED)} {verb}")
    parts = [f"where {' and '.join(places)}"] if places else []
    if view.averaged:
        names = listing(view.averaged, most=MOST_NAMED)
        parts.append(f"averaging equally over the levels of {names}")
    return ", ".join(parts)


def _why_not(finding: Finding) -> str:
    if finding.partners:
        return "they lack the combinations of values needed"
    return f"`{finding.axis.name}` does not vary apart from the other predictors"

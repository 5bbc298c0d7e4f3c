"""A generalised linear model's comparisons as chances, rates or means, with its ratios after them.

A ratio of odds or rates is the same for every row, but a difference is not. So each mean is an
average over the fit's rows, as in `what_if`; without rows, it is at the other predictors' means.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from betahat.data.block import Block
from betahat.design.batch import Batch
from betahat.fit.fit import Fit
from betahat.fit.means import MeanScale
from betahat.formula import functions
from betahat.inference.marginal.axes import Axis, Predictors
from betahat.inference.marginal.grid import ReferenceGrid
from betahat.inference.marginal.observed import observed_means
from betahat.inference.marginal.quantities import Quantities
from betahat.notes import Note, command
from betahat.questions.explaining.findings import RATIO, Finding
from betahat.questions.explaining.sizes import Size, Subject
from betahat.questions.outcome import Difference, Outcome
from betahat.questions.phrasing import figures, ratio_figures, sentence
from betahat.questions.scenario import Scenario
from betahat.wording import p_clause, percent


class Pair(NamedTuple):
    """Two means, and the second less the first. NaN where the data cannot give them."""

    before: float
    after: float
    change: Difference


class Averages:
    """Finds a fit's means at the values that a `Finding` compares, and puts them in words.

    Attributes:
        subject: What a mean is, such as "the chance of `y` = 1".
        outcome: How a difference in that is told. For a rate, it names the exposure too.
    """

    def __init__(self, known: Predictors, outcome: Outcome) -> None:
        self._known, self._fit, self._level = known, known.fit, outcome.level
        self._on = MeanScale.of(known.fit, "response")
        self._separated = any(note.code == "separation" for note in known.fit.caveats)
        self.outcome, self.subject = outcome, outcome.average
        self._kind = "chance" if outcome.chance else "mean"
        if not outcome.chance and (exposure := _mean_exposure(known.fit)):
            rate = float(self._overall.values[0]) / exposure
            units = max(10 ** -math.floor(math.log10(rate)), 100) if 0 < rate < 1 else 1
            per = (
                f"per {'unit' if units == 1 else f'{units:,} units'} of {exposure_name(known.fit)}"
            )
            self.subject, self._kind = f"the rate of {outcome.name}", "rate"
            self.outcome = outcome._replace(
                average=f"{self.subject} {per}", factor=units / exposure
            )

    @classmethod
    def of(cls, known: Predictors, mean: Outcome) -> Averages | None:
        """None if the model's own scale already is the one to speak in."""
        link = known.fit.link
        wanted = link.generalized and (mean.chance or not link.linear)
        return cls(known, mean) if wanted else None

    @cached_property
    def _overall(self) -> Quantities:
        return self._means([])

    def _means(
        self, axes: Sequence[Axis], move: Callable[[Block], Block] | None = None
    ) -> Quantities:
        if self._fit.rows is not None:
            return observed_means(self._fit, axes, self._on, move, finite=self._separated)
        grid = ReferenceGrid(self._known, axes, weights="proportional", whole_sample=True)
        return Quantities.means(self._fit, self._on, grid.rows())

    def pairs(self, finding: Finding, moderator: Axis | None) -> list[Pair]:
        """One for each comparison, at one value of the moderator after another."""
        name, others = finding.axis.name, [moderator] if moderator else []
        if finding.straight:
            times, add = (1.0, finding.step) if finding.shape == "line" else (RATIO, 0.0)
            if self._fit.rows is None:
                x, number = self._known.extent(name).mean, partial(Axis.of_numbers, name)
                before, after = (self._means([number([v]), *others]) for v in (x, x * times + add))
            else:
                move = Scenario({}, {}, {name: times}, {name: add}).after
                before = self._means(others) if others else self._overall
                after = self._means(others, move)
        else:
            used, places = np.unique([finding.starts, finding.ends], return_inverse=True)
            means = self._means([finding.axis.take(used.tolist()), *others])
            firsts = len(used) * np.arange(len(means.values) // len(used))[:, None]
            before, after = (means.take((firsts + each).ravel()) for each in places.reshape(2, -1))
        table = (after - before).estimates(self._fit).table([name] * len(after.values), self._level)
        ends = (each.estimates(self._fit).found.estimate.tolist() for each in (before, after))
        return list(map(Pair, *ends, Difference.each(table)))

    def size(self, subject: Subject, pair: Pair, effect: Difference, *, ratio: bool) -> Size:
        """A comparison for a sentence that has several, with its `ratio` if that is wanted.

        `effect` is the same comparison on the link's scale. Where the two scales disagree on
        whether it is clear, the model's own test decides, and the means get no interval.
        """
        change = pair.change._replace(p_value=effect.p_value)
        if change.clear != effect.clear:
            change = change._replace(low=math.nan, high=math.nan)
        name = self._fit.ratio_name if ratio else None
        return Size(subject, change, (name, _exponentiated(effect)) if name else None)

    def sentences(
        self,
        lead: Sequence[str],
        subject: Subject,
        pair: Pair,
        effect: Difference,
        finding: Finding,
        where: str,
    ) -> str:
        """A comparison in full. `lead` and `where` say where the other predictors are."""
        named = self._fit.ratio_name
        if math.isnan(pair.change.estimate):
            what = " for" * finding.continuous + f" {subject.joined(', against ')}"
            return sentence(*lead, where, self._ratio(effect, what))
        aside = p_clause(effect.p_value) if not named and effect.p_value >= 0 else ""
        size = self.outcome.brief(pair.change, aside, bounded=pair.change.clear == effect.clear)
        when = "for " if finding.straight else "after " * finding.continuous
        text = sentence(
            *lead,
            f"{self.outcome.average} {'is' if effect.clear else 'is estimated to be'} {size} "
            f"{when}{subject.joined()}",
            self.outcome.span(pair.before, pair.after),
            "" if effect.clear else "but it could be an increase or a decrease",
        )
        return f"{text} {sentence(where, self._ratio(effect))}" if named else text

    def _ratio(self, effect: Difference, what: str = "") -> str:
        """The clause on the model's own measure of a comparison."""
        if name := self._fit.ratio_name:
            estimate, low, high = ratio_figures(_exponentiated(effect)[:3])
        else:
            name = f"difference on the {self._fit.link.function} scale"
            estimate, low, high = figures(effect[:3], effect[:3])
        interval = f" ({percent(self._level)} interval {low} to {high}; {p_clause(effect.p_value)})"
        return f"the {name}{what} is {estimate}" + interval * (effect.p_value >= 0)

    def notes(self) -> Iterator[Note]:
        rows = "the rows that are not predicted perfectly" if self._separated else "all the rows"
        text = f"Each {self._kind} is an average over {rows}, with only that predictor changed."
        if self._fit.rows is None:
            text = f"Each {self._kind} is at the means of the predictors, as the fit has no rows."
        yield Note("averaged", text)
        if self._fit.likelihood and not self._fit.likelihood.maximised:
            text = "Firth's penalty keeps the estimates finite, and shrinks them a little."
            yield Note("penalized", text)
        if self._fit.ratio_name == "odds ratio":
            yield Note(
                "odds_ratio",
                "An odds ratio compares odds, not chances. Unless the event is rare, it lies "
                "further from 1 than the ratio of the two chances does.",
                command("what_if") + " gives that ratio, with its interval.",
            )


def _exponentiated(effect: Difference) -> Difference:
    with np.errstate(over="ignore"):
        return Difference._make([*np.exp(effect[:3]).tolist(), effect.p_value])


def exposure_name(fit: Fit) -> str:
    """What a model's offset is the log of."""
    offset, *others = (node.children[0].bare() for node in fit.design.formula.offsets)
    if others or not offset.is_call("log") or len(offset.children) > 1:
        return "exposure"
    return f"`{functions.arguments(offset)['x'].label}`"


def _mean_exposure(fit: Fit) -> float | None:
    """Under a log link, the mean of exp(offset), if there is an offset and that can be known."""
    offsets = fit.design.formula.offsets
    if not (offsets and fit.link.function == "log"):
        return None
    if (rows := fit.rows) is None:
        extent = fit.support.extents.get(exposure_name(fit).strip("`"))
        return extent.mean if extent else None

    def sums(batch: Batch) -> tuple[float, float]:
        weights = fit.averaging_weights(batch) * np.isfinite(fit.linear_predictor(rows, batch))
        exposure = np.exp(batch.frame.offset(offsets))
        return float(weights @ exposure), float(weights.sum())

    total, weight = rows.counted().reduce(sums)
    return total / weight

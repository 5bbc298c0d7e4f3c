"""Estimates in words: in the response's own units, or as percentages if it was logged."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from betahat.design.binomial import event_label
from betahat.fit.fit import Fit
from betahat.formula import functions
from betahat.questions.vocabulary import Vocabulary
from betahat.wording import amount, number, p_clause, percent

# Beyond this many, predictors are not named one by one.
MOST_NAMED = 4
POINTS = " percentage points"


class Difference(NamedTuple):
    """A difference on the model's scale, with its interval."""

    estimate: float
    low: float
    high: float
    p_value: float

    @property
    def clear(self) -> bool:
        """Whether the interval lies to one side of zero."""
        return self.low > 0 or self.high < 0


class Outcome(NamedTuple):
    """How to speak of the response.

    Attributes:
        name: What is spoken of, in backticks.
        factor: What turns a difference on the model's scale into `unit`s, or into a log ratio.
        logged: Whether differences are told as percentages.
        level: The confidence level.
        geometric: Whether those are percentages of a geometric mean.
        quantile: What the fit gives in place of a mean, such as "median".
        binary: Whether the response is true or false.
    """

    name: str
    factor: float
    unit: str
    logged: bool
    level: float
    geometric: bool = False
    quantile: str = ""
    binary: bool = False

    @classmethod
    def of(cls, fit: Fit, level: float, vocabulary: Vocabulary | None = None) -> Outcome:
        outcome, link = cls._of_mean(fit, level), fit.link
        if vocabulary and not outcome.unit:
            outcome = outcome._replace(unit=vocabulary.suffix(outcome.name.strip("`")))
        if link.quantile is None:
            return outcome
        quantile = link.centre if link.linear else link.average
        return outcome._replace(geometric=False, quantile=quantile)

    @classmethod
    def _of_mean(cls, fit: Fit, level: float) -> Outcome:
        response, link = fit.design.formula.response, fit.link
        if fit.distribution or (link.linear and link.scale == "response"):
            return cls(f"`{link.name}`", link.unit, "", False, level)
        if response and link.log_ratio:
            name = link.name
            if link.origin or link.unit < 0:
                name = functions.arguments(response.bare())["x"].bare().label
                name = f"1 + {name}" if response.bare().is_call("log1p") else name
            return cls(f"`{name}`", link.log_ratio, "%", True, level, True)
        if response and fit.design.kinds.get(response.bare().label) == "boolean":
            return cls(f"`{fit.design.response}`", 100, POINTS, False, level, binary=True)
        days = response and fit.design.kinds.get(response.bare().label) == "date"
        name = f"`{fit.design.response}`" if fit.design.response else "the response"
        return cls(name, 1, " days" if days else "", False, level)

    @property
    def average(self) -> str:
        """What an estimate is a difference in."""
        if self.quantile:
            return f"the {self.quantile} of {self.name}"
        if self.binary:
            return f"the chance of {self.name}"
        if not self.name.startswith("`"):
            return "the average response"
        return f"{'typical' if self.geometric else 'average'} {self.name}"

    def told(self, effect: Difference) -> tuple[float, float, float]:
        """An estimate and its interval, in `unit`s."""
        values = self.factor * np.array(effect[:3])
        with np.errstate(over="ignore"):
            estimate, *ends = (100 * np.expm1(values) if self.logged else values).tolist()
        return estimate, min(ends), max(ends)

    def change(self, subject: str, effect: Difference) -> str:
        """The clause that `subject`, such as an increase in x, goes with a change."""
        words = ("a decrease of {}", "an increase of {}")
        size, rest = self._size(effect, words)
        return f"{subject} is associated with {size} in {self.average}{rest}"

    def difference(self, where: str, effect: Difference) -> str:
        """The clause that the response is higher or lower `where`."""
        size, rest = self._size(effect, ("{} lower", "{} higher"))
        verb = "is" if effect.clear or math.isnan(effect.low) else "could be"
        return f"{self.average} {verb} {size} {where}{rest}"

    def brief(self, effect: Difference, aside: str = "", *, named: bool = True) -> str:
        """Such as "2.1 kg higher (95% interval 1.4 to 2.8)". Unless `named`, just the two ends."""
        values, mark = self.told(effect), "%" * self.logged
        estimate, low, high = figures([abs(value) for value in values], values)
        ends = f"{low}{mark} lower to {high}{mark} higher"
        if effect.clear:
            ends = f"{mark} to ".join((low, high) if values[0] > 0 else (high, low)) + mark
        interval = f"{percent(self.level)} interval " * named + ends
        within = "; ".join(filter(None, [interval * (not math.isnan(effect.low)), aside]))
        size = f"{estimate}{self.unit} {'higher' if values[0] > 0 else 'lower'}"
        return size + f" ({within})" * bool(within)

    def _size(self, effect: Difference, words: tuple[str, str]) -> tuple[str, str]:
        """How large it is, and what follows on its uncertainty."""
        values = self.told(effect)
        estimate, low, high = (
            text + self.unit for text in figures([abs(v) for v in values], values)
        )
        size = words[values[0] > 0].format(estimate) if values[0] else "zero"
        if math.isnan(effect.low):
            return size, " (the data give no interval for this)"
        interval, p = f"{percent(self.level)} interval", p_clause(effect.p_value)
        if effect.clear:
            near, far = (low, high) if values[0] > 0 else (high, low)
            near = near if self.logged else near.removesuffix(self.unit)
            return size, f" ({interval} {near} to {far}; {p})"
        return (
            f"anything from {words[0].format(low)} to {words[1].format(high)}",
            f" ({interval}; best estimate {size}; {p}), so it could be an increase or a decrease",
        )


def is_chance(fit: Fit) -> bool:
    """Whether the fit's mean is the chance of an event."""
    return bool(fit.distribution and fit.distribution.chance)


def from_to(before: float, after: float, unit: str = "") -> str:
    """Two values, with enough digits to show their difference."""
    gap = abs(after - before) or abs(before) or 1
    decimals = min(max(1 - math.floor(math.log10(gap)), 0), 8)
    return f"from {before:,.{decimals}f}{unit} to {after:,.{decimals}f}{unit}"


def event(fit: Fit) -> str:
    """What a binomial model gives the chance of."""
    design, response = fit.design, fit.design.formula.response
    if (label := event_label(design)) is not None:
        return f"`{design.response}` = {label}"
    if response and response.is_call("cbind"):
        return f"`{response.children[0].label}`"
    if response and design.kinds.get(response.label) not in (None, "boolean") and not fit.weights:
        return f"`{response.label}` = 1"
    return f"`{response.bare().label if response else design.response}`"


def figures(values: Sequence[float], interval: Sequence[float]) -> list[str]:
    """Numbers to the precision that an estimate and its `interval` deserve.

    That is two digits of the margin of error, and at most six of the estimate.
    """
    estimate, low, high = interval
    margin = min(high - estimate, estimate - low)
    if not (math.isfinite(margin) and margin > 1e-5 * abs(estimate)):
        return [amount(value, 6 if margin >= 0 else 3) for value in values]
    decimals = 1 - math.floor(math.log10(margin))
    return [_figure(value, decimals) for value in values]


def ratio_figures(values: Sequence[float]) -> list[str]:
    """A ratio and its interval. A wide one is lopsided, and deserves only two digits."""
    _, low, high = values
    return [amount(value, 2) for value in values] if high > 100 * low else figures(values, values)


def _figure(value: float, decimals: int) -> str:
    """So many decimals, but never fewer than two digits, and an exponent only at the extremes."""
    if not 1e-7 <= abs(value) < 1e15:
        return number(value, max(min(decimals + _digits(value), 6), 2))
    decimals = max(decimals, 2 - _digits(value))
    return f"{round(value, min(decimals + 1, 0)) if decimals < 0 else value:,.{max(decimals, 0)}f}"


def _digits(value: float) -> int:
    return math.floor(math.log10(abs(value))) + 1 if value and math.isfinite(value) else 0


def explained(r2: float) -> str:
    """R² as a percentage, which is not rounded up to 100."""
    return "over 99.9%" if 0.999 < r2 < 1 else f"{r2:.1%}"


def sentence(*clauses: str) -> str:
    """The clauses that are not empty, with commas, a capital and a full stop."""
    text = ", ".join(filter(None, clauses))
    return f"{text[0].upper()}{text[1:]}."

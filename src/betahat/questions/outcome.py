"""How to speak of the response: in its own units, as percentages, or as a chance."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import polars as pl

from betahat.design.binomial import event_label
from betahat.fit.fit import Fit
from betahat.formula import functions
from betahat.questions.phrasing import figures
from betahat.questions.vocabulary import Vocabulary
from betahat.wording import p_clause, percent, quantile_name

_POINTS = " percentage points"


class Difference(NamedTuple):
    """An estimated difference, with its interval."""

    estimate: float
    low: float
    high: float
    p_value: float

    @classmethod
    def each(cls, table: pl.DataFrame) -> list[Difference]:
        """One for each row of an estimate table."""
        return list(map(cls._make, table["estimate", "conf_low", "conf_high", "p_value"].rows()))

    @property
    def clear(self) -> bool:
        """Whether the interval lies to one side of zero."""
        return self.low > 0 or self.high < 0


class Outcome(NamedTuple):
    """The words for a difference in the response, on one scale.

    Attributes:
        name: The response, in backticks.
        average: What differs, such as "average `y`", "the median of `y`" or "the chance of `y`".
        level: The confidence level.
        factor: What turns a difference into `unit`s, or into a log ratio.
        logged: Whether differences are told as percentages.
        geometric: Whether those are percentages of a geometric mean.
        chance: Whether what differs is a chance.
    """

    name: str
    average: str
    level: float
    factor: float = 1.0
    unit: str = ""
    logged: bool = False
    geometric: bool = False
    chance: bool = False

    @classmethod
    def of(cls, fit: Fit, level: float, vocabulary: Vocabulary) -> Outcome:
        """For differences in the linear predictor."""
        link, response = fit.link, fit.design.formula.response
        if link.generalized or (link.linear and link.scale == "response"):
            mean = cls.of_mean(fit, level, vocabulary)
            if link.linear:
                return mean._replace(factor=mean.factor * link.unit)
            if link.log_ratio:
                return cls(mean.name, mean.average, level, link.log_ratio, "%", logged=True)
            return cls.of_link(fit, level)
        if response and link.log_ratio:
            name = link.name
            if link.origin or link.unit < 0:
                name = functions.arguments(response.bare())["x"].bare().label
                name = f"1 + {name}" if response.bare().is_call("log1p") else name
            average = _average(f"`{name}`", link.quantile, "typical")
            return cls(f"`{name}`", average, level, link.log_ratio, "%", True, not link.quantile)
        if not fit.design.response:
            return cls("the response", "the average response", level)
        name = f"`{fit.design.response}`"
        kind = fit.design.kinds.get(response.bare().label) if response else None
        if kind == "boolean":
            average = _average(name, link.quantile, "the chance of")
            return cls(name, average, level, 100, _POINTS, chance=True)
        unit = " days" if kind == "date" else vocabulary.suffix(fit.design.response)
        return cls(name, _average(name, link.quantile), level, unit=unit)

    @classmethod
    def of_mean(cls, fit: Fit, level: float, vocabulary: Vocabulary) -> Outcome:
        """For differences on the response's own scale."""
        link, name = fit.link, f"`{fit.link.name}`"
        if chance := chance_of(fit):
            return cls(name, f"the {chance}", level, 100, _POINTS, chance=True)
        if link.scale == "model":
            return cls.of(fit, level, vocabulary)
        average = f"the {link.centre} of {name}" if link.quantile else f"average {name}"
        return cls(name, average, level, unit=vocabulary.suffix(link.name))

    @classmethod
    def of_link(cls, fit: Fit, level: float) -> Outcome:
        """For differences in a generalised linear model's link, just as they are."""
        name = f"`{fit.link.name}`"
        return cls(name, f"the {fit.link.function} of the mean of {name}", level)

    def span(self, before: float, after: float) -> str:
        """Two means, with enough digits to show their difference: "from 31% to 45%"."""
        before, after, mark = self.factor * before, self.factor * after, "%" * self.chance
        gap = abs(after - before) or abs(before) or 1
        decimals = min(max(1 - math.floor(math.log10(gap)), 0), 8)
        return f"from {before:,.{decimals}f}{mark} to {after:,.{decimals}f}{mark}"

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

    def brief(
        self, effect: Difference, aside: str = "", *, named: bool = True, bounded: bool = True
    ) -> str:
        """Such as "2.1 kg higher (95% interval 1.4 to 2.8)".

        Unless `named`, the interval is just its two ends. Unless `bounded`, it is left out.
        """
        values, mark = self.told(effect), "%" * self.logged
        estimate, low, high = figures([abs(value) for value in values], values)
        ends = f"{low}{mark} lower to {high}{mark} higher"
        if effect.clear:
            ends = f"{mark} to ".join((low, high) if values[0] > 0 else (high, low)) + mark
        interval = f"{percent(self.level)} interval " * named + ends
        within = "; ".join(
            filter(None, [interval * (bounded and not math.isnan(effect.low)), aside])
        )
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


def _average(name: str, quantile: float | None, usual: str = "average") -> str:
    return f"the {quantile_name(quantile)} of {name}" if quantile else f"{usual} {name}"


def chance_of(fit: Fit) -> str:
    """Such as "chance of `y` = 1" if the fit's mean is a chance, and otherwise empty."""
    return f"chance of {event(fit)}" if fit.distribution and fit.distribution.chance else ""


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

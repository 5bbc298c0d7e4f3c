"""Calibration: the value of a predictor that a new response points to."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl
from scipy.optimize import brentq

from betahat.arrays import Array
from betahat.data.block import Block
from betahat.errors import BetahatError, check_choice, check_fraction
from betahat.fit.capabilities import require
from betahat.fit.fit import Fit, check_fit
from betahat.fit.scales import choose_scale
from betahat.formula.evaluate import evaluate
from betahat.formula.lags import lags_in
from betahat.inference import wald
from betahat.inference.marginal.axes import Axis, Predictors, as_number
from betahat.inference.marginal.grid import ReferenceGrid
from betahat.inference.marginal.points import repeated
from betahat.notes import Note, command, option
from betahat.questions.typical import as_given
from betahat.results import Titled
from betahat.wording import amount, listing, p_clause, percent

_STEPS = 257
# The search goes on beyond the data, by these multiples of their range.
_BEYOND = 2.0 ** np.arange(-6, 20, 0.25)
_BAND = ("estimate", "conf_low", "conf_high")


class CalibrationCurve:
    """A fit and its band along one predictor, on the model's scale, with the others held.

    Attributes:
        held: The other predictors, each at one value.
        x: The values that are searched, and `inside` those of them in the data's range.
    """

    def __init__(
        self, fit: Fit, variable: str | None, at: Any, within: Any, interval: str, level: float
    ) -> None:
        self.fit, self.interval, self.level = fit, interval, level
        self._predictors = predictors = Predictors(fit, fit.design.predictors)
        self.name = _variable(predictors, variable)
        inputs = {*fit.effect_inputs, *(n for node in fit.error_inputs for n in node.columns())}
        extra = inputs.difference(predictors.names) if isinstance(at, Mapping) else set()
        self._extra = {name: at[name] for name in sorted(extra) if name in at}
        at = {name: value for name, value in at.items() if name not in extra} if extra else at
        self.held = _held(predictors, self.name, predictors.settings("at", at))
        low, high = self.range = predictors.extent(self.name)[:2]
        if within is None:
            steps = (high - low) * _BEYOND
            x = np.r_[np.linspace(low, high, _STEPS), low - steps, high + steps]
            x = np.r_[x, low / (1 + _BEYOND)] if low > 0 else x
        else:
            ends = [as_number("within", end) for end in np.ravel(within)]
            if len(ends) != 2 or ends[0] >= ends[1]:
                raise BetahatError(option("within") + " takes the least and the greatest value.")
            x = np.linspace(low := ends[0], high := ends[1], _STEPS)
        self.x = self._defined(np.unique(x))
        self.inside = (low <= self.x) & (self.x <= high)
        self._check_slope()
        self.band = self(self.x)

    def __call__(self, x: Array) -> Array:
        """The fit at x, and the lower and upper ends of its band."""
        new = {self.name: x, **self._extra, **as_given(self.fit.design, self.held)}
        found = self.fit.predict(new, interval=self.interval, level=self.level, scale="model")
        return np.asarray(found.table.select(_BAND).to_numpy().T)

    @property
    def settings(self) -> list[str]:
        """Where everything else is held, in words."""
        held = {axis.name: axis.labels[0] for axis in self.held} | self._extra
        absent = [name for name in self.fit.effect_inputs if name not in held]
        return [
            *(f"{name} = {value}" for name, value in held.items()),
            *(f"the mean effect of {name}" for name in absent),
        ]

    def _defined(self, x: Array) -> Array:
        """The values at which every term has a value, and any weight is positive."""
        columns = repeated(self.held, [0] * len(self.held), len(x)) | {self.name: x}
        block, usable = Block(0, len(x), columns), np.ones(len(x), bool)
        weights = [self.fit.weights] if self.fit.weights in self.fit.error_inputs else []
        for node in (*self._predictors.variables(self.name), *filter(None, weights)):
            if columns.keys() >= set(node.columns()):
                values = np.atleast_2d(np.asarray(evaluate(node, block, self.fit.design.learned)))
                least = 0 if node in weights else -np.inf
                usable &= (np.isfinite(values) & (values > least)).all(axis=0)
        if usable.sum() < 2:
            raise BetahatError(f"The model is undefined at these values of `{self.name}`.")
        return x[usable]

    def _check_slope(self) -> None:
        """Unless the curve's highest and lowest points differ, no interval is bounded."""
        along = Axis.of_numbers(self.name, self.x[self.inside])
        rows = ReferenceGrid(self._predictors, [along], self.held).rows()
        eta = rows @ self.fit.solution.theta
        rise = self.fit.combine(rows[[eta.argmax()]] - rows[[eta.argmin()]])
        p_value = rise.table([""])["p_value"][0]
        if self.fit.constant_response or not p_value < 1 - self.level:
            evidence = f" ({p_clause(p_value)})" if p_value >= 1 - self.level else ""
            raise BetahatError(
                f"The fit does not differ significantly from a flat line in `{self.name}`"
                f"{evidence}, so a response does not bound it. Use more rows, or a wider range of "
                f"`{self.name}`."
            )

    def _crossing(self, part: int, eta: float, start: float, end: float) -> float:
        def gap(x: float) -> float:
            return float(self(np.array([x]))[part, 0] - eta)

        low, high = gap(start), gap(end)
        if low * high >= 0:  # it is at one end, to rounding
            return start if abs(low) <= abs(high) else end
        return float(brentq(gap, start, end, xtol=1e-13 * abs(end - start)))

    def invert(self, eta: float, asked: str) -> tuple[float, float, float]:
        """Where the fit is η, and the ends of the stretch in which its band holds η."""
        x, (fitted, low, high) = self.x, self.band
        sides = np.sign(fitted - eta)
        exact = (sides[:-1] == 0) & (sides[1:] != 0)
        steps = np.flatnonzero((sides[:-1] * sides[1:] < 0) | exact)
        if not steps.size:
            raise BetahatError(f"The fit never reaches {asked}. Check the value and its scale.")
        inner = steps[self.inside[steps] & self.inside[steps + 1]]
        if inner.size > 1:
            places = listing((amount(x[step], 3) for step in inner), quote="", most=4)
            raise BetahatError(
                f"The fit reaches {asked} where `{self.name}` is about {places}. Keep to one "
                "stretch with " + option("within") + "."
            )
        step = inner[0] if inner.size else steps[np.abs(x[steps] - np.mean(self.range)).argmin()]
        estimate = self._crossing(0, eta, x[step], x[step + 1])
        excluded = (eta < low) | (high < eta)
        kept = np.append(x[self.inside & ~excluded], estimate)
        ends = []
        for sign in (-1, 1):
            edge = sign * (sign * kept).max()
            if not (outer := np.flatnonzero(excluded & (sign * x > sign * edge))[::sign]).size:
                ends.append(sign * np.inf)
                continue
            near = sign * max(sign * edge, sign * x[outer[0] - sign])
            ends.append(self._crossing(1 if eta < low[outer[0]] else 2, eta, near, x[outer[0]]))
        return estimate, ends[0], ends[1]


def _variable(predictors: Predictors, variable: str | None) -> str:
    levels = predictors.fit.design.levels
    numeric = [
        name
        for name in predictors.names
        if predictors.kind(name) == "number"
        and not any(node.code in levels for node in predictors.variables(name))
    ]
    if not numeric:
        raise BetahatError("`calibrate` needs a numeric predictor. Add one to the formula.")
    name = numeric[0] if variable is None else predictors.resolve(variable)
    if name not in numeric or (variable is None and len(numeric) > 1):
        choices = listing(numeric, last="or", most=6)
        raise BetahatError(
            "Name the predictor to find with " + option("variable") + f": {choices}."
        )
    return name


def _held(predictors: Predictors, name: str, given: dict[str, Axis]) -> list[Axis]:
    if name in given:
        raise BetahatError(
            f"`{name}` is what is to be found. Leave it out of " + option("at") + "."
        )
    held = [given.get(k) or predictors.usual(k) for k in predictors.names if k != name]
    if several := [axis.name for axis in held if axis.size > 1]:
        raise BetahatError(
            f"Give the new observation's one value of {listing(several)} with " + option("at") + "."
        )
    return held


@dataclass(frozen=True, eq=False, repr=False)
class Calibration(Titled):
    """The table `term, response, estimate, conf_low, conf_high`, with a row for each response."""

    variable: str
    interval: str
    level: float
    scale: str
    curve: CalibrationCurve = field(repr=False)


def calibrate(
    fit: Fit,
    y: float | Sequence[float],
    *,
    variable: str | None = None,
    at: Mapping[str, Any] | None = None,
    interval: str | None = None,
    within: Sequence[float] | None = None,
    scale: str | None = None,
    level: float = 0.95,
) -> Calibration:
    """The value of a predictor at which the fit is `y`, with the interval that inverts its band.

    The interval has the values whose band holds `y`, which for a line is Fieller's.

    Args:
        fit: The fit.
        y: A new observation of the response, or a list of separate ones.
        variable: The predictor to find, if the model has several numeric ones.
        at: The observation's other values. A number that is left out is at its mean.
        interval: "prediction" if `y` is one observation, or "confidence" if it is a mean, as for
            the dose that half respond to. A fit with no error variance has only the second.
        within: The least and greatest values to search, for a curve that turns.
        scale: That of `y`: "model" or "response", with the default of `predict`.
        level: The confidence level.
    """
    check_fit(fit, "calibrate")
    require(fit.ranges, "`calibrate`")
    if lags_in(fit.design.formula.variables):
        raise BetahatError(
            "With lags, a response depends on several values of a predictor. Use "
            + command("what_if")
            + " instead."
        )
    usual = "prediction" if fit.has_error_variance and not fit.distribution else "confidence"
    interval = check_choice("interval", interval or usual, ("prediction", "confidence"))
    link = choose_scale(fit.design, fit.link, scale)[0]
    if not (given := [as_number("y", item) for item in np.ravel(np.array(y, object))]):
        raise BetahatError("`y` is empty. Give at least one response.")
    curve = CalibrationCurve(fit, variable, at, within, interval, check_fraction("level", level))
    with np.errstate(all="ignore"):
        targets = zip(link(np.array(given)), given, strict=True)
    found = np.array([curve.invert(eta, f"{link.name} = {amount(each)}") for eta, each in targets])
    columns = {"term": curve.name, "response": given} | dict(zip(_BAND, found.T, strict=True))
    notes, (low, high) = list(wald.caveats(fit)), curve.range
    extent = f"the data's range of {amount(low)} to {amount(high)}"
    if ((found[:, 0] < low) | (found[:, 0] > high)).any():
        notes.append(Note("extrapolation", f"Extrapolation: an estimate lies beyond {extent}."))
    if np.isinf(found).any():
        text = "An infinite end means that the band holds the response as far as it was searched."
        notes.append(Note("unbounded", text))
    of = "one new observation" if interval == "prediction" else "a mean"
    of = of if link.quantile is None else f"the {link.centre}"
    lines = [f"The value of {curve.name} that gives {of} of {link.name}"]
    if held := curve.settings:
        lines.append(f"At {listing(held, quote='')}")
    lines.append(f"{percent(level)} intervals, by inverting the {interval} band")
    title, table = "\n".join(lines) + wald.under(fit.covariance), pl.DataFrame(columns)
    return Calibration(title, table, tuple(notes), curve.name, interval, level, link.scale, curve)

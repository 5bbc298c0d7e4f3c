"""The best allocation, or the best setting, that a fit supports."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from betahat.arrays import Array
from betahat.data.source import as_names
from betahat.display import Section
from betahat.errors import BetahatError, check_choice, check_fraction
from betahat.inference.axes import Axis, Predictors, as_number
from betahat.inference.names import check_fit
from betahat.model.fit import Fit
from betahat.questions.causes import causal_note
from betahat.questions.maximum import Region, maximize
from betahat.questions.objective import Objective, held_values
from betahat.results import Result
from betahat.wording import amount, listing, percent

MOST_VARIABLES = 50
# Where nothing bounds a variable, the search stops this many data ranges away.
_FAR = 1e4
_GRID = 61


@dataclass(frozen=True, eq=False, repr=False)
class Optimum(Result):
    """The best values of some predictors. `table` is the prediction there.

    Attributes:
        objective: What was optimised.
        value: Its value at the optimum.
        interval: The confidence interval of that value, taking the allocation as given.
        held: The values of the other predictors.
        surface: The objective on a grid through the optimum: a column for each of one or two
            variables, then `objective` and `extrapolation`. With a total, the last takes the rest.
    """

    objective: str
    minimize: bool
    total: float | None
    value: float
    interval: tuple[float, float]
    level: float
    held: Mapping[str, Any]
    amounts: tuple[tuple[str, float], ...] = field(repr=False)
    response: str = field(repr=False)
    surface: pl.DataFrame = field(repr=False)
    table: pl.DataFrame
    notes: tuple[str, ...]

    @property
    def allocation(self) -> dict[str, float]:
        """Each variable's amount, in the order of `over`."""
        return dict(self.amounts)

    @property
    def sentence(self) -> str:
        """The answer in words."""
        among = "" if self.total is None else f"With {amount(self.total, 10)} to split, "
        low, high = map(amount, self.interval)
        return (
            f"{among}{'the' if among else 'The'} {'lowest' if self.minimize else 'highest'} "
            f"expected {self.objective} is {amount(self.value)} ({percent(self.level)} interval "
            f"{low} to {high}), at {_spelled(self.allocation)}."
        )

    def sections(self) -> Iterator[Section]:
        yield self.sentence
        split = pl.DataFrame(
            self.amounts, {"variable": pl.String, "amount": pl.Float64}, orient="row"
        )
        if self.total:
            split = split.with_columns(
                share=pl.Series([f"{a / self.total:.1%}" for _, a in self.amounts])
            )
        yield split
        yield f"Predicted {self.response} there"
        yield self.table

    def _values(self) -> dict[str, Any]:
        return {"allocation": self.allocation} | super()._values()


def optimize(
    fit: Fit,
    *,
    over: str | Sequence[str],
    total: float | None = None,
    objective: str | None = None,
    minimize: bool = False,
    bounds: Mapping[str, Sequence[float | None]] | None = None,
    at: Mapping[str, Any] | None = None,
    extrapolate: bool = False,
    level: float = 0.95,
    scale: str = "model",
    seed: int = 0,
) -> Optimum:
    """Find the values of some predictors that make the response, or an objective, largest.

    The search is global, and stays where `predict` would not mark an extrapolation.

    Args:
        fit: The fit.
        over: The numeric predictors to choose.
        total: What they must add up to, such as a budget.
        objective: An expression in the response and the predictors, such as
            "(price - 50) * sales". The response stands for its mean on its own scale.
        minimize: Find the smallest value instead.
        bounds: For any of `over`, its (least, greatest) amount; None leaves a side open. By default
            an amount is not negative, unless there is no total and the data have negative values.
        at: Values of the other predictors. By default, a mean or the commonest level.
        extrapolate: Go beyond the data, so that only `bounds` limit the answer.
        level: The confidence level.
        scale: The scale of `table`, for a transformed response: "model" or "response".
        seed: The seed of the search's starting points.
    """
    check_fit(fit, "optimize")
    level = check_fraction("level", level)
    sign = -1 if check_choice("minimize", minimize, (False, True)) else 1
    total = None if total is None else as_number("total", total)
    predictors = Predictors(fit, fit.design.predictors)
    names = _chosen(predictors, over)
    held = held_values(predictors, names, at)
    goal = Objective(fit, names, held, objective)
    search = _Search(predictors, names, goal, sign, total, predictors.keyed("bounds", bounds), seed)
    if not extrapolate:
        _check_held(predictors, held)
    point = search.unguarded() if extrapolate else search.guarded()
    prediction = fit.predict(goal.row(point), level=level, scale=scale)
    eta = fit.predict(goal.row(point), level=level).table["estimate", "conf_low", "conf_high"]
    value, *ends = goal.of_means(np.tile(point, (3, 1)), eta.to_numpy()[0]).tolist()
    notes = [*search.limits(point, extrapolate), *prediction.notes]
    if held:
        settings = (f"`{name}` at {axis.labels[0]}" for name, axis in held.items())
        notes.append(f"This holds {listing(settings, quote='')}. Choose other values with `at`.")
    return Optimum(
        goal.label,
        sign < 0,
        total,
        value,
        (min(value, *ends), max(value, *ends)),
        level,
        {name: given for name, given in goal.row(point).items() if name in held},
        tuple(zip(names, point.tolist(), strict=True)),
        goal.response if prediction.scale == "response" else fit.design.response,
        search.surface(point),
        prediction.table,
        (*notes, causal_note(fit, names)),
    )


def _chosen(predictors: Predictors, over: str | Sequence[str]) -> list[str]:
    names = [predictors.resolve(name) for name in as_names(over)]
    if not 0 < len(set(names)) == len(names) <= MOST_VARIABLES:
        raise BetahatError(f"`over` must name from 1 to {MOST_VARIABLES} predictors, once each.")
    for name in names:
        if predictors.is_factor(name) or predictors.kind(name) != "number":
            raise BetahatError(
                f"`{name}` is not an amount, so it cannot be optimised. Fix it with `at`, or "
                "compare its values with `means`."
            )
    return names


def _check_held(predictors: Predictors, held: Mapping[str, Axis]) -> None:
    for name, axis in held.items():
        extent = predictors.fit.support.extents.get(name)
        if extent and not extent.low <= np.asarray(axis.values)[0] <= extent.high:
            raise BetahatError(
                f"`{name}` at {axis.labels[0]} lies outside the data ({amount(extent.low)} to "
                f"{amount(extent.high)}). Choose a value inside, or allow it with extrapolate=True."
            )


def _spelled(allocation: Mapping[str, float]) -> str:
    return listing(
        (f"{name} {amount(value)}" for name, value in allocation.items()),
        quote="",
        most=MOST_VARIABLES,
    )


class _Search:
    """One problem, solved within the data's support or without that guard."""

    def __init__(
        self,
        predictors: Predictors,
        names: list[str],
        goal: Objective,
        sign: int,
        total: float | None,
        bounds: Mapping[str, Any],
        seed: int,
    ) -> None:
        self._names, self._goal, self._sign, self._total, self._seed = (
            names,
            goal,
            sign,
            total,
            seed,
        )
        self._most_leverage = predictors.fit.support.leverage
        self._seen_low, self._seen_high, self._mean, _ = np.transpose(
            [*map(predictors.extent, names)]
        )
        self._range = np.where(
            self._seen_high > self._seen_low, self._seen_high - self._seen_low, 1
        )
        self._low = np.where((self._seen_low < 0) & (total is None), -np.inf, 0.0)
        self._high = np.full(len(names), np.inf)
        for name, pair in bounds.items():
            if name not in names or not isinstance(pair, (tuple, list)) or len(pair) != 2:
                raise BetahatError(
                    f"`bounds` takes (least, greatest) for variables in `over`: see `{name}`."
                )
            for ends, end, far in zip(
                (self._low, self._high), pair, (-np.inf, np.inf), strict=True
            ):
                ends[names.index(name)] = far if end in (None, far) else as_number(name, end)
        self._check_room(self._low, self._high, "The bounds", "Change `total` or `bounds`.")

    def _check_room(self, low: Array, high: Array, what: str, remedy: str) -> None:
        if (low > high).any():
            name = self._names[int((low > high).argmax())]
            raise BetahatError(f"{what} leave no value for `{name}`. {remedy}")
        least, most, total = math.fsum(low), math.fsum(high), self._total
        if total is not None and not least - 1e-12 * abs(total) <= total <= most + 1e-12 * abs(
            total
        ):
            limit = f"at least {amount(least)}" if total < least else f"at most {amount(most)}"
            raise BetahatError(f"{what} allow a total of {limit}, not {amount(total)}. {remedy}")

    def _region(self, low: Array, high: Array) -> Region:
        if (total := self._total) is not None:
            low, high = (
                np.maximum(low, np.minimum(total - (high.sum() - high), high)),
                np.minimum(high, np.maximum(total - (low.sum() - low), low)),
            )
        return Region(low, high, total, self._mean, self._range)

    def _inside(self) -> tuple[Array, Array]:
        return np.maximum(self._low, self._seen_low), np.minimum(self._high, self._seen_high)

    def guarded(self) -> Array:
        remedy = "Change `total`, `bounds` or `at`, or go beyond the data with extrapolate=True."
        self._check_room(*self._inside(), "The data's ranges and the bounds", remedy)

        def surface(points: Array) -> tuple[Array, Array]:
            values, leverage = self._goal(points)
            return self._sign * values, 1 + 1e-9 - leverage / (self._most_leverage or np.nan)

        if (point := maximize(surface, self._region(*self._inside()), self._seed)) is None:
            raise BetahatError(f"No allowed combination is like any in the data. {remedy}")
        return point

    def unguarded(self) -> Array:
        far = _FAR * (self._range + abs(self._total or 0))
        low = np.where(np.isinf(self._low), np.minimum(self._mean, self._high) - far, self._low)
        high = np.where(np.isinf(self._high), np.maximum(self._mean, self._low) + far, self._high)

        def surface(points: Array) -> tuple[Array, Array]:
            return self._sign * self._goal(points)[0], np.ones(len(points))

        if (point := maximize(surface, self._region(low, high), self._seed)) is None:
            raise BetahatError("The model has no prediction within the bounds. Change them.")
        away = np.isinf(np.where(point > self._mean, self._high, self._low))
        if (away := away & (np.abs(point - self._mean) > far / 10)).any():
            raise BetahatError(
                f"`{self._goal.label}` improves without limit in `{self._names[away.argmax()]}`. "
                "Give `total` or `bounds`."
            )
        return point

    def limits(self, point: Array, extrapolate: bool) -> Iterator[str]:
        """Which limits bind, and what the answer without the guard takes on trust."""
        binding = []
        for j, name in enumerate(self._names):
            reasons = {
                self._seen_high[j]: "the largest in the data",
                self._seen_low[j]: "the smallest in the data",
            }
            reasons = {} if extrapolate else reasons
            reasons |= {self._high[j]: "its upper bound", self._low[j]: "its lower bound"}
            if point[j] in reasons:
                binding.append(f"`{name}` is at {amount(point[j])}, {reasons[point[j]]}")
        if not extrapolate and self._goal(point[None])[1][0] > self._most_leverage * (1 - 1e-5):
            binding.append("the combination is as unusual as any in the data")
        if binding:
            yield f"What limits the answer: {'; '.join(binding)}."
        if extrapolate:
            if assumed := self._assumptions(point):
                yield f"This assumes that the model still holds {assumed}."
        else:
            yield from self._compared(point)

    def _compared(self, point: Array) -> Iterator[str]:
        try:
            free = self.unguarded()
        except BetahatError:
            yield f"Beyond the data, the model lets `{self._goal.label}` improve without limit."
            return
        here, there = self._goal(np.array([point, free]))[0]
        if self._sign * (there - here) > 1e-9 * abs(here) and (assumed := self._assumptions(free)):
            yield (
                "Unguarded (extrapolate=True), the model would choose "
                f"{_spelled(dict(zip(self._names, free, strict=True)))} and promise "
                f"{amount(there)}. That assumes it still holds {assumed}."
            )

    def _assumptions(self, point: Array) -> str:
        beyond = []
        for name, x, low, high in zip(
            self._names, point, self._seen_low, self._seen_high, strict=True
        ):
            if x > high:
                times = f"{amount(x / high, 2)} times" if x > 1.1 * high > 0 else "above"
                beyond.append(f"`{name}` {times} the largest seen ({amount(high)})")
            elif x < low:
                beyond.append(f"`{name}` below the smallest seen ({amount(low)})")
        if beyond:
            return f"with {listing(beyond, quote='')}"
        unusual = self._goal(point[None])[1][0] > self._most_leverage * (1 + 1e-8)
        return "for a combination unlike any in the data" if unusual else ""

    def surface(self, point: Array) -> pl.DataFrame:
        """The objective around the optimum, in the variables with the largest amounts."""
        order = np.argsort(-np.abs(point), kind="stable")[: 2 + (self._total is not None)]
        moving = np.sort(order)
        axes, rest = (
            (moving, None) if self._total is None or len(moving) == 1 else (moving[:-1], moving[-1])
        )
        low, high = np.minimum(self._seen_low, point), np.maximum(self._seen_high, point)
        if rest is not None:
            low = np.where(np.isinf(self._low), low, self._low)
            high = low + point[moving].sum() - low[moving].sum()
        lines = [
            np.linspace(low[j], high[j], _GRID ** (3 - len(axes)) // (1 + 9 * (len(axes) == 1)))
            for j in axes
        ]
        points = np.tile(point, (math.prod(map(len, lines)), 1))
        points[:, axes] = np.stack(np.meshgrid(*lines), axis=-1).reshape(-1, len(axes))
        if rest is not None:
            points[:, rest] -= points.sum(axis=1) - point.sum()
        slack = 1e-9 * self._range
        allowed = ((points >= self._low - slack) & (points <= self._high + slack)).all(axis=1)
        points = np.clip(points, self._low, self._high)
        values, leverage = self._goal(points)
        outside = ((points < self._seen_low) | (points > self._seen_high)).any(axis=1)
        columns = {
            self._names[j]: grid
            for j, grid in zip(
                axes, np.stack(np.meshgrid(*lines)).reshape(len(axes), -1), strict=True
            )
        }
        columns["objective"] = np.where(allowed, values, np.nan)
        return pl.DataFrame(columns | {"extrapolation": outside | (leverage > self._most_leverage)})

"""What `optimize` solves: an objective, its bounds and total, and the data that guard it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from betahat.arrays import Array, Mask
from betahat.errors import BetahatError
from betahat.fit.fit import Fit
from betahat.inference.marginal.axes import Predictors, as_number
from betahat.notes import Advice, option
from betahat.questions.optimizing.maximum import SearchRegion, Surface, maximize
from betahat.questions.optimizing.objective import ObjectiveFunction
from betahat.wording import amount, listing

# Where nothing bounds a variable, the search stops this many data ranges away.
_FAR = 1e4
# An amount within this many data ranges of a bound is pressing against it.
_NEAR = 1e-6
# The shares of the way from the optimum to a random point at which its near rivals lie.
_APPROACHES = 2.0 ** -np.arange(0.5, 7, 0.5)
_TOTAL, _BOUNDS = option("total"), option("bounds")


class Unbounded(BetahatError):
    """The objective has no best value within the bounds."""


class Box(NamedTuple):
    """The least and the greatest amount of each variable."""

    low: Array
    high: Array

    @property
    def width(self) -> Array:
        return self.high - self.low

    def within(self, other: Box) -> Box:
        return Box(np.maximum(self.low, other.low), np.minimum(self.high, other.high))


@dataclass(frozen=True, eq=False)
class AllocationProblem:
    """Make `sign` × `goal` largest, over the variables `names`.

    Attributes:
        bounds: What the user allows, with infinite ends where a side is open.
        seen: The data's ranges.
        mean: The data's means.
    """

    fit: Fit
    names: list[str]
    goal: ObjectiveFunction
    sign: int
    total: float | None
    bounds: Box
    seen: Box
    mean: Array
    seed: int

    @classmethod
    def of(
        cls,
        known: Predictors,
        names: list[str],
        goal: ObjectiveFunction,
        *,
        sign: int,
        total: float | None,
        bounds: Mapping[str, Any] | None,
        seed: int,
    ) -> AllocationProblem:
        low, high, mean, _ = np.transpose([known.extent(name) for name in names])
        floor = np.where((low < 0) & (total is None), -np.inf, 0.0)
        allowed = _bounds(names, floor, known.keyed("bounds", bounds))
        problem = cls(known.fit, names, goal, sign, total, allowed, Box(low, high), mean, seed)
        problem._check_feasible(allowed, "The bounds", "Change " + _TOTAL + " or " + _BOUNDS + ".")
        return problem

    @property
    def scale(self) -> Array:
        """Each variable's range in the data, or 1 if it never varied."""
        return np.where(self.seen.width > 0, self.seen.width, 1)

    def unusualness(self, point: Array) -> float:
        """A point's leverage, over the largest in the data."""
        return float(self.goal(point[None])[1][0] / (self.fit.support.leverage or np.nan))

    def guarded(self) -> Array:
        """The best point that `predict` would not mark as an extrapolation."""
        remedy = "Change " + _TOTAL + ", " + _BOUNDS + " or " + option("at")
        remedy += ", or go beyond the data with " + option("extrapolate", True) + "."
        self._check_feasible(self._inside, "The data's ranges and the bounds", remedy)
        if (point := self._maximize(self._within_data, self._inside)) is None:
            raise BetahatError("No allowed combination is like any in the data. " + remedy)
        return point

    def unguarded(self) -> Array:
        """The best point within the bounds, wherever the data lie."""
        (low, high), far = self.bounds, self._far
        if (point := self._maximize(self._anywhere, self._closed)) is None:
            raise BetahatError("The model has no prediction within the bounds. Change them.")
        open_ahead = np.isinf(np.where(point > self.mean, high, low))
        remote = np.abs(point - self.mean) > far / 10
        if (away := open_ahead & (remote | self._saturated(point))).any():
            raise Unbounded(
                f"`{self.goal.label}` improves without limit in `{self.names[away.argmax()]}`. "
                "Give " + _TOTAL + " or " + _BOUNDS + "."
            )
        self._check_attained(point)
        return point

    def rivals(self, point: Array, extrapolate: bool) -> Array:
        """The point, and then others that might have been chosen: near it, and everywhere."""
        surface = self._anywhere if extrapolate else self._within_data
        region = self._region(self._closed if extrapolate else self._inside)
        others = region.sample(np.random.default_rng(self.seed))[::3]
        steps = np.resize(_APPROACHES, len(others))[:, None]
        points = np.vstack([others, point + steps * (others - point)])
        values, margins = surface(points)
        return np.vstack([point, points[np.isfinite(values) & (margins >= 0)]])

    @property
    def _inside(self) -> Box:
        return self.bounds.within(self.seen)

    @property
    def _far(self) -> Array:
        return _FAR * (self.scale + abs(self.total or 0))

    @property
    def _closed(self) -> Box:
        """The bounds, with each open side closed far from the data."""
        low, high = self.bounds
        return Box(
            np.where(np.isinf(low), np.minimum(self.mean, high) - self._far, low),
            np.where(np.isinf(high), np.maximum(self.mean, low) + self._far, high),
        )

    def _within_data(self, points: Array) -> tuple[Array, Array]:
        values, leverage = self.goal(points)
        return self.sign * values, 1 + 1e-9 - leverage / (self.fit.support.leverage or np.nan)

    def _anywhere(self, points: Array) -> tuple[Array, Array]:
        return self.sign * self.goal(points)[0], np.ones(len(points))

    def _region(self, box: Box) -> SearchRegion:
        low, high = box
        if (total := self.total) is not None:
            # Each variable must take what the others cannot, and leave them what they need.
            low = np.clip(total - (box.high.sum() - box.high), *box)
            high = np.clip(total - (box.low.sum() - box.low), *box)
        return SearchRegion(low, high, total, self.mean, self.scale)

    def _maximize(self, surface: Surface, box: Box) -> Array | None:
        region = self._region(box)
        if self.fit.aliased:
            self._check_estimable(region)
        return maximize(surface, region, self.seed)

    def _saturated(self, point: Array) -> Mask:
        """For each variable, whether the search stopped only because the mean ran out of digits.

        An exponential overflows, and a chance rounds to 1, long before the search's own limit.
        """
        if self.total is not None:
            return np.zeros(len(point), bool)
        points = np.vstack([point, point + np.diag(point - self.mean)])
        values = self.sign * self.goal(points)[0]
        eta = self.goal.rows(points).dot(self.fit.solution.theta)
        return np.asarray((values[1:] >= values[0]) & (np.abs(eta[1:] - eta[0]) > 1))

    def _check_feasible(self, box: Box, what: str, remedy: str) -> None:
        if (empty := box.low > box.high).any():
            name = self.names[empty.argmax()]
            raise BetahatError(f"{what} leave no value for `{name}`. " + remedy)
        if (total := self.total) is None:
            return
        least, most, slack = math.fsum(box.low), math.fsum(box.high), 1e-12 * abs(total)
        if not least - slack <= total <= most + slack:
            limit = f"at least {amount(least)}" if total < least else f"at most {amount(most)}"
            raise BetahatError(f"{what} allow a total of {limit}, not {amount(total)}. " + remedy)

    def _check_estimable(self, region: SearchRegion) -> None:
        """If aliasing leaves hardly any point a prediction, the best of those is no answer."""
        values, _ = self.goal(region.sample(np.random.default_rng(self.seed)))
        if np.isfinite(values).mean() < 0.01:
            raise BetahatError(
                f"The data cannot say what happens when {listing(self.names)} change this way, "
                f"because the fit has no estimate for {listing(self.fit.aliased)}. If the amounts "
                "always have the same sum, give it as "
                + _TOTAL
                + ". Otherwise change "
                + option("at")
                + ", or take what is aliased out of the formula."
            )

    def _check_attained(self, point: Array) -> None:
        """Refuse a point that only creeps up on a bound with no value, as a log has none at 0."""
        low, high = self.bounds
        nearest = np.where(point - low < high - point, low, high)
        for j in np.flatnonzero(np.abs(point - nearest) < _NEAR * self.scale):
            steps = np.tile(point, (3, 1))
            steps[1:, j] = (point[j] + nearest[j]) / 2, nearest[j]
            here, closer, there = self.sign * self.goal(steps)[0]
            if closer > here and not np.isfinite(there):
                raise Unbounded(
                    f"`{self.goal.label}` keeps improving as `{self.names[j]}` nears "
                    f"{amount(nearest[j])}, where the model has no value. Give "
                    + _BOUNDS
                    + " that stop short of that."
                )


def _bounds(names: list[str], floor: Array, given: Mapping[str, Any]) -> Box:
    low, high = floor.copy(), np.full(len(names), np.inf)
    for name, pair in given.items():
        if name not in names or not isinstance(pair, (tuple, list, np.ndarray)) or len(pair) != 2:
            raise BetahatError(
                _BOUNDS
                + " takes a least and a greatest amount, as in "
                + Advice('{"TV": (10, 80)}', "TV=10,80")
                + ", for variables in "
                + option("over")
                + f": see `{name}`."
            )
        place, (least, greatest) = names.index(name), pair
        low[place] = -np.inf if least in (None, -np.inf) else as_number(name, least)
        high[place] = np.inf if greatest in (None, np.inf) else as_number(name, greatest)
    return Box(low, high)

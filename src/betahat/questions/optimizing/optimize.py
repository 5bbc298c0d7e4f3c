"""The best allocation, or the best setting, that a fit supports."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from betahat.arrays import Array
from betahat.data.opening import as_source
from betahat.data.source import as_names
from betahat.design.lagged import SteadyState
from betahat.display import Section
from betahat.errors import BetahatError, check_choice, check_count, check_fraction
from betahat.fit.capabilities import require
from betahat.fit.fit import Fit, check_fit
from betahat.fit.means import MeanScale
from betahat.fit.predict import Prediction
from betahat.inference.marginal.axes import Axis, Predictors, as_number
from betahat.notes import Advice, Note, option
from betahat.questions.causes import causal_note
from betahat.questions.optimizing.limits import limit_notes, spelled
from betahat.questions.optimizing.objective import ObjectiveFunction, held_values
from betahat.questions.optimizing.problem import AllocationProblem
from betahat.questions.optimizing.winner import winners_level
from betahat.results import Result
from betahat.wording import amount, listing, percent, unused

MOST_VARIABLES = 50
# The surface's points along each axis, for one variable and for two.
_CURVE_POINTS, _GRID_POINTS = 372, 61
# In place of `predict`'s note, which speaks of new rows.
_MEAN_EFFECT = Note("average_effects", "The prediction is at the mean of the absorbed effects.")


@dataclass(frozen=True, eq=False, repr=False)
class Optimum(Result):
    """The best values of some predictors. `table` is the prediction there.

    Attributes:
        objective: What was optimised.
        centre: The words that lead it in a sentence, such as "expected" or "median of".
        value: Its value at the optimum.
        interval: The confidence interval of that value. Like that of `table`, it allows for the
            allocation having been chosen as the best.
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
    centre: str = field(repr=False)
    response: str = field(repr=False)
    surface: pl.DataFrame = field(repr=False)
    table: pl.DataFrame
    notes: tuple[Note, ...]

    @property
    def allocation(self) -> dict[str, float]:
        """Each variable's amount, in the order of `over`."""
        return dict(self.amounts)

    @property
    def sentence(self) -> str:
        """The answer in words."""
        among = "" if self.total is None else f"With {self.total:,.15g} to split, "
        low, high = map(amount, self.interval)
        return (
            f"{among}{'the' if among else 'The'} {'lowest' if self.minimize else 'highest'} "
            f"{self.centre} {self.objective} is {amount(self.value)} ({percent(self.level)} "
            f"interval {low} to {high}), at {spelled(self.allocation)}."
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
    scale: str | None = None,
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
        scale: The scale of `table`: "model" or "response", as for `predict`.
        seed: The seed of the search's starting points, and of the interval's simulation.
    """
    check_fit(fit, "optimize")
    require(fit.ranges, "`optimize`")
    level = check_fraction("level", level)
    sign = -1 if check_choice("minimize", minimize, (False, True)) else 1
    extrapolate = check_choice("extrapolate", extrapolate, (False, True))
    seed = check_count("seed", seed, 0)
    total = None if total is None else as_number("total", total)
    if alone := fit.design.standalone:
        raise BetahatError(
            f"`optimize` chooses lasting values, which cannot set `{alone[0]}`. Add that term to "
            "the table as a column, and fit again."
        )
    predictors = Predictors(fit, fit.design.predictors)
    names = _chosen(predictors, over)
    held = held_values(predictors, names, at)
    # Where no smearing holds, the mean is known only on the model's scale.
    contradicted = objective is None and fit.smearing and fit.smearing.contradiction
    means = MeanScale.of(fit, "model" if contradicted else fit.link.scale)
    if contradicted and not fit.link.rising:
        sign = -sign
    goal = ObjectiveFunction(fit, names, held, objective, means)
    problem = AllocationProblem.of(
        predictors, names, goal, sign=sign, total=total, bounds=bounds, seed=seed
    )
    if not extrapolate:
        _check_held(predictors, held)
    point = problem.unguarded() if extrapolate else problem.guarded()
    row = goal.row(point)
    values, rates, spreads = goal.linearized(problem.rivals(point, extrapolate))
    wider = winners_level(sign * values, spreads, level, seed)

    def predicted(on: str | None) -> tuple[Prediction, pl.DataFrame]:
        """The prediction, and its table with the limit on the worse side moved out."""
        usual, wide = (
            fit.predict(SteadyState(as_source(row)), level=each, scale=on)
            for each in (level, wider)
        )
        # The model's scale runs against the response's under a link that falls.
        alike = fit.link.rising or usual.scale == means.link.scale
        better = sign * rates[0] * (1 if alike else -1)
        side = "conf_low" if better > 0 else "conf_high"
        return usual, usual.table.with_columns(wide.table[side])

    prediction, table = predicted(scale)
    own = table if prediction.scale == means.link.scale else predicted(means.link.scale)[1]
    mean_and_ends = own["estimate", "conf_low", "conf_high"].to_numpy()[0]
    value, *ends = goal.of_means(np.tile(point, (3, 1)), mean_and_ends).tolist()
    notes = list(limit_notes(problem, point, extrapolate))
    notes += [_MEAN_EFFECT if n.code == _MEAN_EFFECT.code else n for n in prediction.notes]
    if held:
        settings = listing((f"`{name}` at {a.labels[0]}" for name, a in held.items()), quote="")
        remedy = "Choose other values with " + option("at") + "."
        notes.append(Note("held", f"This holds {settings}.", remedy))
    return Optimum(
        objective=goal.label,
        minimize=sign < 0,
        total=total,
        value=value,
        interval=(min(value, *ends), max(value, *ends)),
        level=level,
        held={name: row[name] for name in held},
        amounts=tuple(zip(names, point.tolist(), strict=True)),
        centre=_centre(goal),
        response=MeanScale.of(fit, scale).link.name,
        surface=_surface(problem, point),
        table=table,
        notes=(*notes, causal_note(fit, names)),
    )


def _centre(goal: ObjectiveFunction) -> str:
    """A quantile fit gives no expected value."""
    if goal.scale.link.quantile is None:
        return "expected"
    return f"{goal.scale.link.centre} of" if goal.label == goal.response else "predicted"


def _chosen(predictors: Predictors, over: str | Sequence[str]) -> list[str]:
    names = [predictors.resolve(name) for name in as_names(over)]
    if not 0 < len(set(names)) == len(names) <= MOST_VARIABLES:
        raise BetahatError(
            option("over") + f" must name from 1 to {MOST_VARIABLES} predictors, once each."
        )
    for name in names:
        if predictors.is_factor(name) or predictors.kind(name) != "number":
            raise BetahatError(
                f"`{name}` is not an amount, so it cannot be optimised. Fix it with "
                + option("at")
                + ", or compare its values with "
                + Advice("`means`", "`betahat means`")
                + "."
            )
    return names


def _check_held(predictors: Predictors, held: Mapping[str, Axis]) -> None:
    for name, axis in held.items():
        extent = predictors.fit.support.extents.get(name)
        if extent and not extent.low <= np.asarray(axis.values)[0] <= extent.high:
            raise BetahatError(
                f"`{name}` at {axis.labels[0]} lies outside the data ({amount(extent.low)} to "
                f"{amount(extent.high)}). Choose a value inside, or allow it with "
                + option("extrapolate", True)
                + "."
            )


def _surface(problem: AllocationProblem, point: Array) -> pl.DataFrame:
    """The objective on a grid through the optimum, in the variables with the largest amounts."""
    bounds, seen = problem.bounds, problem.seen
    low, high = np.minimum(seen.low, point), np.maximum(seen.high, point)
    largest = np.argsort(-np.abs(point), kind="stable")
    axes, rest = np.sort(largest[:2]), None
    if problem.total is not None and len(point) > 1:
        # Up to three variables share what they have now, and the last takes what is left.
        sharing = np.sort(largest[:3])
        axes, rest = sharing[:-1], sharing[-1]
        low = np.where(np.isinf(bounds.low), low, bounds.low)
        high = low + (point - low)[sharing].sum()
    steps = _CURVE_POINTS if len(axes) == 1 else _GRID_POINTS
    lines = [np.linspace(low[j], high[j], steps) for j in axes]
    grid = np.stack(np.meshgrid(*lines)).reshape(len(axes), -1)
    points = np.tile(point, (grid.shape[1], 1))
    points[:, axes] = grid.T
    if rest is not None:
        points[:, rest] -= points.sum(axis=1) - point.sum()

    clipped = np.clip(points, *bounds)
    allowed = (np.abs(points - clipped) <= 1e-9 * problem.scale).all(axis=1)
    values, leverage = problem.goal(clipped)
    outside = ((clipped < seen.low) | (clipped > seen.high)).any(axis=1)
    columns = {problem.names[j]: line for j, line in zip(axes, grid, strict=True)}
    columns[unused("objective", columns)] = np.where(allowed, values, np.nan)
    columns[unused("extrapolation", columns)] = outside | (leverage > problem.fit.support.leverage)
    return pl.DataFrame(columns)

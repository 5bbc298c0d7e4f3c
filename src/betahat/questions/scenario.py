"""A change to the predictors, and the mean difference that it makes over a fit's rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from betahat.arrays import Array, Indices, Mask
from betahat.data.block import Block, Values
from betahat.errors import BetahatError
from betahat.inference.marginal.axes import Axis, Predictors, as_number, in_words
from betahat.inference.marginal.points import encode, to_matrix, with_columns
from betahat.linalg.groups import GroupSums
from betahat.linalg.matrix import Matrix
from betahat.model.fit import Fit
from betahat.model.frame import Census, Frame
from betahat.model.predict import Predictor
from betahat.model.response import ResponseScale
from betahat.model.rows import Batch
from betahat.wording import listing

Settings = Mapping[str, Any] | None


class Scenario(NamedTuple):
    """Predictors are put at `start`. Then some go `to` values, and others to x·`times` + `add`."""

    start: dict[str, Axis]
    to: dict[str, Axis]
    times: dict[str, float]
    add: dict[str, float]

    @classmethod
    def of(
        cls, known: Predictors, change: Settings, times: Settings, start: Settings, to: Settings
    ) -> Scenario:
        scenario = cls(
            _one_each(known, "start", start),
            _one_each(known, "to", to),
            _amounts(known, "times", times),
            _amounts(known, "change", change),
        )
        if not (scenario.to or scenario.times or scenario.add):
            raise BetahatError(
                'Say what changes: an amount to add, as in {"TV": 20}, a multiple in `times`, or '
                "a new value in `to`."
            )
        if both := [name for name in scenario.to if name in scenario.times | scenario.add]:
            raise BetahatError(f"`{both[0]}` is both set by `to` and changed. Give just one.")
        return scenario

    @property
    def changed(self) -> list[str]:
        return list(self.to | self.times | self.add)

    def after(self, block: Block) -> Block:
        """Rows that are at the `start`, once they are changed."""
        columns = repeated(list(self.to.values()), [0] * len(self.to), block.size)
        for name in self.times | self.add:
            before = np.asarray(block.columns[name], float)
            columns[name] = before * self.times.get(name, 1) + self.add.get(name, 0)
        return with_columns(block, columns)

    def __str__(self) -> str:
        parts = []
        for name in self.changed:
            origin = self.start[name].labels[0] if name in self.start else None
            if name in self.to:
                since = "" if origin is None else f" from {origin}"
                parts.append(f"{name}{since} to {self.to[name].labels[0]}")
                continue
            text = name + (f" × {in_words(self.times[name])}" if name in self.times else "")
            if name in self.add:
                text += f" {'-' if self.add[name] < 0 else '+'} {in_words(abs(self.add[name]))}"
            parts.append(text if origin is None else f"{text} from {origin}")
        return listing(parts, quote="")


def _one_each(known: Predictors, option: str, given: Settings) -> dict[str, Axis]:
    axes = known.settings(option, given)
    for name, axis in axes.items():
        if axis.size > 1:
            raise BetahatError(f"`{option}` takes one value for `{name}`. Ask once for each.")
    return axes


def _amounts(known: Predictors, option: str, given: Settings) -> dict[str, float]:
    amounts = known.keyed(option, given)
    for name in amounts:
        if known.kind(name) == "text":
            raise BetahatError(
                f"`{name}` is a factor, so it cannot be added to or multiplied. Switch its level "
                "with `to`."
            )
    return {name: as_number(name, amount) for name, amount in amounts.items()}


def repeated(axes: Sequence[Axis], places: Sequence[Any], size: int) -> dict[str, Values]:
    """Columns of `size` rows, with each axis at its place: one for all the rows, or one each."""
    return {
        axis.name: axis.values[np.broadcast_to(place, size)]
        for axis, place in zip(axes, places, strict=True)
    }


class Totals(NamedTuple):
    """Sums over each group's rows, which add over blocks.

    Attributes:
        before, after: The gradients of the predictions.
        counts: Four rows: the rows, their change in prediction, those beyond the data, and those
            whose prediction the data cannot estimate.
    """

    before: GroupSums
    after: GroupSums
    counts: Array

    def __add__(self, other: Any) -> Totals:  # type: ignore[override]
        return Totals(*(a + b for a, b in zip(self, other, strict=True)))

    def gradients(self) -> Array:
        """For each group, the row of [X y] that is the gradient of its total change."""
        return (self.after.matrix().toarray() - self.before.matrix().toarray()).T


class Comparison:
    """Predictions for any rows before and after a change, on the model's scale or taken `back`."""

    def __init__(self, fit: Fit, scenario: Scenario, back: ResponseScale | None) -> None:
        self._design, self._solution, self._support = fit.design, fit.solution, fit.support
        self._scenario, self._back, self._predictor = scenario, back, Predictor(fit)

    def totals(self, block: Block, groups: Indices, count: int, *, observed: bool) -> Totals:
        """The sums for rows at their start. `observed` rows are known to lie within the data."""
        sums, predictions = [], []
        beyond, unknown = np.zeros((2, block.size), bool)
        for rows, inside in ((block, observed), (self._scenario.after(block), False)):
            values = encode(self._design, rows)
            matrix = to_matrix(self._design, values, rows.size, self._solution.shift.by)
            if not inside:
                outside, estimable = self._placed(matrix, rows)
                beyond |= outside | ~estimable
                unknown |= ~estimable
            mean, steepness = matrix.dot(self._solution.theta), np.ones(rows.size)
            if back := self._back:
                smearing = self._support.smearing
                mean, steepness = back.mean(mean, smearing), back.slope(mean, smearing)
            sums.append(GroupSums(matrix, steepness, groups, count))
            predictions.append(mean)
        parts = (np.ones(block.size), predictions[1] - predictions[0], beyond, unknown)
        counts = np.array([np.bincount(groups, part, count) for part in parts], float)
        return Totals(sums[0], sums[1], counts)

    def _placed(self, matrix: Matrix, rows: Block) -> tuple[Mask, Mask]:
        """Whether each row lies beyond the data, and whether it can be predicted."""
        leverage = self._predictor.leverage(matrix)
        extents = {name: e for name, e in self._support.extents.items() if name in rows.columns}
        batch = Batch(matrix, Frame(None, {}, None, Census(rows.size)), rows)
        beyond = self._support._replace(extents=extents).beyond(batch, leverage)
        return beyond, self._predictor.estimable(matrix, leverage)

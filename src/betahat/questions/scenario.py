"""A change to the predictors, and the mean difference that it makes over a fit's rows."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from betahat.arrays import Array, Indices, Mask
from betahat.data.block import Block
from betahat.data.parallel import add
from betahat.design.batch import Batch
from betahat.errors import BetahatError
from betahat.fit.fit import Fit
from betahat.fit.means import MeanScale
from betahat.fit.predict import Predictor
from betahat.inference.marginal.axes import Axis, Predictors, as_number, in_words
from betahat.inference.marginal.points import (
    at_every_time,
    combined,
    repeated,
    rows_at,
    with_columns,
)
from betahat.linalg.groups import GroupSums
from betahat.linalg.matrix import Matrix
from betahat.notes import Advice, option
from betahat.questions.vocabulary import Vocabulary
from betahat.wording import amount, listing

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
                "Say what changes: an amount to add, as in "
                + Advice('{"TV": 20}', "--add TV=20")
                + ", a multiple in "
                + option("times")
                + ", or a new value in "
                + option("to")
                + "."
            )
        if both := [name for name in scenario.to if name in scenario.times | scenario.add]:
            raise BetahatError(
                f"`{both[0]}` is both set by " + option("to") + " and changed. Give just one."
            )
        return scenario

    @property
    def changed(self) -> list[str]:
        return list(self.to | self.times | self.add)

    def after(self, block: Block) -> Block:
        """Rows that are at the `start`, once they are changed."""
        columns = repeated(list(self.to.values()), [0] * len(self.to), block.size)
        for name in self.times | self.add:
            columns |= at_every_time(block, name, partial(self._moved, name))
        return with_columns(block, columns)

    def _moved(self, name: str, values: Array) -> Array:
        return values * self.times.get(name, 1) + self.add.get(name, 0)

    def clause(self, vocabulary: Vocabulary) -> str:
        """The change as a client would say it: "`TV` rises by 20 and `radio` falls by 10%"."""
        parts = []
        for name in self.changed:
            unit, moves = vocabulary.suffix(name), []
            if name in self.to:
                moves.append(f"goes to {self.to[name].labels[0]}{unit}")
            if (times := self.times.get(name)) is not None:
                share = amount(100 * abs(times - 1), 6)
                moves.append(f"{'falls' if times < 1 else 'rises'} by {share}%")
            if (add := self.add.get(name)) is not None:
                moves.append(f"{'falls' if add < 0 else 'rises'} by {in_words(abs(add))}{unit}")
            since = f" from {self.start[name].labels[0]}" if name in self.start else ""
            parts.append(f"`{name}` {' and then '.join(moves)}{since}")
        return listing(parts, quote="")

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


def _one_each(known: Predictors, argument: str, given: Settings) -> dict[str, Axis]:
    axes = known.settings(argument, given)
    for name, axis in axes.items():
        if axis.size > 1:
            raise BetahatError(
                option(argument) + f" takes one value for `{name}`. Ask once for each."
            )
    return axes


def _amounts(known: Predictors, argument: str, given: Settings) -> dict[str, float]:
    amounts = known.keyed(argument, given)
    for name in amounts:
        if known.kind(name) == "text":
            raise BetahatError(
                f"`{name}` is a factor, so it cannot be added to or multiplied. Switch its level "
                "with " + option("to") + "."
            )
        if known.kind(name) == "date" and argument == "times":
            raise BetahatError(
                f"`{name}` is a date, so it cannot be multiplied. Add days to it with "
                + option("change", flag="--add")
                + "."
            )
    return {name: as_number(name, each) for name, each in amounts.items()}


class ScenarioSums(NamedTuple):
    """Sums over each group's rows (last axis), which add over blocks.

    Attributes:
        counts: The rows; their weight; those that lie beyond the data, before or after the
            change; and those among them whose prediction the data cannot estimate.
        change: The gradients of the change and, under a curved link, its values and smearing.
        before: The same for the mean before the change, if ratios are wanted.
    """

    counts: GroupSums
    change: Sequence[GroupSums]
    before: Sequence[GroupSums]

    def __add__(self, other: Any) -> ScenarioSums:  # type: ignore[override]
        return ScenarioSums(*add(tuple(self), tuple(other)))


class ScenarioEffect:
    """Predictions for any rows before and after a change.

    Args:
        settled: The predictors that are given values before the change.
    """

    def __init__(self, fit: Fit, scenario: Scenario, settled: Iterable[str], on: MeanScale) -> None:
        self._fit, self._scenario, self._on, self._predictor = fit, scenario, on, Predictor(fit)
        # A predictor that is left alone cannot leave its range.
        moved = {*settled, *scenario.changed}
        extents = {name: extent for name, extent in fit.support.extents.items() if name in moved}
        self._support = fit.support._replace(extents=extents)

    def observed(self, batch: Batch) -> Matrix:
        """A batch of the fit's own rows as they are predicted: with no response but the offsets."""
        offsets = batch.frame.offset(self._fit.design.formula.offsets)
        return batch.matrix.with_response(0.0 - offsets - self._fit.solution.shift.by[-1])

    def totals(
        self,
        start: Block,
        groups: Indices,
        count: int,
        weights: Array,
        effects: Array | float = 0.0,
        observed: Matrix | None = None,
        copies: Array | float = 1.0,
    ) -> ScenarioSums:
        """The sums for rows at their `start`. Rows that are as `observed` lie within the data."""
        end, link = self._scenario.after(start), self._on.link
        before = rows_at(self._fit, start) if observed is None else observed
        after = rows_at(self._fit, end)
        beyond, unknown = self._placed(after, end)
        if observed is None:
            beyond, unknown = np.logical_or((beyond, unknown), self._placed(before, start))

        def sums(*parts: Matrix) -> list[GroupSums]:
            return [GroupSums(part, weights, groups, count) for part in parts]

        if link.linear:
            change = sums(combined(after, before, -1))
            old = self._expanded(before, self._eta(before, effects)) if link.has_ratios else []
        else:
            first, second = (self._eta(rows, effects) for rows in (before, after))
            if self._fit.infinite:
                # A row at one limit both times has no change. One that reaches or leaves a limit
                # has a change whose error is unknown.
                stays = np.isinf(first) & (first == second)
                beyond &= ~stays
                unknown = ~(stays | (np.isfinite(first) & np.isfinite(second)))
            old, new = self._expanded(before, first), self._expanded(after, second)
            change = sums(*(combined(a, b, -1) for a, b in zip(new, old, strict=True)))
        tallies = np.array(np.broadcast_arrays(copies, weights, beyond * copies, unknown), float)
        counts = GroupSums(Matrix(tallies), np.ones(start.size), groups, count)
        return ScenarioSums(counts, change, sums(*old))

    def _eta(self, rows: Matrix, effects: Array | float) -> Array:
        fit, predictor = self._fit, self._predictor
        eta = rows.dot(fit.solution.theta) + effects
        if not fit.infinite or self._on.link.linear:
            return eta
        return predictor.or_limit(eta, rows, predictor.estimable(rows, predictor.leverage(rows)))

    def _expanded(self, rows: Matrix, eta: Array) -> list[Matrix]:
        """The gradient of each row's mean, and that mean beside its dependence on the smearing."""
        value, slope, smeared = self._on.expand(eta, rows)
        return [rows.scaled(np.nan_to_num(slope)), Matrix(np.vstack([value, smeared]))]

    def _placed(self, matrix: Matrix, rows: Block) -> tuple[Mask, Mask]:
        """Whether each row lies beyond the data, and whether it cannot even be predicted."""
        leverage = self._predictor.leverage(matrix)
        unknown = ~self._predictor.estimable(matrix, leverage)
        return self._support.beyond(rows.columns.__getitem__, leverage) | unknown, unknown

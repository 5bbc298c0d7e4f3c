"""The objective of `optimize`: the prediction, or an expression in it, given some predictors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.data.block import Block, Values
from betahat.data.table import Table
from betahat.design.batch import make_batch
from betahat.design.lagged import SteadyState
from betahat.design.new_rows import new_rows
from betahat.errors import BetahatError, suggestion
from betahat.fit.fit import Fit
from betahat.fit.means import MeanScale
from betahat.fit.predict import Predictor
from betahat.formula.evaluate import evaluate_numbers
from betahat.formula.parser import parse
from betahat.inference.marginal.axes import Axis, Predictors
from betahat.inference.marginal.points import with_columns
from betahat.linalg.matrix import Matrix
from betahat.notes import option
from betahat.questions.typical import as_given

_MOST_CELLS = 2**21


def held_values(
    predictors: Predictors, over: Sequence[str], at: Mapping[str, Any] | None
) -> dict[str, Axis]:
    """Every other predictor at one value: as given, or else its mean or its commonest level."""
    held = predictors.settings("at", at)
    for name, axis in held.items():
        if name in over or axis.size > 1:
            raise BetahatError(
                option("at")
                + f" takes one value for `{name}`, and only if it is not in "
                + option("over")
                + "."
            )
    for name in predictors.names:
        if name not in held and name not in over:
            usual = predictors.usual(name)
            held[name] = usual.take([int(usual.levels.counts.argmax())]) if usual.levels else usual
    return held


class ObjectiveFunction:
    """The quantity to optimise, in which the response stands for its predicted mean.

    Attributes:
        response: The name of the response on its own scale, where there is a way back to it.
        scale: The way to that scale.
        label: The objective as written.
    """

    def __init__(
        self,
        fit: Fit,
        over: Sequence[str],
        held: Mapping[str, Axis],
        text: str | None,
        scale: MeanScale,
    ) -> None:
        self._fit, self._over, self._held = fit, over, held
        self._predictor, self.scale = Predictor(fit), scale
        self.response = self.scale.link.name
        self._node = None if text is None or text == self.response else parse(text)
        self.label = self._node.code if self._node else self.response
        for node in self._node.walk() if self._node else ():
            if node.form == "name" and node.value not in (known := [self.response, *over, *held]):
                hint = suggestion(node.value, known)
                raise node.span.error(f"This is neither the response nor a predictor. {hint}")
        example = SteadyState(Table.from_mapping(self.row(np.ones(len(over)))))
        self._frame_spec = new_rows(fit.design, fit.solution.shift, example).frame_spec

    def row(self, point: Array) -> dict[str, Any]:
        """A point with the held values, as `predict` takes it."""
        held = as_given(self._fit.design, self._held.values())
        return dict(zip(self._over, point.tolist(), strict=True)) | held

    def _block(self, points: Array) -> Block:
        first = np.zeros(len(points), np.intp)
        columns: dict[str, Values] = {name: axis.values[first] for name, axis in self._held.items()}
        return Block(0, len(points), columns | dict(zip(self._over, points.T, strict=True)))

    def of_means(self, points: Array, mean: Array) -> Array:
        """The objective, given the response's mean at each point."""
        if self._node is None:
            return mean
        block = with_columns(self._block(points), {self.response: mean})
        return evaluate_numbers(self._node, block, {})

    def rows(self, points: Array) -> Matrix:
        """The points' shifted rows of [X y]."""
        fit, block = self._fit, self._block(points)
        with np.errstate(all="ignore"):
            unchecked = self._frame_spec._replace(finite=False)
            return make_batch(block, unchecked, fit.design, fit.solution.shift.by).matrix

    def linearized(self, points: Array) -> tuple[Array, Array, Array]:
        """At each point: the objective, its rate in the mean, and its `Covariance.spread`."""
        fit, rows = self._fit, self.rows(points)
        mean, slope, _ = self.scale.expand(rows.dot(fit.solution.theta), rows)
        step = 1e-6 * (np.abs(mean) + np.abs(mean).max() * 1e-6) + 1e-300
        with np.errstate(all="ignore"):
            values, above, below = (self.of_means(points, mean + k * step) for k in (0, 1, -1))
            rate = (above - below) / (2 * step)
            spreads = fit.covariance.spread(rows.dot(fit.solution.basis).T)
            return values, rate, (rate * slope)[:, None] * spreads

    def __call__(self, points: Array) -> tuple[Array, Array]:
        """The objective at each point, NaN where the model has none, and the points' leverage."""
        fit, step = self._fit, max(_MOST_CELLS // self._fit.design.dense_width, 1)
        if len(points) > step:
            parts = [self(points[start : start + step]) for start in range(0, len(points), step)]
            values, leverage = np.hstack(parts)
            return values, leverage
        with np.errstate(all="ignore"):
            matrix = self.rows(points)
            leverage, eta = self._predictor.leverage(matrix), matrix.dot(fit.solution.theta)
            known = self._predictor.estimable(matrix, leverage) & np.isfinite(eta)
            values = self.of_means(points, self.scale.mean(np.where(known, eta, 0), matrix))
            return np.where(known, values, np.nan), leverage

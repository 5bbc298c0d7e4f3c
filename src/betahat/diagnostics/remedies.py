"""Remedies for a failed check, each tried on the sampled rows before it is advised."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from betahat.arrays import Array
from betahat.design.batch import Batch
from betahat.design.rows import Rows
from betahat.diagnostics.added_columns import SampleRegression, explained_share, whitened_like
from betahat.diagnostics.boxcox import scaled_powers
from betahat.diagnostics.curvature import square_and_cube
from betahat.diagnostics.masking import Masked, masked_outliers
from betahat.diagnostics.missing_terms import candidates, straightening
from betahat.diagnostics.residuals import SampledRows
from betahat.fit.capabilities import require
from betahat.fit.fit import Fit
from betahat.linalg.matrix import Matrix

_LOWERING, _RAISING, _MOST_LOG_RANGE = (0, 0.5, -0.5, -1), (2, 3), 100
_CLEAR_T = 3.5
_ROUNDING = 1e-8
# A power may raise the root mean squared error on the response's own scale by this factor.
_TOLERATED_LOSS = 1.05


class PowerModel(NamedTuple):
    """The model of a power of the response. The power 0 stands for a log."""

    power: float
    slopes: Array
    residuals: Array


class RemedyTrials:
    """Other models of a least-squares fit's sampled rows."""

    def __init__(self, fit: Fit, rows: Rows, sample: SampledRows) -> None:
        self._fit, self._rows, self._sample = fit, rows, sample
        self._squares = squares = require(fit.least_squares, "`check`")
        self._mixed = squares.whitened or squares.demeaned

    @cached_property
    def _scales(self) -> Array:
        """What weighting multiplies each row by, which shows in any column that is not zero."""
        plain, whitened, *_ = self._sample
        with np.errstate(invalid="ignore"):
            scales = np.abs(whitened.dense).max(0) / np.abs(plain.dense).max(0)
        return np.nan_to_num(scales, nan=1.0)

    def _whitened(self, columns: Callable[[Matrix, Array], Array]) -> Array:
        """The sampled rows of some columns that are made from [X y] and the response, whitened.

        Where whitening mixes rows, those outside the sample count too, which takes passes.
        """
        rows, sample = self._rows, self._sample
        if not self._mixed:
            return columns(sample.plain, sample.response) * self._scales
        whitened = whitened_like(rows, lambda batch: columns(batch.matrix, rows.response(batch)))

        def sampled(batch: Batch) -> Array:
            return whitened(batch)[:, np.isin(batch.positions(), sample.positions)]

        return np.asarray(rows.gather(sampled)[:, sample.positions.argsort().argsort()])

    def _bends(self, slopes: Array) -> Array:
        """The whitened columns that RESET adds to a model with these coefficients."""
        centre = self._sample.plain.dot(slopes).mean()
        return self._whitened(lambda block, _: square_and_cube(block.dot(slopes) - centre))

    @cached_property
    def _model(self) -> SampleRegression:
        return SampleRegression(self._sample.whitened, self._fit.solution.shift)

    def _errors(self, values: Array, whitened: Array) -> Array:
        """The residuals of some values, without the whitening."""
        if self._squares.demeaned:
            return self._model.residuals(whitened)
        return values - self._sample.plain.dot(self._model.slopes(whitened))

    @cached_property
    def residuals(self) -> Array:
        return self._model.residuals(self._sample.whitened.dense[-1])

    @property
    def binary(self) -> bool:
        """Whether the response is 0 or 1."""
        return set(np.unique(self._sample.response)) == {0, 1}

    @property
    def sorted_by_response(self) -> bool:
        steps = np.diff(self._sample.response)
        return bool((steps >= 0).all() or (steps <= 0).all())

    @property
    def _rescalable(self) -> bool:
        """Whether nothing was given on the response's scale, as weights and offsets are."""
        return not (self._squares.weighted or self._fit.design.formula.offsets)

    @cached_property
    def powered(self) -> PowerModel | None:
        """The response after a log or another power; None unless that makes a better model.

        The response must be positive, and skewed the way that the power undoes. The power must
        clearly raise its likelihood (Box and Cox 1964), and predict it about as well or better.
        A log is preferred unless another power is clearly likelier.
        """
        y, response = self._sample.response, self._fit.design.formula.response
        as_given = response is not None and response.bare().form == "name"
        if not (self._rescalable and as_given and len(np.unique(y)) > 2 and y.min() > 0):
            return None
        if len(y) < self._fit.n and not is_positive(self._rows):
            return None
        centre, clear = np.log(y).mean(), math.exp(_CLEAR_T**2 / (2 * len(y)))
        powers = np.array(_RAISING if ((y - y.mean()) ** 3).mean() < 0 else _LOWERING, float)
        if self._fit.constant is None or np.ptp(np.log(y)) > _MOST_LOG_RANGE:
            return None

        def transformed(_: Matrix, y: Array) -> Array:
            return scaled_powers(np.log(y) - centre, powers)

        whitened = self._whitened(transformed)
        residuals = self._model.residuals(whitened)
        sizes = np.linalg.norm(residuals, axis=1) * np.exp(centre)
        best = int(np.argmin(sizes * np.where(powers, clear, 1)))
        values, power = transformed(self._sample.plain, y)[best], float(powers[best])
        fitted = values - self._errors(values, whitened[best])
        with np.errstate(all="ignore"):
            predicted = (
                np.maximum(1 + power * fitted, 0) ** (1 / power) if power else np.exp(fitted)
            )
            predicted *= y.sum() / predicted.sum()
        before = self._errors(self._sample.plain.dense[-1], self._sample.whitened.dense[-1])
        predicts = np.linalg.norm(y - predicted) < _TOLERATED_LOSS * np.linalg.norm(before)
        if not (predicts and sizes[best] * clear < np.linalg.norm(self.residuals)):
            return None
        return PowerModel(power, self._model.slopes(whitened[best]), residuals[best])

    @cached_property
    def by_power_of_mean(self) -> Array | None:
        """The residuals over the power of the fitted values that best gives their size."""
        fitted, sizes = self._sample.response - self.residuals, np.abs(self.residuals)
        if self._mixed or not self._rescalable or self.binary or fitted.min() <= 0:
            return None
        logs, used = np.log(fitted) - np.log(fitted).mean(), sizes > _ROUNDING * sizes.max()
        power = np.linalg.lstsq(np.vander(logs[used], 2), np.log(sizes[used]), rcond=None)[0][0]
        return np.asarray(self.residuals * np.exp(-power * logs))

    def evens_variance(self, residuals: Array | None) -> bool:
        """Whether these residuals shed most of the fit's excess in the Breusch–Pagan statistic."""

        def excess(residuals: Array) -> float:
            u = (residuals / residuals.std()) ** 2
            u -= u.mean()
            r2 = 1 - (self._model.residuals(u) ** 2).sum() / (u @ u)
            return float(len(u) * r2 - self._fit.df_model)

        return residuals is not None and excess(residuals) < excess(self.residuals) / 3

    def power_straightens(self, curved: float) -> bool:
        """Whether a power removes most of the share of the residuals that RESET finds `curved`."""
        if self.powered is None:
            return False
        _, slopes, residuals = self.powered
        return explained_share(self._model.new_axes(self._bends(slopes)), residuals) < curved / 3

    def missing_terms(self, slight: float) -> tuple[str, float] | None:
        """Changes to the formula that leave no more than a `slight` curve, and their share."""
        fit, plain, y = self._fit, self._sample.plain, self._sample.whitened.dense[-1]
        if not (terms := list(candidates(fit, plain, few=self._mixed))):
            return None
        columns = self._whitened(lambda block, _: np.vstack([t.columns(block) for t in terms]))
        ends = np.cumsum([len(term.columns(plain)) for term in terms])
        offered = list(zip(terms, np.split(columns, ends[:-1]), strict=True))
        # Whitening that mixes rows cannot be undone in a sample, so the fit's own curve stands in.
        own = self._bends(self._model.slopes(y)) if self._mixed else None

        def bends(fitted: Array) -> Array:
            if own is not None:
                return own
            fitted = fitted / self._scales
            return square_and_cube(fitted - fitted.mean()) * self._scales

        df = plain.n - self._model.rank - fit.absorbed_rank * plain.n // fit.n
        return straightening(offered, y, bends, self._model, df, slight)

    @cached_property
    def masked(self) -> Masked | None:
        """Outliers that mask one another, among the sampled rows."""
        if self.binary or self._mixed:
            return None
        return masked_outliers(self._sample.whitened, self._fit.solution.shift)


def is_positive(rows: Rows) -> bool:
    """Whether the response is positive in every row."""
    return bool(rows.reduce(lambda batch: rows.response(batch).min(initial=1), min) > 0)

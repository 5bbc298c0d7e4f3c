"""Means and slopes on either scale, as values beside their gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from betahat.arrays import Array, Indices
from betahat.fit.fit import Fit
from betahat.fit.means import MeanScale
from betahat.linalg.matrix import Matrix
from betahat.results import estimate_table, t_quantile

_CHUNK_ENTRIES = 2**22


class Estimated(NamedTuple):
    """Values with their standard errors and degrees of freedom; NaN where they are unknowable."""

    estimate: Array
    std_error: Array
    df: Array


class Quantities(NamedTuple):
    """Smooth functions of β and of any smearing, for the delta method.

    Attributes:
        gradients: A shifted row of [X y] for each.
        values: Their values.
        smeared: A row for each, of its dependence on the smearing: see `Expansion`.
    """

    gradients: Array
    values: Array
    smeared: Array

    @classmethod
    def linear(cls, fit: Fit, rows: Array) -> Quantities:
        """The values of some shifted rows of [X y]."""
        return cls(rows, rows @ fit.solution.theta, np.empty((len(rows), 0)))

    @classmethod
    def means(cls, fit: Fit, scale: MeanScale, rows: Array) -> Quantities:
        """The means at some rows."""
        value, slope, smeared = scale.expand(_linear_predictor(fit, scale, rows), Matrix(rows.T))
        return cls(np.nan_to_num(slope)[:, None] * rows, value, smeared.T)

    @classmethod
    def slopes(cls, fit: Fit, scale: MeanScale, rows: Array, rates: Array) -> Quantities:
        """g′(η)·∂η/∂x, whose gradient is g′(η)·`rates` + g″(η)·∂η/∂x·`rows`."""
        eta, rate = _linear_predictor(fit, scale, rows), rates @ fit.solution.theta
        first, second, smeared = scale.expand(eta, Matrix(rows.T), 1)
        gradients = first[:, None] * rates + (second * rate)[:, None] * rows
        return cls(np.nan_to_num(gradients), first * rate, (smeared * rate).T)

    def take(self, places: Indices) -> Quantities:
        return Quantities(*(part[places] for part in self))

    def __add__(self, other: Any) -> Quantities:  # type: ignore[override]
        return Quantities(*(a + b for a, b in zip(self, other, strict=True)))

    def __sub__(self, other: Quantities) -> Quantities:
        return Quantities(*(a - b for a, b in zip(self, other, strict=True)))

    def log_ratio(self, other: Quantities) -> Quantities:
        """The logs of these over the `other`; NaN where that is not positive."""
        with np.errstate(all="ignore"):
            gradients, smeared = (
                self[k] / self.values[:, None] - other[k] / other.values[:, None] for k in (0, 2)
            )
            values = np.log(self.values / other.values)
        known = np.isfinite(values)
        return Quantities(
            np.where(known[:, None], gradients, 0), np.where(known, values, np.nan), smeared
        )

    def estimates(self, fit: Fit, scale: MeanScale | None = None) -> SmearedEstimates:
        """The values and their errors. `scale` is needed if they depend on its smearing."""
        scale, found = scale or MeanScale(fit.link), fit.combine(self.gradients)
        loadings, smeared = scale.centred(found.loadings, self.smeared.T, fit.covariance)
        found = found._replace(loadings=loadings)
        values = np.where(found.estimable, self.values, np.nan)
        std_error = np.where(np.isnan(values), np.nan, found.std_error)
        df = np.broadcast_to(found.df, values.shape).astype(float)
        return SmearedEstimates(Estimated(values, std_error, df), smeared.T, scale)

    def compared(
        self,
        fit: Fit,
        scale: MeanScale,
        places: tuple[Indices, Indices],
        by: Callable[[Quantities, Quantities], Quantities],
    ) -> SmearedEstimates:
        """Comparisons between pairs of these, a few at a time: there may be very many."""
        (first, second), step = places, max(_CHUNK_ENTRIES // self.gradients.shape[1], 1)
        chunks = (slice(start, start + step) for start in range(0, len(first), step))
        parts = [
            by(self.take(first[chunk]), self.take(second[chunk])).estimates(fit, scale)
            for chunk in chunks
        ]
        found = Estimated(*map(np.concatenate, zip(*(part.found for part in parts), strict=True)))
        return SmearedEstimates(found, np.vstack([part.smeared for part in parts]), scale)


class SmearedEstimates(NamedTuple):
    """Some quantities' values, with the errors that the coefficients and the smearing give them.

    Attributes:
        found: The values, with the coefficients' part of the errors.
    """

    found: Estimated
    smeared: Array
    scale: MeanScale

    def table(
        self, terms: Sequence[str], level: float, *, transformed: bool = False
    ) -> pl.DataFrame:
        """The estimate table. Under smearing an interval is longer on one side."""
        return self.widened(self.symmetric(terms, level), level, transformed=transformed)

    def symmetric(self, terms: Sequence[str], level: float) -> pl.DataFrame:
        """The table of t tests and intervals, for an adjustment that precedes `widened`."""
        estimate, std_error, df = self.found
        std_error = self.scale.std_error(std_error, self.smeared.T)
        return estimate_table(terms, estimate, std_error, df, level)

    def widened(self, table: pl.DataFrame, level: float, *, transformed: bool) -> pl.DataFrame:
        """That table, with its margins stretched for the smearing: see `MeanScale.margins`."""
        if self.scale.smearing is None:
            return table
        (estimate, std_error, df), smeared = self.found, self.smeared.T
        multiple = t_quantile(level, df)
        plain = multiple * self.scale.std_error(std_error, smeared)
        stretch = (table["conf_high"].to_numpy() - estimate) / np.where(plain == 0, 1, plain)
        below, above = self.scale.margins(
            multiple * std_error, smeared, level, transformed=transformed
        )
        return table.with_columns(
            conf_low=estimate - stretch * below, conf_high=estimate + stretch * above
        )


def with_ratios(table: pl.DataFrame, logs: pl.DataFrame) -> pl.DataFrame:
    """A table of differences, with the ratios whose logs are in another."""
    ratio, low, high = (logs[name].exp() for name in ("estimate", "conf_low", "conf_high"))
    return table.with_columns(ratio=ratio, ratio_low=low, ratio_high=high)


def _linear_predictor(fit: Fit, scale: MeanScale, rows: Array) -> Array:
    """Under a linear link, rows that cannot be estimated may still have a difference that can."""
    return rows @ fit.solution.theta if scale.link.linear else fit.combine(rows).estimate

"""Predictions, with their intervals and a mark on those that leave the data behind."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import polars as pl

from betahat.arrays import Array, Mask
from betahat.data.opening import Data
from betahat.data.write import PathLike, check_not_input, collect, written_note
from betahat.design.batch import Batch
from betahat.design.rows import Rows
from betahat.errors import check_choice, check_fraction
from betahat.fit.capabilities import KnownGroups
from betahat.fit.equation import Equation
from betahat.fit.estimates import Estimates
from betahat.fit.means import MeanScale
from betahat.fit.smearing import Smearing
from betahat.fit.support import RANGE_UNKNOWN
from betahat.linalg.lengths import RowLengths
from betahat.linalg.matrix import Matrix
from betahat.notes import Note
from betahat.results import Titled, f_quantile, t_quantile
from betahat.wording import counted, percent

# Centred rows are dense, however many levels a factor has, so few are held at once.
_CENTRED_ROWS = 4096
_INTERVALS = {
    "confidence": "confidence intervals for the {}",
    "prediction": "prediction intervals for one new observation",
    "band": "intervals that hold for every {} at once (Working–Hotelling)",
}


@dataclass(frozen=True, eq=False, repr=False)
class Prediction(Titled):
    """A row for each row given: `estimate, std_error, conf_low, conf_high, extrapolation`.

    `std_error` is that of the mean. Without an `interval` asked for, the bounds are the mean's.
    """

    interval: str
    level: float
    scale: str


class Predictor:
    """A fit's leverage, and the standard error of its linear predictor, for any block's rows."""

    def __init__(self, fit: Estimates) -> None:
        self.fit, self._solution, self._covariance = fit, fit.solution, fit.covariance
        basis, dense_at = fit.solution.basis, fit.design.dense_at
        self._null, self._slack = fit.solution.null_space()
        self.leverage = RowLengths(basis, dense_at)
        self._variance = self._undefined = None
        if not fit.covariance.classical:
            self._variance = RowLengths(fit.covariance.spread(basis), dense_at)
        if fit.covariance.undefined is not None:
            self._undefined = RowLengths(basis @ fit.covariance.undefined, dense_at)

    def estimable(self, rows: Matrix, leverage: Array) -> Mask:
        """Whether each row's prediction is the same whichever aliased columns are dropped."""
        allowed = np.outer(self._slack, np.sqrt(np.maximum(leverage, 0)))
        return np.asarray((np.abs(rows.dot(self._null)) <= allowed).all(axis=0))

    def or_limit(self, eta: Array, rows: Matrix, estimable: Mask) -> Array:
        """η where it is `estimable`, and elsewhere NaN or, after separation, any sure limit."""
        eta, others = np.where(estimable, eta, np.nan), np.flatnonzero(~estimable)
        eta[others] = self.fit.limits_at(rows.take(others))
        return eta

    def std_error(self, rows: Matrix, leverage: Array) -> tuple[Array, float | Array]:
        """The standard error of each row's linear predictor, and its degrees of freedom."""
        covariance = self._covariance
        variance = self._variance(rows) if self._variance else covariance.scale**2 * leverage
        std_error = np.sqrt(np.maximum(variance, 0))
        along = self._undefined(rows) if self._undefined else np.zeros(rows.n)
        lengths, along = np.sqrt(np.maximum([leverage, along], 0))
        std_error[covariance.is_undefined(lengths, std_error, along)] = np.nan
        if not covariance.df_varies:
            return std_error, covariance.df
        return std_error, covariance.df_each(rows.dot(self._solution.basis).T)

    def given(self, known: KnownGroups | None, rows: Matrix, std_error: Array) -> Array:
        """The rows' standard errors, with the error in the effects of any `known` groups."""
        if known is None:
            return std_error
        own = self._covariance.std_error(rows.dot(self._solution.basis).T - known.loadings)
        added = known.remaining + known.of_variances
        return np.where(added > 0, np.sqrt(own**2 + added), std_error)

    def centred(self, within: Matrix, rows: Matrix, smearing: Smearing) -> Array:
        """Under smearing: the standard errors, their df, and what `Smearing.centred` moves.

        `within` is the `rows` less any absorbed effects.
        """
        covariance, parts = self._covariance, []
        for net, part in zip(within.slices(_CENTRED_ROWS), rows.slices(_CENTRED_ROWS), strict=True):
            own = net.dot(self._solution.basis).T
            loadings, moved = smearing.centred(own, smearing.shares(part).T, covariance)
            found = covariance.std_error(loadings), covariance.df_each(loadings), moved
            parts.append(np.broadcast_arrays(*found))
        return np.hstack(parts)


class BatchMeans:
    """One batch's predictions, by a model that has no standard errors.

    Attributes:
        eta: The linear predictor. Where it is not `estimable` it is NaN, or a limit of ±∞.
        estimable: The rows that have a prediction.
        leverage: Each row's, without regard to any absorbed effects; 0 if it is not known.
    """

    def __init__(self, means: MeanScale, batch: Batch, eta: Array) -> None:
        self._means, self._batch, self.eta = means, batch, eta
        self.estimable, self.leverage = np.ones(batch.n, bool), np.zeros(batch.n)

    @property
    def mean(self) -> Array:
        return self._means.mean(self._eta_to_smear, self._batch.matrix)

    @property
    def _eta_to_smear(self) -> Array:
        return self.eta

    def margin_for_one(self, level: float) -> Array:
        """How far one new observation may lie from η. That is a quantile, so it is not smeared."""
        return np.full(self._batch.n, np.nan)

    def columns(self, interval: str, level: float) -> dict[str, Array]:
        """The estimates, with any standard errors and ends of the `interval`."""
        return {"estimate": self.mean}


class BatchPrediction(BatchMeans):
    """One batch's predictions by a fit. Each part is worked out only when it is asked for."""

    def __init__(self, predictor: Predictor, means: MeanScale, batch: Batch, eta: Array) -> None:
        self._predictor, self._means, self._batch, fit = predictor, means, batch, predictor.fit
        self._within = batch.matrix
        self.leverage = self._leverage = predictor.leverage(batch.matrix)
        self._effects_variance: Array | float = 0.0
        if fit.absorbed:
            self._within, covariance = fit.absorbed.within(batch), fit.covariance
            self._leverage = predictor.leverage(self._within)
            of_effects = fit.absorbed.leverage(batch, covariance.classical)
            self._effects_variance = covariance.scale**2 * of_effects
        estimable = predictor.estimable(self._within, self._leverage)
        self.estimable = estimable & np.isfinite(self._leverage)
        self.eta = predictor.or_limit(eta, batch.matrix, self.estimable)
        self._known = fit.known_groups(batch)

    @property
    def _eta_to_smear(self) -> Array:
        """η, moved to undo the smearing over groups for a known one. Under a log that is exact."""
        eta, known, (link, smearing, _) = self.eta, self._known, self._means
        if known is None or not smearing:
            return eta
        slope, bend = (link.mean(eta, smearing.means[0], order) for order in (1, 2))
        rate = np.divide(bend, slope, np.zeros(len(eta)), where=slope != 0)
        return np.asarray(eta - rate * (known.between - known.remaining) / 2)

    @cached_property
    def _std_error_and_df(self) -> tuple[Array, float | Array]:
        return self._predictor.std_error(self._within, self._leverage)

    def margin_for_one(self, level: float) -> Array:
        (of_eta, df), known = self._std_error_and_df, self._known
        error = self._predictor.fit.error_variance(self._batch, self.eta)
        error = error - (known.between if known else 0) + self._effects_variance
        of_eta = self._predictor.given(known, self._batch.matrix, of_eta)
        variance = of_eta**2 + error
        return np.asarray(t_quantile(level, self._df_given(df, variance, error)) * variance**0.5)

    def _df_given(self, df: float | Array, variance: Array, error: float | Array) -> float | Array:
        """By Satterthwaite's rule, with the residual df for the part within known groups."""
        if (known := self._known) is None:
            return df
        most = self._predictor.fit.df_resid
        within = known.remaining + known.of_variances + error * (known.new == 0)
        with np.errstate(invalid="ignore"):
            share = within / variance
            combined = np.minimum(1 / ((1 - share) ** 2 / df + share**2 / most), most)
        return np.fmax(df, combined)

    def columns(self, interval: str, level: float) -> dict[str, Array]:
        predictor, means, matrix, eta = self._predictor, self._means, self._batch.matrix, self.eta
        mean, slope, smeared = means.expand(self._eta_to_smear, matrix)
        if means.smearing:
            of_eta, df, moved = predictor.centred(self._within, matrix, means.smearing)
            smeared[len(means.smearing.centres)] += slope * moved
        else:
            of_eta, df = self._std_error_and_df
        of_eta = predictor.given(self._known, matrix, of_eta)
        std_error = np.abs(slope) * np.hypot(of_eta, self._effects_variance**0.5)
        std_error = np.where(self.estimable, std_error, np.nan)
        if interval == "prediction":
            margin = self.margin_for_one(level)
            ends = means.link.inverse(eta - margin), means.link.inverse(eta + margin)
        else:
            df = self._df_given(df, of_eta**2, 0.0)
            multiple = t_quantile(level, df)
            if interval == "band":
                k = predictor.fit.n - predictor.fit.df_resid
                multiple = np.sqrt(k * f_quantile(level, k, df))
            ends = means.interval(mean, *means.margins(multiple * std_error, smeared, level), eta)
        columns = {"estimate": mean, "std_error": means.std_error(std_error, smeared)}
        return columns | {"conf_low": np.minimum(*ends), "conf_high": np.maximum(*ends)}


def predicting(equation: Equation, means: MeanScale, rows: Rows) -> Callable[[Batch], BatchMeans]:
    """The function that predicts each batch of these rows."""
    fit, linear_predictor = equation.inference, equation.linear_predictor
    make = partial(BatchPrediction, Predictor(fit)) if fit else BatchMeans
    return lambda batch: make(means, batch, linear_predictor(rows, batch))


def predict(
    equation: Equation,
    new: Data,
    scale: str | None,
    keep: str | Sequence[str] | None,
    subset: str | None,
    output: PathLike | None,
    interval: str | None = None,
    level: float = 0.95,
) -> Prediction:
    """See `Fit.predict`. Without `inference`, the table has no standard errors or bounds."""
    interval = check_choice("interval", interval or "confidence", _INTERVALS)
    level, fit = check_fraction("level", level), equation.inference
    means, support = MeanScale.of(equation, scale), equation.find_support()
    inputs = fit.error_inputs if fit and interval == "prediction" else ()
    rows = equation.rows_to_predict(new, keep=keep, subset=subset, error_inputs=inputs)
    if output is not None:
        check_not_input(output, rows.source.files)
    predicted, totals = predicting(equation, means, rows), np.zeros(4, int)

    def tabulate(batch: Batch) -> tuple[pl.DataFrame, list[int]]:
        found = predicted(batch)
        beyond = support.beyond(batch.column, found.leverage) & found.estimable
        at_limit = np.isinf(found.eta) & ~found.estimable
        unknown = ~(found.estimable | at_limit)
        table = batch.table({**found.columns(interval, level), "extrapolation": beyond | unknown})
        return table, [
            beyond.sum(),
            unknown.sum(),
            batch.frame.row_counts.incomplete,
            at_limit.sum(),
        ]

    def tables() -> Iterator[pl.DataFrame]:
        for each, counts in rows.map(tabulate):
            totals[:] += counts
            yield each

    table = collect(tables(), output)
    notes = [*equation.notes, *_notes(*totals.tolist()), *written_note(output)]
    title = f"Predicted {means.link.name}"
    if fit:
        title += f", with {percent(level)} {_INTERVALS[interval].format(means.link.centre)}"
        if fit.absorbed:
            notes += fit.absorbed.prediction_notes(rows.source.kinds, fit.covariance.classical)
    notes += (*means.notes, RANGE_UNKNOWN) if fit and not fit.ranges else means.notes
    return Prediction(title, table, tuple(notes), interval, level, means.link.scale)


def _notes(beyond: int, unknown: int, incomplete: int, at_limit: int) -> Iterator[Note]:
    if at_limit:
        yield Note(
            "at_limit",
            f"No interval for {counted(at_limit, 'row')}: an infinite coefficient takes the "
            "prediction to its limit.",
        )
    if beyond:
        yield Note(
            "extrapolation",
            f"Extrapolation in {counted(beyond, 'row')}: the values, or their combination, lie "
            "beyond the data, where the model may not hold.",
        )
    if unknown:
        yield Note(
            "not_estimable",
            f"No prediction for {counted(unknown, 'row')}: the rows fitted have no such level or "
            "combination of values, so the data cannot give one.",
        )
    if incomplete:
        text = f"No prediction for {counted(incomplete, 'row')} with missing values."
        yield Note("incomplete", text)

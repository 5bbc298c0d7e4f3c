"""Predictions, with their intervals and a mark on those that leave the data behind."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from betahat.arrays import Array, Mask
from betahat.data.opening import Data, as_source
from betahat.data.source import as_names
from betahat.data.write import PathLike, check_not_input, collect, written_note
from betahat.design.batch import Batch
from betahat.design.new_rows import new_rows
from betahat.design.prepare import column_or_expression
from betahat.design.rows import Rows
from betahat.errors import BetahatError, check_choice, check_fraction
from betahat.fit.capabilities import NO_ROWS, KnownGroups, require
from betahat.fit.estimates import Estimates
from betahat.fit.means import MeanScale
from betahat.fit.smearing import Smearing
from betahat.fit.support import RANGE_UNKNOWN
from betahat.formula.design import Design
from betahat.formula.syntax import Node
from betahat.linalg.lengths import RowLengths
from betahat.linalg.matrix import Matrix
from betahat.linalg.shift import Shift
from betahat.notes import Note, option
from betahat.results import Titled, f_quantile, t_quantile
from betahat.wording import counted, listing, percent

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


class BatchPrediction:
    """A fit's predictions for one batch. Each part is worked out only when it is asked for.

    Attributes:
        leverage: Each row's, without regard to any absorbed effects.
        estimable: The rows that have a prediction.
        eta: The linear predictor. For the other rows it is NaN, or its limit under separation.
    """

    def __init__(self, predictor: Predictor, means: MeanScale, rows: Rows, batch: Batch) -> None:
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
        self.eta = predictor.or_limit(
            fit.linear_predictor(rows, batch), batch.matrix, self.estimable
        )
        self._known = fit.known_groups(batch)

    @property
    def mean(self) -> Array:
        return self._means.mean(self._eta_to_smear, self._batch.matrix)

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
        """How far one new observation may lie from η. That is a quantile, so it is not smeared."""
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
        """The estimates, their standard errors, and the ends of the `interval`."""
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


class Predicted(NamedTuple):
    """A batch's predictions.

    Attributes:
        columns: The estimates, and any standard errors and bounds.
        beyond: The rows that lie beyond the data.
        estimable: The rows that have a prediction.
        at_limit: How many of those have it only as a limit, under separation.
    """

    columns: dict[str, Array]
    beyond: Mask
    estimable: Mask
    at_limit: int = 0


def predict(
    fit: Estimates,
    new: Data,
    interval: str | None,
    level: float,
    scale: str | None,
    keep: str | Sequence[str] | None,
    subset: str | None,
    output: PathLike | None,
) -> Prediction:
    """See `Fit.predict`."""
    interval = check_choice("interval", interval or "confidence", _INTERVALS)
    level = check_fraction("level", level)
    means, predictor, support = MeanScale.of(fit, scale), Predictor(fit), fit.support
    rows = rows_to_predict(
        fit.design,
        fit.solution.shift,
        fit.rows,
        new,
        keep,
        subset,
        error_inputs=fit.error_inputs if interval == "prediction" else (),
        effect_inputs=fit.effect_inputs,
        effect_variables=fit.effect_variables,
    )

    def part(batch: Batch) -> Predicted:
        found = BatchPrediction(predictor, means, rows, batch)
        beyond = support.beyond(batch.column, found.leverage) & found.estimable
        at_limit, columns = np.isinf(found.eta) & ~found.estimable, found.columns(interval, level)
        return Predicted(columns, beyond, found.estimable | at_limit, int(at_limit.sum()))

    table, notes = tabulate(rows, part, output)
    if fit.absorbed:
        notes += fit.absorbed.prediction_notes(rows.source.kinds, fit.covariance.classical)
    notes += means.notes if fit.ranges else (*means.notes, RANGE_UNKNOWN)
    of = _INTERVALS[interval].format(means.link.centre)
    title = f"Predicted {means.link.name}, with {percent(level)} {of}"
    return Prediction(title, table, tuple(notes), interval, level, means.link.scale)


def rows_to_predict(
    design: Design,
    shift: Shift,
    own: Rows | None,
    new: Data,
    keep: str | Sequence[str] | None,
    subset: str | None,
    *,
    error_inputs: Sequence[Node] = (),
    effect_inputs: Sequence[str] = (),
    effect_variables: Sequence[Node] = (),
    response: bool = False,
) -> Rows:
    """A user's `new` rows, which must have every predictor, or else the model's `own`."""
    if new is None:
        if subset is not None:
            raise BetahatError(option("subset") + " chooses among new rows, so give those too.")
        lacking = NO_ROWS.because("this fit has no rows", "Instead, give the rows to predict.")
        return (
            require(own or lacking, "Predicting without new rows")
            .once()
            .reading(keep=as_names(keep))
        )
    source = as_source(new)

    def absent(names: Iterable[str]) -> list[str]:
        return [name for name in names if source.find(name) is None]

    if names := absent(name for node in error_inputs for name in node.columns()):
        raise BetahatError(
            f"The error variance differs by row, so a prediction interval needs {listing(names)} "
            "for the new rows. Add it, or use " + option("interval", "confidence") + "."
        )
    present = [name for name in effect_inputs if not absent([name])]
    extra = list(dict.fromkeys([*error_inputs, *(effect_variables if present else ())]))
    if names := absent([*design.predictors, *(name for node in extra for name in node.columns())]):
        raise BetahatError(
            f"The new rows lack {listing(names)}, which the model needs. Add values."
        )
    condition = None if subset is None else column_or_expression("subset", subset, source)
    kept = as_names(keep)
    rows = new_rows(
        design, shift, source, response=response, extra=extra, subset=condition, keep=kept
    )
    return rows.reading(present, kept) if present else rows


def tabulate(
    rows: Rows, part: Callable[[Batch], Predicted], output: PathLike | None
) -> tuple[pl.DataFrame, list[Note]]:
    """Every batch's predictions, joined or written to `output`, and the notes on them."""
    if output is not None:
        check_not_input(output, rows.source.files)
    totals = np.zeros(4, int)

    def table(batch: Batch) -> tuple[pl.DataFrame, list[int]]:
        columns, beyond, estimable, at_limit = part(batch)
        counts = (beyond & estimable).sum(), (~estimable).sum(), batch.frame.row_counts.incomplete
        found = batch.table({**columns, "extrapolation": beyond | ~estimable})
        return found, [*map(int, counts), at_limit]

    def tables() -> Iterator[pl.DataFrame]:
        for each, counts in rows.map(table):
            totals[:] += counts
            yield each

    return collect(tables(), output), [*_notes(*totals.tolist()), *written_note(output)]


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

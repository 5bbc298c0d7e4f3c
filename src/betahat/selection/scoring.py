"""A model's errors on other rows."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from betahat.arrays import Array
from betahat.data.opening import Data, as_source
from betahat.data.source import Source
from betahat.data.summaries import Moments
from betahat.design.batch import Batch
from betahat.design.binomial import trials
from betahat.design.new_rows import new_rows
from betahat.design.prepare import column_or_expression
from betahat.design.rows import Rows
from betahat.display import Section
from betahat.errors import BetahatError, check_fraction
from betahat.fit.capabilities import Unavailable
from betahat.fit.distribution import NO_DISTRIBUTION, Distribution
from betahat.fit.equation import Equation
from betahat.fit.estimates import Estimates
from betahat.fit.links import Link
from betahat.fit.means import MeanScale
from betahat.fit.predict import predicting
from betahat.fit.scales import response_link, scale_of_errors
from betahat.formula.design import Design
from betahat.formula.syntax import Node
from betahat.formula.terms import Formula
from betahat.linalg.shift import Shift
from betahat.notes import Note
from betahat.results import Result, Titled
from betahat.selection.concordance import Concordance
from betahat.selection.search import Selection
from betahat.wording import counted, listing, percent


class _Forecast(NamedTuple):
    """A batch's predictions, NaN where there is none.

    Attributes:
        eta: The linear predictor.
        margin: How far from η the prediction intervals reach.
    """

    mean: Array
    eta: Array | float = math.nan
    margin: Array | float = math.nan


@dataclass(frozen=True, eq=False, repr=False)
class Score(Titled):
    """Errors on other rows, each of which counts equally. The table is one row of these.

    Attributes:
        bias: The mean of prediction − response.
        r2: 1 − Σe²/Σ(y − ȳ)², with ȳ the mean of these rows. It is negative if that does better.
        coverage: The share of rows inside their prediction intervals; NaN without intervals.
        deviance: A generalised linear model's mean deviance for a trial; `mse` for least squares.
        auc: For a binomial model, the area under the ROC curve; otherwise NaN.
    """

    n: int
    mse: float
    rmse: float
    mae: float
    bias: float
    r2: float
    coverage: float
    level: float
    scale: str
    deviance: float
    auc: float

    def sections(self) -> Iterator[Section]:
        yield self.title
        yield self.table.drop("coverage") if math.isnan(self.coverage) else self.table


def score(
    model: Any,
    new: Data,
    *,
    level: float = 0.95,
    scale: str | None = None,
    subset: str | None = None,
    response: str | None = None,
    **options: Any,
) -> Score:
    """RMSE, MAE, R² and the coverage of prediction intervals, on rows that have the response.

    Args:
        model: A fit, a search's result, a penalised path, or anything else whose `predict(new)`
            gives a value for each row.
        new: The rows.
        level: The level of the prediction intervals.
        scale: For a transformed response, "model" or "response".
        subset: A condition on the rows.
        response: For a model of another library, the column that it predicts.
        options: For the model's `predict`, such as at="1se" for a penalised path.
    """
    level, source = check_fraction("level", level), as_source(new)
    model = model.best if isinstance(model, Selection) else model
    if not callable(getattr(model, "predict", None)):
        raise BetahatError(f"`score` needs a model that can predict, not a {type(model).__name__}.")
    if not hasattr(model, "prediction_equation"):
        rows = _response_alone(response, source, subset)
        link, notes = scale_of_errors(rows.design, response_link(rows.design), scale)
        return _score(rows, _of_values(model.predict(new, **options), source), link, level, notes)
    known = inspect.signature(model.prediction_equation).parameters
    if unknown := [name for name in options if name not in known]:
        raise BetahatError(
            f"`score` has no option {listing(unknown)} for this model. Leave it out."
        )
    return _score_equation(model.prediction_equation(**options), source, level, scale, subset)


def _score_equation(
    equation: Equation, source: Source, level: float, scale: str | None, subset: str | None
) -> Score:
    design, distribution, fit = equation.design, equation.distribution, equation.inference
    observed = design.formula.response.columns() if design.formula.response else []
    if absent := [name for name in (*observed, *design.predictors) if source.find(name) is None]:
        raise BetahatError(f"The rows to score lack {listing(absent)}. Add values.")
    link, notes = scale_of_errors(design, equation.link, scale)
    count = _trials(equation, source)
    inputs: Sequence[Node] = [count] if count else []
    with_intervals = False
    if fit and not distribution:
        notes += (no_intervals := _why_no_intervals(fit, source))
        if with_intervals := not no_intervals:
            inputs = fit.error_inputs
    rows = equation.rows_to_predict(source, subset=subset, error_inputs=inputs, response=True)
    # Scoring measures a smearing's errors, so it accepts one that the residuals contradict.
    smearing = equation.smearing if link.smeared else None
    means = MeanScale(link, smearing) if smearing else MeanScale.of(equation, scale)
    predicted = predicting(equation, means, rows)

    def forecast(batch: Batch) -> _Forecast:
        found = predicted(batch)
        margin = found.margin_for_one(level) if with_intervals else math.nan
        return _Forecast(found.mean, found.eta, margin)

    return _score(rows, forecast, link, level, [*equation.notes, *notes], distribution, count)


def _trials(equation: Equation, source: Source) -> Node | None:
    """Those of `cbind`, or else a proportion's weights, if the rows have them."""
    if not (equation.distribution and equation.distribution.chance):
        return None
    weights = equation.precisions
    known = weights and all(source.find(name) for name in weights.columns())
    return trials(equation.design.formula.response) or (weights if known else None)


def _why_no_intervals(fit: Estimates, source: Source) -> list[Note]:
    """A note, if the fit has no prediction intervals for these rows."""
    needed = [name for node in fit.error_inputs for name in node.columns()]
    if absent := [name for name in needed if source.find(name) is None]:
        why = f"the intervals need {listing(absent)}"
    elif not fit.has_error_variance:
        why = "the model does not give the spread of a new row's error"
    else:
        return []
    return [Note("no_coverage", f"There is no coverage, because {why}.")]


def _response_alone(response: str | None, source: Source, subset: str | None) -> Rows:
    """The rows to score, for a model of another library."""
    if response is None:
        raise BetahatError("Name the column that this model predicts, with `response`.")
    node = column_or_expression("response", response, source)
    design = Design(Formula(node, ()), source.select(node.columns()).kinds, {}, {})
    chosen = None if subset is None else column_or_expression("subset", subset, source)
    return new_rows(design, Shift.none(len(design.names) + 1), source, response=True, subset=chosen)


def _of_values(predicted: Any, source: Source) -> Callable[[Batch], _Forecast]:
    values = np.ravel(predicted.table["estimate"] if isinstance(predicted, Result) else predicted)
    if source.height not in (None, len(values)):
        raise BetahatError(
            f"The model gave {counted(len(values), 'prediction')} for {source.height:,} rows. "
            "It must give one for each."
        )
    return lambda batch: _Forecast(values[batch.positions()].astype(float))


def _score(
    rows: Rows,
    forecast: Callable[[Batch], _Forecast],
    link: Link,
    level: float,
    notes: list[Note],
    distribution: Distribution | Unavailable = NO_DISTRIBUTION,
    count: Node | None = None,
) -> Score:
    """One pass over the rows. The deviance and the AUC `count` each of a row's trials."""
    undone = link.scale == "response"

    def measure(batch: Batch) -> tuple[Any, ...]:
        found = forecast(batch)
        known = ~np.isnan(found.mean)
        mean, eta, margin, y, sizes = (
            np.broadcast_to(each, batch.n)[known].astype(float, copy=False)
            for each in (
                *found,
                rows.response(batch),
                batch.frame.values[count.code] if count else 1,
            )
        )
        covered = np.where(np.isnan(margin), np.nan, np.abs(y - eta) <= margin)
        observed = link.observed(y) if undone else y
        errors = mean - observed
        sums = [errors @ errors, np.abs(errors).sum(), errors.sum(), covered.sum()]
        ranks = []
        if distribution:
            distribution.check(rows, batch)
            sums += [sizes @ distribution.deviance(y, eta), sizes.sum()]
            ranks = [Concordance(eta, y, sizes)] if distribution.chance else []
        return np.array(sums), Moments(observed), batch.frame.row_counts, *ranks

    sums, y, row_counts, *ranks = rows.reduce(measure)
    row_counts.check_some_used()
    if not y.n:
        raise BetahatError("The model can predict none of these rows. See the notes of `predict`.")
    if y.n < row_counts.used:
        text = f"Left out {counted(row_counts.used - y.n, 'row')} that it cannot predict."
        notes.insert(0, Note("not_estimable", text))
    mse, mae, bias, coverage = (sums[:4] / y.n).tolist()
    r2 = 1 - mse * y.n / (y.sd**2 * (y.n - 1)) if y.n > 1 and y.sd else math.nan
    values = {"n": y.n, "mse": mse, "rmse": math.sqrt(mse), "mae": mae, "bias": bias}
    values |= {"r2": r2, "coverage": coverage}
    values |= {"deviance": float(sums[4] / sums[5])} if distribution else {}
    values |= {"auc": ranks[0].auc()} if ranks else {}
    title = f"Errors in predicting {link.name if undone else rows.design.response}"
    if not math.isnan(coverage):
        title += f", and the coverage of {percent(level)} prediction intervals"
    fields = {"level": level, "scale": link.scale, "deviance": mse, "auc": math.nan} | values
    return Score(title, pl.DataFrame([values]), (*row_counts.notes(), *notes), **fields)

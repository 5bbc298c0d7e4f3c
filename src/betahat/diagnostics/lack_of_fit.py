"""The test of a model's shape against the spread of rows that repeat its predictors' values."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import polars as pl

from betahat.data.block import Labels
from betahat.design.batch import Batch
from betahat.design.weights import SAMPLING
from betahat.errors import BetahatError
from betahat.fit.capabilities import require
from betahat.fit.fit import Fit, check_fit
from betahat.inference import wald
from betahat.notes import Advice, Note
from betahat.results import Test, f_test
from betahat.wording import listing

# With fewer observations than this to a cell, a deviance is far from chi-squared.
_FEW = 5
_ROUNDING = 1e-14
_INSTEAD = "Look for curvature with " + Advice("`check`", "`betahat check`")
_INSTEAD += ", or compare the model with one that has a spline."


@dataclass(frozen=True, eq=False, repr=False)
class LackOfFit(Test):
    """A test whose table is `term, df, sum_sq, mean_sq`, or `term, df, deviance, mean_deviance`."""


def lack_of_fit(fit: Fit) -> LackOfFit:
    """Test the model against one with a separate mean for each setting of the predictors.

    The residual sum of squares splits into pure error, about those means, and lack of fit, and F
    is the ratio of their mean squares. A generalised linear model splits its deviance likewise.

    Args:
        fit: A fit to independent rows, some of which repeat the predictors' values.
    """
    check_fit(fit, "lack_of_fit")
    if not (deviance := fit.deviance_tests) and not (lacking := fit.least_squares):
        require(lacking.because(lacking.reason, _INSTEAD), "`lack_of_fit`")
    if fit.dependence.units or fit.dependence.inseparable or fit.dependence.modelled:
        raise BetahatError(
            "Pure error needs independent rows of known precision, and this fit's errors are "
            "clustered or modelled. Compare it with a model that has factor(x) in place of x."
        )
    if fit.weight_type is SAMPLING:
        raise BetahatError("Pure error has no F test under sampling weights. " + _INSTEAD)
    cells = _cells(fit)
    weight, mean, eta = (cells[name].to_numpy() for name in ("weight", "mean", "eta"))
    df = cells.height - (fit.n - fit.df_resid)
    df_pure, known = fit.df_resid - df, bool(deviance and math.isinf(deviance.df))
    names = listing(fit.design.predictors, most=5) or "its predictors"
    if weight.mean() < _FEW if known else df_pure <= 0:
        few = "Too few rows" if known else "No two rows"
        raise BetahatError(f"{few} share their values of {names} to test the shape. " + _INSTEAD)
    if df <= 0:
        raise BetahatError(
            f"The model already has a separate mean for each value of {names}, so it cannot lack "
            "fit. Test a simpler one."
        )
    squares = float(cells["squares"].sum())
    if deviance:
        lack = float(weight @ require(fit.distribution, "`lack_of_fit`").deviance(mean, eta))
        pure, columns = max(deviance.value - lack, 0), ("deviance", "mean_deviance")
        copies = not known and (not pure or squares <= _ROUNDING**2 * (weight @ mean**2))
    else:
        lack, pure, columns = float(weight @ mean**2), squares, ("sum_sq", "mean_sq")
        copies = fit.solution.is_noise(pure)
    if copies:
        raise BetahatError(
            f"Rows that share their values of {names} share their response too, so there is no "
            "pure error. Check that they are not copies. " + _INSTEAD
        )
    parts = {"term": ["Lack of fit", "Pure error", "Residuals"], "df": [df, df_pure, df + df_pure]}
    table = pl.DataFrame(parts | {columns[0]: [lack, pure, lack + pure]})
    table = table.with_columns((pl.col(columns[0]) / pl.col("df")).alias(columns[1]))
    variance, df_denom = (1.0, math.inf) if known else (pure / df_pure, df_pure)
    notes = list(wald.caveats(fit))
    if not fit.covariance.classical:
        text = "This test assumes the model's own variance, which the fit's covariance does not."
        notes.append(Note("assumes_equal_variances", text))
    title = f"Lack of fit of {fit.formula}, over {cells.height:,} distinct settings"
    test = f_test(title, lack / df / variance, df, df_denom)
    return LackOfFit(title, test.statistic, df, df_denom, test.p_value, tuple(notes), table)


def _cells(fit: Fit) -> pl.DataFrame:
    """For each setting: its weight, its η, and the mean and spread of its residuals.

    A generalised linear model has the responses in place of the residuals.
    """
    rows, design = fit.require_rows("`lack_of_fit`"), fit.design
    # Lags and row numbers can differ where the columns do not.
    computed = [node.code for node in design.formula.variables if node.children]

    def measure(batch: Batch) -> pl.DataFrame:
        keys: list[pl.Series] = []
        columns = map(batch.column, (*design.predictors, *fit.effect_inputs))
        for values in (np.zeros(batch.n), *columns, *(batch.frame.values[c] for c in computed)):
            if isinstance(values, Labels):
                keys.append(values.levels.gather(values.codes))
            else:
                keys += map(pl.Series, np.atleast_2d(values).astype(float))
        eta = fit.linear_predictor(rows, batch)
        y = rows.response(batch) - (0 if fit.deviance_tests else eta)
        own = {"weight": batch.weights, "mean": y, "squares": np.zeros(batch.n), "eta": eta}
        return _pooled(pl.DataFrame({f"key {j}": key for j, key in enumerate(keys)} | own))

    return _pooled(pl.concat(rows.map(measure)))


def _pooled(cells: pl.DataFrame) -> pl.DataFrame:
    weight, own = pl.col("weight"), pl.col("mean")
    mean = (weight * own).sum() / weight.sum()
    return cells.group_by(pl.col("^key .*$"), maintain_order=True).agg(
        weight=weight.sum(),
        mean=mean,
        squares=pl.col("squares").sum() + (weight * (own - mean) ** 2).sum(),
        eta=pl.col("eta").first(),
    )

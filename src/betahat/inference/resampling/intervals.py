"""Standard errors, p-values and intervals from bootstrap replicates."""

from __future__ import annotations

import numpy as np
import polars as pl
from scipy import special

from betahat.arrays import Array
from betahat.fit.fit import Fit
from betahat.inference.resampling.plan import Plan
from betahat.inference.resampling.restricted_wild import restricted_test
from betahat.inference.resampling.schemes import Replicates
from betahat.results import ESTIMATE_COLUMNS, t_quantile

# A replicate that is fitted exactly, or drew a single cluster, has no standard error to divide by.
_NO_SPREAD = 1e-7


def bootstrap_table(
    fit: Fit, plan: Plan, replicates: Replicates, seed: int, level: float
) -> pl.DataFrame:
    """The estimate table, with a row for each column of X."""
    estimate, units, wild = fit.reported.estimate, plan.units, plan.restricted
    std_error, p_value, low, high = np.full((4, len(estimate)), np.nan)
    with np.errstate(divide="ignore", invalid="ignore"):
        offsets = _offsets(plan, replicates, level)
        bca = units.acceleration() if units and plan.interval == "bca" else [None] * len(estimate)
        usable = np.isfinite(offsets)
        shown = np.isfinite(estimate) & ~plan.undefined & (usable.sum(axis=0) > 1)
        std_error[shown] = np.nanstd(replicates.moves[:, shown], axis=0, ddof=1)
        for j in np.flatnonzero(shown).tolist():
            p_value[j], low[j], high[j] = (
                restricted_test(wild, j, estimate[j], len(offsets), seed, level)
                if wild and std_error[j]
                else _invert(estimate[j], offsets[usable[:, j], j], level, bca[j])
            )
        if plan.least is not None:
            p_least, lower, upper = plan.least["p_value", "conf_low", "conf_high"].to_numpy().T
            p_value = np.maximum(p_value, np.nan_to_num(p_least))
            low, high = np.where(lower < low, lower, low), np.where(upper > high, upper, high)
        values = (estimate, std_error, estimate / std_error, p_value, low, high)
    return pl.DataFrame(
        {"term": fit.design.names} | dict(zip(ESTIMATE_COLUMNS, values, strict=True))
    )


def _offsets(plan: Plan, replicates: Replicates, level: float) -> Array:
    """A value for each replicate. An interval is the estimate plus two of their quantiles."""
    if plan.interval == "expanded":
        # By as much as a t interval on so few units exceeds a normal one with a plug-in variance.
        df = np.maximum(plan.carrying - 1, 1)
        wider = np.sqrt(1 + 1 / df) * t_quantile(level, df) / t_quantile(level, np.inf)
        return replicates.moves * wider
    moves, spreads = replicates
    return moves if spreads is None else np.where(spreads > _NO_SPREAD, -moves / spreads, np.nan)


def _invert(
    estimate: float, offsets: Array, level: float, acceleration: float | None
) -> tuple[float, float, float]:
    """The p-value for zero and the interval's ends.

    BCa reads the quantile at Φ(z₀ + (z₀ + z)/(1 − a(z₀ + z))) in place of Φ(z), where Φ(z₀) is
    the share of replicates below the estimate and a is the acceleration.
    """
    tails = np.array([1 - level, 1 + level]) / 2
    below, above = np.count_nonzero(offsets <= -estimate), np.count_nonzero(offsets >= -estimate)
    share = min((min(below, above) + 1) / (len(offsets) + 1), 0.5)
    if acceleration is not None:
        bias = special.ndtri((np.count_nonzero(offsets < 0) + 0.5) / (len(offsets) + 1))
        z = bias + special.ndtri(tails)
        tails = special.ndtr(bias + z / np.maximum(1 - acceleration * z, 1e-9))
        if below and above:
            z = special.ndtri(share) * (1 if below < above else -1) - bias
            share = special.ndtr(-abs(z / max(1 + acceleration * z, 1e-9) - bias))
    low, high = estimate + np.quantile(offsets, tails, method="weibull")
    return max(2 * share, 2 / (len(offsets) + 1)), low, high

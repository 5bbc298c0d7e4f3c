"""P-values and intervals that hold for a family of t statistics at once."""

from __future__ import annotations

import math

import numpy as np
import polars as pl
from scipy import special

from betahat.arrays import Array
from betahat.inference.tukey import range_p_value, range_quantile
from betahat.results import t_quantile


def adjusted(
    table: pl.DataFrame, df: float | Array, method: str, level: float, size: int, rank: int
) -> pl.DataFrame:
    """An estimate table whose rows are one family, with its p-values and intervals adjusted.

    Args:
        table: The unadjusted table. Rows of NaN are no part of the family.
        df: The degrees of freedom of each row.
        method: "bonferroni", "holm", "sidak", "scheffe", "tukey" or "none".
        level: The chance that all the intervals cover.
        size: How many estimates the family has.
        rank: How many of them are linearly independent: for Tukey, one less than the means.
    """
    if method == "none" or size < 2:
        return table
    p_value, t = table["p_value"].to_numpy(), np.abs(table["statistic"].to_numpy())
    if method == "tukey":
        multiple = range_quantile(level, rank + 1, df) / math.sqrt(2)
        p_value = range_p_value(t * math.sqrt(2), rank + 1, df)
    elif method == "scheffe":
        multiple = np.sqrt(rank * special.fdtri(rank, df, level))
        p_value = special.fdtrc(rank, df, t**2 / rank)
    elif method == "sidak":
        multiple = t_quantile(level ** (1 / size), df)
        p_value = -np.expm1(special.xlog1py(size, -p_value))
    else:
        multiple = t_quantile(1 - (1 - level) / size, df)
        p_value = np.minimum(_holm(p_value, size) if method == "holm" else size * p_value, 1)
    estimate, margin = table["estimate"].to_numpy(), multiple * table["std_error"].to_numpy()
    return table.with_columns(
        p_value=p_value, conf_low=estimate - margin, conf_high=estimate + margin
    )


def _holm(p_value: Array, size: int) -> Array:
    """The k-th smallest times m − k + 1, and never below an earlier one. NaN sorts last."""
    order = np.argsort(p_value)
    stepped = np.empty(len(order))
    stepped[order] = np.maximum.accumulate(p_value[order] * (size - np.arange(len(order))))
    return stepped

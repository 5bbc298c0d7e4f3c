"""Profile-likelihood intervals: the values that a likelihood-ratio test does not reject."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import polars as pl
from scipy import special

from betahat.errors import BetahatError
from betahat.fit.capabilities import require
from betahat.fit.fit import Fit
from betahat.inference import wald
from betahat.notes import option
from betahat.results import f_tail

_PURPOSE = "A profile interval"
# A search that has doubled its step this often without an end has found that there is none.
_MOST_DOUBLINGS = 12
_IMPOSSIBLE = 1e3


def profiled(fit: Fit, table: pl.DataFrame, places: Sequence[int], level: float) -> pl.DataFrame:
    """An estimate table with the intervals of R's `confint`, and likelihood-ratio tests of zero."""
    deviance = require(fit.deviance_tests, _PURPOSE)
    rise = require(deviance.rise, _PURPOSE)
    if not fit.covariance.classical:
        raise BetahatError(
            f"A profile interval assumes that the likelihood is right, which this fit's "
            f"{fit.covariance.name} errors do not. Leave out "
            + option("method")
            + ", or fit with "
            + option("cov", "classical")
            + "."
        )
    cutoff, found = float(special.ndtri((1 + level) / 2)), np.full((len(places), 4), np.nan)
    for row, (place, estimate, error) in enumerate(
        zip(places, table["estimate"], table["std_error"], strict=True)
    ):
        if math.isnan(estimate):
            continue

        @cache
        def root(value: float, place: int = place) -> float:
            """The square root of the test statistic for this value."""
            constraint = wald.unit_rows(fit, [place])
            constraint[0, -1] = value
            try:
                return math.sqrt(rise(constraint) / deviance.dispersion)
            except BetahatError:  # the link allows no such value
                return _IMPOSSIBLE

        if math.isfinite(estimate):
            ends = [_end(root, cutoff, estimate, side * cutoff * error) for side in (-1, 1)]
        else:
            extent = fit.support.extents.get(fit.design.names[place])
            step = math.copysign(1 / extent.sd if extent else 1.0, estimate)
            ends = sorted([_finite_end(root, cutoff, step), estimate])
        statistic = math.copysign(root(0.0), estimate)
        found[row] = statistic, f_tail(statistic**2, 1, deviance.df), *ends
    names = ("statistic", "p_value", "conf_low", "conf_high")
    return table.with_columns(**dict(zip(names, found.T, strict=True)))


def _end(root: Callable[[float], float], cutoff: float, inside: float, step: float) -> float:
    """Where `root` reaches the cutoff, going from a value `inside` the interval by steps."""
    from scipy.optimize import brentq

    for _ in range(_MOST_DOUBLINGS):
        if root(outside := inside + step) > cutoff:
            return float(brentq(lambda x: root(x) - cutoff, inside, outside, xtol=1e-8 * abs(step)))
        inside, step = outside, 2 * step
    return math.copysign(math.inf, step)


def _finite_end(root: Callable[[float], float], cutoff: float, step: float) -> float:
    """The interval's finite end, for an estimate that is infinite in the direction of `step`."""
    values = (step * (2**k - 1) for k in range(_MOST_DOUBLINGS))
    inside = next((value for value in values if root(value) < cutoff), None)
    return math.nan if inside is None else _end(root, cutoff, inside, -step)

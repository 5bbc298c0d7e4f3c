"""The search for a standard deviation for each level of a column."""

from __future__ import annotations

from functools import partial

import numpy as np

from betahat.arrays import Array
from betahat.data.levels import Levels
from betahat.errors import BetahatError
from betahat.estimators.gls.correlation import CrossByLevel
from betahat.estimators.gls.search import (
    NO_WORSE,
    CrossProductsAt,
    StructureEstimate,
    StructureSearch,
    undetermined,
)
from betahat.estimators.gls.whitening import ScaleByLevel
from betahat.notes import option

_MOST_LEVELS = 500
# How far one search may move a log standard deviation before its columns lose digits, and the
# range of them beyond which the smallest is rounding error.
_REACH, _WIDEST = 4.0, 28.0
_AT_BOUND = 1e-3
_MOST_SEARCHES = 12


def check_levels(name: str, levels: Levels) -> None:
    smooth = option("variance", "power") + " or " + option("weights") + "."
    if not 1 < len(levels) <= _MOST_LEVELS:
        raise BetahatError(
            f"A variance by level needs a column with 2 to {_MOST_LEVELS} levels, and `{name}` "
            f"has {len(levels):,}. For a variance that changes smoothly, use " + smooth
        )
    if levels.counts.min() < 2:
        raise BetahatError(
            f"`{name}` is {levels.labels[levels.counts.argmin()]} in a single row, which cannot "
            "show a variance. Merge levels, or use " + smooth
        )


def variance_by_level(search: StructureSearch, name: str, levels: Levels) -> StructureEstimate:
    """Search each level's log standard deviation, and then u if there is a correlation.

    A noisy level spoils the ordinary residuals of a precise one, so the start may be far off. A
    search that goes far starts again from where it ended, in columns that suit those variances.
    """
    count, where = len(levels), search.correlation.range
    logs = suited = np.zeros(count)
    for attempt in range(_MOST_SEARCHES):
        cross, squares = search.products.by_level(name)
        if not attempt:
            logs = np.log(np.maximum(squares / levels.counts / squares.sum(), 1e-300)) / 2
        if np.ptp(logs) > _WIDEST:
            break
        model = _by_level(search, cross, levels, logs)
        start, low, high = logs, logs - _REACH, logs + _REACH
        if where:
            u = search.first_u(lambda u: cross(u, np.exp(-logs)))  # noqa: B023
            start = np.append(logs, u)
            low, high = np.append(low, where.low), np.append(high, where.high)
        if (point := search.minimize(model, start, low, high)) is not None:
            moved, logs = np.abs(point[:count] - logs).max(), point[:count]
            if moved < _REACH - _AT_BOUND and np.ptp(logs - suited) < 2 * _REACH:
                return _checked(search, model, point, name, levels)
        elif suited is logs:  # the columns already suit this start
            raise undetermined("the variances")
        search, suited = search.suited_to(ScaleByLevel(np.exp(logs), name, levels)), logs
    raise _collapsed(name, levels.labels[logs.argmin()])


def _by_level(
    search: StructureSearch, cross: CrossByLevel, levels: Levels, start: Array
) -> CrossProductsAt:
    """The model in the levels' log standard deviations, and u.

    σ absorbs a change in all of them together, so a penalty holds their mean at its start. Its
    size cancels the coupling through σ, which leaves the levels nearly independent.
    """

    def model(point: Array) -> tuple[Array, float]:
        logs, u = point[: len(levels)], point[-1]
        penalty = 2 * (levels.counts @ (logs - start)) ** 2 / search.likelihood.n
        log_det = search.correlation.log_det(u) + 2 * levels.counts @ logs
        return cross(u, np.exp(-logs)), float(log_det + penalty)

    return model


def _checked(
    search: StructureSearch, model: CrossProductsAt, point: Array, name: str, levels: Levels
) -> StructureEstimate:
    """The estimate, unless the search stopped only because the likelihood had levelled off."""
    least = search.deviance(*model(point))
    for label, unit in zip(levels.labels, np.eye(len(point)), strict=False):
        lower = point - unit
        lower[: len(levels)] += levels.counts @ unit[: len(levels)] / search.likelihood.n
        if search.deviance(*model(lower)) < least + NO_WORSE:
            raise _collapsed(name, label)
    search.check_u(model, point)
    scaling = ScaleByLevel(np.exp(point[: len(levels)] - point[0]), name, levels)
    u = float(point[-1]) if search.correlation.range else 0.0
    return StructureEstimate(u, scaling, curvature=partial(search.curvature, model, point))


def _collapsed(name: str, label: str) -> BetahatError:
    return BetahatError(
        f"The fit did not converge: the variance where `{name}` is {label} falls to zero, because "
        "the model can fit those rows exactly. Merge that level with another, or leave it out."
    )

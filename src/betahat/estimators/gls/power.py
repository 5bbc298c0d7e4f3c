"""A standard deviation that is a power of the fitted mean.

As in nlme, the power maximises the likelihood with the means held fixed, and the means are those
of the fit that it weights. Each round takes one Newton step in the power and then renews the means,
so the two settle together. Where a mean comes near zero they can agree at several powers, and
then the answer is chosen among the ends of several starts.
"""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from betahat.arrays import Array
from betahat.errors import BetahatError
from betahat.estimators.gls.products import CrossAt
from betahat.estimators.gls.search import StructureEstimate, StructureSearch
from betahat.estimators.gls.whitening import ScaleByRow
from betahat.estimators.profiled import Curvature
from betahat.notes import command, option

_HIGHEST_POWER = 30.0
_LONGEST_STEP = 2.0
_MOST_REWEIGHTINGS = 100
_MOST_STEPS = 50
# Changes in the power, each as the most that it moves any row's log standard deviation.
_DIFFERENCE = 2e-4
_NEAR = 0.2
_ARRIVED = 1e-4
# The relative change in the means.
_SETTLED = 1e-7
# Ranges of the rows' log standard deviations. Beyond the first, the columns must be conditioned
# again or the deviance's differences lose their digits. Beyond the second, no conditioning helps.
_UNSUITED, _WIDEST = 5.0, 50.0
_MOST_DIGITS = 100
# Means that are all above this share of the largest are safely away from zero.
_AWAY_FROM_ZERO = 0.02
_OTHER_STARTS = (0.5, 1.0, 2.0)


class _PowerStep(NamedTuple):
    """Where a Newton step in the power ends.

    Attributes:
        theta: The combination of the columns that gives the residuals there.
        length: The most that it moved any row's log standard deviation.
        crosses: The cross-products at the three close powers from which it was taken.
    """

    u: float
    power: float
    theta: Array
    length: float
    deviance: float
    crosses: list[CrossAt]


def variance_by_power(search: StructureSearch) -> StructureEstimate:
    """The power, u and the means at which each agrees with the others.

    Of several such points, it is the most likely among those whose means keep one sign, if any do.
    """
    ordinary = _pilot_means(search)
    u = search.first_u(search.products.unscaled()) if search.correlation.range else 0.0
    found = [_fixed_point(search, ordinary, u, 0.0)]
    if not (found[0] and _away_from_zero(ordinary) and _away_from_zero(found[0].means)):
        # The first weights come from the responses, which unlike a line need not cross zero.
        sizes = np.abs(search.products.means(np.zeros(search.width)))
        sizes = np.maximum(sizes, np.quantile(sizes[sizes > 0], 0.05))
        for power in _OTHER_STARTS:
            scaling = ScaleByRow((sizes / sizes.max()) ** power, search.spans)
            means = _pilot_means(search.suited_to(scaling))
            found.append(_fixed_point(search, means, u, power))
    if not any(found):
        cause = " Some fitted means are near zero or below it." if ordinary.min() <= 0 else ""
        raise BetahatError(
            f"The fit did not converge: the power of the mean keeps changing.{cause} Transform "
            "the response, or use " + command("lm") + " with " + option("cov", "HC3") + "."
        )
    ends = [end for end in found if end]
    best = ends[0] if len(ends) == 1 else min(ends, key=_preference)
    scaling = ScaleByRow(_scales(best.means, best.power), search.spans)
    return StructureEstimate(best.u, scaling, best.power, best.means, best.curvature)


class _FixedPoint(NamedTuple):
    """A power that its own fitted means give back as the estimate, and the search that found it."""

    search: StructureSearch
    u: float
    power: float
    means: Array
    deviance: float
    crosses: list[CrossAt]

    def curvature(self) -> Curvature | None:
        """With the means held fixed, from the cross-products of the last step."""
        correlation = self.search.correlation

        def model(point: Array) -> tuple[Array, float]:
            moved, u = point[0], point[-1]
            crosses = np.array([at(u) for at in self.crosses])
            return _parabola(crosses, moved / _DIFFERENCE), correlation.log_det(u)

        return self.search.curvature(model, np.array([0.0, self.u] if correlation.range else [0.0]))


def _parabola(values: Array, t: float) -> Array:
    """The value at t of the parabola through three `values`, at −1, 0 and 1."""
    below, here, above = values
    return np.asarray(here + t / 2 * (above - below + t * (above - 2 * here + below)))


def _preference(end: _FixedPoint) -> tuple[bool, float]:
    return bool(end.means.min() < 0 < end.means.max()), end.deviance


def _away_from_zero(means: Array) -> bool:
    return bool(max(means.min(), -means.max()) > _AWAY_FROM_ZERO * np.abs(means).max())


def _pilot_means(search: StructureSearch) -> Array:
    """The means of the fit that conditioned the search's columns, the last being its residuals."""
    return search.products.means(np.eye(search.width)[-1])


def _fixed_point(
    search: StructureSearch, means: Array, u: float, power: float
) -> _FixedPoint | None:
    """Renew the power and the means in turn, from a start; None if they do not come to agree."""
    last, damping = np.zeros(len(means)), 1.0
    suited: Array | float = 0.0  # the log scales that the search's columns were made for
    for _ in range(_MOST_REWEIGHTINGS):
        logs = _log_sizes(means)
        if np.ptp(log_scales := power * logs) > _WIDEST:
            break
        if np.ptp(log_scales - suited) > _UNSUITED:
            search = search.suited_to(ScaleByRow(np.exp(log_scales), search.spans))
            suited = log_scales
        if (step := _newton_in_power(search, logs, u, power)) is None:
            break
        u, power, change = step.u, step.power, search.products.means(step.theta) - means
        if step.length < _ARRIVED and np.abs(change / means).max() < _SETTLED:
            return _FixedPoint(search, u, power, means, step.deviance + search.offset, step.crosses)
        if change @ last < -0.5 * (last @ last):  # it overshoots
            damping = max(damping / 2, 1 / 16)
        means, last = means + damping * change, change
    return None


def _newton_in_power(
    search: StructureSearch, logs: Array, u: float, power: float
) -> _PowerStep | None:
    """Newton's method on the deviance, as far as its first short step; None if it runs away.

    The slopes' signs bracket the minimum, and a step across most of the bracket halves it instead.
    So does one to a power that cannot be fitted.
    """
    reach = max(logs.max(), -logs.min())
    h, low, high = _DIFFERENCE / reach, -math.inf, math.inf
    step = 0.0
    for _ in range(_MOST_STEPS):
        powers = power - h, power, power + h
        crosses = search.products.by_row([partial(_inverse_scales, logs, p) for p in powers])
        if (fits := _fits(search, crosses, u)) is None:
            if abs(step) * reach < _NEAR:
                return None
            low, high = (low, power) if step > 0 else (power, high)
            step /= 2
            power -= step
            continue
        u, (below, here, above), thetas = fits
        slope, curvature = (above - below) / (2 * h), (above - 2 * here + below) / h**2
        low, high = (low, power) if slope > 0 else (power, high)
        step = -slope / max(curvature, abs(slope) / _LONGEST_STEP) if slope else 0.0
        if abs(step) > 0.75 * (high - low):
            step = (low + high) / 2 - power
        power = float(power + step)
        if abs(power) > _HIGHEST_POWER:
            return None
        if (length := abs(step) * reach) < _NEAR:
            return _PowerStep(u, power, _parabola(thetas, step / h), length, here, crosses)
    return None


def _fits(
    search: StructureSearch, crosses: list[CrossAt], u: float
) -> tuple[float, list[float], Array] | None:
    """The best u at the middle of three close powers, and the deviance and θ at each of them."""
    if (best := search.best_u(crosses[1], u)) is None:
        return None
    factors = [r for at in crosses if (r := search.likelihood.factor(at(best))) is not None]
    if len(factors) < len(crosses):
        return None
    deviances = [search.likelihood.deviance(r, search.correlation.log_det(best)) for r in factors]
    return best, deviances, np.array([search.theta(r) for r in factors])


def _scales(means: Array, power: float) -> Array:
    """|μ|^power, if the fit can compute with it."""
    with np.errstate(over="ignore"):
        scales = np.abs(means) ** power
    if not 10.0**-_MOST_DIGITS < scales.min() <= scales.max() < 10.0**_MOST_DIGITS:
        raise BetahatError(
            f"The power of the mean is {power:.3g}, which is too extreme to compute with in these "
            "units. Rescale the response to be near 1, or leave " + option("variance") + " out."
        )
    return np.asarray(scales)


def _inverse_scales(logs: Array, power: float, span: slice) -> Array:
    with np.errstate(over="ignore"):
        return np.exp(-power * logs[span])


def _log_sizes(means: Array) -> Array:
    """log|μ| about its mean, so that the scales' product is 1 whatever the power."""
    if not means.all() or np.ptp(logs := np.log(np.abs(means))) < 1e-8:
        cause = "is the same in every row" if means.all() else "is zero in some rows"
        raise BetahatError(
            f"The variance cannot be a power of the fitted mean, which {cause}. "
            "Change the formula, or leave " + option("variance") + " out."
        )
    return np.asarray(logs - logs.mean())

"""The `Stacked` covariance from influence functions, corrected for units of high leverage.

An estimate Σaᵢyᵢ has the influences aᵢeᵢ, for residuals e. Following Bell and McCaffrey (2002),
each row's or cluster's influence is divided by √(1 − h), for its leverage h, and the t statistic
gets Satterthwaite's degrees of freedom.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from betahat.arrays import Array
from betahat.covariance.degrees import DegreesOfFreedom
from betahat.covariance.meat import LEVERAGE_ONE
from betahat.covariance.products import ClusterCodes, ScoreProducts, leverage_factors
from betahat.covariance.stacked import CORRECTED, Stacked
from betahat.linalg.groups import GroupSums
from betahat.linalg.matrix import Matrix
from betahat.linalg.roots import scaled_square_root

_NEGLIGIBLE = 1e-14
_TINY = np.finfo(float).tiny
# That of an exponential distribution.
_FULL_SKEWNESS = 2.0
_MOST_RAISED = 2.0


def ratio(numerator: Any, denominator: Any) -> Array:
    """The ratio to a sum of squares, and zero where both are zero."""
    return np.asarray(numerator / np.maximum(denominator, _TINY))


def df_sums(mass: Array, leverage: Array) -> Array:
    """The sums over units (the last axis) behind `least_df`. A unit's `mass` is its Σa²."""
    squares = np.vecdot(mass, mass / np.maximum(1 - leverage, 1 - LEVERAGE_ONE))
    pinned = leverage > LEVERAGE_ONE
    lost = np.vecdot(mass, pinned) if pinned.any() else 0 * squares
    return np.array([mass.sum(axis=-1), squares, lost])


def least_df(sums: Array) -> Array:
    """(Σm)²/Σ(m²/(1 − h)), for masses m; NaN if the estimate rests on a unit of leverage 1.

    This is n − 1 for a mean, and otherwise a lower bound on Bell and McCaffrey's value.
    """
    total, squares, lost = sums
    return np.where(lost < _NEGLIGIBLE * total, np.maximum(ratio(total**2, squares), 1), np.nan)


def moments(residuals: Array, n: Any) -> Array:
    """The count, Σe² and Σe³ of the residuals (the last axis)."""
    squares = residuals**2
    total = squares.sum(axis=-1)
    return np.array([n + 0 * total, total, np.vecdot(squares, residuals)])


def skew_allowance(variance: Any, mass: Any, sums: Array, df: Any) -> Array:
    """The factor that raises a robust `variance` toward the pooled one, given `moments`.

    A few rows from a skewed distribution usually lack its long tail, and then both their mean and
    their variance are too small. Angrist and Pischke (2009, §8.1) take the larger of the robust and
    the pooled variance. Here that applies in proportion to the residuals' squared skewness, and
    only as far as the robust variance's own upper 95% limit, so it fades in a large study.
    """
    pooled = ratio(sums[1], sums[0])
    skewness = ratio(ratio(sums[2], sums[1]), np.sqrt(pooled))
    limit = np.fmin(df / special.chdtri(df, 0.95), _MOST_RAISED)
    shortfall = ratio(np.minimum(pooled * mass, limit * variance), variance)
    return np.asarray(np.maximum(shortfall, 1) ** np.minimum((skewness / _FULL_SKEWNESS) ** 2, 1))


class RowInfluences(NamedTuple):
    """Sums over independent rows, from which some estimates' covariance follows."""

    products: ScoreProducts
    df_sums: Array
    moments: Array

    @classmethod
    def of(
        cls, kind: str, a: Array, residuals: Array, leverage: Array, n: Any, spread: Any = 0.0
    ) -> RowInfluences:
        """`a` has a row for each estimate. The others have that too, or one for them all.

        `spread` is a row's influence through being one of those that an effect is averaged over.
        """
        residuals = residuals * leverage_factors("HC2" if kind == CORRECTED else kind, leverage)
        products = ScoreProducts(a * residuals + spread)
        return cls(products, df_sums(a**2, leverage), moments(residuals, n))

    def __add__(self, other: Any) -> RowInfluences:
        return RowInfluences(*(own + more for own, more in zip(self, other, strict=True)))

    def covariance(
        self, kind: str, degrees: Sequence[DegreesOfFreedom], whole: DegreesOfFreedom
    ) -> Stacked:
        """The covariance, given the `degrees` of each estimate's model and of the `whole` study."""
        matrix, df = self.products.total(), least_df(self.df_sums)
        factors = np.array([each.factor(kind) for each in degrees])
        if kind == CORRECTED:
            factors = skew_allowance(matrix.diagonal(), self.df_sums[0], self.moments, df)
        return _stacked(kind, matrix, factors, df, whole.of_tests())


class ClusterInfluences:
    """Sums within clusters, from which some estimates' covariance follows.

    A cluster's leverage is taken along `a`, in the regression on `a` and the `constant` alone.
    Its influence is divided by √(1 − h) if the `correction` is "HC2", and by 1 − h if "HC3".
    """

    def __init__(
        self,
        a: Array,
        residuals: Array,
        constant: Array,
        clusters: ClusterCodes,
        correction: str = "HC2",
        spread: Any = 0.0,
    ) -> None:
        self._correction = correction
        columns = np.vstack(
            [a * residuals + spread, a**2, a * constant, np.broadcast_to(constant**2, a.shape)]
        )
        self._sums = GroupSums(Matrix(columns), np.ones(a.shape[1]), *clusters)

    def __add__(self, other: ClusterInfluences) -> ClusterInfluences:
        self._sums += other._sums
        return self

    def covariance(
        self, kind: str, degrees: Sequence[DegreesOfFreedom], whole: DegreesOfFreedom
    ) -> Stacked:
        """The covariance, given the `degrees` of each estimate's model and of the `whole` study."""
        influences, mass, along, sizes = np.split(self._sums.matrix().dense, 4)
        count, total, n = mass.shape[1], mass.sum(axis=1)[:, None], sizes.sum(axis=1)[:, None]
        leverage = ratio(mass, total) + ratio(along**2, mass * n)
        df = least_df(df_sums(mass, leverage))
        factors = np.array([each.factor("CR1", count) for each in degrees])
        if kind == CORRECTED:
            influences = influences * leverage_factors(self._correction, leverage)
            factors *= (count - 1) / count
        return _stacked(kind, ScoreProducts(influences).total(), factors, df, whole.of_tests(count))


def _stacked(kind: str, total: Array, factors: Array, df: Array, most: float) -> Stacked:
    """The covariance whose meat is `total`, with each estimate's variance times its factor."""
    root = scaled_square_root(total) * np.sqrt(np.nan_to_num(factors))[:, None]
    df = np.where(np.isfinite(total.diagonal()), df, np.nan)
    df = np.minimum(df, most) if kind == CORRECTED else np.where(np.isnan(df), np.nan, most)
    return Stacked(kind, kind, most, root=root, own_df=df)

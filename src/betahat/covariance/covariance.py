"""The covariance of the estimates, held in the fit's orthonormal basis.

With Q = X̃B orthonormal, the estimates are Bẑ for the effects ẑ = Qᵀy. A linear function of β is
then aᵀẑ for some *loadings* a, and its variance is aᵀΩa with Ω = Var(ẑ). Ω is well conditioned
whatever the columns' units, which Var(β̂) is not.
"""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from scipy.special import stdtridf, stdtrit

from betahat.arrays import Array, Mask
from betahat.covariance.variability import Variability

SINGULAR = 1e-10
_RESTS_ON = 1e-7
# A variance this small beside the sum of all of them is rounding error.
UNSEEN = 1e-13


def widening_df(df: float | Array, ratios: Array) -> Array:
    """The degrees of freedom on which a 95% interval is `ratios` times as wide as it is on `df`."""
    return np.asarray(stdtridf(0.975, stdtrit(df, 0.975) * ratios))


def hotelling(statistic: float, q: int, eta: float, most: float) -> tuple[float, float]:
    """Wald's F for q functions as Hotelling's T², whose Wishart matrix has η degrees of freedom.

    F is scaled by (η − q + 1)/η and has η − q + 1 of them. If none are left it is NaN, on `most`.
    """
    df = eta - q + 1
    return (statistic * df / eta, df) if df > 0 else (np.nan, most)


@dataclass(frozen=True, eq=False)
class Covariance:
    """Ω = scale²·root·rootᵀ.

    Attributes:
        name: "classical", "HC3", "CR1" and so on.
        description: What the summary says of it.
        df: The degrees of freedom of its t tests.
        scale: σ̂ for the classical covariance; otherwise 1.
        root: A square root of the sandwich's meat; None for the identity.
        undefined: Unit vectors (columns) along which the data say nothing of the variance.
        between: An independent error in the first direction, the overall level, which comes from
            the spread of the clusters' absorbed effects.
    """

    # Whether `df_each` depends on the loadings.
    df_varies: ClassVar[bool] = False

    name: str
    description: str
    df: float
    scale: float = 1.0
    root: Array | None = None
    undefined: Array | None = None
    between: float = field(default=0.0, kw_only=True)

    @property
    def classical(self) -> bool:
        return self.root is None

    def spread(self, loadings: Array) -> Array:
        """Rows whose inner products are the covariances of the functions with these loadings."""
        spread = self.scale * (loadings if self.root is None else loadings @ self.root)
        if not self.between:
            return spread
        return np.concatenate([spread, self.between * loadings[..., :1]], axis=-1)

    @cached_property
    def _noise(self) -> float:
        """The standard error, for loadings of length 1, below which there is only rounding."""
        if self.root is None:
            return 0.0
        return float(UNSEEN**0.5 * self.scale * np.linalg.norm(self.root)) or np.inf

    def is_undefined(self, lengths: Array, std_errors: Array, along_undefined: Array) -> Mask:
        """Which functions have no standard error, from the lengths of three rows for each.

        Those are its loadings, their `spread`, and their product with `undefined`.
        """
        with np.errstate(invalid="ignore"):
            return (along_undefined > _RESTS_ON * lengths) | (std_errors < self._noise * lengths)

    def rests_on_undefined(self, loadings: Array, spread: Array | None = None) -> Mask:
        """Whether each function's variance rests on one row or cluster, or is rounding error."""
        spread = self.spread(loadings) if spread is None else spread
        lengths, along = np.linalg.norm(loadings, axis=1), np.zeros(len(loadings))
        if self.undefined is not None and self.undefined.size:
            # The directions' mean gives a lower bound, which settles most of a wide factor's rows.
            along = np.abs(loadings @ self.undefined.mean(axis=1))
            doubtful = along <= _RESTS_ON * lengths
            along[doubtful] = np.linalg.norm(loadings[doubtful] @ self.undefined, axis=1)
        return self.is_undefined(lengths, np.linalg.norm(spread, axis=1), along)

    def _defined_spread(self, loadings: Array) -> Array:
        spread = self.spread(loadings)
        if self._noise or self.undefined is not None:
            spread[self.rests_on_undefined(loadings, spread)] = np.nan
        return spread

    def std_error(self, loadings: Array) -> Array:
        spread = self._defined_spread(loadings)
        return np.asarray(np.sqrt(np.einsum("ij,ij->i", spread, spread)))

    def check_joint(self, loadings: Array) -> None:
        """Refuse functions whose covariances with one another are not known."""

    def matrix(self, loadings: Array) -> Array:
        spread = self._defined_spread(loadings)
        return spread @ spread.T

    def df_each(self, loadings: Array) -> float | Array:
        """The degrees of freedom of each function's t statistic."""
        return self.df

    def wald(self, directions: Array, gaps: Array) -> tuple[float, float]:
        """The F statistic, and its denominator's degrees of freedom, for a hypothesis on ẑ.

        The rows of `directions` are orthonormal loadings, and `gaps` holds how far ẑ lies from the
        hypothesis along each. The statistic is NaN if their covariance is singular.
        """
        if self.root is None:
            with np.errstate(divide="ignore", invalid="ignore"):
                return float(gaps @ gaps / len(gaps) / self.scale**2), self.df
        covariance = self.matrix(directions)
        if not np.isfinite(covariance).all():
            return np.nan, self.df
        variances, axes = np.linalg.eigh(covariance)
        if variances[0] <= max(SINGULAR * variances[-1], self._noise**2):
            return np.nan, self.df
        return float(((gaps @ axes) ** 2 / variances).mean()), self.df

    def to_saved(self, coefficients: Array, constant: Array | None) -> dict[str, Any]:
        """Given the loadings of the fit's coefficients, and its constant's direction."""
        return {field.name: getattr(self, field.name) for field in fields(self)}


@dataclass(frozen=True, eq=False)
class SmallSample(Covariance):
    """A covariance whose degrees of freedom match its own mean and variance: CR2's.

    `df` is then only their upper bound, the clusters less one.
    """

    df_varies: ClassVar[bool] = True

    variability: Variability = field(kw_only=True)

    def df_each(self, loadings: Array) -> Array:
        """Satterthwaite's 2·E(v)²/Var(v), for each function's estimated variance v."""
        lengths = np.linalg.norm(loadings, axis=1)
        usable = np.flatnonzero((lengths > 0) & ~self.rests_on_undefined(loadings))
        units = loadings[usable] / lengths[usable, None]
        means = np.vecdot(units @ self.variability.mean, units)
        seen = means > UNSEEN * np.abs(self.variability.mean).max()
        df = np.where(lengths == 0, self.df, np.nan)
        df[usable] = self.df if self.between else np.nan  # the overall level has the clusters' df
        df[usable[seen]] = 2 * means[seen] ** 2 / self.variability.variances(units[seen])
        return df

    def wald(self, directions: Array, gaps: Array) -> tuple[float, float]:
        """The HTZ test: Hotelling's T² on the η whose Wishart has the same total variance."""
        statistic, q = super().wald(directions, gaps)[0], len(gaps)
        if np.isnan(statistic) or not len(standardised := self._standardised(directions)):
            return np.nan, self.df
        eta = q * (q + 1) / self.variability.total_variance(standardised)
        return hotelling(statistic, q, eta, self.df)

    def _standardised(self, directions: Array) -> Array:
        """Loadings with the same span whose estimated covariance has mean I; none if it cannot."""
        means, axes = np.linalg.eigh(directions @ self.variability.mean @ directions.T)
        if means[0] <= UNSEEN * np.abs(self.variability.mean).max():
            return directions[:0]
        return np.asarray((axes / np.sqrt(means)).T @ directions)

    def to_saved(self, coefficients: Array, constant: Array | None) -> dict[str, Any]:
        units = coefficients[~self.rests_on_undefined(coefficients)]
        units = units / np.linalg.norm(units, axis=1, keepdims=True)
        tested = np.eye(len(coefficients))
        if constant is not None:
            tested = np.linalg.svd(constant[None])[2][1:]
        testable = len(tested) and not np.isnan(super().wald(tested, tested[:, 0])[0])
        overall = self._standardised(tested) if testable else tested[:0]
        variability = self.variability.to_saved(units, overall)
        return super().to_saved(coefficients, constant) | {"variability": variability}

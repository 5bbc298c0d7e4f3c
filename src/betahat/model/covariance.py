"""The covariance of the estimates, held in the fit's orthonormal basis.

With Q = X̃B orthonormal, the estimates are Bẑ for the effects ẑ = Qᵀy. A linear function of β is
then aᵀẑ for some *loadings* a, and its variance is aᵀΩa with Ω = Var(ẑ). Ω is well conditioned
whatever the columns' units, which Var(β̂) is not.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from betahat.arrays import Array, Mask
from betahat.model.saved import Saved, require

_SINGULAR = 1e-10
_RESTS_ON = 1e-7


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
    """

    # Whether `df_each` depends on the loadings.
    df_varies: ClassVar[bool] = False

    name: str
    description: str
    df: float
    scale: float = 1.0
    root: Array | None = None
    undefined: Array | None = None

    @property
    def classical(self) -> bool:
        return self.root is None

    def spread(self, loadings: Array) -> Array:
        """Rows whose inner products are the covariances of the functions with these loadings."""
        return self.scale * (loadings if self.root is None else loadings @ self.root)

    def rests_on_undefined(self, loadings: Array) -> Mask:
        if self.undefined is None:
            return np.zeros(len(loadings), bool)
        along = np.linalg.norm(loadings @ self.undefined, axis=1)
        return np.asarray(along > _RESTS_ON * np.linalg.norm(loadings, axis=1))

    def _defined_spread(self, loadings: Array) -> Array:
        spread = self.spread(loadings)
        if self.undefined is not None:
            spread[self.rests_on_undefined(loadings)] = np.nan
        return spread

    def std_error(self, loadings: Array) -> Array:
        spread = self._defined_spread(loadings)
        return np.asarray(np.sqrt(np.einsum("ij,ij->i", spread, spread)))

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
        if variances[0] <= _SINGULAR * variances[-1]:
            return np.nan, self.df
        return float(((gaps @ axes) ** 2 / variances).mean()), self.df

    def to_saved(self) -> dict[str, Any]:
        return dict(vars(self))


def covariance_from_saved(saved: Saved, rank: int) -> Covariance:
    """The inverse of `Covariance.to_saved`."""
    root, undefined = (
        saved.array(name, rank, None) if name in saved else None for name in ("root", "undefined")
    )
    df, scale = saved.number("df"), saved.number("scale", finite=False)
    require(df >= 0 and not scale < 0, "covariance")
    names = saved.get("name", str), saved.get("description", str)
    return Covariance(*names, int(df) if df.is_integer() else df, scale, root, undefined)

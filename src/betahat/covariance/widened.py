"""Customary standard errors, with intervals that also hold where those are too small."""

from __future__ import annotations

from dataclasses import dataclass, field, fields, replace
from typing import ClassVar

import numpy as np
from scipy.special import stdtrit

from betahat.arrays import Array
from betahat.covariance.covariance import Covariance, SmallSample, widening_df
from betahat.covariance.meat import Meat
from betahat.linalg.roots import square_root

# Past this ratio of standard errors, the customary ones are not worth showing.
_MISLEADING = 2.0
_NEGLIGIBLE = 1.001
_WIDEST = float(stdtrit(1, 0.975))


@dataclass(frozen=True, eq=False)
class Widened(Covariance):
    """A covariance with fewer degrees of freedom wherever a second, conservative one is larger.

    They fall until a 95% interval is as wide as it would be under the larger of the two.

    Attributes:
        safer: A square root of the second covariance.
    """

    df_varies: ClassVar[bool] = True

    safer: Array = field(kw_only=True)

    def ratios(self, loadings: Array) -> Array:
        """Each function's safer standard error over its customary one."""
        usual = np.linalg.norm(self.spread(loadings), axis=1)
        safer = np.linalg.norm(loadings @ self.safer, axis=1)
        return np.asarray(np.divide(safer, usual, np.ones(len(usual)), where=usual > 0))

    def df_each(self, loadings: Array) -> Array:
        df, ratios = np.zeros(len(loadings)) + super().df_each(loadings), self.ratios(loadings)
        short = ratios > _NEGLIGIBLE
        df[short] = np.minimum(df[short], widening_df(self.df, ratios[short]))
        return df

    def wald(self, directions: Array, gaps: Array) -> tuple[float, float]:
        """F over the mean ratio of the two variances (Rao and Scott 1981), if that exceeds 1.

        That holds even if the safer covariance is singular. For one function it is t squared.
        """
        statistic, df = super().wald(directions, gaps)
        if np.isnan(statistic):
            return statistic, df
        if len(gaps) == 1:
            return statistic, float(self.df_each(directions)[0])
        safer = directions @ self.safer
        ratio = np.trace(np.linalg.solve(self.matrix(directions), safer @ safer.T)) / len(gaps)
        return statistic / max(float(ratio), 1), df


@dataclass(frozen=True, eq=False)
class WidenedSmallSample(Widened, SmallSample):
    """CR2, whose degrees of freedom are the fewer of Satterthwaite's and the widened ones."""


def widened(usual: Covariance, safer: Array, coefficients: Array) -> Widened | None:
    """Both covariances together; None if the usual one misleads for any of these loadings."""
    both = with_safer(usual, safer)
    return both if both.ratios(coefficients).max(initial=0) <= _MISLEADING else None


def widened_to(meat: Meat, usual: Covariance, total: Array, df: float, words: str) -> Covariance:
    """The `usual` standard errors, with intervals as wide as the meat `total` gives on its `df`.

    If that would leave a coefficient less than one degree of freedom, it is that meat's alone.
    """
    usual = replace(usual, df=min(usual.df, meat.degrees.residual))  # no longer z tests
    root, quantile = square_root(total), stdtrit(usual.df, 0.975)
    both = with_safer(usual, meat.unit * root * stdtrit(df, 0.975) / quantile)
    ratios = both.ratios(meat.solution.loadings[meat.measured(usual)])
    if quantile * ratios.max(initial=0) > _WIDEST * _NEGLIGIBLE and df > 1:
        description = f"{usual.description}; replaced by {words}"
        return meat.covariance(usual.name, description, root, df, usual.undefined)
    return replace(both, description=f"{usual.description}; widened to {words}")


def with_safer(usual: Covariance, safer: Array) -> Widened:
    """The `usual` covariance, beside a square root of a safer one."""
    kind = WidenedSmallSample if isinstance(usual, SmallSample) else Widened
    return kind(**{each.name: getattr(usual, each.name) for each in fields(usual)}, safer=safer)

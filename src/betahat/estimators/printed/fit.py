"""Fits that are known only from their summaries."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from betahat.arrays import Array
from betahat.covariance.covariance import Covariance
from betahat.data.opening import Data
from betahat.design.batch import Batch
from betahat.display import Section
from betahat.errors import BetahatError
from betahat.estimators.linear import LinearFit
from betahat.estimators.printed.names import REFERENCE
from betahat.fit.capabilities import NO_LIKELIHOOD, NO_ROWS, LeastSquares, Unavailable
from betahat.fit.combination import Combinations
from betahat.fit.likelihood import Likelihood
from betahat.fit.predict import Prediction
from betahat.linalg.solution import Solution
from betahat.notes import Note, option
from betahat.results import Test, estimate_table, f_test
from betahat.wording import counted, number, percent

_TO_THE_DATA = "Fit the model to the data."
_ROUNDED = Unavailable("the fit itself", "a printout holds less than that", _TO_THE_DATA)
_NO_RANGES = Unavailable("the predictors' ranges", "a printout does not give them", _TO_THE_DATA)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SummaryFit(LinearFit):
    """A fit from a summary that determines XᵀX, so that it does all that a saved fit can.

    Attributes:
        stated: The standard errors as given.
        stated_r2: R², or NaN.
        stated_f: The overall F statistic and its numerator's degrees of freedom, if printed.
        weighted: Whether the fit had weights, which the summary does not give.
    """

    stated: Array
    stated_r2: float
    stated_f: tuple[float, int] | None
    weighted: bool

    @cached_property
    def table(self) -> pl.DataFrame:  # type: ignore[override]
        estimate = self.coefficients.estimate
        return estimate_table(self.design.names, estimate, self.stated, self.df_resid, self.level)

    @property
    def r2(self) -> float:
        if not math.isnan(self.stated_r2) or not self.covariance.classical:
            return self.stated_r2
        explained = self.f_test.statistic * self.f_test.df if self.df_model else 0
        return explained / (explained + self.df_resid)

    @property
    def abbreviation(self) -> str:
        return "from a summary"

    @property
    def unrounded(self) -> Unavailable:
        return _ROUNDED

    @property
    def ranges(self) -> Unavailable:
        return _NO_RANGES

    @property
    def likelihood(self) -> Likelihood | Unavailable:
        if self.weighted or math.isnan(self.rss):
            return NO_LIKELIHOOD.because(
                "this summary lacks the weights or the `sigma` that it takes",
                "Fit the model to the data again.",
            )
        return self.normal_likelihood()

    @property
    def least_squares(self) -> LeastSquares:
        explained = self.rss * self.r2 / (1 - self.r2) if self.r2 != 1 else math.nan
        rss, weighted = self.rss, self.weighted
        return LeastSquares(rss, explained, self.sigma, self.r2, self.adj_r2, weighted, False)

    @property
    def scores(self) -> Unavailable:
        return NO_ROWS

    @property
    def refit(self) -> Unavailable:
        return NO_ROWS

    @cached_property
    def f_test(self) -> Test:
        statistic, df, r2 = math.nan, self.df_model, self.stated_r2
        if self.stated_f:
            statistic, df = self.stated_f
        elif df and (self.factor or (df == 1 and self.constant is not None)):
            slopes = np.flatnonzero(self.coefficients.estimable)[-df:]
            statistic = (
                super().f_test.statistic if df > 1 else self.table["statistic"][int(slopes[0])] ** 2
            )
        elif df and r2 < 1 and self.covariance.classical:
            statistic = r2 / (1 - r2) * self.df_resid / df
        return f_test("Overall test", statistic, df, self.df_resid)

    @cached_property
    def notes(self) -> tuple[Note, ...]:  # type: ignore[override]
        return self.caveats

    def error_variance(self, batch: Batch, mean: Array) -> Array | float:
        if self.weighted:
            raise BetahatError(
                "The fit was weighted, and a summary does not say how. A prediction interval "
                "needs the data; use " + option("interval", "confidence") + "."
            )
        return self.sigma**2

    def sections(self) -> Iterator[Section]:
        unnamed = any(REFERENCE in levels.labels for levels in self.design.levels.values())
        yield (
            f"{self.formula}\nFrom a summary of {counted(self.n, 'row')}\n"
            f"Standard errors: {self.covariance.description}; {percent(self.level)} intervals"
            + (f'\nReference levels were not printed: call each "{REFERENCE}"' if unnamed else "")
        )
        yield self.table
        spread = f"Residual standard deviation {number(self.sigma)} on {self.df_resid:,} df"
        lines = (
            (self.sigma, spread),
            (self.r2, f"R² {self.r2:.4f} (adjusted {self.adj_r2:.4f})"),
            (self.f_test.statistic, f"Overall {self.f_test.summary}"),
        )
        if known := [line for value, line in lines if not math.isnan(value)]:
            yield "\n".join(known)


@dataclass(frozen=True, eq=False)
class VariancesOnly(Covariance):
    """Each coefficient's variance, with one axis to each, and no covariance between any two.

    Attributes:
        lacking: The error's message, which says what to supply.
    """

    lacking: str = ""

    def check_joint(self, loadings: Array) -> None:
        if np.count_nonzero(loadings.any(axis=0)) > 1:
            raise BetahatError(self.lacking)

    def spread(self, loadings: Array) -> Array:
        if (np.count_nonzero(loadings, axis=1) > 1).any():
            raise BetahatError(self.lacking)
        return super().spread(loadings)

    def matrix(self, loadings: Array) -> Array:
        self.check_joint(loadings)
        return super().matrix(loadings)

    def wald(self, directions: Array, gaps: Array) -> tuple[float, float]:
        self.check_joint(directions)
        return super().wald(directions, gaps)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PartialFit(SummaryFit):
    """A fit from a summary that does not determine XᵀX.

    It has no `solution`: any function that needs one gets an error that says what to supply.
    The one that it is given has the right coefficients and errors, as if they were uncorrelated.

    Attributes:
        stated_sigma: σ̂, or NaN.
        lacking: The error's message.
    """

    stated_sigma: float
    lacking: str

    @property  # type: ignore[misc]
    def solution(self) -> Solution:
        raise BetahatError(self.lacking)

    @solution.setter
    def solution(self, uncorrelated: Solution) -> None:
        """Only `__init__` gets here, as the class is frozen."""
        self.__dict__["_uncorrelated"] = uncorrelated

    @property
    def factor(self) -> Unavailable:
        return Unavailable("the coefficients' covariances", "the summary lacks them", self.lacking)

    @cached_property
    def _alone(self) -> SummaryFit:
        """The coefficients, each on its own."""
        given = {f.name: getattr(self, f.name) for f in fields(SummaryFit) if f.name != "solution"}
        return SummaryFit(solution=self.__dict__["_uncorrelated"], **given)

    @property
    def coefficients(self) -> Combinations:
        return self._alone.coefficients

    @property
    def coef(self) -> dict[str, float]:
        return self._alone.coef

    @property
    def aliased(self) -> tuple[str, ...]:
        return self._alone.aliased

    @property
    def rank(self) -> int:
        return self._alone.rank

    @property
    def rss(self) -> float:
        return self.stated_sigma**2 * self.df_resid

    def constrain(self, k: Array, m: Array | float = 0.0) -> Combinations:
        found = self._alone.constrain(k, m)
        self.covariance.check_joint(found.loadings)
        return found

    def predict(self, new: Data = None, **options: Any) -> Prediction:
        """As `Fit.predict`. Without the covariances, there are estimates and no intervals."""
        if options.get("interval"):
            raise BetahatError(self.lacking)
        unknown = Covariance("classical", "classical", self.df_resid, math.nan)
        found = replace(self._alone, covariance=unknown).predict(new, **options)
        note = Note("no_intervals", "There are no intervals.", self.lacking)
        return replace(found, notes=(*found.notes, note))

"""A fit by least squares, which offers scores, a likelihood, refits and sums of squares."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

from betahat.covariance.scores import Scores, least_squares_scores
from betahat.data.saved import Saved
from betahat.design.batch import Weighting
from betahat.design.demeaning import Demeaning, demeaning_of, within_least_squares
from betahat.design.effects import EffectLevels
from betahat.design.least_squares import least_squares
from betahat.design.weights import SAMPLING
from betahat.estimators.linear import LinearFit, squared_error
from betahat.fit.capabilities import (
    NO_ROWS,
    NO_SURVEY_LIKELIHOOD,
    LeastSquares,
    Multiples,
    Refit,
    Unavailable,
)
from betahat.fit.likelihood import Likelihood
from betahat.fit.storage import fit_fields
from betahat.linalg.solution import Solution


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LeastSquaresFit(LinearFit):
    """A fit by ordinary or weighted least squares."""

    saved_as: ClassVar[str] = "lm"

    @property
    def abbreviation(self) -> str:
        return "WLS" if self.weights else "OLS"

    @property
    def scores(self) -> Scores | Unavailable:
        if self.rows is None:
            return NO_ROWS
        return Scores(self.rows, self.solution, self.n, least_squares_scores(self.solution))

    @property
    def likelihood(self) -> Likelihood | Unavailable:
        return NO_SURVEY_LIKELIHOOD if self.weight_type is SAMPLING else self.normal_likelihood()

    @property
    def refit(self) -> Refit | Unavailable:
        if self.rows is None:
            return NO_ROWS
        if found := demeaning_of(self.rows):
            return Refit.with_effects(partial(self._with_effects, found.effects), squared_error)
        return Refit(self._reweighted, squared_error)

    def _with_effects(
        self, effects: tuple[EffectLevels, ...], multiples: Multiples
    ) -> tuple[Solution, Demeaning]:
        rows = self.require_rows("A refit").untransformed().transformed(Weighting(multiples))
        demeaning = Demeaning.of(effects, rows.shift, rows.reduce)
        rows = replace(rows, transforms=(*rows.transforms, demeaning))
        return within_least_squares(rows)[0], demeaning

    def _reweighted(self, multiples: Multiples) -> Solution:
        return least_squares(self.require_rows("A refit").transformed(Weighting(multiples)))[0]

    @property
    def least_squares(self) -> LeastSquares:
        explained, weighted = float(self.explained @ self.explained), self.weights is not None
        return LeastSquares(
            self.rss,
            explained,
            self.sigma,
            self.r2,
            self.adj_r2,
            weighted,
            False,
            bool(self.absorbed),
        )


def from_saved(saved: Saved) -> LeastSquaresFit:
    return LeastSquaresFit(**fit_fields(saved))

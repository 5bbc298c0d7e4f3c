"""Estimators of the mean outcome under each treatment, with each row's influence on them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from betahat.arrays import Array, Indices, Mask
from betahat.questions.causal.nuisance import Nuisance

# Propensities this close are the same but for rounding.
TIED = 1e-12


class Study(NamedTuple):
    """The rows that an effect is estimated from.

    Attributes:
        outcome: The outcome, less its shift.
        on_treated: Whether the effect is averaged over the treated alone.
    """

    outcome: Array
    treated: Mask
    log_odds: Array
    propensity: Array
    on_treated: bool

    @classmethod
    def of(cls, outcome: Array, treated: Mask, log_odds: Array, on_treated: bool) -> Study:
        return cls(outcome, treated, log_odds, special.expit(log_odds), on_treated)

    def take(self, rows: Indices | slice) -> Study:
        columns = self.outcome[rows], self.treated[rows], self.log_odds[rows], self.propensity[rows]
        return Study(*columns, self.on_treated)

    @property
    def target(self) -> Mask:
        """The rows that the effect is averaged over."""
        return self.treated if self.on_treated else np.ones(len(self.treated), bool)

    @property
    def arms(self) -> tuple[Mask, Mask]:
        """The controls, then the treated."""
        return ~self.treated, self.treated

    @property
    def size(self) -> int:
        return int(np.count_nonzero(self.target))

    def signed(self, values: Array) -> Array:
        """Values on the arms' means as values on their difference."""
        return values * (2.0 * self.treated - 1)

    def inverse_weights(self) -> Array:
        """1/e and 1/(1 − e); or, for the effect on the treated, 1 and e/(1 − e)."""
        odds = np.exp(self.log_odds)
        if self.on_treated:
            return np.where(self.treated, 1, odds)
        return 1 + np.where(self.treated, 1 / odds, odds)

    def weight_slopes(self) -> Array:
        """The derivative of each inverse weight's logarithm in its log-odds."""
        return np.subtract(1.0 if self.on_treated else self.propensity, self.treated)


class Estimate(NamedTuple):
    """An effect, as the treated mean less the control mean.

    Attributes:
        means: The control mean and the treated mean.
        weights: Each row's weight within its arm.
        influence: Each row's influence on the effect, were the propensity known.
        derivative: The effect's derivative in each row's log-odds.
        variance: The variance were the propensity known and the rows independent, where there is
            a better estimate of it than the sum of the squared influences.
    """

    means: tuple[float, float]
    weights: Array
    influence: Array
    derivative: Array
    variance: float | None = None


def weighting(study: Study) -> Estimate:
    """Each arm's mean under normalised inverse-propensity weights (Hájek's estimator)."""
    arm, weights = study.treated.astype(np.intp), study.inverse_weights()
    shares = weights / np.bincount(arm, weights)[arm]
    means = np.bincount(arm, shares * study.outcome)
    influence = study.signed(shares * (study.outcome - means[arm]))
    return Estimate(tuple(means), shares * study.size, influence, influence * study.weight_slopes())


def outcome_regression(study: Study, models: Sequence[Nuisance | None], augment: bool) -> Estimate:
    """The mean prediction of a fit in each arm, plus its weighted residuals if `augment`ed.

    An arm with no model is the target itself. The weights of plain regression are those that it
    implies (Chattopadhyay and Zubizarreta 2023), and can be negative.
    """
    shares = study.target / study.size
    inverse = study.inverse_weights() / study.size * augment
    weights, influence, derivative = np.zeros((3, len(shares)))
    means = []
    for sign, arm, model in zip((-1, 1), study.arms, models, strict=True):
        if model is None:
            means.append(float(shares @ study.outcome))
            influence += sign * shares * (study.outcome - means[-1])
            weights += shares
            continue
        correction = inverse * model.residuals
        means.append(float(shares @ model.predictor + correction.sum()))
        reach = model.reach(shares - inverse * arm)
        own = shares * (model.predictor - means[-1]) + correction
        influence += sign * (own + reach * model.residuals)
        derivative += sign * correction
        weights += arm * (inverse if augment else reach)
    derivative *= study.weight_slopes()
    return Estimate((means[0], means[1]), weights * study.size, influence, derivative)

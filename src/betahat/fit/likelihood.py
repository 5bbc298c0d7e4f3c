"""A fit's likelihood, and the one rule for which likelihoods compare."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np


class Likelihood(NamedTuple):
    """A maximised likelihood.

    Attributes:
        parameters: What the information criteria count.
        observations: The n of BIC.
        of: What it is the likelihood of: the response, the rows and whether it is a density. Two
            likelihoods compare only if this is the same.
        subset: The condition that chose the rows, which stands for them where they are not at hand.
        family: The response's distribution and its link.
        restricted_to: Under REML, the columns that were projected out. None under ML.
        structure: What it estimates besides the coefficients and a scale, by name, in words that
            are equal for equal parts. A model can be nested only in one that has all its parts.
        given: What it takes as known of the errors. Nested models agree in this.
        maximised: False if the estimates only approximate its maximum, so that twice the
            difference of two is not chi-squared.
        by_ml: For a restricted likelihood, makes the fit again by maximum likelihood.
    """

    loglik: float
    parameters: int
    observations: int
    of: tuple[Any, ...]
    subset: str | None = None
    family: str = "gaussian, identity"
    restricted_to: frozenset[str] | None = None
    structure: Mapping[str, str] = MappingProxyType({})
    given: Any = None
    maximised: bool = True
    by_ml: Callable[[], Any] | None = None

    @property
    def aic(self) -> float:
        return -2 * self.loglik + 2 * self.parameters

    @property
    def bic(self) -> float:
        return -2 * self.loglik + math.log(max(self.observations, 1)) * self.parameters

    @property
    def summary(self) -> str:
        kind = "Log-likelihood" if self.restricted_to is None else "Restricted log-likelihood"
        return f"{kind} {self.loglik:.2f}, AIC {self.aic:.2f}, BIC {self.bic:.2f}"


def same_restriction(likelihoods: Sequence[Likelihood]) -> bool:
    """Whether all are by ML, or all by REML with the same columns."""
    return len({each.restricted_to for each in likelihoods}) == 1


def comparable(likelihoods: Sequence[Likelihood]) -> bool:
    """Whether the likelihoods, and so their AICs and BICs, compare as they stand."""
    same_data = len({(each.of, each.subset) for each in likelihoods}) == 1
    return same_data and same_restriction(likelihoods)


def nested_errors(reduced: Likelihood, full: Likelihood) -> bool:
    """Whether the one's model of the errors is a special case of the other's."""
    alike = reduced.family == full.family and np.array_equal(reduced.given, full.given)
    return alike and reduced.structure.items() <= full.structure.items()


def normal_loglik(rss: float, n: int, log_weights: float) -> float:
    """The normal log-likelihood of n rows at its maximum, given Σ log wᵢ."""
    return (log_weights - n * (math.log(2 * math.pi * rss / n) + 1)) / 2 if rss else math.inf

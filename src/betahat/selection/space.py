"""What a search asks of its candidates on some rows: their fits, and the criteria of those."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import numpy as np

from betahat.arrays import Array, Indices, Mask
from betahat.linalg.reduced import CompressedRows
from betahat.notes import Note, option
from betahat.selection.candidates import Candidate, Scope, Terms

CRITERIA = {
    "aic": "AIC",
    "aicc": "AICc",
    "bic": "BIC",
    "cp": "Mallows's Cp",
    "adj_r2": "adjusted R²",
    "cv": "cross-validation",
}


class ModelSpace(ABC):
    """The models of a scope, on n rows. It serves one search.

    Attributes:
        reduced: Under least squares, the rows' factor, from which every model's RSS follows.
    """

    scope: Scope
    n: int
    reduced: CompressedRows | None = None

    @abstractmethod
    def check(self, criterion: str) -> None:
        """Refuse a criterion that these models do not have."""

    @abstractmethod
    def fit(self, terms: Terms) -> Candidate: ...

    @abstractmethod
    def first(self, terms: Terms) -> Candidate:
        """The model that a search starts from. It is refused if others cannot be compared to it."""

    @abstractmethod
    def estimates(self, terms: Terms) -> tuple[Array, Mask]:
        """A model's θ among all the columns, and which of its own have a finite estimate."""

    @abstractmethod
    def value(self, criterion: str, models: Iterable[Terms], misfit: Array, rank: Indices) -> Array:
        """A criterion of each of some models."""

    @abstractmethod
    def tests(
        self, model: Candidate, terms: Indices, misfit: Array, rank: Indices
    ) -> tuple[Array, Array]:
        """The statistic and p-value between a model and each that differs from it by a term."""

    @abstractmethod
    def measures(self, models: Sequence[Candidate]) -> dict[str, Array]:
        """The measures of fit for a search's table."""

    def values(self, criterion: str, models: Sequence[Candidate]) -> Array:
        terms, rank, misfit, _ = zip(*models, strict=True)
        return self.value(criterion, terms, np.array(misfit), np.array(rank))

    def drops(self, model: Candidate, terms: Sequence[int]) -> tuple[Array, Indices]:
        """The misfit and the rank after dropping each of some terms."""
        return self._refitted(model, terms)

    def additions(self, model: Candidate, terms: Sequence[int]) -> tuple[Array, Indices]:
        """The misfit and the rank after adding each of some terms."""
        return self._refitted(model, terms)

    def _refitted(self, model: Candidate, terms: Sequence[int]) -> tuple[Array, Indices]:
        found = [self.fit(model.terms ^ {term}) for term in terms]
        return np.array([m.misfit for m in found]), np.array([m.rank for m in found], int)

    def moved(self, before: Candidate, after: Candidate) -> None:  # noqa: B027
        """Told of each step that a stepwise search takes."""

    def warnings(self) -> Iterable[Note]:
        """On any models that could not be fitted."""
        return ()


def information_criterion(name: str, misfit: Array, parameters: Indices, n: int) -> Array:
    """AIC, AICc or BIC, from −2 log-likelihood. AICc adds 2K(K + 1)/(n − K − 1) to AIC."""
    value = misfit + (math.log(n) if name == "bic" else 2) * parameters
    if name != "aicc":
        return np.asarray(value)
    spare = n - parameters - 1
    return np.where(
        spare > 0, value + 2 * parameters * (parameters + 1) / np.maximum(spare, 1), np.inf
    )


def badness(criterion: str, values: Array, k: Indices) -> Array:
    """A criterion turned so that less is better. A model without columns cannot be fitted."""
    return np.where(k == 0, np.inf, -values if criterion == "adj_r2" else values)


def use_cv_or(criterion: str) -> str:
    """The remedy for a criterion that does not apply."""
    return "Use " + option("criterion", criterion) + " or " + option("criterion", "cv") + "."

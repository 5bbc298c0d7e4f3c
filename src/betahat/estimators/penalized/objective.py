"""What a penalised fit minimises, apart from λ."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from betahat.design.folds import Folds
from betahat.design.rows import Rows
from betahat.estimators.glm.model import GLMSpec
from betahat.estimators.penalized.generalized import GeneralizedPaths
from betahat.estimators.penalized.solving import LeastSquaresPaths

Paths = LeastSquaresPaths | GeneralizedPaths


class Objective(NamedTuple):
    """The loss, and the terms that have no penalty.

    Attributes:
        model: The family and the link; None for least squares.
    """

    model: GLMSpec | None = None
    unpenalized: tuple[str, ...] = ()

    @property
    def loss(self) -> str:
        return "deviance" if self.model else "mse"

    def paths(self, rows: Rows, folds: Folds | None) -> Paths:
        terms = (term for term in rows.design.terms if term.name in self.unpenalized)
        free = np.array([column for term in terms for column in term.columns], np.intp)
        if self.model:
            return GeneralizedPaths(rows, folds, free, self.model)
        return LeastSquaresPaths(rows, folds, free)

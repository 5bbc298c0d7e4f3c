"""The path of all the rows and that of each training set, side by side on threads."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from betahat.arrays import Array, Indices, frozen
from betahat.data.parallel import thread_map
from betahat.design.folds import Folds, pooled_error
from betahat.design.rows import Rows
from betahat.errors import BetahatError
from betahat.estimators.penalized.training import (
    LeftOutFold,
    TrainingProblems,
    from_factors,
    training,
)
from betahat.linalg.elastic import ConvergenceError, elastic_path
from betahat.linalg.ridge import IllConditionedError
from betahat.notes import command
from betahat.progress import progress
from betahat.wording import amount


class ErrorCurve(NamedTuple):
    """The held-out mean squared error or deviance at each λ, and glmnet's `cvsd` of it."""

    description: str
    loss: Array
    std_error: Array

    @classmethod
    def of(cls, folds: Folds | None, losses: list[Array], weights: Array) -> ErrorCurve | None:
        """From each fold's weighted sum of losses at each λ, and its weight. None without folds."""
        if folds is None:
            return None
        curve = pooled_error(np.array([losses]), weights[None, :, None])
        return cls(folds.description, *map(frozen, curve))


class LeastSquaresPaths:
    """A penalised least-squares problem and its folds, to be solved once.

    Attributes:
        scaling: That of all the rows.
        curvature: The loss's second derivative along a standardised column.
    """

    curvature = 1.0

    def __init__(self, rows: Rows, folds: Folds | None, free: Indices) -> None:
        self._rows, self._folds, self._sets = rows, folds, training(rows, folds, free)
        self.scaling, self.row_counts = self._sets.scaling, self._sets.row_counts

    @property
    def lambda_max(self) -> float:
        """The least λ at which the lasso leaves every penalised coefficient at zero."""
        return self._sets.problem.lambda_max()

    def solve(self, penalties: Array, l1_ratio: float) -> tuple[Array, ErrorCurve | None]:
        """θ at each λ and, with folds, its validation."""
        sets, folds = self._sets, self._folds
        try:
            thetas, *errors = _paths(sets, folds, penalties, l1_ratio)
        except IllConditionedError:
            factored = from_factors(self._rows, folds, self.scaling.free, self.row_counts)
            thetas, *errors = _paths(factored, folds, penalties, l1_ratio)
        except ConvergenceError as error:
            raise BetahatError(
                f"The optimality conditions could not be met at λ = {amount(error.args[0])}, where "
                "the columns are too nearly dependent. Use larger `lambdas`, or "
                + command("lm")
                + " for λ = 0."
            ) from None
        return thetas, ErrorCurve.of(folds, errors, sets.weights)


def _paths(
    sets: TrainingProblems, folds: Folds | None, penalties: Array, l1_ratio: float
) -> list[Array]:
    """The θs of all the rows, and then each fold's squared errors."""
    whole = LeftOutFold(lambda: (sets.problem, sets.scaling), lambda thetas: thetas)
    with shared_progress(len(penalties) * (1 + (folds.count if folds else 0))) as advance:

        def run(split: LeftOutFold) -> Array:
            problem, scaling = split.train()
            return split.errors(scaling.thetas(elastic_path(problem, penalties, l1_ratio, advance)))

        return list(thread_map(run, itertools.chain([whole], sets.splits)))


@contextmanager
def shared_progress(total: int) -> Iterator[Callable[[float], None]]:
    """A bar for several threads. Once the caller has left, as on Ctrl-C, advancing stops them."""
    lock, left = threading.Lock(), threading.Event()

    def advance(steps: float) -> None:
        with lock:
            if left.is_set():
                raise KeyboardInterrupt
            if steps:
                show(steps)

    with progress("Fitting the path", total) as show:
        try:
            yield advance
        finally:
            with lock:
                left.set()

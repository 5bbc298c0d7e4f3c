"""The row transforms that undo unequal variances and correlation. They apply in that order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from betahat.arrays import Array
from betahat.data.levels import Levels
from betahat.design.batch import Batch, Transform
from betahat.estimators.gls.correlation import Correlation
from betahat.estimators.gls.positions import Spans
from betahat.linalg.matrix import Matrix

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class ScaleByLevel(Transform):
    """Divides each row by the standard deviation of its level of a column."""

    scales: Array
    column: str
    levels: Levels

    def __call__(self, batch: Batch, matrix: Matrix) -> Matrix:
        return matrix.scaled(1 / self.scales[self.levels.codes(batch.column(self.column))])

    def log_det(self) -> float:
        return 2 * float(self.levels.counts @ np.log(self.scales))


@dataclass(frozen=True, eq=False)
class ScaleByRow(Transform):
    """Divides each row by its own standard deviation."""

    scales: Array
    spans: Spans

    @property
    def needs_whole_blocks(self) -> bool:
        return True

    def __call__(self, batch: Batch, matrix: Matrix) -> Matrix:
        return matrix.scaled(1 / self.scales[self.spans.of(batch)])

    def log_det(self) -> float:
        return 2 * float(np.log(self.scales).sum())


@dataclass(frozen=True, eq=False)
class Decorrelation(Transform):
    """Undoes a correlation whose parameter is u.

    Attributes:
        shared: What each block needs from the others: see `Correlation.share`.
    """

    correlation: Correlation
    spans: Spans
    u: float = 0.0
    shared: Matrix | None = None

    @property
    def needs_whole_blocks(self) -> bool:
        return bool(self.spans.by_start)

    def __call__(self, batch: Batch, matrix: Matrix) -> Matrix:
        whiten, span = self.correlation.whiten, self.spans.of(batch)
        if batch.frame.copies is None:
            return whiten(matrix, span, self.shared, self.u)
        roots = np.sqrt(batch.frame.copies)  # one copy is whitened, and then weighted again
        return whiten(matrix.scaled(1 / roots), span, self.shared, self.u).scaled(roots)

    def for_columns(self, reduce: Callable[[Callable[[Batch], Any]], Any]) -> Decorrelation:
        def total(measure: Callable[[Matrix, slice], T]) -> T:
            return reduce(lambda batch: measure(batch.whitened(), self.spans.of(batch)))

        return replace(self, shared=self.correlation.share(total))

    def log_det(self) -> float:
        return self.correlation.log_det(self.u)

"""Rows whose errors are correlated or unequal."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from betahat.arrays import Array
from betahat.data.levels import Levels
from betahat.data.parallel import add
from betahat.formula.design import Design
from betahat.linalg.matrix import Matrix
from betahat.linalg.shift import Shift
from betahat.model.batch import Batch
from betahat.model.generalized.correlation import Correlation
from betahat.model.rows import Rows

T = TypeVar("T")


class Whitening(NamedTuple):
    """Var(ε) = σ²DCD, where C is the correlation at u, and D holds the scales over √weights.

    Attributes:
        spans: Those of the `Layout`; empty if each row can be whitened by itself.
        scales: One for each row, or for each level `by` a column; None if they are all 1.
        shared: What the correlation shares of D⁻¹[X y].
    """

    correlation: Correlation
    spans: Mapping[int, slice]
    u: float = 0.0
    scales: Array | None = None
    by: tuple[str, Levels] | None = None
    shared: Matrix | None = None

    def span(self, batch: Batch) -> slice:
        return self.spans[batch.block.start] if self.spans else slice(None)

    def equalized(self, batch: Batch, matrix: Matrix) -> Matrix:
        """D⁻¹M on a batch's rows."""
        matrix = Batch.whiten(batch, matrix)
        if self.scales is None:
            return matrix
        at = self.by[1].codes(batch.column(self.by[0])) if self.by else self.span(batch)
        return matrix.scaled(1 / self.scales[at])

    def sharing(self, rows: Rows) -> Whitening:
        """The same whitening, ready for the columns of these rows. That may take a pass."""

        def total(measure: Callable[[Matrix, slice], T]) -> T:
            return rows.reduce(lambda b: measure(self.equalized(b, b.matrix), self.span(b)))

        return self._replace(shared=self.correlation.share(total))

    def log_det(self) -> float:
        """log|DCD|, the weights aside."""
        logs = 0 if self.scales is None else np.log(self.scales)
        counts = self.by[1].counts if self.by else 1
        return self.correlation.log_det(self.u) + 2 * float(np.sum(counts * logs))


class WhitenedBatch(Batch):
    """Rows in the input's order. Whitening leaves each in its place."""

    def __init__(self, batch: Batch, whitening: Whitening) -> None:
        super().__init__(batch.matrix, batch.frame, batch.block)
        self.whitening, self._shared_for = whitening, batch.matrix

    def whiten(self, matrix: Matrix) -> Matrix:
        """Under a correlation, other columns than its own must come by `Rows.seen_as`."""
        how, span = self.whitening, self.whitening.span(self)
        assert how.shared is None or matrix is self._shared_for
        return how.correlation.whiten(how.equalized(self, matrix), span, how.shared, how.u)


@dataclass(frozen=True, eq=False, kw_only=True)
class WhitenedRows(Rows):
    """Rows that come as `WhitenedBatch`es."""

    whitening: Whitening

    @classmethod
    def of(cls, rows: Rows, whitening: Whitening) -> WhitenedRows:
        parts = rows.source, rows.framing, rows.design, rows.shift, rows.groups, rows.size
        whitened = cls(*parts, rows.memory, whitening=whitening)
        object.__setattr__(whitened, "only", rows.only)
        return whitened

    def map(self, function: Callable[[Batch], T]) -> Iterator[T]:
        return super().map(lambda batch: function(WhitenedBatch(batch, self.whitening)))

    def reduce(self, function: Callable[[Batch], T], merge: Callable[[T, T], T] = add) -> T:
        return super().reduce(lambda batch: function(WhitenedBatch(batch, self.whitening)), merge)

    def first(self) -> Batch:
        if self.only or not self.whitening.spans:
            return WhitenedBatch(super().first(), self.whitening)
        # Only a whole block has a span.
        return WhitenedBatch(self.batch(self.source.head(self.size)), self.whitening)

    def seen_as(
        self, design: Design, shift: Shift, through: Callable[[Batch], Batch] = lambda batch: batch
    ) -> Rows:
        whitening = self.whitening.sharing(super().seen_as(design, shift, through))
        return super().seen_as(design, shift, lambda b: WhitenedBatch(through(b), whitening))

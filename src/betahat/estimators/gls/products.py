"""The whitened cross-products that each step of a search needs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from betahat.arrays import Array, Indices
from betahat.data.parallel import add, thread_map
from betahat.data.summaries import Gathered
from betahat.design.batch import Batch
from betahat.design.rows import Rows
from betahat.estimators.gls import class_sums
from betahat.estimators.gls.correlation import BlockedMatrix, CrossByLevel, Pass
from betahat.estimators.gls.whitening import Decorrelation
from betahat.estimators.profiled import conditioning
from betahat.linalg.matrix import Matrix
from betahat.linalg.solution import Solution

T = TypeVar("T")
# The whitened cross-products as a function of u alone.
CrossAt = Callable[[float], Array]
# A number to multiply each row of a span by.
Multipliers = Callable[[slice], Array]


class _Held(NamedTuple):
    """A block that is kept, for a search that must go back to the rows."""

    matrix: Matrix
    span: slice
    response: Array
    root_weights: Array | float


class WhitenedProducts:
    """MᵀV⁻¹M as a function of V's parameters, in the columns that `conditioning` gives.

    They come from sums by class of row where the classes are few, and otherwise from the rows.
    """

    def __init__(self, rows: Rows, ordinary: Solution, n: int, start: Decorrelation) -> None:
        self._rows, self._n, self._start = rows, n, start
        self._correlation = start.correlation
        self._change = conditioning(ordinary, rows.design.dense_at)
        pivots = self._change[rows.design.dense_at].diagonal()[:-1]
        self.log_det_change = float(np.log(pivots[pivots > 0]).sum())
        shared = start.shared and self._conditioned(start.shared)
        self._blocked = BlockedMatrix(self._total, shared, min(rows.size, n), len(self._change))

    def _conditioned(self, matrix: Matrix) -> Matrix:
        return matrix._replace(dense=matrix.dot(self._change))

    def _total(self, measure: Callable[[Matrix, slice], T]) -> T:
        span = self._start.spans.of
        return self._rows.reduce(lambda b: measure(self._conditioned(b.whitened()), span(b)))

    @functools.cached_property
    def _held(self) -> list[_Held]:
        def hold(batch: Batch) -> _Held:
            matrix, weights = self._conditioned(batch.whitened()), batch.frame.weights
            roots = 1.0 if weights is None else np.sqrt(weights)
            return _Held(matrix, self._start.spans.of(batch), self._rows.response(batch), roots)

        return list(self._rows.map(hold))

    def _map_held(self, function: Callable[[_Held], T]) -> Iterator[T]:
        held = self._held
        return thread_map(function, held) if len(held) > 1 else map(function, held)

    def _total_held(self, by: Multipliers | None = None) -> Pass:
        def total(measure: Callable[[Matrix, slice], T]) -> T:
            def one(held: _Held) -> T:
                return measure(held.matrix.scaled(by(held.span)) if by else held.matrix, held.span)

            return functools.reduce(add, self._map_held(one))

        return total

    def _from_rows(self, blocked: BlockedMatrix, u: float) -> Array:
        whiten, shared = self._correlation.whiten, blocked.shared
        return blocked.total(lambda matrix, span: whiten(matrix, span, shared, u).cross()).toarray()

    def _scaled(self, by: Multipliers) -> BlockedMatrix:
        total = self._total_held(by)
        return self._blocked._replace(total=total, shared=self._correlation.share(total))

    def _sufficient(self, blocked: BlockedMatrix) -> CrossAt | None:
        cross = self._correlation.sufficient(blocked, np.zeros(self._n, np.intp), 1)
        return None if cross is None else lambda u: cross(u, np.ones(1))

    def unscaled(self) -> CrossAt:
        """Under equal variances."""
        held = self._blocked._replace(total=self._total_held())
        return self._sufficient(self._blocked) or functools.partial(self._from_rows, held)

    def by_row(self, choices: Sequence[Multipliers]) -> list[CrossAt]:
        """Under each of several sets of variances. Independent rows take one pass for them all."""
        if self._correlation.independent:
            total = self._total_held()
            found = total(lambda matrix, span: [matrix.scaled(by(span)).cross() for by in choices])
            return [functools.partial(_constant, each.toarray()) for each in found]
        return [
            self._sufficient(blocked) or functools.partial(self._from_rows, blocked)
            for blocked in map(self._scaled, choices)
        ]

    def by_level(self, name: str) -> tuple[CrossByLevel, Array]:
        """Under a variance for each level of a column; and the levels' ordinary RSS."""
        rows, count = self._rows, len(self._rows.groups[name])
        independent, width = self._correlation.independent, self._blocked.width

        def total(measure: Callable[[Matrix, Indices], T]) -> T:
            return rows.reduce(
                lambda b: measure(self._conditioned(b.whitened()), rows.group_codes(b, name))
            )

        def squares(matrix: Matrix, codes: Indices) -> Array:
            return np.asarray(np.bincount(codes, matrix.dense[-1] ** 2, count), float)

        if independent and class_sums.worthwhile(count, self._n, width):
            sums = class_sums.stacked(total(lambda m, at: class_sums.by_class(m, at, count)))
            return lambda u, by: by**2 @ sums, sums[-1, :, -1]
        if independent:  # the rows may be streamed, so none are held
            return (
                lambda u, by: total(lambda m, at: m.scaled(by[at]).cross()).toarray(),
                total(squares),
            )
        rss, codes = total(lambda m, at: (squares(m, at), Gathered([at])))
        levels = np.concatenate(codes)

        def from_rows(u: float, by: Array) -> Array:
            return self._from_rows(self._scaled(lambda span: by[levels[span]]), u)

        return self._correlation.sufficient(self._blocked, levels, count) or from_rows, rss

    def means(self, theta: Array) -> Array:
        """The fitted means, when these columns times θ are the weighted residuals."""
        parts = self._map_held(lambda h: h.response - h.matrix.dot(theta) / h.root_weights)
        return np.concatenate(list(parts))


def _constant(cross: Array, u: float) -> Array:
    return cross

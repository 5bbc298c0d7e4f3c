"""The passes that a penalised generalised linear model asks for, on long tables and wide ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from betahat.arrays import Array, Indices, Mask
from betahat.data.parallel import add, thread_map
from betahat.design.batch import Batch
from betahat.design.folds import Folds, by_fold
from betahat.design.rows import Rows
from betahat.estimators.glm.model import GLMSpec, Observations, observations
from betahat.estimators.glm.response import joined
from betahat.estimators.glm.submodels import worth_holding
from betahat.estimators.penalized.proximal import Derivatives, Query
from betahat.estimators.penalized.training import check_memory, fold_numbers
from betahat.formula.design import MOST_COLUMNS
from betahat.linalg.matrix import Matrix
from betahat.linalg.quadratic import CrossQuadratic, RowQuadratic
from betahat.linalg.screening import SharedColumns

# The folds' linear predictors for this many rows stay in the processor's cache.
_ROWS_AT_ONCE = 4096
_MOST_TOGETHER, _MOST_INFORMATION_CELLS = 16, 2**24
# A row whose working weight is below this share of the mean gets this instead.
_LEAST_WEIGHT = 1e-12


class _FoldedRows(NamedTuple):
    """Some rows, and the fold of each."""

    rows: Observations
    folds: Indices


def _part(rows: Rows, folds: Folds | None, batch: Batch) -> _FoldedRows:
    return _FoldedRows(observations(rows.design.formula, batch), fold_numbers(batch, folds))


def _weighted_derivatives(
    model: GLMSpec, rows: Observations, eta: Array
) -> tuple[Array, Array, float]:
    """Each row's score and working weight, and the deviance."""
    mean = model.link.moments(eta)
    information = model.observed_information(rows, eta, mean)
    deviance = model.deviance(rows, mean) if np.isfinite(information).all() else math.inf
    return model.score(rows, mean), information, deviance


def _no_columns(rows: Observations) -> Matrix:
    return Matrix(np.empty((0, len(rows.y))))


def _held_out(model: GLMSpec, rows: Observations, etas: Array) -> Array:
    """The deviance of some rows, for each row of linear predictors."""
    with np.errstate(over="ignore"):
        each = model.unit_deviance(rows.y, etas + rows.offset)
        return np.asarray((rows.weights * each).sum(axis=1))


class LongTable:
    """Rows that outnumber their columns. One pass answers the queries of several paths.

    Attributes:
        together: How many paths should share each pass.
        threaded: Whether a pass is divided among the threads, which the paths then are not.
    """

    threaded = True

    def __init__(self, rows: Rows, folds: Folds | None, model: GLMSpec, n: int) -> None:
        self._rows, self._folds, self._model = rows, folds, model
        cells = len(rows.design.names) ** 2
        self.together = min(max(_MOST_INFORMATION_CELLS // cells, 1), _MOST_TOGETHER)
        self._held: list[_FoldedRows] | None = None
        if worth_holding(rows, n):
            self._held = [part for parts in rows.map(lambda b: [*self._parts(b)]) for part in parts]

    def _parts(self, batch: Batch) -> Iterator[_FoldedRows]:
        rows, folds = _part(self._rows, self._folds, batch)
        size = _ROWS_AT_ONCE if rows.matrix.sparse is None else batch.n + 1
        for start in range(0, max(batch.n, 1), size):
            some = np.arange(start, min(start + size, batch.n))
            yield _FoldedRows(rows.take(some), folds[some])

    def _total(self, measure: Callable[[_FoldedRows], Any]) -> Any:
        def quietly(part: _FoldedRows) -> Any:
            with np.errstate(all="ignore"):
                return measure(part)

        if (held := self._held) is not None:
            return reduce(add, (thread_map if len(held) > 1 else map)(quietly, held))
        return self._rows.reduce(lambda batch: reduce(add, map(quietly, self._parts(batch))))

    def answer(self, queries: Sequence[Query]) -> list[Derivatives]:
        model, thetas = self._model, np.array([query.theta for query in queries])
        left_out = np.array([[query.fold] for query in queries])
        full = [place for place, query in enumerate(queries) if query.full]

        def measure(part: _FoldedRows) -> tuple[Array, list[Any]]:
            rows, held = part.rows, part.folds == left_out
            etas = rows.matrix.dot(thetas.T)
            etas += rows.offset
            scores = model.score(rows, mean := model.link.moments(etas))
            if not model.family.allows(mean):
                for place, eta in enumerate(etas):
                    if not model.family.allows(model.link.moments(eta[~held[place]])):
                        scores[place] = np.nan
            scores[held] = 0
            rest = [_information(model, rows, etas[place], ~held[place]) for place in full]
            return rows.matrix.transposed_dot(scores), rest

        slopes, rest = self._total(measure)
        answers = [Derivatives(slope) for slope in slopes[:-1].T]
        for place, (cross, total, deviance) in zip(full, rest, strict=True):
            quadratic = partial(CrossQuadratic, cross.toarray()[:-1, :-1], total)
            answers[place] = Derivatives(answers[place].slope, deviance, quadratic)
        return answers

    def held_out(self, thetas: dict[int, Array]) -> Array:
        """The deviance of each of some folds under each row of its own θs, which end in 0."""
        places = {fold: place for place, fold in enumerate(thetas)}

        def measure(part: _FoldedRows) -> Array:
            sums = np.zeros((len(thetas), len(next(iter(thetas.values())))))
            order, stretches = by_fold(part.folds)
            for fold, stretch in stretches:
                if fold in places:
                    rows = part.rows.take(order[stretch])
                    etas = rows.matrix.dot(thetas[fold].T)
                    sums[places[fold]] = _held_out(self._model, rows, etas)
            return sums

        return np.asarray(self._total(measure))


def _information(model: GLMSpec, rows: Observations, eta: Array, fitted: Mask) -> tuple[Any, ...]:
    """XᵀWX, ΣW and the deviance of the `fitted` rows."""
    own = rows._replace(matrix=_no_columns(rows)).take(np.flatnonzero(fitted))
    _, information, deviance = _weighted_derivatives(model, own, eta[fitted])
    roots = np.zeros(len(eta))
    roots[fitted] = np.sqrt(information)
    return rows.matrix.scaled(roots).cross(), float(information.sum()), deviance


class WideTable:
    """Fewer rows than columns, held in memory. A query reads only the columns in its model."""

    together, threaded = 1, False

    def __init__(self, rows: Rows, folds: Folds | None, model: GLMSpec) -> None:
        parts, numbers = zip(*rows.map(partial(_part, rows, folds)), strict=True)
        whole = joined(list(parts))
        self._model, self._folds = model, np.concatenate(numbers)
        self._columns = SharedColumns(whole.matrix.toarray())
        self._rows = whole._replace(matrix=_no_columns(whole))

    @np.errstate(all="ignore")
    def answer(self, queries: Sequence[Query]) -> list[Derivatives]:
        ((theta, fold, _),) = queries
        fitted = np.flatnonzero(self._folds != fold)
        slope, weights = np.zeros((2, len(self._folds)))
        rows = self._rows.take(fitted)
        eta = self._columns.dot(theta[:-1])[fitted] + rows.offset
        score, information, deviance = _weighted_derivatives(self._model, rows, eta)
        slope[fitted] = score if deviance < math.inf else np.nan
        weights[fitted] = np.maximum(information, _LEAST_WEIGHT * information.mean())
        return [Derivatives(slope, deviance, partial(RowQuadratic, self._columns, weights))]

    def held_out(self, thetas: dict[int, Array]) -> Array:
        def deviances(fold: int) -> Array:
            held, used = np.flatnonzero(self._folds == fold), thetas[fold].any(axis=0)
            etas = thetas[fold][:, used] @ self._columns.xy[np.ix_(used, held)]
            return _held_out(self._model, self._rows.take(held), etas)

        return np.array([deviances(fold) for fold in thetas])


def table_of(rows: Rows, folds: Folds | None, model: GLMSpec, n: int) -> LongTable | WideTable:
    width = len(rows.design.names) + 1
    if width > MOST_COLUMNS + 1:
        rows.source.require_memory(f"A penalised fit of over {MOST_COLUMNS:,} columns")
    elif n >= width:
        return LongTable(rows, folds, model, n)
    check_memory(n, width)
    return WideTable(rows, folds, model)

"""The rows of an instrumental-variables model, and the regressions that their factor holds.

J = [exogenous, excluded instruments, endogenous, y], whose first two parts are Z. Once J has been
factored, every stage and auxiliary regression is a small problem in the columns of its factor.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from betahat.arrays import Array, Indices
from betahat.data.parallel import add
from betahat.formula.design import Design
from betahat.linalg.factor import Factor
from betahat.linalg.matrix import Matrix
from betahat.linalg.shift import Shift
from betahat.linalg.solution import Solution
from betahat.model.correlation import side_by_side
from betahat.model.covariance import Covariance
from betahat.model.rows import Batch, Rows
from betahat.model.sandwich import Errors, estimate_covariance

T = TypeVar("T")


class Layout:
    """Where the columns of X and Z lie in J. A column of X is exogenous if Z has it too.

    Attributes:
        names: The columns of J, without y.
        exogenous, instruments: How many columns are exogenous, and how many Z has in all.
        of_x: The place in J of each column of [X y].
    """

    def __init__(self, x: Design, z: Design) -> None:
        in_x, in_z = set(x.names), set(z.names)
        shared = [name for name in x.names if name in in_z]
        excluded = [name for name in z.names if name not in in_x]
        self.names = (*shared, *excluded, *(name for name in x.names if name not in in_z))
        self.exogenous, self.instruments = len(shared), len(z.names)
        places = {name: place for place, name in enumerate(self.names)}
        self.of_x = np.array([*(places[name] for name in x.names), len(places)])
        self.z = z
        self._of_z = np.array([*(places[name] for name in z.names), len(places)])
        self._excluded = np.array([*(name not in in_x for name in z.names), False])
        self._taken = np.flatnonzero(self._excluded[z.dense_at])
        from_x, from_z = self.of_x[x.dense_at], self._of_z[z.dense_at][self._taken]
        dense = np.sort(np.concatenate([from_x, from_z]))
        self._slots = np.searchsorted(dense, from_x), np.searchsorted(dense, from_z)
        self.dense_at: Indices | slice = dense if len(dense) <= len(places) else slice(None)

    def shift(self, x: Shift, z: Array) -> Shift:
        """The shift of J, from those of X and Z."""
        by, anchor = np.zeros((2, len(self.names) + 1))
        by[self._of_z] = z
        by[self.of_x], anchor[self.of_x] = x.by, x.anchor
        return Shift(by, anchor)

    def join(self, x: Matrix, z: Matrix) -> Matrix:
        dense = np.empty((len(x.dense) + len(self._taken), x.n))
        dense[self._slots[0]], dense[self._slots[1]] = x.dense, z.dense[self._taken]
        if isinstance(self.dense_at, slice):
            return Matrix(dense)
        parts = []
        if x.sparse is not None:
            parts.append((x.sparse.data, self.of_x[x.sparse.indices]))
        if z.sparse is not None and self._excluded.sum() > len(self._taken):
            places = z.sparse.indices
            parts.append((z.sparse.data * self._excluded[places], self._of_z[places]))
        like = z.sparse if x.sparse is None else x.sparse
        return Matrix(dense, self.dense_at, side_by_side(like, parts, len(self.names) + 1))


@dataclass(frozen=True, eq=False, kw_only=True)
class JointRows(Rows):
    """The `regressors`' rows, with J in place of [X y]."""

    regressors: Rows
    layout: Layout
    z_shift: Array

    @classmethod
    def of(cls, rows: Rows, z: Design) -> JointRows:
        layout = Layout(rows.design, z)
        z_shift = np.zeros(len(z.names) + 1)
        if rows.shift.by.any():
            z_shift = Shift.choose(_instruments(z, rows.first(), None), z.anchor).by
        design = copy.copy(rows.design)  # passes read only its names and its layout
        design.names, design.dense_at = layout.names, layout.dense_at
        shift = layout.shift(rows.shift, z_shift)
        parts = rows.source, rows.framing, design, shift, rows.groups, rows.size
        return cls(*parts, regressors=rows, layout=layout, z_shift=z_shift)

    def _joined(self, batch: Batch) -> Batch:
        z = _instruments(self.layout.z, batch, self.z_shift)
        return Batch(self.layout.join(batch.matrix, z), batch.frame, batch.block)

    def map(self, function: Callable[[Batch], T]) -> Iterator[T]:
        return self.regressors.map(lambda batch: function(self._joined(batch)))

    def reduce(self, function: Callable[[Batch], T], merge: Callable[[T, T], T] = add) -> T:
        return self.regressors.reduce(lambda batch: function(self._joined(batch)), merge)

    def first(self) -> Batch:
        return self._joined(self.regressors.first())


def _instruments(z: Design, batch: Batch, shift: Array | None) -> Matrix:
    values = batch.frame.values
    codes = {code: levels.codes(values[code]) for code, levels in z.levels.items()}
    return z.matrix(values | codes, np.zeros(batch.n), shift)


def regressor_rows(rows: Rows, x: Design, z: Design) -> Rows:
    """`rows` in the columns of X, which are shifted only if Z has the same constant."""
    same = [x.names[place] for place in x.anchor] == [z.names[place] for place in z.anchor]
    rows = replace(rows, design=x, shift=Shift.of(np.zeros(len(x.names) + 1), x.anchor))
    return replace(rows, shift=Shift.choose(rows.first().matrix, x.anchor)) if same else rows


class Regression(NamedTuple):
    """A regression among combinations of the columns of J.

    Attributes:
        basis: The combinations that are an orthonormal basis for the regressors.
        residual: The combination that is the residual.
        effects: The response in that basis.
    """

    basis: Array
    residual: Array
    effects: Array
    rss: float

    @property
    def rank(self) -> int:
        return len(self.effects)


class Stages(NamedTuple):
    """J's rows and factor. A vector's *coordinates* are the factor times its combination.

    Attributes:
        endogenous: The places in J of the endogenous columns that are estimated.
    """

    rows: JointRows
    factor: Factor
    n: int
    errors: Errors
    endogenous: Indices

    def axes(self, start: int, stop: int) -> Array:
        """The coordinates of what some columns of J add to the earlier ones, as unit columns."""
        kept = start + np.flatnonzero(self.factor.independent[start:stop])
        return np.eye(len(self.factor.r))[:, kept]

    @property
    def excluded(self) -> Array:
        """The `axes` of the excluded instruments."""
        return self.axes(self.rows.layout.exogenous, self.rows.layout.instruments)

    def regress(self, response: Array, axes: Array | None = None) -> Regression:
        """Least squares on orthonormal `axes`, by default those of Z; both in coordinates."""
        axes = self.axes(0, self.rows.layout.instruments) if axes is None else axes
        effects = response @ axes
        residual, inverse = response - axes @ effects, self.factor.inverse
        return Regression(inverse @ axes, inverse @ residual, effects, float(residual @ residual))

    def covariance(
        self, regression: Regression, adjust: Callable[[Matrix], Any] | None = None
    ) -> tuple[Covariance, list[str]]:
        """The covariance of the effects, of the kind asked for. `adjust` scales each residual."""

        def scores(batch: Batch) -> tuple[Matrix, Array]:
            whitened = batch.whitened()
            residuals = whitened.dot(regression.residual)
            return whitened, residuals * adjust(whitened) if adjust else residuals

        stand_in = cast(Solution, regression)  # given scores, it needs a basis, rank and RSS
        return estimate_covariance(self.errors, self.rows, stand_in, self.n, scores)

    def test_last(self, regression: Regression, count: int) -> tuple[float, float]:
        """The Wald F that the last `count` effects are zero, and its denominator's df."""
        if self.n <= regression.rank or not count:
            return np.nan, self.n - regression.rank
        covariance, _ = self.covariance(regression)
        return covariance.wald(np.eye(regression.rank)[-count:], regression.effects[-count:])

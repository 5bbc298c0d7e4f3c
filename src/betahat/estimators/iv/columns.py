"""The rows of an instrumental-variables model, with all its columns side by side.

J = [exogenous, excluded instruments, endogenous, y], whose first two parts are Z.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from betahat.arrays import Array, Indices
from betahat.design.batch import Batch, Transform
from betahat.design.demeaning import demeaned, demeaning_of
from betahat.design.effects import EffectLevels
from betahat.design.rows import Rows
from betahat.formula.design import Design
from betahat.linalg.coded import by_row, summed
from betahat.linalg.matrix import Matrix
from betahat.linalg.shift import Shift


class JointColumns:
    """The columns of X and of Z, and their places in J. One that both have is exogenous.

    Attributes:
        rows: The rows, in the columns of X.
        names: The columns of J, without y.
        exogenous, instruments: How many columns are exogenous, and how many Z has in all.
        of_x, of_z: The place in J of each column of [X y] and of [Z y].
    """

    def __init__(self, rows: Rows, x: Design, z: Design) -> None:
        in_x, in_z = set(x.names), set(z.names)
        shared = [name for name in x.names if name in in_z]
        excluded = [name for name in z.names if name not in in_x]
        self.names = (*shared, *excluded, *(name for name in x.names if name not in in_z))
        self.exogenous, self.instruments = len(shared), len(z.names)
        places = {name: place for place, name in enumerate(self.names)}
        self.of_x, self.of_z = (
            np.array([*map(places.get, design.names), len(places)]) for design in (x, z)
        )
        self.z, self._outer = z, _outer_design(z, in_x)
        self._of_outer = np.array([*map(places.get, self._outer.names), len(places)])
        self._excluded = (self.exogenous <= self._of_outer) & (self._of_outer < self.instruments)
        self._taken = np.flatnonzero(self._excluded[self._outer.dense_at])
        from_x, from_z = self.of_x[x.dense_at], self._of_outer[self._outer.dense_at][self._taken]
        dense = np.sort(np.concatenate([from_x, from_z]))
        self._slots = np.searchsorted(dense, from_x), np.searchsorted(dense, from_z)
        self._dense_at: Indices | slice = dense if len(dense) <= len(places) else slice(None)
        self._z_transforms: tuple[Transform, ...] = ()
        self._outer_transforms: tuple[Transform, ...] = ()
        self._choose_shifts(rows, x)

    def _choose_shifts(self, rows: Rows, x: Design) -> None:
        """Columns are shifted only if X and Z have the same constant."""
        z = self.z
        self.rows = replace(rows, design=x, shift=Shift.of(np.zeros(len(self.of_x)), x.anchor))
        self.z_shift = Shift.of(np.zeros(len(self.of_z)), z.anchor)
        if x.anchor and np.array_equal(self.of_x[x.anchor], self.of_z[z.anchor]):
            first = self.rows.first()
            self.rows = replace(self.rows, shift=Shift.choose(first.matrix, x.anchor))
            self.z_shift = Shift.choose(_matrix(z, first, None), z.anchor)
        self.shift = Shift.none(len(self.names) + 1)
        self.shift.by[self.of_z] = self.z_shift.by
        self.shift.by[self.of_x], self.shift.anchor[self.of_x] = self.rows.shift

    def _outer_matrix(self, batch: Batch) -> Matrix:
        return _matrix(self._outer, batch, self.shift.by[self._of_outer])

    def dot(self, batch: Batch, x: Matrix, combination: Array) -> Array:
        """(Jc)ᵀ for the whitened rows, given those of X, without building J."""
        z = batch._replace(transforms=self._outer_transforms).whiten(self._outer_matrix(batch))
        of_excluded = (combination[self._of_outer].T * self._excluded).T
        return x.dot(combination[self.of_x]) + z.dot(of_excluded)

    def _join(self, batch: Batch) -> Batch:
        x, z = batch.matrix, self._outer_matrix(batch)
        dense = np.empty((len(x.dense) + len(self._taken), x.n))
        dense[self._slots[0]], dense[self._slots[1]] = x.dense, z.dense[self._taken]
        parts = []
        if x.sparse is not None:
            entries, places = by_row(x.sparse)
            parts.append((entries, self.of_x[places]))
        if self._excluded.sum() > len(self._taken):
            entries, places = by_row(z.sparse)
            parts.append((entries * self._excluded[places], self._of_outer[places]))
        sparse = summed(parts, len(self.names) + 1) if parts else None
        return Batch(Matrix(dense, self._dense_at, sparse), batch.frame, batch.block)

    def whitened_instruments(self, batch: Batch) -> Matrix:
        """Z as least squares sees it, beside a column that means nothing."""
        z = _matrix(self.z, batch, self.z_shift.by)
        return batch._replace(transforms=self._z_transforms).whiten(z)

    def absorbing(self, effects: tuple[EffectLevels, ...]) -> Rows:
        """The rows in the columns of J. From now on any `effects` are taken from X and Z too."""
        design = self.rows.design.relaid(self.names, self._dense_at)
        whole = demeaned(self.rows.seen_as(design, self.shift, self._join), effects)
        if demeaning := demeaning_of(whole):
            self.rows = replace(self.rows, transforms=(demeaning.of_columns(self.of_x),))
            self._z_transforms = (demeaning.of_columns(self.of_z),)
            self._outer_transforms = (demeaning.of_columns(self._of_outer),)
        return whole


def _outer_design(z: Design, in_x: set[str]) -> Design:
    """That of the terms with excluded instruments, since X has the rest of Z already.

    It is all of Z if those terms would be coded differently by themselves.
    """
    own = [term for term in z.terms if any(z.names[k] not in in_x for k in term.columns)]
    formula = z.formula._replace(terms=tuple(term.variables for term in own))
    alone = Design(formula, z.kinds, z.learned, z.levels) if own else z
    return alone if [t.skips for t in alone.terms] == [t.skips for t in own] else z


def _matrix(design: Design, batch: Batch, shift: Array | None) -> Matrix:
    """A design's columns on a batch's rows, beside one that means nothing."""
    values = batch.frame.values
    used = {variable.code for variable in design.formula.variables} & design.levels.keys()
    codes = {code: design.levels[code].codes(values[code]) for code in used}
    return design.matrix(values | codes, np.zeros(batch.n), shift)

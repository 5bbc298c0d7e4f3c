"""The rows of an instrumental-variables model, and the regressions that their factor holds.

J = [exogenous, excluded instruments, endogenous, y], whose first two parts are Z. A combination c
of its columns has the *coordinates* Rc, for J's factor R. Lengths and angles are the same there,
so every stage and auxiliary regression is a small problem. Only a sandwich needs the rows again.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from betahat.arrays import Array, Indices, Mask
from betahat.formula.design import Design
from betahat.linalg.factor import Factor
from betahat.linalg.lengths import RowLengths
from betahat.linalg.matrix import Matrix
from betahat.linalg.shift import Shift
from betahat.linalg.solution import Solution
from betahat.model.covariances.covariance import Covariance
from betahat.model.covariances.meat import LEVERAGE_ONE, Scores
from betahat.model.covariances.sandwich import Errors, estimate_covariance
from betahat.model.generalized.correlation import side_by_side
from betahat.model.rows import Batch, Rows


class Joint:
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
        self._excluded = (self.exogenous <= self.of_z) & (self.of_z < self.instruments)
        self._taken = np.flatnonzero(self._excluded[z.dense_at])
        from_x, from_z = self.of_x[x.dense_at], self.of_z[z.dense_at][self._taken]
        dense = np.sort(np.concatenate([from_x, from_z]))
        self._slots = np.searchsorted(dense, from_x), np.searchsorted(dense, from_z)
        self._dense_at: Indices | slice = dense if len(dense) <= len(places) else slice(None)
        self.z = z
        self._choose_shifts(rows, x)

    def _choose_shifts(self, rows: Rows, x: Design) -> None:
        """Columns are shifted only if X and Z have the same constant."""
        z = self.z
        self.rows = replace(rows, design=x, shift=Shift.of(np.zeros(len(self.of_x)), x.anchor))
        self.z_shift = Shift.of(np.zeros(len(self.of_z)), z.anchor)
        if x.anchor and np.array_equal(self.of_x[x.anchor], self.of_z[z.anchor]):
            first = self.rows.first()
            self.rows = replace(self.rows, shift=Shift.choose(first.matrix, x.anchor))
            self.z_shift = Shift.choose(self.instruments_of(first), z.anchor)
        self.shift = Shift(*np.zeros((2, len(self.names) + 1)))
        self.shift.by[self.of_z] = self.z_shift.by
        self.shift.by[self.of_x], self.shift.anchor[self.of_x] = self.rows.shift

    def instruments_of(self, batch: Batch) -> Matrix:
        """[Z 0] on a batch's rows."""
        values = batch.frame.values
        codes = {code: levels.codes(values[code]) for code, levels in self.z.levels.items()}
        return self.z.matrix(values | codes, np.zeros(batch.n), self.z_shift.by)

    def dot(self, x: Matrix, z: Matrix, combination: Array) -> Array:
        """(Jc)ᵀ, without building J."""
        return x.dot(combination[self.of_x]) + z.dot((combination[self.of_z].T * self._excluded).T)

    def _join(self, batch: Batch) -> Batch:
        x, z = batch.matrix, self.instruments_of(batch)
        dense, sparse = np.empty((len(x.dense) + len(self._taken), x.n)), None
        dense[self._slots[0]], dense[self._slots[1]] = x.dense, z.dense[self._taken]
        parts = [] if x.sparse is None else [(x.sparse.data, self.of_x[x.sparse.indices])]
        if self._excluded.sum() > len(self._taken):
            places = z.sparse.indices
            parts.append((z.sparse.data * self._excluded[places], self.of_z[places]))
        if parts:
            like = z.sparse if x.sparse is None else x.sparse
            sparse = side_by_side(like, parts, len(self.names) + 1)
        return Batch(Matrix(dense, self._dense_at, sparse), batch.frame, batch.block)

    def whole(self) -> Rows:
        """The rows, in the columns of J."""
        design = self.rows.design.relaid(self.names, self._dense_at)
        return self.rows.seen_as(design, self.shift, self._join)


def triangulate(columns: Array, kept: Mask, response: Array) -> tuple[Array, Array]:
    """Orthonormal axes for the `kept` columns, and the factor of all of them with the response."""
    axes, triangle = np.linalg.qr(columns[:, kept])
    axes = axes * np.where(triangle.diagonal() < 0, -1, 1)
    r = np.zeros((len(kept) + 1, len(kept) + 1))
    r[np.flatnonzero(kept)] = axes.T @ np.column_stack([columns, response])
    r[-1, -1] = np.linalg.norm(response - axes @ (response @ axes))
    return axes, np.triu(r)


class Wald(NamedTuple):
    """Some effects of an auxiliary regression, to be tested against zero."""

    covariance: Covariance
    directions: Array
    effects: Array

    def test(self) -> tuple[float, float]:
        """The F statistic and its denominator's degrees of freedom."""
        return self.covariance.wald(self.directions, self.effects)


class Stages(NamedTuple):
    """The factor of J.

    Attributes:
        kept: Whether each column of X is estimated rather than aliased.
    """

    joint: Joint
    factor: Factor
    n: int
    errors: Errors
    kept: Mask

    def axes(self, start: int, stop: int) -> Array:
        """The coordinates of what some columns of J add to the earlier ones, as unit columns."""
        kept = start + np.flatnonzero(self.factor.independent[start:stop])
        return np.eye(len(self.factor.r))[:, kept]

    @property
    def excluded(self) -> Array:
        """The `axes` of the excluded instruments."""
        return self.axes(self.joint.exogenous, self.joint.instruments)

    @property
    def z_rank(self) -> int:
        return int(self.factor.independent[: self.joint.instruments].sum())

    @property
    def x(self) -> Array:
        """The coordinates of X."""
        return self.factor.r[:, self.joint.of_x[:-1]]

    @property
    def endogenous(self) -> dict[str, Array]:
        """The coordinates of each endogenous column that is estimated, by name."""
        places, joint = self.joint.of_x[:-1][self.kept], self.joint
        return {joint.names[j]: self.factor.r[:, j] for j in places[places >= joint.instruments]}

    def _covariance(
        self, design: Design, solution: Solution, scores: Scores
    ) -> tuple[Covariance, list[str]]:
        rows = self.joint.rows.seen_as(design, solution.shift)
        return estimate_covariance(self.errors, rows, solution, self.n, scores)

    def on_instruments(self, response: Array) -> Wald:
        """The excluded instruments' effects in the regression of a `response` on Z."""
        joint, (r, inverse) = self.joint, self.factor
        places = joint.of_z[:-1]
        moved = joint.shift.by[places] - joint.z_shift.by[:-1]
        z = r[:, places] + np.outer(r @ joint.shift.anchor, moved)
        axes, factor = triangulate(z, self.factor.independent[places], response)
        residual = inverse[:, joint.instruments :] @ response[joint.instruments :]

        def scores(batch: Batch) -> tuple[Matrix, Array]:
            z = batch.whiten(joint.instruments_of(batch))
            return z, joint.dot(batch.whitened(), z, residual)

        solution = Solution.of(Factor.of(factor), joint.z_shift)
        covariance, _ = self._covariance(joint.z, solution, scores)
        return Wald(covariance, self.excluded.T @ axes, response @ self.excluded)

    def on_controls(self) -> Wald:
        """The effects of the first stages' residuals, when they join X in a regression for y."""
        joint, (r, inverse) = self.joint, self.factor
        controls, x = self.axes(joint.instruments, len(r) - 1), joint.rows.design
        count, width = controls.shape[1], len(x.names)
        kept = np.append(self.kept, np.ones(count, bool))
        axes, factor = triangulate(np.column_stack([self.x, controls]), kept, r[:, -1])
        effects = r[:, -1] @ axes
        combinations = inverse @ np.column_stack([controls, r[:, -1] - axes @ effects])
        dense_at = x.dense_at
        if not isinstance(dense_at, slice):
            dense_at = np.append(dense_at, width + 1 + np.arange(count))

        def scores(batch: Batch) -> tuple[Matrix, Array]:
            rows = batch.whitened()
            added = joint.dot(rows, batch.whiten(joint.instruments_of(batch)), combinations)
            if (sparse := rows.sparse) is not None:
                sparse = side_by_side(sparse, [(sparse.data, sparse.indices)], len(kept) + 1)
            return Matrix(np.vstack([rows.dense[:-1], added]), dense_at, sparse), added[-1]

        shift = Shift(*(np.pad(part[:-1], (0, count + 1)) for part in joint.rows.shift))
        design = x.relaid((*x.names, *[""] * count), dense_at)
        covariance, _ = self._covariance(design, Solution.of(Factor.of(factor), shift), scores)
        tested = slice(len(effects) - count, None)
        return Wald(covariance, np.eye(len(effects))[tested], effects[tested])

    def second_covariance(self, solution: Solution) -> tuple[Covariance, list[str]]:
        """The covariance of the estimates, from the scores x̂ᵢ(yᵢ − xᵢᵀβ̂)."""
        joint, design = self.joint, self.joint.rows.design
        endogenous = np.flatnonzero(joint.of_x[:-1] >= joint.instruments)
        beyond = slice(joint.instruments, None)
        first_residuals = self.factor.inverse[:, beyond] @ self.x[beyond][:, endogenous]
        dense = np.arange(len(joint.of_x))[design.dense_at]
        if spelled_out := not np.isin(endogenous, dense).all():  # their projections are not codes
            design, dense = design.relaid(design.names, slice(None)), np.arange(len(joint.of_x))
        power = {"HC2": 0.5, "HC3": 1.0}.get(self.errors.kind)
        lengths = RowLengths(solution.basis, design.dense_at) if power else None

        def scores(batch: Batch) -> tuple[Matrix, Array]:
            x = batch.whitened()
            residuals = x.dot(-solution.theta)
            unexplained = joint.dot(x, batch.whiten(joint.instruments_of(batch)), first_residuals)
            x = Matrix(x.toarray()) if spelled_out else x._replace(dense=x.dense.copy())
            x.dense[np.searchsorted(dense, endogenous)] -= unexplained
            if lengths and power:
                # The sandwich divides by the leverage in X̂. AER's is ∂ŷᵢ/∂yᵢ = xᵢᵀ(X̂ᵀX̂)⁻¹x̂ᵢ.
                projected, basis = lengths(x), solution.basis
                own = projected + (unexplained * x.dot(basis @ basis[endogenous].T)).sum(axis=0)
                with np.errstate(all="ignore"):
                    factors = ((1 - projected) / (1 - own)) ** power
                residuals *= np.where((projected < LEVERAGE_ONE) & np.isfinite(factors), factors, 1)
            return x, residuals

        return self._covariance(design, solution, scores)

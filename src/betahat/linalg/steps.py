"""What adding or dropping each group of columns would do to a regression, without refitting it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy.linalg import qr, solve_triangular

from betahat.arrays import Array, Indices
from betahat.linalg.reduced import NEGLIGIBLE
from betahat.linalg.solution import Solution

_INVOLVED = 1e-8


class ResidualColumns:
    """Every column of [X y], less its projection on those that have been absorbed."""

    def __init__(self, rows: Array) -> None:
        self._columns = np.array(rows.T, order="C")
        self._least = NEGLIGIBLE * np.linalg.norm(rows, axis=0)

    def absorb(self, columns: Sequence[int]) -> None:
        """Project out independent columns: a step of modified Gram–Schmidt."""
        if len(columns):
            q = np.linalg.qr(self._columns[list(columns)].T)[0]
            self._columns -= np.dot(self._columns @ q, q.T)

    def gains(self, groups: Sequence[range]) -> tuple[Array, Indices]:
        """For each group, the fall in RSS and the rise in rank from adding it."""
        y, first = self._columns[-1], [group.start for group in groups]
        squares = np.einsum("ij,ij->i", self._columns, self._columns)
        useful = squares > self._least**2
        gains = ((self._columns @ y) ** 2 / np.where(useful, squares, np.inf))[first]
        ranks = useful[first].astype(np.intp)
        for place, group in enumerate(groups):
            if len(group) > 1 and (columns := [j for j in group if useful[j]]):
                scaled = self._columns[columns].T / self._least[columns]
                q, r, _ = qr(scaled, mode="economic", pivoting=True, check_finite=False)
                effects = (y @ q)[np.abs(r.diagonal()) > 1]
                gains[place], ranks[place] = effects @ effects, len(effects)
        return gains, ranks


def drop_costs(solution: Solution, groups: Sequence[range]) -> tuple[Array, Indices]:
    """For each group, the rise in RSS and the fall in rank from dropping it.

    The rise is βᵀV⁻¹β over its columns, with V = (XᵀX)⁻¹. It is NaN for a group that takes part in
    a dependence, because an aliased column may then take its place.
    """
    basis, theta, kept = solution.basis, solution.theta, solution.kept
    first = [group.start for group in groups]
    variances = np.einsum("ij,ij->i", basis, basis)[:-1]
    rises = (theta[:-1] ** 2 / np.where(kept, variances, np.inf))[first]
    ranks = kept[first].astype(np.intp)
    for place, group in enumerate(groups):
        if len(group) > 1 and (columns := [j for j in group if kept[j]]):
            root = np.linalg.qr(basis[columns].T, mode="r")
            effects = solve_triangular(root, theta[columns], trans="T", check_finite=False)
            rises[place], ranks[place] = effects @ effects, len(columns)
    if not kept.all():
        lengths = np.linalg.norm(solution.factor.r, axis=0)
        parts = np.abs(solution.null_space()[0]) * lengths[:, None]
        involved = (parts > _INVOLVED * parts.max(axis=0)).any(axis=1)
        rises[[involved[group].any() for group in groups]] = np.nan
    return rises, ranks

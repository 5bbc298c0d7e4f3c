"""What further columns would add to a model, found without fitting it again."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from scipy import special

from betahat.arrays import Array
from betahat.design.batch import Batch
from betahat.design.demeaning import Demeaning
from betahat.design.rows import Rows
from betahat.fit.capabilities import require
from betahat.fit.fit import Fit
from betahat.linalg.groups import GroupSums
from betahat.linalg.lengths import unit_columns
from betahat.linalg.matrix import Matrix
from betahat.linalg.roots import inverse_root
from betahat.linalg.shift import Shift
from betahat.linalg.solution import solve_block

# A column is new to the model if this share of its sum of squares lies outside it.
_NEW = 1e-8
_ROUNDING = 1e-8


def score_tests(
    fit: Fit, additions: Callable[[Batch], Sequence[Array]], dispersion: float | None = None
) -> list[tuple[float, float]]:
    """Rao's χ² and its p-value for each addition of some columns; NaN if none of them is new.

    The statistic is robust, and clustered as the fit is. Given a `dispersion`, it is the smaller
    of that and the model-based one: rare events mislead the first, and a wrong variance or one odd
    row the second. Any number of additions take two passes.
    """
    scores, basis = require(fit.scores, "`check`"), fit.solution.basis
    rows, clusters = scores.rows, fit.dependence.clusters[:1]

    def parts(batch: Batch) -> tuple[Matrix, Array, Array]:
        return (*scores.of(batch), batch.whiten(Matrix(np.vstack(additions(batch)))).dense)

    def products(batch: Batch) -> tuple[Array, Array]:
        whitened, _, added = parts(batch)
        return whitened.transposed_dot(added), (added**2).sum(axis=1)

    cross, squares = rows.reduce(products)
    slopes = basis @ (basis.T @ cross)

    def sums(batch: Batch) -> tuple[Array, Array, Any]:
        whitened, residuals, added = parts(batch)
        fresh = added - whitened.dot(slopes)
        each = fresh * residuals
        meat: Any = each @ each.T
        for name in clusters:
            codes, count = rows.group_codes(batch, name), len(rows.groups[name])
            meat = GroupSums(Matrix(fresh), residuals, codes, count)
        return each.sum(axis=1), fresh @ fresh.T, meat

    score, information, meat = rows.reduce(sums)
    if clusters:
        totals = meat.matrix().toarray()
        meat = totals @ totals.T

    def test(at: slice) -> tuple[float, float]:
        axes = inverse_root(information[at, at], _NEW, squares[at])
        if not axes.size:
            return math.nan, math.nan
        own = score[at] @ axes
        statistic = own @ np.linalg.lstsq(axes.T @ meat[at, at] @ axes, own)[0]
        if dispersion is not None:
            statistic = min(own @ own / dispersion, statistic)
        return float(statistic), float(special.chdtrc(len(own), statistic))

    ends = accumulate(map(len, additions(rows.first())), initial=0)
    return [test(slice(*pair)) for pair in pairwise(ends)]


class SampleRegression:
    """Least squares of other columns on the model's, in a sample of the rows."""

    def __init__(self, sample: Matrix, shift: Shift) -> None:
        self._sample, self._basis = sample, solve_block(sample, shift).basis
        self.rank = self._basis.shape[1]

    def slopes(self, values: Array) -> Array:
        """The coefficients for some values, or for each row of them."""
        return self._basis @ (self._basis.T @ self._sample.transposed_dot(values))

    def residuals(self, values: Array) -> Array:
        return values - self._sample.dot(self.slopes(values))

    def new_axes(self, columns: Array, added: Array | None = None) -> Array:
        """Orthonormal rows for what the columns add to the model's and to any `added` axes."""
        rest = self.residuals(unit_columns(columns.T).T)
        if added is not None:
            rest -= rest @ added.T @ added
        sizes, axes = np.linalg.eigh(rest @ rest.T)
        seen = sizes > max(_ROUNDING**2, 1e-13 * sizes.max(initial=0))
        return np.asarray((axes[:, seen] / np.sqrt(sizes[seen])).T @ rest)


def explained_share(axes: Array, residuals: Array) -> float:
    """The share of the residuals' sum of squares that lies along some orthonormal rows."""
    return min(float(((axes @ residuals) ** 2).sum() / (residuals @ residuals)), 1 - 1e-12)


def whitened_like(rows: Rows, columns: Callable[[Batch], Array]) -> Callable[[Batch], Array]:
    """Other columns of these rows, whitened as the model's are. That may take a pass."""

    def replaced(batch: Batch) -> Batch:
        # Absorbed effects are taken from columns of which the first is the intercept.
        return batch.with_matrix(Matrix(np.vstack([np.ones(batch.n), columns(batch)])))

    # The rounding that the model's shift leaves in its own columns is not in these.
    unshifted = tuple(
        replace(each, shift=Shift.none(0)) if isinstance(each, Demeaning) else each
        for each in rows.transforms
    )
    rows = replace(rows, transforms=unshifted)
    whitening = rows.seen_as(rows.design, rows.shift, replaced).transforms
    return lambda batch: replaced(batch)._replace(transforms=whitening).whitened().dense[1:]

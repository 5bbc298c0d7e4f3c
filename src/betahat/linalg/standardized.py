"""Least squares on standardised columns Z, given by their cross-products or by their rows.

Rows are scaled by the roots of weights that sum to one, so ZᵀZ holds correlations and ‖y − Zβ‖² is
a mean squared error. A constant column is all zeros.

Columns that are `free` of the penalty are projected out of the others and of y, which leaves the
same problem without them. Their own coefficients then follow by least squares.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from betahat.arrays import EPSILON, Array, Indices, Mask
from betahat.linalg.ridge import IllConditionedError, Pause, shifted_solutions, singular_solutions
from betahat.linalg.roots import inverse_root
from betahat.linalg.screening import Screen, SharedColumns

# A variance that is this small a share of a mean square was lost in the subtraction.
_CANCELLED = 1e-13
# The free columns explain a column if they leave this share of its sum of squares.
_EXPLAINED = 1e-12
_NONE_FREE = np.empty(0, np.intp)
_CELLS_AT_ONCE = 2**18


class Scaling(NamedTuple):
    """How the columns of [X y] are standardised.

    Attributes:
        center: What is taken from each column: its mean, or nothing without an intercept.
        factor: What each column of X is then multiplied by: 1/sd, or zero if it is constant.
        intercept: Whether the first column of X is an intercept.
        diagonal: The mean square of each column of Z.
        response: The mean square of y, once centred.
        free: The places of the columns that have no penalty.
    """

    center: Array
    factor: Array
    intercept: bool
    diagonal: Array
    response: float
    free: Indices = _NONE_FREE

    @classmethod
    def of(cls, means: Array, squares: Array, origin: Array, intercept: bool) -> Scaling:
        """From the means and mean squares of columns that had their `origin` subtracted."""
        variances = squares - means**2
        varies = variances > _CANCELLED * squares + (100 * EPSILON * origin) ** 2
        factor = np.where(varies, variances, np.inf)[:-1] ** -0.5
        spread = (
            variances * varies if intercept else np.maximum(variances, 0) + (origin + means) ** 2
        )
        return cls(means * intercept, factor, intercept, spread[:-1] * factor**2, float(spread[-1]))

    @property
    def scales(self) -> Array:
        """The standard deviation of each column of X."""
        return np.divide(1, self.factor, out=np.zeros(len(self.factor)), where=self.factor > 0)

    def thetas(self, betas: Array) -> Array:
        """Rows of coefficients of Z as rows θ = (coefficients of X, −1)."""
        thetas = np.full((len(betas), len(self.center)), -1.0)
        np.multiply(betas, self.factor, out=thetas[:, :-1])
        if self.intercept:
            thetas[:, 0] = -(thetas @ self.center)
        return thetas


class CrossProblem:
    """ZᵀZ, which it may overwrite, Zᵀy and yᵀy. Its cost does not depend on the rows."""

    crossed = True

    def __init__(
        self, matrix: Array, target: Array, response: float, free: Indices = _NONE_FREE
    ) -> None:
        self.matrix, self.response, self._free = matrix, response, free
        self._basis = inverse_root((products := matrix[free])[:, free], _EXPLAINED)
        self._loadings = self._basis.T @ products
        if free.size:
            least = _EXPLAINED * matrix.diagonal()
            matrix -= self._loadings.T @ self._loadings
            explained = matrix.diagonal() <= least
            explained[free] = True
            matrix[explained] = matrix[:, explained] = 0
        self.diagonal = matrix.diagonal().copy()
        self.set_response(target)

    def set_response(self, target: Array) -> None:
        """Take another y, given as Zᵀy."""
        self._effects = target[self._free] @ self._basis
        self.target = (target - self._effects @ self._loadings) * (self.diagonal > 0)

    def completed(self, betas: Array) -> Array:
        """Fill in the free columns' coefficients, given the others (last axis)."""
        if self._free.size:
            betas[..., self._free] = (self._effects - betas @ self._loadings.T) @ self._basis.T
        return betas

    @classmethod
    def of(cls, moments: Array, scaling: Scaling) -> CrossProblem:
        """From the mean cross-products of [X y]."""
        center, factor = scaling.center, scaling.factor
        matrix = moments[:-1, :-1] - np.outer(center[:-1], center[:-1])
        matrix *= factor
        matrix *= factor[:, None]
        target = (moments[-1, :-1] - center[-1] * center[:-1]) * factor * bool(scaling.response)
        return cls(matrix, target, scaling.response, scaling.free)

    def load(self, columns: Indices) -> None:
        """Make these rows of `matrix` ready to read."""

    def lambda_max(self) -> float:
        """The largest |Zᵀy|: the least l₁ at which every coefficient is zero."""
        return float(np.abs(self.target).max())

    def above(self, state: Array, threshold: float, chosen: Mask) -> tuple[Indices, Array]:
        """The columns not yet `chosen` whose pull |zᵀ(y − Zβ)| passes a threshold, and the pulls.

        The `state` is target − matrixᵀβ. Close upper bounds may stand in for the pulls.
        """
        pulls = np.abs(state)
        found = np.flatnonzero((pulls > threshold) & ~chosen)
        return found, pulls[found]

    def gram(self, columns: Indices) -> Array:
        """ZᵀZ for some columns, as a new array."""
        return self.matrix[np.ix_(columns, columns)]

    def ridge(self, penalties: Array, pause: Pause) -> Array:
        """(ZᵀZ + λI)⁻¹Zᵀy for each λ. It raises `IllConditionedError` if that needs the rows."""
        betas, used = np.zeros((len(penalties), len(self.target))), np.flatnonzero(self.diagonal)
        betas[:, used] = shifted_solutions(self.gram(used), self.target[used], penalties, pause)
        return betas


class RowProblem:
    """Zᵀ and y, for the rows of [X y]ᵀ that have a `share` of the weight.

    A column of Z is made only once it may enter the model.
    """

    crossed = False

    def __init__(self, columns: SharedColumns, shares: Array, scaling: Scaling) -> None:
        xy = columns.xy
        self._x, self._scaling = xy[:-1], scaling
        self._screen = Screen(columns, scaling.center[:-1], scaling.factor)
        self._rows = np.flatnonzero(shares)
        self._roots = np.sqrt(shares[self._rows])
        self._loaded = np.zeros(len(self._x), bool)
        self.diagonal, self.response = scaling.diagonal.copy(), scaling.response
        self.matrix = np.empty((len(self._x), len(self._rows)))
        free = self._standardized(scaling.free)
        self._basis = inverse_root(free @ free.T, _EXPLAINED)
        self._projection = self._basis.T @ free
        self.set_response(
            (xy[-1, self._rows] - scaling.center[-1]) * self._roots * bool(self.response)
        )

    def set_response(self, y: Array) -> None:
        """Take another y, already scaled by the roots of the shares."""
        self._effects = self._projection @ y
        self.target = y - self._effects @ self._projection

    def completed(self, betas: Array) -> Array:
        """Fill in the free columns' coefficients, given the others (last axis)."""
        if (free := self._scaling.free).size:
            used = np.flatnonzero(np.atleast_2d(betas).any(axis=0))
            loadings = self._standardized(used) @ self._projection.T
            betas[..., free] = (self._effects - betas[..., used] @ loadings) @ self._basis.T
        return betas

    def _standardized(self, which: Indices | slice) -> Array:
        z = self._x[which].take(self._rows, axis=1)
        z -= self._scaling.center[:-1][which, None]
        z *= self._scaling.factor[which, None]
        z *= self._roots
        return z

    def _columns(self, which: Indices | slice) -> Array:
        z = self._standardized(which)
        if self._scaling.free.size:
            least = _EXPLAINED * np.vecdot(z, z)
            z -= z @ self._projection.T @ self._projection
            z[np.vecdot(z, z) <= least] = 0
        self.diagonal[which] = np.vecdot(z, z)  # the scaling's is not under working weights
        return z

    def load(self, columns: Indices) -> None:
        if (new := columns[~self._loaded[columns]]).size:
            self.matrix[new] = self._columns(new)
            self._loaded[new] = True

    def lambda_max(self) -> float:
        return max(float(np.abs(z @ self.target).max()) for z in self._parts())

    def above(self, state: Array, threshold: float, chosen: Mask) -> tuple[Indices, Array]:
        weighted = np.zeros(self._x.shape[1])
        weighted[self._rows] = state * self._roots
        return self._screen.above(weighted, threshold, chosen)

    def gram(self, columns: Indices) -> Array:
        z = self.matrix[columns]
        return z @ z.T

    def _parts(self) -> Iterator[Array]:
        """Zᵀ, a few columns at a time."""
        step = _step(len(self._rows))
        return (self._columns(slice(j, j + step)) for j in range(0, len(self._x), step))

    def ridge(self, penalties: Array, pause: Pause) -> Array:
        """From the smaller of ZᵀZ and ZZᵀ or, if that is too ill conditioned, from Z itself."""
        try:
            if len(self._x) < len(self._rows):
                z = self._columns(slice(None))
                parts = np.array_split(z.T, len(self._rows) // _step(len(z)) + 1)
                crossed = CrossProblem(_cross(parts, len(z), pause), z @ self.target, self.response)
                return crossed.ridge(penalties, pause)
            kernel = _cross(self._parts(), len(self._rows), pause)
            duals = shifted_solutions(kernel, self.target, penalties, pause)
            return np.hstack([duals @ z.T for z in self._parts()])
        except IllConditionedError:
            betas = singular_solutions(self._columns(slice(None)), self.target, penalties)
            return betas * (self.diagonal > 0)


Problem = CrossProblem | RowProblem


def _step(length: int) -> int:
    """How many vectors of this length to take at once."""
    return max(_CELLS_AT_ONCE // length, 256)


def _cross(parts: Iterable[Array], width: int, pause: Pause) -> Array:
    """AᵀA, from the rows of A in parts."""
    total = np.zeros((width, width))
    for part in parts:
        pause()
        total += part.T @ part
    return total

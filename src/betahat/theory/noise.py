"""The errors of a simulated world: ε = LZ for independent Z of unit variance, so Cov ε = LLᵀ.

Arrays have the rows last. Only a matrix V that the user gave is ever n × n.
"""

from __future__ import annotations

from typing import Protocol

import numpy as np
from scipy.linalg import solve_banded, solve_triangular

from betahat.arrays import Array, Indices
from betahat.errors import BetahatError
from betahat.linalg.groups import group_order


class Root(Protocol):
    """A square root L of a correlation matrix, applied to each row of an array."""

    def times(self, z: Array, /) -> Array: ...
    def transposed_times(self, z: Array, /) -> Array: ...
    def solve(self, z: Array, /) -> Array: ...
    def transposed_solve(self, z: Array, /) -> Array: ...


class IdentityRoot:
    """L = I."""

    def times(self, z: Array) -> Array:
        return z

    transposed_times = solve = transposed_solve = times


class AutoregressiveRoot:
    """Correlation ρ^|i − j|. L⁻¹ is bidiagonal: the Prais–Winsten transform."""

    def __init__(self, rho: float, n: int) -> None:
        self._bands = np.outer([1, -rho], np.ones(n)) / np.sqrt(1 - rho**2)
        self._bands[0, 0] = 1

    def times(self, z: Array) -> Array:
        return solve_banded((1, 0), self._bands, z.T).T

    def transposed_times(self, z: Array) -> Array:
        return solve_banded((0, 1), self._bands[::-1], z.T).T

    def solve(self, z: Array) -> Array:
        innovations = z * self._bands[0]
        innovations[..., 1:] += z[..., :-1] * self._bands[1, 1:]
        return innovations

    def transposed_solve(self, z: Array) -> Array:
        product = z * self._bands[0]
        product[..., :-1] += z[..., 1:] * self._bands[1, 1:]
        return product


class ExchangeableRoot:
    """Correlation ρ within groups. L stretches a group's mean and its deviations separately."""

    def __init__(self, rho: float, codes: Indices) -> None:
        """`codes` are the rows' groups, from 0, with none empty."""
        self._codes, self._order, self._sizes = codes, group_order(codes), np.bincount(codes)
        self._within, self._between = np.sqrt(1 - rho), np.sqrt(1 + (self._sizes - 1) * rho)

    def _power(self, z: Array, power: int) -> Array:
        within, sizes = self._within**power, self._sizes
        means = np.add.reduceat(z[..., self._order], sizes.cumsum() - sizes, axis=-1) / sizes
        return within * z + (means * (self._between**power - within))[..., self._codes]

    def times(self, z: Array) -> Array:
        return self._power(z, 1)

    def solve(self, z: Array) -> Array:
        return self._power(z, -1)

    transposed_times, transposed_solve = times, solve


class CholeskyRoot:
    """Any correlation matrix, by its Cholesky factor."""

    def __init__(self, correlation: Array) -> None:
        try:
            self._root = np.linalg.cholesky(correlation)
        except np.linalg.LinAlgError:
            raise BetahatError(
                "`V` is not positive definite. Check that its correlations are possible together."
            ) from None

    def times(self, z: Array) -> Array:
        return z @ self._root.T

    def transposed_times(self, z: Array) -> Array:
        return z @ self._root

    def solve(self, z: Array) -> Array:
        return solve_triangular(self._root, z.T, lower=True).T

    def transposed_solve(self, z: Array) -> Array:
        return solve_triangular(self._root, z.T, lower=True, trans="T").T


class Noise:
    """Errors with standard deviations `sd` and the correlations of `root`: L = diag(sd)·root."""

    def __init__(self, sd: Array, root: Root, description: str) -> None:
        self.sd, self._root, self.description = sd, root, description
        self.spherical = isinstance(root, IdentityRoot) and not np.ptp(sd)
        self.mean_variance = float(np.mean(sd**2))

    def errors(self, z: Array) -> Array:
        """Lz for each row z."""
        return self.sd * self._root.times(z)

    def times_root(self, a: Array) -> Array:
        """AL, whose rows' inner products are the covariances of Aε."""
        return self._root.transposed_times(a * self.sd)

    def times_inverse_root(self, a: Array) -> Array:
        """AL⁻¹: a map of the whitened rows as one of the rows themselves."""
        return self._root.transposed_solve(a) / self.sd

    def whiten(self, x: Array) -> Array:
        """L⁻¹x for each row x."""
        return self._root.solve(x / self.sd)

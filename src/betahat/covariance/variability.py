"""What CR2's degrees of freedom need, in forms that hold no row and so can be saved."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from betahat.arrays import Array, Indices
from betahat.data.saved import Saved, check_field
from betahat.errors import warn
from betahat.linalg.stacks import STACK_CELLS
from betahat.notes import Note

_PARALLEL = 1 - 1e-13
_BOUNDED = Note(
    "bounded_df",
    "This saved fit has exact degrees of freedom only for its coefficients and its overall test. "
    "Others are lower bounds, so these intervals and p-values are larger than necessary.",
    "For exact ones, fit the model to the data again.",
)


class Variability(Protocol):
    """How the estimated covariance of the effects would vary from sample to sample."""

    @property
    def mean(self) -> Array:
        """Its mean, k × k."""

    def variances(self, loadings: Array) -> Array:
        """The variance of each function's estimated variance."""

    def total_variance(self, loadings: Array) -> float:
        """The sum of the variances of the entries of the functions' estimated covariance."""

    def to_saved(self, coefficients: Array, overall: Array) -> dict[str, Any]:
        """Given the loadings of the coefficients, and the overall test's standardised ones."""


@dataclass(frozen=True, eq=False)
class Tabulated:
    """The mean of the estimate, and the covariance of the entries in its upper triangle."""

    mean: Array
    covariance: Array

    @classmethod
    def of(cls, mean: Array, every: Array) -> Tabulated:
        """From the covariance of all k² entries."""
        upper = np.ravel_multi_index(np.triu_indices(len(mean)), mean.shape)
        return cls(mean, every[np.ix_(upper, upper)])

    def variances(self, loadings: Array) -> Array:
        i, j = np.triu_indices(len(self.mean))
        step, found = max(STACK_CELLS // len(i), 1), np.empty(len(loadings))
        for start in range(0, len(loadings), step):
            part = loadings[start : start + step]
            squares = part[:, i] * part[:, j] * (1 + (i != j))
            found[start : start + step] = np.vecdot(squares @ self.covariance, squares)
        return found

    def total_variance(self, loadings: Array) -> float:
        inner, places = loadings.T @ loadings, _triangle_places(len(self.mean)).ravel()
        return float((self.covariance[np.ix_(places, places)] * np.kron(inner, inner)).sum())

    def to_saved(self, coefficients: Array, overall: Array) -> dict[str, Any]:
        triangle = self.covariance[np.triu_indices(len(self.covariance))]
        return {"mean": self.mean, "triangle": triangle}

    @classmethod
    def from_saved(cls, saved: Saved, mean: Array) -> Tabulated:
        size = len(mean) * (len(mean) + 1) // 2
        return cls(mean, saved.array("triangle", size * (size + 1) // 2)[_triangle_places(size)])


def _triangle_places(size: int) -> Indices:
    """For each entry of a symmetric matrix, its place in the upper triangle."""
    places, (i, j) = np.empty((size, size), np.intp), np.triu_indices(size)
    places[i, j] = places[j, i] = np.arange(len(i))
    return places


@dataclass(frozen=True, eq=False)
class Bounded:
    """The variances for the coefficients and the overall test, and an upper bound on any other.

    Attributes:
        bound: For loadings a, the variance is at most aᵀa·aᵀ(bound)a.
        coefficients, exact: The coefficients' loadings at unit length, and their variances.
        untested: Orthonormal rows for what the overall test leaves out.
        overall: That test's total variance.
    """

    mean: Array
    bound: Array
    coefficients: Array
    exact: Array
    untested: Array
    overall: float

    def variances(self, loadings: Array) -> Array:
        squares = np.vecdot(loadings, loadings)
        alignment = (loadings @ self.coefficients.T) ** 2
        known = alignment.max(axis=1, initial=0) >= _PARALLEL * squares
        found = squares * np.vecdot(loadings @ self.bound, loadings)
        if known.any():
            found[known] = self.exact[alignment[known].argmax(axis=1)] * squares[known] ** 2
        if not known.all():
            warn(_BOUNDED)
        # No estimate has less than one degree of freedom.
        return np.asarray(np.minimum(found, 2 * np.vecdot(loadings @ self.mean, loadings) ** 2))

    def total_variance(self, loadings: Array) -> float:
        spans_all = len(loadings) + len(self.untested) == len(self.mean)
        if spans_all and np.abs(loadings @ self.untested.T).max(initial=0) < 1e-9:
            return self.overall
        if len(loadings) > 1:
            warn(_BOUNDED)
        # An entry's variance is at most the geometric mean of the two diagonal entries' variances.
        return float(np.sqrt(self.variances(loadings)).sum() ** 2)

    def to_saved(self, coefficients: Array, overall: Array) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if np.size(value)}

    @classmethod
    def from_saved(cls, saved: Saved, mean: Array) -> Bounded:
        def rows(name: str) -> Array:
            return saved.array(name, None, len(mean)) if name in saved else np.empty((0, len(mean)))

        coefficients, overall = rows("coefficients"), saved.number("overall")
        exact = saved.array("exact", len(coefficients)) if len(coefficients) else np.empty(0)
        check_field((exact > 0).all() and overall >= 0, "variability")
        bound = saved.array("bound", *mean.shape)
        return cls(mean, bound, coefficients, exact, rows("untested"), overall)

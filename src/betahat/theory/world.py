"""A world in which the truth is known: fixed predictors, a true mean, and the errors about it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from betahat.arrays import Array
from betahat.covariance.products import ClusterCodes
from betahat.data.parallel import single_threaded_blas
from betahat.design.rows import Rows
from betahat.errors import BetahatError, suggestion
from betahat.formula.terms import Formula, term_name, updated
from betahat.linalg.solution import Solution, solve
from betahat.notes import Note
from betahat.theory.noise import Noise
from betahat.wording import counted, listing

_ROUNDING = 1e-9


@dataclass(frozen=True, eq=False)
class FixedDesign:
    """A formula's columns on the world's rows, which come last in every array.

    Attributes:
        x: Xᵀ.
        q: Qᵀ, for an orthonormal basis Q of X. Estimators work in it, whatever the units.
    """

    formula: Formula
    names: tuple[str, ...]
    x: Array
    offset: Array
    q: Array
    solution: Solution

    @classmethod
    def of(cls, rows: Rows) -> FixedDesign:
        block, design = rows.gather(lambda batch: batch.matrix), rows.design
        with single_threaded_blas():  # NumPy's and SciPy's pools would hold each other up
            cross = block.cross().toarray()
            solution = solve(cross, block.n, lambda measure: measure(block), rows.shift)
            q = block.dot(solution.basis)
        columns = rows.shift.unshifted(block.toarray().T).T
        return cls(design.formula, design.names, columns[:-1], -columns[-1], q, solution)

    @cached_property
    def to_coefficients(self) -> Array:
        """The matrix that takes coordinates in Q to coefficients."""
        return self.solution.loadings

    def residuals(self, values: Array) -> Array:
        """What X leaves of each row of `values`."""
        return values - values @ self.q.T @ self.q

    def check_estimable(self) -> None:
        k, n = self.x.shape
        if k >= n:
            raise BetahatError(
                f"`{self.formula.right_side}` has {counted(k, 'coefficient')}, and there are only "
                f"{counted(n, 'row')}. Use more rows or fewer terms."
            )
        if aliased := [self.names[place] for place in np.flatnonzero(~self.solution.kept)]:
            raise BetahatError(
                f"In `{self.formula.right_side}`, earlier columns determine {listing(aliased)}, "
                "so there is nothing to estimate. Remove the redundant terms."
            )


@dataclass(frozen=True, eq=False)
class World:
    """y = Xβ + ε, and the models to be fitted to it."""

    response: str
    truth: FixedDesign
    coef: Array
    noise: Noise
    groups: ClusterCodes | None
    models: tuple[FixedDesign, ...]
    notes: tuple[Note, ...]

    @cached_property
    def mean(self) -> Array:
        """μ = Xβ, with any offset."""
        return self.coef @ self.truth.x + self.truth.offset

    def title(self, model: FixedDesign) -> str:
        return f"{self.response} ~ {model.formula.right_side}"

    def describe(self) -> str:
        rows = counted(len(self.mean), "row")
        return f"The truth is {self.title(self.truth)}, on {rows}, with {self.noise.description}."

    def check_has(self, term: str) -> None:
        """Refuse a term whose removal would leave the true formula as it is."""
        formula = self.truth.formula
        if updated(formula, f". ~ . - ({term})").right_side == formula.right_side:
            hint = suggestion(term, map(term_name, formula.terms))
            raise BetahatError(f"The truth has no term `{term}` to omit. {hint}".strip())

    def omitted(self, model: FixedDesign) -> list[int]:
        """The places of the true columns that a model does not span."""
        named, true = dict(zip(model.names, model.x, strict=True)), self.truth
        namesakes = (named.get(name, ()) for name in true.names)
        places = np.flatnonzero(np.logical_not(list(map(np.array_equal, true.x, namesakes))))
        x = true.x[places]
        rounding = _ROUNDING * x.std(axis=1) * len(x.T) ** 0.5 + 1e-14 * np.linalg.norm(x, axis=1)
        return places[np.linalg.norm(model.residuals(x), axis=1) > rounding].tolist()

    def targets(self, model: FixedDesign) -> Array:
        """The true values of a model's coefficients: theirs once the omitted columns are added.

        So a needless term's is zero, and a model that codes the truth another way has its own.
        """
        named = dict(zip(self.truth.names, self.coef, strict=True))
        places, mean = self.omitted(model), self.mean - model.offset
        if places:
            omitted = self.truth.x[places]
            outside = model.residuals(omitted)
            lengths = np.linalg.norm(outside, axis=1)
            effects = np.linalg.lstsq(outside.T / lengths, model.residuals(mean), _ROUNDING)[0]
            mean = mean - effects / lengths @ omitted
        found = model.to_coefficients @ (model.q @ mean)
        given = np.array([named.get(name, 0.0) for name in model.names])
        return np.where(np.abs(found - given) <= self.rounding(model), given, found)

    def rounding(self, model: FixedDesign) -> Array:
        """For each of a model's coefficients, the size that is only rounding error."""
        return 1e-13 * np.linalg.norm(self.mean) * np.linalg.norm(model.to_coefficients, axis=1)

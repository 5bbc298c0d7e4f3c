"""An exposure's effect in several models of the same rows, and the estimates' joint covariance.

Every model takes some of the columns and some of the rows of one matrix. Row i moves an estimate
by (mᵢᵀc)·eᵢ, for that model's residual eᵢ and c = (XᵀX)⁻¹k, so one pass gives the covariance of
estimates from different models: the sandwich of their stacked equations.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from betahat.arrays import Array, Indices
from betahat.formula.syntax import Node
from betahat.linalg.factor import refactor
from betahat.linalg.groups import GroupSums
from betahat.linalg.matrix import Matrix
from betahat.linalg.shift import Shift
from betahat.linalg.solution import Solution
from betahat.model.combination import Combinations
from betahat.model.covariances.covariance import Covariance
from betahat.model.rows import Batch, Rows
from betahat.results import Test, f_test

# A column's name and the place of one of its levels.
Stratum = tuple[str, int]
_SINGULAR = 1e-10
# Variances come from the influences, so `Combinations` needs none of its own.
_NO_COVARIANCE = Covariance("none", "none", 0)


class Effect(NamedTuple):
    """The exposure's contrasts in one model, with zeros in `theta` and `reach` for absent columns.

    Attributes:
        estimate: The contrasts; NaN for one that the model cannot estimate.
        reach: c, a column for each contrast.
    """

    estimate: Array
    theta: Array
    reach: Array
    stratum: Stratum | None = None

    def influence(self, rows: Rows, batch: Batch, whitened: Matrix) -> Array:
        residuals = -whitened.dot(self.theta)
        if self.stratum is not None:
            residuals *= rows.group_codes(batch, self.stratum[0]) == self.stratum[1]
        return whitened.dot(self.reach) * residuals


def effect_in(solution: Solution, contrasts: Array, columns: Indices | None = None) -> Effect:
    """The `contrasts` (shifted rows) in a solution, or in the model with just its `columns`."""
    width = len(solution.theta)
    places = np.arange(width) if columns is None else np.append(columns, width - 1)
    if len(places) < width:
        shift = Shift(solution.shift.by[places], solution.shift.anchor[places])
        solution = Solution.of(refactor(solution.factor.r[:, places], shift), shift)
    found = Combinations.of(contrasts[:, places], solution, _NO_COVARIANCE)
    theta, reach = np.zeros(width), np.zeros((width, len(contrasts)))
    theta[places], reach[places] = solution.theta, solution.basis @ found.loadings.T
    return Effect(found.estimate, theta, reach)


def exposure_contrasts(
    rows: Rows, exposure: Sequence[Node], stratum: Stratum | None = None
) -> tuple[list[str], Array]:
    """The names and rows of the exposure's coefficients, each averaged over its interactions."""
    design = rows.design
    own = [term for term in design.terms if set(term.variables) <= set(exposure)]
    places = [place for term in own for place in term.columns]
    contrasts = np.zeros((len(places), len(design.names) + 1))
    contrasts[np.arange(len(places)), places] = 1
    mixed = [t for t in design.terms if t not in own and set(t.variables) & set(exposure)]
    if mixed:
        columns = np.concatenate([term.columns for term in mixed])
        settings = [(t.variables[0], j + t.skips[0]) for t in own for j in range(len(t.columns))]

        def measure(batch: Batch) -> tuple[Array, float]:
            weights = np.ones(batch.n) if batch.frame.weights is None else batch.frame.weights
            if stratum is not None:
                weights = weights * (rows.group_codes(batch, stratum[0]) == stratum[1])
            sums = [
                _with_exposure(rows, batch, exposure, setting).transposed_dot(weights)[columns]
                for setting in (None, *settings)
            ]
            return np.array(sums[1:]) - sums[0], float(weights.sum())

        sums, total = rows.reduce(measure)
        contrasts[:, columns] = sums / total
    return [design.names[place] for place in places], contrasts


def _with_exposure(
    rows: Rows, batch: Batch, exposure: Sequence[Node], setting: tuple[Node, int] | None
) -> Matrix:
    """X with the exposure's columns at zero, but for the one that `setting` makes one."""
    design, values = rows.design, dict(batch.frame.values)
    for variable in design.formula.variables:
        place = setting[1] if setting and setting[0] == variable else None
        if variable.code in design.levels:
            codes = design.levels[variable.code].codes(values[variable.code])
            values[variable.code] = (
                np.full_like(codes, place or 0) if variable in exposure else codes
            )
        elif variable in exposure:
            values[variable.code] = columns = np.zeros(np.shape(values[variable.code]))
            if place is not None:
                np.atleast_2d(columns)[place] = 1
    return design.matrix(values, np.zeros(batch.n))


class Joint(NamedTuple):
    """The estimates of several models (a row each), and the covariance of them all."""

    estimates: Array
    covariance: Array
    df: float

    def combine(self, mix: Any) -> tuple[Array, Array]:
        """Each contrast's value under each row of `mix`, a weight a model; and their covariance."""
        k = np.kron(np.atleast_2d(mix), np.eye(self.estimates.shape[1]))
        flat = self.estimates.ravel()
        values = np.where(np.abs(k) @ np.isnan(flat), np.nan, k @ np.nan_to_num(flat))
        return values, k @ self.covariance @ k.T

    def std_errors(self, mix: Any) -> tuple[Array, Array]:
        values, covariance = self.combine(mix)
        return values, np.sqrt(np.maximum(covariance.diagonal(), 0)) + 0 * values

    def test(self, title: str, mix: Any) -> Test:
        """The Wald test that the combinations are all zero, of as many as vary freely."""
        values, covariance = self.combine(mix)
        # Measure each against the estimates' own errors, beside which rounding is negligible.
        k = np.kron(np.abs(np.atleast_2d(mix)), np.eye(self.estimates.shape[1]))
        scale = np.sqrt(k @ self.covariance.diagonal())
        known = np.flatnonzero(~np.isnan(values) & (scale > 0))
        variances, axes = np.linalg.eigh(
            covariance[np.ix_(known, known)] / np.outer(scale[known], scale[known])
        )
        if not (free := variances > _SINGULAR).any() or len(known) > self.df:
            return f_test(title, np.nan, len(known), self.df)
        gaps = values[known] / scale[known] @ axes[:, free]
        return f_test(title, np.mean(gaps**2 / variances[free]), len(gaps), self.df)


def jointly(
    rows: Rows, sets: Sequence[Sequence[Effect]], cluster: str | None, df: int
) -> list[Joint]:
    """Each set of effects with its HC0 covariance, or by `cluster` with the factor G/(G − 1)."""
    count = len(rows.groups[cluster]) if cluster else 0

    def measure(batch: Batch) -> list[Any]:
        whitened, parts = batch.whitened(), []
        codes = None if cluster is None else rows.group_codes(batch, cluster)
        for effects in sets:
            each = np.vstack([effect.influence(rows, batch, whitened) for effect in effects])
            parts.append(
                each @ each.T
                if codes is None
                else GroupSums(Matrix(each), np.ones(batch.n), codes, count)
            )
        return parts

    meats = rows.reduce(measure)
    if cluster:
        df, meats = count - 1, [m.matrix().cross().toarray() * count / (count - 1) for m in meats]
    return [
        Joint(np.array([effect.estimate for effect in effects]), meat, df)
        for effects, meat in zip(sets, meats, strict=True)
    ]

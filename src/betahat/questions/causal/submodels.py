"""An exposure's effect in several models of the same rows, and the estimates' joint covariance.

Every model takes some of the columns and some of the rows of one matrix. Row i moves an estimate
by (mᵢᵀc)·eᵢ, for that model's residual eᵢ and c = (XᵀX)⁻¹k, so one pass gives the covariance of
estimates from different models: the sandwich of their stacked equations.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from betahat.arrays import Array, Indices
from betahat.covariance.degrees import DegreesOfFreedom
from betahat.covariance.influences import ClusterInfluences, RowInfluences
from betahat.covariance.products import cluster_codes
from betahat.design.batch import Batch
from betahat.design.rows import Rows
from betahat.fit.combination import is_estimable
from betahat.linalg.factor import refactor
from betahat.linalg.lengths import RowLengths
from betahat.linalg.matrix import Matrix
from betahat.linalg.solution import Solution
from betahat.questions.causal.joint_estimates import JointEstimates


class StackedErrors(NamedTuple):
    """The standard errors that were asked for, and the `degrees` of the whole study."""

    kind: str
    cluster: str | None
    degrees: DegreesOfFreedom


class ColumnRegression(NamedTuple):
    """The regression on some of a matrix's columns, which lie at `places` among its `width`."""

    solution: Solution
    places: Indices
    width: int

    @classmethod
    def of(cls, whole: Solution, columns: Sequence[int] | None = None) -> ColumnRegression:
        """From the factor alone. The `columns` of X are in their order, and by default all."""
        width = len(whole.theta)
        if columns is None or len(columns) == width - 1:
            return cls(whole, np.arange(width), width)
        places = np.array([*columns, width - 1])
        shift = whole.shift.take(places)
        return cls(Solution.of(refactor(whole.factor.r[:, places], shift), shift), places, width)

    def widened(self, coefficients: Array) -> Array:
        """Coefficients of its own columns, as those of all."""
        every = np.zeros((self.width, *coefficients.shape[1:]))
        every[self.places] = coefficients
        return every

    def effect(self, contrasts: Array) -> SubmodelEffect:
        """The `contrasts`, which are shifted rows of the whole matrix."""
        own = contrasts[:, self.places]
        return self.along(own, own @ self.solution.theta)

    def along(self, gradients: Array, estimate: Array) -> SubmodelEffect:
        """Functions of its coefficients, from their `gradients` and values."""
        basis = self.solution.basis
        estimate = np.where(is_estimable(gradients, self.solution), estimate, np.nan)
        return SubmodelEffect(estimate, self, self.widened(basis @ (gradients @ basis).T))


class SubmodelEffect(NamedTuple):
    """The exposure's contrasts in one model, with zeros in `reach` for absent columns.

    Attributes:
        estimate: The contrasts; NaN for one that the model cannot estimate.
        reach: c, a column for each contrast.
        nonlinear: For a generalised linear model, gives a batch's roots of the working weights,
            its Pearson residuals, and each row's influence through being one of those averaged.
    """

    estimate: Array
    model: ColumnRegression
    reach: Array
    nonlinear: Callable[[Batch], tuple[Array, Array, Array]] | None = None


class StackedEffects:
    """The effects of several models. With `strata`, the kth is fitted to that column's level k."""

    def __init__(self, effects: Sequence[SubmodelEffect], strata: str | None = None) -> None:
        self.estimates, self._strata = np.array([effect.estimate for effect in effects]), strata
        self._models = [effect.model for effect in effects]
        self._nonlinear = [effect.nonlinear for effect in effects if effect.nonlinear]
        thetas = (-model.widened(model.solution.theta) for model in self._models)
        self._columns = np.column_stack([*thetas, *(effect.reach for effect in effects)])

    def _parts(self, batch: Batch, whitened: Matrix) -> tuple[Array, Array, Any, Any]:
        """Each estimate's derivative in each row's response, and what `nonlinear` gives."""
        products, count = whitened.dot(self._columns), len(self._models)
        a = products[count:].reshape(*self.estimates.shape, whitened.n)
        if not self._nonlinear:
            return a, products[:count], 1.0, 0.0
        parts = zip(*(each(batch) for each in self._nonlinear), strict=True)
        scales, residuals, spread = map(np.array, parts)
        return a * scales[:, None], residuals, scales, spread

    def influences(self, batch: Batch, whitened: Matrix) -> Array:
        """Each row's influence on each estimate, for models of all the rows."""
        a, residuals, _, spread = self._parts(batch, whitened)
        a *= residuals[:, None]
        if self._nonlinear:
            a += spread
        return a.reshape(self.estimates.size, whitened.n)

    def jointly(self, rows: Rows, errors: StackedErrors) -> JointEstimates:
        """The effects with their covariance, from one pass."""
        (kind, cluster, whole), models, width = errors, self._models, self.estimates.shape[1]
        sizes = rows.groups[self._strata].counts if self._strata else [whole.n] * len(models)
        bases = () if cluster else (model.widened(model.solution.basis) for model in models)
        lengths = [RowLengths(basis, rows.design.dense_at) for basis in bases]

        def each(values: Array) -> Array:
            return values if width == 1 else np.repeat(values, width, axis=0)

        def measure(batch: Batch) -> Any:
            x, inside = batch.whitened(), np.ones((len(models), batch.n), bool)
            a, residuals, scales, spread = self._parts(batch, x)
            if self._strata:
                inside = rows.group_codes(batch, self._strata) == np.arange(len(models))[:, None]
                a *= inside[:, None]
                residuals *= inside
            a = a.reshape(self.estimates.size, batch.n)
            if self._nonlinear:
                spread = (spread * inside[:, None]).reshape(a.shape)
            if clusters := cluster_codes(rows, batch, cluster):
                constant = each(inside * np.sqrt(batch.weights) * scales)
                return ClusterInfluences(a, each(residuals), constant, clusters, spread=spread)
            leverage = np.zeros(inside.shape)
            for own, member, length in zip(leverage, inside, lengths, strict=True):
                places = np.flatnonzero(member) if self._strata else slice(None)
                own[places] = length(x.take(places))
            counts = each(np.count_nonzero(inside, axis=1))
            leverage *= scales**2
            return RowInfluences.of(kind, a, each(residuals), each(leverage), counts, spread)

        degrees = [
            whole._replace(n=int(n), rank=model.solution.rank)
            for n, model in zip(sizes, models, strict=True)
            for _ in range(width)
        ]
        covariance = rows.reduce(measure).covariance(kind, degrees, whole)
        return JointEstimates(self.estimates, covariance)
